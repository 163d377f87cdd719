//! Starting, watching and steering rollouts.

mod leg;
mod tour;

use mayfly_proto::limits::{Invalid, MAX_NAME_BYTES, require};
use mayfly_proto::public::rollout_plan::MaxUnavailable;
use mayfly_proto::public::steer_rollout_request::Action;
use mayfly_proto::public::{
    Rollout, RolloutPlan, RolloutRequest, StartRolloutRequest, SteerRolloutRequest,
};
use mayfly_proto::software::check_version;
use mayfly_proto::types::{Command, Part};
use mayfly_proto::wish::REGION_HEADER;
use mayfly_scheduler::format::command::Op;
use mayfly_scheduler::format::tour_change::Change;
use mayfly_scheduler::format::{StartRollout, TourChange};
use tonic::metadata::MetadataMap;
use tonic::{Code, Request, Status};

pub use self::tour::lead_tours;
use crate::Gateway;
use crate::auth::Caller;
use crate::regions::route::unsent;

/// What the id of a rollout across regions starts with.
const TOUR: char = 't';
const DEFAULT_PERCENT: u32 = 10;
const DEFAULT_SPREAD: &str = "zone";
const DEFAULT_SOAK_MS: u64 = 30_000;
const DEFAULT_DRAIN_MS: u64 = 900_000;
const DEFAULT_UPGRADE_MS: u64 = 900_000;
const DEFAULT_TOLERANCE: u32 = 10;
const LONGEST_DAYS: u64 = 7;
/// The state holds a copy for each worker that is being upgraded.
const MAX_CHECK_BYTES: usize = 4096;

/// Fills in the defaults and checks the limits.
fn resolved(mut plan: RolloutPlan) -> Result<RolloutPlan, Invalid> {
    require(Part::try_from(plan.part).is_ok(), || {
        "a rollout changes the guest kernel, the host kernel or Firecracker".into()
    })?;
    check_version(&plan.version)?;
    let is_sound =
        match plan.max_unavailable.get_or_insert(MaxUnavailable::Percent(DEFAULT_PERCENT)) {
            MaxUnavailable::Workers(count) => *count > 0,
            MaxUnavailable::Percent(percent) => (1..=100).contains(percent),
        };
    require(is_sound, || {
        "the most that may be unavailable is at least 1 worker, or 1% to 100%".into()
    })?;
    if plan.spread_by.is_empty() {
        DEFAULT_SPREAD.clone_into(&mut plan.spread_by);
    }
    let is_key = plan.spread_by.len() < MAX_NAME_BYTES
        && plan.spread_by.bytes().all(|byte| byte.is_ascii_graphic() && byte != b'=');
    require(is_key, || {
        format!("{:.64?} is not a label's key, as `zone` is of `zone=a`", plan.spread_by)
    })?;
    for (what, ms, default, least_s) in [
        ("a soak", &mut plan.soak_ms, DEFAULT_SOAK_MS, 0),
        ("a drain", &mut plan.drain_ms, DEFAULT_DRAIN_MS, 0),
        ("an upgrade's timeout", &mut plan.upgrade_ms, DEFAULT_UPGRADE_MS, 1),
    ] {
        let range = least_s * 1000..=LONGEST_DAYS * 86_400_000;
        require(range.contains(ms.get_or_insert(default)), || {
            format!("{what} is from {least_s} s to {LONGEST_DAYS} days")
        })?;
    }
    require(*plan.tolerance.get_or_insert(DEFAULT_TOLERANCE) <= 1000, || {
        "the tolerance is from 0% to 100%".into()
    })?;
    if !plan.check.is_empty() {
        let bytes: usize = plan.check.iter().map(|argument| argument.len() + 1).sum();
        require(bytes <= MAX_CHECK_BYTES, || {
            format!("a check has at most {MAX_CHECK_BYTES} bytes")
        })?;
        Command { argv: plan.check.clone(), ..Command::default() }.resolved()?;
    }
    Ok(plan)
}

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

#[cfg(test)]
mod tests {
    use super::*;

    fn plan() -> RolloutPlan {
        RolloutPlan { version: "6.12.1-cloud-amd64".into(), ..RolloutPlan::default() }
    }

    #[test]
    fn what_is_missing_takes_its_default_and_a_zero_is_kept() {
        let filled = RolloutPlan {
            max_unavailable: Some(MaxUnavailable::Percent(10)),
            spread_by: "zone".into(),
            soak_ms: Some(30_000),
            drain_ms: Some(900_000),
            upgrade_ms: Some(900_000),
            tolerance: Some(10),
            ..plan()
        };
        assert_eq!(resolved(plan()).unwrap(), filled);
        let hasty =
            RolloutPlan { soak_ms: Some(0), drain_ms: Some(0), tolerance: Some(0), ..filled };
        assert_eq!(resolved(hasty.clone()).unwrap(), hasty);
    }

    #[test]
    fn a_plan_past_its_limits_is_refused() {
        let most = |most| RolloutPlan { max_unavailable: Some(most), ..plan() };
        for (plan, complaint) in [
            (RolloutPlan { part: 3, ..plan() }, "a rollout changes"),
            (RolloutPlan { version: "../x".into(), ..plan() }, "not a version"),
            (most(MaxUnavailable::Workers(0)), "at least 1 worker"),
            (most(MaxUnavailable::Percent(0)), "1% to 100%"),
            (most(MaxUnavailable::Percent(101)), "1% to 100%"),
            (RolloutPlan { spread_by: "zone=a".into(), ..plan() }, "label's key"),
            (RolloutPlan { soak_ms: Some(u64::MAX), ..plan() }, "a soak is"),
            (RolloutPlan { drain_ms: Some(u64::MAX), ..plan() }, "a drain is"),
            (RolloutPlan { upgrade_ms: Some(999), ..plan() }, "timeout is from 1 s"),
            (RolloutPlan { tolerance: Some(1001), ..plan() }, "tolerance"),
            (RolloutPlan { check: vec![String::new()], ..plan() }, "empty"),
            (RolloutPlan { check: vec!["x".repeat(4096)], ..plan() }, "4096 bytes"),
        ] {
            let refusal = resolved(plan).unwrap_err().0;
            assert!(refusal.contains(complaint), "{refusal}");
        }
    }
}
