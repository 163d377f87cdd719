//! Watching a folder, over one stream or by polling.
//!
//! A polled watcher is a command that keeps its changes until it is asked, so the guest alone knows
//! what has been told. Its id is also its tag.

use std::time::Duration;

use axum::extract::Request;
use axum::response::Response;
use bytes::Bytes;
use futures_util::stream;
use mayfly_proto::fleet::ProcessQuery;
use mayfly_proto::guest::file_report::Report;
use mayfly_proto::id::{CommandId, random_text};
use mayfly_proto::limits::TIMEOUT_MS;
use mayfly_proto::process::PollMark;
use mayfly_proto::types::{Builtin, Command, CommandInfo};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::timeout;
use tonic::Status;

use super::attachment::Attachment;
use super::connect::{Answer, Patience, Refusal, Unary, only_message};
use super::filesystem::Entry;
use super::input::Sender;
use super::listing::Listing;
use super::operation::{Operation, garbled};
use super::process::Process;
use super::visit::Visit;
use crate::e2b::wire::Json;

/// The watcher answers at once, unless its worker has no room for what it prints.
const POLL_LIMIT: Duration = Duration::from_secs(60);

/// `allowNetworkMounts` changes nothing: no folder is refused for its filesystem.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct WatchRequest {
    path: String,
    recursive: bool,
    #[serde(alias = "include_entry")]
    include_entry: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Watcher {
    #[serde(alias = "watcher_id")]
    watcher_id: String,
}

impl WatchRequest {
    async fn command(&self, visit: &Visit, timeout_ms: u64) -> Result<Command, Status> {
        let mut words = vec!["watch", &self.path];
        words.extend(self.recursive.then_some("--recursive"));
        words.extend(self.include_entry.then_some("--entries"));
        Ok(Command { timeout_ms, ..Operation::command(visit, &words).await? })
    }
}

/// Returns once the folder is being watched.
async fn begin(visit: &Visit, id: CommandId, command: Command) -> Result<Operation, Status> {
    let mut watcher = Operation::start_as(visit, id, command);
    match watcher.next_report().await? {
        Some(Report::CaughtUp(_)) => Ok(watcher),
        _ => Err(garbled()),
    }
}

fn overflow() -> Status {
    Status::data_loss("files changed faster than the changes were read, and some are lost")
}

fn event_of(report: Report) -> Result<Value, Status> {
    let Report::Change(change) = report else { return Err(garbled()) };
    match change.event.as_str() {
        "create" | "write" | "remove" | "rename" | "chmod" => Ok(json!({
            "name": if change.path.is_empty() { "." } else { &change.path },
            "type": format!("EVENT_TYPE_{}", change.event.to_uppercase()),
            "entry": change.entry.map(Entry::from),
        })),
        _ => Err(overflow()),
    }
}

pub async fn stream(visit: Visit, request: Request) -> Response {
    let patience = Patience::of(request.headers());
    let opening = async {
        let request: WatchRequest = only_message(request).await?;
        let command = request.command(&visit, patience.timeout_ms).await?;
        let watcher = begin(&visit, CommandId::random(), command).await?;
        let changes = stream::try_unfold(watcher, |mut watcher| async {
            let event = watcher.next_report().await?.map(event_of).transpose()?;
            Ok(event.map(|event| (json!({"filesystem": event}), watcher)))
        });
        Ok((json!({"start": {}}), changes))
    };
    patience.stream(|| json!({"keepalive": {}}), opening).await
}

pub async fn create(visit: Visit, Unary(request): Unary<WatchRequest>) -> Answer {
    let (id, mut command) =
        (CommandId::random(), request.command(&visit, *TIMEOUT_MS.range.end()).await?);
    command.argv.push("--polled".into());
    let command = Command { findable: true, tag: id.to_string(), open_stdin: true, ..command };
    begin(&visit, id.clone(), command).await?.attachment.owns_command = false;
    Ok(Json(json!({"watcherId": id.as_str()})))
}

impl Watcher {
    async fn find(self, visit: &Visit) -> Result<CommandInfo, Status> {
        let query = ProcessQuery { tag: Some(self.watcher_id.clone()), ..ProcessQuery::default() };
        let found = visit.find(query).await?.pop().map(Process::from);
        let found =
            found.filter(|it| it.command.builtin() == Builtin::Files && it.info.exit.is_none());
        let missing = || Status::not_found(format!("there is no watcher {:.64?}", self.watcher_id));
        found.map(|it| it.info).ok_or_else(missing)
    }
}

pub async fn poll(visit: Visit, Unary(watcher): Unary<Watcher>) -> Result<Listing, Refusal> {
    let info = watcher.find(&visit).await?;
    let changes = timeout(POLL_LIMIT, changes_of(&visit, info)).await;
    Ok(changes.map_err(|_| Status::internal("the watcher does not answer; start another"))??)
}

async fn changes_of(visit: &Visit, info: CommandInfo) -> Result<Listing, Status> {
    let mark = Bytes::from(random_text(size_of::<PollMark>()));
    let mut answers =
        Operation::from(Attachment::join(visit, &info.id, info.stored.unwrap_or_default()));
    Sender::new(visit, &info.id).send(mark.clone(), false).await?;
    // The answers to other callers' polls may come first.
    answers.skip_past(&mark).await?;
    let mut events = Listing::of("events");
    loop {
        match answers.next_report().await?.ok_or_else(garbled)? {
            Report::CaughtUp(_) => return Ok(events),
            report => events.push(&event_of(report)?).map_err(|_| overflow())?,
        }
    }
}

pub async fn remove(visit: Visit, Unary(watcher): Unary<Watcher>) -> Answer {
    let id = watcher.find(&visit).await?.id;
    visit.explained(visit.discard(&id).await).await?;
    Ok(Json(json!({})))
}
