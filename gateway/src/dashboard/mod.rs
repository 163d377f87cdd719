//! The web dashboard: the files in `web/`, and the calls under `/dashboard/api/` that they make.
//!
//! A call only reads, takes the scope that the same read takes over gRPC, and does a bounded amount
//! of work. One that would need more answers with where to go on from.

mod batches;
mod events;
mod files;
mod fleet;
mod output;
mod recent;
mod rows;
mod series;
mod tasks;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::Query;
use axum::response::IntoResponse;
use hyper::http::request::Parts;
use hyper::{Method, Request, Response, StatusCode};
use mayfly_proto::public::Scope;
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::Value;
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tonic::Status;
use tonic::body::Body;
use tonic::metadata::MetadataMap;

use crate::Gateway;
use crate::auth::Caller;
use crate::e2b::error::Error;
use crate::listener::plain;

const ROOT: &str = "/dashboard";
const ADMIN_CALLS: [&str; 3] = ["nodes", "rollouts", "tour"];
/// Rows in one answer.
const PAGE: usize = 50;
/// Of one tenant, at one gateway.
const CALLS_AT_ONCE: usize = 32;
const PATIENCE: Duration = Duration::from_secs(10);

type Answer = Result<Value, Status>;

/// Each call reads those that it needs.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Parameters {
    id: String,
    command: String,
    /// Where a page starts.
    from: String,
    /// Where among its batch's results a task is looked for first.
    at: Option<u32>,
    since: u64,
    state: String,
    outcome: String,
    name: String,
    severity: String,
}

impl Parameters {
    /// For a list whose pages start at a number.
    fn start<T: Default + std::str::FromStr>(&self) -> Result<T, Status> {
        let flaw = |_| Status::invalid_argument(format!("no page starts at {:.32?}", self.from));
        if self.from.is_empty() { Ok(T::default()) } else { self.from.parse().map_err(flaw) }
    }
}

pub struct Dashboard {
    gateway: Gateway,
    series: Arc<series::Series>,
    recent: recent::Recent,
    /// By tenant.
    turns: Mutex<HashMap<String, Arc<Semaphore>>>,
}

impl Dashboard {
    pub fn new(gateway: Gateway) -> Self {
        let series = series::Series::start(gateway.scheduler.clone());
        Self { gateway, series, recent: recent::Recent::default(), turns: Mutex::default() }
    }

    pub fn serves<B>(request: &Request<B>) -> bool {
        let rest = request.uri().path().strip_prefix(ROOT);
        rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
    }

    pub async fn serve(&self, request: Request<Body>) -> Response<Body> {
        let (head, _) = request.into_parts();
        let path = &head.uri.path()[ROOT.len()..];
        let mut response = match path.strip_prefix("/api/") {
            _ if ![Method::GET, Method::HEAD].contains(&head.method) => {
                plain(StatusCode::METHOD_NOT_ALLOWED, "the dashboard takes only GET and HEAD")
            }
            Some(call) => {
                let late = |_| Err(Status::deadline_exceeded("the fleet took too long to answer"));
                let answer = timeout(PATIENCE, self.answer(call, &head)).await.unwrap_or_else(late);
                answer.map(Json).map_err(Error::from).into_response().map(Body::new)
            }
            None => files::serve(path),
        };
        files::guard(response.headers_mut());
        response
    }

    async fn answer(&self, call: &str, head: &Parts) -> Answer {
        let scope = if ADMIN_CALLS.contains(&call) { Scope::Admin } else { Scope::Read };
        let metadata = MetadataMap::from_headers(head.headers.clone());
        let caller = &self.gateway.reader(&metadata, scope).await?;
        let _turn = self.turns_of(caller).try_acquire_owned().map_err(|_| {
            Status::resource_exhausted(format!(
                "a tenant's dashboards make at most {CALLS_AT_ONCE} calls at once"
            ))
        })?;
        let asked = &Query::<Parameters>::try_from_uri(&head.uri)
            .map_err(|flaw| Status::invalid_argument(format!("{:.200}", flaw.body_text())))?;
        match call {
            "session" => Ok(self.session(caller)),
            "overview" => Ok(self.overview(caller)),
            "nodes" => self.nodes(asked).await,
            "regions" => Ok(self.regions(caller)),
            "rollouts" => self.rollouts(asked),
            "tour" => self.tour(&metadata, asked).await,
            "sandboxes" => self.sandboxes(caller, asked),
            "task" => self.task(caller, asked).await,
            "commands" => self.commands(caller, asked).await,
            "output" => self.output(caller, asked).await,
            "batches" => self.batches(caller, asked),
            "batch" => self.batch(caller, asked),
            "results" => self.results(caller, asked).await,
            "events" => self.events(caller, asked).await,
            "recent" => self.recently_ended(caller).await,
            "tripwires" => self.tripwires(caller, asked).await,
            _ => Err(Status::not_found(format!("there is no call {call:.64?}"))),
        }
    }

    fn turns_of(&self, caller: &Caller) -> Arc<Semaphore> {
        let mut turns = self.turns.lock();
        let new = || Semaphore::new(CALLS_AT_ONCE).into();
        Arc::clone(turns.entry(caller.tenant.clone()).or_insert_with(new))
    }
}
