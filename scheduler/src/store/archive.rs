//! The archive's files on disk.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use mayfly_proto::fleet::FileSpan;
use parking_lot::Mutex;

use super::Listing;
use crate::frame;

/// About how much one read returns.
pub const READ_BYTES: u64 = 1 << 20;

pub struct Archive {
    dir: PathBuf,
    unsynced: Mutex<BTreeSet<u64>>,
    /// Held through a sync, so that a second one does not return before the first's files are safe.
    syncing: Mutex<()>,
}

impl Archive {
    pub fn open(dir: &Path) -> Result<Self> {
        let dir = dir.join("archive");
        fs::create_dir_all(&dir)?;
        Ok(Self { dir, unsynced: Mutex::default(), syncing: Mutex::default() })
    }

    fn path(&self, file: u64) -> PathBuf {
        self.dir.join(file.to_string())
    }

    pub fn write(&self, file: u64, offset: u64, frames: &[u8]) -> Result<()> {
        let path = self.path(file);
        let opened = File::options().write(true).create(true).truncate(false).open(&path);
        opened
            .and_then(|opened| opened.write_all_at(frames, offset))
            .with_context(|| format!("can't write {}", path.display()))?;
        self.unsynced.lock().insert(file);
        Ok(())
    }

    /// The payload of one frame.
    pub fn payload(&self, file: u64, offset: u64) -> Result<Bytes> {
        let mut frame = self.read(FileSpan { file, start: offset, end: u64::MAX }, 0)?;
        frame::split(&mut frame).with_context(|| self.damage(file))
    }

    /// Whole frames from the start of a span, at least one, and all checked.
    pub fn frames(&self, span: FileSpan) -> Result<Bytes> {
        self.frames_within(span, READ_BYTES)
    }

    pub fn frames_within(&self, span: FileSpan, bytes: u64) -> Result<Bytes> {
        let bytes = self.read(span, bytes.min(span.end - span.start))?;
        let mut rest = bytes.clone();
        while rest.first_chunk().is_some_and(|&header| frame::size(header) <= rest.len()) {
            frame::split(&mut rest).with_context(|| self.damage(span.file))?;
        }
        Ok(bytes.slice(..bytes.len() - rest.len()))
    }

    /// Reads `least` bytes, or the first frame if that is more.
    fn read(&self, span: FileSpan, least: u64) -> Result<Bytes> {
        let read = || {
            let (file, mut header) = (File::open(self.path(span.file))?, [0; frame::HEADER]);
            file.read_exact_at(&mut header, span.start)?;
            let size = (frame::size(header) as u64).max(least);
            ensure!(
                span.start + size <= span.end.min(file.metadata()?.len()),
                "a frame is cut short"
            );
            let mut bytes = vec![0; usize::try_from(size)?];
            file.read_exact_at(&mut bytes, span.start)?;
            Ok(bytes.into())
        };
        read().with_context(|| self.damage(span.file))
    }

    fn damage(&self, file: u64) -> String {
        format!("{} is damaged", self.path(file).display())
    }

    pub fn sync(&self) -> Result<()> {
        let _one_at_a_time = self.syncing.lock();
        for file in std::mem::take(&mut *self.unsynced.lock()) {
            match File::open(self.path(file)) {
                Err(error) if error.kind() == std::io::ErrorKind::NotFound => {}
                opened => opened
                    .and_then(|opened| opened.sync_data())
                    .context("can't sync the archive")?,
            }
        }
        Ok(File::open(&self.dir)?.sync_all()?)
    }

    /// Deletes the files that a stored checkpoint has outlived.
    pub fn keep_only(&self, listing: &Listing) -> Result<()> {
        for entry in fs::read_dir(&self.dir)? {
            let file = entry?.file_name().to_str().and_then(|name| name.parse().ok());
            if let Some(file) =
                file.filter(|file| *file <= listing.counter && !listing.files.contains_key(file))
            {
                fs::remove_file(self.path(file))?;
            }
        }
        Ok(())
    }
}
