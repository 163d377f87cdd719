//! Copies of files that are mostly holes.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::ops::Range;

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

pub fn copy(source: &File, mut target: &File) -> io::Result<()> {
    let mut reader = File::open(path_of(source))?;
    target.set_len(source.metadata()?.len())?;
    extents(source)?.try_for_each(|extent| {
        let Range { start, end } = extent?;
        reader.seek(io::SeekFrom::Start(start))?;
        target.seek(io::SeekFrom::Start(start))?;
        io::copy(&mut reader.by_ref().take(end - start), &mut target).map(drop)
    })
}
