//! Copies of files that are mostly holes.

use std::fs::File;
use std::io::{self, Read, Seek};

use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;

use crate::folder::path_of;

pub fn copy(source: &File, mut target: &File) -> io::Result<()> {
    // Opened anew, because other threads share the position of `source`.
    let mut source = File::open(path_of(source))?;
    target.set_len(source.metadata()?.len())?;
    let mut end = 0;
    loop {
        let start = match seek(&source, SeekFrom::Data(end)) {
            Err(Errno::NXIO) => return Ok(()),
            start => start?,
        };
        end = seek(&source, SeekFrom::Hole(start))?;
        source.seek(io::SeekFrom::Start(start))?;
        target.seek(io::SeekFrom::Start(start))?;
        io::copy(&mut source.by_ref().take(end - start), &mut target)?;
    }
}
