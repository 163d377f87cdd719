//! Compresses a stream and cuts it into blobs, which wait in the cache for their upload.

use std::fs::File;
use std::io::{self, Write};
use std::sync::Arc;

use anyhow::Result;
use mayfly_proto::limits::BUNDLE_PART_BYTES;
use mayfly_proto::types::Bundle;
use mayfly_proto::types::bundle::Compression;
use tempfile::NamedTempFile;

use crate::cache::{Cache, Keep};

/// The VM waits for this, and memory that compresses at all compresses well at any level.
const LEVEL: i32 = -1;

pub struct Parcel {
    pub bundle: Bundle,
    /// One for each of its blobs.
    pub files: Vec<File>,
}

pub type Packer<'a> = zstd::Encoder<'static, Cutter<'a>>;

pub struct Cutter<'a> {
    cache: &'a Arc<Cache>,
    parcel: Parcel,
    part: Option<(NamedTempFile, blake3::Hasher)>,
}

impl Parcel {
    pub fn pack(cache: &Arc<Cache>, fill: impl FnOnce(&mut Packer) -> Result<()>) -> Result<Self> {
        let bundle = Bundle { compression: Compression::Zstd.into(), ..Bundle::default() };
        let mut packer = Packer::new(
            Cutter { cache, parcel: Self { bundle, files: Vec::new() }, part: None },
            LEVEL,
        )?;
        fill(&mut packer)?;
        let mut cutter = packer.finish()?;
        cutter.end_part()?;
        Ok(cutter.parcel)
    }

    /// `None` if any of it has been evicted.
    pub fn find(cache: &Cache, bundle: Bundle) -> Option<Self> {
        Some(Self {
            files: bundle.blobs.iter().map(|digest| cache.find(digest)).collect::<Option<_>>()?,
            bundle,
        })
    }
}

impl Cutter<'_> {
    fn end_part(&mut self) -> io::Result<()> {
        if let Some((draft, hasher)) = self.part.take() {
            let digest = hasher.finalize().to_hex().to_string();
            self.parcel.files.push(
                self.cache.add(&digest, draft, Keep::UntilRestart).map_err(io::Error::other)?,
            );
            self.parcel.bundle.blobs.push(digest);
        }
        Ok(())
    }
}

impl Write for Cutter<'_> {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        let (draft, hasher) = match &mut self.part {
            Some(part) => part,
            none => none.insert((self.cache.draft()?, blake3::Hasher::new())),
        };
        let room = BUNDLE_PART_BYTES - usize::try_from(hasher.count()).expect("a part is small");
        let count = draft.write(&data[..data.len().min(room)])?;
        hasher.update(&data[..count]);
        self.parcel.bundle.bytes += count as u64;
        if count == room {
            self.end_part()?;
        }
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
