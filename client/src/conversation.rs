//! One command's traffic, over as many connections as it takes.
//!
//! ```text
//! open ─► accepted ─► output, acks ─► result ─► release
//!  ▲ │       ▲             │ breaks
//!  └─┘       └── attach ◄──┘
//! breaks
//! ```

use std::time::Duration;

use mayfly_proto::flow::{PerStream, QUEUED_CHUNKS};
use mayfly_proto::public::open::Target;
use mayfly_proto::public::run_frame::Frame;
use mayfly_proto::public::{Open, RunFrame};
use mayfly_proto::types::event::Event as Heard;
use mayfly_proto::types::{self, Chunk, CommandRef, Empty, Offsets, RunResult};
use tokio::sync::{Mutex, mpsc, watch};
use tokio::time::timeout;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Status, Streaming};

use crate::input::Uplink;
use crate::retry::Attempts;
use crate::{Client, Error, Event, Input, Work};

/// A lost release only makes the worker keep the output for longer.
const RELEASE_PATIENCE: Duration = Duration::from_secs(2);

pub(crate) enum Reading {
    /// All of the output, which the fleet may then delete.
    Take,
    /// From these offsets on, leaving it for others.
    Peek(Offsets),
}

pub(crate) struct Conversation {
    target: Target,
    releases: bool,
    uplink: Uplink,
    received: PerStream<u64>,
    events: mpsc::Sender<Result<Event, Error>>,
    accepted: watch::Sender<Option<CommandRef>>,
}

struct Connection {
    frames: mpsc::Sender<RunFrame>,
    replies: Streaming<types::Event>,
}

impl Conversation {
    pub fn new(
        target: Target,
        input: Input,
        reading: Reading,
        events: mpsc::Sender<Result<Event, Error>>,
        accepted: watch::Sender<Option<CommandRef>>,
    ) -> Self {
        let (releases, from) = match reading {
            Reading::Take => (true, Offsets::default()),
            Reading::Peek(from) => (false, from),
        };
        Self {
            target,
            releases,
            uplink: Uplink::new(input),
            received: from.into(),
            events,
            accepted,
        }
    }

    pub async fn hold(mut self, client: Client, has_lasting_key: bool) {
        let events = self.events.clone();
        let ending = tokio::select! {
            ending = self.in_one_region(&client, has_lasting_key) => ending,
            () = events.closed() => return,
        };
        match ending {
            Ok((result, connection)) => {
                if events.send(Ok(Event::Result(result))).await.is_ok() && self.releases {
                    let _ = timeout(RELEASE_PATIENCE, connection.release()).await;
                }
            }
            Err(error) => drop(events.send(Err(error)).await),
        }
    }

    async fn in_one_region(
        &mut self,
        client: &Client,
        has_lasting_key: bool,
    ) -> Result<(RunResult, Connection), Error> {
        let Target::Task(task) = &self.target else { return self.until_result(client).await };
        let (spec, key) = (task.spec.clone(), task.idempotency_key.clone());
        let work = Work { shapes: spec.as_slice(), has_lasting_key, ..Work::default() };
        // The future of a closure can't keep a mutable borrow of what the closure holds.
        let this = &Mutex::new(self);
        let talk = |client: Client| async move { this.lock().await.until_result(&client).await };
        client.admit(&work, &key, talk).await
    }

    async fn until_result(&mut self, client: &Client) -> Result<(RunResult, Connection), Error> {
        let mut attempts = Attempts::new(client);
        loop {
            let broken = match self.open(&attempts).await {
                Ok(mut connection) => match self.listen(&mut connection, &mut attempts).await? {
                    Ok(result) => return Ok((result, connection)),
                    Err(status) => status,
                },
                Err(status) => status,
            };
            attempts.failed(&broken).await?;
        }
    }

    /// Input follows the opening frame at once, without waiting for an answer.
    async fn open(&mut self, attempts: &Attempts) -> Result<Connection, Status> {
        let (frames, requests) = mpsc::channel(QUEUED_CHUNKS);
        let open = Open { target: Some(self.target.clone()), from: Some(self.received.into()) };
        frames.try_send(RunFrame { frame: Some(Frame::Open(open)) }).expect("an empty channel");
        self.uplink.rewind();
        let mut rpc = attempts.rpc();
        let reply = attempts.unless_frozen(rpc.run(ReceiverStream::new(requests)));
        let reply = self.uplink.during(&frames, reply).await?;
        Ok(Connection { frames, replies: reply.into_inner() })
    }

    /// The inner error ends this connection, and the outer one the conversation.
    async fn listen(
        &mut self,
        Connection { frames, replies }: &mut Connection,
        attempts: &mut Attempts,
    ) -> Result<Result<RunResult, Status>, Error> {
        loop {
            let reply = attempts.unless_frozen(replies.message());
            let heard = match self.uplink.during(frames, reply).await {
                Ok(Some(reply)) => reply.event,
                Ok(None) => return Ok(Err(Status::unavailable("the stream ended with no result"))),
                Err(status) => return Ok(Err(status)),
            };
            match heard {
                Some(Heard::Accepted(command)) => {
                    attempts.connected();
                    self.target = Target::Attach(command.clone());
                    self.accepted.send_replace(Some(command));
                }
                Some(Heard::Output(chunk)) => {
                    attempts.progressed();
                    self.deliver(&chunk).await?;
                }
                Some(Heard::InputAck(ack)) => self.uplink.ack(ack),
                Some(Heard::Result(result)) => return Ok(Ok(result)),
                // One that this client does not ask for, or one from a newer fleet.
                Some(Heard::Started(_)) | None => {}
            }
        }
    }

    async fn deliver(&mut self, chunk: &Chunk) -> Result<(), Error> {
        // `Chunk::stream` would take a stream of a newer fleet for stdout.
        let Ok(stream) = types::Stream::try_from(chunk.stream) else { return Ok(()) };
        let have = &mut self.received[stream];
        let data = chunk.after(*have).map_err(|gap| Error::Protocol(gap.to_string()))?;
        if data.is_empty() {
            return Ok(());
        }
        *have += data.len() as u64;
        self.events.send(Ok(Event::Output(stream, data))).await.map_err(|_| Error::Finished)
    }
}

impl Connection {
    /// The server's close is the proof that the frame arrived.
    async fn release(self) {
        let Self { frames, mut replies } = self;
        if frames.send(RunFrame { frame: Some(Frame::Release(Empty {})) }).await.is_ok() {
            drop(frames);
            while let Ok(Some(_)) = replies.message().await {}
        }
    }
}
