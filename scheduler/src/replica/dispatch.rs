//! Turns what has been committed into orders for workers.

use std::collections::hash_map::Entry;
use std::collections::{BTreeSet, HashMap};

use mayfly_proto::fleet::assignment::Work;
use mayfly_proto::fleet::{Assignment, Attempt, Ended, Police, Stop};
use mayfly_proto::public::BatchTask;
use mayfly_proto::types::{Exit, Outcome};

use super::Io;
use super::leader::{DECISION_PATIENCE, Leader};
use super::post::Session;
use crate::format::command::Op;
use crate::format::{Batch, Hear, Single};
use crate::frame;
use crate::state::{JobId, Order, State};

/// Between one entry and the next, so that reading never holds up the heartbeats.
const LOADS_PER_ENTRY: u32 = 8;

/// Runs of tasks that have been read from the archive lately, by file and offset.
#[derive(Default)]
pub struct Runs {
    /// With whether it has been used since the last eviction.
    loaded: HashMap<(u64, u64), (Vec<BatchTask>, bool)>,
    loads: u32,
}

impl Runs {
    /// `None` while the file is damaged.
    fn task(&mut self, batch: &Batch, index: u32, io: &impl Io) -> Option<&BatchTask> {
        let (place, run) = batch.run(index);
        let (tasks, used) = match self.loaded.entry((batch.tasks_file, run.offset)) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(unknown) => {
                self.loads += 1;
                unknown.insert((
                    io.read_archive(batch.tasks_file, run.offset).and_then(frame::messages).ok()?,
                    true,
                ))
            }
        };
        *used = true;
        tasks.get(place)
    }

    pub fn is_at_hand(&mut self, batch: &Batch, index: u32, io: &impl Io) -> bool {
        let is_loaded = self.loaded.contains_key(&(batch.tasks_file, batch.run(index).1.offset));
        (is_loaded || self.loads < LOADS_PER_ENTRY) && self.task(batch, index, io).is_some()
    }

    pub fn begin_entry(&mut self) {
        self.loads = 0;
    }

    pub fn evict_unused(&mut self) {
        self.loaded.retain(|_, (_, used)| std::mem::take(used));
    }
}

impl Leader {
    pub(super) fn give_orders(&mut self, orders: Vec<(u32, Order)>, state: &State, io: &impl Io) {
        self.replan = true;

        for (worker, order) in orders {
            match order {
                Order::Interrupted(attempt) => {
                    self.undecided.push_back((self.ticks + DECISION_PATIENCE, attempt))
                }
                Order::Dismiss => {
                    // A session that began after the loss was proposed has a greeting on its way.
                    let is_gone =
                        state.records.workers.get(&worker).is_none_or(|worker| worker.quarantined);
                    let post = self.posts.get_mut(worker as usize);
                    drop(post.and_then(|post| {
                        post.session.take_if(|open| is_gone || open.greeting.is_none())
                    }));
                }
                Order::Forget(attempt) => self
                    .session(worker)
                    .into_iter()
                    .for_each(|session| session.unsent.forget.push(attempt.clone())),
                Order::Greeted { session, doubtful } => {
                    self.reconcile(worker, session, doubtful, state, io);
                    self.urgent.insert(worker);
                }
                Order::Assign(id) => {
                    self.assign(worker, &id, state, io);
                    self.urgent.insert(worker);
                }
                Order::Stop(id) => {
                    self.stop(worker, &id, state);
                    self.urgent.insert(worker);
                }
                Order::Software => {
                    self.brief(worker, state);
                    self.urgent.insert(worker);
                }
                Order::Police(id) => {
                    self.police(worker, &id, state);
                    self.urgent.insert(worker);
                }
            }
        }
    }

    /// Sends the orders that must not wait for others to ride with.
    pub(super) fn deliver(&mut self) {
        for worker in std::mem::take(&mut self.urgent) {
            self.posts.get_mut(worker as usize).into_iter().for_each(|post| post.flush());
        }
    }

    fn session(&mut self, worker: u32) -> Option<&mut Session> {
        self.posts.get_mut(worker as usize)?.session.as_mut().filter(|open| open.greeting.is_none())
    }

    fn assign(&mut self, worker: u32, id: &JobId, state: &State, io: &impl Io) {
        let Some(job) = state.records.placed(id).filter(|_| self.session(worker).is_some()) else {
            return;
        };
        let attempt = state.records.attempt(id, job.latest);
        let work = match id {
            _ if job.latest.stop.is_some() => None,
            JobId::Single(_) => job.single.map(|single| {
                let lifetime = Work::SandboxLifetimeMs(single.lifetime_ms);
                (single.command.clone().map_or(lifetime, Work::Task), single.inputs.clone())
            }),
            JobId::Batched(number, index) => {
                self.runs.task(&state.records.batches[number], *index, io).map(|task| {
                    (
                        Work::Task(task.command.clone().unwrap_or_default()),
                        Some(task.inputs.clone().unwrap_or_default()),
                    )
                })
            }
        };
        match (work, self.session(worker)) {
            (Some((work, inputs)), Some(session)) => {
                let assignment = Assignment {
                    attempt: Some(attempt),
                    spec: Some(job.spec.clone()),
                    work: Some(work),
                    inputs,
                    policy: state.records.policy(&job),
                    tenant: job.tenant.into(),
                    template: state.records.template(&job.spec.template_digest).cloned(),
                    saved: job.saved.cloned(),
                    reboots: job.single.is_some_and(Single::boots_disk),
                    kernel: state.records.kernel_of(&job).into(),
                    is_copy: job.single.is_some_and(|single| single.is_copy),
                };
                session.unsent.assign.push(assignment);
                if job.spec.egress.is_some() {
                    self.add_hosts(worker, state);
                }
            }
            // The worker does not have it and will not be sent it, which is as good as declining.
            _ => self.ops.push_back(Op::Hear(Hear {
                worker,
                declined: vec![attempt],
                ..Hear::default()
            })),
        }
    }

    fn stop(&mut self, worker: u32, id: &JobId, state: &State) {
        let job = state.records.placed(id).filter(|job| job.latest.worker == worker);
        if let Some((job, session)) = job.zip(self.session(worker)) {
            let attempt = Some(state.records.attempt(id, job.latest));
            let stop = |reason| Stop { attempt, reason, quarantine: job.latest.quarantine };
            session.unsent.stop.extend(job.latest.stop.clone().map(stop));
        }
    }

    fn police(&mut self, worker: u32, id: &JobId, state: &State) {
        let job = state.records.placed(id).filter(|job| job.latest.worker == worker);
        if let Some((job, session)) = job.zip(self.session(worker)) {
            session.unsent.police.push(Police {
                attempt: Some(state.records.attempt(id, job.latest)),
                policy: Some(state.records.policy(&job).unwrap_or_default()),
            });
            if job.spec.egress.is_some() {
                self.add_hosts(worker, state);
            }
        }
    }

    /// Says what the worker is to run, and has its sandboxes leave if it is out of service.
    fn brief(&mut self, number: u32, state: &State) {
        let worker = state.records.workers.get(&number);
        let Some((worker, session)) = worker.zip(self.session(number)) else { return };
        session.unsent.software = Some(state.software_of(worker));
        if worker.upgrading {
            let sandboxes = state.index.loads[number as usize].jobs.iter().filter_map(|id| {
                let job = state.records.placed(id).filter(|job| job.is_sandbox)?;
                Some(state.records.attempt(id, job.latest))
            });
            session.unsent.vacate = sandboxes.collect();
        }
    }

    pub(super) fn send_software(&mut self, state: &State) {
        for &number in state.records.workers.keys() {
            self.brief(number, state);
            self.posts.get_mut(number as usize).into_iter().for_each(|post| post.flush());
        }
    }

    /// Most workers never need the list, which is as long as the fleet.
    fn add_hosts(&mut self, worker: u32, state: &State) {
        let session = self.posts[worker as usize].session.as_mut();
        if let Some(session) = session.filter(|session| !session.has_hosts) {
            session.has_hosts = true;
            session.unsent.hosts = Some(self.hosts.get_or_insert_with(|| state.hosts()).clone());
        }
    }

    /// Makes up for every order and report that was lost with earlier sessions.
    fn reconcile(
        &mut self,
        worker: u32,
        session: u64,
        doubtful: bool,
        state: &State,
        io: &impl Io,
    ) {
        let open = self.posts.get_mut(worker as usize).and_then(|post| post.session.as_mut());
        let Some(open) = open.filter(|open| open.id == session) else { return };
        let mut held = BTreeSet::new();
        for attempt in open.greeting.take().unwrap_or_default() {
            match state.held_by(worker, &attempt) {
                Some(id) => drop(held.insert(id)),
                None => open.unsent.forget.push(attempt),
            }
        }
        open.unsent.roster = Some(state.roster());
        self.brief(worker, state);
        let mut unaccounted = Vec::new();
        for id in state.index.loads.get(worker as usize).iter().flat_map(|load| &load.jobs) {
            if held.contains(id) {
                self.stop(worker, id, state);
                self.police(worker, id, state);
            } else if doubtful {
                unaccounted.extend(
                    state.records.placed(id).map(|job| lost(state.records.attempt(id, job.latest))),
                );
            } else {
                self.assign(worker, id, state, io);
            }
        }
        if doubtful {
            self.ops.push_back(Op::Hear(Hear {
                worker,
                ended: unaccounted,
                reconciled: true,
                ..Hear::default()
            }));
        }
    }
}

fn lost(attempt: Attempt) -> Ended {
    let exit = Exit::because(
        Outcome::InfraError,
        "its result is newer than the backup that the fleet was restored from",
    );
    Ended { attempt: Some(attempt), exit: Some(exit), ..Ended::default() }
}
