//! `mayfly node`: the fleet's schedulers and workers.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use mayfly_proto::public::Node;
use mayfly_proto::types::{Pool, Resources, Role};
use serde::Serialize;

use crate::listing::{Listing, Row};
use crate::sandbox::SpecRow;
use crate::units::show_mebibytes;
use crate::{connect, terminal, units};

#[derive(clap::Subcommand)]
pub enum Action {
    /// List the nodes, with each worker's load and warm VMs
    List(Listing),
    /// Print a token with which workers, or schedulers, can join
    Token {
        /// Admit schedulers instead of workers
        #[arg(long)]
        scheduler: bool,
        /// How long nodes can join with it [default: 15m]
        #[arg(long, value_name = "DURATION", value_parser = units::duration)]
        lifetime: Option<Duration>,
    },
}

pub async fn run(action: Action) -> Result<ExitCode> {
    let client = connect::client()?;
    match action {
        Action::List(listing) => {
            let nodes = client.list_nodes().await?;
            listing.print(&nodes.into_iter().map(NodeRow::from).collect::<Vec<_>>())?;
        }
        Action::Token { scheduler, lifetime } => {
            let role = if scheduler { Role::Scheduler } else { Role::Worker };
            terminal::print_line(terminal::escape(
                &client.create_join_token(role, lifetime).await?,
            ))?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

#[derive(Serialize)]
struct NodeRow {
    name: String,
    role: String,
    state: String,
    address: String,
    #[serde(flatten)]
    worker: Option<WorkerRow>,
}

#[derive(Serialize)]
struct WorkerRow {
    isolation: Option<&'static str>,
    kernel: String,
    vmm_version: String,
    templates: Vec<String>,
    capacity: ResourcesRow,
    used: ResourcesRow,
    sandboxes: u32,
    pools: Vec<PoolRow>,
}

#[derive(Serialize)]
struct ResourcesRow {
    cpus: u32,
    memory_mib: u64,
    disk_mib: u64,
}

#[derive(Serialize)]
struct PoolRow {
    #[serde(flatten)]
    spec: SpecRow,
    ready: u32,
}

impl From<Node> for NodeRow {
    fn from(Node { name, role, state, address, worker, used, sandboxes, pools }: Node) -> Self {
        let resources = |resources: Option<Resources>| {
            let Resources { cpus, memory_mib, disk_mib } = resources.unwrap_or_default();
            ResourcesRow { cpus, memory_mib, disk_mib }
        };
        let pool = |Pool { spec, ready }| PoolRow { spec: spec.unwrap_or_default().into(), ready };
        let worker = worker.map(|worker| WorkerRow {
            isolation: worker.isolation().name(),
            kernel: worker.kernel,
            vmm_version: worker.vmm_version,
            templates: worker.templates,
            capacity: resources(worker.capacity),
            used: resources(used),
            sandboxes,
            pools: pools.into_iter().map(pool).collect(),
        });
        Self { name, role, state, address, worker }
    }
}

impl Row for NodeRow {
    const HEADINGS: &[&str] =
        &["NAME", "ROLE", "STATE", "ADDRESS", "ISOLATION", "CPUS", "MEMORY", "SANDBOXES", "WARM"];

    fn cells(&self) -> Vec<String> {
        let mut cells =
            [&self.name, &self.role, &self.state, &self.address].map(Clone::clone).to_vec();
        if let Some(WorkerRow { isolation, capacity, used, sandboxes, pools, .. }) = &self.worker {
            cells.extend([
                isolation.unwrap_or_default().into(),
                format!("{}/{}", used.cpus, capacity.cpus),
                [used.memory_mib, capacity.memory_mib].map(show_mebibytes).join("/"),
                sandboxes.to_string(),
                pools.iter().map(|pool| u64::from(pool.ready)).sum::<u64>().to_string(),
            ]);
        }
        cells.resize(Self::HEADINGS.len(), String::new());
        cells
    }
}
