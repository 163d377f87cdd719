//! An inode in its 64-byte form, the only one that has an mtime, and the xattrs that follow it.

use rustix::fs::FileType;

use crate::archive::{Entry, Kind};
use crate::budget::{MAX_NAME, MAX_XATTR_BYTES};
use crate::{Result, require};

pub const BYTES: usize = 64;
pub const LINKS_OFFSET: u64 = 44;

const EXTENDED: u16 = 1;
const INLINE_TAIL: u16 = 2 << 1;
const XATTR_HEADER: usize = 12;

pub struct Attributes {
    pub kind: FileType,
    mode: u16,
    uid: u32,
    gid: u32,
    mtime: (i64, u32),
    /// Encoded.
    xattrs: Box<[u8]>,
}

pub struct Inode<'a> {
    pub attributes: &'a Attributes,
    pub number: u32,
    pub links: u32,
    pub size: u64,
    /// The first block of its contents, or a device's number.
    pub address: u32,
    /// The end of its contents, if that is to follow the xattrs.
    pub tail: &'a [u8],
}

impl Attributes {
    /// Of a folder that has no entry.
    pub fn implied() -> Self {
        let kind = FileType::Directory;
        Self { kind, mode: 0o755, uid: 0, gid: 0, mtime: (0, 0), xattrs: Box::default() }
    }

    pub fn of(entry: &Entry) -> Result<Self> {
        let kind = match entry.kind {
            Kind::File { .. } | Kind::HardLink(_) => FileType::RegularFile,
            Kind::Folder => FileType::Directory,
            Kind::Symlink(_) => FileType::Symlink,
            Kind::Char { .. } => FileType::CharacterDevice,
            Kind::Block { .. } => FileType::BlockDevice,
            Kind::Fifo => FileType::Fifo,
        };
        let mode = if kind == FileType::Symlink { 0o777 } else { entry.mode };
        let xattrs = encode_xattrs(entry, kind)?.into();
        Ok(Self { kind, mode, uid: entry.uid, gid: entry.gid, mtime: entry.mtime, xattrs })
    }

    pub fn xattr_bytes(&self) -> usize {
        self.xattrs.len()
    }
}

impl Inode<'_> {
    pub fn encode(&self) -> Vec<u8> {
        let Attributes { kind, mode, uid, gid, mtime, xattrs } = self.attributes;
        let format = if self.tail.is_empty() { EXTENDED } else { EXTENDED | INLINE_TAIL };
        let words = xattrs.len().checked_sub(XATTR_HEADER).map_or(0, |bytes| bytes / 4 + 1);
        [
            &format.to_le_bytes()[..],
            &u16::try_from(words).expect("xattrs are bounded").to_le_bytes(),
            &(kind.as_raw_mode() | u32::from(*mode)).to_le_bytes(),
            &self.size.to_le_bytes(),
            &self.address.to_le_bytes(),
            &self.number.to_le_bytes(),
            &uid.to_le_bytes(),
            &gid.to_le_bytes(),
            &mtime.0.to_le_bytes(),
            &mtime.1.to_le_bytes(),
            &self.links.to_le_bytes(),
            &[0; 16],
            xattrs,
            self.tail,
        ]
        .concat()
    }
}

pub fn device_number(major: u32, minor: u32) -> Result<u32> {
    require(major < 1 << 12 && minor < 1 << 20, || format!("Linux has no device {major}:{minor}"))?;
    Ok((minor & 0xff) | (major << 8) | ((minor & !0xff) << 12))
}

fn encode_xattrs(entry: &Entry, kind: FileType) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    for (name, value) in &entry.xattrs {
        let Some((namespace, rest)) = namespace_of(name, kind) else { continue };
        require(name.len() <= MAX_NAME && !name.contains(&0), || {
            format!("an xattr's name takes at most {MAX_NAME} bytes, and none is NUL")
        })?;
        let size = u16::try_from(value.len()).map_err(|_| "an xattr takes at most 65535 bytes")?;
        bytes.resize(bytes.len().max(XATTR_HEADER), 0);
        bytes.extend([u8::try_from(rest.len()).expect("it was checked"), namespace]);
        bytes.extend([&size.to_le_bytes(), rest, value].concat());
        bytes.resize(bytes.len().next_multiple_of(4), 0);
        require(bytes.len() <= MAX_XATTR_BYTES, || {
            format!("a file's xattrs take at most {MAX_XATTR_BYTES} bytes")
        })?;
    }
    Ok(bytes)
}

/// None for an xattr that Linux would not set on such a file, or that would steer the guest's overlay.
fn namespace_of(name: &[u8], kind: FileType) -> Option<(u8, &[u8])> {
    let (namespace, rest) = name.split_at(name.iter().position(|&byte| byte == b'.')? + 1);
    match (namespace, rest) {
        (_, b"") => None,
        (b"user.", _) if matches!(kind, FileType::RegularFile | FileType::Directory) => {
            Some((1, rest))
        }
        (b"system.", b"posix_acl_access") if kind != FileType::Symlink => Some((2, b"")),
        (b"system.", b"posix_acl_default") if kind == FileType::Directory => Some((3, b"")),
        (b"trusted.", _) if !rest.starts_with(b"overlay.") => Some((4, rest)),
        (b"security.", _) => Some((6, rest)),
        _ => None,
    }
}
