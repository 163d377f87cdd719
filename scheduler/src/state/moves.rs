//! A sandbox that paused only to leave its worker resumes by itself. To its owner it has been running
//! all along: it keeps its end and its part of the quota, and it goes before all new work.
//!
//! A move is a resume in all else, so one that fails leaves the sandbox paused, with its files.

use mayfly_proto::types::{Exit, Outcome};

use super::{Effects, State};
use crate::format::{Single, Stop};

impl Single {
    pub fn is_moving(&self) -> bool {
        self.is_moved && self.is_resuming
    }
}

impl State {
    /// For one that has just paused.
    pub(super) fn begin_move(&mut self, id: String, effects: &mut Effects) {
        self.wake(&id).is_moved = true;
        self.requeue_single(id, effects);
    }

    /// Those that wait for a worker, oldest first.
    pub(crate) fn waiting_moves(&self) -> impl Iterator<Item = (&String, &Single)> {
        self.index.moves.values().map(|id| (id, &*self.records.singles[id]))
    }

    pub(super) fn expired_moves(&self, unix_ms: u64) -> impl Iterator<Item = &String> {
        self.waiting_moves().filter(move |(_, one)| one.ends_unix_ms <= unix_ms).map(|(id, _)| id)
    }

    pub(super) fn end_expired_moves(&mut self, effects: &mut Effects) {
        for id in Vec::from_iter(self.expired_moves(self.time().unix_ms).cloned()) {
            if self.records.singles[&id].pause_at_end {
                self.give_up_resuming(Stop { id, reason: String::new() }, effects);
            } else {
                let reason = "the sandbox reached the end of its lifetime";
                self.withdraw_single(&id, Exit::because(Outcome::Timeout, reason), effects);
            }
        }
    }
}
