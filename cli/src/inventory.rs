//! `mayfly inventory`: all that can run code, and how far it can reach.

use std::process::ExitCode;

use anyhow::Result;
use mayfly_proto::id::key_id;
use mayfly_proto::public::{Privilege, Scope, Tenant};
use mayfly_proto::types::{Isolation, Profile};
use serde::Serialize;

use crate::listing::{self, Listing, Row, brief};
use crate::tenant::{GrantRow, is_live, key_state};
use crate::{connect, terminal, units};

pub async fn run(listing: Listing) -> Result<ExitCode> {
    let tenants = connect::client()?.list_tenants().await?;
    listing.print(&Vec::from_iter(tenants.iter().flat_map(entries)))?;
    let grants = tenants.iter().flat_map(|tenant| {
        live_grants(tenant).map(|grant| TenantGrant { tenant: &tenant.name, grant })
    });
    let grants = Vec::from_iter(grants);
    if !listing.json && !grants.is_empty() {
        terminal::print_line("")?;
        listing::print_table(&grants)?;
    }
    Ok(ExitCode::SUCCESS)
}

/// A key with what it can ask for, or an agent label with what it has asked for with that key.
#[derive(Clone, Serialize)]
struct Entry {
    kind: &'static str,
    tenant: String,
    key: String,
    agent: Option<String>,
    label: String,
    scope: &'static str,
    owner: String,
    expires: Option<String>,
    last_seen: Option<String>,
    isolation: Vec<&'static str>,
    profile: &'static str,
    egress: Vec<String>,
    secrets: Vec<String>,
    grants: Vec<GrantRow>,
}

fn live_grants(tenant: &Tenant) -> impl Iterator<Item = GrantRow> {
    tenant.grants.iter().filter(|grant| is_live(grant)).cloned().map(GrantRow::from)
}

fn entries(tenant: &Tenant) -> Vec<Entry> {
    let grant = |privilege| {
        tenant.grants.iter().find(|grant| grant.privilege() == privilege && is_live(grant))
    };
    let profile = |root| if root { Profile::Root } else { Profile::Strict }.name();
    let isolation =
        [Some(Isolation::Firecracker), grant(Privilege::Emulated).map(|_| Isolation::Emulated)];
    let ceiling = grant(Privilege::Egress).map_or(&[][..], |grant| &grant.allow);
    let mut entries = Vec::new();
    for key in
        tenant.keys.iter().filter(|key| key.scope() >= Scope::Run && key_state(key) == "live")
    {
        let id = key_id(&key.digest);
        let entry = Entry {
            kind: "key",
            tenant: tenant.name.clone(),
            key: id.into(),
            agent: None,
            label: key.label.clone(),
            scope: key.scope().name(),
            owner: key.owner.clone(),
            expires: units::show_time_if_set(key.expires_unix_ms),
            last_seen: None,
            isolation: isolation.into_iter().flatten().filter_map(Isolation::name).collect(),
            profile: profile(grant(Privilege::Root).is_some()),
            egress: ceiling.into(),
            secrets: tenant.secrets.iter().map(|secret| secret.name.clone()).collect(),
            grants: live_grants(tenant).collect(),
        };
        entries.push(entry.clone());
        for agent in tenant.agents.iter().filter(|agent| agent.key == id && !agent.label.is_empty())
        {
            let mut egress = agent.allow.clone();
            if agent.more_rules {
                egress.extend(ceiling.iter().filter(|rule| !agent.allow.contains(rule)).cloned());
            }
            entries.push(Entry {
                kind: "agent",
                agent: Some(agent.label.clone()),
                last_seen: Some(units::show_time(agent.last_unix_ms)),
                profile: profile(agent.root),
                egress,
                secrets: agent.secrets.clone(),
                ..entry.clone()
            });
        }
    }
    entries
}

impl Row for Entry {
    const HEADINGS: &[&str] =
        &["TENANT", "KEY", "SCOPE", "AGENT", "OWNER", "ISOLATION", "PROFILE", "EGRESS", "SECRETS"];

    fn cells(&self) -> Vec<String> {
        vec![
            self.tenant.clone(),
            self.key.clone(),
            self.scope.into(),
            self.agent.clone().unwrap_or_default(),
            self.owner.clone(),
            self.isolation.join(","),
            self.profile.into(),
            brief(&self.egress),
            brief(&self.secrets),
        ]
    }
}

#[derive(Serialize)]
struct TenantGrant<'a> {
    tenant: &'a str,
    grant: GrantRow,
}

impl Row for TenantGrant<'_> {
    const HEADINGS: &'static [&'static str] =
        &["TENANT", "GRANT", "ALLOWS", "EXPIRES", "GIVEN BY", "REASON", "CONTROLS"];

    fn cells(&self) -> Vec<String> {
        let GrantRow { privilege, allow, expires, granted_by, reason, controls, .. } =
            self.grant.clone();
        let (tenant, expires) = (self.tenant.into(), expires.unwrap_or_default());
        vec![tenant, privilege.into(), brief(&allow), expires, granted_by, reason, controls]
    }
}

#[cfg(test)]
mod tests {
    use mayfly_proto::public::{Agent, Grant, Key};

    use super::*;

    #[test]
    fn only_live_keys_that_run_code_and_live_grants_count() {
        let key = |id: &str, scope: Scope| Key {
            digest: id.into(),
            scope: scope.into(),
            ..Key::default()
        };
        let agent = |key: &str| Agent {
            label: "bot".into(),
            key: key.into(),
            allow: vec!["a.test".into()],
            ..Agent::default()
        };
        let grant = |privilege: Privilege, expires_unix_ms| Grant {
            privilege: privilege.into(),
            expires_unix_ms,
            allow: vec!["*.test".into()],
            ..Grant::default()
        };
        let tenant = Tenant {
            keys: vec![
                key("reader", Scope::Read),
                Key { revoked: true, ..key("revoked", Scope::Run) },
                Key { expires_unix_ms: 1, ..key("expired", Scope::Admin) },
                key("live", Scope::Run),
            ],
            agents: vec![agent("revoked"), agent("live")],
            grants: vec![grant(Privilege::Root, 1), grant(Privilege::Egress, u64::MAX)],
            ..Tenant::default()
        };
        let entries = entries(&tenant);
        let found = entries.iter().map(|entry| {
            (entry.kind, &*entry.key, entry.profile, &*entry.egress[0], entry.grants.len())
        });
        assert_eq!(
            Vec::from_iter(found),
            [("key", "live", "strict", "*.test", 1), ("agent", "live", "strict", "a.test", 1)]
        );
    }
}
