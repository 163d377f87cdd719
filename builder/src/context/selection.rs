//! The files that one COPY or ADD takes, as a tar archive in which root owns them.

use std::fs::{self, File, Metadata};
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Component, Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use mayfly_proto::limits::MAX_IMAGE_BYTES;
use mayfly_proto::unix_time;
use tar::EntryType;

use super::unreadable;
use crate::recipe::{Files, header};
use crate::section::{Section, buffered};

type Tar<'a> = tar::Builder<&'a mut dyn Write>;

pub struct Selection {
    sources: Vec<Source>,
    /// Before the first file was looked at.
    started: Duration,
}

pub(super) enum Source {
    Folder {
        top: PathBuf,
        meta: Metadata,
        entries: Vec<Entry>,
    },
    /// With `unpack`, a tar archive stands for its contents.
    File {
        top: PathBuf,
        meta: Metadata,
        name: PathBuf,
        unpack: bool,
    },
    Text {
        name: String,
        text: String,
    },
}

pub(super) struct Entry {
    pub path: PathBuf,
    pub meta: Metadata,
}

impl Selection {
    pub fn new() -> Self {
        Self { sources: Vec::new(), started: unix_time() }
    }

    pub(super) fn push(&mut self, source: Source) {
        self.sources.push(source);
    }

    pub fn push_text(&mut self, name: String, text: String) {
        self.push(Source::Text { name, text });
    }

    pub fn is_empty(&self) -> bool {
        self.sources.is_empty()
    }

    /// A file that changed within one tick of its filesystem's clock could change again unseen.
    fn stamp(&self, hash: &mut blake3::Hasher, path: &Path, meta: &Metadata) -> Option<()> {
        let changed =
            Duration::new(meta.ctime().try_into().ok()?, meta.ctime_nsec().try_into().ok()?);
        let tick = Duration::from_millis(if changed.subsec_nanos() == 0 { 2000 } else { 50 });
        hash.update(path.as_os_str().as_bytes())
            .update(b"\0")
            .update(&changed.as_nanos().to_le_bytes());
        for number in
            [meta.dev(), meta.ino(), meta.len(), meta.mode().into(), meta.mtime().cast_unsigned()]
        {
            hash.update(&number.to_le_bytes());
        }
        (changed + tick < self.started).then_some(())
    }
}

impl Files for Selection {
    fn fingerprint(&self) -> Option<String> {
        let mut hash = blake3::Hasher::new();
        for source in &self.sources {
            match source {
                Source::Folder { top, meta, entries } => {
                    self.stamp(&mut hash, top, meta)?;
                    entries
                        .iter()
                        .try_for_each(|Entry { path, meta }| self.stamp(&mut hash, path, meta))?;
                }
                Source::File { top, meta, name, unpack } => {
                    self.stamp(&mut hash, top, meta)?;
                    write!(hash, "{name:?}{unpack}").ok()?;
                }
                Source::Text { name, text } => write!(hash, "{name:?}{text:?}").ok()?,
            }
        }
        Some(hash.finalize().to_string())
    }

    fn pack(&self, to: &mut dyn Write) -> Result<()> {
        let mut tar = Tar::new(to);
        for (number, source) in self.sources.iter().enumerate() {
            let folder = PathBuf::from(number.to_string());
            match source {
                Source::Folder { top, meta, entries } => {
                    append(&mut tar, &folder, top, meta)?;
                    for Entry { path, meta } in entries {
                        append(&mut tar, &folder.join(path), &top.join(path), meta)?;
                    }
                }
                Source::File { top, meta, unpack: true, .. }
                    if let archive = open(top, meta)?
                        && archive.is_tar() =>
                {
                    let unpacked = unpack(&mut tar, &folder, &archive);
                    unpacked.with_context(|| format!("can't unpack {}", top.display()))?;
                }
                Source::File { top, meta, name, .. } => {
                    append(&mut tar, &folder.join(name), top, meta)?
                }
                Source::Text { name, text } => {
                    let mut header = header(EntryType::Regular, 0o644, self.started.as_secs());
                    header.set_size(text.len() as u64);
                    tar.append_data(&mut header, folder.join(name), text.as_bytes())?;
                }
            }
        }
        Ok(tar.finish()?)
    }
}

/// Only the file that was selected, even if a link has since been put on the way to it.
fn open(path: &Path, selected: &Metadata) -> Result<Section> {
    let file =
        File::options().read(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(path);
    let file = file.with_context(|| unreadable(path))?;
    let found = file.metadata()?;
    ensure!(
        (found.dev(), found.ino()) == (selected.dev(), selected.ino()),
        "{} was replaced during the build; build again",
        path.display()
    );
    Section::whole(file)
}

fn append(tar: &mut Tar, name: &Path, path: &Path, meta: &Metadata) -> Result<()> {
    let header = |kind| header(kind, meta.mode(), meta.mtime().try_into().unwrap_or_default());
    let appended = if meta.is_dir() {
        tar.append_data(&mut header(EntryType::Directory), name, io::empty())
    } else if meta.is_symlink() {
        fs::read_link(path)
            .and_then(|target| tar.append_link(&mut header(EntryType::Symlink), name, target))
    } else {
        let (file, mut header) = (open(path, meta)?, header(EntryType::Regular));
        header.set_size(file.len());
        tar.append_data(&mut header, name, buffered(file.len(), file))
    };
    appended.with_context(|| format!("can't copy {}", path.display()))
}

/// Owners and xattrs stay as the archive has them.
fn unpack(tar: &mut Tar, folder: &Path, archive: &Section) -> Result<()> {
    let within = |path: &Path| {
        path.components().try_fold(folder.to_owned(), |sofar, part| match part {
            Component::Normal(name) => Ok(sofar.join(name)),
            Component::ParentDir => bail!("its entry {} leads out of it", path.display()),
            _ => Ok(sofar),
        })
    };
    tar.append_data(&mut header(EntryType::Directory, 0o755, 0), folder, io::empty())?;
    let mut bytes = 0;
    for entry in tar::Archive::new(archive.decompressed()?.take(MAX_IMAGE_BYTES)).entries()? {
        let mut entry = entry?;
        let (old, name) = (entry.header().clone(), within(&entry.path()?)?);
        let kind = match old.entry_type() {
            EntryType::XGlobalHeader => continue,
            EntryType::GNUSparse | EntryType::Continuous => EntryType::Regular,
            kind => kind,
        };
        let mut header = header(kind, old.mode()?, old.mtime().unwrap_or_default());
        header.set_uid(old.uid().unwrap_or_default());
        header.set_gid(old.gid().unwrap_or_default());
        if kind.is_character_special() || kind.is_block_special() {
            header.set_device_major(old.device_major()?.unwrap_or_default())?;
            header.set_device_minor(old.device_minor()?.unwrap_or_default())?;
        }
        let records = entry.pax_extensions()?.into_iter().flatten().flatten();
        let records = records.filter_map(|record| Some((record.key().ok()?, record.value_bytes())));
        tar.append_pax_extensions(records.filter(|(key, _)| key.starts_with("SCHILY.xattr.")))?;
        match entry.link_name()? {
            Some(target) if kind.is_hard_link() => {
                tar.append_link(&mut header, name, within(&target)?)?
            }
            Some(target) if kind.is_symlink() => tar.append_link(&mut header, name, target)?,
            _ => {
                let size = if kind.is_file() { entry.size() } else { 0 };
                bytes = size.saturating_add(bytes);
                ensure!(bytes <= MAX_IMAGE_BYTES, "it expands past {MAX_IMAGE_BYTES} bytes");
                header.set_size(size);
                let mut data = (&mut entry).take(size);
                tar.append_data(&mut header, name, &mut data)?;
                ensure!(data.limit() == 0, "it is cut short");
            }
        }
    }
    Ok(())
}
