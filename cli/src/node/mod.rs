//! `mayfly node`: the fleet's schedulers and workers.

mod exposure;

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use mayfly_client::Client;
use mayfly_proto::id::NodeName;
use mayfly_proto::public::change::{Change, Cordon};
use mayfly_proto::public::{Node, QuarantineRequest};
use mayfly_proto::types::{Pool, Resources, Role};
use serde::Serialize;
use tokio::time::{sleep, timeout};

use self::exposure::Exposure;
use crate::listing::{Listing, Row};
use crate::sandbox::SpecRow;
use crate::units::show_mebibytes;
use crate::{connect, terminal, units};

const POLL_INTERVAL: Duration = Duration::from_millis(100);
const LEAVING_PATIENCE: Duration = Duration::from_secs(30);

#[derive(clap::Subcommand)]
#[command(defer = true)]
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
    /// Give a worker no new work
    Cordon { name: NodeName },
    /// Give a worker new work again
    Uncordon { name: NodeName },
    /// Cordon a worker, and wait until it runs nothing
    Drain {
        name: NodeName,
        /// After this long, move tasks of batches and cancel the rest [default: wait for ever]
        #[arg(long, value_name = "DURATION", value_parser = units::duration)]
        deadline: Option<Duration>,
    },
    /// Shut a worker out, revoke its certificate, and report what was exposed on it
    Quarantine {
        name: NodeName,
        /// Why, for the record
        #[arg(long)]
        reason: String,
        /// Leave out what had ended by then, such as 2h or 2030-01-31T09:00:00Z
        #[arg(long, value_name = "TIME", value_parser = units::since)]
        since: Option<u64>,
        /// Print the report as one JSON object
        #[arg(long)]
        json: bool,
    },
    /// Take a node out of the fleet, and revoke its certificate
    Remove { name: NodeName },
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
            terminal::print_escaped(&client.create_join_token(role, lifetime).await?)?;
        }
        Action::Cordon { name } => cordon(&client, &name, true).await?,
        Action::Uncordon { name } => cordon(&client, &name, false).await?,
        Action::Drain { name, deadline } => drain(&client, &name, deadline).await?,
        Action::Quarantine { name, reason, since, json } => {
            let request = QuarantineRequest { id: name.to_string(), reason };
            client.administer(Change::QuarantineNode(request)).await?;
            let exposure = Exposure::of(&client, &name, since).await.with_context(|| {
                format!(
                    "{name} is quarantined, but there is no report; repeat this command for one"
                )
            })?;
            if json {
                terminal::print_line(serde_json::to_string(&exposure)?)?;
            } else {
                exposure.print()?;
            }
        }
        Action::Remove { name } => remove(&client, &name).await?,
    }
    Ok(ExitCode::SUCCESS)
}

async fn cordon(client: &Client, name: &NodeName, cordoned: bool) -> Result<()> {
    Ok(client.administer(Change::Cordon(Cordon { worker: name.to_string(), cordoned })).await?)
}

async fn drain(client: &Client, name: &NodeName, deadline: Option<Duration>) -> Result<()> {
    cordon(client, name, true).await?;
    let emptied = || wait_while(client, name, |worker| worker.sandboxes > 0);
    if let Ok(emptied) = timeout(deadline.unwrap_or(Duration::MAX), emptied()).await {
        return emptied;
    }
    terminal::complain(format_args!("the deadline has passed; stopping what {name} still runs"));
    client.administer(Change::Evict(name.to_string())).await?;
    emptied().await
}

async fn remove(client: &Client, name: &NodeName) -> Result<()> {
    // The fleet takes the removal of an unknown name for a repeated request.
    ensure!(
        find(client, name).await?.is_some(),
        "there is no node {name}; `mayfly node list` shows the names"
    );
    client.administer(Change::RemoveNode(name.to_string())).await?;
    let left = timeout(LEAVING_PATIENCE, wait_while(client, name, |_| true)).await;
    left.ok()
        .with_context(|| format!("{name} leaves as soon as most of the other schedulers are up"))?
        .with_context(|| format!("{name} was told to leave, but nobody confirms that it has"))
}

async fn find(client: &Client, name: &NodeName) -> Result<Option<Node>> {
    Ok(client.list_nodes().await?.into_iter().find(|node| node.name == name.as_str()))
}

/// Also returns if the node is gone.
async fn wait_while(client: &Client, name: &NodeName, holds: fn(Node) -> bool) -> Result<()> {
    while find(client, name).await?.is_some_and(holds) {
        sleep(POLL_INTERVAL).await;
    }
    Ok(())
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
    host_kernel: String,
    upgradable: Vec<&'static str>,
    vmm_version: String,
    machine: String,
    templates: Vec<String>,
    labels: Vec<String>,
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
            upgradable: worker.upgradable().map(crate::kernel::part_name).collect(),
            kernel: worker.kernel,
            host_kernel: worker.host_kernel,
            vmm_version: worker.vmm_version,
            machine: worker.machine,
            templates: worker.templates,
            labels: worker.labels,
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
