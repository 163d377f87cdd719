//! Whether upgraded workers fail more of their attempts than the others do.

use mayfly_proto::public::rollout::Tally;
use mayfly_proto::types::{Outcome, Part, RunResult};

use crate::format::Rollout;
use crate::state::State;
use crate::state::jobs::DECLINED;

/// The count from before a rollout is halved at this, so that it tells of the recent past.
const RECENT_ATTEMPTS: u64 = 2000;
/// Fewer failures prove nothing, however few the attempts.
const FEWEST_FAILURES: u64 = 8;
/// A baseline with fewer attempts is filled up with good ones, or an idle past would excuse anything.
const SHORTEST_BASELINE: u64 = 100;
const MILLION: u128 = 1_000_000;

/// How many standard errors make a difference count.
#[derive(Clone, Copy)]
pub(super) enum Proof {
    AfterSoak = 3,
    /// This question is asked several times a second, which gives chance many tries.
    AtAnyTime = 5,
}

fn failures(tally: Tally) -> u64 {
    tally.crashed + tally.infra_errors
}

/// A one-sided test of two proportions, in parts per million. `tolerance` is in a thousand.
fn is_worse(before: Tally, after: Tally, tolerance: u32, proof: Proof) -> bool {
    if failures(after) < FEWEST_FAILURES {
        return false;
    }
    let [old, new] = [before.ended.max(SHORTEST_BASELINE), after.ended].map(u128::from);
    let [old_bad, new_bad] = [before, after].map(|tally| u128::from(failures(tally)) * MILLION);
    let excess = (new_bad / new).saturating_sub(old_bad / old + u128::from(tolerance) * 1000);
    let pooled = (old_bad + new_bad) / (old + new);
    let spread = pooled * (MILLION - pooled);
    excess.pow(2) > (proof as u128).pow(2) * (spread / old + spread / new)
}

impl Rollout {
    /// Why the gate is shut, if it is.
    pub(super) fn objection(&self, proof: Proof) -> Option<String> {
        let [before, after] = [self.before, self.after].map(Option::unwrap_or_default);
        is_worse(before, after, self.plan().tolerance(), proof).then(|| {
            let [before, after] =
                [before, after].map(|tally| format!("{} of {}", failures(tally), tally.ended));
            format!(
                "the gate failed: {after} attempts on {} crashed or met an infrastructure error, against {before} without it",
                self.target()
            )
        })
    }
}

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
        // Neither that nor what a drain or an operator ends says anything of a version.
        if !self.has_rollouts()
            || is_declined
            || worker.upgrading
            || worker.cordoned
            || worker.quarantined
        {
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_rise_that_is_past_both_the_tolerance_and_chance_counts() {
        let tally = |(crashed, ended)| Tally { ended, crashed, infra_errors: 0 };
        for (before, after, verdicts) in [
            ((0, 1000), (0, 0), [false; 2]),
            ((0, 1000), (7, 7), [false; 2]),
            ((0, 1000), (8, 8), [true; 2]),
            ((0, 0), (10, 20), [true; 2]),
            ((200, 1000), (25, 100), [false; 2]),
            ((200, 1000), (38, 100), [true, false]),
            ((200, 1000), (60, 100), [true; 2]),
            ((1000, 1000), (100, 100), [false; 2]),
            ((0, 1 << 40), (9 << 30, 1000 << 30), [false; 2]),
            ((0, 1 << 40), (11 << 30, 1000 << 30), [true; 2]),
        ] {
            let judge = |proof| is_worse(tally(before), tally(after), 10, proof);
            let judged = [Proof::AfterSoak, Proof::AtAnyTime].map(judge);
            assert_eq!(judged, verdicts, "{after:?} against {before:?}");
        }
    }
}
