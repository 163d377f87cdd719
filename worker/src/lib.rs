//! Mayfly's worker: it bakes snapshots, keeps a pool of jailed VMs restored from them, and runs
//! what the scheduler assigns.

pub mod agent;
mod attachment;
mod blobs;
mod cache;
mod daemon;
mod drain;
mod egress;
mod evidence;
pub mod factory;
mod folder;
pub mod host;
pub mod image;
pub mod jail;
pub mod link;
mod metrics;
mod node;
mod pool;
mod sandbox;
mod saved;
mod service;
mod snapshot;
mod upgrade;
mod vmm;
mod witness;

pub use daemon::{Config, Stop, Worker};
pub use egress::{EgressSettings, Proxy};
pub use jail::installer::Trust;
pub use vmm::Emulation;

/// The log target of news that someone who is waiting for a first VM should see.
pub const PROGRESS: &str = "progress";

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> anyhow::Result<T> + Send + 'static,
) -> anyhow::Result<T> {
    tokio::task::spawn_blocking(work).await?
}

/// A whole status spells out its causes several times over.
fn briefly(status: tonic::Status) -> anyhow::Error {
    anyhow::anyhow!("{}", status.message())
}
