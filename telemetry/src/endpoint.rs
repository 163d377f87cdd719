//! The port of `--metrics-listen`. It takes no key, so what a stranger can hold there is bounded.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use prometheus::{Registry, TEXT_FORMAT, TextEncoder};
use tokio::net::TcpListener;
use tokio::sync::{Mutex, Semaphore};
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use crate::health::{self, respond};

/// Any more are closed at once.
const MAX_CONNECTIONS: usize = 256;
/// Each connection carries one request.
const CONNECTION_LIMIT: Duration = Duration::from_secs(10);
const MAX_HEAD_BYTES: usize = 16 << 10;
const ACCEPT_PAUSE: Duration = Duration::from_millis(10);

pub async fn serve(listener: TcpListener, registry: Registry) {
    let (room, registry) =
        (Arc::new(Semaphore::new(MAX_CONNECTIONS)), Arc::new(Mutex::new(registry)));
    loop {
        let Ok((socket, _)) = listener.accept().await else {
            sleep(ACCEPT_PAUSE).await;
            continue;
        };
        let Ok(place) = Arc::clone(&room).try_acquire_owned() else { continue };
        let registry = Arc::clone(&registry);
        tokio::spawn(async move {
            let service = service_fn(|request| answer(request, Arc::clone(&registry)));
            let talk = http1::Builder::new()
                .keep_alive(false)
                .max_buf_size(MAX_HEAD_BYTES)
                .serve_connection(TokioIo::new(socket), service);
            drop((timeout(CONNECTION_LIMIT, talk).await, place));
        });
    }
}

/// Scrapes take turns, so that many of them hold only one thread.
async fn answer(
    request: Request<Incoming>,
    registry: Arc<Mutex<Registry>>,
) -> Result<Response<String>> {
    if request.uri().path() == "/metrics" {
        let registry = registry.lock_owned().await;
        let text = spawn_blocking(move || TextEncoder::new().encode_to_string(&registry.gather()));
        return Ok(respond(StatusCode::OK, TEXT_FORMAT, text.await??));
    }
    let advice = "this port serves /metrics, /healthz and /readyz\n";
    let absent = || respond(StatusCode::NOT_FOUND, "text/plain", advice.into());
    Ok(health::answer(request.uri().path()).unwrap_or_else(absent))
}
