//! A guest's memory, read out of its VMM's process without the VMM's help.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, MetadataExt};

use anyhow::{Context, Result};

use crate::snapshot::sparse;

const PAGE: u64 = 4096;
const PAGES_PER_READ: u64 = 256;
/// In an entry of `pagemap`.
const PRESENT: u64 = 1 << 63;
const SWAPPED: u64 = 1 << 62;
const OF_A_FILE: u64 = 1 << 61;
/// Firecracker maps memory in parts, around the gaps that it leaves for devices.
const REGIONS: [u64; 4] = [0, 3 << 30, 255 << 30, u64::MAX];
const MAX_MAPS_BYTES: u64 = 16 << 20;

/// The first three are the VMM's files of those names in /proc.
pub struct Inspection {
    pub(super) maps: File,
    pub(super) pagemap: File,
    pub(super) mem: File,
    /// The snapshot's memory, which the VMM has mapped copy-on-write.
    pub(super) base: File,
}

impl Inspection {
    pub fn copy_memory(&self, to: &File) -> Result<()> {
        sparse::copy(&self.base, to)?;
        self.copy_written_pages(to)
    }

    pub fn copy_written_pages(&self, to: &File) -> Result<()> {
        let (base, mut maps) = (self.base.metadata()?, Vec::new());
        (&self.maps).take(MAX_MAPS_BYTES).read_to_end(&mut maps)?;
        let mappings = Vec::from_iter(
            String::from_utf8_lossy(&maps).lines().filter_map(|line| mapping(line, base.ino())),
        );
        let borders = REGIONS.map(|offset| offset.min(base.len()));
        for (&start, &end) in borders.iter().zip(&borders[1..]).filter(|(start, end)| start < end) {
            // Pages that the guest has given back are no longer the file's, but any that is shows where the region lies.
            let anchor = mappings
                .iter()
                .find(|&&(_, offset, length)| offset < end && start < offset + length);
            let (address, offset, _) =
                anchor.context("the VMM no longer maps the guest's memory")?;
            let address = address.wrapping_sub(*offset).wrapping_add(start);
            self.copy_region(address, end - start, |at, data| to.write_all_at(data, start + at))?;
        }
        Ok(())
    }

    /// A page that the guest has written is the VMM's own, and no longer the file's.
    fn copy_region(
        &self,
        address: u64,
        length: u64,
        mut write: impl FnMut(u64, &[u8]) -> io::Result<()>,
    ) -> Result<()> {
        let (pages, page) = (length / PAGE, usize::try_from(PAGE)?);
        let mut data = vec![0; usize::try_from(PAGES_PER_READ * PAGE)?];
        for first in (0..pages).step_by(PAGES_PER_READ.try_into()?) {
            let mut entries = vec![[0; 8]; (pages - first).min(PAGES_PER_READ).try_into()?];
            self.pagemap.read_exact_at(entries.as_flattened_mut(), (address / PAGE + first) * 8)?;
            let is_written = |entry: &[u8; 8]| {
                let entry = u64::from_ne_bytes(*entry);
                entry & (PRESENT | SWAPPED) != 0 && entry & OF_A_FILE == 0
            };
            let mut at = first * PAGE;
            for run in entries.chunk_by(|one, next| is_written(one) == is_written(next)) {
                let data = &mut data[..run.len() * page];
                if is_written(&run[0]) {
                    self.mem.read_exact_at(data, address + at)?;
                    write(at, data)?;
                }
                at += data.len() as u64;
            }
        }
        Ok(())
    }
}

/// The address, offset and length in a line of `maps`, if it is for this file.
fn mapping(line: &str, inode: u64) -> Option<(u64, u64, u64)> {
    let hex = |text| u64::from_str_radix(text, 16).ok();
    let [range, _, offset, _, found, path, ..] = Vec::from_iter(line.split_whitespace())[..] else {
        return None;
    };
    let (start, end) = range.split_once('-')?;
    // An inode's number may recur on another filesystem.
    let is_memory = found.parse() == Ok(inode) && path.contains("mem");
    is_memory.then_some((hex(start)?, hex(offset)?, hex(end)? - hex(start)?))
}
