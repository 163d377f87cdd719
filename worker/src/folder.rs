//! A folder that stays within reach after the worker has given up root.

use std::fs::{self, File};
use std::os::fd::{AsFd, AsRawFd};
use std::path::{Path, PathBuf};

use anyhow::Result;
use mayfly_proto::durable;

/// Its paths go through an open descriptor. So they need no right to the folders above, and they
/// are short enough to name a socket.
pub struct Folder(File);

impl Folder {
    /// Makes the folder, for its owner alone, if it is missing.
    pub fn open(path: &Path) -> Result<Self> {
        durable::make_private_folder(path).map(Self)
    }

    pub fn file(&self) -> &File {
        &self.0
    }

    pub fn path(&self) -> PathBuf {
        path_of(&self.0)
    }

    pub fn join(&self, name: impl AsRef<Path>) -> PathBuf {
        self.path().join(name)
    }

    pub fn names(&self) -> Result<Vec<String>> {
        let entries = fs::read_dir(self.path())?;
        entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
    }
}

pub fn path_of(fd: impl AsFd) -> PathBuf {
    format!("/proc/self/fd/{}", fd.as_fd().as_raw_fd()).into()
}
