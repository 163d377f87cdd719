//! The Raft log as raft-rs reads it: recent entries in memory, and older ones from the disk.

use std::cell::Cell;
use std::collections::VecDeque;

use raft::prelude::{ConfState, Entry, HardState, RaftState, Snapshot};
use raft::{Error, GetEntriesContext, Storage, StorageError};

use super::Io;
use crate::format::Checkpoint;

const CACHE_BYTES: usize = 16 << 20;

pub struct Log<I> {
    io: I,
    pub hard_state: HardState,
    pub conf_state: ConfState,
    /// The latest that is on disk, without its records.
    pub checkpoint: Checkpoint,
    /// A member needs a checkpoint that knows of it.
    pub checkpoint_wanted: Cell<bool>,
    /// The index and term of the entry before the first.
    base: (u64, u64),
    terms: VecDeque<u64>,
    /// The last entries, and always every one that is not yet on disk.
    cache: VecDeque<Entry>,
    cached_bytes: usize,
}

impl Checkpoint {
    pub(crate) fn conf_state(&self) -> ConfState {
        ConfState::from((self.voters.clone(), self.learners.clone()))
    }

    pub(crate) fn heading(&self) -> Self {
        Self { records: Default::default(), ..self.clone() }
    }
}

impl<I: Io> Log<I> {
    /// `terms` are those of the entries that follow the checkpoint.
    pub fn new(io: I, checkpoint: Checkpoint, mut hard_state: HardState, terms: Vec<u64>) -> Self {
        // A crash may have come between installing a checkpoint and recording it in the log.
        if hard_state.term < checkpoint.term {
            (hard_state.term, hard_state.vote) = (checkpoint.term, 0);
        }
        hard_state.commit = hard_state.commit.max(checkpoint.index);
        Self {
            io,
            hard_state,
            conf_state: checkpoint.conf_state(),
            base: (checkpoint.index, checkpoint.term),
            checkpoint,
            checkpoint_wanted: Cell::new(false),
            terms: terms.into(),
            cache: VecDeque::new(),
            cached_bytes: 0,
        }
    }

    fn last(&self) -> u64 {
        self.base.0 + self.terms.len() as u64
    }

    fn place(&self, index: u64) -> usize {
        usize::try_from(index - self.base.0 - 1).expect("an index within the log")
    }

    pub fn append(&mut self, entries: &[Entry], applied: u64) {
        let Some(first) = entries.first() else { return };
        self.terms.truncate(self.place(first.index));
        while let Some(replaced) = self.cache.pop_back_if(|entry| entry.index >= first.index) {
            self.cached_bytes -= weight(&replaced);
        }
        self.terms.extend(entries.iter().map(|entry| entry.term));
        self.cached_bytes += entries.iter().map(weight).sum::<usize>();
        self.cache.extend(entries.iter().cloned());
        while self.cached_bytes > CACHE_BYTES
            && let Some(old) = self.cache.pop_front_if(|entry| entry.index <= applied)
        {
            self.cached_bytes -= weight(&old);
        }
    }

    /// Forgets the entries up to and including `index`.
    pub fn compact(&mut self, index: u64) {
        if index > self.base.0 {
            let place = self.place(index);
            self.base = (index, self.terms[place]);
            self.terms.drain(..=place);
        }
    }

    pub fn reset(&mut self, checkpoint: Checkpoint) {
        *self = Self::new(self.io.clone(), checkpoint, self.hard_state.clone(), Vec::new());
    }
}

fn weight(entry: &Entry) -> usize {
    entry.data.len() + size_of::<Entry>()
}

impl<I: Io> Storage for Log<I> {
    fn initial_state(&self) -> raft::Result<RaftState> {
        Ok(RaftState::new(self.hard_state.clone(), self.conf_state.clone()))
    }

    fn entries(
        &self,
        low: u64,
        high: u64,
        max_size: impl Into<Option<u64>>,
        _: GetEntriesContext,
    ) -> raft::Result<Vec<Entry>> {
        if low <= self.base.0 {
            return Err(Error::Store(StorageError::Compacted));
        }
        let (mut entries, mut room) = (Vec::new(), max_size.into().unwrap_or(u64::MAX));
        for index in low..high {
            let cached = self.cache.front().and_then(|first| index.checked_sub(first.index));
            let cached = cached.and_then(|place| self.cache.get(usize::try_from(place).ok()?));
            let entry = cached.cloned().unwrap_or_else(|| self.io.entry(index));
            let size = entry.data.len() as u64;
            if size > room && !entries.is_empty() {
                break;
            }
            room = room.saturating_sub(size);
            entries.push(entry);
        }
        Ok(entries)
    }

    fn term(&self, index: u64) -> raft::Result<u64> {
        match index.cmp(&self.base.0) {
            std::cmp::Ordering::Less => Err(Error::Store(StorageError::Compacted)),
            std::cmp::Ordering::Equal => Ok(self.base.1),
            _ => self
                .terms
                .get(self.place(index))
                .copied()
                .ok_or(Error::Store(StorageError::Unavailable)),
        }
    }

    fn first_index(&self) -> raft::Result<u64> {
        Ok(self.base.0 + 1)
    }

    fn last_index(&self) -> raft::Result<u64> {
        Ok(self.last())
    }

    /// It only names the checkpoint. Whoever sends it streams the contents.
    fn snapshot(&self, _: u64, to: u64) -> raft::Result<Snapshot> {
        if !self.checkpoint.voters.contains(&to) && !self.checkpoint.learners.contains(&to) {
            self.checkpoint_wanted.set(true);
            return Err(Error::Store(StorageError::SnapshotTemporarilyUnavailable));
        }
        Ok(self.checkpoint.to_snapshot())
    }
}

impl Checkpoint {
    pub(crate) fn to_snapshot(&self) -> Snapshot {
        let mut snapshot = Snapshot { data: self.records.clone(), ..Snapshot::default() };
        let metadata = snapshot.mut_metadata();
        (metadata.index, metadata.term) = (self.index, self.term);
        metadata.set_conf_state(self.conf_state());
        snapshot
    }

    pub(crate) fn from_snapshot(snapshot: &Snapshot) -> Self {
        let metadata = snapshot.get_metadata();
        let ConfState { voters, learners, .. } = metadata.get_conf_state().clone();
        Self {
            index: metadata.index,
            term: metadata.term,
            voters,
            learners,
            records: snapshot.data.clone(),
        }
    }
}
