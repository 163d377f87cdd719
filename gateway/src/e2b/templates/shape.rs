//! The size of a template's VMs. E2B fixes it at the build, so it is kept in the template's labels.

use std::collections::BTreeMap;

use mayfly_proto::types::{ImageConfig, Profile, Spec};
use serde::{Deserialize, Serialize};

use crate::Gateway;
use crate::auth::Caller;

const LABELS: [&str; 3] = ["mayfly.e2b.cpus", "mayfly.e2b.memory-mib", "mayfly.e2b.disk-mib"];

/// Zero takes Mayfly's default.
#[derive(Clone, Copy, Default, Deserialize, Serialize)]
pub struct Shape {
    pub cpus: u32,
    pub memory_mib: u64,
    pub disk_mib: u64,
}

impl Shape {
    /// None unless E2B's API has built it.
    pub fn of(config: &ImageConfig) -> Option<Self> {
        let [cpus, memory_mib, disk_mib] = LABELS.map(|label| config.labels.get(label));
        Some(Self {
            cpus: cpus?.parse().ok()?,
            memory_mib: memory_mib?.parse().ok()?,
            disk_mib: disk_mib?.parse().ok()?,
        })
    }

    pub fn labels(self) -> BTreeMap<String, String> {
        let values = [self.cpus.into(), self.memory_mib, self.disk_mib];
        LABELS.map(Into::into).into_iter().zip(values.map(|value| value.to_string())).collect()
    }

    pub fn spec(self) -> Spec {
        let Self { cpus, memory_mib, disk_mib } = self;
        Spec { cpus, memory_mib, disk_mib, ..Spec::default() }
    }
}

/// The template, at the size that its build asked for.
pub fn shape_of(gateway: &Gateway, caller: &Caller, name: &str) -> Spec {
    let state = gateway.scheduler.state();
    let alias = state.records.tenants[&caller.tenant].templates.get(name);
    let config = alias.and_then(|alias| state.records.template(&alias.digest)?.config.as_ref());
    Spec { template: name.into(), ..config.and_then(Shape::of).unwrap_or_default().spec() }
}

/// The VM of a new sandbox. A size that its request names goes before the template's.
pub fn sandbox_spec(shape: Spec, cpus: Option<u32>, memory_mib: Option<u64>) -> Spec {
    let (cpus, memory_mib) = (cpus.unwrap_or(shape.cpus), memory_mib.unwrap_or(shape.memory_mib));
    Spec { cpus, memory_mib, profile: Profile::Root.into(), ..shape }
}
