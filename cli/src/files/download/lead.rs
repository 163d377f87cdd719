//! A large file that opens the archive, which is what `cp` of one file gets. It is written beside
//! its destination as it arrives, and so only once.

use std::fs::File;
use std::io::{self, Write};

use anyhow::{Result, ensure};
use mayfly_proto::flow::BATCH;
use tar::{Archive, EntryType};

use crate::files::BLOCK;
use crate::files::destination::Destination;

pub struct Lead {
    /// Or why it could not be written.
    file: io::Result<File>,
    size: u64,
    left: u64,
}

impl Lead {
    /// Whatever this declines takes the usual way, which reports what is wrong with it.
    pub fn begin(header: &[u8], destination: &Destination) -> Option<Self> {
        let mut archive = Archive::new(header);
        let entry = archive.entries().ok()?.next()?.ok()?;
        let (header, size) = (entry.header(), entry.size());
        let is_file = header.entry_type() == EntryType::Regular && *entry.path_bytes() == *b"0";
        if !is_file || size <= BATCH as u64 {
            return None;
        }
        Some(Self { file: Ok(destination.unnamed_file(header.mode().ok()?)?), size, left: size })
    }

    /// Returns the part of `data` that comes after the file.
    pub fn take<'a>(&mut self, data: &'a [u8]) -> &'a [u8] {
        let (own, rest) = data.split_at(data.len().min(self.left.try_into().unwrap_or(usize::MAX)));
        self.left -= own.len() as u64;
        if let Ok(Err(error)) = self.file.as_mut().map(|file| file.write_all(own)) {
            self.file = Err(error);
        }
        rest
    }

    /// How far after the file the next entry starts.
    pub fn padding(&self) -> u64 {
        self.size.wrapping_neg() % BLOCK
    }

    pub fn finish(self, destination: &Destination) -> Result<()> {
        let file = self.file?;
        ensure!(self.left == 0, "it was cut short");
        destination.name_file(&file)
    }
}
