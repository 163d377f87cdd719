//! `mayfly tenant key`. A key is made here, and the fleet is told only its digest.

use std::time::Duration;

use anyhow::Result;
use mayfly_client::Client;
use mayfly_proto::id::{self, TenantName};
use mayfly_proto::public::change::Change;
use mayfly_proto::public::{Key, Scope};
use mayfly_proto::unix_ms;
use serde::Serialize;

use super::{unix_ms_after, visible};
use crate::listing::{Listing, Row};
use crate::options::one_of;
use crate::{terminal, units};

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum Action {
    /// Make a key, and print it this once
    Create {
        tenant: TenantName,
        /// `read` only looks, `run` also starts and stops work, and `admin` rules the whole fleet
        #[arg(long, default_value = "run", value_parser = one_of([Scope::Read, Scope::Run, Scope::Admin], Scope::name))]
        scope: Scope,
        /// What it is for
        #[arg(long)]
        label: Option<String>,
        /// Who answers for it, for the inventory
        #[arg(long, value_name = "WHO")]
        owner: Option<String>,
        /// How long it lasts [default: for ever]
        #[arg(long, value_name = "DURATION", value_parser = units::duration)]
        expires: Option<Duration>,
    },
    /// List keys by their ids
    List {
        tenant: Option<TenantName>,
        #[command(flatten)]
        listing: Listing,
    },
    /// Refuse a key from now on
    Revoke { id: String },
}

pub async fn run(client: &Client, action: Action) -> Result<()> {
    match action {
        Action::Create { tenant, scope, label, owner, expires } => {
            create(client, &tenant, scope, label.unwrap_or_default(), owner, expires).await
        }
        Action::List { tenant, listing } => {
            let keys =
                visible(client, tenant.as_ref()).await?.into_iter().flat_map(|tenant| tenant.keys);
            listing.print(&Vec::from_iter(keys.map(KeyRow::from)))
        }
        Action::Revoke { id } => Ok(client.administer(Change::RevokeKey(id)).await?),
    }
}

pub async fn create(
    client: &Client,
    tenant: &TenantName,
    scope: Scope,
    label: String,
    owner: Option<String>,
    expires: Option<Duration>,
) -> Result<()> {
    let secret = id::new_api_key();
    let digest = id::digest(&secret);
    let key = Key {
        digest: digest.clone(),
        tenant: tenant.to_string(),
        scope: scope.into(),
        label,
        expires_unix_ms: expires.map_or(0, unix_ms_after),
        revoked: false,
        owner: owner.unwrap_or_default(),
    };
    client.administer(Change::AddKey(key)).await?;
    terminal::complain(format_args!(
        "this key is not shown again; its id is {}",
        id::key_id(&digest)
    ));
    terminal::print_line(secret)
}

pub fn state(key: &Key) -> &'static str {
    match key.expires_unix_ms {
        _ if key.revoked => "revoked",
        ms if (1..unix_ms()).contains(&ms) => "expired",
        _ => "live",
    }
}

#[derive(Serialize)]
struct KeyRow {
    id: String,
    tenant: String,
    scope: &'static str,
    state: &'static str,
    expires: Option<String>,
    label: String,
    owner: String,
}

impl From<Key> for KeyRow {
    fn from(key: Key) -> Self {
        Self {
            id: id::key_id(&key.digest).into(),
            scope: key.scope().name(),
            state: state(&key),
            expires: units::show_time_if_set(key.expires_unix_ms),
            tenant: key.tenant,
            label: key.label,
            owner: key.owner,
        }
    }
}

impl Row for KeyRow {
    const HEADINGS: &[&str] = &["ID", "TENANT", "SCOPE", "STATE", "EXPIRES", "LABEL", "OWNER"];

    fn cells(&self) -> Vec<String> {
        let Self { id, tenant, scope, state, expires, label, owner } = self;
        [id, tenant, *scope, *state, expires.as_deref().unwrap_or_default(), label, owner]
            .map(String::from)
            .into()
    }
}
