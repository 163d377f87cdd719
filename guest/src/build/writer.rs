//! Writes files to a tar archive with all that an image keeps of them.

use std::collections::BTreeMap;
use std::fs::{self, File, Metadata};
use std::io::{self, Read, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;

use anyhow::{Context, Result};
use rustix::fs::{lgetxattr, lgetxattr_query, llistxattr, llistxattr_query};
use rustix::io::Errno;
use tar::{Builder, EntryType, Header};

pub const XATTR: &str = "SCHILY.xattr.";
/// The same with the value in hex. `tar` can't read a value that holds a newline.
pub const HEX_XATTR: &str = "MAYFLY.xattr.";

pub struct Writer<W: Write> {
    archive: Builder<W>,
    /// The first name of each file that has several, by device and inode.
    linked: BTreeMap<(u64, u64), Vec<u8>>,
    is_for_place: bool,
}

impl<W: Write> Writer<W> {
    pub fn new(out: W) -> Self {
        Self { archive: Builder::new(out), linked: BTreeMap::new(), is_for_place: false }
    }

    pub fn for_place(self) -> Self {
        Self { is_for_place: true, ..self }
    }

    /// Leaves out a socket, and a folder's contents.
    pub fn add(&mut self, path: &Path, name: &Path, meta: &Metadata) -> Result<()> {
        self.try_add(path, name.as_os_str().as_bytes().into(), meta)
            .with_context(|| format!("pack {}", path.display()))
    }

    /// An empty file, which says all by its name.
    pub fn add_marker(&mut self, name: &Path) -> Result<()> {
        self.append(blank(EntryType::Regular), name.as_os_str().as_bytes(), &[], io::empty())
    }

    pub fn finish(self) -> Result<()> {
        Ok(self.archive.into_inner()?.flush()?)
    }

    fn try_add(&mut self, path: &Path, mut name: Vec<u8>, meta: &Metadata) -> Result<()> {
        let Some(kind) = kind_of(meta) else { return Ok(()) };
        let mut header = blank(kind);
        header.set_mode(meta.mode() & 0o7777);
        header.set_uid(meta.uid().into());
        header.set_gid(meta.gid().into());
        header.set_mtime(meta.mtime().try_into().unwrap_or(0));
        if meta.nlink() > 1 && !meta.is_dir() {
            let first = self.linked.entry((meta.dev(), meta.ino())).or_insert(name.clone()).clone();
            if first != name {
                header.set_entry_type(EntryType::Link);
                return self.append(header, &name, &first, io::empty());
            }
        }
        self.add_xattrs(path)?;
        let mut target = Vec::new();
        match kind {
            EntryType::Regular => {
                header.set_size(meta.len());
                // A background process may still be writing, and the size is in the header.
                let contents = File::open(path)?.chain(io::repeat(0)).take(meta.len());
                return self.append(header, &name, &[], contents);
            }
            EntryType::Directory => name.push(b'/'),
            EntryType::Symlink => target = fs::read_link(path)?.into_os_string().into_vec(),
            _ => {
                header.set_device_major(rustix::fs::major(meta.rdev()))?;
                header.set_device_minor(rustix::fs::minor(meta.rdev()))?;
            }
        }
        self.append(header, &name, &target, io::empty())
    }

    fn add_xattrs(&mut self, path: &Path) -> Result<()> {
        let names = fetch(llistxattr_query(path), |buffer| llistxattr(path, buffer))?;
        let names = names.unwrap_or_default();
        let mut records = BTreeMap::new();
        for name in names.split(|&byte| byte == 0) {
            if name.is_empty() || name.starts_with(b"trusted.overlay.") {
                continue;
            }
            let Some(value) = xattr(path, name)? else { continue };
            let text = str::from_utf8(name).ok().filter(|name| !name.contains(['=', '\n']));
            let name = text.with_context(|| {
                format!("a tar archive can't hold an xattr named {}", name.escape_ascii())
            })?;
            if self.is_for_place {
                let hex = value.iter().flat_map(|byte| format!("{byte:02x}").into_bytes());
                records.insert([HEX_XATTR, name].concat(), hex.collect());
            } else {
                records.insert([XATTR, name].concat(), value);
            }
        }
        let records = records.iter().map(|(key, value)| (key.as_str(), value.as_slice()));
        Ok(self.archive.append_pax_extensions(records)?)
    }

    /// Not `append_link`, which would tidy the target.
    fn append(
        &mut self,
        mut header: Header,
        name: &[u8],
        target: &[u8],
        mut contents: impl Read,
    ) -> Result<()> {
        let fields = header.as_old_mut();
        for (field, text, long) in [
            (&mut fields.name, name, EntryType::GNULongName),
            (&mut fields.linkname, target, EntryType::GNULongLink),
        ] {
            field.iter_mut().zip(text).for_each(|(slot, byte)| *slot = *byte);
            if text.len() > field.len() {
                let mut header = blank(long);
                header.set_size(u64::try_from(text.len())? + 1);
                self.archive.append_data(&mut header, "@LongLink", text.chain(&[0][..]))?;
            }
        }
        header.set_cksum();
        // `Builder::append` would read 8 KiB at a time, and not straight into the buffer.
        let out = self.archive.get_mut();
        out.write_all(header.as_bytes())?;
        let padding = io::copy(&mut contents, out)?.wrapping_neg() % 512;
        Ok(out.write_all(&[0; 512][..padding.try_into()?])?)
    }
}

fn blank(kind: EntryType) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_size(0);
    header.set_mode(0);
    header.set_uid(0);
    header.set_gid(0);
    header
}

fn kind_of(meta: &Metadata) -> Option<EntryType> {
    let kind = meta.file_type();
    [
        (kind.is_file(), EntryType::Regular),
        (kind.is_dir(), EntryType::Directory),
        (kind.is_symlink(), EntryType::Symlink),
        (kind.is_fifo(), EntryType::Fifo),
        (kind.is_char_device(), EntryType::Char),
        (kind.is_block_device(), EntryType::Block),
    ]
    .into_iter()
    .find_map(|(is, kind)| is.then_some(kind))
}

pub fn xattr(path: &Path, name: &[u8]) -> io::Result<Option<Vec<u8>>> {
    fetch(lgetxattr_query(path, name), |buffer| lgetxattr(path, name, buffer))
}

fn fetch(
    size: Result<usize, Errno>,
    fill: impl FnOnce(&mut [u8]) -> Result<usize, Errno>,
) -> io::Result<Option<Vec<u8>>> {
    let mut buffer = match size {
        Err(Errno::NODATA | Errno::NOTSUP) => return Ok(None),
        size => vec![0; size?],
    };
    if !buffer.is_empty() {
        let size = fill(&mut buffer)?;
        buffer.truncate(size);
    }
    Ok(Some(buffer))
}
