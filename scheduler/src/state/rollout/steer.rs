//! The turns of a rollout as a whole, whether an operator or the fleet makes them.

use mayfly_proto::public::SteerRolloutRequest;
use mayfly_proto::public::steer_rollout_request::Action;
use mayfly_proto::types::Part;
use tonic::Status;

use super::{Phase, Stage, name_some};
use crate::format::{Rollout, Step, Worker};
use crate::state::{Effects, State};

const ASKED: &str = "an operator asked for the rollback";

impl State {
    pub(in crate::state) fn steer_rollout(
        &mut self,
        request: &SteerRolloutRequest,
        effects: &mut Effects,
    ) -> Result<(), Status> {
        let rollout = self.rollout(&request.id)?;
        let (id, is_latest) = (&rollout.id, rollout.id == self.latest().id);
        let refuse = |why: &str| Err(Status::failed_precondition(format!("rollout {id} {why}")));
        match (request.action(), rollout.state()) {
            (Action::Pause, Phase::Paused | Phase::Halted)
            | (Action::Resume, Phase::Running | Phase::Done)
            | (Action::Resume | Action::RollBack, Phase::RollingBack | Phase::RolledBack)
            | (Action::Cancel, Phase::Cancelled) => {}
            (Action::RollBack, Phase::Done) if is_latest => self.undo(effects)?,
            (Action::RollBack, Phase::Done) => {
                return refuse("is not the latest; start a rollout to the version that you want");
            }
            (_, Phase::Cancelled) => return refuse("has been cancelled; start another"),
            (_, Phase::Done | Phase::RolledBack) => return refuse("has ended"),
            (Action::Pause, _) => self.latest_mut().enter(Phase::Paused, String::new()),
            (Action::RollBack, _) if rollout.is_advancing() => self.retreat(ASKED.into(), effects),
            (Action::Resume | Action::RollBack, _) => self.go_on(effects),
            (Action::Cancel, _) => {
                self.abandon_what_can_be(effects);
                self.end(Phase::Cancelled, String::new(), effects);
            }
        }
        Ok(())
    }

    fn places(&self, wanted: impl Fn(&Step) -> bool) -> Vec<usize> {
        let steps = self.latest().steps.iter().enumerate();
        steps.filter(|(_, step)| step.worker != 0 && wanted(step)).map(|(place, _)| place).collect()
    }

    /// Those that have failed to go back get another try.
    fn go_on(&mut self, effects: &mut Effects) {
        let (records, rollout) = (&self.records, self.latest());
        let phase = if rollout.is_advancing() { Phase::Running } else { Phase::RollingBack };
        for place in self.places(|step| {
            step.state() == Stage::Failed
                && !records.awaits(step)
                && records.must_go_back(rollout, step)
        }) {
            self.abandon(place, effects);
        }
        self.latest_mut().enter(phase, String::new());
    }

    /// Rolls back one that is done. With nothing to do it would only stand in the way of the next.
    fn undo(&mut self, effects: &mut Effects) -> Result<(), Status> {
        let (records, rollout) = (&self.records, self.latest());
        if let Some(bar) = records.bar_to_return(rollout)
            && !rollout.steps.iter().any(|step| records.must_go_back(rollout, step))
        {
            return Err(Status::failed_precondition(format!("{bar}; roll out another version")));
        }
        let (part, earlier) = (rollout.part(), rollout.earlier.clone());
        match earlier.filter(|earlier| records.revocation(part, earlier).is_none()) {
            Some(earlier) => self.records.current.insert(part.into(), earlier),
            None => self.records.current.remove(&part.into()),
        };
        self.retreat(ASKED.into(), effects);
        Ok(())
    }

    /// A host that has been asked to change can't be let go until it has answered.
    fn abandon_what_can_be(&mut self, effects: &mut Effects) {
        let is_host = self.latest().part().needs_drain();
        for place in
            self.places(|step| step.state() == Stage::Draining || step.is_busy() && !is_host)
        {
            self.abandon(place, effects);
        }
    }

    pub(super) fn retreat(&mut self, reason: String, effects: &mut Effects) {
        self.audit_turn("rollout-rolling-back", "", &reason, effects);
        let rollout = self.latest_mut();
        (rollout.retreat, rollout.ended_unix_ms) = (Some(reason), 0);
        rollout.enter(Phase::RollingBack, String::new());
        self.abandon_what_can_be(effects);
        // Hosts that are out of service already turn round where they are.
        let (records, rollout) = (&self.records, self.latest());
        for place in self.places(|step| {
            rollout.part().needs_drain()
                && records.workers[&step.worker].upgrading
                && records.must_go_back(rollout, step)
        }) {
            self.ask(place, effects);
        }
        self.go_on(effects);
    }

    /// Workers that are still draining return to service, as the same might befall them.
    pub(in crate::state) fn halt(&mut self, reason: String, effects: &mut Effects) {
        if self.records.rollout_under_way().is_none() {
            return;
        }
        for place in self.places(|step| step.state() == Stage::Draining) {
            self.abandon(place, effects);
        }
        self.audit_turn("rollout-halted", "", &reason, effects);
        self.latest_mut().enter(Phase::Halted, reason);
    }

    /// All that is left to take is lost.
    pub(super) fn finish(&mut self, effects: &mut Effects) {
        let (records, rollout) = (&self.records, self.latest());
        let (is_advancing, part) = (rollout.is_advancing(), rollout.part());
        let missed = self.places(|step| match is_advancing {
            true => step.state() == Stage::Waiting,
            false => step.state() != Stage::Failed && records.must_go_back(rollout, step),
        });
        let away = self.places(|step| records.awaits(step));
        let away =
            name_some(missed.iter().chain(&away), |&place| rollout.steps[place].name.clone());
        let away = (!away.is_empty()).then(|| format!("{away} did not get there"));
        let bar = records.bar_to_return(rollout).filter(|_| !is_advancing);
        let note = Vec::from_iter(away.into_iter().chain(bar).chain(self.latecomers())).join("; ");
        let reason = match part {
            Part::GuestKernel => "it was lost, and catches up when it returns",
            _ => "it was lost; start the rollout again when it returns",
        };
        missed.into_iter().for_each(|place| self.step_at(place).end(Stage::Skipped, reason));
        if is_advancing {
            self.records.current.insert(part.into(), self.latest().target().into());
        }
        let (phase, action) = match is_advancing {
            true => (Phase::Done, "rollout-done"),
            false => (Phase::RolledBack, "rollout-rolled-back"),
        };
        self.audit_turn(action, "", &note, effects);
        self.end(phase, note, effects);
    }

    /// Workers that have no step, and that nothing will bring to where the rollout ends.
    fn latecomers(&self) -> Option<String> {
        let (rollout, part) = (self.latest(), self.latest().part());
        let catches_up =
            !part.needs_drain() && (rollout.is_advancing() || rollout.earlier.is_some());
        let is_astray = |worker: &Worker| {
            let version = worker.version_of(part);
            !version.is_empty() && (version == rollout.target()) != rollout.is_advancing()
        };
        let workers = self.records.workers.iter();
        let astray = workers
            .filter(|&(&number, worker)| self.step_of(number).is_none() && is_astray(worker));
        let names = name_some(astray, |(_, worker)| {
            format!("{} ({})", worker.name, worker.version_of(part))
        });
        (!catches_up && !names.is_empty()).then(|| format!("another rollout is needed for {names}"))
    }

    /// After a restore, since the kernel that the backup wants may have been replaced and revoked.
    pub(in crate::state) fn forget_guest_kernel(&mut self, effects: &mut Effects) {
        if self.records.rollout_under_way().is_some_and(|one| one.part() == Part::GuestKernel) {
            self.abandon_what_can_be(effects);
        }
        self.records.current.remove(&Part::GuestKernel.into());
        self.records
            .rollouts
            .iter_mut()
            .filter(|one| one.part() == Part::GuestKernel)
            .for_each(|one| one.earlier = None);
        for number in Vec::from_iter(self.records.workers.keys().copied()) {
            self.worker_at(number).kept_kernel.clear();
            self.withdraw(number, Part::GuestKernel, effects);
        }
    }

    fn end(&mut self, phase: Phase, note: String, effects: &mut Effects) {
        self.latest_mut().ended_unix_ms = self.time().unix_ms;
        self.latest_mut().enter(phase, note);
        if self.latest().part() != Part::GuestKernel {
            return;
        }
        // Catching up must not undo a cancel, or stop short of a rollback.
        let (records, rollout) = (&self.records, self.latest());
        let changed = self.places(|step| step.is_touched || records.has_changed(rollout, step));
        let kept = Vec::from_iter(changed.into_iter().map(|place| {
            let Step { worker, from, .. } = &rollout.steps[place];
            let goes_back =
                phase == Phase::RolledBack && records.revocation(Part::GuestKernel, from).is_none();
            let running = records.workers[worker].version_of(Part::GuestKernel);
            (*worker, if goes_back { from } else { running }.to_owned())
        }));
        match phase {
            Phase::Done => {
                self.records.workers.values_mut().for_each(|one| one.kept_kernel.clear())
            }
            _ => kept
                .into_iter()
                .for_each(|(number, kept)| self.worker_at(number).kept_kernel = kept),
        }
        for number in Vec::from_iter(self.records.workers.keys().copied()) {
            self.catch_up(number, effects);
        }
    }

    /// For each revocation.
    pub(in crate::state) fn revoked(&mut self, effects: &mut Effects) {
        effects.software_changed = true;
        let target = self.records.rollout_target();
        if let Some(revocation) = target.and_then(|(part, to)| self.records.revocation(part, to)) {
            self.retreat(revocation.explanation(), effects);
        }
        for number in Vec::from_iter(self.records.workers.keys().copied()) {
            self.stop_wanting_revoked(number, effects);
        }
    }

    /// For a worker that is about to be removed.
    pub(in crate::state) fn drop_step(&mut self, number: u32) {
        let Some(place) = self.step_of(number) else { return };
        let step = self.step_at(place);
        step.worker = 0;
        if step.is_busy() || step.state() == Stage::Waiting {
            step.end(Stage::Skipped, "it was removed from the fleet");
        }
    }
}

impl Rollout {
    fn enter(&mut self, phase: Phase, note: String) {
        (self.state, self.note) = (phase.into(), note);
    }
}
