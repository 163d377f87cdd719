//! Starting processes, following them, and signalling them.

use std::collections::BTreeMap;
use std::time::Duration;

use axum::extract::Request;
use axum::response::Response;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use futures_util::{StreamExt, stream};
use mayfly_proto::fleet::{self, ProcessQuery};
use mayfly_proto::id::CommandId;
use mayfly_proto::limits::MIB;
use mayfly_proto::public::NudgeRequest;
use mayfly_proto::types::nudge::Nudge;
use mayfly_proto::types::{self, Builtin, Command, CommandInfo, Offsets, Stream, TerminalSize};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::timeout;
use tonic::Status;

use super::attachment::{Attachment, Heard};
use super::connect::{Answer, Patience, Unary, only_message};
use super::outcome::{End, SIGKILL, judge};
use super::visit::Visit;
use crate::e2b::wire::Json;
use crate::settings::variables;

/// Of stdout, and again of stderr. E2B's callers can't ask for more.
const MAX_OUTPUT_BYTES: u64 = 1024 * MIB;
/// One command may start all that the sandbox runs, as a shell or a daemon does.
const MAX_PROCESSES: u32 = 8192;
const FIRST_WORDS_BYTES: usize = 1024;
const SIGTERM: i32 = 15;
/// How long a caller that has killed a process waits for it to be gone.
const DYING_TIME: Duration = Duration::from_secs(5);

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Selector {
    Pid(u32),
    Tag(String),
}

#[derive(Deserialize)]
pub struct Selected {
    pub process: Selector,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Config {
    cmd: String,
    args: Vec<String>,
    envs: BTreeMap<String, String>,
    cwd: Option<String>,
}

#[derive(Deserialize)]
struct Pty {
    size: Size,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Size {
    cols: u32,
    rows: u32,
}

impl From<Pty> for TerminalSize {
    fn from(Pty { size }: Pty) -> Self {
        Self { rows: size.rows, columns: size.cols }
    }
}

#[derive(Deserialize)]
struct StartRequest {
    process: Config,
    pty: Option<Pty>,
    tag: Option<String>,
    stdin: Option<bool>,
}

#[derive(Deserialize)]
pub struct UpdateRequest {
    process: Selector,
    pty: Option<Pty>,
}

#[derive(Deserialize)]
pub struct SignalRequest {
    process: Selector,
    signal: Value,
}

/// A findable command.
pub struct Process {
    pub info: CommandInfo,
    pub command: Command,
    delivered: Offsets,
}

impl From<fleet::Process> for Process {
    fn from(fleet::Process { info, command, delivered }: fleet::Process) -> Self {
        let (info, command) = (info.unwrap_or_default(), command.unwrap_or_default());
        Self { info, command, delivered: delivered.unwrap_or_default() }
    }
}

impl Selector {
    fn missing(&self) -> Status {
        Status::not_found(match self {
            Self::Pid(pid) => format!("no running process has the pid {pid}"),
            Self::Tag(tag) => format!("no running process has the tag {tag:.200?}"),
        })
    }

    /// It may have ended, if nobody has had its output.
    async fn find(&self, visit: &Visit) -> Result<Process, Status> {
        let query = match self {
            Self::Pid(pid) => ProcessQuery { pid: Some(*pid), ..ProcessQuery::default() },
            Self::Tag(tag) if tag.is_empty() => return Err(self.missing()),
            Self::Tag(tag) => ProcessQuery { tag: Some(tag.clone()), ..ProcessQuery::default() },
        };
        users_processes(visit, query).await?.next().ok_or_else(|| self.missing())
    }

    pub async fn find_running(&self, visit: &Visit) -> Result<Process, Status> {
        Some(self.find(visit).await?)
            .filter(|it| it.info.exit.is_none())
            .ok_or_else(|| self.missing())
    }
}

/// Watchers are findable too.
async fn users_processes(
    visit: &Visit,
    query: ProcessQuery,
) -> Result<impl Iterator<Item = Process>, Status> {
    let found = visit.find(query).await?.into_iter().map(Process::from);
    Ok(found.filter(|process| process.command.builtin() == Builtin::None))
}

pub async fn start(visit: Visit, request: Request) -> Response {
    let patience = Patience::of(request.headers());
    let opening = async {
        let StartRequest { process, pty, tag, stdin } = only_message(request).await?;
        let has_terminal = pty.is_some();
        let command = Command {
            env: process.envs,
            cwd: process.cwd.unwrap_or_default(),
            timeout_ms: patience.timeout_ms,
            max_output: MAX_OUTPUT_BYTES,
            max_processes: MAX_PROCESSES,
            terminal: pty.map(Into::into),
            findable: true,
            tag: tag.unwrap_or_default(),
            open_stdin: has_terminal || stdin.unwrap_or(true),
            ..visit.command([process.cmd].into_iter().chain(process.args).collect()).await?
        };
        let mut attachment = Attachment::start(&visit, CommandId::random(), command);
        loop {
            match attachment.next().await? {
                Heard::Started(pid) => return Ok(follow(attachment, pid, has_terminal)),
                Heard::Ended(exit) => {
                    judge(&visit.id, &exit, &[])?;
                    return Err(Status::internal("the process ended before it had started"));
                }
                Heard::Output(..) | Heard::Room => {}
            }
        }
    };
    patience.stream(keepalive, opening).await
}

/// The caller gets what no earlier one was sent.
pub async fn connect(visit: Visit, request: Request) -> Response {
    let patience = Patience::of(request.headers());
    let opening = async {
        let Selected { process } = only_message(request).await?;
        let Process { info, command, delivered } = process.find(&visit).await?;
        Ok(follow(
            Attachment::join(&visit, &info.id, delivered),
            info.pid,
            command.terminal.is_some(),
        ))
    };
    patience.stream(keepalive, opening).await
}

fn keepalive() -> Value {
    json!({"event": {"keepalive": {}}})
}

/// The first message of a process's stream, and the rest.
fn follow(
    attachment: Attachment,
    pid: u32,
    has_terminal: bool,
) -> (Value, impl futures_util::Stream<Item = Result<Value, Status>>) {
    let data = move |stream, data: &[u8]| {
        let name = match stream {
            _ if has_terminal => "pty",
            Stream::Stderr => "stderr",
            _ => "stdout",
        };
        Ok(json!({"event": {"data": {name: BASE64_STANDARD.encode(data)}}}))
    };
    let next = move |state: Option<(Attachment, Vec<u8>)>| async move {
        let (mut attachment, mut first_words) = state?;
        let messages = match attachment.next().await {
            Ok(Heard::Started(_) | Heard::Room) => Vec::new(),
            Ok(Heard::Output(stream, bytes)) => {
                first_words.extend(bytes.iter().take(FIRST_WORDS_BYTES - first_words.len()));
                vec![data(stream, &bytes)]
            }
            Ok(Heard::Ended(exit)) => {
                let end = judge(&attachment.visit.id, &exit, &first_words);
                // An SDK's exception shows stderr, and not the end's `error`.
                let cause = matches!(end, Ok(End::OutOfMemory))
                    .then(|| data(Stream::Stderr, b"mayfly: the command ran out of memory\n"));
                return Some((cause.into_iter().chain([end.map(end_event)]).collect(), None));
            }
            Err(status) => vec![Err(status)],
        };
        Some((messages, Some((attachment, first_words))))
    };
    let rest = stream::unfold(Some((attachment, Vec::new())), next).flat_map(stream::iter);
    (json!({"event": {"start": {"pid": pid}}}), rest)
}

fn end_event(end: End) -> Value {
    let (code, status) = match end {
        End::Exited(code) => (code, format!("exit status {code}")),
        End::Signaled(SIGKILL) => (-1, "signal: killed".into()),
        End::Signaled(SIGTERM) => (-1, "signal: terminated".into()),
        End::Signaled(signal) => (-1, format!("signal: {signal}")),
        End::OutOfMemory => (128 + SIGKILL, "out of memory".into()),
    };
    let (exited, error) = (matches!(end, End::Exited(_)), (code != 0).then_some(&status));
    json!({"event": {"end": {"exitCode": code, "exited": exited, "status": status, "error": error}}})
}

pub async fn list(visit: Visit, _: Unary<Value>) -> Answer {
    let processes = users_processes(&visit, ProcessQuery::default()).await?;
    let Visit { gateway, id, .. } = &visit;
    let shared = gateway.scheduler.state().records.singles.get(id).map(|one| variables(id, one));
    let shared = shared.unwrap_or_default();
    let describe = |Process { info, command: Command { argv, mut env, cwd, .. }, .. }| {
        env.retain(|name, value| shared.get(name) != Some(value));
        let [cwd, tag] = [cwd, info.tag].map(|text| Some(text).filter(|text| !text.is_empty()));
        let config = json!({"cmd": argv.first(), "args": argv.get(1..), "envs": env, "cwd": cwd});
        json!({"config": config, "pid": info.pid, "tag": tag})
    };
    Ok(Json(json!({"processes": Vec::from_iter(processes.map(describe))})))
}

async fn nudge(visit: &Visit, process: &Process, nudge: Nudge) -> Result<(), Status> {
    let (command, nudge) =
        (Some(visit.reference(&process.info.id)), Some(types::Nudge { nudge: Some(nudge) }));
    visit.explained(visit.gateway.nudge(&visit.caller, NudgeRequest { command, nudge }).await).await
}

pub async fn update(visit: Visit, Unary(request): Unary<UpdateRequest>) -> Answer {
    let process = request.process.find_running(&visit).await?;
    if let Some(pty) = request.pty {
        process
            .command
            .terminal
            .ok_or_else(|| Status::invalid_argument("the process has no terminal"))?;
        nudge(&visit, &process, Nudge::Resize(pty.into())).await?;
    }
    Ok(Json(json!({})))
}

pub async fn send_signal(visit: Visit, Unary(request): Unary<SignalRequest>) -> Answer {
    let known = [("SIGNAL_SIGKILL", SIGKILL), ("SIGNAL_SIGTERM", SIGTERM)];
    let signal = known
        .into_iter()
        .find(|&(name, number)| request.signal == name || request.signal == number);
    let (_, signal) = signal.ok_or_else(|| {
        Status::invalid_argument("the signal must be SIGNAL_SIGKILL or SIGNAL_SIGTERM")
    })?;
    let process = request.process.find_running(&visit).await?;
    nudge(&visit, &process, Nudge::Signal(signal)).await?;
    if signal == SIGKILL {
        let _it_is_stuck_in_the_kernel =
            timeout(DYING_TIME, visit.await_end(&process.info.id)).await;
    }
    Ok(Json(json!({})))
}
