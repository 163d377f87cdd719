//! The fleet that `mayfly run` starts for itself when it is given none.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;

use anyhow::{Result, ensure};
use mayfly_client::Config;
use tempfile::TempDir;

use super::fleet::{Fleet, Shape};
use super::host::prepare_host;
use crate::daemon::upstream::UpstreamOptions;

const PREFIX: &str = "mayfly-run-";

/// What a `mayfly run` that was killed has left. A young folder may be about to be locked.
fn remove_if_abandoned(entry: &fs::DirEntry) -> Result<()> {
    ensure!(entry.file_name().to_string_lossy().starts_with(PREFIX));
    let meta = entry.metadata()?;
    ensure!(meta.is_dir() && meta.uid() == rustix::process::geteuid().as_raw());
    ensure!(meta.modified()?.elapsed()?.as_secs() > 60);
    File::open(entry.path())?.try_lock()?;
    Ok(fs::remove_dir_all(entry.path())?)
}

pub struct Embedded {
    fleet: Fleet,
    _dir: TempDir,
    _lock: File,
}

impl Embedded {
    pub fn new() -> Result<Self> {
        let parent = mayfly_builder::scratch_folder();
        fs::read_dir(&parent)?.flatten().for_each(|entry| drop(remove_if_abandoned(&entry)));
        let dir = TempDir::with_prefix_in(PREFIX, parent)?;
        let lock = File::open(&dir)?;
        lock.lock()?;
        Ok(Self { fleet: Fleet::new(dir.path())?, _dir: dir, _lock: lock })
    }

    pub async fn start(&mut self) -> Result<Config> {
        let mut shape = Shape {
            schedulers: 1,
            workers: 1,
            pool: 0,
            cpus: None,
            memory_mib: None,
            emulate: false,
            worker_grace: None,
            blob_store: None,
            upstream: UpstreamOptions::default(),
        };
        prepare_host(&mut shape).await?;
        self.fleet.start(&shape).await
    }

    pub async fn stop(mut self) {
        self.fleet.stop().await;
    }
}
