//! Whether only root can decide what a path holds.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};

const WRITABLE_BY_OTHERS: u32 = 0o022;
/// In such a folder, nobody can replace another's file.
const STICKY: u32 = 0o1000;

pub fn require_roots_own(path: &Path) -> Result<()> {
    // This also rules out a loop of links.
    let about = fs::metadata(path).with_context(|| format!("can't read {}", path.display()))?;
    ensure!(about.is_file(), "{} is not a regular file", path.display());
    check_the_way(path).with_context(|| format!("{} must be root's alone", path.display()))
}

fn check_the_way(path: &Path) -> Result<()> {
    // It is root, except in unit tests.
    let ourselves = rustix::process::geteuid().as_raw();
    for step in path.ancestors() {
        let (about, name) = (fs::symlink_metadata(step)?, step.display());
        let owner = about.uid();
        ensure!(owner == 0 || owner == ourselves, "{name} belongs to uid {owner}; use chown");
        if about.is_symlink() {
            check_the_way(&step.with_file_name(fs::read_link(step)?))?;
            continue;
        }
        let is_guarded = about.is_dir() && about.mode() & STICKY != 0;
        let is_closed = about.mode() & WRITABLE_BY_OTHERS == 0;
        ensure!(is_closed || is_guarded, "others can write to {name}; use chmod go-w");
    }
    Ok(())
}
