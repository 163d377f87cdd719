//! Tells a frozen replica from a call that is merely long.
//!
//! HTTP/2 pings would do it only with a timeout so short that an upload on a slow link trips it.

use std::error::Error;
use std::time::Duration;

use mayfly_proto::public::mayfly_client::MayflyClient;
use mayfly_proto::types::Empty;
use tokio::sync::Mutex;
use tokio::time::{Instant, timeout};
use tonic::transport::{Channel, Endpoint};

/// How long a call is quiet before its replica is probed, and how long the verdict holds.
pub const INTERVAL: Duration = Duration::from_millis(250);
const LIMIT: Duration = Duration::from_millis(500);

pub struct Pulse {
    endpoint: Endpoint,
    /// All waiting calls share one probe.
    probe: Mutex<Probe>,
}

#[derive(Default)]
struct Probe {
    /// On a connection of its own, so that it never queues behind an upload.
    rpc: Option<MayflyClient<Channel>>,
    verdict: Option<(Instant, bool)>,
}

impl Pulse {
    pub fn new(endpoint: Endpoint) -> Self {
        Self { endpoint, probe: Mutex::default() }
    }

    /// The probe has no key, so a live replica refuses it at once, with or without a leader.
    pub async fn beats(&self) -> bool {
        let mut probe = self.probe.lock().await;
        if let Some((_, beats)) = probe.verdict.filter(|(at, _)| at.elapsed() < INTERVAL) {
            return beats;
        }
        let rpc = probe.rpc.get_or_insert_with(|| MayflyClient::new(self.endpoint.connect_lazy()));
        let reply = timeout(LIMIT, Box::pin(rpc.list_tenants(Empty {}))).await;
        let beats =
            reply.is_ok_and(|reply| reply.err().is_none_or(|status| status.source().is_none()));
        probe.verdict = Some((Instant::now(), beats));
        beats
    }
}
