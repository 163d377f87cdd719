//! The agent's way to the image's files, any of which may be a link, a pipe or a device.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::path::Path;

use rustix::fs::{CWD, FallocateFlags, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;
use rustix::mount::OpenTreeFlags;

const MAX_TABLE_BYTES: u64 = 2 << 20;

/// It stays writable when the `strict` profile seals the root.
pub struct Root(OwnedFd);

impl Root {
    pub fn new() -> io::Result<Self> {
        bare().map(Self)
    }

    /// Opens a plain file, or makes it and its folders.
    pub fn create(&self, path: &str, flags: OFlags) -> io::Result<File> {
        let open = || open_below(&self.0, path, flags | OFlags::CREATE, ResolveFlags::IN_ROOT);
        open().or_else(|_| {
            self.make_folder(&Path::new(path).with_file_name(""))?;
            open()
        })
    }

    fn make_folder(&self, path: &Path) -> io::Result<OwnedFd> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let open =
            || rustix::fs::openat2(&self.0, path, flags, Mode::empty(), ResolveFlags::IN_ROOT);
        if let (Err(Errno::NOENT), Some((parent, name))) =
            (open(), path.parent().zip(path.file_name()))
        {
            rustix::fs::mkdirat(self.make_folder(parent)?, name, Mode::from(0o755))?;
        }
        Ok(open()?)
    }

    /// Writes over the blocks that the file has, so a full disk is no obstacle unless it must grow.
    pub fn edit(&self, path: &str, edit: impl FnOnce(&[u8]) -> Vec<u8>) -> io::Result<()> {
        let file = self.create(path, OFlags::RDWR | OFlags::NOFOLLOW)?;
        let old = read_table(&file)?;
        let new = edit(&old);
        if !old.is_empty() && new.len() > old.len() {
            rustix::fs::fallocate(&file, FallocateFlags::KEEP_SIZE, 0, new.len() as u64)?;
        }
        file.write_all_at(&new, 0)?;
        if new.len() < old.len() { file.set_len(new.len() as u64) } else { Ok(()) }
    }
}

/// A mount of the root alone, without `/proc` or any other that lies over it.
pub fn bare() -> io::Result<OwnedFd> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    Ok(rustix::mount::open_tree(CWD, "/", flags)?)
}

/// Opens a plain file as a command sees it.
pub fn open_plain(path: &str, flags: OFlags) -> io::Result<File> {
    open_below(CWD, path, flags, ResolveFlags::empty())
}

fn open_below(top: impl AsFd, path: &str, flags: OFlags, how: ResolveFlags) -> io::Result<File> {
    let mode = Mode::from(if flags.contains(OFlags::CREATE) { 0o644 } else { 0 });
    let flags = flags | OFlags::CLOEXEC | OFlags::NONBLOCK | OFlags::NOCTTY;
    let file = File::from(rustix::fs::openat2(top, path, flags, mode, how)?);
    if file.metadata()?.is_file() { Ok(file) } else { Err(io::Error::other("not a plain file")) }
}

pub fn read_table(file: &File) -> io::Result<Vec<u8>> {
    let mut table = Vec::with_capacity(2048);
    if file.take(MAX_TABLE_BYTES + 1).read_to_end(&mut table)? as u64 > MAX_TABLE_BYTES {
        return Err(io::Error::other(format!("it has more than {MAX_TABLE_BYTES} bytes")));
    }
    Ok(table)
}
