//! The one public port: TLS, both versions of HTTP, and which request goes where.

use std::convert::Infallible;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use hyper::body::Incoming;
use hyper::header::{CONTENT_TYPE, HOST, HeaderValue, X_CONTENT_TYPE_OPTIONS};
use hyper::http::uri::Authority;
use hyper::service::service_fn;
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto;
use mayfly_proto::limits::MAX_REQUEST_BYTES;
use mayfly_proto::public::mayfly_server::MayflyServer;
use mayfly_proto::{net, socket};
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio::io::{AsyncRead, AsyncWrite, DuplexStream, duplex};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tonic::body::Body;
use tonic::codegen::Service;

use crate::Gateway;
use crate::e2b::{self, Addressed, GUEST_PORT, Origin};
use crate::linger::lingering;
use crate::ports::{Address, Credentials, Ports};

/// How long an HTTP/1 connection may take over a request's head, or stay idle before one.
const HEAD_LIMIT: Duration = Duration::from_secs(60);
/// Of what an HTTP/1 connection holds in each direction, and so of a head.
pub const HTTP1_BUFFER_BYTES: usize = 128 << 10;
/// After a failure to accept, which usually means that there are no more descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(10);
const PIPE_BYTES: usize = 1 << 20;

pub struct Tls(TlsAcceptor);

impl Tls {
    pub fn from_pem(chain: &[u8], key: &[u8]) -> Result<Self> {
        let chain = CertificateDer::pem_slice_iter(chain).collect::<Result<_, _>>();
        let chain = chain.context("the certificate chain is not in PEM")?;
        let key =
            PrivateKeyDer::from_pem_slice(key).context("the certificate's key is not in PEM")?;
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let config =
            ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
        let config = config.with_no_client_auth().with_single_cert(chain, key);
        let mut config = config.context("can't use the certificate with that key")?;
        config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
        Ok(Self(Arc::new(config).into()))
    }
}

struct Front {
    tls: Option<Tls>,
    http: auto::Builder<TokioExecutor>,
    api: MayflyServer<Gateway>,
    e2b: e2b::Api,
    ports: Ports,
    scheme: &'static str,
    domain: Arc<str>,
}

fn http() -> auto::Builder<TokioExecutor> {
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
        // Until a limit is named, httpcore allows itself one stream on a connection.
        .max_concurrent_streams(u32::MAX);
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

pub async fn serve(gateway: Gateway, listener: TcpListener, tls: Option<Tls>) -> Result<()> {
    let scheme = if tls.is_some() { "https" } else { "http" };
    let front = Arc::new(Front {
        ports: Ports::new(gateway.clone(), scheme),
        api: api(&gateway),
        domain: Arc::clone(&gateway.domain),
        e2b: e2b::Api::new(gateway),
        http: http(),
        scheme,
        tls,
    });
    loop {
        match listener.accept().await {
            Ok((socket, peer)) => drop(tokio::spawn(Arc::clone(&front).greet(socket, peer.ip()))),
            Err(_) => sleep(ACCEPT_PAUSE).await,
        }
    }
}

impl Front {
    async fn greet(self: Arc<Self>, socket: TcpStream, peer: IpAddr) {
        drop(socket.set_nodelay(true));
        if let Some(Tls(acceptor)) = &self.tls {
            let handshake = socket::accept(acceptor, socket);
            if let Ok(Ok(socket)) = timeout(net::HANDSHAKE_LIMIT, handshake).await {
                self.talk(socket, peer).await;
            }
        } else if timeout(net::HANDSHAKE_LIMIT, socket.readable()).await.is_ok() {
            self.talk(socket, peer).await;
        }
    }

    async fn talk(
        self: &Arc<Self>,
        socket: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
        peer: IpAddr,
    ) {
        let route = service_fn(|request| Arc::clone(self).route(request, peer));
        drop(self.http.serve_connection_with_upgrades(TokioIo::new(socket), route).await);
    }

    async fn route(
        self: Arc<Self>,
        request: Request<Incoming>,
        peer: IpAddr,
    ) -> Result<Response<Body>, Infallible> {
        let request = request.map(Body::new);
        let is_grpc = |kind: &HeaderValue| kind.as_bytes().starts_with(b"application/grpc");
        let in_header = || request.headers().get(HOST)?.as_bytes().try_into().ok();
        let authority = request.uri().authority().cloned().or_else(in_header);
        let authority = authority.unwrap_or(Authority::from_static("localhost"));
        // These are boxed, so that they add nothing to the future of every call to the gRPC API.
        match Address::of(&authority, request.headers(), &self.domain) {
            // Our own tokens reach whatever the guest itself serves on that port.
            Some(address) if address.port != GUEST_PORT || Credentials::are_in(&request) => {
                Ok(Box::pin(self.ports.serve(address, lingering(request), peer)).await)
            }
            None if request.headers().get(CONTENT_TYPE).is_some_and(is_grpc) => {
                self.api.clone().call(request).await
            }
            address => {
                let origin = Origin(format!("{}://{authority}", self.scheme));
                let addressed = Addressed(address.map(|address| address.id.to_string()));
                Box::pin(self.e2b.serve(lingering(request), origin, addressed)).await
            }
        }
    }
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
