//! Sandboxes as they are listed.

use std::collections::BTreeMap;

use mayfly_proto::public::settings::Exposure;
use mayfly_proto::public::{Sandbox, SandboxState};
use mayfly_proto::types::{Egress, Evidence, Spec};
use mayfly_proto::wish::region_named_by;
use serde::Serialize;

use crate::listing::{Row, brief};
use crate::units;

#[derive(Serialize)]
pub struct SpecRow {
    pub template: String,
    cpus: u32,
    pub memory_mib: u64,
    disk_mib: u64,
    profile: &'static str,
}

impl From<Spec> for SpecRow {
    fn from(spec: Spec) -> Self {
        let profile = spec.profile().name();
        let Spec { template, cpus, memory_mib, disk_mib, .. } = spec;
        Self { template, cpus, memory_mib, disk_mib, profile }
    }
}

#[derive(Serialize)]
pub struct SandboxRow {
    id: String,
    kind: &'static str,
    state: &'static str,
    #[serde(flatten)]
    spec: SpecRow,
    region: String,
    worker: String,
    isolation: Option<&'static str>,
    created: String,
    tenant: String,
    agent: String,
    allow: Vec<String>,
    secrets: Vec<String>,
    evidence: Option<EvidenceRow>,
    tags: BTreeMap<String, String>,
    ends: Option<String>,
    on_timeout: &'static str,
    wakes_on_use: bool,
    public_ports: Vec<u32>,
    /// Anyone who knows its id reaches its HTTP ports.
    open_ports: bool,
    saved_bytes: u64,
    kernel: String,
    rebooted: Option<String>,
}

#[derive(Serialize)]
struct EvidenceRow {
    bytes: u64,
    digest: String,
}

impl From<Sandbox> for SandboxRow {
    fn from(sandbox: Sandbox) -> Self {
        let spec = sandbox.spec.clone().unwrap_or_default();
        let settings = sandbox.settings.clone().unwrap_or_default();
        let Egress { allow, secrets, .. } = spec.egress.clone().unwrap_or_default();
        Self {
            kind: if sandbox.task { "task" } else { "sandbox" },
            state: match sandbox.state() {
                SandboxState::Queued => "queued",
                SandboxState::Starting => "starting",
                SandboxState::Running => "running",
                SandboxState::Paused => "paused",
                SandboxState::Ended => "ended",
                SandboxState::Quarantined => "quarantined",
            },
            isolation: sandbox.isolation().name(),
            created: units::show_time(sandbox.created_unix_ms),
            region: region_named_by(&sandbox.id).into(),
            id: sandbox.id,
            agent: spec.agent.clone(),
            spec: spec.into(),
            worker: sandbox.worker,
            tenant: sandbox.tenant,
            allow,
            secrets,
            evidence: sandbox
                .evidence
                .map(|Evidence { bytes, digest }| EvidenceRow { bytes, digest }),
            tags: sandbox.tags,
            ends: units::show_time_if_set(sandbox.ends_unix_ms),
            on_timeout: if sandbox.pause_at_end { "pause" } else { "kill" },
            wakes_on_use: settings.wakes_on_use,
            public_ports: sandbox.public_ports,
            open_ports: settings.exposure() == Exposure::Open,
            saved_bytes: sandbox.saved_bytes,
            kernel: sandbox.kernel,
            rebooted: Some(sandbox.rebooted).filter(|reason| !reason.is_empty()),
        }
    }
}

impl Row for SandboxRow {
    const HEADINGS: &[&str] = &[
        "ID", "KIND", "STATE", "TEMPLATE", "CPUS", "MEMORY", "PROFILE", "REGION", "WORKER",
        "CREATED", "EGRESS", "TAGS",
    ];

    fn cells(&self) -> Vec<String> {
        vec![
            self.id.clone(),
            self.kind.into(),
            self.state.into(),
            self.spec.template.clone(),
            self.spec.cpus.to_string(),
            units::show_mebibytes(self.spec.memory_mib),
            self.spec.profile.into(),
            self.region.clone(),
            self.worker.clone(),
            self.created.clone(),
            brief(&self.allow),
            brief(&Vec::from_iter(self.tags.iter().map(|(key, value)| format!("{key}={value}")))),
        ]
    }
}
