//! `Template.build`, and the calls about what it has built.
//!
//! ```text
//! request ─► upload what it copies ─► start ─► a turn ─► pull ─► steps ─► trial ─► names
//! `waiting`                           `building`                                   `ready`
//!    └─ never started ─► `error` ◄─ any failure, or the loss of the gateway that runs it
//! ```
//!
//! Uploads and journals are kept in the tenant's cache of layers, so any replica takes any call.

mod archive;
mod build;
mod calls;
mod catalog;
mod family;
mod journal;
mod log;
mod name;
mod pull;
mod scratch;
mod shape;
mod shell;
mod steps;
mod turns;
mod uploads;

use std::sync::Arc;

use axum::extract::{DefaultBodyLimit, FromRequestParts};
use axum::http::request::Parts;
use axum::routing::{delete, get, post};
use axum::{Extension, Router};
use mayfly_proto::public::Scope;
use tokio::sync::Mutex;

pub use self::family::resolve;
pub use self::name::{DEFAULT_TAG, name_of};
pub use self::shape::{Shape, sandbox_spec, shape_of};
use self::turns::{Share, Turns};
use super::error::Error;
use crate::Gateway;
use crate::auth::Caller;

/// A build that waits for its turn holds its steps in memory.
const MAX_STEPS_BYTES: usize = 1 << 20;

/// What one gateway spends on all builds together.
struct Room {
    builds: Turns,
    uploads: Turns,
    layer_checks: Turns,
    /// Held while a build starts, so that none starts twice here.
    starting: Mutex<()>,
}

pub fn routes() -> Router<Gateway> {
    let (tenant, gateway) = (Share { at_once: 4, in_all: 128 }, Share { at_once: 8, in_all: 512 });
    let builds = Turns::new("builds", tenant, gateway);
    let (tenant, gateway) = (Share { at_once: 8, in_all: 128 }, Share { at_once: 32, in_all: 512 });
    let uploads = Turns::new("uploads", tenant, gateway);
    let [tenant, gateway] = [1, 3].map(|at_once| Share { at_once, in_all: usize::MAX });
    let layer_checks = Turns::new("checks of layers", tenant, gateway);
    let room = Room { builds, uploads, layer_checks, starting: Mutex::default() };
    let start = post(calls::start).layer(DefaultBodyLimit::max(MAX_STEPS_BYTES));
    Router::new()
        .route("/v3/templates", post(calls::request))
        .route("/templates/{id}/files/{hash}", get(uploads::link).put(uploads::receive))
        .route("/v2/templates/{id}/builds/{build}", start)
        .route("/templates/{id}/builds/{build}/status", get(calls::status))
        .route("/templates", get(catalog::list))
        .route("/v2/templates", get(catalog::list))
        .route("/v2/templates/{id}", get(catalog::describe))
        .route("/templates/{id}", delete(catalog::delete))
        .route("/templates/{id}/builds", get(catalog::builds))
        .route("/templates/{id}/tags", get(catalog::tags))
        .route("/templates/aliases/{id}", get(catalog::resolve))
        .route("/templates/tags", post(catalog::tag).delete(catalog::untag))
        .layer(Extension(Arc::new(room)))
}

/// A caller with the `run` scope, who is known before a body is read.
struct Runner(Caller);

impl FromRequestParts<Gateway> for Runner {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, gateway: &Gateway) -> Result<Self, Error> {
        gateway.e2b_caller(&parts.headers, Scope::Run).await.map(Self)
    }
}

/// The same with the `read` scope.
struct Reader(Caller);

impl FromRequestParts<Gateway> for Reader {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, gateway: &Gateway) -> Result<Self, Error> {
        gateway.e2b_caller(&parts.headers, Scope::Read).await.map(Self)
    }
}
