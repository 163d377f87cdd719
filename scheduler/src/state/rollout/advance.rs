//! Carries out what has been decided.

use mayfly_proto::public::AuditRecord;

use super::decide::Move;
use super::{Stage, deed};
use crate::format::{Advance, Rollout, Step, Worker};
use crate::state::{Effects, Order, State};

/// One decision leads to the next. What is left after this many waits for the leader's next look.
const ROUNDS: usize = 8;

impl Rollout {
    /// The stages that have a deadline, and the milliseconds that each is given.
    pub(crate) fn deadlines(&self) -> impl Iterator<Item = (&Step, u64)> {
        self.steps.iter().filter(|step| step.is_busy()).map(|step| match step.state() {
            Stage::Draining if !step.is_evicted => (step, self.plan().drain_ms()),
            _ => (step, self.plan().upgrade_ms()),
        })
    }
}

impl State {
    pub(in crate::state) fn advance(&mut self, advance: &Advance, effects: &mut Effects) {
        let course = |rollout: &Rollout| (rollout.state, rollout.retreat.is_some());
        for _ in 0..ROUNDS {
            let moves = self.moves(advance, self.time().uptime_us);
            if moves.is_empty() {
                return;
            }
            let decided_on = course(self.latest());
            for next in moves {
                if course(self.latest()) == decided_on {
                    self.make(next, effects);
                }
            }
        }
    }

    fn make(&mut self, next: Move, effects: &mut Effects) {
        match next {
            Move::Take(place) => self.take(place, effects),
            Move::Ask(place) => self.ask(place, effects),
            Move::Evict(place) => {
                let serial = self.next_number();
                let step = self.step_at(place);
                (step.is_evicted, step.serial) = (true, serial);
                let worker = step.name.clone();
                self.evict_tasks(&worker, effects);
                let id = self.latest().id.clone();
                effects.audit.add(AuditRecord { id, worker, ..deed("evict", "", "") });
            }
            Move::Abandon(place) => self.abandon(place, effects),
            Move::GiveUpOn(place) => self.give_up_on(place, effects),
            Move::Pass(place, stage, reason) => self.step_at(place).end(stage, reason),
            Move::Promote(place) => {
                let waiting = self.latest_mut().steps.iter_mut();
                let waiting = waiting.filter(|step| step.state() == Stage::Waiting);
                waiting.for_each(|step| step.wave = step.wave.max(1));
                self.step_at(place).wave = 0;
            }
            Move::Soak => {
                let end_us = self.time().uptime_us + self.latest().plan().soak_ms() * 1000;
                self.latest_mut().soaks_until_us = Some(end_us);
            }
            Move::Begin(wave) => {
                let rollout = self.latest_mut();
                (rollout.wave, rollout.soaks_until_us) = (wave, None);
                self.audit_turn("rollout-wave", "", &format!("wave {wave}"), effects);
            }
            Move::Retreat(reason) => self.retreat(reason, effects),
            Move::Halt(reason) => self.halt(reason, effects),
            Move::End => self.finish(effects),
            Move::Note(note) => self.latest_mut().note = note,
        }
    }

    pub(super) fn step_at(&mut self, place: usize) -> &mut Step {
        &mut self.latest_mut().steps[place]
    }

    pub(super) fn worker_at(&mut self, number: u32) -> &mut Worker {
        self.records.workers.get_mut(&number).expect("a step forgets a worker that is removed")
    }

    pub(super) fn is_empty(&self, worker: u32) -> bool {
        self.index.loads[worker as usize].jobs.is_empty()
    }

    fn take(&mut self, place: usize, effects: &mut Effects) {
        let rollout = self.latest();
        let (part, step) = (rollout.part(), &rollout.steps[place]);
        let (number, running) = (step.worker, self.records.workers[&step.worker].version_of(part));
        self.audit_turn("rollout-take", &step.name, running, effects);
        if rollout.is_advancing() && !step.is_touched {
            self.step_at(place).from = running.into();
        }
        self.latest_mut().soaks_until_us = None;
        self.worker_at(number).upgrading |= part.needs_drain();
        if !part.needs_drain() || self.is_empty(number) {
            return self.ask(place, effects);
        }
        let serial = self.next_number();
        let step = self.step_at(place);
        (step.state, step.serial, step.is_evicted) = (Stage::Draining.into(), serial, false);
        effects.orders.push((number, Order::Software));
    }

    /// Tells the step's worker which version to run. The check is written for the new one alone.
    pub(super) fn ask(&mut self, place: usize, effects: &mut Effects) {
        let (rollout, step) = (self.latest(), &self.latest().steps[place]);
        let (version, check) = match rollout.retreat {
            None => (rollout.target().into(), rollout.plan().check.clone()),
            Some(_) => (step.from.clone(), Vec::new()),
        };
        let serial = self.want(step.worker, rollout.part(), version, check, effects);
        let step = self.step_at(place);
        (step.state, step.serial, step.is_touched) = (Stage::Upgrading.into(), serial, true);
    }

    /// Not for a host that has been asked, and has yet to answer.
    pub(super) fn abandon(&mut self, place: usize, effects: &mut Effects) {
        let (rollout, step) = (self.latest(), &self.latest().steps[place]);
        let (part, number, was) = (rollout.part(), step.worker, step.state());
        let is_there = self.records.workers[&number].version_of(part) == rollout.target();
        let stage =
            if is_there && rollout.retreat.is_some() { Stage::Done } else { Stage::Waiting };
        self.step_at(place).set_state(stage);
        match was {
            Stage::Draining => {
                self.worker_at(number).upgrading = false;
                effects.orders.push((number, Order::Software));
            }
            _ => self.withdraw(number, part, effects),
        }
    }

    fn give_up_on(&mut self, place: usize, effects: &mut Effects) {
        let rollout = self.latest();
        let (part, Step { worker, name, .. }) = (rollout.part(), rollout.steps[place].clone());
        let allowed = std::time::Duration::from_millis(rollout.plan().upgrade_ms());
        if !part.needs_drain() {
            self.withdraw(worker, part, effects);
            return self.fail_step(
                place,
                &format!("it did not answer within {allowed:?}"),
                effects,
            );
        }
        self.step_at(place).end(Stage::Failed, &format!("it did not come back within {allowed:?}"));
        let reason = format!(
            "{name} did not come back within {allowed:?}; power-cycle it, or run `mayfly node remove {name}` and then `mayfly rollout resume`"
        );
        self.halt(reason, effects);
    }

    pub(super) fn fail_step(&mut self, place: usize, failure: &str, effects: &mut Effects) {
        self.step_at(place).end(Stage::Failed, failure);
        let (rollout, name) = (self.latest(), &self.latest().steps[place].name);
        if rollout.is_advancing() {
            self.retreat(format!("{name} failed the gate: {failure}"), effects);
        } else if rollout.is_under_way() && rollout.part().needs_drain() {
            // The next host might fare no better. A guest kernel's failure takes no worker away.
            let reason =
                format!("{name} could not go back: {failure}; `mayfly rollout resume` tries again");
            self.halt(reason, effects);
        }
    }
}

impl Step {
    pub(super) fn end(&mut self, stage: Stage, reason: &str) {
        (self.state, self.reason) = (stage.into(), reason.into());
    }
}
