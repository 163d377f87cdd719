//! Rollouts.

mod gate;

use mayfly_proto::fleet::Wanted;
use mayfly_proto::public::RolloutPlan;
use mayfly_proto::public::rollout::State as Phase;
use mayfly_proto::types::Part;

use super::{Effects, State};
use crate::format::{Records, Rollout, Worker};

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
        !matches!(self.state(), Phase::Done | Phase::RolledBack | Phase::Cancelled)
    }

    /// It is under way, and has not turned back.
    fn is_advancing(&self) -> bool {
        self.is_under_way() && self.retreat.is_none()
    }
}

impl Worker {
    fn version_of(&self, part: Part) -> &str {
        self.info.as_ref().map_or("", |info| info.version_of(part))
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
}

impl State {
    /// For each revocation.
    pub(super) fn revoked(&mut self, effects: &mut Effects) {
        effects.software_changed = true;
    }
}
