//! The cache of snapshots, which the workers of one user share.
//!
//! ```text
//! KEY.draft/ ── baked under an exclusive lock ──► KEY/ ── evicted when old and unlocked
//! ```

pub mod sparse;

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};

use crate::folder::{Folder, path_of};
use crate::vmm::file;

const MOST_KEPT: usize = 32;

/// All that a VM is restored from.
pub struct Snapshot {
    pub memory: File,
    pub state: File,
    pub disk: File,
    /// Missing for a saved VM.
    pub baked: Option<Baked>,
}

pub struct Baked {
    pub key: String,
    /// Locked, so that the snapshot is not evicted while it is being read.
    folder: File,
}

pub enum Lookup {
    Found(Snapshot),
    /// Empty files, for the caller alone to fill and then publish.
    Draft(Snapshot),
}

pub struct Store(pub Folder);

impl Store {
    /// Waits while somebody else is baking this key.
    pub async fn look_up(&self, key: &str) -> Result<Lookup> {
        loop {
            match self.try_look_up(key) {
                // Either means that another process has just moved the folder or holds it.
                Err(error)
                    if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::WouldBlock) =>
                {
                    anyhow::ensure!(
                        self.0.file().metadata()?.nlink() > 0,
                        "the snapshot cache was deleted"
                    );
                    tokio::time::sleep(Duration::from_millis(50)).await;
                }
                lookup => return lookup.context("can't use the snapshot cache"),
            }
        }
    }

    fn draft_path(&self, key: &str) -> PathBuf {
        self.0.join(key).with_added_extension("draft")
    }

    fn try_look_up(&self, key: &str) -> io::Result<Lookup> {
        let (done, draft) = (self.0.join(key), self.draft_path(key));
        if let Ok(folder) = File::open(&done) {
            folder.try_lock_shared()?;
            folder.set_modified(SystemTime::now())?;
            let snapshot = Snapshot::open(key, folder, |path| File::open(path));
            if snapshot.as_ref().is_err_and(|error| error.kind() == ErrorKind::NotFound) {
                fs::remove_dir_all(done)?;
            }
            return snapshot.map(Lookup::Found);
        }
        fs::create_dir_all(&draft)?;
        let folder = File::open(&draft)?;
        folder.try_lock()?;
        if done.exists() {
            return Err(ErrorKind::WouldBlock.into());
        }
        Snapshot::open(key, folder, create_for_vmm).map(Lookup::Draft)
    }

    /// Snapshots have no checksum, so a name is given only to one that is wholly on disk.
    pub fn publish(&self, draft: Snapshot) -> Result<()> {
        for file in [&draft.memory, &draft.state, &draft.disk] {
            file.set_permissions(Permissions::from_mode(0o444))?;
            file.sync_all()?;
        }
        let Baked { key, folder } = draft.baked.context("it is no draft")?;
        folder.sync_all()?;
        fs::rename(self.draft_path(&key), self.0.join(&key))?;
        self.evict()
    }

    /// Has a snapshot that would not load baked again.
    pub fn discard(&self, key: &str) -> io::Result<()> {
        let folder = File::open(self.0.join(key))?;
        folder.try_lock()?;
        fs::remove_dir_all(self.0.join(key))
    }

    fn evict(&self) -> Result<()> {
        let mut names = self.0.names()?;
        names.sort_by_cached_key(|name| {
            fs::metadata(self.0.join(name)).and_then(|meta| meta.modified()).ok()
        });
        for name in names.iter().rev().skip(MOST_KEPT) {
            let _in_use = self.discard(name);
        }
        Ok(())
    }
}

impl Snapshot {
    fn open(key: &str, folder: File, open: impl Fn(&Path) -> io::Result<File>) -> io::Result<Self> {
        let open = |name| open(&path_of(&folder).join(name));
        let (memory, state, disk) = (open(file::MEMORY)?, open(file::STATE)?, open(file::DISK)?);
        Ok(Self { memory, state, disk, baked: Some(Baked { key: key.into(), folder }) })
    }
}

/// A new file that a VMM of any uid can write once it is shared. Its folder keeps all others out.
pub fn create_for_vmm(path: &Path) -> io::Result<File> {
    // The VMM of a worker that crashed may still have the old one open.
    let _none_yet = fs::remove_file(path);
    let file = File::create_new(path)?;
    file.set_permissions(Permissions::from_mode(0o666))?;
    Ok(file)
}
