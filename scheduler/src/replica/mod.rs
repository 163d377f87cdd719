//! One replica: raft-rs around the state machine. It does no I/O of its own and reads no clock.
//!
//! ```text
//! propose ─► (forwarded to) the leader's inbox ─► one entry, with placements ─► synced on a quorum
//!                                                                                    │
//!        the caller's reply, and the leader's orders to workers ◄── applied ◄────────┘
//! ```
//!
//! One entry is in flight at a time. All that arrives meanwhile shares the next, and the leader
//! always plans against a state that is up to date. That next entry leaves before the last one's
//! replies and orders do, so the work that they set off overlaps its sync.

mod apply;
mod checkpoints;
mod dispatch;
mod io;
mod leader;
mod log;
mod members;
mod pace;
mod post;
mod proposal;
mod requests;

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use parking_lot::RwLock;
use raft::prelude::Message;
use raft::{RawNode, StateRole, Storage};
use tokio::sync::oneshot;

pub use self::io::{Clock, Commit, Io, Notice, Persist, Recovered, Standing};
pub use self::leader::Leader;
use self::log::Log;
use self::proposal::Proposal;
use self::requests::Requests;
pub use self::requests::no_quorum;
use crate::format::command::Op;
use crate::format::{Checkpoint, Command};

use crate::state::{Reply, State};

pub const TICK_US: u64 = 25_000;
/// With no leader for this many ticks, other replicas are more likely to serve a caller.
const CUT_OFF_TICKS: u64 = 40;
const MAX_INBOX: usize = 200_000;
#[derive(Clone)]
pub struct Tuning {
    pub election_ticks: Range<usize>,
    /// How long a worker may be silent before its work is given up.
    pub worker_grace_ticks: u64,
    pub retention_us: u64,
    pub audit_retention_us: u64,
    /// How much of the log is applied between checkpoints.
    pub checkpoint_bytes: usize,
}

pub struct Replica<I: Io> {
    pub raft: RawNode<Log<I>>,
    io: I,
    tuning: Tuning,
    pub state: Arc<RwLock<State>>,
    requests: Requests,
    /// Commands for this term's entries. It fills from the election on, before `leader` is set.
    inbox: VecDeque<Proposal>,
    leader: Option<Leader>,
    /// The last term that this process led, with its offset of the uptime. It outlasts `leader`,
    /// since that term's last entry may be committed by a successor.
    last_led: Option<(u64, u64)>,
    standing: Standing,
    /// The index and term of the last entry that was applied.
    pub applied: (u64, u64),
    /// For each write that is not yet synced: its number, the last `Ready` that waits for it, and
    /// the messages that do.
    unsynced: VecDeque<(u64, u64, Vec<Message>)>,
    ticks: u64,
    led_at: u64,
    peers_heard_at: BTreeMap<u64, u64>,
    /// Bytes applied since the last checkpoint was begun, and the tick at which it was.
    since_checkpoint: (usize, u64),
    checkpoint_size: usize,
    checkpointing: bool,
}

impl<I: Io> Replica<I> {
    pub fn new(id: u64, origin: u64, tuning: Tuning, io: I, recovered: Recovered) -> Result<Self> {
        let Recovered { checkpoint, hard_state, terms } = recovered;
        let state = State::load(checkpoint.records.clone())?;
        let config = raft::Config {
            id,
            applied: checkpoint.index,
            heartbeat_tick: 2,
            election_tick: tuning.election_ticks.start,
            min_election_tick: tuning.election_ticks.start,
            max_election_tick: tuning.election_ticks.end,
            pre_vote: true,
            check_quorum: true,
            max_size_per_msg: 1 << 20,
            max_inflight_msgs: 16,
            // A replica that is catching up still has to answer heartbeats.
            max_committed_size_per_ready: 2 << 20,
            ..raft::Config::default()
        };
        let log = Log::new(io.clone(), checkpoint.heading(), hard_state, terms);
        let raft = RawNode::new(&config, log, &slog::Logger::root(slog::Discard, slog::o!()))?;
        Ok(Self {
            raft,
            io,
            tuning,
            state: Arc::new(RwLock::new(state)),
            requests: Requests::new(origin),
            inbox: VecDeque::new(),
            leader: None,
            last_led: None,
            standing: Standing::default(),
            applied: (checkpoint.index, checkpoint.term),
            unsynced: VecDeque::new(),
            ticks: 0,
            led_at: 0,
            peers_heard_at: BTreeMap::new(),
            since_checkpoint: (0, 0),
            checkpoint_size: 0,
            checkpointing: false,
        })
    }

    pub fn propose(&mut self, key: String, op: impl Into<Arc<Op>>, reply: oneshot::Sender<Reply>) {
        self.requests.write(key, op.into(), reply);
    }

    /// Answers once the state holds every write that was acknowledged before this call.
    pub fn barrier(&mut self, reply: oneshot::Sender<Reply>) {
        self.requests.read(reply);
    }

    pub fn step(&mut self, message: Message) {
        self.peers_heard_at.insert(message.from, self.ticks);
        let before = self.role();
        self.let_commit_ride();
        let _from_a_stranger = self.raft.step(message);
        self.notice_change_from(before);
    }

    /// Followers hear of a commit from the next entry, if that is about to leave.
    fn let_commit_ride(&mut self) {
        let has_more = self.leader.as_ref().is_some_and(|leader| {
            !leader.ops.is_empty() || !self.inbox.is_empty() || self.requests.has_unsent()
        });
        self.raft.skip_bcast_commit(has_more && self.raft.raft.lead_transferee.is_none());
    }

    /// Whether it leads with an entry in flight, so that a new command could only wait.
    pub fn awaits_commit(&self) -> bool {
        self.leader.is_some() && self.raft.raft.raft_log.last_index() > self.applied.0
    }

    pub fn forwarded(&mut self, term: u64, commands: Vec<Command>) {
        if self.role() == (StateRole::Leader, term) && self.inbox.len() < MAX_INBOX {
            self.inbox.extend(commands.into_iter().map(Proposal::from));
        }
    }

    /// Runs `act` if this replica leads.
    pub fn lead<T>(&mut self, act: impl FnOnce(&mut Leader, &State) -> T) -> Option<T> {
        self.leader.as_mut().map(|leader| act(leader, &self.state.read()))
    }

    fn role(&self) -> (StateRole, u64) {
        (self.raft.raft.state, self.raft.raft.term)
    }

    fn notice_change_from(&mut self, before: (StateRole, u64)) {
        if self.role() != before {
            self.inbox.clear();
            self.leader = None;
        }
    }

    /// Every timeout counts ticks, so a replica that was itself stalled blames nobody else.
    pub fn tick(&mut self) {
        self.ticks += 1;
        let before = self.role();
        self.raft.tick();
        // Alone, it has nobody to wait for.
        if before.0 == StateRole::Follower
            && self.raft.store().conf_state.voters == [self.raft.raft.id]
        {
            let _not_yet = self.raft.campaign();
        }
        self.notice_change_from(before);
        if self.raft.raft.leader_id != 0 {
            self.led_at = self.ticks;
        }
        self.requests.tick(self.is_cut_off());
        self.lead(Leader::tick);
    }

    fn is_cut_off(&self) -> bool {
        self.raft.raft.leader_id == 0 && self.ticks - self.led_at > CUT_OFF_TICKS
    }

    pub fn persisted(&mut self, number: u64) {
        self.let_commit_ride();
        while let Some((_, ready, messages)) =
            self.unsynced.pop_front_if(|(write, ..)| *write <= number)
        {
            self.raft.on_persist_ready(ready);
            messages.into_iter().for_each(|message| self.io.send(message));
        }
        self.report_applied();
    }

    /// A snapshot is in force before it is synced, and raft-rs must not hear of it until then.
    fn report_applied(&mut self) {
        let log = &self.raft.raft.raft_log;
        self.raft.advance_apply_to(self.applied.0.min(log.persisted).max(log.applied));
    }

    /// Does one round of what can be done now, and says whether there is more.
    pub fn advance(&mut self, clock: Clock) -> Result<bool> {
        let (leader, term) = (self.raft.raft.leader_id, self.raft.raft.term);
        if leader != 0 {
            match self.requests.take_unsent(term) {
                proposals if leader == self.raft.raft.id => self.inbox.extend(proposals),
                proposals if proposals.is_empty() => {}
                proposals => self.io.forward(
                    leader,
                    term,
                    proposals.into_iter().map(Command::from).collect(),
                ),
            }
            if let Some(context) = self.requests.take_question() {
                self.raft.read_index(context);
            }
        }
        self.propose_next(clock)?;
        let busy = self.raft.has_ready();
        if busy {
            self.handle_ready(clock)?;
        } else {
            self.deliver();
        }
        self.checkpoint_if_due();
        let leading = self.leader.as_ref().map(|_| term);
        let standing =
            Standing { leader: self.raft.raft.leader_id, leading, cut_off: self.is_cut_off() };
        if std::mem::replace(&mut self.standing, standing) != standing {
            self.io.announce(Notice::Standing(standing));
        }
        Ok(busy)
    }

    /// Replies and orders for what has been applied.
    fn deliver(&mut self) {
        self.leader.iter_mut().for_each(Leader::deliver);
        self.requests.deliver();
    }

    fn propose_next(&mut self, clock: Clock) -> Result<()> {
        if self.leader.is_none() || self.awaits_commit() || self.raft.raft.lead_transferee.is_some()
        {
            return Ok(());
        }
        if self.change_members()? {
            return Ok(());
        }
        let leader = self.leader.as_mut().expect("it was checked above");
        if let Some(entry) = leader.next_entry(&mut self.inbox, &self.state.read(), &self.io, clock)
        {
            self.raft.propose(Vec::new(), entry)?;
        }
        Ok(())
    }

    fn handle_ready(&mut self, clock: Clock) -> Result<()> {
        let mut ready = self.raft.ready();
        // The leader's entries travel while its own disk works.
        ready.take_messages().into_iter().for_each(|message| self.io.send(message));

        let snapshot =
            (!ready.snapshot().is_empty()).then(|| Checkpoint::from_snapshot(ready.snapshot()));
        if let Some(hard_state) = ready.hs() {
            self.raft.mut_store().hard_state = hard_state.clone();
        }
        if let Some(checkpoint) = &snapshot {
            self.install(checkpoint)?;
        }
        let (number, entries, mut messages) =
            (ready.number(), ready.take_entries(), ready.take_persisted_messages());
        self.raft.mut_store().append(&entries, self.applied.0);
        if ready.must_sync() {
            let (hard_state, compacted) =
                (self.raft.store().hard_state.clone(), self.raft.store().first_index()? - 1);
            let messages = std::mem::take(&mut messages);
            self.io.persist(Persist { number, snapshot, entries, hard_state, compacted, messages });
            self.unsynced.push_back((number, number, Vec::new()));
        }
        let must_wait = !self.unsynced.is_empty();
        match self.unsynced.back_mut() {
            Some((_, last_ready, waiting)) => {
                *last_ready = number;
                waiting.extend(messages);
            }
            None => messages.into_iter().for_each(|message| self.io.send(message)),
        }

        self.deliver();
        for read in ready.take_read_states() {
            self.requests.learn_read_index(&read.request_ctx, read.index);
        }
        let committed = ready.take_committed_entries();
        self.raft.advance_append_async(ready);
        if !must_wait {
            self.raft.on_persist_ready(number);
        }
        for entry in committed {
            self.apply(entry, clock)?;
        }
        self.report_applied();
        self.requests.reach_index(self.applied.0);
        Ok(())
    }
}
