//! A scheduler's counters, spans and readiness.
//!
//! Only the leader that proposed an entry reports what it did. So each event is told once, however
//! many replicas apply it or replay it, and a plain sum over schedulers is the region's figure.

mod gauges;

use std::time::{Duration, SystemTime};

use mayfly_telemetry::health::{self, Obstacle};
use mayfly_telemetry::metrics::{BOUNDS_US, Counters, Durations, KeyValue};
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

pub(super) use self::gauges::watch;
use super::Scheduler;
use crate::replica::Commit;
use crate::state::chronicle::{Chronicle, OUTCOMES, Step, StepKind};

const PROBE_INTERVAL: Duration = Duration::from_millis(250);
/// Longer than an election, so that one does not take every replica out of a load balancer.
const PROBE_LIMIT: Duration = Duration::from_secs(2);

/// What the whole region has done since this replica first caught up.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    /// Ended, in the order of [`Self::OUTCOMES`].
    pub tasks: [u64; 8],
    pub sandboxes: [u64; 8],
    /// How many fell into each bucket of [`Self::BOUNDS_US`], and lastly beyond them.
    pub starts: [u64; BOUNDS_US.len() + 1],
    pub waits: [u64; BOUNDS_US.len() + 1],
    /// The starts whose VM came from a pool.
    pub warm: u64,
}

impl Tally {
    pub const OUTCOMES: [&str; 8] = OUTCOMES;
    pub const BOUNDS_US: [u64; BOUNDS_US.len()] = BOUNDS_US;

    fn add(&mut self, chronicle: &Chronicle) {
        let bucket = |micros| BOUNDS_US.partition_point(|&bound| bound < micros);
        for outcome in 0..OUTCOMES.len() {
            self.tasks[outcome] += chronicle.tasks[outcome];
            self.sandboxes[outcome] += chronicle.sandboxes[outcome];
        }
        chronicle.waits_us.iter().for_each(|&micros| self.waits[bucket(micros)] += 1);
        for &(micros, is_warm) in &chronicle.starts_us {
            self.starts[bucket(micros)] += 1;
            self.warm += u64::from(is_warm);
        }
    }
}

pub struct Recorder {
    /// `None` while the log is replayed.
    tally: Mutex<Option<Tally>>,
    tasks: Counters,
    sandboxes: Counters,
    attempts: Counters,
    waits: Durations,
    /// Cold, then warm.
    starts: [Durations; 2],
    commits: Durations,
}

impl Recorder {
    pub fn new() -> Self {
        let by_outcome = |name, help| Counters::new(name, help, "outcome", OUTCOMES);
        let starts = |pool| {
            let help = "From a worker hearing of a task to its process running";
            Durations::new("mayfly.task.start", help, &[KeyValue::new("pool", pool)])
        };
        Self {
            tally: Mutex::default(),
            tasks: by_outcome("mayfly.tasks", "Tasks that have ended"),
            sandboxes: by_outcome("mayfly.sandboxes", "Sandboxes that have ended"),
            attempts: by_outcome("mayfly.attempts", "Placements that have ended, retried or not"),
            waits: Durations::new("mayfly.queue.wait", "From admission to first placement", &[]),
            starts: ["miss", "hit"].map(starts),
            commits: Durations::new("mayfly.raft.commit", "From proposing to applying", &[]),
        }
    }

    pub fn record(&self, chronicle: Chronicle, commit: Option<Commit>) {
        self.tally.lock().iter_mut().for_each(|tally| tally.add(&chronicle));
        let Some(commit) = commit else { return };
        self.commits.record_us(commit.took_us);
        for (counters, counts) in [
            (&self.tasks, chronicle.tasks),
            (&self.sandboxes, chronicle.sandboxes),
            (&self.attempts, chronicle.attempts),
        ] {
            let counted = OUTCOMES.into_iter().zip(counts).filter(|(_, count)| *count > 0);
            counted.for_each(|(outcome, count)| counters.add(outcome, count));
        }
        chronicle.waits_us.into_iter().for_each(|micros| self.waits.record_us(micros));
        for (micros, is_warm) in chronicle.starts_us {
            self.starts[usize::from(is_warm)].record_us(micros);
        }
        if !chronicle.steps.is_empty() {
            let proposed = SystemTime::now() - Duration::from_micros(commit.took_us);
            chronicle.steps.into_iter().for_each(|step| send(step, proposed, commit.uptime_us));
        }
    }
}

/// The fleet's uptime was `uptime_us` at the time `end`.
fn send(Step { trace, since_us, kind }: Step, end: SystemTime, uptime_us: u64) {
    let start = end - Duration::from_micros(uptime_us.saturating_sub(since_us));
    let span = match kind {
        StepKind::Placed { attempt, worker } => trace
            .under_root("placement", start)
            .with("mayfly.attempt", i64::from(attempt))
            .with("mayfly.worker", worker),
        StepKind::Tried { attempt, worker, ending } => {
            trace.attempt(attempt, start).with("mayfly.worker", worker).with_ending(ending)
        }
        StepKind::Finished { id, tenant, is_task, attempts, ending } => trace
            .root(if is_task { "task" } else { "sandbox" }, start)
            .with("mayfly.id", id)
            .with("mayfly.tenant", tenant)
            .with("mayfly.attempts", i64::from(attempts))
            .with_ending(ending),
    };
    span.end_at(end);
}

impl Scheduler {
    pub fn tally(&self) -> Tally {
        self.0.recorder.tally.lock().unwrap_or_default()
    }
}

/// A replica is ready while it can serve a read, which takes a leader with a quorum, and all that
/// the leader has committed. Asking here keeps strangers' health checks away from Raft.
pub(super) async fn probe(scheduler: Scheduler) {
    loop {
        let is_current = matches!(timeout(PROBE_LIMIT, scheduler.barrier()).await, Ok(Ok(())));
        let has_leader = scheduler.0.standing.borrow().leader != 0;
        if is_current {
            scheduler.0.recorder.tally.lock().get_or_insert_default();
        }
        // In this order, so that it is never ready in between.
        health::set(Obstacle::Behind, !is_current);
        health::set(Obstacle::NoLeader, !is_current && !has_leader);
        health::set(Obstacle::Starting, false);
        sleep(PROBE_INTERVAL).await;
    }
}
