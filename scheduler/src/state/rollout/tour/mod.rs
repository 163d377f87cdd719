//! A tour is a rollout across regions. The home keeps it, and each of its legs is an ordinary rollout
//! in one region. A leg is asked for only while every leg before it is done, and a rollback takes the
//! legs in reverse.
//!
//! This only decides. The home's gateway runs each leg's [`Errand`], and logs what came of it.

use mayfly_proto::public::steer_rollout_request::Action;
use mayfly_proto::public::{AuditRecord, SteerRolloutRequest};
use mayfly_proto::regions::Errand;
use tonic::Status;

use super::{Phase, deed, is_final, keep_latest};
use crate::format::tour_change::Change;
use crate::format::{Leg, LegNews, StartRollout, Tour, TourChange};
use crate::state::{Effects, State, reused_key};

impl Leg {
    pub fn has_ended(&self) -> bool {
        is_final(self.state())
    }

    fn is_undone(&self) -> bool {
        matches!(self.state(), Phase::RolledBack | Phase::Cancelled)
    }
}

impl Tour {
    /// The place of the leg that it waits for, or that has stopped it.
    pub fn current(&self) -> Option<usize> {
        let mut legs = self.legs.iter();
        match self.is_retreating {
            true => legs.rposition(|leg| leg.is_asked && !leg.is_undone()),
            false => legs.position(|leg| leg.state() != Phase::Done),
        }
    }

    pub fn phase(&self) -> Phase {
        let (moving, arrived) = match self.is_retreating {
            true => (Phase::RollingBack, Phase::RolledBack),
            false => (Phase::Running, Phase::Done),
        };
        let leg = match self.current() {
            _ if self.is_cancelled => return Phase::Cancelled,
            Some(place) => &self.legs[place],
            None => return arrived,
        };
        match leg.state() {
            state if leg.is_undone() => state,
            _ if !leg.refusal.is_empty() => Phase::Halted,
            Phase::Halted | Phase::Paused if leg.order.is_none() => leg.state(),
            _ if self.is_paused => Phase::Paused,
            Phase::RollingBack => Phase::RollingBack,
            _ => moving,
        }
    }

    pub fn is_under_way(&self) -> bool {
        !is_final(self.phase())
    }

    /// Legs that are done are asked about too, since an operator may roll one back in its region.
    pub fn errand(&self, leg: &Leg) -> Option<Errand> {
        let may_start = leg.state() == Phase::Planned && self.phase() == Phase::Running;
        (leg.is_asked && (leg.order.is_some() || self.is_under_way())).then(|| Errand {
            tour: self.id.clone(),
            plan: self.plan.clone().filter(|_| may_start),
            dry_run: false,
            order: leg.order,
        })
    }

    fn steer(&mut self, action: Action, is_latest: bool) -> Result<(), &'static str> {
        match (action, self.phase()) {
            (Action::Cancel, Phase::Cancelled)
            | (Action::Resume, Phase::Done | Phase::RolledBack) => return Ok(()),
            (_, Phase::Cancelled) => return Err("has been cancelled; start another"),
            (Action::RollBack, _) if is_latest => self.is_retreating = true,
            (Action::RollBack, _) => {
                return Err("is not the latest; start a rollout to the version that you want");
            }
            (_, Phase::Done | Phase::RolledBack) => return Err("has ended"),
            (Action::Cancel, _) => self.is_cancelled = true,
            (Action::Pause | Action::Resume, _) => {}
        }
        (self.is_paused, self.turns) = (action == Action::Pause, self.turns + 1);
        // The region may not have turned back yet.
        let order = match action {
            Action::Resume if self.is_retreating => Action::RollBack,
            action => action,
        };
        let current = self.current();
        for (place, leg) in self.legs.iter_mut().enumerate().filter(|(_, leg)| leg.is_asked) {
            if Some(place) == current || !leg.has_ended() {
                leg.set_order(order);
                leg.refusal.clear();
            }
        }
        Ok(())
    }

    /// Moves on to the next leg if it is due, and returns its region.
    fn settle(&mut self, unix_ms: u64) -> Option<String> {
        match self.is_under_way() {
            true => self.ended_unix_ms = 0,
            false if self.ended_unix_ms == 0 => self.ended_unix_ms = unix_ms,
            false => {}
        }
        let (phase, place) = (self.phase(), self.current()?);
        let leg = &mut self.legs[place];
        match phase {
            Phase::Running if !leg.is_asked => leg.is_asked = true,
            Phase::RollingBack if leg.state() == Phase::Done && leg.order.is_none() => {
                leg.set_order(Action::RollBack);
            }
            _ => return None,
        }
        Some(leg.region.clone())
    }
}

impl State {
    /// With no id, the latest.
    pub fn tour(&self, id: &str) -> Result<&Tour, Status> {
        let found = self.records.tours.iter().rfind(|one| id.is_empty() || one.id == id);
        found.ok_or_else(|| Status::not_found(format!("there is no rollout {id:.64?}")))
    }

    pub fn refuse_second_tour(&self) -> Result<(), Status> {
        match self.records.tours.last().filter(|tour| tour.is_under_way()) {
            Some(Tour { id, .. }) => Err(Status::failed_precondition(format!(
                "a rollout across regions is under way ({id}); let it finish, or run \
                 `mayfly rollout cancel`"
            ))),
            None => Ok(()),
        }
    }

    pub(in crate::state) fn change_tour(
        &mut self,
        TourChange { change }: TourChange,
        effects: &mut Effects,
    ) -> Result<(), Status> {
        match change.expect("the log holds a change from a newer release; upgrade this scheduler") {
            Change::Start(tour) => self.start_tour(tour)?,
            Change::Steer(request) => self.steer_tour(&request)?,
            Change::Hear(news) => self.hear_of_leg(news),
            Change::CallOff(id) if self.rollout(&id).is_ok() => {}
            Change::CallOff(id) => keep_latest(&mut self.records.called_off, id),
        }
        let now = self.time().unix_ms;
        if let Some(tour) = self.records.tours.last_mut()
            && let Some(region) = tour.settle(now)
        {
            let record = deed("rollout-reaches-region", "", &region);
            effects.audit.add(AuditRecord { id: tour.id.clone(), ..record });
        }
        Ok(())
    }

    fn start_tour(&mut self, tour: Tour) -> Result<(), Status> {
        if let Ok(known) = self.tour(&tour.id) {
            return if known.plan == tour.plan { Ok(()) } else { Err(reused_key()) };
        }
        self.refuse_second_tour()?;
        let started_unix_ms = self.time().unix_ms;
        keep_latest(&mut self.records.tours, Tour { started_unix_ms, ..tour });
        Ok(())
    }

    fn steer_tour(&mut self, request: &SteerRolloutRequest) -> Result<(), Status> {
        let id = self.tour(&request.id)?.id.clone();
        let mut newest_first = self.records.tours.iter_mut().rev().enumerate();
        let (age, tour) = newest_first.find(|(_, tour)| tour.id == id).expect("it was just found");
        let steered = tour.steer(request.action(), age == 0);
        steered.map_err(|why| Status::failed_precondition(format!("rollout {id} {why}")))
    }

    /// It counts only if nothing has changed since its errand set out.
    fn hear_of_leg(&mut self, LegNews { tour, turns, before, after }: LegNews) {
        let tours = self.records.tours.iter_mut();
        let mut legs =
            tours.filter(|one| one.id == tour && one.turns == turns).flat_map(|one| &mut one.legs);
        if let Some(leg) = legs.find(|leg| Some(&**leg) == before.as_ref()) {
            *leg = after.unwrap_or_default();
        }
    }

    /// After a restore, since it may have been cancelled since the backup.
    pub(in crate::state) fn pause_tour(&mut self) {
        if let Some(tour) = self.records.tours.last_mut().filter(|tour| tour.is_under_way()) {
            tour.is_paused = true;
        }
    }

    pub(in crate::state) fn tour_deed(change: &TourChange) -> Option<AuditRecord> {
        match change.change.as_ref()? {
            Change::Start(Tour { id, plan, legs, .. }) => {
                let record = Self::start_deed(&StartRollout { id: id.clone(), plan: plan.clone() });
                let regions = Vec::from_iter(legs.iter().map(|leg| &*leg.region)).join(", ");
                Some(AuditRecord { detail: format!("{} in {regions}", record.detail), ..record })
            }
            Change::Steer(request) => Some(Self::steer_deed(request)),
            Change::Hear(_) | Change::CallOff(_) => None,
        }
    }
}

#[cfg(test)]
mod tests;
