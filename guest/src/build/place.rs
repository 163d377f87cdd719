//! The writing half of COPY, by Docker's rules. It reads what `gather` describes.

use std::fs::{self, File, Permissions};
use std::io::{self, BufWriter, ErrorKind, Read, Write};
use std::os::unix::fs::{PermissionsExt, lchown, symlink};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use mayfly_proto::flow::MAX_CHUNK;
use rustix::fs::{AtFlags, CWD, FileType, Mode, Timespec, Timestamps, XattrFlags};
use rustix::io::Errno;
use tar::{Archive, Entry, EntryType};

use super::writer::{HEX_XATTR, XATTR};
use crate::account;

/// From `--chown` and `--chmod`.
#[derive(Clone, Copy, Default)]
pub struct Overrides {
    owner: Option<(u32, u32)>,
    mode: Option<u32>,
}

impl Overrides {
    pub fn parse(owner: &str, mode: &str) -> Result<Self> {
        let mut overrides = Self::default();
        if !owner.is_empty() {
            let account = account::resolve(owner).with_context(|| format!("--chown={owner}"))?;
            let group = if owner.contains(':') { account.gid } else { account.uid };
            overrides.owner = Some((account.uid, group));
        }
        if !mode.is_empty() {
            let bits = u32::from_str_radix(mode, 8).ok().filter(|&bits| bits <= 0o7777);
            overrides.mode = Some(bits.with_context(|| format!("--chmod={mode} is not octal"))?);
        }
        Ok(overrides)
    }
}

pub fn place(sources: impl Read, destination: &str, overrides: Overrides) -> Result<()> {
    let mut copy =
        Destination { top: Path::new("/").join(destination), overrides, folders: Vec::new() };
    if destination.ends_with('/') || destination.ends_with("/.") {
        copy.make_folders(&copy.top).with_context(|| format!("make the folder {destination}"))?;
    }
    let mut archive = Archive::new(sources);
    for entry in archive.entries()? {
        let mut entry = entry?;
        let (source, name) = split(&entry.path()?)?;
        ensure!(
            source == 0 || copy.top.is_dir(),
            "several sources need a folder to go into; end {destination} with a /"
        );
        copy.add(&mut entry, &name).with_context(|| {
            format!("copy {} to {destination}", Path::new(".").join(name).display())
        })?;
    }
    // The sender would take unread padding for a failure.
    io::copy(&mut archive.into_inner(), &mut io::sink())?;
    copy.folders.iter().try_for_each(|(path, mtime)| set_mtime(path, *mtime))
}

struct Destination {
    top: PathBuf,
    overrides: Overrides,
    /// Each gets its mtime once it has been filled.
    folders: Vec<(PathBuf, u64)>,
}

impl Destination {
    fn add(&mut self, entry: &mut Entry<impl Read>, name: &Path) -> Result<()> {
        let is_top = name.as_os_str().is_empty();
        let path =
            if is_top || !self.top.is_dir() { follow(&self.top)? } else { self.top.join(name) };
        if let Some(parent) = path.parent() {
            self.make_folders(parent)?;
        }
        let kind = entry.header().entry_type();
        if kind.is_dir() {
            // The destination stays as it is, and so does what a link leads to, as with /bin.
            let is_kept = (is_top && path.exists()) || path.is_symlink();
            self.make_folders(&path)?;
            if is_kept {
                return Ok(());
            }
            self.folders.push((path.clone(), entry.header().mtime()?));
            return self.describe(entry, &path);
        }
        let link = entry.link_name()?.unwrap_or_default().into_owned();
        let original = kind.is_hard_link().then(|| split(&link)).transpose()?;
        let original = original.map(|(_, name)| self.top.join(name));
        // Two patterns may match the same file.
        if original.as_ref() == Some(&path) {
            return Ok(());
        }
        match fs::remove_file(&path) {
            Err(error) if error.kind() == ErrorKind::IsADirectory => {
                bail!("a file can't replace the folder {}", path.display())
            }
            Err(error) if error.kind() != ErrorKind::NotFound => return Err(error.into()),
            _ => {}
        }
        if let Some(original) = original {
            return Ok(fs::hard_link(original, path)?);
        }
        match kind {
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                let mut file = BufWriter::with_capacity(MAX_CHUNK, File::create_new(&path)?);
                ensure!(io::copy(entry, &mut file)? == entry.size(), "it was cut short");
                file.flush()?;
            }
            EntryType::Symlink => symlink(link, &path)?,
            EntryType::Fifo => rustix::fs::mknodat(CWD, &path, FileType::Fifo, Mode::empty(), 0)?,
            EntryType::Char => make_device(entry, &path, FileType::CharacterDevice)?,
            EntryType::Block => make_device(entry, &path, FileType::BlockDevice)?,
            other => bail!("it is of the unknown kind {other:?}"),
        }
        self.describe(entry, &path)?;
        set_mtime(&path, entry.header().mtime()?)
    }

    /// The owner comes first, as changing it clears setuid and capabilities.
    fn describe(&self, entry: &mut Entry<impl Read>, path: &Path) -> Result<()> {
        let header = entry.header();
        let (user, group) = match self.overrides.owner {
            Some(owner) => owner,
            None => (header.uid()?.try_into()?, header.gid()?.try_into()?),
        };
        lchown(path, Some(user), Some(group))?;
        let mode = self.overrides.mode.unwrap_or(header.mode()?);
        let is_link = header.entry_type().is_symlink();
        for record in entry.pax_extensions()?.into_iter().flatten() {
            let record = record?;
            let (name, value) = match record.key()? {
                key if let Some(name) = key.strip_prefix(XATTR) => {
                    (name, record.value_bytes().to_vec())
                }
                key if let Some(name) = key.strip_prefix(HEX_XATTR) => {
                    (name, from_hex(record.value_bytes())?)
                }
                _ => continue,
            };
            match rustix::fs::lsetxattr(path, name, &value, XattrFlags::empty()) {
                // Such as those of macOS.
                Err(Errno::NOTSUP) => {}
                outcome => outcome.with_context(|| format!("set the xattr {name}"))?,
            }
        }
        // After the xattrs, as an ACL would set it back.
        if !is_link {
            fs::set_permissions(path, Permissions::from_mode(mode))?;
        }
        Ok(())
    }

    fn make_folders(&self, path: &Path) -> Result<()> {
        if path.is_dir() {
            return Ok(());
        }
        let path = follow(path)?;
        ensure!(!path.exists(), "{} is not a folder", path.display());
        self.make_folders(path.parent().context("there is no root")?)?;
        // With `..` at its end, it exists once its parent does.
        if !path.is_dir() {
            fs::create_dir(&path)?;
            fs::set_permissions(&path, Permissions::from_mode(0o755))?;
            let (user, group) = self.overrides.owner.unzip();
            lchown(&path, user, group)?;
        }
        Ok(())
    }
}

/// Into the number of its source, and the rest.
fn split(name: &Path) -> Result<(usize, PathBuf)> {
    let mut parts = name.components();
    let source = parts.next().and_then(|source| source.as_os_str().to_str()?.parse().ok());
    let is_plain = parts.clone().all(|part| matches!(part, Component::Normal(_)));
    let source = source.filter(|_| is_plain);
    Ok((source.with_context(|| format!("{name:?} is not within a source"))?, parts.collect()))
}

/// Where a path that may be a link leads, even if nothing is there yet.
fn follow(path: &Path) -> Result<PathBuf> {
    if let Err(Errno::LOOP) = rustix::fs::stat(path) {
        bail!("the links at {} form a loop", path.display());
    }
    let mut path: PathBuf = path.components().collect();
    while let Ok(target) = fs::read_link(&path) {
        path = path.with_file_name(target).components().collect();
    }
    Ok(path)
}

fn make_device(entry: &Entry<impl Read>, path: &Path, kind: FileType) -> Result<()> {
    let numbers = entry.header().device_major()?.zip(entry.header().device_minor()?);
    let (major, minor) = numbers.context("the device has no number")?;
    Ok(rustix::fs::mknodat(CWD, path, kind, Mode::empty(), rustix::fs::makedev(major, minor))?)
}

fn set_mtime(path: &Path, seconds: u64) -> Result<()> {
    let time = Timespec { tv_sec: seconds.cast_signed(), tv_nsec: 0 };
    let times = Timestamps { last_access: time, last_modification: time };
    Ok(rustix::fs::utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW)?)
}

fn from_hex(hex: &[u8]) -> Result<Vec<u8>> {
    hex.chunks(2).map(|pair| Ok(u8::from_str_radix(str::from_utf8(pair)?, 16)?)).collect()
}
