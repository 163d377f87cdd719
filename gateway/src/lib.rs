//! Mayfly's public API. It runs in every scheduler process, and keeps nothing of its own: a caller
//! can carry on at any other replica.

mod admin;
mod audit;
mod auth;
mod batches;
mod calls;
mod closing;
mod copies;
mod dashboard;
mod e2b;
mod egress;
mod linger;
mod listener;
mod ports;
mod quarantine;
mod regions;
mod rollouts;
mod run;
mod sandboxes;
mod secrets;
mod service;
mod settings;
mod singles;
mod telemetry;
mod templates;
mod tls;
mod trust;
mod versions;
mod workers;

use std::sync::Arc;

use anyhow::Result;
use mayfly_scheduler::Scheduler;
use mayfly_scheduler::state::short_hash;
use tokio::net::TcpListener;

pub use closing::Closing;
pub use e2b::{INTERPRETER_PORT, Shape, e2b_key};
pub use regions::RegionConfig;
pub use tls::Tls;

#[derive(Clone)]
struct Gateway {
    scheduler: Scheduler,
    workers: Arc<workers::Workers>,
    domain: Arc<str>,
    closing: Closing,
    regions: Arc<regions::Regions>,
}

/// Sandboxes' HTTP ports are served as `PORT-ID.DOMAIN`. `domain` is in lowercase.
pub async fn serve(
    scheduler: Scheduler,
    listener: TcpListener,
    tls: Option<Tls>,
    domain: String,
    closing: Closing,
    config: RegionConfig,
) -> Result<()> {
    let regions = Arc::new(regions::Regions::new(scheduler.clone()));
    let gateway =
        Gateway { scheduler, workers: Arc::default(), domain: domain.into(), closing, regions };
    telemetry::watch_regions(gateway.clone());
    let front = listener::front(gateway.clone(), tls);
    tokio::select! {
        () = listener::serve(Arc::clone(&front), listener) => Ok(()),
        failed = regions::serve(gateway, front, config) => failed,
    }
}

/// Tells two requests apart, so that a reused idempotency key is noticed.
fn fingerprint(request: &impl prost::Message) -> u64 {
    short_hash(request.encode_to_vec())
}
