//! The last quarter of an hour, sampled from running counts. It costs nothing for each task.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use mayfly_proto::public::Scope;
use mayfly_proto::unix_ms;
use mayfly_scheduler::{Scheduler, Tally};
use parking_lot::Mutex;
use serde::Serialize;
use tokio::time::sleep;

use super::rows::millis;
use crate::auth::Caller;

const INTERVAL: Duration = Duration::from_secs(2);
const POINTS: usize = 450;
/// Rates and percentiles cover this many intervals.
const WINDOW: usize = 5;

#[derive(Clone, Copy, Serialize)]
pub struct Point {
    unix_ms: u64,
    ended_per_s: f64,
    vms: u64,
    queued: u64,
    p50_ms: Option<f64>,
    p99_ms: Option<f64>,
}

/// Counts since some time that does not matter.
struct Counts {
    at: Instant,
    ended: u64,
    /// By bucket. Empty for one tenant.
    starts: Vec<u64>,
}

#[derive(Default)]
struct Ring {
    counts: VecDeque<Counts>,
    points: VecDeque<Point>,
}

#[derive(Default)]
pub struct Series {
    fleet: Mutex<Ring>,
    /// A tenant's starts when it first asks for it.
    tenants: Mutex<HashMap<String, Ring>>,
}

/// It takes the starts to be spread evenly within each bucket.
fn percentile(starts: &[u64], share: f64) -> Option<f64> {
    let mut rank = share * starts.iter().sum::<u64>() as f64;
    let bound = |bucket: usize| millis(Tally::BOUNDS_US[bucket.min(Tally::BOUNDS_US.len() - 1)]);
    for (bucket, &count) in starts.iter().enumerate().filter(|(_, count)| **count > 0) {
        if rank <= count as f64 {
            let low = bucket.checked_sub(1).map_or(0.0, bound);
            return Some(low + (bound(bucket) - low) * rank / count as f64);
        }
        rank -= count as f64;
    }
    None
}

impl Ring {
    fn add(&mut self, now: Counts, vms: u64, queued: u64) {
        let then = self.counts.front().unwrap_or(&now);
        let pairs = now.starts.iter().zip(&then.starts);
        let starts = Vec::from_iter(pairs.map(|(now, then)| now.saturating_sub(*then)));
        let seconds = (now.at - then.at).max(INTERVAL).as_secs_f64();
        self.points.push_back(Point {
            unix_ms: unix_ms(),
            ended_per_s: now.ended.saturating_sub(then.ended) as f64 / seconds,
            vms,
            queued,
            p50_ms: percentile(&starts, 0.5),
            p99_ms: percentile(&starts, 0.99),
        });
        self.counts.push_back(now);
        self.counts.drain(..self.counts.len().saturating_sub(WINDOW));
        self.points.drain(..self.points.len().saturating_sub(POINTS));
    }
}

impl Series {
    pub fn start(scheduler: Scheduler) -> Arc<Self> {
        let series = Arc::new(Self::default());
        let sampled = Arc::downgrade(&series);
        tokio::spawn(async move {
            while sampled.upgrade().map(|series| series.sample(&scheduler)).is_some() {
                sleep(INTERVAL).await;
            }
        });
        series
    }

    fn sample(&self, scheduler: &Scheduler) {
        let (tally, at) = (scheduler.tally(), Instant::now());
        let (mut watched, mut vms, mut queued) = (self.tenants.lock(), 0, 0);
        let state = scheduler.state();
        for (name, tenant) in &state.records.tenants {
            let in_use = state.in_use(name);
            (vms, queued) = (vms + in_use.vms, queued + in_use.queued);
            if let Some(ring) = watched.get_mut(name) {
                let ended = tenant.usage.unwrap_or_default().ended;
                ring.add(Counts { at, ended, starts: Vec::new() }, in_use.vms, in_use.queued);
            }
        }
        drop(state);
        let ended = tally.tasks.iter().chain(&tally.sandboxes).sum();
        self.fleet.lock().add(Counts { at, ended, starts: tally.starts.into() }, vms, queued);
    }

    /// The whole fleet's for an admin, and otherwise the tenant's own.
    pub fn points(&self, caller: &Caller) -> VecDeque<Point> {
        match caller.scope {
            Scope::Admin => self.fleet.lock().points.clone(),
            _ => self.tenants.lock().entry(caller.tenant.clone()).or_default().points.clone(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_percentile_lies_in_the_bucket_that_holds_its_rank() {
        let bound = |bucket: usize| millis(Tally::BOUNDS_US[bucket]);
        assert_eq!(percentile(&[0, 0], 0.5), None);
        assert_eq!(percentile(&[0, 4], 0.5), Some((bound(0) + bound(1)) / 2.0));
        let p99 = percentile(&[98, 0, 0, 2], 0.99).unwrap();
        assert!(bound(2) < p99 && p99 < bound(3), "{p99}");
        let mut beyond = Tally::default().starts;
        *beyond.last_mut().unwrap() = 1;
        assert_eq!(percentile(&beyond, 0.5), Some(bound(Tally::BOUNDS_US.len() - 1)));
    }

    #[test]
    fn a_ring_is_bounded_and_its_rate_covers_the_window() {
        let (mut ring, began) = (Ring::default(), Instant::now());
        for step in 0..1000 {
            let ended = u64::from(step.min(997)) * 10;
            ring.add(Counts { at: began + INTERVAL * step, ended, starts: Vec::new() }, 0, 0);
        }
        assert_eq!(ring.points.len(), POINTS);
        assert_eq!((ring.points[0].ended_per_s, ring.points[POINTS - 1].ended_per_s), (5.0, 3.0));
    }
}
