//! `mayfly tenant`: who may use the fleet, for what, and how much of it.

mod key;
mod rows;

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::value_parser;
use mayfly_client::Client;
use mayfly_proto::egress::{EVERYWHERE, canonical};
use mayfly_proto::id::{RegionName, TenantName};
use mayfly_proto::public::change::{Change, Residency, SetGrant, SetTenant};
use mayfly_proto::public::{Grant, Privilege, Quota, Scope, Tenant};
use mayfly_proto::types::{Reaction, Reactions};
use mayfly_proto::{saturate, unix_ms};

pub use self::key::state as key_state;
pub use self::rows::GrantRow;
use self::rows::{TenantRow, UsageRow};
use crate::listing::Listing;
use crate::options::one_of;
use crate::{connect, units};

/// What the wire takes for "no limit" in a change.
pub const LIFTED: u64 = u64::MAX;
const PRIVILEGES: [Privilege; 3] = [Privilege::Root, Privilege::Emulated, Privilege::Egress];
const REACTIONS: [Reaction; 3] = [Reaction::Record, Reaction::Kill, Reaction::Quarantine];

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum Action {
    /// Make a tenant, and print its first key, which has the `run` scope
    Create {
        #[command(flatten)]
        settings: Settings,
        /// Who answers for that key, for the inventory
        #[arg(long, value_name = "WHO")]
        owner: Option<String>,
    },
    /// Change a tenant's weight, quotas, residency or reactions to tripwires; `none` lifts a quota
    Update(Settings),
    /// List the tenants, with their quotas and grants
    List(Listing),
    /// Show the CPU and memory seconds that tenants have used in one region: the gateway's, or --region
    Usage {
        tenant: Option<TenantName>,
        #[command(flatten)]
        listing: Listing,
    },
    /// Allow a tenant something that is off by default
    Grant {
        tenant: TenantName,
        #[arg(value_parser = one_of(PRIVILEGES, Privilege::name))]
        privilege: Privilege,
        /// Why, for the record
        #[arg(long)]
        reason: String,
        /// How long it lasts
        #[arg(long, value_name = "DURATION", value_parser = units::duration)]
        expires: Duration,
        /// For `egress`: the most that its VMs may ask for [default: 0.0.0.0/0, all that is public]
        #[arg(long, value_name = "RULE", value_delimiter = ',')]
        allow: Vec<String>,
        /// For `egress`: what a sandbox from E2B's API gets unless it says otherwise [default: nothing]
        #[arg(long, value_name = "RULE", value_delimiter = ',')]
        default: Vec<String>,
        /// What makes up for the risk, for the inventory
        #[arg(long, value_name = "TEXT")]
        controls: Option<String>,
    },
    /// Take a grant away; what already runs goes on, but loses its network with `egress`
    Ungrant {
        tenant: TenantName,
        #[arg(value_parser = one_of(PRIVILEGES, Privilege::name))]
        privilege: Privilege,
        /// Why, for the record
        #[arg(long, default_value = "withdrawn")]
        reason: String,
    },
    /// Make, list and revoke API keys
    #[command(subcommand)]
    Key(key::Action),
}

#[derive(clap::Args)]
pub struct Settings {
    tenant: TenantName,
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

fn unix_ms_after(duration: Duration) -> u64 {
    unix_ms().saturating_add(saturate(duration.as_millis()))
}

pub async fn run(action: Action) -> Result<ExitCode> {
    let client = connect::client()?;
    match action {
        Action::Create { settings, owner } => {
            let name = settings.tenant.clone();
            ensure!(
                !client.list_tenants().await?.iter().any(|tenant| tenant.name == name.as_str()),
                "there is already a tenant {name}; `mayfly tenant update` changes it"
            );
            client.administer(settings.into()).await?;
            key::create(&client, &name, Scope::Run, "first".into(), owner, None).await?;
        }
        Action::Update(settings) => {
            visible(&client, Some(&settings.tenant)).await?;
            client.administer(settings.into()).await?;
        }
        Action::List(listing) => {
            listing.print(&Vec::from_iter(
                visible(&client, None).await?.into_iter().map(TenantRow::from),
            ))?;
        }
        Action::Usage { tenant, listing } => {
            let tenants = visible(&client, tenant.as_ref()).await?;
            listing.print(&Vec::from_iter(tenants.into_iter().map(UsageRow::from)))?;
        }
        Action::Grant { tenant, privilege, reason, expires, allow, default, controls } => {
            ensure!(
                privilege == Privilege::Egress || default.is_empty(),
                "--default belongs to the `egress` grant"
            );
            let grant = Grant {
                privilege: privilege.into(),
                reason,
                expires_unix_ms: unix_ms_after(expires),
                allow: ceiling(privilege, &allow)?,
                default_allow: canonical(&default)?,
                controls: controls.unwrap_or_default(),
                ..Grant::default()
            };
            client.administer(set_grant(&tenant, grant)).await?;
        }
        Action::Ungrant { tenant, privilege, reason } => {
            let expired = Grant { privilege: privilege.into(), reason, ..Grant::default() };
            client.administer(set_grant(&tenant, expired)).await?;
        }
        Action::Key(action) => key::run(&client, action).await?,
    }
    Ok(ExitCode::SUCCESS)
}

/// All that the caller may see, or the one that is named.
pub async fn visible(client: &Client, only: Option<&TenantName>) -> Result<Vec<Tenant>> {
    let mut tenants = client.list_tenants().await?;
    if let Some(name) = only {
        tenants.retain(|tenant| tenant.name == name.as_str());
        ensure!(!tenants.is_empty(), "there is no tenant {name} that this key can see");
    }
    Ok(tenants)
}

fn set_grant(tenant: &TenantName, grant: Grant) -> Change {
    Change::SetGrant(SetGrant { tenant: tenant.to_string(), grant: Some(grant) })
}

fn ceiling(privilege: Privilege, allow: &[String]) -> Result<Vec<String>> {
    let is_egress = privilege == Privilege::Egress;
    ensure!(is_egress || allow.is_empty(), "--allow belongs to the `egress` grant");
    Ok(if is_egress && allow.is_empty() { vec![EVERYWHERE.into()] } else { canonical(allow)? })
}

pub fn is_live(grant: &Grant) -> bool {
    grant.expires_unix_ms > unix_ms()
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
