//! What is wanted of each worker, and its answers.

use mayfly_proto::fleet::{Software, Upgraded, Wanted};
use mayfly_proto::public::AuditRecord;
use mayfly_proto::public::change::Cordon;
use mayfly_proto::types::Part;
use tonic::Status;

use super::{Phase, Stage, deed};
use crate::format::{Refresh, Worker};
use crate::state::{Effects, Order, State};

impl Worker {
    /// It has one for the guest at most, and one for the host.
    fn wanted_like(&self, part: Part) -> Option<&Wanted> {
        self.wanted.iter().find(|wanted| wanted.part().needs_drain() == part.needs_drain())
    }
}

impl State {
    pub(crate) fn software_of(&self, worker: &Worker) -> Software {
        let with_package = |wanted: &Wanted| Wanted {
            package: (self.records.package(&wanted.version))
                .filter(|package| package.provides(wanted.part()))
                .cloned(),
            ..wanted.clone()
        };
        Software {
            wanted: worker.wanted.iter().map(with_package).collect(),
            revocations: self.records.all_revocations().cloned().collect(),
        }
    }

    /// Returns the serial.
    pub(super) fn want(
        &mut self,
        number: u32,
        part: Part,
        version: String,
        check: Vec<String>,
        effects: &mut Effects,
    ) -> u64 {
        self.withdraw(number, part, effects);
        let serial = self.next_number();
        let wanted = Wanted { serial, part: part.into(), version, package: None, check };
        self.worker_at(number).wanted.push(wanted);
        effects.orders.push((number, Order::Software));
        serial
    }

    pub(super) fn withdraw(&mut self, number: u32, part: Part, effects: &mut Effects) {
        let worker = self.worker_at(number);
        if let Some(serial) = worker.wanted_like(part).map(|wanted| wanted.serial) {
            worker.wanted.retain(|wanted| wanted.serial != serial);
            effects.orders.push((number, Order::Software));
        }
    }

    /// Brings a worker to the fleet's guest kernel, unless a rollout is changing that. After a
    /// failure it tries again in its next session.
    pub(in crate::state) fn catch_up(&mut self, number: u32, effects: &mut Effects) {
        const PART: Part = Part::GuestKernel;
        let (records, worker) = (&self.records, &self.records.workers[&number]);
        if records.rollout_under_way().is_some_and(|rollout| rollout.part() == PART) {
            return;
        }
        let is_sound = |aim: &&String| !aim.is_empty() && records.revocation(PART, aim).is_none();
        let current = records.current.get(&PART.into()).filter(is_sound);
        let aim = Some(&worker.kept_kernel).filter(is_sound).or(current);
        let is_able = worker.can_change(PART) && !worker.lost;
        if aim == worker.wanted_like(PART).map(|wanted| &wanted.version) {
            return;
        }
        match aim.filter(|&aim| is_able && aim != worker.version_of(PART)).cloned() {
            Some(aim) => drop(self.want(number, PART, aim, Vec::new(), effects)),
            None => self.withdraw(number, PART, effects),
        }
    }

    pub(in crate::state) fn refresh(&mut self, refresh: Refresh, effects: &mut Effects) {
        let Refresh { worker, info, upgraded } = refresh;
        let Ok((number, worker)) = self.worker_mut(&worker) else { return };
        if worker.quarantined {
            return;
        }
        let standing = |one: &Worker| (one.version_of(Part::GuestKernel).to_owned(), one.upgrading);
        let before = standing(worker);
        if info.is_some() {
            self.set_info(number, info, effects);
        }
        upgraded.into_iter().for_each(|answer| self.answer(number, answer, effects));
        // It may have switched just as that ceased to be wanted, or a reboot may have cut its try short.
        if standing(&self.records.workers[&number]) != before {
            self.catch_up(number, effects);
        }
    }

    fn answer(
        &mut self,
        number: u32,
        Upgraded { serial, failure }: Upgraded,
        effects: &mut Effects,
    ) {
        let worker = self.worker_at(number);
        let Some(wanted) = worker.wanted.iter().find(|one| one.serial == serial).cloned() else {
            return;
        };
        let (part, version, name) = (wanted.part(), &wanted.version, worker.name.clone());
        let failure = match worker.version_of(part) {
            running if failure.is_empty() && running != version => {
                format!("it runs {running}, and not {version}")
            }
            _ => failure,
        };
        worker.upgrading &= !(part.needs_drain() && failure.is_empty());
        self.withdraw(number, part, effects);
        let place = self.step_awaiting(number, serial);
        effects.audit.add(AuditRecord {
            id: place.map(|_| self.latest().id.clone()).unwrap_or_default(),
            worker: name.clone(),
            refusal: failure.clone(),
            ..deed("upgrade-worker", "", &format!("{} {version}", part.name()))
        });
        let Some(place) = place else { return };
        if !failure.is_empty() {
            return self.fail_step(place, &failure, effects);
        }
        let rollout = self.latest_mut();
        if rollout.state() == Phase::Halted && rollout.steps[place].state() == Stage::Failed {
            rollout.note = format!("{name} was late, but is back; run `mayfly rollout resume`");
        }
        match version == rollout.target() {
            true => rollout.steps[place].end(Stage::Done, ""),
            // Its reason may tell why it had to.
            false => rollout.steps[place].set_state(Stage::RolledBack),
        }
    }

    fn step_awaiting(&self, number: u32, serial: u64) -> Option<usize> {
        self.step_of(number).filter(|&place| self.latest().steps[place].serial == serial)
    }

    /// A host is told to stay on what it ran, since it must answer something to return to service.
    pub(super) fn stop_wanting_revoked(&mut self, number: u32, effects: &mut Effects) {
        for wanted in self.records.workers[&number].wanted.clone() {
            let (part, place) = (wanted.part(), self.step_awaiting(number, wanted.serial));
            let Some(revocation) = self.records.revocation(part, &wanted.version) else { continue };
            let (reason, running) =
                (revocation.explanation(), self.records.workers[&number].version_of(part));
            if part.needs_drain() && self.records.revocation(part, running).is_none() {
                let serial = self.want(number, part, running.into(), Vec::new(), effects);
                place.into_iter().for_each(|place| self.step_at(place).serial = serial);
            } else {
                self.withdraw(number, part, effects);
                place
                    .into_iter()
                    .for_each(|place| self.step_at(place).end(Stage::Skipped, &reason));
            }
        }
        self.catch_up(number, effects);
    }

    /// Whether it is out of service, and no rollout is doing anything about that.
    pub(super) fn is_given_up(&self, number: u32) -> bool {
        let worker = &self.records.workers[&number];
        worker.upgrading
            && worker.wanted_like(Part::HostKernel).is_none()
            && self.step_of(number).is_none_or(|place| !self.latest().steps[place].is_busy())
    }

    /// Uncordoning also returns a worker that has been given up.
    pub(in crate::state) fn cordon(&mut self, cordon: &Cordon) -> Result<(), Status> {
        let number = self.worker_mut(&cordon.worker)?.0;
        let returns = !cordon.cordoned && self.is_given_up(number);
        let worker = self.worker_at(number);
        (worker.cordoned, worker.upgrading) = (cordon.cordoned, worker.upgrading && !returns);
        Ok(())
    }
}
