//! The writes and reads that this replica's callers wait for.

use std::collections::BTreeMap;
use std::sync::Arc;

use tokio::sync::oneshot;
use tonic::Status;

use super::proposal::Proposal;
use crate::format::command::Op;
use crate::state::Reply;

/// In ticks.
const PATIENCE: u64 = 400;
/// Raft drops a read silently when there is no leader.
const READ_RETRY: u64 = 8;
const MAX_WAITING: usize = 100_000;

struct Write {
    proposal: Proposal,
    /// Only that term's leader will log it. So once an entry of a later term is applied, it is
    /// known to be lost, and can be sent again with no risk of being applied twice.
    sent_in_term: Option<u64>,
    since: u64,
    reply: oneshot::Sender<Reply>,
}

struct Read {
    since: u64,
    reply: oneshot::Sender<Reply>,
}

#[derive(Default)]
pub struct Requests {
    origin: u64,
    sequence: u64,
    now: u64,
    writes: BTreeMap<u64, Write>,
    unsent: Vec<u64>,
    answered: Vec<(oneshot::Sender<Reply>, Reply)>,
    unasked: Vec<Read>,
    /// The number of the question, when it was asked, and the reads that it serves.
    asked: Option<(u64, u64, Vec<Read>)>,
    /// By the index that must be applied first.
    catching_up: Vec<(u64, Vec<Read>)>,
}

impl Requests {
    /// `origin` must differ from that of every other replica, and of this one before a restart.
    pub fn new(origin: u64) -> Self {
        Self { origin, ..Self::default() }
    }

    pub fn write(&mut self, key: String, op: Arc<Op>, reply: oneshot::Sender<Reply>) {
        if self.writes.len() >= MAX_WAITING {
            return drop(reply.send(Err(Status::unavailable("the scheduler is overloaded"))));
        }
        self.sequence += 1;
        let proposal = Proposal::new(self.origin, self.sequence, key, Some(op));
        self.writes
            .insert(self.sequence, Write { proposal, sent_in_term: None, since: self.now, reply });
        self.unsent.push(self.sequence);
    }

    pub fn has_unsent(&self) -> bool {
        !self.unsent.is_empty()
    }

    pub fn take_unsent(&mut self, term: u64) -> Vec<Proposal> {
        let send = |sequence| {
            let write = self.writes.get_mut(&sequence)?;
            write.sent_in_term = Some(term);
            Some(write.proposal.clone())
        };
        self.unsent.drain(..).filter_map(send).collect()
    }

    /// The caller hears at the next [`Self::deliver`].
    pub fn answer(&mut self, origin: u64, sequence: u64, reply: Reply) {
        if origin == self.origin
            && let Some(write) = self.writes.remove(&sequence)
        {
            self.answered.push((write.reply, reply));
        }
    }

    pub fn deliver(&mut self) {
        self.answered.drain(..).for_each(|(caller, reply)| drop(caller.send(reply)));
    }

    pub fn reach_term(&mut self, term: u64) {
        for (&sequence, write) in &mut self.writes {
            if write.sent_in_term.take_if(|sent| *sent < term).is_some() {
                self.unsent.push(sequence);
            }
        }
        self.unsent.sort_unstable();
    }

    pub fn read(&mut self, reply: oneshot::Sender<Reply>) {
        self.unasked.push(Read { since: self.now, reply });
    }

    /// One question serves all the reads that came before it was asked.
    pub fn take_question(&mut self) -> Option<Vec<u8>> {
        if self.asked.is_some() || self.unasked.is_empty() {
            return None;
        }
        self.sequence += 1;
        self.asked = Some((self.sequence, self.now, std::mem::take(&mut self.unasked)));
        Some(self.context(self.sequence))
    }

    fn context(&self, number: u64) -> Vec<u8> {
        [self.origin.to_le_bytes(), number.to_le_bytes()].concat()
    }

    pub fn learn_read_index(&mut self, context: &[u8], index: u64) {
        if self.asked.as_ref().is_some_and(|(number, ..)| self.context(*number) == context) {
            self.catching_up.extend(self.asked.take().map(|(.., reads)| (index, reads)));
        }
    }

    pub fn reach_index(&mut self, applied: u64) {
        let due = self.catching_up.extract_if(.., |(index, _)| *index <= applied);
        due.flat_map(|(_, reads)| reads).for_each(|read| drop(read.reply.send(Ok(String::new()))));
    }

    /// With `cut_off`, callers are sent on to another replica at once.
    pub fn tick(&mut self, cut_off: bool) {
        self.now += 1;
        let now = self.now;
        if let Some((.., reads)) = self.asked.take_if(|(_, asked, _)| now - *asked >= READ_RETRY) {
            self.unasked.extend(reads);
        }
        let is_overdue = |since: u64| cut_off || now - since > PATIENCE;
        while let Some(oldest) =
            self.writes.first_entry().filter(|oldest| is_overdue(oldest.get().since))
        {
            drop(oldest.remove().reply.send(Err(no_quorum())));
        }
        let asked = self.asked.iter_mut().map(|(.., reads)| reads);
        for reads in self
            .catching_up
            .iter_mut()
            .map(|(_, reads)| reads)
            .chain(asked)
            .chain([&mut self.unasked])
        {
            reads
                .extract_if(.., |read| is_overdue(read.since))
                .for_each(|read| drop(read.reply.send(Err(no_quorum()))));
        }
        self.catching_up.retain(|(_, reads)| !reads.is_empty());
        self.unsent.retain(|sequence| self.writes.contains_key(sequence));
    }

    /// A snapshot may hold any write that was sent, and says nothing of its reply.
    pub fn abandon_sent(&mut self) {
        let sent = self.writes.extract_if(.., |_, write| write.sent_in_term.is_some());
        sent.for_each(|(_, write)| drop(write.reply.send(Err(no_quorum()))));
    }
}

pub fn no_quorum() -> Status {
    Status::unavailable("this scheduler can't reach a quorum")
}
