//! Rollouts in the public API's terms.

use mayfly_proto::public::steer_rollout_request::Action;
use mayfly_proto::public::{self, AuditRecord, RolloutPlan, RolloutStep, SteerRolloutRequest};
use tonic::Status;

use super::deed;
use crate::format::{Rollout, StartRollout, Step};
use crate::state::State;

impl State {
    /// With no id, the latest.
    pub fn rollout(&self, id: &str) -> Result<&Rollout, Status> {
        let found = self.records.rollouts.iter().rfind(|one| id.is_empty() || one.id == id);
        found.ok_or_else(|| match id {
            "" => Status::not_found("there has been no rollout; `mayfly rollout start` begins one"),
            _ => Status::not_found(format!("there is no rollout {id:.64?}")),
        })
    }

    /// The plan must have its defaults.
    pub fn dry_run(&self, plan: RolloutPlan) -> Result<public::Rollout, Status> {
        self.draft(plan).map(|draft| draft.view())
    }

    pub(in crate::state) fn start_deed(StartRollout { id, plan }: &StartRollout) -> AuditRecord {
        let detail = plan.as_ref().map(|plan| format!("{} {}", plan.part().name(), plan.version));
        AuditRecord { id: id.clone(), ..deed("start-rollout", "", &detail.unwrap_or_default()) }
    }

    pub(in crate::state) fn steer_deed(request: &SteerRolloutRequest) -> AuditRecord {
        let action = match request.action() {
            Action::Pause => "pause-rollout",
            Action::Resume => "resume-rollout",
            Action::RollBack => "roll-back-rollout",
            Action::Cancel => "cancel-rollout",
        };
        AuditRecord { id: request.id.clone(), ..deed(action, "", "") }
    }
}

impl Rollout {
    pub fn view(&self) -> public::Rollout {
        let reasons = self.retreat.iter().chain([&self.note]).filter(|text| !text.is_empty());
        let step = |step: &Step| RolloutStep {
            worker: step.name.clone(),
            domain: step.domain.clone(),
            wave: step.wave,
            from: step.from.clone(),
            state: step.state,
            reason: step.reason.clone(),
        };
        let mut steps = Vec::from_iter(self.steps.iter().map(step));
        // A canary may have been replaced.
        steps.sort_by_key(|step| step.wave);
        public::Rollout {
            id: self.id.clone(),
            plan: self.plan.clone(),
            state: self.state,
            reason: Vec::from_iter(reasons.map(String::as_str)).join("; "),
            steps,
            max_unavailable: self.max_unavailable,
            before: Some(self.before.unwrap_or_default()),
            after: Some(self.after.unwrap_or_default()),
            sandboxes_to_reboot: self.sandboxes_to_reboot,
            started_unix_ms: self.started_unix_ms,
            ended_unix_ms: self.ended_unix_ms,
            regions: Vec::new(),
        }
    }
}
