//! Schedulers and workers: joining, greeting, being lost and being removed.

use std::collections::BTreeSet;

use mayfly_proto::fleet::{Hosts, JoinRequest, Member, Roster};
use mayfly_proto::tls::Caller;
use mayfly_proto::types::{Exit, Outcome, Part, Resources, Role, Spec, WorkerInfo};
use tonic::Status;

use super::deeds::deed;
use super::{Effects, JobId, Order, State};
use crate::format::{Greet, Scheduler, Stop, Worker};

const MAX_SCHEDULERS: usize = 9;
const MAX_WORKERS: u32 = 20_000;
/// More tries than any one job can have had since a backup.
const RESTORE_LEAP: u32 = 1 << 20;

impl Scheduler {
    pub fn member(&self) -> &Member {
        self.member.as_ref().expect("a scheduler joins with its details")
    }
}

/// The end of a job that may have run since the backup, and must not run twice.
pub(super) fn restored() -> Exit {
    Exit::because(Outcome::InfraError, "the fleet was restored from a backup")
}

impl State {
    pub fn roster(&self) -> Roster {
        Roster {
            schedulers: self
                .records
                .schedulers
                .values()
                .map(|scheduler| scheduler.member().clone())
                .collect(),
        }
    }

    /// Where every node is, less the ports.
    pub fn hosts(&self) -> Hosts {
        let schedulers = self.records.schedulers.values().map(|one| &one.member().address);
        let workers = self.records.workers.values().flat_map(|worker| &worker.info);
        let hosts = schedulers
            .chain(workers.map(|info| &info.address))
            .filter_map(|address| Some(address.rsplit_once(':')?.0.trim_matches(['[', ']'])));
        Hosts { hosts: BTreeSet::from_iter(hosts).into_iter().map(Into::into).collect() }
    }

    pub fn worker_named(&self, name: &str) -> Option<&Worker> {
        self.records.workers.get(self.index.worker_numbers.get(name)?)
    }

    /// A certificate is good only while the fleet has its key under its name.
    pub(crate) fn worker_number(&self, caller: &Caller) -> Result<u32, Status> {
        let number = self.index.worker_numbers.get(caller.name.as_str()).copied();
        let number =
            number.filter(|number| self.records.workers[number].public_key == caller.public_key);
        let number = number.ok_or_else(|| {
            Status::permission_denied(format!("{} has been removed from the fleet", caller.name))
        })?;
        self.records.workers[&number].refuse_if_quarantined().map(|()| number)
    }

    pub(super) fn worker_mut(&mut self, name: &str) -> Result<(u32, &mut Worker), Status> {
        let number = self.index.worker_numbers.get(name).copied();
        let worker =
            number.and_then(|number| Some((number, self.records.workers.get_mut(&number)?)));
        worker.ok_or_else(|| Status::not_found(format!("there is no worker {name:.64?}")))
    }

    /// What a worker has free, if it takes new work.
    pub(crate) fn room_on(&self, number: u32) -> Option<Resources> {
        self.room_of(number, self.records.workers.get(&number)?)
    }

    pub(crate) fn room_of(&self, number: u32, worker: &Worker) -> Option<Resources> {
        let capacity = worker.info.as_ref().filter(|_| worker.is_serving())?.capacity?;
        Some(capacity.less(self.index.loads[number as usize].used))
    }

    /// Whether the worker of a sandbox could start this many copies of it, with its memory.
    pub fn has_room_beside(&self, id: &str, count: u32) -> bool {
        self.records.singles.get(id).is_some_and(|single| {
            let (number, mut share) = (single.worker(), Resources::default());
            (0..count).for_each(|_| share += single.spec().resources());
            let room = self.records.workers.get(&number).and_then(|one| self.room_of(number, one));
            let job = self.records.placed(&JobId::Single(id.into()));
            let is_sound = job.is_some_and(|job| {
                self.records.revocation(Part::GuestKernel, self.records.kernel_of(&job)).is_none()
            });
            self.has_rollouts() && is_sound && room.is_some_and(|room| share.fits_in(room))
        })
    }

    pub(super) fn join(
        &mut self,
        request: JoinRequest,
        effects: &mut Effects,
    ) -> Result<(), Status> {
        let (role, unix_ms) = (request.role(), self.time().unix_ms);
        let JoinRequest { secret, name, public_key, address, .. } = request;
        self.refuse_quarantined_key(&public_key)?;
        let token =
            self.records.join_tokens.get(&secret).filter(|token| token.expires_unix_ms > unix_ms);
        let token = token
            .filter(|token| token.key.is_empty() || self.live_key(&token.key, unix_ms).is_ok());
        let token =
            token.ok_or(Status::permission_denied("the join token has expired; make a new one"))?;
        if token.role() != role {
            return Err(Status::permission_denied(format!(
                "the join token is for a {}",
                token.role().name()
            )));
        }
        if self.records.revoked_schedulers.contains(&public_key) {
            return Err(Status::permission_denied(
                "this node was removed; join with an empty folder",
            ));
        }
        let scheduler = self
            .records
            .schedulers
            .get(&name)
            .map(|known| (Role::Scheduler, &known.member().public_key));
        match scheduler.or(self.worker_named(&name).map(|known| (Role::Worker, &known.public_key)))
        {
            Some(known) if known == (role, &public_key) => return Ok(()),
            Some(_) => {
                let refusal = format!(
                    "the fleet has a node called {name}; pass another --name, or run `mayfly node remove {name}`"
                );
                return Err(Status::already_exists(refusal));
            }
            None => {}
        }
        let full = || {
            Status::resource_exhausted(format!(
                "a fleet has at most {MAX_SCHEDULERS} schedulers and {MAX_WORKERS} workers"
            ))
        };
        if role == Role::Worker {
            let mut taken = self.records.workers.keys();
            let number =
                (1..=MAX_WORKERS).find(|number| taken.next() != Some(number)).ok_or_else(full)?;
            self.index.add_worker(&name, number);
            self.records.workers.insert(
                number,
                Worker { name, public_key, joined_with: secret, ..Worker::default() },
            );
        } else if self.records.schedulers.len() < MAX_SCHEDULERS {
            let member = Some(Member {
                raft_id: self.next_number(),
                name: name.clone(),
                address,
                public_key,
            });
            self.records
                .schedulers
                .insert(name, Scheduler { member, joined_with: secret, ..Scheduler::default() });
            effects.roster_changed = true;
        } else {
            return Err(full());
        }
        Ok(())
    }

    pub(super) fn greet(
        &mut self,
        Greet { worker: name, info, incarnation, session }: Greet,
        effects: &mut Effects,
    ) {
        if self.worker_named(&name).is_some_and(|worker| worker.incarnation != incarnation) {
            self.fail_jobs_on(&name, "came back without it", effects);
        }
        let Ok((number, worker)) = self.worker_mut(&name) else { return };
        if worker.quarantined {
            return effects.orders.push((number, Order::Dismiss));
        }
        (worker.incarnation, worker.lost) = (incarnation, false);
        effects.orders.push((number, Order::Greeted { session, doubtful: worker.doubtful }));
        self.set_info(number, info, effects);
        self.catch_up(number, effects);
    }

    /// Jobs that are on the worker keep the guest kernel that they were placed on.
    pub(super) fn set_info(
        &mut self,
        number: u32,
        info: Option<WorkerInfo>,
        effects: &mut Effects,
    ) {
        let Some(worker) = self.records.workers.get_mut(&number) else { return };
        let [old, new] = [&worker.info, &info].map(|info| info.as_ref().map(|info| &info.address));
        effects.hosts_changed |= old != new;
        let before = std::mem::replace(&mut worker.info, info).unwrap_or_default().kernel;
        if worker.info.as_ref().is_some_and(|info| info.kernel == before) || !self.has_rollouts() {
            return;
        }
        for id in &self.index.loads[number as usize].jobs {
            if let Some(latest) = self.records.latest_mut(id).filter(|one| one.kernel.is_empty()) {
                latest.kernel.clone_from(&before);
            }
        }
    }

    pub(super) fn trust(&mut self, number: u32) {
        if let Some(worker) = self.records.workers.get_mut(&number) {
            worker.doubtful = false;
        }
    }

    pub(super) fn lose(&mut self, name: &str, how: &str, effects: &mut Effects) {
        self.fail_jobs_on(name, how, effects);
        if let Ok((number, worker)) = self.worker_mut(name) {
            worker.lost = true;
            effects.orders.push((number, Order::Dismiss));
        }
    }

    fn jobs_on(&self, name: &str) -> Vec<JobId> {
        let load =
            self.index.worker_numbers.get(name).map(|&number| &self.index.loads[number as usize]);
        load.iter().flat_map(|load| &load.jobs).cloned().collect()
    }

    fn fail_jobs_on(&mut self, name: &str, how: &str, effects: &mut Effects) {
        for id in self.jobs_on(name) {
            self.fail_try(id, format!("its worker, {name}, {how}"), false, effects);
        }
    }

    pub(super) fn evict(&mut self, name: &str, effects: &mut Effects) -> Result<(), Status> {
        self.worker_mut(name)?;
        let reason = format!("{name} was drained, and its deadline passed");
        self.jobs_on(name).into_iter().for_each(|id| self.evict_job(id, &reason, effects));
        Ok(())
    }

    /// Its sandboxes go on moving, since stopping one would lose its files.
    pub(super) fn evict_tasks(&mut self, name: &str, effects: &mut Effects) {
        let reason = format!("{name} was drained for a rollout, and its deadline passed");
        for id in self.jobs_on(name) {
            if self.records.placed(&id).is_some_and(|job| !job.is_sandbox) {
                self.evict_job(id, &reason, effects);
            }
        }
    }

    /// A scheduler stays until Raft has let it go, since its vote may be needed for that.
    pub(super) fn remove_node(&mut self, name: &str, effects: &mut Effects) -> Result<(), Status> {
        let others_stay = self
            .records
            .schedulers
            .iter()
            .any(|(other, scheduler)| other != name && !scheduler.leaving);
        // Whoever has the node may have its token too.
        let scheduler = self.records.schedulers.get(name).map(|scheduler| &scheduler.joined_with);
        if let Some(token) =
            scheduler.or(self.worker_named(name).map(|worker| &worker.joined_with)).cloned()
        {
            self.records.join_tokens.remove(&token);
        }
        match self.records.schedulers.get_mut(name) {
            Some(scheduler) if others_stay => scheduler.leaving = true,
            Some(_) => {
                return Err(Status::failed_precondition(format!("{name} is the last scheduler")));
            }
            None => {
                // So that no rollout's gate blames a version for what fails here.
                self.worker_mut(name).into_iter().for_each(|(_, worker)| worker.cordoned = true);
                self.lose(name, "was removed from the fleet", effects);
                if let Some(&number) = self.index.worker_numbers.get(name) {
                    self.drop_step(number);
                    self.records.workers.remove(&number);
                }
                self.index.remove_worker(name);
                effects.hosts_changed = true;
            }
        }
        Ok(())
    }

    pub(crate) fn drop_scheduler(&mut self, raft_id: u64) {
        let dropped = self
            .records
            .schedulers
            .extract_if(.., |_, scheduler| scheduler.member().raft_id == raft_id);
        self.records
            .revoked_schedulers
            .extend(dropped.map(|(_, scheduler)| scheduler.member().public_key.clone()));
        self.gather_region_addresses();
    }

    /// Makes a restored state the start of a new group of one. Much may have happened since it was
    /// saved, so whatever must not run twice is not started, and workers are asked again.
    pub(crate) fn refound(&mut self, mut founder: Member) -> (u64, Effects) {
        let mut effects = Effects::default();
        self.roster().schedulers.iter().for_each(|member| self.drop_scheduler(member.raft_id));
        self.records.counter += u64::from(RESTORE_LEAP);
        self.records.attempt_floor += RESTORE_LEAP;
        // Each restore makes a new key, even from the same backup.
        self.begin_epoch(super::short_hash(&founder.public_key));
        founder.raft_id = self.next_number();
        let raft_id = founder.raft_id;
        self.records.schedulers.insert(
            founder.name.clone(),
            Scheduler { member: Some(founder), ..Scheduler::default() },
        );
        self.records.workers.values_mut().for_each(|worker| worker.doubtful = true);
        for batch in self.records.batches.values_mut() {
            batch.restored = batch.shapes.iter().any(Spec::forbids_repeating);
        }
        effects.audit.add(deed("restore", "", ""));
        let advice = "once every worker is back, run `mayfly rollout resume`";
        self.halt(format!("{}; {advice}", restored().reason), &mut effects);
        self.forget_guest_kernel(&mut effects);
        self.pause_tour();
        let unsafe_to_start = self.records.singles.iter().filter(|(_, single)| {
            single.is_waiting() && (single.inputs.is_none() || single.spec().forbids_repeating())
        });
        for id in Vec::from_iter(unsafe_to_start.map(|(id, _)| id.clone())) {
            if self.records.singles[&id].is_resuming {
                self.give_up_resuming(Stop { id, reason: restored().reason }, &mut effects);
            } else {
                self.withdraw_single(&id, restored(), &mut effects);
            }
        }
        self.write_audit(&mut effects);
        (raft_id, effects)
    }
}
