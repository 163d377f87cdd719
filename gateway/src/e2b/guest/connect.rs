//! The Connect protocol, with the JSON codec that all of E2B's SDKs use.

use std::time::Duration;

use axum::body::Body;
use axum::extract::{FromRequest, Request};
use axum::http::header::{CONTENT_ENCODING, CONTENT_TYPE};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use mayfly_proto::limits::{MAX_COMMAND_BYTES, TIMEOUT_MS};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::time::{Instant, timeout, timeout_at};
use tonic::{Code, Status};

use super::body::Source;
use super::outcome::is_gone;
use crate::e2b::wire::Json;

/// Room for the longest command, with every byte escaped.
const MAX_MESSAGE_BYTES: usize = 8 * MAX_COMMAND_BYTES;
const UNARY: &str = "application/json";
const STREAMING: &str = "application/connect+json";
const END_OF_STREAM: u8 = 2;
const LONGEST_SILENCE_S: u64 = 50;
/// A process that runs out of time is dead by then, and its own end has said so.
const DEADLINE_GRACE: Duration = Duration::from_secs(2);

pub struct Refusal(Status);

pub type Answer = Result<Json<Value>, Refusal>;

impl From<Status> for Refusal {
    fn from(status: Status) -> Self {
        Self(status)
    }
}

fn describe(status: &Status) -> (StatusCode, Value) {
    let (http, code) = match status.code() {
        _ if is_gone(status) => (StatusCode::BAD_GATEWAY, "unavailable"),
        Code::InvalidArgument => (StatusCode::BAD_REQUEST, "invalid_argument"),
        Code::FailedPrecondition => (StatusCode::BAD_REQUEST, "failed_precondition"),
        Code::OutOfRange => (StatusCode::BAD_REQUEST, "out_of_range"),
        Code::Unauthenticated => (StatusCode::UNAUTHORIZED, "unauthenticated"),
        Code::PermissionDenied => (StatusCode::FORBIDDEN, "permission_denied"),
        Code::NotFound => (StatusCode::NOT_FOUND, "not_found"),
        Code::AlreadyExists => (StatusCode::CONFLICT, "already_exists"),
        Code::ResourceExhausted => (StatusCode::TOO_MANY_REQUESTS, "resource_exhausted"),
        Code::Unimplemented => (StatusCode::NOT_IMPLEMENTED, "unimplemented"),
        Code::DeadlineExceeded => (StatusCode::GATEWAY_TIMEOUT, "deadline_exceeded"),
        Code::DataLoss => (StatusCode::INTERNAL_SERVER_ERROR, "data_loss"),
        // Among them is the fleet's `unavailable`, which the SDKs would raise as a timeout.
        _ => (StatusCode::INTERNAL_SERVER_ERROR, "internal"),
    };
    (http, json!({"code": code, "message": status.message()}))
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let (http, error) = describe(&self.0);
        (http, Json(error)).into_response()
    }
}

pub fn parse<T: DeserializeOwned>(text: &[u8]) -> Result<T, Status> {
    serde_json::from_slice(text).map_err(|flaw| {
        Status::invalid_argument(format!("can't use the request: {:.500}", flaw.to_string()))
    })
}

fn source_of(request: Request, kind: &str) -> Result<Source, Status> {
    let (head, body) = request.into_parts();
    let (source, text) = (Source::new(body), |name| head.headers.get(name)?.to_str().ok());
    let is_json = text(CONTENT_TYPE).and_then(|given| given.split(';').next()) == Some(kind);
    if !is_json || text(CONTENT_ENCODING).is_some_and(|encoding| encoding != "identity") {
        return Err(Status::unimplemented(format!(
            "Mayfly takes this call only as {kind}, uncompressed"
        )));
    }
    Ok(source)
}

pub fn unary_source(request: Request) -> Result<Source, Status> {
    source_of(request, UNARY)
}

pub fn streaming_source(request: Request) -> Result<Source, Status> {
    source_of(request, STREAMING)
}

/// Of the next message of a stream.
pub async fn next_length(source: &mut Source) -> Result<Option<usize>, Status> {
    match source.read(5).await?[..] {
        [] => Ok(None),
        [0, a, b, c, d] => Ok(Some(u32::from_be_bytes([a, b, c, d]) as usize)),
        _ => Err(Status::invalid_argument("a message of the stream is compressed, or cut short")),
    }
}

async fn read_message<T: DeserializeOwned>(source: &mut Source, most: usize) -> Result<T, Status> {
    let text = source.read(most.min(MAX_MESSAGE_BYTES + 1)).await?;
    if text.len() > MAX_MESSAGE_BYTES {
        return Err(Status::invalid_argument(format!(
            "a request has at most {MAX_MESSAGE_BYTES} bytes"
        )));
    }
    parse(&text)
}

/// The request of a call that has one answer.
pub struct Unary<T>(pub T);

impl<T: DeserializeOwned, S: Sync> FromRequest<S> for Unary<T> {
    type Rejection = Refusal;

    async fn from_request(request: Request, _: &S) -> Result<Self, Refusal> {
        Ok(Self(read_message(&mut unary_source(request)?, usize::MAX).await?))
    }
}

/// The request of a call that is answered with a stream.
pub async fn only_message<T: DeserializeOwned>(request: Request) -> Result<T, Status> {
    let mut source = streaming_source(request)?;
    let length = next_length(&mut source).await?;
    read_message(&mut source, length.unwrap_or_default()).await
}

fn envelope(flags: u8, message: &Value) -> Bytes {
    let mut framed = vec![flags, 0, 0, 0, 0];
    serde_json::to_writer(&mut framed, message).expect("a vector grows");
    let length = u32::try_from(framed.len() - 5).expect("a message is small");
    framed[1..5].copy_from_slice(&length.to_be_bytes());
    framed.into()
}

fn last_envelope(error: Option<&Status>) -> Bytes {
    envelope(END_OF_STREAM, &error.map_or(json!({}), |status| json!({"error": describe(status).1})))
}

fn stream_response(body: impl Into<Body>) -> Response {
    ([(CONTENT_TYPE, STREAMING)], body.into()).into_response()
}

/// A stream of one message, or of none.
pub fn short_stream(outcome: Result<Value, Status>) -> Response {
    match outcome {
        Ok(message) => stream_response([envelope(0, &message), last_envelope(None)].concat()),
        Err(status) if is_gone(&status) => Refusal(status).into_response(),
        Err(status) => stream_response(last_envelope(Some(&status))),
    }
}

/// How long a caller waits for a stream, and for its next message.
#[derive(Clone, Copy)]
pub struct Patience {
    pub timeout_ms: u64,
    silence: Duration,
}

impl Patience {
    pub fn of(headers: &HeaderMap) -> Self {
        let number = |name, most: u64| {
            let given = headers.get(name).and_then(|value| value.to_str().ok()?.parse().ok());
            given.filter(|number| (1..most).contains(number)).unwrap_or(most)
        };
        Self {
            timeout_ms: number("connect-timeout-ms", *TIMEOUT_MS.range.end()),
            silence: Duration::from_secs(number("keepalive-ping-interval", LONGEST_SILENCE_S)),
        }
    }

    /// Answers once `opening` has the first message, so that a sandbox that is gone can be a 502.
    pub async fn stream<S: Stream<Item = Result<Value, Status>> + Send + 'static>(
        self,
        keepalive: fn() -> Value,
        opening: impl Future<Output = Result<(Value, S), Status>>,
    ) -> Response {
        let deadline = Instant::now() + Duration::from_millis(self.timeout_ms) + DEADLINE_GRACE;
        let late = || Status::deadline_exceeded("the call ran out of time");
        let (first, rest) =
            match timeout_at(deadline, opening).await.unwrap_or_else(|_| Err(late())) {
                Ok(opened) => opened,
                Err(status) => return short_stream(Err(status)),
            };
        let rest = stream::unfold(Some(rest.boxed()), move |rest| async move {
            let mut rest = rest?;
            let next = timeout(self.silence.min(deadline - Instant::now()), rest.next()).await;
            Some(match next {
                Ok(None) => (last_envelope(None), None),
                Ok(Some(Err(status))) => (last_envelope(Some(&status)), None),
                _ if Instant::now() >= deadline => (last_envelope(Some(&late())), None),
                Ok(Some(Ok(message))) => (envelope(0, &message), Some(rest)),
                Err(_) => (envelope(0, &keepalive()), Some(rest)),
            })
        });
        let all = tokio_stream::once(envelope(0, &first)).chain(rest);
        stream_response(Body::from_stream(all.map(Ok::<_, Status>)))
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_silent_stream_is_kept_alive_until_its_deadline() {
        let patience = Patience { timeout_ms: 1, silence: DEADLINE_GRACE * 2 / 3 };
        let opening = async { Ok((json!("first"), stream::pending())) };
        let mut source = Source::new(patience.stream(|| json!("alive"), opening).await.into_body());
        for expected in ["first", "alive"] {
            let length = next_length(&mut source).await.unwrap().unwrap();
            assert_eq!(read_message::<String>(&mut source, length).await.unwrap(), expected);
        }
        let last = source.read(1000).await.unwrap();
        assert_eq!(last[0], END_OF_STREAM);
        assert_eq!(parse::<Value>(&last[5..]).unwrap()["error"]["code"], "deadline_exceeded");
    }

    async fn check_stream(input: &[u8]) {
        let (mut source, mut rest) = (Source::new(input.to_vec().into()), input);
        while let Ok(Some(length)) = next_length(&mut source).await {
            let (prefix, after) = rest.split_at(5);
            assert_eq!(prefix, [&[0][..], &u32::try_from(length).unwrap().to_be_bytes()].concat());
            let (text, after) = after.split_at(length.min(after.len()));
            let message = read_message::<Value>(&mut source, length).await;
            assert_eq!(message.ok(), serde_json::from_slice::<Value>(text).ok());
            rest = after;
        }
        assert!(rest.len() < 5 || rest[0] != 0, "a whole prefix was refused");
    }

    #[tokio::test]
    async fn a_mangled_stream_is_cut_only_where_its_prefixes_say() {
        let messages = [json!({"start": {"process": {"pid": 7}}}), json!({"keepalive": {}})];
        let samples = [messages.map(|message| envelope(0, &message)).concat()];
        mayfly_fuzz::fuzz(2000, &samples, |input| check_stream(input).now_or_never().unwrap());
    }
}
