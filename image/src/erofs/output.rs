//! The image's file, which grows by whole blocks. Blocks of zeros become holes.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use rustix::fs::FallocateFlags;
use rustix::io::Errno;

use super::BLOCK;
use crate::Result;
use crate::archive::at_most;

const BUFFER: usize = 1 << 20;
const ZEROS: [u8; BLOCK] = [0; BLOCK];

pub struct Output<'a> {
    /// With none, all is thrown away.
    file: Option<&'a File>,
    flushed: u64,
    buffer: Box<[u8]>,
    buffered: usize,
}

impl<'a> Output<'a> {
    pub fn new(file: Option<&'a File>) -> io::Result<Self> {
        // Truncating even an empty file has ext4 write it out when it is closed.
        if let Some(file) = file
            && file.metadata()?.len() > 0
        {
            file.set_len(0)?;
        }
        Ok(Self { file, flushed: 0, buffer: vec![0; BUFFER].into(), buffered: 0 })
    }

    pub fn end(&self) -> u64 {
        self.flushed + self.buffered as u64
    }

    /// Returns where they start.
    pub fn append(
        &mut self,
        mut bytes: u64,
        mut read: impl FnMut(&mut [u8]) -> Result<()>,
    ) -> Result<u64> {
        let start = self.end();
        while bytes > 0 {
            if self.buffered == BUFFER {
                self.flush()?;
            }
            let count = at_most(bytes, BUFFER - self.buffered);
            let blocks = &mut self.buffer[self.buffered..][..count.next_multiple_of(BLOCK)];
            read(&mut blocks[..count])?;
            blocks[count..].fill(0);
            self.buffered += blocks.len();
            bytes -= count as u64;
        }
        Ok(start)
    }

    /// Makes room for `write_at`.
    pub fn reserve(&mut self, bytes: u64) -> Result<u64> {
        self.append(bytes, |buffer| {
            buffer.fill(0);
            Ok(())
        })
    }

    pub fn write_at(&mut self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let (early, late) =
            bytes.split_at(at_most(self.flushed.saturating_sub(offset), bytes.len()));
        let start = at_most(offset.saturating_sub(self.flushed), BUFFER);
        self.buffer[start..][..late.len()].copy_from_slice(late);
        self.file.map_or(Ok(()), |file| file.write_all_at(early, offset))
    }

    /// Only after `flush`. The image reads the same whether or not its filesystem has holes.
    pub fn erase(&mut self, offset: u64, bytes: u64) -> io::Result<()> {
        let Some(file) = self.file else { return Ok(()) };
        if bytes >= BLOCK as u64 {
            let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            match rustix::fs::fallocate(file, punch, offset, bytes) {
                Err(Errno::OPNOTSUPP) => {}
                outcome => return Ok(outcome?),
            }
        }
        (0..bytes).step_by(BLOCK).try_for_each(|done| {
            file.write_all_at(&ZEROS[..at_most(bytes - done, BLOCK)], offset + done)
        })
    }

    pub fn flush(&mut self) -> io::Result<()> {
        if let Some(file) = self.file {
            let blocks = self.buffer[..self.buffered].chunks(BLOCK);
            let holes: Vec<bool> = blocks.map(|block| block == ZEROS).collect();
            let mut start = 0;
            for run in holes.chunk_by(PartialEq::eq) {
                let bytes = &self.buffer[start..][..run.len() * BLOCK];
                if !run[0] {
                    file.write_all_at(bytes, self.flushed + start as u64)?;
                }
                start += bytes.len();
            }
        }
        (self.flushed, self.buffered) = (self.end(), 0);
        Ok(())
    }

    pub fn finish(mut self) -> io::Result<()> {
        self.flush()?;
        self.file.map_or(Ok(()), |file| file.set_len(self.flushed))
    }
}
