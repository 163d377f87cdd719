//! E2B's guest API. No server in the VM answers it: each call becomes a command, or a call to a worker.
//!
//! ```text
//! process.Process       ─► process, input     a findable command, which its worker looks up by pid or tag
//! filesystem.Filesystem ─► filesystem, watch  ┐
//! /files                ─► download, upload   ┴ operation: a command that runs the FILES builtin
//! ```

mod attachment;
mod body;
mod connect;
mod download;
mod filesystem;
mod form;
mod input;
mod listing;
mod operation;
mod outcome;
mod process;
mod signature;
mod upload;
mod visit;
mod watch;

use axum::Router;
use axum::extract::{DefaultBodyLimit, State};
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::routing::{get, post};
use tonic::Status;

use self::visit::Visit;
use super::error::Error;
use crate::Gateway;

/// The SDKs choose what to ask of this API by it.
pub const VERSION: &str = "0.6.4";

pub fn routes() -> Router<Gateway> {
    Router::new()
        .route("/health", get(health))
        .route("/files", get(download::download).post(upload::upload))
        .route("/process.Process/Start", post(process::start))
        .route("/process.Process/Connect", post(process::connect))
        .route("/process.Process/List", post(process::list))
        .route("/process.Process/Update", post(process::update))
        .route("/process.Process/SendSignal", post(process::send_signal))
        .route("/process.Process/SendInput", post(input::send))
        .route("/process.Process/StreamInput", post(input::stream))
        .route("/process.Process/CloseStdin", post(input::close))
        .route("/filesystem.Filesystem/Stat", post(filesystem::stat))
        .route("/filesystem.Filesystem/MakeDir", post(filesystem::make_dir))
        .route("/filesystem.Filesystem/Move", post(filesystem::rename))
        .route("/filesystem.Filesystem/ListDir", post(filesystem::list))
        .route("/filesystem.Filesystem/Remove", post(filesystem::remove))
        .route("/filesystem.Filesystem/WatchDir", post(watch::stream))
        .route("/filesystem.Filesystem/CreateWatcher", post(watch::create))
        .route("/filesystem.Filesystem/GetWatcherEvents", post(watch::poll))
        .route("/filesystem.Filesystem/RemoveWatcher", post(watch::remove))
        // Each call bounds what it holds of a body.
        .layer(DefaultBodyLimit::disable())
}

async fn health(gateway: State<Gateway>, head: Parts) -> Result<StatusCode, Error> {
    let check = async {
        let visit = Visit::by_token(&gateway, &head).await?;
        gateway.scheduler.barrier().await?;
        gateway.wake(&visit.caller, &visit.id).await?;
        visit.require_running().await
    };
    check.await.map(|()| StatusCode::NO_CONTENT).map_err(plain_error)
}

/// For the calls that are not Connect's.
fn plain_error(status: Status) -> Error {
    match status.code() {
        _ if outcome::is_gone(&status) => Error::new(StatusCode::BAD_GATEWAY, status.message()),
        operation::DISK_FULL => Error::new(StatusCode::INSUFFICIENT_STORAGE, status.message()),
        _ => status.into(),
    }
}
