//! HTTP/1.1 to guests, over tunnels that are kept for the next request.

use std::error::Error;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;
use std::{io, iter};

use futures_util::future::BoxFuture;
use futures_util::{FutureExt, StreamExt};
use hyper::body::{Body as _, Incoming};
use hyper::rt::{Read, ReadBufCursor, Write};
use hyper::{Request, Response, Uri};
use hyper_util::client::legacy::connect::{Connected, Connection};
use hyper_util::client::legacy::{self, Client};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use mayfly_proto::tunnel::Tunnel;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::Status;
use tonic::body::Body;
use tonic::codegen::Service;

use super::access::Pass;
use crate::Gateway;
use crate::auth::Caller;
use crate::listener::HTTP1_BUFFER_BYTES;

const IDLE_LIMIT: Duration = Duration::from_secs(30);
/// For each pass. A sandbox takes only so many connections.
const MAX_IDLE: usize = 16;

pub struct Upstream(Client<Connector, Body>);

impl Upstream {
    pub fn new(gateway: Gateway) -> Self {
        let client = Client::builder(TokioExecutor::new())
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(IDLE_LIMIT)
            .pool_max_idle_per_host(MAX_IDLE)
            .http1_max_buf_size(HTTP1_BUFFER_BYTES)
            // Some small servers know a header only by its usual spelling.
            .http1_title_case_headers(true)
            .build(Connector(gateway));
        Self(client)
    }

    /// `target` is the path and query.
    pub async fn send(
        &self,
        pass: &Pass,
        target: &str,
        mut request: Request<Body>,
    ) -> Result<Response<Incoming>, Status> {
        let uri = Uri::builder().scheme("http").authority(pool_of(pass)).path_and_query(target);
        *request.uri_mut() =
            uri.build().map_err(|_| Status::invalid_argument("that is no path"))?;
        let (head, body) = request.into_parts();
        // A server may close a kept connection just as a request is on its way.
        let spare = (head.method.is_idempotent() && body.is_end_stream()).then(|| head.clone());
        let sent = match (self.0.request(Request::from_parts(head, body)).await, spare) {
            (Err(error), Some(head)) if !error.is_connect() => {
                self.0.request(Request::from_parts(head, Body::empty())).await
            }
            (sent, _) => sent,
        };
        sent.map_err(|error| explain(&error, pass.port))
    }
}

fn explain(error: &legacy::Error, port: u16) -> Status {
    let causes = || iter::successors(error.source(), |&cause| cause.source());
    let status = causes().find_map(|cause| match cause.downcast_ref::<io::Error>() {
        Some(broken) => broken.get_ref()?.downcast_ref::<Status>(),
        None => cause.downcast_ref(),
    });
    status.cloned().unwrap_or_else(|| {
        let cause = causes().last().unwrap_or(error);
        Status::aborted(format!("port {port} gave no HTTP answer: {cause}"))
    })
}

/// Connections are pooled by this name. It spells out the pass, since each ends with its pass.
fn pool_of(Pass { caller, id, port }: &Pass) -> String {
    format!("{id}.{port}.{}.{}", caller.key, caller.tenant)
}

fn pass_of(pool: &str) -> Option<Pass> {
    let [id, port, key, tenant] = Vec::from_iter(pool.split('.')).try_into().ok()?;
    Some(Pass { caller: Caller::visitor(key, tenant), id: id.into(), port: port.parse().ok()? })
}

#[derive(Clone)]
struct Connector(Gateway);

impl Service<Uri> for Connector {
    type Response = Socket;
    type Error = Status;
    type Future = BoxFuture<'static, Result<Socket, Status>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Status>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, uri: Uri) -> Self::Future {
        let (gateway, pass) = (self.0.clone(), uri.host().and_then(pass_of).expect("we named it"));
        async move {
            let (outward, frames) = mpsc::channel(1);
            let inward = gateway.connect(pass, ReceiverStream::new(frames).map(Ok)).await?;
            Ok(Socket(TokioIo::new(Tunnel::open(outward, inward).await?)))
        }
        .boxed()
    }
}

/// The pool takes only what implements its own trait.
struct Socket(TokioIo<Tunnel>);

type Polled<T> = Poll<io::Result<T>>;

impl Connection for Socket {
    fn connected(&self) -> Connected {
        Connected::new()
    }
}

impl Read for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: ReadBufCursor<'_>,
    ) -> Polled<()> {
        Pin::new(&mut self.0).poll_read(context, buffer)
    }
}

impl Write for Socket {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        data: &[u8],
    ) -> Polled<usize> {
        Pin::new(&mut self.0).poll_write(context, data)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Polled<()> {
        Pin::new(&mut self.0).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Polled<()> {
        Pin::new(&mut self.0).poll_shutdown(context)
    }
}
