//! What became of each chore, and which failures the manual allows.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::time::Instant;

use anyhow::{Error, Result};
use mayfly_client::Code;
use mayfly_proto::types::Outcome;

use super::chores::{AskedAgain, Chore, ForkFailed, SandboxLost};
use super::mischief::Outage;
use super::note;
use crate::heard::WentWrong;
use crate::measure::Measure;
use crate::samples::Samples;

#[derive(Default)]
pub struct Tally {
    right: BTreeMap<Chore, u32>,
    /// By reason.
    allowed: BTreeMap<&'static str, u32>,
    wrong: u32,
    lost: u32,
    times: Samples,
}

impl Tally {
    /// A chore with no outcome never ended. `outages` are those that it met.
    pub fn add(
        &mut self,
        chore: Chore,
        outcome: Option<Result<()>>,
        outages: &[Outage],
        time: Range<Instant>,
    ) {
        self.times.add(time.end - time.start);
        let (count, complaint) = match outcome {
            Some(Ok(())) => return *self.right.entry(chore).or_default() += 1,
            Some(Err(error)) => {
                if let Some(reason) = outages.iter().find_map(|one| excuse(chore, &error, one)) {
                    return *self.allowed.entry(reason).or_default() += 1;
                }
                (&mut self.wrong, format!("is WRONG: {error:#}"))
            }
            None => (&mut self.lost, "is LOST".into()),
        };
        *count += 1;
        let [began, ended] = [time.start, time.end].map(|moment| moment.elapsed().as_secs());
        note(format_args!("{chore:?}, from {began} s ago to {ended} s ago, {complaint}"));
    }

    pub fn chores(&self) -> u32 {
        self.right.values().chain(self.allowed.values()).sum::<u32>() + self.wrong + self.lost
    }

    pub fn measures(&self) -> Vec<Measure> {
        let mut measures = vec![
            Measure::new("chores/all", self.chores().into()),
            Measure::new("chores/lost", self.lost.into()).at_most(0.0),
            Measure::new("chores/wrong", self.wrong.into()).at_most(0.0),
        ];
        measures.extend(Chore::MIX.iter().map(|(chore, _)| {
            let count = self.right.get(chore).copied().unwrap_or(0);
            Measure::new(format!("chores/right/{chore:?}").to_lowercase(), count.into())
                .at_least(1.0)
        }));
        measures.extend(self.allowed.iter().map(|(reason, &count)| {
            Measure::new(format!("chores/allowed/{reason}"), count.into())
        }));
        measures.extend([50.0, 99.0].map(|at| Measure::percentile("chores", &self.times, at)));
        measures.push(Measure::slowest("chores", &self.times));
        measures
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self { allowed, wrong, lost, .. } = self;
        write!(out, "{} chores, {wrong} wrong, {lost} lost, allowed {allowed:?}", self.chores())
    }
}

/// A task whose inputs were given ahead has none, as the fleet must run it again.
fn excuse(chore: Chore, error: &Error, outage: &Outage) -> Option<&'static str> {
    let (worker, was_lost) = (&outage.worker, outage.outlasted_grace());
    let ended = error.downcast_ref().map(|WentWrong { result, .. }| result);
    // No fault of the fleet may look like the command's own doing.
    if ended.is_some_and(|result| result.exit.as_ref().is_some_and(|exit| exit.exit_code.is_some()))
    {
        return None;
    }
    let is_infra_error = ended.is_some_and(|result| {
        let outcome = result.exit.as_ref().map(|exit| exit.outcome());
        outcome == Some(Outcome::InfraError) && result.worker == *worker
    });
    let is_output_gone = matches!(
        error.downcast_ref(),
        Some(mayfly_client::Error::Refused { code: Code::DataLoss, message, .. })
            if message.contains(worker)
    );
    // A call gives up before the fleet does, so the chore's kill may end it as `cancelled`.
    let is_out_of_reach = matches!(
        error.downcast_ref(),
        Some(mayfly_client::Error::Refused { code: Code::FailedPrecondition, message, .. })
            if message.starts_with(worker) && message.ends_with("is unreachable")
    );
    let is_sandbox_lost =
        is_out_of_reach || error.downcast_ref().is_some_and(|SandboxLost(on)| on == worker);
    let is_fork = error.downcast_ref().is_some_and(|ForkFailed(on)| on == worker);
    let was_asked_again = error.downcast_ref().is_some_and(|AskedAgain(why)| why.contains(worker));
    match chore {
        Chore::Run | Chore::Egress if was_lost && is_infra_error => Some("task-on-lost-worker"),
        Chore::Run | Chore::Egress if was_lost && is_output_gone => Some("output-on-lost-worker"),
        Chore::Egress if outage.was_killed && is_infra_error => Some("egress-cut-by-restart"),
        Chore::Sandbox if was_lost && was_asked_again => Some("start-asked-again"),
        Chore::Sandbox if was_lost && is_sandbox_lost => Some("sandbox-on-lost-worker"),
        Chore::Sandbox if (was_lost || outage.was_killed) && is_fork => Some("fork-cut-short"),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use mayfly_proto::types::{Exit, RunResult};

    use super::super::fleet::WORKER_GRACE;
    use super::*;
    use crate::heard::Heard;

    #[test]
    fn only_an_infra_error_of_a_streamed_task_on_the_worker_that_was_lost_is_allowed() {
        let is_allowed = |chore, outcome, worker: &str, length| {
            let exit = Some(Exit::because(outcome, ""));
            let result = RunResult { exit, worker: worker.into(), ..RunResult::default() };
            let error = Heard { result, ..Heard::default() }.require_printed(b"").unwrap_err();
            let now = Instant::now();
            let outage = Outage { worker: "a".into(), was_killed: true, time: now..now + length };
            excuse(chore, &error.into(), &outage).is_some()
        };
        assert!(is_allowed(Chore::Run, Outcome::InfraError, "a", WORKER_GRACE));
        assert!(!is_allowed(Chore::Submit, Outcome::InfraError, "a", WORKER_GRACE));
        assert!(!is_allowed(Chore::Run, Outcome::Crashed, "a", WORKER_GRACE));
        assert!(!is_allowed(Chore::Run, Outcome::InfraError, "b", WORKER_GRACE));
        assert!(!is_allowed(Chore::Run, Outcome::InfraError, "a", Duration::from_secs(1)));
    }

    #[test]
    fn a_sandboxs_call_may_fail_only_if_its_own_worker_was_lost() {
        let asked_again = AskedAgain("its worker, worker-0, stopped answering".into());
        let message = "worker-0, which runs s, is unreachable".into();
        let refused =
            mayfly_client::Error::Refused { code: Code::FailedPrecondition, message, shape: None };
        for error in [asked_again.into(), Error::from(refused).context("at the pause")] {
            let is_allowed = |worker: &str, length| {
                let (worker, now) = (worker.into(), Instant::now());
                let outage = Outage { worker, was_killed: false, time: now..now + length };
                excuse(Chore::Sandbox, &error, &outage).is_some()
            };
            assert!(is_allowed("worker-0", WORKER_GRACE));
            assert!(!is_allowed("worker-1", WORKER_GRACE));
            assert!(!is_allowed("worker-0", Duration::from_secs(1)));
        }
    }

    #[test]
    fn wrong_output_is_not_allowed_even_from_a_sandbox_that_was_then_lost() {
        let result = RunResult { exit: Some(Exit::with_code(0)), ..RunResult::default() };
        let error = Heard { result, ..Heard::default() }.require_printed(b"more").unwrap_err();
        let (error, now) = (Error::from(error).context(SandboxLost("a".into())), Instant::now());
        let outage = Outage { worker: "a".into(), was_killed: true, time: now..now + WORKER_GRACE };
        assert_eq!(excuse(Chore::Sandbox, &error, &outage), None);
    }
}
