//! One caller's stream to one command.
//!
//! ```text
//! waiting ─► placed: relay to and from the worker ─► the result, which for a task is the committed one
//!    ▲          │ the worker is lost
//!    └──────────┘ tried again only if nothing of the first try was seen
//! ```
//!
//! When a sandbox pauses or moves, its callers wait, and go on wherever it resumes.

use std::convert::Infallible;
use std::future::pending;
use std::time::Duration;

use mayfly_proto::fleet::{AttachFrame, AttachOpen, attach_frame};
use mayfly_proto::flow::{OUTPUTS, PerStream};
use mayfly_proto::id::CommandId;
use mayfly_proto::public::open::Target as Opening;
use mayfly_proto::public::run_frame::Frame;
use mayfly_proto::public::{NewCommand, RunFrame};
use mayfly_proto::types::event::Event as Kind;
use mayfly_proto::types::{Chunk, Command, CommandRef, Event, Outcome, RunResult};
use mayfly_scheduler::format::command::Op;
use mayfly_scheduler::format::{Decide, Finished, Single};
use mayfly_scheduler::state::Host;
use mayfly_scheduler::{Found, Watch};
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Status, Streaming};

use crate::Gateway;
use crate::auth::Caller;
use crate::calls::{is_busy, is_paused, is_too_old, unreachable};
use crate::singles::{Stage, has_ended};
use crate::workers::Target;

/// How long a new command waits for a worker that does not answer, which may be restarting.
pub const EXEC_PATIENCE: Duration = Duration::from_secs(5);
pub const REDIAL_PAUSE: Duration = Duration::from_millis(100);
const RELEASE_PATIENCE: Duration = Duration::from_secs(30);

type Events = mpsc::Sender<Result<Event, Status>>;

struct Conversation {
    gateway: Gateway,
    caller: Caller,
    command: CommandRef,
    /// Until the worker has it.
    new_command: Option<Command>,
    watch: Watch,
    uplink: Uplink,
    events: Events,
    delivered: PerStream<u64>,
    /// The task may have read input on an earlier connection.
    may_have_read_input: bool,
}

/// Input on its way from the caller.
struct Uplink {
    frames: Streaming<RunFrame>,
    /// Only the caller can send data again, so after a break it must reconnect.
    data_sent: bool,
    /// Chunks with no data, which are simply repeated.
    closings: Vec<Chunk>,
}

struct Link {
    to_worker: mpsc::Sender<AttachFrame>,
    from_worker: Streaming<Event>,
}

enum Relayed {
    /// All the output has been delivered.
    Ended(Box<RunResult>, Box<Link>),
    Broken(Status),
    /// The scheduler knows better than this worker now.
    Overtaken,
}

pub fn start(
    gateway: Gateway,
    caller: Caller,
    frames: Streaming<RunFrame>,
) -> ReceiverStream<Result<Event, Status>> {
    let (events, stream) = mpsc::channel(4);
    tokio::spawn(async move {
        let talk = async {
            Conversation::open(gateway, caller, frames, events.clone()).await?.hold().await
        };
        tokio::select! {
            talked = talk => if let Err(status) = talked {
                drop(events.send(Err(status)).await);
            },
            () = events.closed() => {}
        }
    });
    ReceiverStream::new(stream)
}

async fn tell(events: &Events, event: Kind) -> Result<(), Status> {
    events
        .send(Ok(Event { event: Some(event) }))
        .await
        .map_err(|_| Status::cancelled("the caller has gone"))
}

impl Conversation {
    async fn open(
        gateway: Gateway,
        caller: Caller,
        mut frames: Streaming<RunFrame>,
        events: Events,
    ) -> Result<Self, Status> {
        let Some(RunFrame { frame: Some(Frame::Open(open)) }) = frames.message().await? else {
            return Err(Status::invalid_argument("the first frame must be `open`"));
        };
        let (command, new_command, is_new) = match open
            .target
            .ok_or(Status::invalid_argument("`open` names nothing"))?
        {
            Opening::Task(task) => {
                let sandbox_id = gateway.submit_task(&caller, task, None).await?;
                (CommandRef { sandbox_id, command_id: CommandId::main().to_string() }, None, true)
            }
            Opening::Exec(NewCommand { id, command }) => {
                (id.unwrap_or_default(), Some(command.unwrap_or_default().resolved()?), false)
            }
            Opening::Attach(command) => (command, None, false),
        };
        if command.command_id.parse::<CommandId>()? == CommandId::main() && new_command.is_some() {
            return Err(Status::invalid_argument("only a task's own command is called `main`"));
        }
        if !is_new {
            gateway.scheduler.barrier().await?;
            gateway.still_allowed(&caller)?;
        }
        let watch = gateway.scheduler.watch(&command.sandbox_id);
        let streams_input = |single: &Single| {
            single
                .command
                .as_ref()
                .is_some_and(|command| command.stream_stdin || command.stream_files)
        };
        let found = gateway
            .scheduler
            .find(&caller.tenant, &command.sandbox_id, |_, single| streams_input(single))
            .await?;
        if new_command.is_none() {
            tell(&events, Kind::Accepted(command.clone())).await?;
        }
        Ok(Self {
            gateway,
            caller,
            command,
            new_command,
            watch,
            uplink: Uplink { frames, data_sent: false, closings: Vec::new() },
            events,
            delivered: open.from.unwrap_or_default().into(),
            may_have_read_input: !is_new && matches!(found, Found::Live(true)),
        })
    }

    fn is_task(&self) -> bool {
        self.command.command_id == CommandId::main().as_str()
    }

    async fn hold(mut self) -> Result<(), Status> {
        let id = self.command.sandbox_id.clone();
        // The attempt whose output has all been delivered, and the link that waits for the release.
        let mut drained: Option<(u32, Box<Link>)> = None;
        let mut unreachable_since = None;
        loop {
            self.gateway.still_allowed(&self.caller)?;
            let (target, finished) = match self.gateway.stage(&self.caller, &id).await? {
                Stage::Placed(target)
                    if drained
                        .as_ref()
                        .is_none_or(|(number, _)| *number != target.attempt.number) =>
                {
                    (target, None)
                }
                Stage::Paused if self.new_command.is_some() => return Err(is_paused(&id)),
                Stage::Waiting | Stage::Moving | Stage::Paused | Stage::Placed(_) => {
                    unreachable_since = None;
                    self.watch.changed().await?;
                    continue;
                }
                Stage::Interrupted(attempt) => {
                    let retry = self.delivered == PerStream::default()
                        && !self.uplink.data_sent
                        && !self.may_have_read_input;
                    let decide = Decide { attempt: Some(attempt), retry };
                    self.gateway.scheduler.propose(&self.caller.key, Op::Decide(decide)).await?;
                    continue;
                }
                Stage::Finished(finished, _) if self.new_command.is_some() => {
                    return Err(has_ended(&id, finished.result.unwrap_or_default().exit.as_ref()));
                }
                Stage::Finished(finished, _) if self.is_task() && finished.outputs.is_some() => {
                    return self.replay(*finished).await;
                }
                Stage::Finished(finished, target) => match (drained.take(), target) {
                    (Some((number, link)), _) if number == finished.attempt => {
                        return self.conclude(finished.result.unwrap_or_default(), *link).await;
                    }
                    (_, Some(target)) => (target, Some(finished)),
                    (_, None) => return self.conclude_without_output(*finished).await,
                },
            };
            if self.uplink.data_sent {
                return Err(Status::unavailable("the connection to the worker broke"));
            }
            match self.relay(&target).await? {
                Relayed::Ended(_, link) if self.is_task() => {
                    drained = Some((target.attempt.number, link))
                }
                Relayed::Ended(result, link) => {
                    return self
                        .conclude(
                            RunResult { worker: target.worker, attempts: 1, ..*result },
                            *link,
                        )
                        .await;
                }
                Relayed::Overtaken => {}
                Relayed::Broken(status) => match (status.code(), finished) {
                    (Code::DataLoss | Code::Aborted, Some(finished)) => {
                        return self.conclude_without_output(*finished).await;
                    }
                    (Code::DataLoss, None) if !self.is_task() => return Err(status),
                    (
                        Code::NotFound
                        | Code::InvalidArgument
                        | Code::FailedPrecondition
                        | Code::ResourceExhausted,
                        _,
                    ) => return Err(status),
                    _ if is_busy(&status) => {
                        unreachable_since = None;
                        drop(timeout(REDIAL_PAUSE, self.watch.woken()).await);
                    }
                    _ if self.new_command.is_some()
                        && unreachable_since.get_or_insert_with(Instant::now).elapsed()
                            >= EXEC_PATIENCE =>
                    {
                        return Err(unreachable(&target));
                    }
                    _ => drop(timeout(REDIAL_PAUSE, self.watch.woken()).await),
                },
            }
        }
    }

    async fn dial(&mut self, target: &Target) -> Result<Link, Status> {
        if self.new_command.as_ref().is_some_and(|new| Host::for_command(new) != Host::Any) {
            let state = self.gateway.scheduler.state();
            let info = state.worker_named(&target.worker).and_then(|worker| worker.info.as_ref());
            if info.is_some_and(|info| !Host::Current.admits(info)) {
                return Err(is_too_old(&self.command.sandbox_id));
            }
        }
        let (to_worker, frames) = mpsc::channel(8);
        let open = AttachOpen {
            attempt: Some(target.attempt.clone()),
            command_id: self.command.command_id.clone(),
            command: self.new_command.clone(),
            from: Some(self.delivered.into()),
            key: self.caller.key.clone(),
        };
        let closings = self.uplink.closings.iter().cloned().map(attach_frame::Frame::Input);
        for frame in [attach_frame::Frame::Open(open)].into_iter().chain(closings) {
            let _there_is_room = to_worker.try_send(AttachFrame { frame: Some(frame) });
        }
        let mut worker = self.gateway.worker(target)?;
        let attached = timeout(EXEC_PATIENCE / 2, worker.attach(ReceiverStream::new(frames))).await;
        Ok(Link {
            to_worker,
            from_worker: attached
                .map_err(|_| Status::deadline_exceeded("no answer"))??
                .into_inner(),
        })
    }

    async fn relay(&mut self, target: &Target) -> Result<Relayed, Status> {
        let mut link = match self.dial(target).await {
            Ok(link) => link,
            Err(status) => return Ok(Relayed::Broken(status)),
        };
        if self.new_command.take().is_some() {
            tell(&self.events, Kind::Accepted(self.command.clone())).await?;
        }
        let is_task = self.is_task();
        let down = async {
            loop {
                let heard = tokio::select! {
                    heard = link.from_worker.message() => heard,
                    () = self.watch.woken() => match self.gateway.stage(&self.caller, &self.command.sandbox_id).await? {
                        Stage::Placed(now) if now == *target => continue,
                        Stage::Finished(finished, Some(now)) if now == *target && !(is_task && finished.outputs.is_some()) => continue,
                        _ => return Ok(Err(Relayed::Overtaken)),
                    },
                };
                match heard.map(|event| event.and_then(|event| event.event)) {
                    Ok(Some(Kind::Result(result))) => return Ok(Ok(result)),
                    Ok(Some(event)) => {
                        self.gateway.still_allowed(&self.caller)?;
                        if let Kind::Output(chunk) = &event {
                            self.delivered[chunk.stream()] = chunk.next_offset();
                        }
                        tell(&self.events, event).await?;
                    }
                    Ok(None) => {
                        return Ok(Err(Relayed::Broken(Status::unavailable("the worker hung up"))));
                    }
                    Err(status) => return Ok::<_, Status>(Err(Relayed::Broken(status))),
                }
            }
        };
        let ended = tokio::select! {
            ended = down => ended?,
            Err(status) = self.uplink.pump(&link.to_worker, || self.gateway.still_allowed(&self.caller)) => return Err(status),
        };
        Ok(ended
            .map_or_else(|relayed| relayed, |result| Relayed::Ended(result.into(), link.into())))
    }

    /// Sends what the caller lacks of an output that is in the committed result.
    async fn replay(self, Finished { result, outputs, .. }: Finished) -> Result<(), Status> {
        let outputs = outputs.unwrap_or_default();
        if outputs.blobs().next().is_some() {
            return Err(Status::failed_precondition(
                "this task was submitted with its inputs; AwaitTask has its result",
            ));
        }
        for (stream, payload) in
            OUTPUTS.into_iter().zip([outputs.stdout, outputs.stderr, outputs.files])
        {
            let data = payload.unwrap_or_default().data;
            if data.len() as u64 > self.delivered[stream] {
                let rest =
                    Chunk::new(stream, 0, data).after(self.delivered[stream]).unwrap_or_default();
                tell(&self.events, Kind::Output(Chunk::new(stream, self.delivered[stream], rest)))
                    .await?;
            }
        }
        tell(&self.events, Kind::Result(result.unwrap_or_default())).await
    }

    /// An exit code without its output would be a wrong result, so that is an error.
    async fn conclude_without_output(
        self,
        Finished { result, .. }: Finished,
    ) -> Result<(), Status> {
        let result = result.unwrap_or_default();
        match result.exit.as_ref().map(|exit| exit.outcome()).unwrap_or_default() {
            Outcome::InfraError | Outcome::Cancelled => {
                tell(&self.events, Kind::Result(result)).await
            }
            outcome => Err(Status::data_loss(format!(
                "{} ended as `{}`, but its output has already been delivered, has expired, or was lost with {}",
                result.id,
                outcome.name(),
                result.worker
            ))),
        }
    }

    async fn conclude(mut self, result: RunResult, mut link: Link) -> Result<(), Status> {
        tell(&self.events, Kind::Result(result)).await?;
        let release = async {
            while let Some(frame) = self.uplink.frames.message().await? {
                if let Some(Frame::Release(release)) = frame.frame {
                    drop(
                        link.to_worker
                            .send(AttachFrame {
                                frame: Some(attach_frame::Frame::Release(release)),
                            })
                            .await,
                    );
                    return link.from_worker.message().await.map(drop);
                }
            }
            Ok(())
        };
        let _the_output_expires_anyway = timeout(RELEASE_PATIENCE, release).await;
        Ok(())
    }
}

impl Uplink {
    /// Safe to drop: a frame is taken from the caller only when there is room for it.
    async fn pump(
        &mut self,
        to_worker: &mpsc::Sender<AttachFrame>,
        still_allowed: impl Fn() -> Result<(), Status>,
    ) -> Result<Infallible, Status> {
        while let Ok(room) = to_worker.reserve().await
            && let Some(RunFrame { frame }) = self.frames.message().await?
        {
            let Some(Frame::Input(chunk)) = frame else {
                return Err(Status::invalid_argument(
                    "only input may come between `open` and the result",
                ));
            };
            still_allowed()?;
            if chunk.data.is_empty() {
                self.closings.retain(|earlier| earlier.stream() != chunk.stream());
                self.closings.push(chunk.clone());
            } else {
                self.data_sent = true;
            }
            room.send(AttachFrame { frame: Some(attach_frame::Frame::Input(chunk)) });
        }
        pending().await
    }
}
