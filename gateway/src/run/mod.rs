//! One caller's stream to one command.
//!
//! ```text
//! waiting ─► placed: relay to and from the worker ─► the result, which for a task is the committed one
//!    ▲          │ the worker is lost
//!    └──────────┘ tried again only if nothing of the first try was seen
//! ```
//!
//! When a sandbox pauses or moves, its callers wait, and go on wherever it resumes.

mod course;
mod ending;
mod link;

use std::time::Duration;

use futures_util::stream::BoxStream;
use futures_util::{Stream, StreamExt, TryStreamExt};
use mayfly_proto::flow::{PerStream, QUEUED_CHUNKS};
use mayfly_proto::id::CommandId;
use mayfly_proto::public::open::Target as Opening;
use mayfly_proto::public::run_frame::Frame;
use mayfly_proto::public::{NewCommand, RunFrame};
use mayfly_proto::types::event::Event as Kind;
use mayfly_proto::types::{Command, CommandRef, Event};
use mayfly_scheduler::format::Single;
use mayfly_scheduler::{Found, Watch};
use tokio::sync::mpsc;
use tokio::time::Instant;
use tokio_stream::wrappers::ReceiverStream;
use tonic::Status;

use self::link::{Link, Uplink};
use crate::Gateway;
use crate::auth::Caller;
use crate::settings::variables;

/// How long a new command waits for a worker that does not answer, which may be restarting.
pub const EXEC_PATIENCE: Duration = Duration::from_secs(5);
pub const REDIAL_PAUSE: Duration = Duration::from_millis(100);

type Events = mpsc::Sender<Result<Event, Status>>;
type Frames = BoxStream<'static, Result<RunFrame, Status>>;

struct Conversation {
    gateway: Gateway,
    caller: Caller,
    command: CommandRef,
    /// Until the worker has it.
    new_command: Option<Command>,
    /// Until the caller has it.
    wants_pid: bool,
    wakes_on_use: bool,
    watch: Watch,
    uplink: Uplink,
    events: Events,
    delivered: PerStream<u64>,
    /// The task may have read input on an earlier connection.
    may_have_read_input: bool,
    /// The attempt whose output has all been delivered, and the link that waits for the release.
    drained: Option<(u32, Box<Link>)>,
    unreachable_since: Option<Instant>,
}

pub fn start(
    gateway: Gateway,
    caller: Caller,
    frames: impl Stream<Item = Result<RunFrame, Status>> + Send + 'static,
) -> ReceiverStream<Result<Event, Status>> {
    let (events, stream) = mpsc::channel(QUEUED_CHUNKS);
    tokio::spawn(async move {
        let talk = async {
            Conversation::open(gateway, caller, frames.boxed(), events.clone()).await?.hold().await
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
        mut frames: Frames,
        events: Events,
    ) -> Result<Self, Status> {
        let Some(RunFrame { frame: Some(Frame::Open(open)) }) = frames.try_next().await? else {
            return Err(Status::invalid_argument("the first frame must be `open`"));
        };
        let (command, mut new_command, is_new) = match open
            .target
            .ok_or(Status::invalid_argument("`open` names nothing"))?
        {
            Opening::Task(task) => {
                let sandbox_id = gateway.submit_task(&caller, task, None).await?;
                (CommandRef { sandbox_id, command_id: CommandId::main().to_string() }, None, true)
            }
            Opening::Exec(NewCommand { id, command }) => (
                id.unwrap_or_default(),
                Some(command.unwrap_or_default().resolved_in_sandbox()?),
                false,
            ),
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
        let mut wakes_on_use = false;
        let settle_in = |_: &_, single: &Single| {
            if let Some(new) = &mut new_command {
                wakes_on_use = single.settings.iter().any(|settings| settings.wakes_on_use);
                for (name, value) in variables(&command.sandbox_id, single) {
                    new.env.entry(name).or_insert(value);
                }
            }
            single
                .command
                .as_ref()
                .is_some_and(|command| command.stream_stdin || command.stream_files)
        };
        let found = gateway.scheduler.find(&caller.tenant, &command.sandbox_id, settle_in).await?;
        if new_command.is_none() {
            tell(&events, Kind::Accepted(command.clone())).await?;
        }
        Ok(Self {
            gateway,
            caller,
            command,
            wants_pid: new_command.as_ref().is_some_and(|new| new.findable),
            wakes_on_use,
            new_command,
            watch,
            uplink: Uplink::new(frames),
            events,
            delivered: open.from.unwrap_or_default().into(),
            may_have_read_input: !is_new && matches!(found, Found::Live(true)),
            drained: None,
            unreachable_since: None,
        })
    }

    fn is_task(&self) -> bool {
        self.command.command_id == CommandId::main().as_str()
    }
}
