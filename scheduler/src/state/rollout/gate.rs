//! Whether upgraded workers fail more of their attempts than the others do.

use mayfly_proto::public::rollout::Tally;
use mayfly_proto::types::{Outcome, Part, RunResult};

use crate::state::State;
use crate::state::jobs::DECLINED;

/// The count from before a rollout is halved at this, so that it tells of the recent past.
const RECENT_ATTEMPTS: u64 = 2000;

fn count(tally: &mut Tally, outcome: Outcome) {
    tally.ended += 1;
    tally.crashed += u64::from(outcome == Outcome::Crashed);
    tally.infra_errors += u64::from(outcome == Outcome::InfraError);
}

impl State {
    /// For each attempt that ends on a worker.
    pub(in crate::state) fn tally(&mut self, worker: u32, result: &RunResult) {
        let worker = &self.records.workers[&worker];
        let is_declined = result.exit.as_ref().is_some_and(|exit| exit.reason == DECLINED);
        // Neither that nor a drain's eviction says anything of a version.
        if self.records.format < 3 || is_declined || worker.upgrading {
            return;
        }
        let outcome = result.exit.as_ref().map_or(Outcome::InfraError, |exit| exit.outcome());
        let recent = self.records.recent_attempts.get_or_insert_default();
        count(recent, outcome);
        if recent.ended >= RECENT_ATTEMPTS {
            let Tally { ended, crashed, infra_errors } = *recent;
            *recent =
                Tally { ended: ended / 2, crashed: crashed / 2, infra_errors: infra_errors / 2 };
        }
        let rollout = self.records.rollouts.last_mut();
        let Some(rollout) = rollout.filter(|rollout| rollout.is_advancing()) else { return };
        let version = match rollout.part() {
            Part::GuestKernel => &result.kernel,
            part => worker.version_of(part),
        };
        let is_new = version == rollout.target();
        let tally = if is_new { &mut rollout.after } else { &mut rollout.before };
        count(tally.get_or_insert_default(), outcome);
    }
}
