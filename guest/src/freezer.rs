//! Holds every process still around a snapshot, and with them the clock that times commands.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

use anyhow::Result;
use tokio::sync::watch;

use crate::cgroup;

static CLOCK: LazyLock<watch::Sender<Stopwatch>> = LazyLock::new(Default::default);

/// It first runs when the VM is first prepared.
#[derive(Default)]
struct Stopwatch {
    earlier: Duration,
    running_since: Option<Instant>,
}

impl Stopwatch {
    fn read(&self, now: Instant) -> Duration {
        self.earlier + self.running_since.map_or(Duration::ZERO, |since| now - since)
    }

    fn set_running(&mut self, running: bool, now: Instant) {
        *self = Self { earlier: self.read(now), running_since: running.then_some(now) };
    }
}

pub async fn freeze() -> Result<()> {
    CLOCK.send_modify(|clock| clock.set_running(false, Instant::now()));
    cgroup::freeze_all().await
}

pub fn thaw() -> Result<()> {
    CLOCK.send_modify(|clock| clock.set_running(true, Instant::now()));
    cgroup::thaw_all()
}

/// How long processes have been free to run.
pub fn uptime() -> Duration {
    CLOCK.borrow().read(Instant::now())
}

/// Sleeps for this much of [`uptime`].
pub async fn sleep(length: Duration) {
    let (began, mut left) = (uptime(), length);
    while !left.is_zero() {
        tokio::time::sleep(left).await;
        drop(CLOCK.subscribe().wait_for(|clock| clock.running_since.is_some()).await);
        left = length.saturating_sub(uptime() - began);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frozen_time_is_not_counted_even_if_a_call_is_repeated() {
        let (mut clock, start) = (Stopwatch::default(), Instant::now());
        let at = |seconds| start + Duration::from_secs(seconds);
        for (running, seconds) in [(true, 1), (true, 2), (false, 4), (false, 50), (true, 100)] {
            clock.set_running(running, at(seconds));
        }
        assert_eq!(clock.read(at(105)), Duration::from_secs(8));
    }
}
