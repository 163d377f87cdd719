//! What only the leader knows, and never logs: workers' sessions, pools and heartbeats.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use mayfly_proto::fleet::{Attempt, Hosts, Orders, Pools, Report};
use mayfly_proto::tls::Caller;
use mayfly_proto::types::{Empty, Outcome};

use tokio::sync::mpsc;
use tonic::Status;

use super::dispatch::Runs;
use super::pace::Pace;
use super::post::{Post, Session};
use super::proposal::{Proposal, encode_entry};
use super::{Clock, Io, MAX_INBOX, TICK_US, Tuning};
use crate::format::command::Op;
use crate::format::{self, Decide, Greet, Hear, Placement, Refresh, Sweep, Time};
use crate::placement::{self, Offer, Turns};
use crate::state::State;

const ENTRY_BYTES: usize = 2 << 20;
/// How long work waits when no worker could run it, in case one that can is about to join.
const STUCK_US: u64 = 3_600_000_000;
/// In ticks, like the rest. A `forget` waits for an assignment to ride with.
const FORGET_DELAY: u64 = 8;
const LONGEST_SWEEP_INTERVAL: u64 = 2400;
/// How long an interrupted task waits to hear from its gateway.
pub(super) const DECISION_PATIENCE: u64 = 200;
/// A worker that fails or declines work rests for a while that doubles, so that a broken one does
/// not use up the attempts of a whole queue.
const FIRST_REST: u64 = 8;
const LONGEST_REST: u64 = 1200;

pub struct Leader {
    tuning: Tuning,
    /// Added to the monotonic clock, it gives the fleet's uptime.
    pub(super) uptime_offset_us: u64,
    pub(super) ticks: u64,
    last_session: u64,
    /// By worker number.
    pub(super) posts: Vec<Post>,
    /// The leader's own commands, in order.
    pub(super) ops: VecDeque<Op>,
    /// The workers that have orders which are due.
    pub(super) urgent: BTreeSet<u32>,
    pub(super) undecided: VecDeque<(u64, Attempt)>,
    pub(super) runs: Runs,
    /// `None` until a worker has needed them.
    pub(super) hosts: Option<Hosts>,
    /// Something has changed that may let a waiting job start.
    pub(super) replan: bool,
    /// Deadlines are looked at now and then, and a tick does not know the time.
    minds_deadlines: bool,
    pace: Pace,
    turns: Turns,
}

impl Leader {
    /// Every worker starts with a full grace period.
    pub(super) fn new(state: &State, tuning: &Tuning, clock: Clock) -> Self {
        let interrupted =
            state.records.singles.iter().filter(|(_, single)| single.interrupted.is_some());
        let undecided = interrupted.map(|(id, single)| {
            let number = single.latest.as_ref().map_or(0, |latest| latest.number);
            (DECISION_PATIENCE, Attempt { sandbox_id: id.clone(), number })
        });
        let is_old = state.records.format < format::VERSION;
        let upgrade = is_old.then_some(Op::Upgrade(format::VERSION));
        Self {
            tuning: tuning.clone(),
            uptime_offset_us: state.time().uptime_us.wrapping_sub(clock.monotonic_us),
            ticks: 0,
            last_session: 0,
            posts: state
                .index
                .loads
                .iter()
                .map(|_| Post { session: None, heard_at: Some(0) })
                .collect(),
            ops: upgrade.into_iter().collect(),
            urgent: BTreeSet::new(),
            undecided: undecided.collect(),
            runs: Runs::default(),
            hosts: None,
            replan: true,
            minds_deadlines: false,
            pace: Pace::default(),
            turns: Turns::default(),
        }
    }

    /// Opens a session, and returns the worker's number and the session's.
    pub fn connect(
        &mut self,
        state: &State,
        caller: &Caller,
        mut first: Report,
        sender: mpsc::Sender<Orders>,
    ) -> Result<(u32, u64), Status> {
        let number = state.worker_number(caller)?;
        let hello =
            first.hello.take().ok_or(Status::invalid_argument("a session starts with `hello`"))?;
        self.last_session += 1;
        let id = self.last_session;
        self.posts.resize_with(self.posts.len().max(number as usize + 1), Post::default);
        self.posts[number as usize].session = Some(Session::new(id, sender, Some(hello.held)));
        // Even when nothing has changed: reports of the last session may still be on their way to
        // the log, and what the worker holds can be judged only after them.
        let (worker, info, incarnation) = (caller.name.to_string(), hello.info, hello.incarnation);
        self.ops.push_back(Op::Greet(Greet { worker, info, incarnation, session: id }));
        self.report(state, number, id, first);
        Ok((number, id))
    }

    pub fn report(
        &mut self,
        state: &State,
        worker: u32,
        session: u64,
        Report { pools, mut ready, mut ended, mut declined, info, mut upgraded, draining, .. }: Report,
    ) {
        let Some(post) = self.posts.get_mut(worker as usize) else { return };
        // The worker repeats it all in its next session.
        post.session.take_if(|open| open.id == session && self.ops.len() >= MAX_INBOX);
        let Some(session) = post.session.as_mut().filter(|open| open.id == session) else { return };
        post.heard_at = Some(self.ticks);
        session.draining |= draining;
        if let Some(Pools { pools, .. }) = pools {
            session.pools = pools;
        }
        // The state machine would ignore the rest, but it would still fill the log. No `forget` may
        // follow from this: a leader that has been deposed does not know of newer attempts.
        let latest = |attempt: &Attempt| Some(state.holding(worker, attempt)?.1.latest);
        ready.retain(|attempt| latest(attempt).is_some_and(|latest| !latest.ready));
        declined.retain(|attempt| latest(attempt).is_some());
        ended.retain(|ended| ended.attempt.as_ref().and_then(latest).is_some());
        let failed = ended.iter().any(|ended| {
            ended.exit.as_ref().is_none_or(|exit| exit.outcome() == Outcome::InfraError)
        });
        if failed || !declined.is_empty() {
            if session.rests_until <= self.ticks {
                session.rest = (session.rest * 2).clamp(FIRST_REST, LONGEST_REST);
                session.rests_until = self.ticks + session.rest;
            }
        } else if !ended.is_empty() {
            session.rest = 0;
        }
        if !(ready.is_empty() && ended.is_empty() && declined.is_empty()) {
            self.ops.push_back(Op::Hear(Hear {
                worker,
                ready,
                ended,
                declined,
                reconciled: false,
            }));
        }
        if info.is_none() && upgraded.is_empty() {
            return;
        }
        let Some(known) = state.records.workers.get(&worker) else { return };
        upgraded.retain(|answer| known.wanted.iter().any(|wanted| wanted.serial == answer.serial));
        if info.is_some() || !upgraded.is_empty() {
            self.ops.push_back(Op::Refresh(Refresh { worker: known.name.clone(), info, upgraded }));
        }
    }

    pub fn disconnect(&mut self, worker: u32, session: u64) {
        if let Some(post) = self.posts.get_mut(worker as usize) {
            post.session.take_if(|open| open.id == session);
        }
    }

    pub(super) fn tick(&mut self, state: &State) {
        self.ticks += 1;
        let now = self.ticks;
        let Tuning { retention_us, audit_retention_us, .. } = self.tuning;
        let shortest_us = retention_us.min(audit_retention_us);
        if now.is_multiple_of((shortest_us / TICK_US / 4).clamp(1, LONGEST_SWEEP_INTERVAL)) {
            self.ops.push_back(Op::Sweep(Sweep { retention_us, audit_retention_us }));
            self.ops.extend(state.give_up_on_stuck(retention_us.min(STUCK_US)));
        }
        while let Some((_, attempt)) = self.undecided.pop_front_if(|(due, _)| *due <= now) {
            self.ops.push_back(Op::Decide(Decide { attempt: Some(attempt), retry: false }));
        }
        if !now.is_multiple_of(FORGET_DELAY) {
            return;
        }
        // Rests end, grants expire and damaged files are repaired with no other sign.
        (self.replan, self.minds_deadlines) = (true, true);
        self.runs.evict_unused();
        for (post, number) in self.posts.iter_mut().zip(0..) {
            post.flush();
            if post
                .heard_at
                .take_if(|heard| now - *heard > self.tuning.worker_grace_ticks)
                .is_some()
            {
                post.session = None;
                let worker = state.records.workers.get(&number).filter(|worker| !worker.lost);
                self.ops.extend(worker.map(|worker| Op::Lose(worker.name.clone())));
            }
        }
    }

    /// Encoded.
    pub(super) fn next_entry(
        &mut self,
        inbox: &mut VecDeque<Proposal>,
        state: &State,
        io: &impl Io,
        clock: Clock,
    ) -> Option<Vec<u8>> {
        if std::mem::take(&mut self.minds_deadlines) && state.has_missed_deadlines(clock.unix_ms) {
            self.ops.push_back(Op::MeetDeadlines(Empty {}));
        }
        let mut proposals = Vec::new();
        // Each source has its own budget, so that neither starves the other.
        fill(&mut proposals, || self.ops.pop_front().map(Proposal::from));
        fill(&mut proposals, || inbox.pop_front());
        let uptime_us = clock.monotonic_us.wrapping_add(self.uptime_offset_us);
        let advance = self.pace.look(state, &self.posts, self.ticks, uptime_us);
        proposals.extend(advance.map(|advance| Op::Advance(advance).into()));
        let placements = self.place(&mut proposals, state, io, clock.unix_ms);
        let is_needed =
            !(proposals.is_empty() && placements.is_empty() && state.index.cancelling.is_empty());
        let time = Time { unix_ms: clock.unix_ms, uptime_us };
        is_needed.then(|| encode_entry(time, &proposals, placements))
    }

    /// The placements that share an entry with `proposals`, which gain the plan's refusals.
    fn place(
        &mut self,
        proposals: &mut Vec<Proposal>,
        state: &State,
        io: &impl Io,
        unix_ms: u64,
    ) -> Vec<Placement> {
        let fresh = Vec::from_iter(proposals.iter().filter_map(|proposal| match proposal.op() {
            Some(Op::Submit(submit)) => Some(submit),
            _ => None,
        }));
        let any_wait = std::mem::take(&mut self.replan)
            && (!state.index.moves.is_empty()
                || state.index.accounts.values().any(|account| account.queued > 0));
        if !any_wait && fresh.is_empty() {
            return Vec::new();
        }
        let offers = offers(&mut self.posts, state, self.ticks);
        self.runs.begin_entry();
        let is_readable = |batch: &_, index| self.runs.is_at_hand(batch, index, io);
        let plan = placement::plan(state, &fresh, offers, &mut self.turns, unix_ms, is_readable);
        // The plan has not seen these, and they may take away the worker that a fork is bound to.
        let is_unsettled = proposals.iter().filter_map(Proposal::op).any(|op| {
            matches!(op, Op::Advance(_) | Op::Revoke(_) | Op::Administer(_) | Op::Lose(_))
        });
        for op in proposals.iter_mut().flat_map(|proposal| &mut proposal.op) {
            if let Op::Submit(submit) = &**op
                && submit.is_bound()
                && (is_unsettled || plan.turned_away.contains(&submit.id))
                && let Op::Submit(submit) = Arc::make_mut(op)
            {
                // Every release refuses this, and the refusal is how the caller hears.
                submit.single = None;
            }
        }
        proposals.extend(plan.cancellations.into_iter().map(Proposal::from));
        plan.placements
    }

    pub(super) fn pools(&self, state: &State) -> BTreeMap<String, Pools> {
        let pools = state.records.workers.iter().filter_map(|(&number, worker)| {
            let session = self
                .posts
                .get(number as usize)?
                .session
                .as_ref()
                .filter(|open| open.greeting.is_none())?;
            Some((
                worker.name.clone(),
                Pools { pools: session.pools.clone(), draining: session.draining },
            ))
        });
        pools.collect()
    }

    pub(super) fn send_hosts(&mut self, state: &State) {
        let Some(known) = &mut self.hosts else { return };
        if std::mem::replace(known, state.hosts()) == *known {
            return;
        }
        for post in &mut self.posts {
            if let Some(session) = post.session.as_mut().filter(|session| session.has_hosts) {
                session.unsent.hosts = Some(known.clone());
                post.flush();
            }
        }
    }

    pub(super) fn send_roster(&mut self, state: &State) {
        for post in &mut self.posts {
            if let Some(session) = &mut post.session {
                session.unsent.roster = Some(state.roster());
            }
            post.flush();
        }
    }
}

fn fill(proposals: &mut Vec<Proposal>, mut next: impl FnMut() -> Option<Proposal>) {
    let mut bytes = 0;
    while bytes < ENTRY_BYTES
        && let Some(proposal) = next()
    {
        bytes += proposal.encoded_len();
        proposals.push(proposal);
    }
}

fn offers<'a>(
    posts: &'a mut [Post],
    state: &'a State,
    now: u64,
) -> impl Iterator<Item = Offer<'a>> {
    let mut workers = state.records.workers.iter().peekable();
    let offer = move |(post, place): (&'a mut Post, u32)| {
        let (&number, worker) = workers.next_if(|(number, _)| **number == place)?;
        let session = post
            .session
            .as_mut()
            .filter(|open| open.greeting.is_none() && open.rests_until <= now && !open.draining)?;
        Some(Offer {
            number,
            info: worker.info.as_ref()?,
            room: state.room_of(number, worker)?,
            pools: &mut session.pools,
        })
    };
    posts.iter_mut().zip(0..).filter_map(offer)
}

#[cfg(test)]
mod tests {
    use mayfly_proto::fleet::Ended;

    use super::*;

    #[test]
    fn a_report_that_is_not_committed_makes_the_worker_forget_nothing() {
        let tuning = Tuning {
            election_ticks: 1..2,
            worker_grace_ticks: 1,
            retention_us: 1,
            audit_retention_us: 1,
            checkpoint_bytes: 1,
        };
        let (state, (sender, _receiver)) = (State::default(), mpsc::channel(8));
        let mut leader = Leader::new(&state, &tuning, Clock::default());
        let session = Session::new(1, sender, None);
        leader.posts.push(Post { session: Some(session), heard_at: None });
        let ended = vec![Ended {
            attempt: Some(Attempt { sandbox_id: "newer".into(), number: 1 }),
            ..Ended::default()
        }];
        leader.report(&state, 0, 1, Report { ended, ..Report::default() });
        assert_eq!(leader.posts[0].session.as_ref().unwrap().unsent, Orders::default());
    }
}
