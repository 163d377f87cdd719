//! A node's private files, which a crash leaves either old or new.

use std::fs::{self, DirBuilder, File};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;

use anyhow::{Context, Result};

/// Replaces a file, whole and durably, with one that only its owner can read.
pub fn replace(path: &Path, contents: impl AsRef<[u8]>) -> Result<()> {
    let write = || {
        let draft = path.with_added_extension("new");
        let mut file =
            File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
        file.write_all(contents.as_ref())?;
        file.sync_all()?;
        fs::rename(&draft, path)?;
        File::open(std::path::absolute(path)?.with_file_name(""))?.sync_all()
    };
    write().with_context(|| format!("can't write {}", path.display()))
}

/// Makes a folder, for its owner alone, if it is missing, and opens it.
pub fn make_private_folder(path: &Path) -> Result<File> {
    let opened =
        DirBuilder::new().recursive(true).mode(0o700).create(path).and_then(|()| File::open(path));
    opened.with_context(|| format!("can't open the folder {}", path.display()))
}
