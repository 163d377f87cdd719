//! A command's input, kept until it is acknowledged.

use std::future::{pending, poll_fn};
use std::task::{Context, Poll};

use bytes::Bytes;
use mayfly_proto::flow::{FILES_IN_WINDOW, MAX_CHUNK, Outbox, WINDOW};
use mayfly_proto::public::RunFrame;
use mayfly_proto::public::run_frame::Frame;
use mayfly_proto::types::{Ack, Chunk, Command, Stream};
use tokio::sync::mpsc;

/// What to stream to a command. A stream ends when its last sender is dropped.
#[derive(Default)]
pub struct Input {
    pub stdin: Option<mpsc::Receiver<Bytes>>,
    /// A tar archive, named from the guest's root. The command starts once it is unpacked.
    pub files: Option<mpsc::Receiver<Bytes>>,
}

impl Input {
    pub(crate) fn announced_in(&self, command: Command) -> Command {
        let (stream_stdin, stream_files) = (self.stdin.is_some(), self.files.is_some());
        Command { stream_stdin, stream_files, ..command }
    }
}

pub(crate) struct Uplink(Vec<Feed>);

impl Uplink {
    pub fn new(Input { stdin, files }: Input) -> Self {
        let sources = [(Stream::FilesIn, files), (Stream::Stdin, stdin)];
        let feeds = sources.into_iter().filter(|(_, source)| source.is_some());
        let feed = |(stream, source)| Feed {
            stream,
            source,
            taken: Bytes::new(),
            outbox: Outbox::default(),
        };
        Self(feeds.map(feed).collect())
    }

    pub fn rewind(&mut self) {
        self.0.iter_mut().for_each(|feed| feed.outbox.rewind());
    }

    pub fn ack(&mut self, ack: Ack) {
        if let Some(feed) = self.0.iter_mut().find(|feed| feed.stream == ack.stream()) {
            feed.outbox.ack(ack.offset);
        }
    }

    /// Sends input on `frames` for as long as `reply` takes.
    pub async fn during<T>(
        &mut self,
        frames: &mpsc::Sender<RunFrame>,
        reply: impl Future<Output = T>,
    ) -> T {
        let send = async {
            while let Ok(permit) = frames.reserve().await {
                let chunk = poll_fn(|context| self.poll_chunk(context)).await;
                permit.send(RunFrame { frame: Some(Frame::Input(chunk)) });
            }
            // The reply says why the stream closed.
            pending().await
        };
        tokio::select! {
            biased;
            never = send => never,
            reply = reply => reply,
        }
    }

    fn poll_chunk(&mut self, context: &mut Context<'_>) -> Poll<Chunk> {
        let chunk = self.0.iter_mut().find_map(|feed| feed.next_chunk(context));
        chunk.map_or(Poll::Pending, Poll::Ready)
    }
}

struct Feed {
    stream: Stream,
    source: Option<mpsc::Receiver<Bytes>>,
    /// Out of the source, but not yet in the window.
    taken: Bytes,
    outbox: Outbox,
}

impl Feed {
    fn next_chunk(&mut self, context: &mut Context<'_>) -> Option<Chunk> {
        let window = if self.stream == Stream::FilesIn { FILES_IN_WINDOW } else { WINDOW };
        while self.outbox.room_in(window) >= MAX_CHUNK {
            if !self.taken.is_empty() {
                self.outbox.push(self.taken.split_to(self.taken.len().min(MAX_CHUNK)));
                continue;
            }
            match self.source.as_mut().map(|source| source.poll_recv(context)) {
                Some(Poll::Ready(Some(data))) => self.taken = data,
                Some(Poll::Ready(None)) => {
                    self.source = None;
                    self.outbox.close();
                }
                Some(Poll::Pending) | None => break,
            }
        }
        self.outbox.next_chunk(self.stream)
    }
}

#[cfg(test)]
mod tests {
    use std::task::Waker;

    use super::*;

    #[test]
    fn no_more_than_a_window_goes_unacknowledged() {
        let (sender, stdin) = mpsc::channel(1);
        sender.try_send(vec![0; 3 << 20].into()).unwrap();
        let mut uplink = Uplink::new(Input { stdin: Some(stdin), files: None });
        let send_all = |uplink: &mut Uplink| {
            let mut reached = 0;
            while let Poll::Ready(chunk) =
                uplink.poll_chunk(&mut Context::from_waker(Waker::noop()))
            {
                reached = chunk.next_offset();
            }
            reached
        };
        assert_eq!(send_all(&mut uplink), WINDOW);
        uplink.ack(Ack { stream: Stream::Stdin.into(), offset: WINDOW / 2 });
        assert_eq!(send_all(&mut uplink), WINDOW + WINDOW / 2);
    }
}
