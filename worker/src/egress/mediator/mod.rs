//! Stands between the guest and an HTTP server, and makes each request anew.
//!
//! It serves hosts that have secrets, and any request that the screen can't pass on as it is.

mod host;
mod secrets;
mod upstream;

use std::io::{self, Cursor};
use std::sync::Arc;

use anyhow::Context;
use bytes::Bytes;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::header::{CONTENT_TYPE, HeaderValue, UPGRADE};
use hyper::server::conn::{http1, http2};
use hyper::upgrade::OnUpgrade;
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::{TokioExecutor, TokioIo};
use mayfly_proto::types::Tripwire;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};
use tokio::net::TcpStream;

use self::host::Hosts;
use self::secrets::Secrets;
use self::upstream::Upstream;
use super::flow::Flow;
use super::opening::MAX_HEAD_BYTES;
use super::relay::{MAX_STEP, Socket};
use super::screen::Handover;

/// About what one HTTP/2 stream costs.
const STREAM_BYTES: u32 = 16 << 10;

type Body = UnsyncBoxBody<Bytes, hyper::Error>;

/// The worker's own answer to a request.
struct Refusal(StatusCode, String);

struct Mediator {
    flow: Arc<Flow>,
    /// The server's name, on a connection that has TLS.
    tls: Option<String>,
    is_http2: bool,
    upstream: Upstream,
    /// The secrets whose use on this connection is on record.
    recorded: Mutex<Vec<String>>,
    /// The guest's end and the server's, once both have agreed on a WebSocket.
    upgraded: Mutex<Option<(OnUpgrade, OnUpgrade)>>,
}

pub async fn mediate(
    flow: &Arc<Flow>,
    guest: TcpStream,
    dialled: Option<TcpStream>,
    Handover { unread, tls, .. }: Handover,
) -> io::Result<()> {
    let is_http2 = tls.is_none() && unread.starts_with(b"PRI * HTTP/2");
    let (reader, writer) = tokio::io::split(Socket::new(guest, Some(Arc::clone(flow))));
    let guest = tokio::io::join(Cursor::new(unread).chain(reader), writer);
    let acceptor = tls
        .as_deref()
        .map(|name| {
            flow.gate.uplink.tls.stand_in_for(
                name,
                flow.gate
                    .authority
                    .get()
                    .context("no command has started since the VM was given secrets")?,
            )
        })
        .transpose()
        .map_err(io::Error::other)?;
    let mediator = Arc::new(Mediator {
        flow: Arc::clone(flow),
        tls,
        is_http2,
        upstream: Upstream::new(dialled),
        recorded: Mutex::default(),
        upgraded: Mutex::default(),
    });
    match acceptor {
        Some(acceptor) => mediator.serve(acceptor.accept(guest).await?).await,
        None => mediator.serve(guest).await,
    }
}

impl Mediator {
    async fn serve(
        self: Arc<Self>,
        guest: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    ) -> io::Result<()> {
        let mediator = Arc::clone(&self);
        let service = hyper::service::service_fn(move |request| {
            let mediator = Arc::clone(&mediator);
            async move {
                io::Result::Ok(
                    mediator.forward(request).await.unwrap_or_else(Refusal::into_response),
                )
            }
        });
        let window = self.window();
        let served = if self.is_http2 {
            http2::Builder::new(TokioExecutor::new())
                .auto_date_header(false)
                .max_concurrent_streams((window / STREAM_BYTES).clamp(1, 100))
                .initial_connection_window_size(window)
                .initial_stream_window_size(window)
                .max_send_buf_size(STREAM_BYTES as usize)
                .serve_connection(TokioIo::new(guest), service)
                .await
        } else {
            let mut server = http1::Builder::new();
            server
                .max_buf_size(window as usize)
                .half_close(true)
                .preserve_header_case(true)
                .auto_date_header(false);
            server.serve_connection(TokioIo::new(guest), service).with_upgrades().await
        };
        served.map_err(io::Error::other)?;
        let upgraded = self.upgraded.lock().take();
        if let Some((guest, server)) = upgraded {
            let (guest, server) = tokio::try_join!(guest, server).map_err(io::Error::other)?;
            tokio::io::copy_bidirectional(&mut TokioIo::new(guest), &mut TokioIo::new(server))
                .await?;
        }
        self.upstream.hang_up().await;
        Ok(())
    }

    /// The most that each side holds of a body or a head.
    fn window(&self) -> u32 {
        self.flow.buffer_bytes.clamp(MAX_HEAD_BYTES, MAX_STEP).try_into().unwrap_or(u32::MAX)
    }

    fn deny(&self, status: StatusCode, tripwire: Tripwire, reason: String) -> Refusal {
        self.flow.deny(tripwire, &reason);
        Refusal(status, reason)
    }

    async fn forward(&self, mut request: Request<Incoming>) -> Result<Response<Body>, Refusal> {
        let name = self.settle_host(&mut request)?;
        let secrets = Secrets::open(self, &name).await?;
        // Any other protocol, such as HTTP/2, could go on to name another host.
        let upgrade = request
            .headers_mut()
            .remove(UPGRADE)
            .filter(|protocol| protocol.as_bytes().eq_ignore_ascii_case(b"websocket"));
        if let Some(secrets) = &secrets {
            if upgrade.is_some() {
                return Err(self.deny(
                    StatusCode::FORBIDDEN,
                    Tripwire::None,
                    "a host that has a secret takes no WebSocket".into(),
                ));
            }
            secrets.add_to(&mut request, self);
        }
        let guest_end = upgrade.map(|protocol| {
            request.headers_mut().insert(UPGRADE, protocol);
            hyper::upgrade::on(&mut request)
        });
        let mut response = self.upstream.send(self, request).await?;
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            let guest_end = guest_end
                .ok_or_else(|| Refusal::bad_gateway("the server switched protocols unasked"))?;
            *self.upgraded.lock() = Some((guest_end, hyper::upgrade::on(&mut response)));
        }
        match secrets {
            Some(secrets) => secrets.take_out_of(response, self),
            None => Ok(response.map(BodyExt::boxed_unsync)),
        }
    }

    /// The request's host, if this connection may carry it.
    fn settle_host(&self, request: &mut Request<Incoming>) -> Result<String, Refusal> {
        let hosts = Hosts::of(request);
        let implied = self.tls.as_deref().or(self.flow.name.as_deref()).unwrap_or_default();
        hosts
            .settle(request, implied, self.is_http2)
            .and_then(|host| self.flow.carries(host))
            .filter(|name| self.tls.as_ref().is_none_or(|server| server == name))
            .ok_or_else(|| {
                let reason = format!("a request on it asks for {:.200}", hosts.listed());
                self.deny(StatusCode::FORBIDDEN, Tripwire::Disguise, reason)
            })
    }
}

impl Refusal {
    fn bad_gateway(cause: impl ToString) -> Self {
        Self(StatusCode::BAD_GATEWAY, cause.to_string())
    }

    fn into_response(self) -> Response<Body> {
        let text = Full::from(format!("mayfly: {}\n", self.1));
        let mut response = Response::new(text.map_err(|never| match never {}).boxed_unsync());
        *response.status_mut() = self.0;
        response
            .headers_mut()
            .insert(CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8"));
        response
    }
}
