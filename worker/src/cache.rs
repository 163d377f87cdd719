//! Files that the worker can fetch or make again: blobs, root images, and saved VMs' memory and disks.
//!
//! ```text
//! a draft ─► unsynced/KEY ─► synced/KEY, if it is worth keeping through a restart ─► evicted
//! ```
//!
//! Content is checked once, as it arrives. A file that is open through here is locked, and stays.

use std::collections::{HashMap, VecDeque};
use std::fs::{self, File, FileTimes, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::PathBuf;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result};
use futures_util::{StreamExt, TryStreamExt, stream};
use mayfly_proto::limits::MIB;
use mayfly_proto::types::Bundle;
use parking_lot::Mutex;
use tempfile::NamedTempFile;

use crate::folder::Folder;
use crate::host;
use crate::link::Schedulers;

const DOWNLOADS_AT_ONCE: usize = 4;
const EVICTION_INTERVAL: Duration = Duration::from_secs(1);
const SHELVES: [&str; 2] = ["unsynced", "synced"];

#[derive(Clone, Copy, PartialEq)]
pub enum Keep {
    UntilRestart,
    Durably,
}

pub struct Cache {
    folder: Folder,
    budget_bytes: u64,
    making: Mutex<HashMap<String, Weak<tokio::sync::Mutex<()>>>>,
    /// When it was last trimmed, and how much has been added since.
    trimmed: Mutex<(Instant, u64)>,
}

impl Cache {
    pub fn open(folder: Folder, budget_mib: u64) -> Result<Arc<Self>> {
        for name in ["drafts", SHELVES[0]] {
            let _there_was_none = fs::remove_dir_all(folder.join(name));
        }
        ["drafts"]
            .into_iter()
            .chain(SHELVES)
            .try_for_each(|name| fs::create_dir_all(folder.join(name)))?;
        Ok(Arc::new(Self {
            folder,
            budget_bytes: budget_mib * MIB,
            making: Mutex::default(),
            trimmed: Mutex::new((Instant::now(), 0)),
        }))
    }

    /// Any text can be a key.
    fn path(&self, shelf: &str, key: &str) -> PathBuf {
        self.folder.join(shelf).join(mayfly_proto::id::digest(key))
    }

    pub fn find(&self, key: &str) -> Option<File> {
        // In this order, a file that is moving between the shelves is not missed.
        let file = SHELVES.into_iter().find_map(|shelf| File::open(self.path(shelf, key)).ok())?;
        file.lock_shared().ok()?;
        let _only_evicted_sooner = file.set_times(FileTimes::new().set_accessed(SystemTime::now()));
        (file.metadata().ok()?.nlink() > 0).then_some(file)
    }

    pub fn is_short_of_disk(&self) -> bool {
        host::is_short_of_disk(&self.folder.path())
    }

    pub fn draft(&self) -> io::Result<NamedTempFile> {
        NamedTempFile::new_in(self.folder.join("drafts"))
    }

    pub fn add(self: &Arc<Self>, key: &str, draft: NamedTempFile, keep: Keep) -> Result<File> {
        if let Some(known) = self.find(key) {
            return Ok(known);
        }
        // A VMM has a uid of its own. The folder keeps all others out.
        draft.as_file().set_permissions(Permissions::from_mode(0o444))?;
        let (file, [unsynced, synced]) =
            (File::open(draft.path())?, SHELVES.map(|shelf| self.path(shelf, key)));
        file.lock_shared()?;
        if let Err(error) = draft.persist_noclobber(&unsynced) {
            return self.find(key).ok_or(error.error.into());
        }
        let (cache, own) = (Arc::clone(self), file.try_clone()?);
        std::thread::spawn(move || {
            if keep == Keep::Durably {
                let _made_again_after_a_restart =
                    own.sync_all().and_then(|()| fs::rename(unsynced, synced));
            }
            if let Err(error) = own.metadata().and_then(|meta| cache.trim(meta.blocks() * 512)) {
                tracing::warn!("can't trim the cache: {error}");
            }
        });
        Ok(file)
    }

    /// Callers that want the same key at once wait for one of them to make it.
    pub async fn find_or_make<F>(
        self: &Arc<Self>,
        key: &str,
        keep: Keep,
        make: impl FnOnce(File) -> F,
    ) -> Result<File>
    where
        F: Future<Output = Result<()>>,
    {
        let turn = {
            let mut making = self.making.lock();
            making.retain(|_, turn| turn.strong_count() > 0);
            let turn = making.get(key).and_then(Weak::upgrade).unwrap_or_default();
            making.insert(key.into(), Arc::downgrade(&turn));
            turn
        };
        let _turn = turn.lock().await;
        if let Some(file) = self.find(key) {
            return Ok(file);
        }
        let draft = self.draft().context("can't write to the cache")?;
        make(draft.as_file().try_clone()?).await?;
        self.add(key, draft, keep)
    }

    /// Each bundle's bytes, as they are stored.
    pub async fn fetch(
        self: &Arc<Self>,
        bundles: &[Bundle],
        schedulers: &Schedulers,
    ) -> Result<Vec<Parts>> {
        let fetch = |digest: String| async move {
            let digest = &digest;
            self.find_or_make(digest, Keep::Durably, |file| async move {
                schedulers.download(digest, &file).await
            })
            .await
        };
        let digests = Vec::from_iter(bundles.iter().flat_map(|bundle| bundle.blobs.clone()));
        let mut files: VecDeque<_> =
            stream::iter(digests).map(fetch).buffered(DOWNLOADS_AT_ONCE).try_collect().await?;
        Ok(bundles
            .iter()
            .map(|bundle| Parts(files.drain(..bundle.blobs.len()).collect()))
            .collect())
    }

    /// Evicts what was used longest ago, until the cache fits its budget and the disk has room.
    fn trim(&self, added_bytes: u64) -> io::Result<()> {
        let mut trimmed = self.trimmed.lock();
        trimmed.1 += added_bytes;
        if trimmed.0.elapsed() < EVICTION_INTERVAL && trimmed.1 < self.budget_bytes / 100 {
            return Ok(());
        }
        let mut files = Vec::new();
        for shelf in SHELVES {
            let entries = fs::read_dir(self.folder.join(shelf))?.flatten();
            files.extend(entries.filter_map(|entry| Some((entry.metadata().ok()?, entry.path()))));
        }
        files.sort_by_key(|(meta, _)| meta.accessed().ok());
        let mut total: u64 = files.iter().map(|(meta, _)| meta.blocks() * 512).sum();
        for (meta, path) in files {
            if total <= self.budget_bytes && !self.is_short_of_disk() {
                break;
            }
            let unused = File::open(&path).ok().filter(|file| file.try_lock().is_ok());
            if unused.is_some() && fs::remove_file(path).is_ok() {
                total -= meta.blocks() * 512;
            }
        }
        *trimmed = (Instant::now(), 0);
        Ok(())
    }
}

/// The blobs of a bundle, read as one.
pub struct Parts(pub VecDeque<File>);

impl Read for Parts {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while let Some(part) = self.0.front_mut().filter(|_| !buffer.is_empty()) {
            match part.read(buffer)? {
                0 => drop(self.0.pop_front()),
                count => return Ok(count),
            }
        }
        Ok(0)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn eviction_takes_the_least_used_and_spares_what_is_open() {
        let home = tempfile::tempdir_in("/var/tmp").unwrap();
        let cache = Cache::open(Folder::open(home.path()).unwrap(), 3).unwrap();
        let put = |key: &str, age: u64| {
            let mut file = File::create(cache.path("synced", key)).unwrap();
            file.write_all(&vec![1; 1 << 20]).unwrap();
            file.set_times(
                FileTimes::new().set_accessed(SystemTime::now() - Duration::from_secs(age)),
            )
            .unwrap();
            file
        };
        let open = put("open", 50);
        open.lock_shared().unwrap();
        [("used", 40), ("old", 30), ("older", 35), ("new", 10)]
            .into_iter()
            .for_each(|(key, age)| drop(put(key, age)));
        drop(cache.find("used"));
        cache.trim(MIB).unwrap();
        let kept = ["open", "used", "old", "older", "new"].map(|key| cache.find(key).is_some());
        assert_eq!(kept, [true, true, false, false, true]);
    }
}
