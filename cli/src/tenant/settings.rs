//! The options that set a tenant's weight, quotas, reactions and residency.

use anyhow::{Context, Result};
use clap::value_parser;
use mayfly_proto::id::{RegionName, TenantName};
use mayfly_proto::public::Quota;
use mayfly_proto::public::change::{Change, Residency, SetTenant};
use mayfly_proto::types::{Reaction, Reactions};

use crate::options::one_of;
use crate::units;

/// What the wire takes for "no limit" in a change.
pub const LIFTED: u64 = u64::MAX;
const REACTIONS: [Reaction; 3] = [Reaction::Record, Reaction::Kill, Reaction::Quarantine];

#[derive(clap::Args)]
pub struct Settings {
    pub tenant: TenantName,
    /// Its share of a busy fleet, against the other tenants' [at first: 1]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    weight: Option<u32>,
    /// The most VMs at one time [at first: none]
    #[arg(long, value_name = "N", value_parser = count)]
    vms: Option<u64>,
    /// The most CPUs at one time [at first: none]
    #[arg(long, value_name = "N", value_parser = count)]
    cpus: Option<u64>,
    /// The most memory at one time [at first: none]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    memory: Option<u64>,
    /// The most tasks that wait [at first: 10000000]
    #[arg(long, value_name = "N", value_parser = count)]
    queued: Option<u64>,
    /// The most that its batches and blobs may take [at first: 64G]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    storage: Option<u64>,
    /// What a tripwire of low severity does to its VM [at first: record]
    #[arg(long, value_name = "REACTION", value_parser = one_of(REACTIONS, Reaction::name))]
    on_low: Option<Reaction>,
    /// The same for medium [at first: as for low]
    #[arg(long, value_name = "REACTION", value_parser = one_of(REACTIONS, Reaction::name))]
    on_medium: Option<Reaction>,
    /// The same for high [at first: as for medium]
    #[arg(long, value_name = "REACTION", value_parser = one_of(REACTIONS, Reaction::name))]
    on_high: Option<Reaction>,
    /// The only regions in which its work may run, as `eu,uk`, or `any` [at first: any]
    #[arg(long, value_name = "REGIONS", value_parser = residency)]
    residency: Option<Residency>,
}

fn residency(text: &str) -> Result<Residency> {
    let names = text.split(',').filter(|_| text != "any");
    let regions = names.map(|name| Ok(name.parse::<RegionName>()?.to_string()));
    Ok(Residency { regions: regions.collect::<Result<_>>()? })
}

fn count(text: &str) -> Result<u64> {
    let count = if text == "none" { Some(LIFTED) } else { text.parse().ok() };
    count.filter(|&count| count > 0).context("a quota is a number from 1, or `none`")
}

fn size(text: &str) -> Result<u64> {
    if text == "none" { Ok(LIFTED) } else { units::mebibytes(text) }
}

impl From<Settings> for Change {
    fn from(settings: Settings) -> Self {
        let Settings {
            tenant,
            weight,
            vms,
            cpus,
            memory,
            queued,
            storage,
            on_low,
            on_medium,
            on_high,
            residency,
        } = settings;
        let [vms, cpus, memory_mib, queued, storage_mib] =
            [vms, cpus, memory, queued, storage].map(Option::unwrap_or_default);
        let quota = Some(Quota { vms, cpus, memory_mib, queued, storage_mib });
        let [low, medium, high] = [on_low, on_medium, on_high].map(|chosen| chosen.map(Into::into));
        Self::SetTenant(SetTenant {
            name: tenant.to_string(),
            weight: weight.unwrap_or_default(),
            quota,
            reactions: Some(Reactions { low, medium, high }),
            residency,
        })
    }
}
