//! Saved sandboxes that a tenant keeps, to start copies from.

use mayfly_proto::public;
use prost::Message;
use tonic::Status;

use super::State;
use super::files::overhead;
use super::singles::reused_key;
use crate::format::{Named, Snapshot, Source, TakeSnapshot};

const MAX_SNAPSHOTS: usize = 100_000;

impl Snapshot {
    pub(super) fn overhead(&self) -> u64 {
        let keepsakes = self.keepsakes.as_ref().map_or(0, Message::encoded_len);
        overhead(self.spec.as_ref().map_or(0, Message::encoded_len) + keepsakes)
    }

    /// Empty if it has none.
    pub fn name(&self) -> &str {
        self.keepsakes.as_ref().map_or("", |keepsakes| &keepsakes.name)
    }
}

impl State {
    /// Whether the tenant has this snapshot already. If not, it must have room for it. One that
    /// has a name is taken anew each time.
    pub fn has_snapshot(&self, tenant: &str, id: &str, sandbox_id: &str) -> Result<bool, Status> {
        let owner = &self.records.tenants[tenant];
        match owner.snapshots.get(id) {
            Some(known) if !known.name().is_empty() => self.check_storage(tenant).map(|()| false),
            Some(known) if known.sandbox_id == sandbox_id => Ok(true),
            Some(_) => Err(reused_key()),
            None if owner.snapshots.len() >= MAX_SNAPSHOTS => Err(Status::resource_exhausted(
                format!("a tenant has at most {MAX_SNAPSHOTS} snapshots; delete one first"),
            )),
            None => self.check_storage(tenant).map(|()| false),
        }
    }

    pub(super) fn take_snapshot(
        &mut self,
        TakeSnapshot { tenant, id, spec, source, keepsakes }: TakeSnapshot,
    ) -> Result<(), Status> {
        let Source { id: sandbox_id, saved, worker } = source.unwrap_or_default();
        let (spec, saved) = (spec.unwrap_or_default(), saved.unwrap_or_default());
        if self.has_snapshot(&tenant, &id, &sandbox_id)? {
            return Ok(());
        }
        self.check_source(&tenant, &spec, &saved)?;
        self.hold_manifest(&spec.template_digest);
        let (saved, created_unix_ms) = (self.keep_saved(&tenant, saved), self.time().unix_ms);
        let snapshot =
            Snapshot { sandbox_id, spec: Some(spec), saved, worker, created_unix_ms, keepsakes };
        self.delete_snapshot(Named { tenant: tenant.clone(), name: id.clone() })?;
        self.index.account(&tenant).stored_bytes += snapshot.overhead();
        self.tenant_mut(&tenant)?.snapshots.insert(id, snapshot);
        Ok(())
    }

    pub(super) fn delete_snapshot(&mut self, Named { tenant, name }: Named) -> Result<(), Status> {
        if let Some(snapshot) = self.tenant_mut(&tenant)?.snapshots.remove(&name) {
            self.index.account(&tenant).stored_bytes -= snapshot.overhead();
            self.release_manifest(&snapshot.saved);
            self.release_manifest(&snapshot.spec.unwrap_or_default().template_digest);
        }
        Ok(())
    }

    pub fn snapshot(&self, tenant: &str, id: &str) -> Result<&Snapshot, Status> {
        let snapshot = self.records.tenants[tenant].snapshots.get(id);
        snapshot.ok_or_else(|| Status::not_found(format!("there is no snapshot {id:.64?}")))
    }

    pub fn snapshot_view(&self, id: &str, snapshot: &Snapshot) -> public::Snapshot {
        let saved = self.records.saved(&snapshot.saved);
        public::Snapshot {
            id: id.into(),
            name: snapshot.name().into(),
            sandbox_id: snapshot.sandbox_id.clone(),
            spec: snapshot.spec.clone(),
            created_unix_ms: snapshot.created_unix_ms,
            new_bytes: saved.map_or(0, |saved| saved.new_bytes),
            kernel: saved.map(|saved| saved.kernel.clone()).unwrap_or_default(),
        }
    }
}
