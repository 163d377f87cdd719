//! A stretch of a file that any number of readers can share, and what it holds once decompressed.

use std::fs::File;
use std::io::{self, BufReader, ErrorKind, Read};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use anyhow::{Result, ensure};

pub const BUFFER_BYTES: usize = 256 << 10;
/// An archive names the size of its own dictionary. `xz -9` takes a quarter of this.
const XZ_MEMORY_KIB: u32 = 260 << 10;

/// A clone reads on from the same place, by itself.
#[derive(Clone)]
pub struct Section {
    file: Arc<File>,
    offset: u64,
    len: u64,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Packing {
    Plain,
    Gzip,
    Zstd,
    Bzip2,
    Xz,
}

impl Section {
    pub fn whole(file: File) -> Result<Self> {
        let meta = file.metadata()?;
        ensure!(meta.is_file(), "it is not a plain file");
        Ok(Self { file: Arc::new(file), offset: 0, len: meta.len() })
    }

    pub fn part(&self, offset: u64, len: u64) -> Result<Self> {
        ensure!(offset.saturating_add(len) <= self.len, "it is cut short");
        Ok(Self { file: self.file.clone(), offset: self.offset + offset, len })
    }

    pub fn len(&self) -> u64 {
        self.len
    }

    /// As Docker does, this trusts the first bytes over any name or media type.
    pub fn packing(&self) -> io::Result<Packing> {
        let mut start = Vec::new();
        self.clone().take(10).read_to_end(&mut start)?;
        Ok(match start[..] {
            [0x1f, 0x8b, 8, ..] => Packing::Gzip,
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Packing::Zstd,
            [b'B', b'Z', b'h', _, b'1', b'A', b'Y', b'&', b'S', b'Y'] => Packing::Bzip2,
            [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => Packing::Xz,
            _ => Packing::Plain,
        })
    }

    pub fn decompressed(&self) -> io::Result<Box<dyn Read + Send>> {
        let bytes = buffered(self.len.max(1), self.clone());
        Ok(match self.packing()? {
            Packing::Plain => Box::new(bytes),
            Packing::Gzip => Box::new(flate2::bufread::MultiGzDecoder::new(bytes)),
            Packing::Zstd => Box::new(zstd::Decoder::with_buffer(bytes)?),
            Packing::Bzip2 => Box::new(bzip2::bufread::MultiBzDecoder::new(bytes)),
            Packing::Xz => {
                Box::new(lzma_rust2::XzReader::new_mem_limit(bytes, true, XZ_MEMORY_KIB))
            }
        })
    }

    /// Whether it starts as a tar archive with something in it does.
    pub fn is_tar(&self) -> bool {
        let first =
            |bytes| tar::Archive::new(bytes).entries().ok()?.raw(true).next()?.ok().map(drop);
        self.decompressed().ok().and_then(first).is_some()
    }
}

/// A buffer is zeroed before its first use, which for a small file would be most of the work.
pub fn buffered<R: Read>(len: u64, bytes: R) -> BufReader<R> {
    BufReader::with_capacity(BUFFER_BYTES.min(len.try_into().unwrap_or(usize::MAX)), bytes)
}

impl Read for Section {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let wanted = buffer.len().min(self.len.try_into().unwrap_or(usize::MAX));
        let count = self.file.read_at(&mut buffer[..wanted], self.offset)?;
        if count == 0 && wanted > 0 {
            return Err(io::Error::new(ErrorKind::UnexpectedEof, "it shrank while it was read"));
        }
        self.offset += count as u64;
        self.len -= count as u64;
        Ok(count)
    }
}
