//! `mayfly tenant`: who may use the fleet, for what, and how much of it.

mod key;
mod rows;

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::value_parser;
use mayfly_client::Client;
use mayfly_proto::id::TenantName;
use mayfly_proto::public::change::{Change, SetGrant, SetTenant};
use mayfly_proto::public::{Grant, Privilege, Quota, Scope, Tenant};
use mayfly_proto::{saturate, unix_ms};

use self::rows::{TenantRow, UsageRow};
use crate::listing::Listing;
use crate::{connect, units};

/// What the wire takes for "no limit" in a change.
const LIFTED: u64 = u64::MAX;
const PRIVILEGES: [Privilege; 3] = [Privilege::Root, Privilege::Emulated, Privilege::Egress];

#[derive(clap::Subcommand)]
pub enum Action {
    /// Make a tenant, and print its first key, which has the `run` scope
    Create(Settings),
    /// Change a tenant's weight or quotas; `none` lifts a quota
    Update(Settings),
    /// List the tenants, with their quotas and grants
    List(Listing),
    /// Show the CPU and memory seconds that tenants have used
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
    },
    /// Take a grant away; what already runs goes on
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
}

fn count(text: &str) -> Result<u64> {
    let count = if text == "none" { Some(LIFTED) } else { text.parse().ok() };
    count.filter(|&count| count > 0).context("a quota is a number from 1, or `none`")
}

fn size(text: &str) -> Result<u64> {
    if text == "none" { Ok(LIFTED) } else { units::mebibytes(text) }
}

/// Parses an enum of the contract by the names that every interface uses.
fn one_of<T: Copy + Send + Sync + 'static>(
    all: [T; 3],
    name: fn(T) -> &'static str,
) -> impl TypedValueParser<Value = T> {
    PossibleValuesParser::new(all.map(name)).map(move |text| {
        all.into_iter().find(|&one| name(one) == text).expect("clap has checked it")
    })
}

fn unix_ms_after(duration: Duration) -> u64 {
    unix_ms().saturating_add(saturate(duration.as_millis()))
}

pub async fn run(action: Action) -> Result<ExitCode> {
    let client = connect::client()?;
    match action {
        Action::Create(settings) => {
            let name = settings.tenant.clone();
            ensure!(
                !client.list_tenants().await?.iter().any(|tenant| tenant.name == name.as_str()),
                "there is already a tenant {name}; `mayfly tenant update` changes it"
            );
            client.administer(settings.into()).await?;
            key::create(&client, &name, Scope::Run, "first".into(), None).await?;
        }
        Action::Update(settings) => {
            tenants(&client, Some(&settings.tenant)).await?;
            client.administer(settings.into()).await?;
        }
        Action::List(listing) => {
            listing.print(&Vec::from_iter(
                tenants(&client, None).await?.into_iter().map(TenantRow::from),
            ))?;
        }
        Action::Usage { tenant, listing } => {
            let tenants = tenants(&client, tenant.as_ref()).await?;
            listing.print(&Vec::from_iter(tenants.into_iter().map(UsageRow::from)))?;
        }
        Action::Grant { tenant, privilege, reason, expires } => {
            client.administer(grant(&tenant, privilege, reason, unix_ms_after(expires))).await?;
        }
        Action::Ungrant { tenant, privilege, reason } => {
            client.administer(grant(&tenant, privilege, reason, 0)).await?;
        }
        Action::Key(action) => key::run(&client, action).await?,
    }
    Ok(ExitCode::SUCCESS)
}

/// All that the caller may see, or the one that is named.
async fn tenants(client: &Client, only: Option<&TenantName>) -> Result<Vec<Tenant>> {
    let mut tenants = client.list_tenants().await?;
    if let Some(name) = only {
        tenants.retain(|tenant| tenant.name == name.as_str());
        ensure!(!tenants.is_empty(), "there is no tenant {name} that this key can see");
    }
    Ok(tenants)
}

fn grant(
    tenant: &TenantName,
    privilege: Privilege,
    reason: String,
    expires_unix_ms: u64,
) -> Change {
    let grant = Grant { privilege: privilege.into(), reason, expires_unix_ms, ..Grant::default() };
    Change::SetGrant(SetGrant { tenant: tenant.to_string(), grant: Some(grant) })
}

impl From<Settings> for Change {
    fn from(Settings { tenant, weight, vms, cpus, memory, queued, storage }: Settings) -> Self {
        let [vms, cpus, memory_mib, queued, storage_mib] =
            [vms, cpus, memory, queued, storage].map(Option::unwrap_or_default);
        let quota = Some(Quota { vms, cpus, memory_mib, queued, storage_mib });
        Self::SetTenant(SetTenant {
            name: tenant.to_string(),
            weight: weight.unwrap_or_default(),
            quota,
        })
    }
}
