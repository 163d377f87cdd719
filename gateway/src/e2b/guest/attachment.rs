//! One call's connection to one command, by way of [`run`].

use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use mayfly_proto::flow::{Outbox, PerStream, QUEUED_CHUNKS};
use mayfly_proto::id::CommandId;
use mayfly_proto::public::open::Target;
use mayfly_proto::public::run_frame::Frame;
use mayfly_proto::public::{NewCommand, Open, RunFrame};
use mayfly_proto::types::event::Event as Kind;
use mayfly_proto::types::{Chunk, Command, Empty, Event, Exit, Offsets, Stream};
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Status};

use super::visit::Visit;
use crate::run;

/// In a row, with no input taken between them.
const MAX_RECONNECTIONS: u32 = 10;
const CLEAN_UP_LIMIT: Duration = Duration::from_secs(30);
/// For hearing of a command's end, and of none of its output.
const PAST_ALL: Offsets = Offsets { stdout: u64::MAX, stderr: u64::MAX, files: u64::MAX };

pub enum Heard {
    Started(u32),
    Output(Stream, Bytes),
    /// There may be room for more stdin.
    Room,
    Ended(Box<Exit>),
}

struct Line {
    frames: mpsc::Sender<RunFrame>,
    events: ReceiverStream<Result<Event, Status>>,
}

impl Line {
    fn open(visit: &Visit, target: Target, from: Offsets) -> Self {
        let (frames, rest) = mpsc::channel(QUEUED_CHUNKS);
        let open = Frame::Open(Open { target: Some(target), from: Some(from) });
        let all =
            tokio_stream::once(RunFrame { frame: Some(open) }).chain(ReceiverStream::new(rest));
        Self {
            frames,
            events: run::start(visit.gateway.clone(), visit.caller.clone(), all.map(Ok)),
        }
    }

    /// Lets the worker delete the output of a command whose result has been heard.
    async fn release(mut self) {
        drop(self.frames.send(RunFrame { frame: Some(Frame::Release(Empty {})) }).await);
        while self.events.next().await.is_some() {}
    }

    /// Says whether it heard the result.
    async fn skip_to_result(&mut self) -> bool {
        while let Some(Ok(Event { event })) = self.events.next().await {
            if matches!(event, Some(Kind::Result(_))) {
                return true;
            }
        }
        false
    }
}

pub struct Attachment {
    pub visit: Visit,
    pub command_id: String,
    pub stdin: Outbox,
    /// The command is killed if this is dropped before it has ended.
    pub owns_command: bool,
    /// Until the command has ended.
    line: Option<Line>,
    received: PerStream<u64>,
    is_accepted: bool,
    reconnections: u32,
}

impl Attachment {
    pub fn start(visit: &Visit, command_id: CommandId, command: Command) -> Self {
        let new =
            NewCommand { id: Some(visit.reference(command_id.as_str())), command: Some(command) };
        Self::open(visit, command_id.as_str(), Target::Exec(new), Offsets::default())
    }

    pub fn join(visit: &Visit, command_id: &str, from: Offsets) -> Self {
        Self::open(visit, command_id, Target::Attach(visit.reference(command_id)), from)
    }

    fn open(visit: &Visit, command_id: &str, target: Target, from: Offsets) -> Self {
        Self {
            visit: visit.clone(),
            command_id: command_id.into(),
            stdin: Outbox::default(),
            owns_command: false,
            line: Some(Line::open(visit, target, from)),
            received: from.into(),
            is_accepted: false,
            reconnections: 0,
        }
    }

    /// Sends `stdin` meanwhile. No input or output is lost if it is dropped.
    pub async fn next(&mut self) -> Result<Heard, Status> {
        loop {
            let Line { frames, events } = self.line.as_mut().ok_or_else(broken)?;
            let event = tokio::select! {
                biased;
                Ok(room) = frames.reserve(), if self.stdin.has_unsent() => {
                    room.send(RunFrame { frame: self.stdin.next_chunk(Stream::Stdin).map(Frame::Input) });
                    continue;
                }
                event = events.next() => event.ok_or_else(broken)?,
            };
            match event.map(|event| event.event) {
                Ok(Some(Kind::Accepted(_)) | None) => self.is_accepted = true,
                Ok(Some(Kind::Started(pid))) => return Ok(Heard::Started(pid)),
                Ok(Some(Kind::Output(chunk))) => return Ok(self.receive(chunk)),
                Ok(Some(Kind::InputAck(ack))) => {
                    self.stdin.ack(ack.offset);
                    self.reconnections = 0;
                    return Ok(Heard::Room);
                }
                Ok(Some(Kind::Result(result))) => {
                    self.line.take().map(Line::release).map(tokio::spawn);
                    return Ok(Heard::Ended(result.exit.unwrap_or_default().into()));
                }
                Err(status) if self.may_reconnect(&status) => self.reconnect(),
                Err(status) => return Err(self.visit.explain(status).await),
            }
        }
    }

    fn receive(&mut self, chunk: Chunk) -> Heard {
        self.received[chunk.stream()] = chunk.next_offset();
        Heard::Output(chunk.stream(), chunk.data)
    }

    /// A save or a restart of the worker drops the input that was on its way.
    fn may_reconnect(&self, status: &Status) -> bool {
        status.code() == Code::Unavailable
            && self.is_accepted
            && self.reconnections < MAX_RECONNECTIONS
    }

    fn reconnect(&mut self) {
        let target = Target::Attach(self.visit.reference(&self.command_id));
        self.line = Some(Line::open(&self.visit, target, self.received.into()));
        self.reconnections += 1;
        self.stdin.rewind();
    }
}

fn broken() -> Status {
    Status::unavailable("the connection to the command broke")
}

impl Drop for Attachment {
    fn drop(&mut self) {
        let Some(mut line) = self.line.take().filter(|_| self.owns_command) else { return };
        let (visit, id, is_accepted) =
            (self.visit.clone(), self.command_id.clone(), self.is_accepted);
        tokio::spawn(timeout(CLEAN_UP_LIMIT, async move {
            // Otherwise the cancellation could overtake the command.
            if !is_accepted {
                line.events.next().await;
            }
            drop(line);
            visit.discard(&id).await
        }));
    }
}

impl Visit {
    /// Returns once the command has ended, or can't be followed.
    pub async fn await_end(&self, command_id: &str) {
        Line::open(self, Target::Attach(self.reference(command_id)), PAST_ALL)
            .skip_to_result()
            .await;
    }

    /// Kills a command, and has its output deleted.
    pub async fn discard(&self, command_id: &str) -> Result<(), Status> {
        self.gateway.cancel(&self.caller, self.reference(command_id)).await?;
        let mut line = Line::open(self, Target::Attach(self.reference(command_id)), PAST_ALL);
        if line.skip_to_result().await {
            line.release().await;
        }
        Ok(())
    }
}
