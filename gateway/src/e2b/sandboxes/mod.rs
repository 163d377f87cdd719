//! E2B's REST API for sandboxes and snapshots.

mod create;
mod egress;
mod headers;
mod life;
mod listing;
mod metrics;
mod network;
mod outline;
mod paging;
mod room;
mod snapshots;
mod views;

use axum::Router;
use axum::extract::{FromRequestParts, Path};
use axum::http::request::Parts;
use axum::http::{HeaderMap, Method, StatusCode};
use axum::routing::{get, post, put};
use mayfly_proto::public::Scope;
use mayfly_scheduler::format::Single;

pub use self::outline::{Basis, Outline};
pub use self::snapshots::{delete_snapshot, snapshot_id};
use super::Origin;
use super::error::Error;
use crate::Gateway;
use crate::auth::Caller;
use crate::ports::with_own_port;

/// What the SDKs take a sandbox's lifetime to be when they name none.
const DEFAULT_SECONDS: u32 = 300;

pub fn routes() -> Router<Gateway> {
    Router::new()
        .route("/sandboxes", post(create::create).get(listing::running))
        .route("/v2/sandboxes", post(create::create).get(listing::sandboxes))
        .route("/sandboxes/metrics", get(super::unknown))
        .route("/sandboxes/{id}", get(views::info).delete(life::kill))
        .route("/sandboxes/{id}/connect", post(life::connect))
        .route("/v2/sandboxes/{id}/connect", post(life::connect))
        .route("/sandboxes/{id}/resume", post(life::resume))
        .route("/sandboxes/{id}/pause", post(life::pause))
        .route("/sandboxes/{id}/timeout", post(life::set_timeout))
        .route("/sandboxes/{id}/refreshes", post(life::refresh))
        .route("/sandboxes/{id}/fork", post(create::fork))
        .route("/sandboxes/{id}/metrics", get(metrics::metrics))
        .route("/sandboxes/{id}/network", put(network::replace))
        .route("/sandboxes/{id}/snapshots", post(snapshots::take))
        .route("/snapshots", get(snapshots::list))
}

/// Zero is at once, and not the default that it is to the gateway's own calls.
fn lifetime_ms(seconds: u32) -> u64 {
    (u64::from(seconds) * 1000).max(1)
}

fn idempotency_key(headers: &HeaderMap) -> Option<String> {
    let key = headers.get("idempotency-key").filter(|key| !key.is_empty())?;
    Some(String::from_utf8_lossy(key.as_bytes()).into())
}

/// Takes each option's name, and whether it was asked for.
fn refuse_any<const N: usize>(options: [(&str, bool); N]) -> Result<(), Error> {
    match options.iter().find(|(_, is_asked_for)| *is_asked_for) {
        Some((name, _)) => Err(Error::unsupported(format_args!("E2B's option `{name}`"))),
        None => Ok(()),
    }
}

/// A request whose key has been checked: for reading if it is a GET, and otherwise for running.
struct Call {
    gateway: Gateway,
    caller: Caller,
    origin: Origin,
}

impl Call {
    fn new(gateway: &Gateway, caller: Caller, parts: &mut Parts) -> Self {
        let origin = parts.extensions.remove().expect("every request has one");
        Self { gateway: gateway.clone(), caller, origin }
    }

    /// What the SDKs put after `PORT-ID.`.
    fn domain(&self) -> String {
        let (_, authority) = self.origin.0.split_once("://").expect("an origin has a scheme");
        with_own_port(&self.gateway.domain, &authority.parse().expect("it was parsed before"))
    }

    /// To E2B, a sandbox that has ended is as absent as one that never was.
    fn find(&self, id: &str) -> Result<Single, Error> {
        let state = self.gateway.scheduler.state();
        let is_own = |one: &&Single| one.tenant == self.caller.tenant && one.command.is_none();
        state.records.singles.get(id).map(Box::as_ref).filter(is_own).cloned().ok_or_else(|| {
            Error::new(StatusCode::NOT_FOUND, format!("the sandbox {id:.64?} was not found"))
        })
    }
}

impl FromRequestParts<Gateway> for Call {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, gateway: &Gateway) -> Result<Self, Error> {
        let needed = if parts.method == Method::GET { Scope::Read } else { Scope::Run };
        Ok(Self::new(gateway, gateway.e2b_caller(&parts.headers, needed).await?, parts))
    }
}

/// A call that goes through the log, and so needs no barrier.
struct Write(Call);

impl FromRequestParts<Gateway> for Write {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, gateway: &Gateway) -> Result<Self, Error> {
        Ok(Self(Call::new(gateway, gateway.e2b_writer(&parts.headers, Scope::Run).await?, parts)))
    }
}

/// A call on the sandbox in its path, with that sandbox as it was found.
struct On {
    call: Call,
    id: String,
    single: Single,
}

impl FromRequestParts<Gateway> for On {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, gateway: &Gateway) -> Result<Self, Error> {
        let call = Call::from_request_parts(parts, gateway).await?;
        let path = Path::<String>::from_request_parts(parts, gateway).await;
        let Path(id) = path.map_err(|flaw| Error::new(flaw.status(), flaw.body_text()))?;
        Ok(Self { single: call.find(&id)?, call, id })
    }
}
