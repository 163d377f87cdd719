//! What an entry has done to jobs, for metrics and traces. Nothing here changes the state.

use mayfly_proto::id::task_of_batch;
use mayfly_proto::types::{Exit, RunResult};
use mayfly_telemetry::trace::{Ending, Trace};

use super::jobs::Job;
use super::{Effects, JobId, State};
use crate::format::Single;

/// As [`Exit::tally_name`] spells them.
pub const OUTCOMES: [&str; 8] =
    ["exited", "failed", "signaled", "timeout", "oom", "crashed", "cancelled", "infra_error"];

/// Says whether the job of an id is traced.
pub type Sampler = fn(&str) -> Option<Trace>;

#[derive(Default)]
pub struct Chronicle {
    /// Ended, by outcome, like the next two.
    pub tasks: [u64; 8],
    pub sandboxes: [u64; 8],
    pub attempts: [u64; 8],
    /// From admission or a resume to the first placement.
    pub waits_us: Vec<u64>,
    /// Of tasks, each with whether its VM came from a pool.
    pub starts_us: Vec<(u64, bool)>,
    pub steps: Vec<Step>,
}

/// A stretch of a traced job's life, which ends with this entry.
pub struct Step {
    pub trace: Trace,
    pub since_us: u64,
    pub kind: StepKind,
}

pub enum StepKind {
    Placed { attempt: u32, worker: String },
    Tried { attempt: u32, worker: String, ending: Ending },
    Finished { id: String, tenant: String, is_task: bool, attempts: u32, ending: Ending },
}

fn outcome(result: &RunResult) -> usize {
    let name = result.exit.as_ref().map_or("infra_error", Exit::tally_name);
    OUTCOMES.iter().position(|known| *known == name).expect("all are listed")
}

fn ending(result: &RunResult) -> Ending {
    result.exit.as_ref().unwrap_or(&Exit::default()).into()
}

impl State {
    fn trace(&self, id: &JobId, job: &Job) -> Option<Trace> {
        self.sampler?(&self.records.attempt(id, job.latest).sandbox_id)
    }

    pub(super) fn chronicle_placement(&self, id: &JobId, job: &Job, effects: &mut Effects) {
        let is_first = job.latest.count == 1 || job.single.is_some_and(|one| one.is_resuming);
        // When a retry began to wait is not kept: it shows as the gap after the last attempt.
        let since_us = if is_first { job.admitted_us } else { job.latest.placed_us };
        let wait_us = job.latest.placed_us.saturating_sub(since_us);
        effects.chronicle.waits_us.extend(is_first.then_some(wait_us));
        if let Some(trace) = self.trace(id, job) {
            let worker = self.records.workers[&job.latest.worker].name.clone();
            let kind = StepKind::Placed { attempt: job.latest.number, worker };
            effects.chronicle.steps.push(Step { trace, since_us, kind });
        }
    }

    pub(super) fn chronicle_try(
        &self,
        (id, job): (&JobId, &Job),
        result: &RunResult,
        Effects { chronicle, .. }: &mut Effects,
    ) {
        chronicle.attempts[outcome(result)] += 1;
        if result.start_us > 0 {
            chronicle.starts_us.push((result.start_us, result.warm));
        }
        if let Some(trace) = self.trace(id, job) {
            let (attempt, worker) = (job.latest.number, result.worker.clone());
            let kind = StepKind::Tried { attempt, worker, ending: ending(result) };
            chronicle.steps.push(Step { trace, since_us: job.latest.placed_us, kind });
        }
    }

    pub(super) fn chronicle_single(
        &self,
        (id, single): (&str, &Single),
        result: &RunResult,
        Effects { chronicle, .. }: &mut Effects,
    ) {
        let is_task = single.command.is_some();
        let counts = if is_task { &mut chronicle.tasks } else { &mut chronicle.sandboxes };
        counts[outcome(result)] += 1;
        if let Some(trace) = self.sampler.and_then(|sample| sample(id)) {
            let since_us = single.admitted.unwrap_or_default().uptime_us;
            let kind = finished(id.into(), &single.tenant, is_task, result);
            chronicle.steps.push(Step { trace, since_us, kind });
        }
    }

    pub(super) fn chronicle_batched(
        &self,
        (number, index): (u64, u32),
        result: &RunResult,
        Effects { chronicle, .. }: &mut Effects,
    ) {
        chronicle.tasks[outcome(result)] += 1;
        let Some(sample) = self.sampler else { return };
        let batch = &self.records.batches[&number];
        let id = task_of_batch(&batch.id, index);
        if let Some(trace) = sample(&id) {
            let kind = finished(id, &batch.tenant, true, result);
            chronicle.steps.push(Step { trace, since_us: batch.run(index).1.admitted_us, kind });
        }
    }
}

fn finished(id: String, tenant: &str, is_task: bool, result: &RunResult) -> StepKind {
    let (tenant, attempts) = (tenant.into(), result.attempts);
    StepKind::Finished { id, tenant, is_task, attempts, ending: ending(result) }
}
