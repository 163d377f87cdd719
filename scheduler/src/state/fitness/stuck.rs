//! Work that was admitted, and that no worker could now start.

use mayfly_proto::types::Spec;

use super::Host;
use crate::format::command::Op;
use crate::format::{Batch, Single, Stop};
use crate::state::State;

impl Single {
    /// How the fleet ends its wait.
    pub(crate) fn give_up(&self, stop: Stop) -> Op {
        if self.is_resuming { Op::GiveUpResuming(stop) } else { Op::Stop(stop) }
    }
}

impl State {
    /// Why waiting work could not start even on an idle fleet.
    fn why_stuck(&self, tenant: &str, spec: &Spec, host: Host) -> Option<String> {
        self.check_storage(tenant)
            .and_then(|()| self.check_runnable(tenant, spec, host, self.time().unix_ms))
            .err()
            .map(|status| status.message().into())
    }

    fn why_single_is_stuck(&self, single: &Single) -> Option<String> {
        let kernel = self.records.saved_kernel(single);
        let (host, _) = self.plan_start(single, kernel, self.time().unix_ms);
        self.why_stuck(&single.tenant, single.spec(), host)
    }

    pub(in crate::state) fn why_batch_is_stuck(&self, batch: &Batch) -> Option<String> {
        self.why_stuck(
            &batch.tenant,
            batch.spec(batch.queue().next().filter(|_| batch.cancel.is_none())?),
            batch.host(),
        )
    }

    /// Cancellations for what is stuck, and has not moved for `patience_us`.
    pub(crate) fn give_up_on_stuck(&self, patience_us: u64) -> Vec<Op> {
        let (mut ops, before_us) = (Vec::new(), self.time().uptime_us.saturating_sub(patience_us));
        for (id, single) in self.waiting_moves().filter(|(_, one)| one.queued_us() < before_us) {
            let reason = self.why_single_is_stuck(single);
            ops.extend(reason.map(|reason| single.give_up(Stop { id: id.clone(), reason })));
        }
        for account in self.index.accounts.values() {
            for lane in account.lanes.values() {
                let singles = lane.values().map(|id| (id, &self.records.singles[id]));
                let mut old = singles.filter(|(_, one)| one.queued_us() < before_us).peekable();
                if let Some(reason) = old.peek().and_then(|(_, one)| self.why_single_is_stuck(one))
                {
                    let stop = |id: &String| Stop { id: id.clone(), reason: reason.clone() };
                    ops.extend(old.map(|(id, single)| single.give_up(stop(id))));
                }
            }
            let batches =
                account.unfinished_batches.iter().map(|number| &self.records.batches[number]);
            for batch in
                batches.filter(|batch| batch.active_us < before_us && batch.running.is_empty())
            {
                ops.extend(
                    self.why_batch_is_stuck(batch)
                        .map(|reason| Op::CancelBatch(Stop { id: batch.id.clone(), reason })),
                );
            }
        }
        ops
    }
}
