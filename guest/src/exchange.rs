//! What a command and the worker have to tell each other. It outlives any one connection.

use std::collections::VecDeque;
use std::time::Duration;

use bytes::{Buf, Bytes};
use mayfly_proto::flow::{Gap, INPUTS, OUTPUTS, Outbox, PerStream, QUEUED_CHUNKS, WINDOW};
use mayfly_proto::guest::GuestFrame;
use mayfly_proto::saturate;
use mayfly_proto::types::{Ack, Chunk, Exit, Nudge, Stream};

use crate::feed::Senders;
use crate::freezer;

/// Input is acknowledged in steps, to save messages. So is stdin that has run dry.
const ACK_STEP: u64 = WINDOW / 2;
/// As many as the worker takes.
const FRAME_CHUNKS: usize = OUTPUTS.len();
/// They wait only until the process has started.
const MAX_NUDGES: usize = 64;

#[derive(Default)]
pub struct Inbox {
    queue: VecDeque<Bytes>,
    received: u64,
    consumed: u64,
    acked: u64,
    pub ended: bool,
}

impl Inbox {
    pub fn accept(&mut self, chunk: &Chunk) -> Result<(), Gap> {
        let data = chunk.after(self.received)?;
        self.ended |= chunk.end;
        if !data.is_empty() {
            self.received += data.len() as u64;
            self.queue.push_back(data);
        }
        Ok(())
    }

    /// It is copied, so that a keystroke keeps no large buffer alive.
    pub fn append(&mut self, data: &[u8]) {
        self.received += data.len() as u64;
        self.queue.push_back(Bytes::copy_from_slice(data));
    }

    pub fn unread(&self) -> u64 {
        self.received - self.consumed
    }

    pub fn is_starved(&self) -> bool {
        self.queue.is_empty() && !self.ended
    }

    /// As much as is worth one write.
    pub fn front(&self) -> Vec<Bytes> {
        self.queue.iter().take(QUEUED_CHUNKS).cloned().collect()
    }

    pub fn consume(&mut self, mut count: usize) {
        self.consumed += count as u64;
        while let Some(piece) = self.queue.pop_front_if(|piece| piece.len() <= count) {
            count -= piece.len();
        }
        self.queue.iter_mut().take(1).for_each(|piece| piece.advance(count));
    }

    fn ack_is_due(&self, stream: Stream) -> bool {
        let unacked = self.consumed - self.acked;
        unacked >= ACK_STEP || (unacked > 0 && stream == Stream::Stdin && self.is_starved())
    }
}

#[derive(Default)]
pub struct Exchange {
    pub inputs: PerStream<Inbox>,
    pub senders: Senders,
    pub outputs: PerStream<Outbox>,
    pub truncated: bool,
    pub cancelled: bool,
    pub nudges: Vec<Nudge>,
    /// By [`freezer::uptime`].
    pub started: Option<Duration>,
    /// Zero unless the command is findable.
    pub pid: u32,
    /// The start is worth a message of its own. Until then it rides with other news.
    pub announce_start: bool,
    pub packing: bool,
    pub exit: Option<Exit>,
    /// Counts the worker's streams. Only the newest is served.
    pub connection: u64,
    pub connected: bool,
    pub unattended: bool,
    abandoned: bool,
    told: Told,
}

/// What the current connection has heard.
#[derive(Default)]
struct Told {
    start: bool,
    packing: bool,
    exit: bool,
}

impl Exchange {
    pub fn connect(&mut self, from: PerStream<u64>) {
        self.connection += 1;
        (self.connected, self.unattended) = (true, false);
        self.told = Told::default();
        for stream in OUTPUTS {
            self.outputs[stream].ack(from[stream]);
            self.outputs[stream].rewind();
        }
        for stream in INPUTS {
            self.inputs[stream].acked = 0;
        }
    }

    /// Nobody will ever listen again. The command runs on, with no time limit and its output dropped.
    pub fn abandon(&mut self) {
        self.abandoned = true;
        self.outputs = PerStream::default();
    }

    pub fn nudge(&mut self, nudge: Nudge) {
        if self.nudges.len() < MAX_NUDGES {
            self.nudges.push(nudge);
        }
    }

    /// Keeps what fits under `limit`, and drops the rest.
    pub fn write(&mut self, stream: Stream, data: Bytes, limit: u64) {
        let limit = if self.abandoned { 0 } else { limit };
        let room = limit.saturating_sub(self.outputs[stream].pushed());
        let kept = data.len().min(room.try_into().unwrap_or(usize::MAX));
        self.truncated |= kept < data.len();
        self.outputs[stream].push(data.slice(..kept));
    }

    /// Whether the command may be waiting only because the worker or the caller is away.
    pub fn is_held_up(&self, reads_stdin: bool) -> bool {
        let output_full = OUTPUTS.iter().any(|&stream| !self.outputs[stream].has_room());
        let starved = reads_stdin && self.inputs[Stream::Stdin].is_starved();
        self.abandoned
            || if self.connected { self.unattended && starved } else { output_full || starved }
    }

    pub fn was_bulky(&self) -> bool {
        INPUTS.iter().any(|&stream| self.inputs[stream].received > WINDOW)
            || OUTPUTS.iter().any(|&stream| self.outputs[stream].pushed() > WINDOW)
    }

    fn has_output(&self) -> bool {
        OUTPUTS.iter().any(|&stream| self.outputs[stream].has_unsent())
    }

    pub fn has_news(&self) -> bool {
        self.has_output()
            || INPUTS.iter().any(|&stream| self.inputs[stream].ack_is_due(stream))
            || (self.announce_start && !self.told.start)
            || (self.packing && !self.told.packing)
            || (self.exit.is_some() && !self.told.exit)
    }

    pub fn take_news(&mut self) -> GuestFrame {
        let mut frame = GuestFrame { packing: self.packing, ..GuestFrame::default() };
        self.told.packing = self.packing;
        if let Some(started) = self.started.filter(|_| !self.told.start) {
            frame.running_us = Some(saturate((freezer::uptime() - started).as_micros()));
            frame.pid = self.pid;
            self.told.start = true;
        }
        for stream in INPUTS {
            let inbox = &mut self.inputs[stream];
            if inbox.consumed > inbox.acked {
                inbox.acked = inbox.consumed;
                frame.input_acks.push(Ack { stream: stream.into(), offset: inbox.acked });
            }
        }
        // The streams take turns, and one that is alone fills the frame.
        let turns = OUTPUTS.iter().cycle().take(OUTPUTS.len() * FRAME_CHUNKS);
        let chunks = turns.filter_map(|&stream| self.outputs[stream].next_chunk(stream));
        frame.output.extend(chunks.take(FRAME_CHUNKS));
        if !self.has_output() {
            frame.exit.clone_from(&self.exit);
            self.told.exit = self.exit.is_some();
        }
        frame
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_abandoned_command_neither_blocks_on_output_nor_runs_out_of_time() {
        let mut exchange = Exchange::default();
        let flood = Bytes::from(vec![0; WINDOW.try_into().unwrap()]);
        exchange.write(Stream::Stdout, flood.clone(), u64::MAX);
        assert!(!exchange.outputs[Stream::Stdout].has_room());
        exchange.abandon();
        exchange.write(Stream::Stdout, flood, u64::MAX);
        assert!(exchange.outputs[Stream::Stdout].has_room() && exchange.is_held_up(false));
    }

    #[test]
    fn a_write_may_end_inside_any_chunk() {
        let mut inbox = Inbox::default();
        for (offset, data) in [(0, "ab"), (2, "cd"), (4, "ef")] {
            inbox.accept(&Chunk::new(Stream::Stdin, offset, data.into())).unwrap();
        }
        inbox.consume(3);
        assert_eq!(inbox.front(), ["d", "ef"]);
        inbox.consume(3);
        assert!(inbox.is_starved());
    }

    #[test]
    fn a_new_connection_gets_the_rest_of_the_output_and_the_exit_again() {
        let mut exchange = Exchange::default();
        exchange.write(Stream::Stdout, "abcdef".into(), 5);
        exchange.exit = Some(Exit::with_code(3));
        assert_eq!(exchange.take_news().output[0].data, "abcde");
        assert!(exchange.truncated && !exchange.has_news());

        let mut from = PerStream::default();
        from[Stream::Stdout] = 2;
        exchange.connect(from);
        let frame = exchange.take_news();
        assert_eq!(frame.output, [Chunk::new(Stream::Stdout, 2, "cde".into())]);
        assert_eq!(frame.exit, Some(Exit::with_code(3)));
    }
}
