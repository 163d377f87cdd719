//! Mayfly's public API. It runs in every scheduler process, and keeps nothing of its own: a caller
//! can carry on at any other replica.

mod admin;
mod audit;
mod auth;
mod batches;
mod egress;
mod quarantine;
mod run;
mod service;
mod singles;
mod workers;

use std::sync::Arc;

use anyhow::Result;
use mayfly_proto::limits::MAX_REQUEST_BYTES;
use mayfly_proto::net;
use mayfly_proto::public::mayfly_server::MayflyServer;
use mayfly_scheduler::Scheduler;
use mayfly_scheduler::state::short_hash;
use tokio::net::TcpListener;
use tonic::transport::{Identity, ServerTlsConfig};

#[derive(Clone)]
struct Gateway {
    scheduler: Scheduler,
    workers: Arc<workers::Workers>,
}

/// `tls` is a certificate chain and its key.
pub async fn serve(
    scheduler: Scheduler,
    listener: TcpListener,
    tls: Option<Identity>,
) -> Result<()> {
    let mut server = net::server();
    if let Some(identity) = tls {
        server = server
            .tls_config(ServerTlsConfig::new().identity(identity).timeout(net::HANDSHAKE_LIMIT))?;
    }
    let service = MayflyServer::new(Gateway { scheduler, workers: Arc::default() })
        .max_decoding_message_size(MAX_REQUEST_BYTES);
    Ok(server.add_service(service).serve_with_incoming(net::incoming(listener)).await?)
}

/// Tells two requests apart, so that a reused idempotency key is noticed.
fn fingerprint(request: &impl prost::Message) -> u64 {
    short_hash(request.encode_to_vec())
}
