//! What a sandbox uses now. The fleet keeps no history of that.

use std::time::Duration;

use mayfly_proto::types::Metrics;
use mayfly_proto::unix_ms;
use serde::{Deserialize, Serialize};
use tokio::time::sleep;

use super::On;
use super::views::state_of;
use crate::e2b::error::Error;
use crate::e2b::wire::{Json, Query, show_time};

/// The share of CPU is measured over this.
const WINDOW: Duration = Duration::from_millis(250);
/// A caller's "now" is in whole seconds, by its own clock, and from before the request.
const SLACK_SECONDS: u64 = 5;

/// In seconds since the Unix epoch.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Span {
    start: Option<u64>,
    end: Option<u64>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Sample {
    timestamp: String,
    timestamp_unix: u64,
    cpu_count: u32,
    cpu_used_pct: f64,
    mem_used: u64,
    mem_total: u64,
    mem_cache: u64,
    disk_used: u64,
    disk_total: u64,
}

/// The guest counts all of it, so it may be anything.
fn busy_percent(first: &Metrics, last: &Metrics) -> f64 {
    let busy_ms = last.cpu_busy_ms.saturating_sub(first.cpu_busy_ms);
    let all_ms = last.unix_ms.saturating_sub(first.unix_ms).saturating_mul(last.cpus.into());
    (100.0 * busy_ms as f64 / all_ms.max(1) as f64).min(100.0)
}

pub async fn metrics(
    On { call, id, single }: On,
    Query(Span { start, end }): Query<Span>,
) -> Result<Json<Vec<Sample>>, Error> {
    let now_ms = unix_ms();
    let span = start.unwrap_or(0)..=end.unwrap_or(u64::MAX).saturating_add(SLACK_SECONDS);
    if state_of(&single) == "paused" || !span.contains(&(now_ms / 1000)) {
        return Ok(Json(Vec::new()));
    }
    let first = call.gateway.metrics(&call.caller, &id).await?;
    sleep(WINDOW).await;
    let last = call.gateway.metrics(&call.caller, &id).await?;
    Ok(Json(vec![Sample {
        timestamp: show_time(now_ms),
        timestamp_unix: now_ms / 1000,
        cpu_count: last.cpus,
        cpu_used_pct: busy_percent(&first, &last),
        mem_used: last.memory_used_bytes,
        mem_total: last.memory_bytes,
        mem_cache: last.memory_cached_bytes,
        disk_used: last.disk_used_bytes,
        disk_total: last.disk_bytes,
    }]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_share_of_cpu_is_a_percentage_whatever_the_guest_says() {
        let at =
            |unix_ms, cpu_busy_ms| Metrics { unix_ms, cpu_busy_ms, cpus: 2, ..Default::default() };
        assert_eq!(busy_percent(&at(1000, 40), &at(1200, 140)), 25.0);
        assert_eq!(busy_percent(&at(1000, 40), &at(1000, u64::MAX)), 100.0);
        assert_eq!(busy_percent(&at(1000, 40), &at(0, 0)), 0.0);
    }
}
