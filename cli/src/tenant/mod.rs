//! `mayfly tenant`: who may use the fleet, for what, and how much of it.

mod key;
mod rows;
mod settings;

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, ensure};
use mayfly_client::Client;
use mayfly_proto::egress::{EVERYWHERE, canonical};
use mayfly_proto::id::TenantName;
use mayfly_proto::public::change::{Change, SetGrant};
use mayfly_proto::public::{Grant, Privilege, Scope, Tenant};
use mayfly_proto::{saturate, unix_ms};

pub use self::key::state as key_state;
pub use self::rows::GrantRow;
use self::rows::{TenantRow, UsageRow};
pub use self::settings::LIFTED;
use self::settings::Settings;
use crate::listing::Listing;
use crate::options::one_of;
use crate::{connect, units};

const PRIVILEGES: [Privilege; 3] = [Privilege::Root, Privilege::Emulated, Privilege::Egress];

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
