//! What the VM uses, as its kernel counts it.

use std::fs;

use anyhow::{Context, Result};
use mayfly_proto::types::Metrics;

use crate::cgroup;

const TICK_MS: u64 = 10;

#[derive(Default)]
pub struct Meter {
    at_snapshot: Totals,
    /// What the VM had used before it was a machine of its own.
    inherited: Totals,
}

/// Counts that only grow.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct Totals {
    cpus: usize,
    busy_ms: u64,
    received: u64,
    sent: u64,
}

impl Totals {
    fn read() -> Result<Self> {
        let [stat, links] = ["/proc/stat", "/proc/net/dev"].map(fs::read_to_string);
        Self::parse(&stat?, &links?).context("/proc/stat has no CPU times")
    }

    fn parse(stat: &str, links: &str) -> Option<Self> {
        let ticks = Vec::from_iter(row(stat, "cpu "));
        let [user, nice, system, _idle, _waiting, irq, softirq] = *ticks.first_chunk()?;
        let mut traffic = row(links, "eth0:");
        Some(Self {
            cpus: stat.lines().filter(|line| line.starts_with("cpu")).count() - 1,
            busy_ms: (user + nice + system + irq + softirq) * TICK_MS,
            received: traffic.next().unwrap_or(0),
            sent: traffic.nth(7).unwrap_or(0),
        })
    }
}

impl Meter {
    pub fn note_snapshot(&mut self) -> Result<()> {
        self.at_snapshot = Totals::read()?;
        Ok(())
    }

    pub fn start_over(&mut self) {
        self.inherited = self.at_snapshot;
    }

    pub fn measure(&self, has_spare: bool) -> Result<Metrics> {
        let (now, memory) = (Totals::read()?, fs::read_to_string("/proc/meminfo")?);
        let [total, available, cached] = ["MemTotal:", "MemAvailable:", "Cached:"]
            .map(|name| counter(&memory, name).unwrap_or(0) << 10);
        let disk = rustix::fs::statvfs("/")?;
        Ok(Metrics {
            unix_ms: mayfly_proto::unix_ms(),
            cpus: now.cpus.try_into()?,
            cpu_busy_ms: now.busy_ms.saturating_sub(self.inherited.busy_ms),
            memory_bytes: total,
            memory_used_bytes: total.saturating_sub(available),
            memory_cached_bytes: cached,
            disk_bytes: disk.f_blocks * disk.f_frsize,
            disk_used_bytes: disk.f_blocks.saturating_sub(disk.f_bfree) * disk.f_frsize,
            processes: cgroup::count_processes().saturating_sub(has_spare.into()).try_into()?,
            network_sent_bytes: now.sent.saturating_sub(self.inherited.sent),
            network_received_bytes: now.received.saturating_sub(self.inherited.received),
        })
    }
}

/// The numbers on the line that starts with `name`.
fn row(table: &str, name: &str) -> impl Iterator<Item = u64> {
    let line = table.lines().find_map(|line| line.trim_start().strip_prefix(name));
    line.unwrap_or_default().split_whitespace().map_while(|number| number.parse().ok())
}

pub fn counter(table: &str, name: &str) -> Option<u64> {
    row(table, name).next()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn idle_time_and_other_links_are_left_out() {
        let stat = "cpu  1 2 4 900 800 8 16 700 0 0\ncpu0 1 1\ncpu1 1 1\nintr 5\n";
        let links = " veth0: 9 9 9 9 9 9 9 9 9\n  eth0:300 3 0 0 0 0 0 0 500 5 0 0 0 0 0 0\n";
        let expected = Totals { cpus: 2, busy_ms: 310, received: 300, sent: 500 };
        assert_eq!(Totals::parse(stat, links), Some(expected));
    }
}
