//! A file that only its owner can read, and that takes its name only once it is whole and synced.

use std::fs::File;
use std::path::{Path, PathBuf, absolute};

use anyhow::{Result, ensure};
use tempfile::NamedTempFile;

/// Dropping it leaves any earlier file of that name as it was.
pub struct Draft {
    file: NamedTempFile,
    path: PathBuf,
}

impl Draft {
    pub fn of(path: &Path) -> Result<Self> {
        // The rename would replace a device or a link, such as /dev/stdout.
        let is_special = path == "-" || path.symlink_metadata().is_ok_and(|meta| !meta.is_file());
        ensure!(!is_special, "it is not a plain file");
        let path = absolute(path)?;
        Ok(Self { file: NamedTempFile::new_in(path.with_file_name(""))?, path })
    }

    pub fn file(&self) -> &File {
        self.file.as_file()
    }

    pub fn keep(self) -> Result<()> {
        self.file().sync_all()?;
        self.file.persist(&self.path)?;
        Ok(File::open(self.path.with_file_name(""))?.sync_all()?)
    }
}
