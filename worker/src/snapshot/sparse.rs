//! Copies of files that are mostly holes.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;

use crate::folder::path_of;

/// The parts of a file that are not holes, in order.
pub fn extents(file: &File) -> io::Result<impl Iterator<Item = io::Result<Range<u64>>> + use<>> {
    // Opened anew, because other threads share the position of `file`.
    let (file, mut end) = (File::open(path_of(file))?, 0);
    let mut next = move || {
        let start = match seek(&file, SeekFrom::Data(end)) {
            Err(Errno::NXIO) => return Ok(None),
            start => start?,
        };
        end = seek(&file, SeekFrom::Hole(start))?;
        Ok(Some(start..end))
    };
    Ok(std::iter::from_fn(move || next().transpose()))
}

pub fn copy(source: &File, target: &File) -> io::Result<()> {
    lay(source, target, drop)
}

/// Leaves `target` as it is where `source` has holes, and tells of each other part.
pub fn lay(source: &File, mut target: &File, mut note: impl FnMut(Range<u64>)) -> io::Result<()> {
    let mut reader = File::open(path_of(source))?;
    target.set_len(source.metadata()?.len())?;
    extents(source)?.try_for_each(|extent| {
        let Range { start, end } = extent?;
        note(start..end);
        reader.seek(io::SeekFrom::Start(start))?;
        target.seek(io::SeekFrom::Start(start))?;
        io::copy(&mut reader.by_ref().take(end - start), &mut target).map(drop)
    })
}

/// Whether a file in this folder tells each page that was written, even with zeros, from a hole.
pub fn has_exact_holes(folder: &Path) -> io::Result<bool> {
    const PAGE: u64 = 4096;
    let (file, pages) = (tempfile::tempfile_in(folder)?, [(3, 1), (700, 0)]);
    file.set_len(1024 * PAGE)?;
    pages.iter().try_for_each(|&(page, byte)| file.write_all_at(&[byte; 4096], page * PAGE))?;
    file.sync_data()?;
    Ok(extents(&file)?.collect::<io::Result<Vec<_>>>()?
        == pages.map(|(page, _)| page * PAGE..(page + 1) * PAGE))
}
