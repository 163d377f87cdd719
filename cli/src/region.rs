//! `mayfly region`: the fleets that share tenants and serve each other's ids.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use mayfly_proto::id::RegionName;
use mayfly_proto::public::RegionInfo;
use serde::Serialize;

use crate::listing::{Listing, Row, brief};
use crate::units::show_mebibytes;
use crate::{connect, terminal, units};

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum Action {
    /// List the regions, as the gateway that answers sees them
    List(Listing),
    /// Print a token with which one scheduler founds a further region
    Token {
        name: RegionName,
        /// How long it can be used [default: 15m]
        #[arg(long, value_name = "DURATION", value_parser = units::duration)]
        lifetime: Option<Duration>,
    },
    /// Have every other region refuse this one from now on
    Remove { name: RegionName },
}

pub async fn run(action: Action) -> Result<ExitCode> {
    let client = connect::client()?;
    match action {
        Action::List(listing) => {
            let regions = client.list_regions().await?;
            listing.print(&Vec::from_iter(regions.into_iter().map(RegionRow::from)))?;
        }
        Action::Token { name, lifetime } => {
            let token = client.create_region_token(&name, lifetime).await?;
            terminal::print_escaped(&token)?;
        }
        Action::Remove { name } => client.remove_region(&name).await?,
    }
    Ok(ExitCode::SUCCESS)
}

#[derive(Serialize)]
struct RegionRow {
    name: String,
    home: bool,
    local: bool,
    state: &'static str,
    reason: String,
    round_trip_ms: Option<u64>,
    addresses: Vec<String>,
    /// Missing if it is unreachable, or the key may not know.
    load: Option<Load>,
}

#[derive(Serialize)]
struct Load {
    workers: u32,
    free_cpus: u32,
    free_memory_mib: u64,
    queued: u64,
}

impl From<RegionInfo> for RegionRow {
    fn from(region: RegionInfo) -> Self {
        let RegionInfo { reachable, is_local, workers, queued, .. } = region;
        Self {
            state: region.state_name(),
            round_trip_ms: (reachable && !is_local).then(|| region.round_trip_us.div_ceil(1000)),
            load: region.free.map(|free| Load {
                workers,
                free_cpus: free.cpus,
                free_memory_mib: free.memory_mib,
                queued,
            }),
            name: region.name,
            home: region.is_home,
            local: is_local,
            reason: region.trouble,
            addresses: region.addresses,
        }
    }
}

impl Row for RegionRow {
    const HEADINGS: &[&str] = &[
        "NAME",
        "ROLE",
        "STATE",
        "ROUND TRIP",
        "WORKERS",
        "FREE",
        "QUEUED",
        "ADDRESSES",
        "REASON",
    ];

    fn cells(&self) -> Vec<String> {
        let roles = [self.home.then_some("home"), self.local.then_some("local")];
        let of_load = |show: fn(&Load) -> String| self.load.as_ref().map(show).unwrap_or_default();
        vec![
            self.name.clone(),
            Vec::from_iter(roles.into_iter().flatten()).join(","),
            self.state.into(),
            self.round_trip_ms.map(|ms| format!("{ms} ms")).unwrap_or_default(),
            of_load(|load| load.workers.to_string()),
            of_load(|load| {
                format!("{} CPUs, {}", load.free_cpus, show_mebibytes(load.free_memory_mib))
            }),
            of_load(|load| load.queued.to_string()),
            brief(&self.addresses),
            self.reason.clone(),
        ]
    }
}
