//! Keeps a VM as evidence.

use std::fs::File;
use std::sync::Arc;

use anyhow::{Context, Result};
use mayfly_proto::fleet::EvidenceOf;
use mayfly_proto::types::{Evidence, Exit};
use serde_json::json;

use super::Sandbox;
use super::journal::Record;
use crate::evidence::{Locker, Scene};
use crate::jail::Jail;
use crate::vmm::file::DISK;

impl Sandbox {
    /// The VM stays frozen. If nothing can be kept, the exit's reason says why.
    pub(super) async fn quarantine(
        &self,
        jail: Option<&Jail>,
        exit: &mut Exit,
        is_automatic: bool,
        locker: &Arc<Locker>,
    ) {
        if self.state.borrow().evidence.is_some() {
            return;
        }
        match self.gather(jail, exit, is_automatic, Arc::clone(locker)).await {
            Ok(evidence) => {
                let _reported_all_the_same = self
                    .journal
                    .append(&Record { evidence: Some(evidence.clone()), ..Record::default() });
                self.state.send_modify(|state| state.evidence = Some(evidence));
            }
            Err(error) => exit.reason += &format!("; no evidence was kept, as {error:#}"),
        }
    }

    async fn gather(
        &self,
        jail: Option<&Jail>,
        exit: &Exit,
        is_automatic: bool,
        locker: Arc<Locker>,
    ) -> Result<Evidence> {
        let jail = jail.context("it had no VM")?;
        let vmm = jail.inspect(true).await;
        let about = json!({
            "id": self.attempt.sandbox_id,
            "tenant": self.tenant,
            "reason": exit.reason,
            "unix_ms": mayfly_proto::unix_ms(),
            "template": self.spec.template,
            "profile": self.spec.profile().name(),
            "no_memory_because": vmm.as_ref().err().map(|error| format!("{error:#}")),
            "denied": Vec::from_iter(exit.denied.iter().map(|one| json!({"target": one.target, "reason": one.reason}))),
            "alerts": Vec::from_iter(exit.alerts.iter().map(|one| json!({"tripwire": one.tripwire().name(), "detail": one.detail}))),
        });
        let of = EvidenceOf { tenant: self.tenant.clone(), id: self.attempt.sandbox_id.clone() };
        let scene = Scene {
            of,
            about,
            vmm: vmm.ok(),
            disk: File::open(jail.private_path(DISK))?,
            is_automatic,
        };
        crate::blocking(move || locker.keep(scene)).await
    }
}
