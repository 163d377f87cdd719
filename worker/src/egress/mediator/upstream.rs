//! The mediator's connection to the server, which is made again if the server closes it.

use std::time::Duration;

use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::{TokioExecutor, TokioIo};
use mayfly_proto::types::Tripwire;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::sync::Mutex;
use tokio_util::task::AbortOnDropHandle;

use super::{Mediator, Refusal, STREAM_BYTES};
use crate::egress::relay::Socket;

const HANG_UP_PATIENCE: Duration = Duration::from_secs(1);

pub struct Upstream(Mutex<State>);

enum State {
    Unused(Option<TcpStream>),
    Http1(http1::SendRequest<Incoming>, AbortOnDropHandle<hyper::Result<()>>),
    Http2(http2::SendRequest<Incoming>, AbortOnDropHandle<hyper::Result<()>>),
}

impl Upstream {
    pub fn new(dialled: Option<TcpStream>) -> Self {
        Self(Mutex::new(State::Unused(dialled)))
    }

    pub async fn send(
        &self,
        mediator: &Mediator,
        request: Request<Incoming>,
    ) -> Result<Response<Incoming>, Refusal> {
        let mut state = self.0.lock().await;
        let is_ready = match &mut *state {
            State::Unused(_) => false,
            State::Http1(sender, _) => sender.ready().await.is_ok(),
            State::Http2(sender, _) => sender.ready().await.is_ok(),
        };
        if !is_ready {
            let dialled =
                if let State::Unused(dialled) = &mut *state { dialled.take() } else { None };
            *state = connect(mediator, dialled).await?;
        }
        let response = match &mut *state {
            State::Unused(_) => unreachable!("it has just connected"),
            State::Http1(sender, _) => sender.send_request(request).await,
            State::Http2(sender, _) => {
                let response = sender.send_request(request);
                drop(state);
                response.await
            }
        };
        response.map_err(Refusal::bad_gateway)
    }

    /// So that the server sees an orderly end, and no reset.
    pub async fn hang_up(&self) {
        let connection = match std::mem::replace(&mut *self.0.lock().await, State::Unused(None)) {
            State::Unused(_) => return,
            State::Http1(_, connection) | State::Http2(_, connection) => connection,
        };
        drop(tokio::time::timeout(HANG_UP_PATIENCE, connection).await);
    }
}

async fn connect(mediator: &Mediator, dialled: Option<TcpStream>) -> Result<State, Refusal> {
    let stream = match dialled {
        Some(stream) => stream,
        None => mediator.flow.dial_again().await.map_err(Refusal::bad_gateway)?,
    };
    let socket = Socket::new(stream, None);
    let Some(name) = mediator.tls.clone() else {
        return shake_hands(socket, mediator).await;
    };
    let secured = mediator
        .flow
        .gate
        .uplink
        .tls
        .connector
        .connect(name.try_into().map_err(Refusal::bad_gateway)?, socket)
        .await;
    let unverified = |error| {
        mediator.deny(
            StatusCode::BAD_GATEWAY,
            Tripwire::None,
            format!("no verified TLS with the server: {error}"),
        )
    };
    shake_hands(secured.map_err(unverified)?, mediator).await
}

async fn shake_hands(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    mediator: &Mediator,
) -> Result<State, Refusal> {
    let (stream, window) = (TokioIo::new(stream), mediator.window());
    Ok(if mediator.is_http2 {
        let (sender, connection) = http2::Builder::new(TokioExecutor::new())
            .initial_connection_window_size(window)
            .initial_stream_window_size(window)
            .max_send_buf_size(STREAM_BYTES as usize)
            .handshake(stream)
            .await
            .map_err(Refusal::bad_gateway)?;
        State::Http2(sender, AbortOnDropHandle::new(tokio::spawn(connection)))
    } else {
        let (sender, connection) = http1::Builder::new()
            .max_buf_size(window as usize)
            .handshake(stream)
            .await
            .map_err(Refusal::bad_gateway)?;
        State::Http1(sender, AbortOnDropHandle::new(tokio::spawn(connection.with_upgrades())))
    })
}
