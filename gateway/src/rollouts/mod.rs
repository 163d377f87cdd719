//! Starting, watching and steering rollouts.

mod leg;
mod plan;
mod tour;

use mayfly_proto::limits::require;
use mayfly_proto::public::steer_rollout_request::Action;
use mayfly_proto::public::{Rollout, RolloutRequest, StartRolloutRequest, SteerRolloutRequest};
use mayfly_proto::wish::REGION_HEADER;
use mayfly_scheduler::format::command::Op;
use mayfly_scheduler::format::tour_change::Change;
use mayfly_scheduler::format::{StartRollout, TourChange};
use tonic::metadata::MetadataMap;
use tonic::{Code, Request, Status};

use self::plan::resolved;
pub use self::tour::lead_tours;
use crate::Gateway;
use crate::auth::Caller;
use crate::regions::route::unsent;

/// What the id of a rollout across regions starts with.
const TOUR: char = 't';

fn tour_op(change: Change) -> Op {
    Op::ChangeTour(TourChange { change: Some(change) })
}

impl Gateway {
    /// One of this region's own. With no id, the latest.
    pub fn rollout(&self, id: &str) -> Result<Rollout, Status> {
        Ok(self.scheduler.state().rollout(id)?.view())
    }

    /// Whether a call that names no rollout and no regions is about more than this region.
    fn spans_regions(&self, metadata: &MetadataMap) -> bool {
        self.scheduler.state().has_regions() && !metadata.contains_key(REGION_HEADER)
    }

    pub async fn start_rollout(
        &self,
        caller: &Caller,
        request: Request<StartRolloutRequest>,
    ) -> Result<Rollout, Status> {
        let (metadata, _, mut request) = request.into_parts();
        if request.regions.is_empty() && self.spans_regions(&metadata) {
            request.regions = self.scheduler.state().region_names();
        }
        let is_local =
            request.regions.is_empty() || request.regions == [self.scheduler.state().region()];
        if !is_local && let Some(mut home) = self.home_for(&metadata).await? {
            return Ok(home.start_rollout(request).await?.into_inner());
        }
        let StartRolloutRequest { idempotency_key, plan, dry_run, regions, .. } = request;
        let plan = resolved(plan.unwrap_or_default())?;
        if !is_local {
            let id = self.id_for(TOUR, caller, &idempotency_key)?;
            return self.start_tour(caller, id, plan, regions, dry_run).await;
        }
        let id = self.id_for('r', caller, &idempotency_key)?;
        if dry_run {
            let state = self.scheduler.state();
            return state.require_format(3).and_then(|()| state.dry_run(plan));
        }
        let start = StartRollout { id: id.clone(), plan: Some(plan) };
        self.scheduler.propose(&caller.key, Op::StartRollout(start)).await?;
        self.rollout(&id)
    }

    pub async fn get_rollout(&self, metadata: &MetadataMap, id: &str) -> Result<Rollout, Status> {
        let at_holder = async || match self.holder_for(id, metadata).await? {
            Some(mut holder) => {
                Ok(holder.get_rollout(RolloutRequest { id: id.into() }).await?.into_inner())
            }
            None if id.is_empty() || id.starts_with(TOUR) => self.tour(id).await,
            None => self.rollout(id),
        };
        if !id.is_empty() {
            return at_holder().await;
        }
        let own = self.rollout(id);
        if !self.spans_regions(metadata) {
            return own;
        }
        let is_under_way = self.scheduler.state().records.rollout_under_way().is_some();
        let is_later = |tour: &Rollout| {
            own.iter().all(|own| {
                own.id == self.leg_id(&tour.id) || own.started_unix_ms < tour.started_unix_ms
            })
        };
        match at_holder().await {
            Ok(tour) if tour.id.starts_with(TOUR) && is_later(&tour) => Ok(tour),
            // One that has ended here may be older than the one that the caller means.
            Err(status) if status.code() != Code::NotFound && !is_under_way => {
                let (region, cause) =
                    (self.scheduler.state().region().to_owned(), status.message());
                let advice =
                    format!("{cause}; for this region's own rollout, pass --region {region}");
                Err(unsent(Status::new(status.code(), advice)))
            }
            _ => own,
        }
    }

    pub async fn steer_rollout(
        &self,
        caller: &Caller,
        request: Request<SteerRolloutRequest>,
    ) -> Result<Rollout, Status> {
        let (metadata, _, mut steer) = request.into_parts();
        require(Action::try_from(steer.action).is_ok(), || {
            "a rollout is paused, resumed, rolled back or cancelled".into()
        })?;
        if steer.id.is_empty() {
            // So that it can't reach a rollout that starts meanwhile.
            steer.id = self.get_rollout(&metadata, "").await?.id;
        }
        let id = steer.id.clone();
        if let Some(mut holder) = self.holder_for(&id, &metadata).await? {
            return Ok(holder.steer_rollout(steer).await?.into_inner());
        }
        if !id.starts_with(TOUR) {
            self.scheduler.state().rollout(&id)?;
            self.scheduler.propose(&caller.key, Op::SteerRollout(steer)).await?;
            return self.rollout(&id);
        }
        self.scheduler.state().tour(&id)?;
        self.scheduler.propose(&caller.key, tour_op(Change::Steer(steer))).await?;
        self.run_errands().await;
        self.tour(&id).await
    }
}
