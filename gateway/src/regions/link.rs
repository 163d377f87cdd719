//! One HTTP/2 connection to a scheduler of another region.

use std::error::Error;
use std::fmt;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::future::BoxFuture;
use hyper::body::Incoming;
use hyper::client::conn::http2::{Builder, SendRequest};
use hyper::header::{AUTHORIZATION, HeaderValue};
use hyper::http::uri::{Authority, Scheme};
use hyper::{Request, Response, Uri};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use mayfly_proto::net;
use mayfly_proto::public::mayfly_client::MayflyClient;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_util::sync::CancellationToken;
use tonic::Status;
use tonic::body::Body;
use tonic::metadata::MetadataMap;

/// Calls in flight outlast a silence that already turns new ones away, and fail after these two.
const PING_INTERVAL: Duration = Duration::from_secs(2);
const PING_TIMEOUT: Duration = Duration::from_secs(8);
/// Far above any head that a gateway lets in, with its URL twice over. One that is too large ends the
/// connection, which every tenant shares.
pub(super) const MAX_HEAD_BYTES: u32 = 512 << 10;

#[derive(Clone)]
pub struct Link {
    sender: SendRequest<Body>,
    region: Arc<str>,
    pub(super) address: Arc<str>,
    /// It takes no more requests.
    pub(super) closed: CancellationToken,
    authorization: Option<HeaderValue>,
}

pub struct SendError {
    /// If not, the other region has seen nothing of the request.
    pub maybe_delivered: bool,
    message: String,
}

impl From<SendError> for Status {
    fn from(SendError { maybe_delivered, message }: SendError) -> Self {
        let doubt = if maybe_delivered { ", and the call may have arrived" } else { "" };
        Self::unavailable(message + doubt)
    }
}

/// The innermost, which is the one that says what happened.
fn cause<'a>(error: &'a (dyn Error + 'static)) -> impl fmt::Display + 'a {
    std::iter::successors(Some(error), |&error| error.source()).last().unwrap_or(error)
}

impl Link {
    pub(super) async fn over(
        stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
        region: &Arc<str>,
        address: &str,
    ) -> anyhow::Result<Self> {
        let mut http = Builder::new(TokioExecutor::new());
        http.timer(TokioTimer::new())
            .keep_alive_interval(PING_INTERVAL)
            .keep_alive_timeout(PING_TIMEOUT)
            .max_header_list_size(MAX_HEAD_BYTES)
            .max_frame_size(net::MAX_FRAME)
            .initial_stream_window_size(net::STREAM_WINDOW)
            .initial_connection_window_size(net::CONNECTION_WINDOW);
        let (sender, connection) = http.handshake(TokioIo::new(stream)).await?;
        let closed = CancellationToken::new();
        let closing = closed.clone();
        tokio::spawn(async move {
            drop(connection.await);
            closing.cancel();
        });
        let (region, address) = (Arc::clone(region), address.into());
        Ok(Self { sender, region, address, closed, authorization: None })
    }

    pub async fn send(&self, mut request: Request<Body>) -> Result<Response<Incoming>, SendError> {
        let mut uri = std::mem::take(request.uri_mut()).into_parts();
        uri.scheme.get_or_insert(Scheme::HTTPS);
        uri.authority.get_or_insert(Authority::from_static("localhost"));
        *request.uri_mut() = Uri::from_parts(uri).map_err(|error| self.failure(false, &error))?;
        if let Some(key) = &self.authorization {
            request.headers_mut().insert(AUTHORIZATION, key.clone());
        }
        let sent = self.sender.clone().try_send_request(request).await;
        sent.map_err(|error| self.failure(error.message().is_none(), error.error()))
    }

    fn failure(&self, maybe_delivered: bool, error: &(dyn Error + 'static)) -> SendError {
        let message = format!("the link to the region {} broke: {}", self.region, cause(error));
        SendError { maybe_delivered, message }
    }

    /// The public API over there, with the key of a call that was made here.
    pub fn for_caller(self, metadata: &MetadataMap) -> MayflyClient<Self> {
        let authorization = metadata.as_ref().get(AUTHORIZATION).cloned();
        MayflyClient::new(Self { authorization, ..self })
            .max_decoding_message_size(net::MAX_FLEET_MESSAGE)
    }
}

impl tower::Service<Request<Body>> for Link {
    type Response = Response<Incoming>;
    type Error = Status;
    type Future = BoxFuture<'static, Result<Self::Response, Status>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Status>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        let link = self.clone();
        Box::pin(async move { Ok(link.send(request).await?) })
    }
}
