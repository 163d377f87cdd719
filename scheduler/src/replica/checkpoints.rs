//! When a replica stores its whole state, and how it takes on the leader's.

use anyhow::Result;
use prost::Message;

use super::{Io, Notice, Replica};
use crate::format::Checkpoint;
use crate::state::State;

/// A replica that has applied anything checkpoints this often, which is when deleted files go.
const CHECKPOINT_TICKS: u64 = 12_000;

/// A large state is checkpointed less often, or the cost would grow with the square of a queue.
const LOG_PER_CHECKPOINT: usize = 4;

impl<I: Io> Replica<I> {
    /// The log since the checkpoint before this one stays, for followers that are a little behind.
    pub fn checkpointed(&mut self, heading: Checkpoint) {
        self.checkpointing = false;
        if heading.index > self.raft.store().checkpoint.index {
            let previous = std::mem::replace(&mut self.raft.mut_store().checkpoint, heading).index;
            let needed = self.oldest_entry_needed();
            self.raft.mut_store().compact(previous.min(needed));
        }
    }

    pub(super) fn install(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        *self.state.write() = State::load(checkpoint.records.clone())?;
        self.applied = (checkpoint.index, checkpoint.term);
        self.raft.mut_store().reset(checkpoint.heading());
        self.requests.abandon_sent();
        self.io.announce(Notice::RosterChanged);
        self.io.announce(Notice::Replaced);
        Ok(())
    }

    /// The state as it is now.
    pub fn capture(&self) -> Checkpoint {
        let (conf, (index, term)) = (&self.raft.store().conf_state, self.applied);
        let records = self.state.read().records.encode_to_vec().into();
        Checkpoint {
            index,
            term,
            voters: conf.voters.clone(),
            learners: conf.learners.clone(),
            records,
        }
    }

    pub(super) fn checkpoint_if_due(&mut self) {
        let (bytes, begun_at) = self.since_checkpoint;
        let log = self.raft.store();
        let due = bytes
            >= self.tuning.checkpoint_bytes.max(self.checkpoint_size * LOG_PER_CHECKPOINT)
            || self.ticks - begun_at >= CHECKPOINT_TICKS
            || log.checkpoint_wanted.get();
        if due && !self.checkpointing && self.applied.0 > log.checkpoint.index {
            log.checkpoint_wanted.set(false);
            (self.checkpointing, self.since_checkpoint) = (true, (0, self.ticks));
            // Capturing a large state takes long.
            self.deliver();
            let checkpoint = self.capture();
            self.checkpoint_size = checkpoint.records.len();
            self.io.checkpoint(checkpoint);
        }
    }
}
