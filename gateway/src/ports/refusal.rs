//! What a caller is told when its request does not reach the port.

use axum::response::IntoResponse;
use hyper::header::{HeaderValue, WWW_AUTHENTICATE};
use hyper::{Response, StatusCode};
use mayfly_scheduler::format::Single;
use mayfly_scheduler::state::State;
use tonic::body::Body;
use tonic::{Code, Status};

use super::Address;
use crate::e2b::error::Error;
use crate::listener::plain;

/// E2B's clients are answered in its terms, and so is everyone for a sandbox that one of them made.
pub fn explain(
    state: &State,
    Address { id, port, .. }: &Address,
    is_from_e2b: bool,
    status: &Status,
) -> Response<Body> {
    let single = state.records.singles.get(id.as_str()).map(Box::as_ref);
    let is_for_e2b = single.is_some_and(Single::is_for_e2b);
    let code = match status.code() {
        Code::NotFound | Code::Unauthenticated | Code::PermissionDenied => StatusCode::UNAUTHORIZED,
        Code::InvalidArgument => StatusCode::BAD_REQUEST,
        Code::Unavailable | Code::ResourceExhausted => StatusCode::SERVICE_UNAVAILABLE,
        _ => StatusCode::BAD_GATEWAY,
    };
    if !is_from_e2b && !is_for_e2b {
        return in_our_terms(code, status.message());
    }
    // The SDKs look for "was not found" and "port is not open".
    let why = status.message();
    let error = match code {
        StatusCode::UNAUTHORIZED => Error::new(
            StatusCode::FORBIDDEN,
            format!("port {port} of {id} takes a token, and the request has none that opens it"),
        ),
        StatusCode::BAD_GATEWAY if single.is_none_or(|single| single.paused) => {
            Error::new(code, format!("the sandbox was not found: {why}"))
        }
        StatusCode::BAD_GATEWAY if why.starts_with("nothing listens") => {
            Error::new(code, format!("the sandbox is running, but its port is not open: {why}"))
        }
        _ => Error::new(code, why),
    };
    error.into_response().map(Body::new)
}

fn in_our_terms(code: StatusCode, why: &str) -> Response<Body> {
    if code != StatusCode::UNAUTHORIZED {
        return plain(code, why);
    }
    let advice = "there is no such port, or it takes a token; `mayfly sandbox url` prints one";
    let mut refusal = plain(code, advice);
    refusal.headers_mut().insert(WWW_AUTHENTICATE, HeaderValue::from_static("Mayfly-Token"));
    refusal
}
