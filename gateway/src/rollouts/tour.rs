//! At the home: taking a rollout from region to region, and showing all of it.

use std::time::Duration;

use futures_util::future::join_all;
use mayfly_proto::limits::require;
use mayfly_proto::net::MAX_FLEET_MESSAGE;
use mayfly_proto::public::rollout::State as Phase;
use mayfly_proto::public::{RegionRollout, Rollout, RolloutPlan};
use mayfly_proto::regions::neighbour_client::NeighbourClient;
use mayfly_proto::regions::{Errand, Outcome};
use mayfly_scheduler::format::tour_change::Change;
use mayfly_scheduler::format::{Leg, LegNews, Tour};
use tokio::time::{sleep, timeout};
use tonic::{Code, Status};

use super::tour_op;
use crate::Gateway;
use crate::auth::Caller;

const ROUND_INTERVAL: Duration = Duration::from_millis(500);
const VISIT_LIMIT: Duration = Duration::from_secs(5);

/// Any replica could do it, and two may at once. The leader alone does, to spare the regions.
pub async fn lead_tours(gateway: Gateway) {
    loop {
        sleep(ROUND_INTERVAL).await;
        let has_errands = |tour: &Tour| tour.legs.iter().any(|leg| tour.errand(leg).is_some());
        let is_due = gateway.scheduler.state().records.tours.iter().any(has_errands);
        if is_due && gateway.scheduler.is_leader() && gateway.scheduler.barrier().await.is_ok() {
            gateway.run_errands().await;
        }
    }
}

/// What the log should say of the leg, unless the visit has to be repeated.
fn after_visit(leg: &Leg, visit: Result<Outcome, Status>) -> Option<Leg> {
    let halted =
        |refusal: &str| Leg { refusal: format!("{refusal:.1000}"), order: None, ..leg.clone() };
    match visit {
        Ok(Outcome { rollout: Some(Rollout { state, .. }), refusal }) if refusal.is_empty() => {
            Some(Leg { state, order: None, ..leg.clone() })
        }
        Ok(Outcome { refusal, .. }) if !refusal.is_empty() => Some(halted(&refusal)),
        Ok(_) if leg.state() == Phase::Planned || leg.has_ended() && leg.order.is_none() => None,
        Ok(_) => Some(halted("the region no longer knows this rollout")),
        Err(status) if status.code() == Code::NotFound => Some(halted("it has been removed")),
        Err(_) => None,
    }
}

impl Gateway {
    async fn call_on(&self, region: &str, errand: Errand) -> Result<Outcome, Status> {
        let visit = async {
            if region == self.scheduler.state().region() {
                return self.run_errand(errand).await;
            }
            let there = NeighbourClient::new(self.regions.link(region).await?);
            Ok(there.max_decoding_message_size(MAX_FLEET_MESSAGE).visit(errand).await?.into_inner())
        };
        timeout(VISIT_LIMIT, visit).await.map_err(|_| Status::unavailable("it does not answer"))?
    }

    pub(super) async fn run_errands(&self) {
        let tours = self.scheduler.state().records.tours.clone();
        let mut visits = Vec::new();
        for tour in &tours {
            visits.extend(tour.legs.iter().map(|leg| self.advance_leg(tour, leg)));
        }
        join_all(visits).await;
    }

    async fn advance_leg(&self, tour: &Tour, leg: &Leg) {
        let Some(errand) = tour.errand(leg) else { return };
        let after = after_visit(leg, self.call_on(&leg.region, errand).await);
        if after.as_ref().is_some_and(|after| after != leg) {
            let before = Some(leg.clone());
            let news = LegNews { tour: tour.id.clone(), turns: tour.turns, before, after };
            let _heard_again_next_round =
                self.scheduler.propose("", tour_op(Change::Hear(news))).await;
        }
    }

    /// The plan must have its defaults. A region that can't be asked now is waited for in its turn.
    pub(super) async fn start_tour(
        &self,
        caller: &Caller,
        id: String,
        plan: RolloutPlan,
        regions: Vec<String>,
        dry_run: bool,
    ) -> Result<Rollout, Status> {
        for (place, region) in regions.iter().enumerate() {
            self.scheduler.state().listed_region(region)?;
            require(!regions[..place].contains(region), || format!("{region} is named twice"))?;
        }
        let legs = regions.into_iter().map(|region| Leg { region, ..Leg::default() }).collect();
        let tour = Tour { id, plan: Some(plan.clone()), legs, ..Tour::default() };
        let is_known = || self.scheduler.state().tour(&tour.id).is_ok();
        if dry_run || !is_known() {
            let planned = self.check_tour(&tour, &plan).await;
            // The obstacle may be this very request, delivered twice.
            if dry_run || planned.is_err() && !is_known() {
                return planned;
            }
        }
        self.scheduler.propose(&caller.key, tour_op(Change::Start(tour.clone()))).await?;
        self.tour(&tour.id).await
    }

    async fn check_tour(&self, tour: &Tour, plan: &RolloutPlan) -> Result<Rollout, Status> {
        self.scheduler.state().refuse_second_tour()?;
        self.scheduler.state().check_package(plan)?;
        let mut regions = Vec::new();
        for (part, refusal) in join_all(tour.legs.iter().map(|leg| self.show_leg(tour, leg))).await
        {
            if !refusal.is_empty() {
                return Err(Status::failed_precondition(format!("in {}: {refusal}", part.region)));
            }
            regions.push(part);
        }
        Ok(Rollout { plan: tour.plan.clone(), regions, ..Rollout::default() })
    }

    /// As its region has it now, or would run it. With that region's objection, if any.
    async fn show_leg(&self, tour: &Tour, leg: &Leg) -> (RegionRollout, String) {
        let look = Errand { tour: tour.id.clone(), ..Errand::default() };
        let mut visit = self.call_on(&leg.region, look.clone()).await;
        let is_absent = visit.as_ref().is_ok_and(|outcome| outcome.rollout.is_none());
        if is_absent && leg.state() == Phase::Planned && tour.is_under_way() {
            let trial = Errand { plan: tour.plan.clone(), dry_run: true, ..look };
            visit = self.call_on(&leg.region, trial).await;
        }
        let (rollout, refusal, reason) = match visit {
            Ok(Outcome { rollout, refusal }) => (rollout, refusal.clone(), refusal),
            Err(status) => (None, String::new(), status.message().into()),
        };
        let last_known = Rollout { state: leg.state, reason, ..Rollout::default() };
        let rollout = Rollout { plan: tour.plan.clone(), ..rollout.unwrap_or(last_known) };
        (RegionRollout { region: leg.region.clone(), rollout: Some(rollout) }, refusal)
    }

    pub(super) async fn tour(&self, id: &str) -> Result<Rollout, Status> {
        let tour = self.scheduler.state().tour(id)?.clone();
        let shown = join_all(tour.legs.iter().map(|leg| self.show_leg(&tour, leg))).await;
        let regions = Vec::from_iter(shown.into_iter().map(|(part, _)| part));
        let current = tour.current().map(|place| {
            let (leg, shown) = (&tour.legs[place], regions[place].rollout.iter());
            let mut reasons = [&leg.refusal].into_iter().chain(shown.map(|shown| &shown.reason));
            let reason = reasons.find(|reason| !reason.is_empty());
            reason.map_or(format!("at {}", leg.region), |why| format!("at {}: {why}", leg.region))
        });
        let unheard = tour.legs.iter().filter(|leg| leg.order.is_some());
        let unheard = unheard.map(|leg| format!("{} has yet to be told", leg.region));
        Ok(Rollout {
            state: tour.phase().into(),
            reason: Vec::from_iter(current.into_iter().chain(unheard)).join("; "),
            started_unix_ms: tour.started_unix_ms,
            ended_unix_ms: tour.ended_unix_ms,
            id: tour.id,
            plan: tour.plan,
            regions,
            ..Rollout::default()
        })
    }
}
