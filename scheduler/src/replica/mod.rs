//! One replica: raft-rs around the state machine. It does no I/O of its own and reads no clock.
//!
//! ```text
//! propose ─► (forwarded to) the leader's inbox ─► one entry, with placements ─► synced on a quorum
//!                                                                                    │
//!        the caller's reply, and the leader's orders to workers ◄── applied ◄────────┘
//! ```
//!
//! One entry is in flight at a time. All that arrives meanwhile shares the next, and the leader
//! always plans against a state that is up to date.

mod dispatch;
mod leader;
mod log;
mod members;
mod pace;
mod post;
mod requests;

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result};
use bytes::Bytes;
use mayfly_telemetry::trace::{self, Trace};
use parking_lot::RwLock;
use prost::Message as _;
use protobuf::Message as _;
use raft::prelude::{ConfChange, ConfChangeType, Entry, EntryType, HardState, Message};
use raft::{RawNode, StateRole, Storage};
use tokio::sync::oneshot;

pub use self::leader::Leader;
use self::log::Log;
use self::requests::Requests;
pub use self::requests::no_quorum;
use crate::format::command::Op;
use crate::format::{self, Checkpoint, Command};
use crate::state::chronicle::Chronicle;
use crate::state::{Reply, State};

pub const TICK_US: u64 = 25_000;
/// With no leader for this many ticks, other replicas are more likely to serve a caller.
const CUT_OFF_TICKS: u64 = 40;
const MAX_INBOX: usize = 200_000;
/// A replica that has applied anything checkpoints this often, which is when deleted files go.
const CHECKPOINT_TICKS: u64 = 12_000;

/// A large state is checkpointed less often, or the cost would grow with the square of a queue.
const LOG_PER_CHECKPOINT: usize = 4;

/// The world around a replica.
pub trait Io: Clone {
    /// May lose it. A snapshot's message must be filled from the stored checkpoint.
    fn send(&self, message: Message);
    fn forward(&self, to: u64, term: u64, commands: Vec<Command>);
    /// Carried out in order, and each answered by [`Replica::persisted`] once it is synced.
    fn persist(&self, write: Persist);
    /// Syncs the archive, stores the checkpoint, and answers with [`Replica::checkpointed`].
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
    inbox: VecDeque<Command>,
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

    pub fn propose(&mut self, key: String, op: Op, reply: oneshot::Sender<Reply>) {
        self.requests.write(key, op, reply);
    }

    /// Answers once the state holds every write that was acknowledged before this call.
    pub fn barrier(&mut self, reply: oneshot::Sender<Reply>) {
        self.requests.read(reply);
    }

    pub fn step(&mut self, message: Message) {
        self.peers_heard_at.insert(message.from, self.ticks);
        let before = self.role();
        let _from_a_stranger = self.raft.step(message);
        self.notice_change_from(before);
    }

    pub fn forwarded(&mut self, term: u64, commands: Vec<Command>) {
        if self.role() == (StateRole::Leader, term) && self.inbox.len() < MAX_INBOX {
            self.inbox.extend(commands);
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

    /// The log since the checkpoint before this one stays, for followers that are a little behind.
    pub fn checkpointed(&mut self, heading: Checkpoint) {
        self.checkpointing = false;
        if heading.index > self.raft.store().checkpoint.index {
            let previous = std::mem::replace(&mut self.raft.mut_store().checkpoint, heading).index;
            let needed = self.oldest_entry_needed();
            self.raft.mut_store().compact(previous.min(needed));
        }
    }

    /// Does one round of what can be done now, and says whether there is more.
    pub fn advance(&mut self, clock: Clock) -> Result<bool> {
        let (leader, term) = (self.raft.raft.leader_id, self.raft.raft.term);
        if leader != 0 {
            match self.requests.take_unsent(term) {
                commands if leader == self.raft.raft.id => self.inbox.extend(commands),
                commands if !commands.is_empty() => self.io.forward(leader, term, commands),
                _ => {}
            }
            if let Some(context) = self.requests.take_question() {
                self.raft.read_index(context);
            }
        }
        self.propose_next(clock)?;
        let busy = self.raft.has_ready();
        if busy {
            self.handle_ready(clock)?;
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

    fn propose_next(&mut self, clock: Clock) -> Result<()> {
        let raft = &self.raft.raft;
        if self.leader.is_none()
            || raft.raft_log.last_index() > self.applied.0
            || raft.lead_transferee.is_some()
        {
            return Ok(());
        }
        if self.change_members()? {
            return Ok(());
        }
        let leader = self.leader.as_mut().expect("it was checked above");
        if let Some(entry) = leader.next_entry(&mut self.inbox, &self.state.read(), &self.io, clock)
        {
            self.raft.propose(Vec::new(), entry.encode_to_vec())?;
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
        let (number, entries, messages) =
            (ready.number(), ready.take_entries(), ready.take_persisted_messages());
        self.raft.mut_store().append(&entries, self.applied.0);
        if ready.must_sync() {
            let (hard_state, compacted) =
                (self.raft.store().hard_state.clone(), self.raft.store().first_index()? - 1);
            self.io.persist(Persist { number, snapshot, entries, hard_state, compacted });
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

    fn install(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        *self.state.write() = State::load(checkpoint.records.clone())?;
        self.applied = (checkpoint.index, checkpoint.term);
        self.raft.mut_store().reset(checkpoint.heading());
        self.requests.abandon_sent();
        self.io.announce(Notice::RosterChanged);
        self.io.announce(Notice::Replaced);
        Ok(())
    }

    fn apply(&mut self, entry: Entry, clock: Clock) -> Result<()> {
        if entry.term > self.applied.1 {
            self.requests.reach_term(entry.term);
        }
        self.applied = (entry.index, entry.term);
        self.since_checkpoint.0 += entry.data.len() + 256;
        if entry.entry_type == EntryType::EntryConfChange {
            let change = ConfChange::parse_from_bytes(&entry.data)?;
            self.raft.mut_store().conf_state = self.raft.apply_conf_change(&change)?;
            if change.change_type == ConfChangeType::RemoveNode {
                self.state.write().drop_scheduler(change.node_id);
                self.announce_roster();
                // Its predecessor proposed this, and raft-rs would have it lead a group that it is not in.
                if change.node_id == self.raft.raft.id && self.role().0 == StateRole::Leader {
                    let before = self.role();
                    self.raft.raft.become_follower(before.1, 0);
                    self.notice_change_from(before);
                }
            }
        } else if !entry.data.is_empty() {
            let entry = format::Entry::decode(entry.data).context("a log entry does not decode")?;
            let mut state = self.state.write();
            let own_term = self.last_led.filter(|(term, _)| *term == self.applied.1);
            let commit = own_term.map(|(_, offset_us)| {
                let now_us = clock.monotonic_us.wrapping_add(offset_us);
                let uptime_us = entry.time.unwrap_or_default().uptime_us;
                Commit { uptime_us, took_us: now_us.saturating_sub(uptime_us) }
            });
            state.sampler = (commit.is_some() && trace::is_enabled()).then_some(Trace::of);
            let effects = state.apply(entry);
            // Under the lock, so that no reader knows of a frame that is not there yet.
            for (file, (offset, frames)) in &effects.writes {
                self.io.write_archive(*file, *offset, frames)?;
            }
            drop(state);
            if let Some(leader) = &mut self.leader {
                if effects.software_changed {
                    leader.send_software(&self.state.read());
                }
                if effects.hosts_changed {
                    leader.send_hosts(&self.state.read());
                }
                leader.give_orders(effects.orders, &self.state.read(), &self.io);
            }
            effects.replies.into_iter().for_each(|(origin, sequence, reply)| {
                self.requests.answer(origin, sequence, reply)
            });
            self.io.announce(Notice::Touched(effects.touched));
            self.io.record(effects.chronicle, commit);
            if effects.roster_changed {
                self.announce_roster();
            }
        }
        if self.leader.is_none() && self.role() == (StateRole::Leader, self.applied.1) {
            let leader = Leader::new(&self.state.read(), &self.tuning, clock);
            self.last_led = Some((self.applied.1, leader.uptime_offset_us));
            self.leader = Some(leader);
        }
        Ok(())
    }

    fn announce_roster(&mut self) {
        self.io.announce(Notice::RosterChanged);
        self.lead(Leader::send_roster);
        self.lead(Leader::send_hosts);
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

    fn checkpoint_if_due(&mut self) {
        let (bytes, begun_at) = self.since_checkpoint;
        let log = self.raft.store();
        let due = bytes
            >= self.tuning.checkpoint_bytes.max(self.checkpoint_size * LOG_PER_CHECKPOINT)
            || self.ticks - begun_at >= CHECKPOINT_TICKS
            || log.checkpoint_wanted.get();
        if due && !self.checkpointing && self.applied.0 > log.checkpoint.index {
            log.checkpoint_wanted.set(false);
            (self.checkpointing, self.since_checkpoint) = (true, (0, self.ticks));
            let checkpoint = self.capture();
            self.checkpoint_size = checkpoint.records.len();
            self.io.checkpoint(checkpoint);
        }
    }
}
