//! Rollouts, which change one part of the workers' software: a canary first, and then waves.
//!
//! ```text
//! running ─► done            a step:  waiting ─► draining ─► upgrading ─► done, or rolled back
//!    │        │                          ▲          │ lost       │ it fails, or is silent
//!    ▼        ▼                          └──────────┘            ▼
//! rolling back ─► rolled back                                  failed
//! ```
//!
//! Either direction may pause, halt or be cancelled. A guest kernel needs no drain.
//!
//! The leader has the clocks and the sessions. A few times a second it asks `decide` what they call
//! for, and logs them only if that is something. Every replica then decides again, so the budget is
//! judged by the state in which a worker is taken.
//!
//! A worker that has been told to change its host returns to service only by answering, whatever
//! becomes of the rollout: until then it may reboot at any moment.

mod advance;
mod decide;
mod gate;
mod plan;
mod steer;
mod tour;
mod views;
mod wants;

use mayfly_proto::fleet::Wanted;
use mayfly_proto::public::rollout::State as Phase;
use mayfly_proto::public::rollout_step::State as Stage;
use mayfly_proto::public::{AuditRecord, RolloutPlan};
use mayfly_proto::types::Part;

use super::deeds::deed;
use super::{Effects, State};
use crate::format::{Records, Rollout, Step, Worker};

/// Of the workers that one message names.
const MOST_NAMED: usize = 8;
const ROLLOUTS_KEPT: usize = 8;

fn is_final(phase: Phase) -> bool {
    matches!(phase, Phase::Done | Phase::RolledBack | Phase::Cancelled)
}

fn keep_latest<T>(kept: &mut Vec<T>, newest: T) {
    kept.drain(..kept.len().saturating_sub(ROLLOUTS_KEPT - 1));
    kept.push(newest);
}

impl Rollout {
    pub fn plan(&self) -> &RolloutPlan {
        self.plan.as_ref().expect("a rollout starts with its plan")
    }

    pub fn part(&self) -> Part {
        self.plan().part()
    }

    pub fn target(&self) -> &str {
        &self.plan().version
    }

    pub fn is_under_way(&self) -> bool {
        !is_final(self.state())
    }

    /// It is under way, and has not turned back.
    fn is_advancing(&self) -> bool {
        self.is_under_way() && self.retreat.is_none()
    }

    /// It may take more workers.
    fn is_moving(&self) -> bool {
        matches!(self.state(), Phase::Running | Phase::RollingBack)
    }
}

impl Step {
    fn is_busy(&self) -> bool {
        matches!(self.state(), Stage::Draining | Stage::Upgrading)
    }
}

impl Worker {
    fn version_of(&self, part: Part) -> &str {
        self.info.as_ref().map_or("", |info| info.version_of(part))
    }

    fn can_change(&self, part: Part) -> bool {
        self.info.as_ref().is_some_and(|info| info.upgradable.contains(&part.into()))
    }

    pub(super) fn is_serving(&self) -> bool {
        !(self.cordoned || self.lost || self.upgrading)
    }
}

impl Records {
    pub fn rollout_under_way(&self) -> Option<&Rollout> {
        self.rollouts.last().filter(|rollout| rollout.is_under_way())
    }

    /// What a rollout is bringing to the workers, unless it has turned back.
    pub fn rollout_target(&self) -> Option<(Part, &str)> {
        let rollout = self.rollouts.last().filter(|rollout| rollout.is_advancing())?;
        Some((rollout.part(), rollout.target()))
    }

    /// Whether a worker is to run this version, or may have to go back to it.
    pub fn needs_package(&self, version: &str) -> bool {
        let is_named = |rollout: &Rollout| {
            rollout.target() == version || rollout.steps.iter().any(|step| step.from == version)
        };
        let mut wanted = self.workers.values().flat_map(|worker| &worker.wanted);
        self.rollout_under_way().is_some_and(is_named)
            || wanted.any(|wanted: &Wanted| wanted.version == version)
    }

    /// Whether the rollout has changed the step's worker, or has left it half-way.
    fn has_changed(&self, rollout: &Rollout, step: &Step) -> bool {
        let worker = self.workers.get(&step.worker).filter(|worker| !worker.quarantined);
        let Some(worker) = worker.filter(|_| step.from != rollout.target()) else { return false };
        worker.version_of(rollout.part()) == rollout.target()
            || rollout.part().needs_drain() && step.is_touched && worker.upgrading
    }

    /// Whether a rollback has work to do on the step's worker.
    fn must_go_back(&self, rollout: &Rollout, step: &Step) -> bool {
        self.has_changed(rollout, step) && self.revocation(rollout.part(), &step.from).is_none()
    }

    /// Whether the step's worker has yet to answer.
    fn awaits(&self, step: &Step) -> bool {
        let mut wanted = self.workers.get(&step.worker).into_iter().flat_map(|one| &one.wanted);
        wanted.any(|wanted| wanted.serial == step.serial)
    }
}

impl State {
    fn latest(&self) -> &Rollout {
        self.records.rollouts.last().expect("only a rollout leads here")
    }

    fn latest_mut(&mut self) -> &mut Rollout {
        self.records.rollouts.last_mut().expect("only a rollout leads here")
    }

    /// The place of a worker's step in the latest rollout.
    fn step_of(&self, number: u32) -> Option<usize> {
        let place = self.records.workers.get(&number)?.step as usize;
        (self.records.rollouts.last()?.steps.get(place)?.worker == number).then_some(place)
    }

    /// The actions' names are stored, so they never change.
    fn audit_turn(&self, action: &str, worker: &str, detail: &str, effects: &mut Effects) {
        let (id, worker) = (self.latest().id.clone(), worker.into());
        effects.audit.add(AuditRecord { id, worker, ..deed(action, "", detail) });
    }
}

/// The first few, and a count of the rest.
fn name_some<T>(all: impl IntoIterator<Item = T>, name: impl Fn(T) -> String) -> String {
    let mut all = all.into_iter();
    let named = Vec::from_iter(all.by_ref().take(MOST_NAMED).map(name)).join(", ");
    match all.count() {
        0 => named,
        more => format!("{named} and {more} more"),
    }
}
