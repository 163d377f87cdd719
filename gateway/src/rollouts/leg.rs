//! This region's part in a rollout across regions, as the home asks for it.

use mayfly_proto::public::rollout::State as Phase;
use mayfly_proto::public::steer_rollout_request::Action;
use mayfly_proto::public::{Rollout, RolloutPlan, SteerRolloutRequest};
use mayfly_proto::regions::{Errand, Outcome};
use mayfly_scheduler::format::StartRollout;
use mayfly_scheduler::format::command::Op;
use mayfly_scheduler::format::tour_change::Change;
use tonic::{Code, Status};

use super::plan::resolved;
use super::tour_op;
use crate::Gateway;

impl Gateway {
    /// The same tour always gives the same id, which is why no leg starts twice.
    pub(super) fn leg_id(&self, tour: &str) -> String {
        let stem = tour.split('-').next().unwrap_or_default();
        self.scheduler
            .state()
            .qualify(format!("r{}", stem.strip_prefix(super::TOUR).unwrap_or(stem)))
    }

    /// An error is worth another try. A refusal needs an operator.
    pub async fn run_errand(&self, errand: Errand) -> Result<Outcome, Status> {
        self.scheduler.barrier().await?;
        let id = self.leg_id(&errand.tour);
        let carried_out = match errand.plan.clone() {
            Some(plan) if errand.dry_run => self.try_plan(resolved(plan)?).map(Some),
            _ => self.obey(&id, errand).await.map(|()| self.leg(&id)),
        };
        match carried_out {
            Ok(rollout) => Ok(Outcome { rollout, refusal: String::new() }),
            Err(status) if status.code() == Code::FailedPrecondition => {
                Ok(Outcome { rollout: self.leg(&id), refusal: status.message().into() })
            }
            Err(status) => Err(status),
        }
    }

    fn leg(&self, id: &str) -> Option<Rollout> {
        let is_called_off = self.scheduler.state().records.called_off.iter().any(|one| one == id);
        let called_off = || Rollout { state: Phase::Cancelled.into(), ..Rollout::default() };
        self.rollout(id).ok().or_else(|| is_called_off.then(called_off))
    }

    fn try_plan(&self, plan: RolloutPlan) -> Result<Rollout, Status> {
        let state = self.scheduler.state();
        if !state.is_home() && state.records.package(&plan.version).is_none() {
            return Err(Status::unavailable("the package has yet to be copied there"));
        }
        state.dry_run(plan)
    }

    async fn obey(&self, id: &str, errand: Errand) -> Result<(), Status> {
        let order = errand.order.map(|_| errand.order());
        if self.leg(id).is_none() {
            if matches!(order, Some(Action::Cancel | Action::RollBack)) {
                // An errand that would start it may still be on its way.
                self.scheduler.propose("", tour_op(Change::CallOff(id.into()))).await?;
            } else if let Some(plan) = errand.plan {
                let plan = resolved(plan)?;
                // So that waiting logs nothing. The obstacle may be this very leg, started meanwhile.
                self.try_plan(plan.clone()).or_else(|refusal| self.leg(id).ok_or(refusal))?;
                let start = StartRollout { id: id.into(), plan: Some(plan) };
                self.scheduler.propose("", Op::StartRollout(start)).await?;
            }
        }
        let is_due = |action: &Action| {
            let state = self.scheduler.state();
            state.rollout(id).is_ok_and(|rollout| {
                rollout.is_under_way()
                    || *action == Action::RollBack && rollout.state() == Phase::Done
            })
        };
        if let Some(action) = order.filter(is_due) {
            let steer = SteerRolloutRequest { id: id.into(), action: action.into() };
            self.scheduler.propose("", Op::SteerRollout(steer)).await?;
        }
        Ok(())
    }
}
