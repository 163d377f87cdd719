//! The scheduler's disk, through which builds pass their layers.

use std::fs::File;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use mayfly_builder::scratch_folder;
use tokio::time::sleep;

/// The Raft log may be on the same disk.
const RESERVE_BYTES: u64 = 2 << 30;
const WATCH_PAUSE: Duration = Duration::from_millis(200);

pub fn scratch() -> Result<File> {
    tempfile::tempfile_in(scratch_folder())
        .context("the gateway can't make a temporary file in its TMPDIR")
}

/// Returns only once a build must stop, so that its files go.
pub async fn keep_reserve() -> Result<()> {
    loop {
        let disk =
            rustix::fs::statvfs(scratch_folder()).context("the gateway can't use its TMPDIR")?;
        ensure!(
            disk.f_bavail.saturating_mul(disk.f_frsize) >= RESERVE_BYTES,
            "the gateway's TMPDIR has less than {RESERVE_BYTES} bytes free"
        );
        sleep(WATCH_PAUSE).await;
    }
}
