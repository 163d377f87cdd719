//! What one VM has used of its limits.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

/// How much unused time can be made up for.
const BURST: Duration = Duration::from_millis(50);

#[derive(Default)]
pub struct Counter(AtomicU64);

impl Counter {
    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }

    /// Returns the new total.
    pub fn add(&self, amount: u64) -> u64 {
        self.0.fetch_add(amount, Relaxed) + amount
    }

    /// Adds the amount only if the total stays within `most`, so a limit that is raised gives all its room.
    pub fn take(&self, amount: u64, most: u64) -> bool {
        self.0
            .fetch_update(Relaxed, Relaxed, |used| {
                Some(used + amount).filter(|&total| total <= most)
            })
            .is_ok()
    }
}

/// Spreads work out to a rate.
#[derive(Default)]
pub struct Pace {
    free_at: Mutex<Option<Instant>>,
    queue: tokio::sync::Mutex<()>,
}

impl Pace {
    pub fn spend(&self, amount: u64, per_second: u64) {
        let (earliest, mut free_at) = (Instant::now() - BURST, self.free_at.lock());
        let cost = Duration::from_secs_f64(amount as f64 / per_second.max(1) as f64);
        *free_at = Some(free_at.unwrap_or(earliest).max(earliest) + cost);
    }

    /// When the next step may be taken, if that is still to come.
    pub fn busy_until(&self) -> Option<Instant> {
        self.free_at.lock().filter(|&at| at > Instant::now())
    }

    /// Comes right before a step. Those who wait take turns.
    pub async fn turn(&self) {
        if self.busy_until().is_some() {
            let _first_in_line = self.queue.lock().await;
            while let Some(until) = self.busy_until() {
                sleep_until(until).await;
            }
        }
    }

    /// The most to do in one step.
    pub fn step(per_second: u64) -> u64 {
        per_second / 20
    }
}

#[derive(Default)]
pub struct Meter {
    pub lookups: Counter,
    pub connections: Counter,
    pub bytes: Counter,
    pub bandwidth: Pace,
    pub packets: Pace,
}
