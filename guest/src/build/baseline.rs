//! Finds what has changed from the overlay's upper folder alone, so that the image's size costs
//! nothing.

use std::ffi::OsStr;
use std::fs::{self, File, Metadata};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use prost::Message;

use super::writer::xattr;
use super::{is_agents, walk};

/// The upper folder at one moment.
#[derive(Message)]
pub struct Baseline {
    /// In the order of their paths.
    #[prost(message, repeated, tag = "1")]
    stamps: Vec<Stamp>,
}

#[derive(PartialEq, Message)]
struct Stamp {
    #[prost(bytes, tag = "1")]
    path: Vec<u8>,
    /// A whiteout, or a socket, which no layer can hold.
    #[prost(bool, tag = "2")]
    absent: bool,
    /// For a folder: which folder of the template shows through it. Empty if it is the one of the
    /// same name.
    #[prost(bytes, optional, tag = "3")]
    lower: Option<Vec<u8>>,
    /// An inode's number may be used again, but not with the same ctime.
    #[prost(uint64, tag = "4")]
    inode: u64,
    #[prost(int64, tag = "5")]
    ctime_ns: i64,
    #[prost(uint64, tag = "6")]
    size: u64,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Change {
    Removed,
    /// For a folder, this says nothing of its contents.
    Written,
    /// A folder that has nothing to do with what was there.
    Replaced,
}

impl Baseline {
    pub fn scan(upper: &Path) -> Result<Self> {
        let mut stamps = Vec::new();
        walk(upper, |path, meta| {
            if !is_agents(path, meta) {
                stamps.push(Stamp::new(upper, path, meta)?);
            }
            Ok(())
        })?;
        Ok(Self { stamps })
    }

    pub fn load(path: &Path) -> Result<Self> {
        Ok(Self::decode(fs::read(path).context("read the build's list of files")?.as_slice())?)
    }

    /// Returns only once a change would get a later ctime than any in here.
    pub fn store(&self, path: &Path) -> Result<()> {
        let draft = path.with_extension("new");
        let file = File::create(&draft)
            .and_then(|mut file| file.write_all(&self.encode_to_vec()).map(|()| file))
            .context("write the build's list of files")?;
        let touch = || {
            file.set_modified(SystemTime::UNIX_EPOCH)?;
            file.metadata().map(|meta| ctime_ns(&meta))
        };
        let first = touch()?;
        while touch()? == first {
            std::thread::sleep(Duration::from_millis(1));
        }
        Ok(fs::rename(draft, path)?)
    }

    /// In the order of their paths. Nothing is listed below what was removed or replaced.
    pub fn changes<'a>(&'a self, now: &'a Self) -> Vec<(&'a Path, Change)> {
        let mut before = self.stamps.iter().peekable();
        let mut now = now.stamps.iter().peekable();
        let mut changes = Vec::new();
        let mut settled: Option<&Path> = None;
        while let Some(path) = before.peek().into_iter().chain(now.peek()).map(|s| s.path()).min() {
            let is_here = |stamp: &&Stamp| stamp.path() == path;
            let (old, new) = (before.next_if(is_here), now.next_if(is_here));
            if old == new || settled.is_some_and(|settled| path.starts_with(settled)) {
                continue;
            }
            let old_lower = old.map_or(Some(&[][..]), |old| old.lower.as_deref());
            let change = match new.filter(|new| !new.absent).map(|new| new.lower.as_deref()) {
                None if old.is_some_and(|old| old.absent) => continue,
                None => Change::Removed,
                Some(None) => Change::Written,
                // With the same folder beneath it, its contents can be compared one by one.
                Some(lower) if lower == old_lower => {
                    changes.push((path, Change::Written));
                    continue;
                }
                Some(_) => Change::Replaced,
            };
            changes.push((path, change));
            settled = Some(path);
        }
        changes
    }
}

impl Stamp {
    fn new(upper: &Path, path: &Path, meta: &Metadata) -> Result<Self> {
        let kind = meta.file_type();
        Ok(Self {
            path: path.as_os_str().as_bytes().into(),
            absent: kind.is_socket() || (kind.is_char_device() && meta.rdev() == 0),
            lower: kind.is_dir().then(|| lower_of(&upper.join(path))).transpose()?,
            inode: meta.ino(),
            ctime_ns: ctime_ns(meta),
            size: meta.len(),
        })
    }

    fn path(&self) -> &Path {
        OsStr::from_bytes(&self.path).as_ref()
    }
}

fn lower_of(folder: &Path) -> Result<Vec<u8>> {
    /// No path has this byte.
    const NOTHING: u8 = 0;
    if xattr(folder, b"trusted.overlay.opaque")?.is_some_and(|value| value == b"y") {
        return Ok(vec![NOTHING]);
    }
    Ok(xattr(folder, b"trusted.overlay.redirect")?.unwrap_or_default())
}

fn ctime_ns(meta: &Metadata) -> i64 {
    meta.ctime().wrapping_mul(1_000_000_000).wrapping_add(meta.ctime_nsec())
}
