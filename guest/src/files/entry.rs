//! What is told of one file.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::{fs, io};

use mayfly_proto::guest::FileEntry;
use mayfly_proto::guest::file_entry::Kind;
use rustix::buffer::spare_capacity;
use rustix::fs::XattrFlags;

use crate::account::Tables;

/// Of the extended attributes that hold a file's metadata. Programs in E2B's sandboxes rely on it.
const PREFIX: &str = "user.e2b.";
/// The kernel's limit, on a value and on a list of names.
const MAX_XATTR_BYTES: usize = 64 << 10;

pub fn of(path: &Path, tables: &Tables) -> io::Result<FileEntry> {
    let own = fs::symlink_metadata(path)?;
    let (reached, link_target) = if own.is_symlink() {
        let target = fs::canonicalize(path).or_else(|_| fs::read_link(path)).unwrap_or_default();
        (fs::metadata(path).ok(), Some(target.to_string_lossy().into()))
    } else {
        (Some(own.clone()), None)
    };
    let kind = match &reached {
        Some(meta) if meta.is_file() => Kind::File,
        Some(meta) if meta.is_dir() => Kind::Folder,
        Some(_) => Kind::Other,
        None => Kind::BrokenLink,
    };
    Ok(FileEntry {
        path: path.to_string_lossy().into(),
        kind: kind.into(),
        mode: reached.as_ref().unwrap_or(&own).mode() & 0o7777,
        size: own.len(),
        owner: tables.user_name(own.uid()),
        group: tables.group_name(own.gid()),
        modified_unix_s: own.mtime(),
        modified_ns: own.mtime_nsec(),
        link_target,
        metadata: keys(path).into_iter().filter_map(|key| with_value(path, key)).collect(),
    })
}

/// Replaces all that the file had.
pub fn set_metadata(path: &Path, metadata: &BTreeMap<String, String>) -> io::Result<()> {
    for key in keys(path) {
        rustix::fs::removexattr(path, format!("{PREFIX}{key}"))?;
    }
    for (key, value) in metadata {
        rustix::fs::setxattr(
            path,
            format!("{PREFIX}{key}"),
            value.as_bytes(),
            XattrFlags::empty(),
        )?;
    }
    Ok(())
}

fn keys(path: &Path) -> Vec<String> {
    let mut names = Vec::with_capacity(MAX_XATTR_BYTES);
    let _its_filesystem_has_none = rustix::fs::listxattr(path, spare_capacity(&mut names));
    let names = names.split(|&byte| byte == 0).filter_map(|name| str::from_utf8(name).ok());
    names.filter_map(|name| Some(name.strip_prefix(PREFIX)?.into())).collect()
}

fn with_value(path: &Path, key: String) -> Option<(String, String)> {
    let mut value = Vec::with_capacity(MAX_XATTR_BYTES);
    rustix::fs::getxattr(path, format!("{PREFIX}{key}"), spare_capacity(&mut value)).ok()?;
    Some((key, String::from_utf8_lossy(&value).into()))
}
