//! The one public port: TLS, both versions of HTTP, and which request goes where.

use std::convert::Infallible;
use std::net::IpAddr;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use hyper::body::Incoming;
use hyper::header::{CONTENT_TYPE, HeaderMap, HeaderValue, X_CONTENT_TYPE_OPTIONS};
use hyper::service::service_fn;
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto;
use mayfly_proto::limits::MAX_REQUEST_BYTES;
use mayfly_proto::public::mayfly_server::MayflyServer;
use mayfly_proto::{net, socket};
use mayfly_telemetry::health;
use tokio::io::{AsyncRead, AsyncWrite, DuplexStream, duplex};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;
use tonic::body::Body;
use tonic::codegen::Service;

use crate::dashboard::Dashboard;
use crate::e2b::{self, Addressed, GUEST_PORT, Origin};
use crate::linger::lingering;
use crate::ports::{Address, Credentials, Ports};
use crate::regions::route::{Arrival, Steered};
use crate::telemetry::{count_e2b, count_grpc};
use crate::{Gateway, Tls};

/// How long a connection may take over its first request's head, and in HTTP/1 over each later one.
const HEAD_LIMIT: Duration = Duration::from_secs(60);
/// Of what an HTTP/1 connection holds in each direction, and so of a head.
pub const HTTP1_BUFFER_BYTES: usize = 128 << 10;
/// A caller's further calls wait at its own end.
const MAX_STREAMS: u32 = 100_000;
const PIPE_BYTES: usize = 1 << 20;

pub struct Front {
    tls: Option<Tls>,
    http: auto::Builder<TokioExecutor>,
    api: MayflyServer<Gateway>,
    dashboard: Dashboard,
    e2b: e2b::Api,
    ports: Ports,
    scheme: &'static str,
    gateway: Gateway,
}

pub fn http() -> auto::Builder<TokioExecutor> {
    let mut http = auto::Builder::new(TokioExecutor::new());
    http.http1()
        .timer(TokioTimer::new())
        .header_read_timeout(HEAD_LIMIT)
        .max_buf_size(HTTP1_BUFFER_BYTES);
    http.http2()
        .timer(TokioTimer::new())
        .keep_alive_interval(net::PING_INTERVAL)
        .keep_alive_timeout(net::PING_TIMEOUT)
        .max_frame_size(net::MAX_FRAME)
        .initial_stream_window_size(net::STREAM_WINDOW)
        .initial_connection_window_size(net::CONNECTION_WINDOW)
        .max_concurrent_streams(MAX_STREAMS);
    http
}

fn api(gateway: &Gateway) -> MayflyServer<Gateway> {
    MayflyServer::new(gateway.clone()).max_decoding_message_size(MAX_REQUEST_BYTES)
}

/// A connection to the gRPC API from inside this process. Its calls need a key like any other.
pub fn pipe(gateway: &Gateway) -> DuplexStream {
    let (api, (near, far)) = (api(gateway), duplex(PIPE_BYTES));
    let call = service_fn(move |request: Request<Incoming>| api.clone().call(request));
    tokio::spawn(async move { drop(http().serve_connection(TokioIo::new(far), call).await) });
    near
}

pub fn front(gateway: Gateway, tls: Option<Tls>) -> Arc<Front> {
    let scheme = if tls.is_some() { "https" } else { "http" };
    Arc::new(Front {
        ports: Ports::new(gateway.clone()),
        api: api(&gateway),
        dashboard: Dashboard::new(gateway.clone()),
        gateway: gateway.clone(),
        e2b: e2b::Api::new(gateway),
        http: http(),
        scheme,
        tls,
    })
}

pub async fn serve(front: Arc<Front>, listener: TcpListener) {
    while let Some((socket, peer)) = front.gateway.closing.accept(&listener).await {
        tokio::spawn(Arc::clone(&front).greet(socket, peer));
    }
}

impl Front {
    async fn greet(self: Arc<Self>, socket: TcpStream, peer: IpAddr) {
        if let Some(acceptor) = self.tls.as_ref().map(Tls::acceptor) {
            let handshake = socket::accept(&acceptor, socket);
            if let Ok(Ok(socket)) = timeout(net::HANDSHAKE_LIMIT, handshake).await {
                self.talk(socket, peer).await;
            }
        } else {
            self.talk(socket, peer).await;
        }
    }

    async fn talk(
        self: &Arc<Self>,
        socket: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
        peer: IpAddr,
    ) {
        let has_asked = AtomicBool::new(false);
        let route = service_fn(|request| {
            has_asked.store(true, Ordering::Relaxed);
            Arc::clone(self).route(request, peer)
        });
        let connection = self.http.serve_connection_with_upgrades(TokioIo::new(socket), route);
        let mut served = pin!(self.gateway.closing.serve(connection));
        // In HTTP/2, hyper would keep a caller that answers its pings and never asks for anything.
        if timeout(HEAD_LIMIT, &mut served).await.is_err() && has_asked.load(Ordering::Relaxed) {
            served.await;
        }
    }

    pub async fn route(
        self: Arc<Self>,
        request: Request<Incoming>,
        peer: IpAddr,
    ) -> Result<Response<Body>, Infallible> {
        let mut request = request.map(Body::new);
        let arrival = Arrival::of(&mut request, peer, self.scheme, &self.gateway.domain);
        let address = Address::of(&arrival.authority, request.headers(), &arrival.domain);
        // These are boxed, so that they add nothing to the future of every call to the gRPC API.
        if !arrival.is_forwarded && self.gateway.has_to_steer(request.headers()) {
            request = match Box::pin(self.gateway.steer(request, &arrival, address.as_ref())).await
            {
                Steered::Continue(request) => request,
                Steered::Break(answer) => return Ok(answer),
            };
        }
        match address {
            // Our own tokens reach whatever the guest itself serves on that port.
            Some(address) if address.port != GUEST_PORT || Credentials::are_in(&request) => {
                Ok(Box::pin(self.ports.serve(address, lingering(request), &arrival)).await)
            }
            None if is_grpc(request.headers()) => {
                count_grpc(request, |request| self.api.clone().call(request)).await
            }
            None if let Some(answer) = health::answer(request.uri().path()) => {
                Ok(answer.map(Body::new))
            }
            None if Dashboard::serves(&request) => {
                Ok(Box::pin(self.dashboard.serve(lingering(request))).await)
            }
            address => {
                let origin = Origin(format!("{}://{}", arrival.scheme, arrival.authority));
                let addressed = Addressed(address.map(|address| address.id.to_string()));
                Box::pin(self.e2b.serve(lingering(request), origin, addressed))
                    .await
                    .inspect(count_e2b)
            }
        }
    }
}

pub fn is_grpc(headers: &HeaderMap) -> bool {
    headers.get(CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"application/grpc"))
}

/// An answer of the gateway's own. It may hold a guest's text.
pub fn plain(status: StatusCode, message: &str) -> Response<Body> {
    let message = message.replace(char::is_control, " ");
    let mut response = Response::new(Body::new(format!("mayfly: {message}\n")));
    *response.status_mut() = status;
    response.headers_mut().extend([
        (CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8")),
        (X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff")),
    ]);
    response
}
