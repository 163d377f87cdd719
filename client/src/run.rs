//! The caller's end of one command.

use bytes::Bytes;
use mayfly_proto::public::open::Target;
use mayfly_proto::types::{CommandRef, RunResult, Stream};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinHandle;

use crate::conversation::{Conversation, Reading};
use crate::{Client, Error, Input};

/// Past this many, a slow reader stalls the stream.
const QUEUED_EVENTS: usize = 4;

#[derive(Debug)]
pub enum Event {
    /// The next bytes of stdout, stderr or the archive of outputs. Never empty.
    Output(Stream, Bytes),
    /// Always last.
    Result(RunResult),
}

/// A command in progress. Dropping this stops listening, and leaves the command running.
pub struct Run {
    events: mpsc::Receiver<Result<Event, Error>>,
    canceller: Canceller,
    conversation: JoinHandle<()>,
}

impl Run {
    pub(crate) fn start(client: Client, target: Target, input: Input, reading: Reading) -> Self {
        Self::start_keyed(client, target, false, input, reading)
    }

    pub(crate) fn start_keyed(
        client: Client,
        target: Target,
        has_lasting_key: bool,
        input: Input,
        reading: Reading,
    ) -> Self {
        let (event_sender, events) = mpsc::channel(QUEUED_EVENTS);
        let (accepted, command) = watch::channel(None);
        let conversation = Conversation::new(target, input, reading, event_sender, accepted);
        let conversation = tokio::spawn(conversation.hold(client.clone(), has_lasting_key));
        Self { events, canceller: Canceller { client, command }, conversation }
    }

    /// Safe to use in `select!`: no event is lost if the future is dropped.
    pub async fn next(&mut self) -> Result<Event, Error> {
        self.events.recv().await.unwrap_or(Err(Error::Finished))
    }

    pub fn canceller(&self) -> Canceller {
        self.canceller.clone()
    }

    /// After the result, waits until the fleet has heard that it may delete the output. That happens
    /// in the background, so only a process that is about to exit needs this.
    pub async fn close(self) {
        drop(self.events);
        let _ = self.conversation.await;
    }
}

#[derive(Clone)]
pub struct Canceller {
    client: Client,
    command: watch::Receiver<Option<CommandRef>>,
}

impl Canceller {
    /// Waits for the fleet to accept the command. `None` if it never does.
    pub async fn command(&mut self) -> Option<CommandRef> {
        self.command.wait_for(Option::is_some).await.ok()?.clone()
    }

    /// Kills the command, first waiting for the fleet to accept it if the request is on its way.
    pub async fn cancel(mut self) -> Result<(), Error> {
        match self.command().await {
            Some(command) => self.client.cancel(&command).await,
            None => Ok(()),
        }
    }
}
