//! Waiting for a fleet's warm VMs.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use mayfly_client::Client;
use tokio::time::sleep;

/// Lets the last sample's clean-up finish, so that no sample pays for another.
pub const SETTLE: Duration = Duration::from_millis(150);
/// Of a worker that is given no `--pool`.
pub const USUAL_POOL: u32 = 2;
const PATIENCE: Duration = Duration::from_secs(600);

async fn warm_vms(client: &Client) -> Result<u32> {
    let nodes = client.list_nodes().await?;
    Ok(nodes.iter().flat_map(|node| &node.pools).map(|pool| pool.ready).sum())
}

pub async fn until_warm(client: &Client, wanted: u32) -> Result<()> {
    let (began, mut full_for) = (Instant::now(), 0);
    // Twice running, since the spare jail is made after the last VM.
    while full_for < 2 {
        ensure!(began.elapsed() < PATIENCE, "the pools never held {wanted} VMs");
        sleep(SETTLE).await;
        full_for = if warm_vms(client).await? >= wanted { full_for + 1 } else { 0 };
    }
    sleep(SETTLE).await;
    Ok(())
}
