//! Tenants and their usage, as listings.

use mayfly_proto::public::{Grant, Quota, Tenant};
use mayfly_proto::types::Severity;
use serde::Serialize;

use crate::listing::Row;
use crate::units::{show_mebibytes, show_time_if_set};

#[derive(Serialize)]
pub struct TenantRow {
    name: String,
    weight: u32,
    /// Null where there is no limit.
    quota: Amounts<Option<u64>>,
    in_use: Amounts<u64>,
    grants: Vec<GrantRow>,
    reactions: ReactionsRow,
    secrets: Vec<String>,
    /// Empty for any region.
    residency: Vec<String>,
}

#[derive(Serialize)]
struct Amounts<T> {
    vms: T,
    cpus: T,
    memory_mib: T,
    queued: T,
    storage_mib: T,
}

impl<T> Amounts<T> {
    fn new(quota: Option<Quota>, convert: fn(u64) -> T) -> Self {
        let Quota { vms, cpus, memory_mib, queued, storage_mib } = quota.unwrap_or_default();
        let [vms, cpus, memory_mib, queued, storage_mib] =
            [vms, cpus, memory_mib, queued, storage_mib].map(convert);
        Self { vms, cpus, memory_mib, queued, storage_mib }
    }
}

#[derive(Serialize)]
struct ReactionsRow {
    low: &'static str,
    medium: &'static str,
    high: &'static str,
}

#[derive(Clone, Serialize)]
pub struct GrantRow {
    pub privilege: &'static str,
    live: bool,
    /// Null once it has been taken away.
    pub expires: Option<String>,
    pub reason: String,
    pub granted_by: String,
    pub allow: Vec<String>,
    pub default: Vec<String>,
    pub controls: String,
}

impl From<Grant> for GrantRow {
    fn from(grant: Grant) -> Self {
        Self {
            privilege: grant.privilege().name(),
            live: super::is_live(&grant),
            expires: show_time_if_set(grant.expires_unix_ms),
            reason: grant.reason,
            granted_by: grant.granted_by,
            allow: grant.allow,
            default: grant.default_allow,
            controls: grant.controls,
        }
    }
}

impl From<Tenant> for TenantRow {
    fn from(
        Tenant { name, weight, quota, in_use, grants, reactions, secrets, residency, .. }: Tenant,
    ) -> Self {
        let [low, medium, high] = [Severity::Low, Severity::Medium, Severity::High]
            .map(|severity| reactions.unwrap_or_default().to(severity).name());
        Self {
            name,
            weight,
            quota: Amounts::new(quota, |limit| (limit > 0).then_some(limit)),
            in_use: Amounts::new(in_use, |amount| amount),
            grants: grants.into_iter().map(GrantRow::from).collect(),
            reactions: ReactionsRow { low, medium, high },
            secrets: secrets.into_iter().map(|secret| secret.name).collect(),
            residency,
        }
    }
}

impl Row for TenantRow {
    const HEADINGS: &[&str] =
        &["NAME", "WEIGHT", "VMS", "CPUS", "MEMORY", "QUEUED", "STORAGE", "GRANTS", "RESIDENCY"];

    fn cells(&self) -> Vec<String> {
        let Self { name, weight, quota, in_use, grants, residency, .. } = self;
        let share = |used, limit: Option<u64>, show: fn(u64) -> String| {
            Vec::from_iter([used].into_iter().chain(limit).map(show)).join("/")
        };
        let count = |count: u64| count.to_string();
        let live = grants.iter().filter(|grant| grant.live).map(|grant| grant.privilege);
        vec![
            name.clone(),
            weight.to_string(),
            share(in_use.vms, quota.vms, count),
            share(in_use.cpus, quota.cpus, count),
            share(in_use.memory_mib, quota.memory_mib, show_mebibytes),
            share(in_use.queued, quota.queued, count),
            share(in_use.storage_mib, quota.storage_mib, show_mebibytes),
            Vec::from_iter(live).join(","),
            residency.join(","),
        ]
    }
}

#[derive(Serialize)]
pub struct UsageRow {
    tenant: String,
    ended: u64,
    cpu_seconds: f64,
    memory_gib_seconds: f64,
}

impl From<Tenant> for UsageRow {
    fn from(Tenant { name, usage, .. }: Tenant) -> Self {
        let usage = usage.unwrap_or_default();
        Self {
            tenant: name,
            ended: usage.ended,
            cpu_seconds: usage.cpu_ms as f64 / 1000.0,
            memory_gib_seconds: usage.memory_mib_ms as f64 / 1024.0 / 1000.0,
        }
    }
}

impl Row for UsageRow {
    const HEADINGS: &[&str] = &["TENANT", "ENDED", "CPU-SECONDS", "GIB-SECONDS"];

    fn cells(&self) -> Vec<String> {
        let Self { tenant, ended, cpu_seconds, memory_gib_seconds } = self;
        vec![
            tenant.clone(),
            ended.to_string(),
            format!("{cpu_seconds:.1}"),
            format!("{memory_gib_seconds:.1}"),
        ]
    }
}
