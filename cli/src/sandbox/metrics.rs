//! `mayfly sandbox metrics`.

use anyhow::Result;
use mayfly_client::Client;
use mayfly_proto::id::SandboxId;
use serde::Serialize;

use crate::listing::{Row, print_table};
use crate::terminal;
use crate::units::{show_bytes, show_exact_time};

#[derive(Serialize)]
struct MetricsRow {
    time: String,
    cpus: u32,
    cpu_busy_ms: u64,
    memory_bytes: u64,
    memory_used_bytes: u64,
    disk_bytes: u64,
    disk_used_bytes: u64,
    processes: u32,
    network_sent_bytes: u64,
    network_received_bytes: u64,
}

pub async fn show(client: &Client, id: &SandboxId, json: bool) -> Result<()> {
    let metrics = client.metrics(id).await?;
    let row = MetricsRow {
        time: show_exact_time(metrics.unix_ms),
        cpus: metrics.cpus,
        cpu_busy_ms: metrics.cpu_busy_ms,
        memory_bytes: metrics.memory_bytes,
        memory_used_bytes: metrics.memory_used_bytes,
        disk_bytes: metrics.disk_bytes,
        disk_used_bytes: metrics.disk_used_bytes,
        processes: metrics.processes,
        network_sent_bytes: metrics.network_sent_bytes,
        network_received_bytes: metrics.network_received_bytes,
    };
    if json { terminal::print_line(serde_json::to_string(&row)?) } else { print_table(&[row]) }
}

impl Row for MetricsRow {
    const HEADINGS: &[&str] = &["CPUS", "BUSY", "MEMORY", "DISK", "PROCESSES", "SENT", "RECEIVED"];

    fn cells(&self) -> Vec<String> {
        let share = |used, all| format!("{} of {}", show_bytes(used), show_bytes(all));
        vec![
            self.cpus.to_string(),
            format!("{:.2}s", self.cpu_busy_ms as f64 / 1000.0),
            share(self.memory_used_bytes, self.memory_bytes),
            share(self.disk_used_bytes, self.disk_bytes),
            self.processes.to_string(),
            show_bytes(self.network_sent_bytes),
            show_bytes(self.network_received_bytes),
        ]
    }
}
