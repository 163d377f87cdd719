//! Schedulers and workers: who they are, what room they have, and greeting, losing and evicting one.

mod membership;
mod restore;

use std::collections::BTreeSet;

use mayfly_proto::fleet::{Hosts, Member, Roster};
use mayfly_proto::tls::Caller;
use mayfly_proto::types::{Part, Resources, WorkerInfo};
use tonic::Status;

pub(super) use self::restore::restored;
use super::{Effects, JobId, Order, State};
use crate::format::{Greet, Scheduler, Worker};

impl Scheduler {
    pub fn member(&self) -> &Member {
        self.member.as_ref().expect("a scheduler joins with its details")
    }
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
            let room = self.room_on(number);
            let job = self.records.placed(&JobId::Single(id.into()));
            let is_sound = job.is_some_and(|job| {
                self.records.revocation(Part::GuestKernel, self.records.kernel_of(&job)).is_none()
            });
            self.has_rollouts() && is_sound && room.is_some_and(|room| share.fits_in(room))
        })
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
}
