//! E2B's APIs, as a translation onto the gateway's own calls, which make every decision.
//!
//! ```text
//! /sandboxes, /snapshots ─► sandboxes     by API key
//! /templates             ─► templates     by API key
//! /process.*, /files ... ─► guest         by a sandbox's access token
//! ```

pub mod auth;
pub mod error;
mod guest;
mod sandboxes;
mod templates;
mod wire;

use std::convert::Infallible;

use axum::Router;
use axum::extract::Request;
use axum::http::StatusCode;
use axum::http::header::{AUTHORIZATION, HeaderValue};
use axum::response::{IntoResponse, Response};
use tonic::body::Body;
use tower::ServiceExt;

pub use self::auth::e2b_key;
use self::error::Error;
pub use self::sandboxes::{Basis, Outline, snapshot_id};
pub use self::templates::Shape;
use crate::Gateway;
use crate::listener::plain;

/// Where E2B's clients expect the guest API.
pub const GUEST_PORT: u16 = 49983;
/// Where they expect the code interpreter.
pub const INTERPRETER_PORT: u16 = 49999;
/// These two address a port where there is no wildcard domain.
pub const ID_HEADER: &str = "e2b-sandbox-id";
pub const PORT_HEADER: &str = "e2b-sandbox-port";

/// The sandbox that a request names by its host or its headers.
#[derive(Clone)]
pub struct Addressed(pub Option<String>);

/// `scheme://host[:port]`, as the caller wrote it.
#[derive(Clone)]
pub struct Origin(pub String);

/// On a create that must not be repeated, since the repeat could be sent to another region.
#[derive(Clone, Copy)]
pub struct OnceOnly;

impl OnceOnly {
    /// The SDKs would otherwise repeat it after a 502, a 503 or a 504.
    pub fn mark<B>(self, mut answer: Response<B>) -> Response<B> {
        if answer.status().is_server_error() {
            answer.headers_mut().insert("should-retry", HeaderValue::from_static("false"));
        }
        answer
    }
}

pub struct Api(Router);

impl Api {
    pub fn new(gateway: Gateway) -> Self {
        let routes = sandboxes::routes().merge(templates::routes()).merge(guest::routes());
        Self(routes.fallback(unknown).method_not_allowed_fallback(unknown).with_state(gateway))
    }

    pub async fn serve(
        &self,
        mut request: Request<Body>,
        origin: Origin,
        addressed: Addressed,
    ) -> Result<Response<Body>, Infallible> {
        request.extensions_mut().insert(origin);
        request.extensions_mut().insert(addressed);
        let once_only = request.extensions().get::<OnceOnly>().copied();
        let answer = self.0.clone().oneshot(request).await?.map(Body::new);
        Ok(match once_only {
            Some(once_only) => once_only.mark(answer),
            None => answer,
        })
    }
}

/// An SDK would take a 404 to mean that what it asked for is already gone.
async fn unknown(request: Request) -> Response {
    let marks = [auth::KEY_HEADER, AUTHORIZATION.as_str(), ID_HEADER];
    if !marks.iter().any(|&name| request.headers().contains_key(name)) {
        let advice = "this is a Mayfly gateway; `mayfly sandbox url` prints the URL of a port";
        return plain(StatusCode::NOT_FOUND, advice).into_response();
    }
    let call = format!("E2B's call {} {:.200}", request.method(), request.uri().path());
    Error { status: StatusCode::NOT_IMPLEMENTED, ..Error::unsupported(call) }.into_response()
}
