//! Carrying out a placement, which is checked again since the leader chose it on an older state.

use super::nodes::restored;
use super::{Effects, Host, JobId, Order, State};
use crate::format::{Placement, Single, Try};

impl State {
    pub(super) fn place(&mut self, placement: Placement, effects: &mut Effects) {
        let Placement { worker, single, batch, index } = placement;
        let id =
            if single.is_empty() { JobId::Batched(batch, index) } else { JobId::Single(single) };
        let Some(job) = self.records.job(&id) else { return };
        let account = &self.index.accounts[job.tenant];
        let allowed = job.single.is_some_and(Single::is_moving)
            || self.records.tenants[job.tenant].has_room(account.vms, account.used, job.spec);
        let (host, rebooted) = job.single.map_or((Host::Any, None), |single| {
            self.plan_start(single, self.records.saved_kernel(single), self.time().unix_ms)
        });
        let is_fit = |info| host.admits(info) && self.records.bars(info, host).next().is_none();
        if job.latest.worker != 0
            || !self.records.info(worker).is_some_and(is_fit)
            || !allowed
            || job.spec.egress.is_some() && !self.records.has_egress_on(worker)
            || !self.room_on(worker).is_some_and(|room| job.spec.resources().fits_in(room))
        {
            return;
        }
        // A batch's queue has one order, so a task that must not start ends when its turn comes.
        if let JobId::Batched(number, index) = id
            && job.spec.forbids_repeating()
            && self.records.batches[&number].restored
        {
            return self.withdraw_batched(number, index, restored(), effects);
        }
        let latest = Try {
            number: job.latest.number.max(self.records.attempt_floor) + 1,
            count: job.latest.count + 1,
            worker,
            placed_us: self.time().uptime_us,
            ..Try::default()
        };
        let started = match &id {
            JobId::Single(single) => self.start_single(single, latest, rebooted, effects),
            JobId::Batched(batch, index) => self.start_batched(*batch, *index, latest),
        };
        if let Some(job) = self.records.placed(&id).filter(|_| started) {
            self.index.occupy(id.clone(), &job);
            self.audit_start(&id, &job, effects);
            self.chronicle_placement(&id, &job, effects);
            effects.orders.push((worker, Order::Assign(id)));
        }
    }
}
