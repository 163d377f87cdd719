//! What a replica asks of the world around it, and what it is told.

use anyhow::Result;
use bytes::Bytes;
use raft::prelude::{Entry, HardState, Message};

use crate::format::{Checkpoint, Command};
use crate::state::chronicle::Chronicle;

pub trait Io: Clone {
    /// May lose it. A snapshot's message must be filled from the stored checkpoint.
    fn send(&self, message: Message);
    fn forward(&self, to: u64, term: u64, commands: Vec<Command>);
    /// Carried out in order. Once one is synced, its messages are sent, and `Replica::persisted` must
    /// come before any answer to them.
    fn persist(&self, write: Persist);
    /// Syncs the archive, stores the checkpoint, and answers with `Replica::checkpointed`.
    fn checkpoint(&self, checkpoint: Checkpoint);
    /// An entry that has been persisted.
    fn entry(&self, index: u64) -> Entry;
    fn write_archive(&self, file: u64, offset: u64, frames: &[u8]) -> Result<()>;
    fn read_archive(&self, file: u64, offset: u64) -> Result<Bytes>;
    fn announce(&self, notice: Notice);
    /// For each entry that is applied. Only the process that proposed it has a `commit`.
    fn record(&self, _chronicle: Chronicle, _commit: Option<Commit>) {}
}

pub struct Commit {
    /// When the entry was proposed.
    pub uptime_us: u64,
    pub took_us: u64,
}

pub struct Persist {
    pub number: u64,
    /// From the leader. It replaces the whole log.
    pub snapshot: Option<Checkpoint>,
    pub entries: Vec<Entry>,
    pub hard_state: HardState,
    /// Entries up to this one may go.
    pub compacted: u64,
    /// They need not wait for the replica, which may be applying the entry before.
    pub messages: Vec<Message>,
}

/// What a replica finds on its disk.
#[derive(Default)]
pub struct Recovered {
    pub checkpoint: Checkpoint,
    pub hard_state: HardState,
    /// Of the entries after the checkpoint.
    pub terms: Vec<u64>,
}

pub enum Notice {
    Touched(Vec<String>),
    /// Anything may have changed.
    Replaced,
    RosterChanged,
    Standing(Standing),
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Standing {
    /// Zero if there is none.
    pub leader: u64,
    /// The term in which this replica leads, once it is ready to.
    pub leading: Option<u64>,
    pub cut_off: bool,
}

#[derive(Clone, Copy, Default)]
pub struct Clock {
    pub unix_ms: u64,
    pub monotonic_us: u64,
}
