//! The blocks in which one file differs from another.
//!
//! A patch is the file's length, and then runs of an offset, a length and that many bytes. Each number
//! has eight bytes, with the lowest first. It is stored, so this never changes.

use std::fs::File;
use std::io::{self, BufRead, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use anyhow::{Result, ensure};

use crate::snapshot::sparse;

const BLOCK: usize = 4096;
const LONGEST_RUN: usize = 1 << 20;

/// A hole in `new` stands for no change. With no `old`, the patch is for a file of zeros.
pub fn write(new: &File, old: Option<&File>, to: &mut impl Write) -> Result<()> {
    to.write_all(&new.metadata()?.len().to_le_bytes())?;
    compare(new, old, |offset, data| write_run(offset, data, to))
}

/// A patch that holds these parts of a file, which are in order and apart.
pub fn write_parts(file: &File, parts: &[Range<u64>], to: &mut impl Write) -> Result<()> {
    to.write_all(&file.metadata()?.len().to_le_bytes())?;
    let mut data = vec![0; LONGEST_RUN];
    for part in parts {
        for start in part.clone().step_by(LONGEST_RUN) {
            let data = &mut data[..usize::try_from(part.end - start)?.min(LONGEST_RUN)];
            file.read_exact_at(data, start)?;
            write_run(start, data, to)?;
        }
    }
    Ok(())
}

fn write_run(offset: u64, data: &[u8], to: &mut impl Write) -> io::Result<()> {
    to.write_all([offset, data.len() as u64].map(u64::to_le_bytes).as_flattened())?;
    to.write_all(data)
}

/// Gives `found` the offset and the bytes of each run that a patch would hold.
pub fn compare(
    new: &File,
    old: Option<&File>,
    mut found: impl FnMut(u64, &[u8]) -> io::Result<()>,
) -> Result<()> {
    let (mut after, mut before) = (vec![0; LONGEST_RUN], vec![0; LONGEST_RUN]);
    for extent in sparse::extents(new)? {
        let extent = extent?;
        for start in extent.clone().step_by(LONGEST_RUN) {
            let length = usize::try_from(extent.end - start)?.min(LONGEST_RUN);
            new.read_exact_at(&mut after[..length], start)?;
            old.map_or(Ok(()), |old| old.read_exact_at(&mut before[..length], start))?;
            let changes = Vec::from_iter(
                after[..length]
                    .chunks(BLOCK)
                    .zip(before[..length].chunks(BLOCK))
                    .map(|(after, before)| after != before),
            );
            let mut at = 0;
            for run in changes.chunk_by(PartialEq::eq) {
                let data = &after[at..length.min(at + run.len() * BLOCK)];
                if run[0] {
                    found(start + at as u64, data)?;
                }
                at += data.len();
            }
        }
    }
    Ok(())
}

/// The file may come to be `most` bytes long.
pub fn apply(mut patch: impl BufRead, to: &File, most: u64) -> Result<()> {
    fn number(patch: &mut impl BufRead) -> Result<u64> {
        let mut bytes = [0; 8];
        patch.read_exact(&mut bytes)?;
        Ok(u64::from_le_bytes(bytes))
    }
    let (length, mut data) = (number(&mut patch)?, vec![0; LONGEST_RUN]);
    ensure!(length <= most, "a patch is for a larger file");
    to.set_len(length)?;
    let mut done = 0;
    while !patch.fill_buf()?.is_empty() {
        let (offset, count) = (number(&mut patch)?, number(&mut patch)?);
        ensure!(
            (done..length).contains(&offset)
                && (1..=(length - offset).min(LONGEST_RUN as u64)).contains(&count),
            "a patch is damaged"
        );
        let data = &mut data[..count.try_into()?];
        patch.read_exact(data)?;
        to.write_all_at(data, offset)?;
        done = offset + count;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const LENGTH: u64 = (3 << 20) + 100;

    fn contents(file: &File) -> Vec<u8> {
        let mut bytes = Vec::new();
        File::open(crate::folder::path_of(file)).unwrap().read_to_end(&mut bytes).unwrap();
        bytes
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 24, rng_seed: RngSeed::Fixed(5), ..ProptestConfig::default() })]

        #[test]
        fn patches_rebuild_each_generation_and_hold_only_changes(generations in prop::collection::vec(prop::collection::vec((0..LENGTH, 1usize..9000, 0u8..3), 0..6), 1..4)) {
            let [current, rebuilt] = [(); 2].map(|()| tempfile::tempfile().unwrap());
            current.set_len(LENGTH).unwrap();
            for (number, writes) in generations.iter().enumerate() {
                for &(offset, count, byte) in writes {
                    current.write_all_at(&vec![byte; count.min((LENGTH - offset).try_into().unwrap())], offset).unwrap();
                }
                let mut patch = Vec::new();
                write(&current, Some(&rebuilt).filter(|_| number > 0), &mut patch).unwrap();
                prop_assert!(patch.len() <= 8 + writes.len() * (4 * BLOCK + 64));
                prop_assert!(apply(patch.as_slice(), &rebuilt, LENGTH - 1).is_err());
                apply(patch.as_slice(), &rebuilt, LENGTH).unwrap();
                prop_assert!(contents(&current) == contents(&rebuilt));
            }
        }
    }

    #[test]
    fn the_stored_layout_reads_and_damage_is_refused() {
        let patch =
            |offset: u64| [&[6, offset, 2].map(u64::to_le_bytes).concat()[..], b"hi"].concat();
        let file = tempfile::tempfile().unwrap();
        apply(patch(3).as_slice(), &file, 6).unwrap();
        assert_eq!(contents(&file), b"\0\0\0hi\0");
        assert!(apply(patch(5).as_slice(), &file, 6).is_err());
        assert!(apply(&patch(3)[..25], &file, 6).is_err());
    }

    #[test]
    fn a_mangled_patch_writes_nothing_past_the_limit() {
        let (file, numbers) = (tempfile::tempfile().unwrap(), [64, 3, 8, 0, 40, 8, 0]);
        mayfly_fuzz::fuzz(5000, &[numbers.map(u64::to_le_bytes).concat()], |patch| {
            drop(apply(patch, &file, 64));
            assert!(file.metadata().unwrap().len() <= 64);
        });
    }
}
