//! What a rollout does next. Nothing here changes the state.

use std::collections::BTreeSet;

use super::gate::Proof;
use super::{Stage, name_some};
use crate::format::{Advance, Records, Rollout, Step, Worker};
use crate::state::State;

/// Each number of type `usize` is the place of a step.
pub(super) enum Move {
    Take(usize),
    /// Its worker is empty.
    Ask(usize),
    Evict(usize),
    /// It is put back among those that have not begun.
    Abandon(usize),
    /// Its worker has been silent for too long.
    GiveUpOn(usize),
    /// It ends without being taken.
    Pass(usize, Stage, &'static str),
    /// It becomes the canary.
    Promote(usize),
    Soak,
    Begin(u32),
    Retreat(String),
    Halt(String),
    End,
    Note(String),
}

/// A step that is still to be taken.
type Due<'a> = (usize, &'a Worker);

struct Look<'a> {
    state: &'a State,
    records: &'a Records,
    rollout: &'a Rollout,
    absent: BTreeSet<u32>,
    overdue: BTreeSet<u64>,
    now_us: u64,
}

/// How the fleet stands against `max_unavailable`.
struct Budget<'a> {
    /// With the cause of each.
    out: Vec<(&'a Worker, &'static str)>,
    /// How many more may be taken at all, and how many of those from among the serving.
    any: usize,
    serving: usize,
}

impl State {
    /// Whether logging this would change anything.
    pub(crate) fn would_advance(&self, advance: &Advance, now_us: u64) -> bool {
        !self.moves(advance, now_us).is_empty()
    }

    pub(super) fn moves(&self, advance: &Advance, now_us: u64) -> Vec<Move> {
        let Some(rollout) = self.records.rollout_under_way() else { return Vec::new() };
        let absent = advance.absent.iter().copied().collect();
        let overdue = advance.overdue.iter().copied().collect();
        Look { state: self, records: &self.records, rollout, absent, overdue, now_us }.moves()
    }
}

impl Records {
    /// Why workers can't go back, if the version that some of them had has been revoked.
    pub(super) fn bar_to_return(&self, rollout: &Rollout) -> Option<String> {
        let touched =
            rollout.steps.iter().filter(|step| step.is_touched || self.has_changed(rollout, step));
        let mut barred = (touched.filter(|step| step.state() != Stage::RolledBack))
            .filter_map(|step| Some((step, self.revocation(rollout.part(), &step.from)?)))
            .peekable();
        let why = barred.peek()?.1.explanation();
        Some(format!(
            "{} can't go back, as {why}",
            name_some(barred, |(step, _)| step.name.clone())
        ))
    }
}

impl<'a> Look<'a> {
    fn moves(&self) -> Vec<Move> {
        let rollout = self.rollout;
        if let Some(reason) = rollout.objection(Proof::AtAnyTime).filter(|_| rollout.is_advancing())
        {
            return vec![Move::Retreat(reason)];
        }
        let tended = Vec::from_iter(self.busy().filter_map(|(place, step)| self.tend(place, step)));
        if !tended.is_empty() || !rollout.is_moving() {
            return tended;
        }
        let mut moves = self.press_on();
        moves.retain(|next| !matches!(next, Move::Note(note) if *note == rollout.note));
        moves
    }

    fn steps(&self) -> impl Iterator<Item = (usize, &'a Step)> + use<'a> {
        self.rollout.steps.iter().enumerate().filter(|(_, step)| step.worker != 0)
    }

    fn busy(&self) -> impl Iterator<Item = (usize, &'a Step)> + use<'a> {
        self.steps().filter(|(_, step)| step.is_busy())
    }

    fn worker(&self, step: &Step) -> &'a Worker {
        &self.records.workers[&step.worker]
    }

    fn is_absent(&self, place: usize) -> bool {
        self.absent.contains(&self.rollout.steps[place].worker)
    }

    /// For a step that has begun.
    fn tend(&self, place: usize, step: &Step) -> Option<Move> {
        let (is_lost, is_overdue) = (self.worker(step).lost, self.overdue.contains(&step.serial));
        if step.state() == Stage::Upgrading {
            // A host that reboots is expected to be lost for a while.
            return match is_lost && !self.rollout.part().needs_drain() {
                true => Some(Move::Abandon(place)),
                false => is_overdue.then_some(Move::GiveUpOn(place)),
            };
        }
        let is_wanted =
            self.rollout.is_advancing() || self.records.must_go_back(self.rollout, step);
        if is_lost || !is_wanted {
            Some(Move::Abandon(place))
        } else if self.state.is_empty(step.worker) {
            (!self.is_absent(place)).then_some(Move::Ask(place))
        } else if step.is_evicted {
            is_overdue.then(|| {
                Move::Halt(format!(
                    "{0} has not stopped its work; `mayfly node drain {0} --deadline 1s` ends it, files and all, before `mayfly rollout resume`",
                    step.name
                ))
            })
        } else {
            is_overdue.then_some(Move::Evict(place))
        }
    }

    fn is_due(&self, step: &Step) -> bool {
        match step.state() {
            Stage::Draining | Stage::Upgrading | Stage::Failed => false,
            _ if !self.rollout.is_advancing() => self.records.must_go_back(self.rollout, step),
            stage => stage == Stage::Waiting && step.wave <= self.rollout.wave,
        }
    }

    fn press_on(&self) -> Vec<Move> {
        let due = self.steps().filter(|(_, step)| self.is_due(step));
        let (lost, due): (Vec<_>, Vec<_>) =
            due.map(|(place, step)| (place, self.worker(step))).partition(|(_, one)| one.lost);
        let passed = Vec::from_iter(due.iter().filter_map(|&due| self.pass(due)));
        if !passed.is_empty() {
            passed
        } else if !due.is_empty() || self.busy().next().is_some() {
            self.take(&due)
        } else if self.rollout.is_advancing() {
            vec![self.after_wave()]
        } else {
            vec![self.after_rollback(&lost)]
        }
    }

    /// For a worker that has changed since the plan was made.
    fn pass(&self, (place, worker): Due) -> Option<Move> {
        let (part, step) = (self.rollout.part(), &self.rollout.steps[place]);
        let is_there = worker.version_of(part) == self.rollout.target()
            && !(part.needs_drain() && worker.upgrading);
        let (stage, reason) = match (is_there, step.is_touched) {
            _ if !self.rollout.is_advancing() => return None,
            (true, true) => (Stage::Done, ""),
            (true, false) => (Stage::Skipped, "it runs that version already"),
            (false, _) if worker.can_change(part) => return None,
            (false, _) => (Stage::Skipped, "its release or its configuration no longer allows it"),
        };
        Some(Move::Pass(place, stage, reason))
    }

    fn budget(&self) -> Budget<'a> {
        let (mut out, mut fleet, mut taken) = (Vec::new(), 0, 0);
        for (number, worker) in self.records.workers.iter().filter(|(_, one)| one.info.is_some()) {
            fleet += 1;
            taken += usize::from(worker.upgrading);
            let cause = match () {
                () if worker.quarantined => "quarantined",
                () if worker.lost => "lost",
                () if worker.upgrading && self.state.is_given_up(*number) => {
                    "failed its upgrade; uncordon or remove it"
                }
                () if worker.upgrading => "upgrading",
                () if worker.cordoned => "cordoned",
                () if self.absent.contains(number) => "unreachable",
                () => continue,
            };
            out.push((worker, cause));
        }
        // Only the first few are named, and these need nobody's help.
        out.sort_by_key(|&(_, cause)| cause == "upgrading");
        let most = self.rollout.max_unavailable as usize;
        // One worker always serves, unless it is the only one.
        let serving = most.min(fleet.max(2) - 1).saturating_sub(out.len());
        Budget { out, any: most.saturating_sub(taken), serving }
    }

    /// Takes as many as it may, or says whom it waits for.
    fn take(&self, due: &[Due]) -> Vec<Move> {
        let most = self.rollout.max_unavailable as usize;
        let room = most.saturating_sub(self.busy().count());
        let (absent, present): (Vec<Due>, Vec<Due>) =
            due.iter().partition(|(place, _)| self.is_absent(*place));
        let mut budget = (self.rollout.part().needs_drain() && room > 0 && !present.is_empty())
            .then(|| self.budget());
        let allowed = present
            .iter()
            .filter(|(_, worker)| budget.as_mut().is_none_or(|left| left.spend(worker)));
        let taken = Vec::from_iter(allowed.take(room).map(|&(place, _)| Move::Take(place)));
        if !taken.is_empty() {
            return taken;
        }
        let note = match budget {
            Some(Budget { out, .. }) if out.len() < most => {
                format!("{}, as the last worker in service is never taken", waiting_for(out))
            }
            Some(Budget { out, .. }) => {
                format!("{}, as at most {most} may be out of service", waiting_for(out))
            }
            None => {
                let busy = self.busy().map(|(_, step)| {
                    let is_draining = step.state() == Stage::Draining;
                    (self.worker(step), if is_draining { "draining" } else { "upgrading" })
                });
                waiting_for(busy.chain(absent.iter().map(|&(_, worker)| (worker, "unreachable"))))
            }
        };
        vec![Move::Note(note)]
    }

    fn after_wave(&self) -> Move {
        let (rollout, stage) = (self.rollout, |stage| {
            self.steps().filter(move |(_, step): &(usize, &Step)| step.state() == stage)
        });
        // No wave begins until a canary has passed its gate and lived through its soak.
        if rollout.wave == 0 && stage(Stage::Done).all(|(_, step)| self.worker(step).lost) {
            let waiting = stage(Stage::Waiting).map(|(place, step)| (place, self.worker(step)));
            let able = waiting.filter(|(_, worker)| !worker.lost);
            if let Some((place, _)) = able.min_by_key(|(_, worker)| !worker.is_serving()) {
                return Move::Promote(place);
            }
            let silent = stage(Stage::Failed).map(|(_, step)| (self.worker(step), "upgrading"));
            let away = stage(Stage::Waiting).map(|(_, step)| (self.worker(step), "lost"));
            let mut awaited = silent.chain(away).peekable();
            return if awaited.peek().is_some() {
                Move::Note(waiting_for(awaited))
            } else {
                Move::End
            };
        }
        match rollout.soaks_until_us {
            None => Move::Soak,
            Some(end_us) if self.now_us < end_us && rollout.wave == 0 => {
                Move::Note("the canary is soaking".into())
            }
            Some(end_us) if self.now_us < end_us => {
                Move::Note(format!("wave {} is soaking", rollout.wave))
            }
            Some(_) => {
                let waves = stage(Stage::Waiting).map(|(_, step)| step.wave);
                let next = waves.filter(|&wave| wave > rollout.wave).min();
                let onward = next.map_or(Move::End, Move::Begin);
                rollout.objection(Proof::AfterSoak).map_or(onward, Move::Retreat)
            }
        }
    }

    fn after_rollback(&self, lost: &[Due]) -> Move {
        let (records, rollout) = (self.records, self.rollout);
        // A guest kernel catches up by itself, but a host needs a drain, and so a rollout.
        if rollout.part().needs_drain() && !lost.is_empty() {
            return Move::Note(waiting_for(lost.iter().map(|&(_, worker)| (worker, "lost"))));
        }
        let failed = rollout.steps.iter().filter(|step| step.state() == Stage::Failed);
        let stuck =
            failed.filter(|step| records.must_go_back(rollout, step) && !records.awaits(step));
        let stuck = name_some(stuck, |step| step.name.clone());
        if !stuck.is_empty() {
            return Move::Halt(format!(
                "{stuck} could not go back; `mayfly rollout resume` tries again"
            ));
        }
        let is_idle =
            lost.is_empty() && rollout.steps.iter().all(|one| one.state() != Stage::RolledBack);
        match records.bar_to_return(rollout).filter(|_| is_idle) {
            Some(bar) => Move::Halt(format!(
                "{bar}; run `mayfly rollout cancel`, and roll out another version"
            )),
            None => Move::End,
        }
    }
}

impl Budget<'_> {
    fn spend(&mut self, worker: &Worker) -> bool {
        if worker.upgrading {
            return true;
        }
        // A cordoned worker is out already, but may be uncordoned while it is taken.
        let serving = self.serving.checked_sub(worker.is_serving().into());
        let left = self.any.checked_sub(1).zip(serving);
        left.map(|left| (self.any, self.serving) = left).is_some()
    }
}

fn waiting_for<'a>(workers: impl IntoIterator<Item = (&'a Worker, &'static str)>) -> String {
    format!("waiting for {}", name_some(workers, |(one, cause)| format!("{} ({cause})", one.name)))
}
