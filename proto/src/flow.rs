//! Byte streams that survive a reconnection.
//!
//! The sender keeps what has not been acknowledged and sends it again on a new connection. The
//! receiver drops what it already has. Clients send input this way, and agents send output.

use std::collections::VecDeque;
use std::ops::{Index, IndexMut};

use bytes::{Buf, Bytes, BytesMut};

use crate::types::{Chunk, Offsets, Stream};

/// The most data in one chunk.
pub const MAX_CHUNK: usize = 64 << 10;

/// Chunks that are ready together share a write, up to this much, and so a wakeup of the next hop.
pub const BATCH: usize = 4 * MAX_CHUNK;

/// The length of a queue that can fill one batch while another leaves.
pub const QUEUED_CHUNKS: usize = 2 * BATCH / MAX_CHUNK;

/// The most that one stream has in flight.
pub const WINDOW: u64 = 1 << 20;

/// The same for input files, which are acknowledged from the far end of every hop. A worker takes no
/// more than this of any input ahead of the command.
pub const FILES_IN_WINDOW: u64 = 2 * WINDOW;

pub const OUTPUTS: [Stream; 3] = [Stream::Stdout, Stream::Stderr, Stream::FilesOut];
pub const INPUTS: [Stream; 2] = [Stream::Stdin, Stream::FilesIn];

/// One value for each stream.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct PerStream<T>([T; 5]);

impl<T> Index<Stream> for PerStream<T> {
    type Output = T;

    fn index(&self, stream: Stream) -> &T {
        &self.0[stream as usize]
    }
}

impl<T> IndexMut<Stream> for PerStream<T> {
    fn index_mut(&mut self, stream: Stream) -> &mut T {
        &mut self.0[stream as usize]
    }
}

impl From<Offsets> for PerStream<u64> {
    fn from(Offsets { stdout, stderr, files }: Offsets) -> Self {
        Self([stdout, stderr, files, 0, 0])
    }
}

impl From<PerStream<u64>> for Offsets {
    fn from(PerStream([stdout, stderr, files, ..]): PerStream<u64>) -> Self {
        Self { stdout, stderr, files }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("a chunk starts at byte {offset} of a stream that has only {have}")]
pub struct Gap {
    offset: u64,
    have: u64,
}

impl Chunk {
    pub fn new(stream: Stream, offset: u64, data: Bytes) -> Self {
        Self { stream: stream.into(), offset, data, end: false }
    }

    /// The offset just past this chunk.
    pub fn next_offset(&self) -> u64 {
        self.offset.saturating_add(self.data.len() as u64)
    }

    /// The part that is new to a receiver who has the first `have` bytes.
    pub fn after(&self, have: u64) -> Result<Bytes, Gap> {
        let known = have.checked_sub(self.offset).ok_or(Gap { offset: self.offset, have })?;
        let known = usize::try_from(known).unwrap_or(usize::MAX);
        Ok(self.data.slice(known.min(self.data.len())..))
    }
}

/// The sending end of one stream.
#[derive(Debug, Default)]
pub struct Outbox {
    /// What is unacknowledged is these, and then `tail`.
    pieces: VecDeque<Bytes>,
    /// Small writes are copied here, so that they share chunks and keep no large buffer alive.
    tail: BytesMut,
    acked: u64,
    sent: u64,
    pushed: u64,
    closed: bool,
    close_sent: bool,
}

impl Outbox {
    /// How many bytes were ever pushed.
    pub fn pushed(&self) -> u64 {
        self.pushed
    }

    /// How many more bytes fit in a window of this size.
    pub fn room_in(&self, window: u64) -> usize {
        window.saturating_sub(self.pushed - self.acked).try_into().unwrap_or(usize::MAX)
    }

    /// Whether another chunk fits in [`WINDOW`].
    pub fn has_room(&self) -> bool {
        self.room_in(WINDOW) >= MAX_CHUNK
    }

    pub fn push(&mut self, data: Bytes) {
        self.pushed += data.len() as u64;
        if data.len() < MAX_CHUNK / 2 {
            self.tail.extend_from_slice(&data);
        } else {
            self.pieces.extend((!self.tail.is_empty()).then(|| self.tail.split().freeze()));
            self.pieces.push_back(data);
        }
    }

    pub fn close(&mut self) {
        self.closed = true;
    }

    pub fn ack(&mut self, offset: u64) {
        let offset = offset.clamp(self.acked, self.pushed);
        let mut count = self.position(offset);
        while let Some(piece) = self.pieces.pop_front_if(|piece| piece.len() <= count) {
            count -= piece.len();
        }
        match self.pieces.front_mut() {
            Some(piece) => piece.advance(count),
            None => self.tail.advance(count),
        }
        self.acked = offset;
        self.sent = self.sent.max(offset);
    }

    /// Starts over from the last acknowledgement, for a new connection.
    pub fn rewind(&mut self) {
        self.sent = self.acked;
        self.close_sent = false;
    }

    pub fn has_unsent(&self) -> bool {
        self.sent < self.pushed || self.closed != self.close_sent
    }

    pub fn next_chunk(&mut self, stream: Stream) -> Option<Chunk> {
        if !self.has_unsent() {
            return None;
        }
        let mut chunk = Chunk::new(stream, self.sent, self.data_at(self.position(self.sent)));
        self.sent = chunk.next_offset();
        self.close_sent = self.closed && self.sent == self.pushed;
        chunk.end = self.close_sent;
        Some(chunk)
    }

    fn data_at(&self, mut start: usize) -> Bytes {
        for piece in &self.pieces {
            if start < piece.len() {
                return piece.slice(start..piece.len().min(start + MAX_CHUNK));
            }
            start -= piece.len();
        }
        Bytes::copy_from_slice(&self.tail[start..self.tail.len().min(start + MAX_CHUNK)])
    }

    fn position(&self, offset: u64) -> usize {
        usize::try_from(offset - self.acked).expect("an offset within the buffer")
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn reconnections_neither_lose_nor_double_bytes(
            steps in prop::collection::vec((0..5u8, prop_oneof![0..40usize, 0..2 * MAX_CHUNK]), 0..80),
        ) {
            let (mut outbox, mut written, mut read) = (Outbox::default(), Vec::new(), Vec::new());
            let deliver = |outbox: &mut Outbox, read: &mut Vec<u8>| {
                let chunk = outbox.next_chunk(Stream::Stdin)?;
                assert!(chunk.data.len() <= MAX_CHUNK);
                read.extend(chunk.after(read.len() as u64).unwrap());
                Some(chunk.end)
            };
            for (step, size) in steps {
                match step {
                    0 | 1 => {
                        let start = written.len();
                        written.extend((0..=250).cycle().skip(start % 251).take(size));
                        outbox.push(Bytes::copy_from_slice(&written[start..]));
                    }
                    2 => drop(deliver(&mut outbox, &mut read)),
                    3 => outbox.ack(read.len().saturating_sub(size) as u64),
                    _ => {
                        let _lost = outbox.next_chunk(Stream::Stdin);
                        outbox.rewind();
                    }
                }
            }
            outbox.close();
            while !deliver(&mut outbox, &mut read).expect("the end is sent") {}
            prop_assert!(read == written);
            prop_assert!(!outbox.has_unsent());
        }
    }

    #[test]
    fn a_gap_is_an_error() {
        assert!(Chunk::new(Stream::Stdout, 5, "x".into()).after(4).is_err());
    }
}
