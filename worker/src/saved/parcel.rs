//! Compresses a stream and cuts it into blobs, which wait in the cache for their upload.

use std::fs::File;
use std::io::{self, Cursor, Seek, SeekFrom, Write};
use std::sync::Arc;

use anyhow::Result;
use mayfly_proto::limits::BUNDLE_PART_BYTES;
use mayfly_proto::types::Bundle;
use mayfly_proto::types::bundle::Compression;
use tempfile::NamedTempFile;
use zstd::bulk::Compressor;

use crate::cache::{Cache, Keep};

/// The VM waits for this, and memory that compresses at all compresses well at any level.
const LEVEL: i32 = -1;
/// Each is compressed by itself, which is faster than through the window of a stream.
const FRAME_BYTES: usize = 1 << 20;
/// Hashing uses the full width of the CPU, and writing fills whole pages, only at aligned offsets.
const STRIDE: usize = 64 << 10;

pub struct Parcel {
    pub bundle: Bundle,
    /// One for each of its blobs.
    pub files: Vec<File>,
}

pub struct Packer<'a> {
    cache: &'a Arc<Cache>,
    compressor: Compressor<'static>,
    plain: Vec<u8>,
    packed: Vec<u8>,
    part: Option<(NamedTempFile, blake3::Hasher)>,
    parcel: Parcel,
}

impl Parcel {
    pub fn pack(cache: &Arc<Cache>, fill: impl FnOnce(&mut Packer) -> Result<()>) -> Result<Self> {
        let bundle = Bundle { compression: Compression::Zstd.into(), ..Bundle::default() };
        let mut packer = Packer {
            cache,
            compressor: Compressor::new(LEVEL)?,
            plain: Vec::with_capacity(FRAME_BYTES),
            packed: Vec::with_capacity(STRIDE + zstd::zstd_safe::compress_bound(FRAME_BYTES)),
            part: None,
            parcel: Self { bundle, files: Vec::new() },
        };
        fill(&mut packer)?;
        packer.end_frame(1)?;
        packer.end_part()?;
        Ok(packer.parcel)
    }

    /// `None` if any of it has been evicted.
    pub fn find(cache: &Cache, bundle: Bundle) -> Option<Self> {
        Some(Self {
            files: bundle.blobs.iter().map(|digest| cache.find(digest)).collect::<Option<_>>()?,
            bundle,
        })
    }
}

impl Packer<'_> {
    /// What is left over from a multiple of `stride` waits for the next.
    fn end_frame(&mut self, stride: usize) -> io::Result<()> {
        let mut end = Cursor::new(&mut self.packed);
        end.seek(SeekFrom::End(0))?;
        self.compressor.compress_to_buffer(&self.plain, &mut end)?;
        self.plain.clear();
        let (mut done, ready) = (0, self.packed.len() / stride * stride);
        while done < ready {
            let (draft, hasher) = match &mut self.part {
                Some(part) => part,
                none => none.insert((self.cache.draft()?, blake3::Hasher::new())),
            };
            let room =
                BUNDLE_PART_BYTES - usize::try_from(hasher.count()).expect("a part is small");
            let data = &self.packed[done..ready.min(done + room)];
            draft.write_all(data)?;
            hasher.update(data);
            done += data.len();
            if data.len() == room {
                self.end_part()?;
            }
        }
        self.packed.drain(..ready);
        self.parcel.bundle.bytes += ready as u64;
        Ok(())
    }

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

impl Write for Packer<'_> {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        if self.plain.len() == FRAME_BYTES {
            self.end_frame(STRIDE)?;
        }
        let count = data.len().min(FRAME_BYTES - self.plain.len());
        self.plain.extend_from_slice(&data[..count]);
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;
    use crate::blobs::digest_of;
    use crate::cache::Parts;
    use crate::folder::Folder;

    #[test]
    fn a_long_stream_is_cut_into_whole_parts_and_reads_back() {
        let home = tempfile::tempdir_in("/var/tmp").unwrap();
        let cache = Cache::open(Folder::open(home.path()).unwrap(), 1000).unwrap();
        let mut data = vec![0; BUNDLE_PART_BYTES + 3 * FRAME_BYTES + 5];
        blake3::Hasher::new().finalize_xof().fill(&mut data[2 * FRAME_BYTES + 7..]);
        let Parcel { bundle, files } =
            Parcel::pack(&cache, |packer| Ok(packer.write_all(&data)?)).unwrap();
        let sizes = Vec::from_iter(files.iter().map(|file| file.metadata().unwrap().len()));
        assert_eq!(sizes, [BUNDLE_PART_BYTES as u64, bundle.bytes - BUNDLE_PART_BYTES as u64]);
        assert_eq!(Vec::from_iter(files.iter().map(|file| digest_of(file).unwrap())), bundle.blobs);
        let (parts, mut read) = (Parcel::find(&cache, bundle).unwrap().files.into(), Vec::new());
        crate::saved::unpack(Parts(parts)).unwrap().read_to_end(&mut read).unwrap();
        assert!(read == data);
    }
}
