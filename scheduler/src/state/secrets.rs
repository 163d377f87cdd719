//! Tenants' secrets. The state has them only sealed, and never the keys that open them.

use std::collections::BTreeSet;

use mayfly_proto::fleet::Attempt;
use mayfly_proto::public::SecretRequest;
use mayfly_proto::types::{Secret, Spec};
use tonic::Status;

use super::deeds::deed;
use super::{Effects, State};
use crate::format::{SealedSecret, SetSecret, Tenant};

/// Of one tenant.
pub(super) const MAX_SECRETS: usize = 1024;
/// These are counted apart, since every sandbox may have its own.
const MAX_TEMPORARY: usize = 8192;
/// A temporary secret is set just before the request that names it.
const UNNAMED_MS: u64 = 60_000;

impl SealedSecret {
    pub(crate) fn rules(&self) -> &Secret {
        self.secret.as_ref().expect("a secret is set with its rules")
    }
}

impl Tenant {
    /// Says whether there was one.
    fn remove_secret(&mut self, name: &str) -> bool {
        let Some(deleted) = self.secrets.remove(name) else { return false };
        self.deleted_version = self.deleted_version.max(deleted.rules().version);
        true
    }
}

fn names(spec: &Spec, secret: &String) -> bool {
    spec.egress.iter().any(|egress| egress.secrets.contains(secret))
}

impl State {
    pub(super) fn set_secret(
        &mut self,
        SetSecret { tenant: owner, sealed }: SetSecret,
        by: String,
        effects: &mut Effects,
    ) -> Result<(), Status> {
        let (mut sealed, unix_ms) = (sealed.unwrap_or_default(), self.time().unix_ms);
        let (tenant, secret) = (self.tenant_mut(&owner)?, sealed.secret.get_or_insert_default());
        // Its name stands for its value, so the VMs that have it need not hear of it again.
        if let Some(known) =
            tenant.secrets.get_mut(&secret.name).and_then(|one| one.secret.as_mut())
            && known.temporary
            && secret.temporary
        {
            known.set_unix_ms = unix_ms;
            return Ok(());
        }
        let alike = tenant.secrets.values().filter(|one| one.rules().temporary == secret.temporary);
        let most = if secret.temporary { MAX_TEMPORARY } else { MAX_SECRETS };
        if !tenant.secrets.contains_key(&secret.name) && alike.count() >= most {
            return Err(Status::resource_exhausted(if secret.temporary {
                format!(
                    "a tenant's sandboxes add at most {MAX_TEMPORARY} different headers; wait for some to end"
                )
            } else {
                format!("a tenant has at most {MAX_SECRETS} secrets; delete one first")
            }));
        }
        (secret.version, secret.set_unix_ms, secret.set_by) = (0, unix_ms, by);
        self.keep_secret(&owner, sealed, effects)
    }

    /// A copy keeps its version, unless this region's workers may have had that one.
    pub(super) fn keep_secret(
        &mut self,
        owner: &str,
        mut sealed: SealedSecret,
        effects: &mut Effects,
    ) -> Result<(), Status> {
        let (tenant, secret) = (self.tenant_mut(owner)?, sealed.secret.get_or_insert_default());
        let known = tenant.secrets.get(&secret.name);
        let last_version = known.map_or(tenant.deleted_version, |known| known.rules().version);
        secret.version = secret.version.max(last_version + 1);
        let (name, key) = (secret.name.clone(), sealed.key.clone());
        tenant.secrets.insert(name.clone(), sealed);
        self.records.sealing_keys.retain(|known| *known != key);
        self.forget_unused_keys();
        self.records.sealing_keys.push(key);
        self.police(owner, |spec| names(spec, &name), effects);
        Ok(())
    }

    pub(super) fn delete_secret(
        &mut self,
        SecretRequest { tenant: owner, name }: SecretRequest,
        effects: &mut Effects,
    ) -> Result<(), Status> {
        if self.tenant_mut(&owner)?.remove_secret(&name) {
            self.forget_unused_keys();
            self.police(&owner, |spec| names(spec, &name), effects);
        }
        Ok(())
    }

    /// Deletes the temporary ones that nothing names.
    pub(super) fn expire_secrets(&mut self, effects: &mut Effects) {
        let (records, before_ms) = (&self.records, self.time().unix_ms.saturating_sub(UNNAMED_MS));
        let mut unnamed = BTreeSet::new();
        for (owner, tenant) in &records.tenants {
            let secrets = tenant.secrets.values().map(SealedSecret::rules);
            let old = secrets.filter(|one| one.temporary && one.set_unix_ms < before_ms);
            unnamed.extend(old.map(|secret| (owner, &secret.name)));
        }
        if unnamed.is_empty() {
            return;
        }
        let singles = records.singles.values().map(|single| (&single.tenant, single.spec()));
        let batches = records.batches.values().filter(|batch| !batch.is_finished());
        let shapes = batches.flat_map(|one| one.shapes.iter().map(|spec| (&one.tenant, spec)));
        for (tenant, spec) in singles.chain(shapes) {
            for name in spec.egress.iter().flat_map(|egress| &egress.secrets) {
                unnamed.remove(&(tenant, name));
            }
        }
        let unnamed = unnamed.into_iter().map(|(tenant, name)| (tenant.clone(), name.clone()));
        for (tenant, name) in Vec::from_iter(unnamed) {
            effects.audit.add(deed("delete-secret", &tenant, &name));
            self.tenant_mut(&tenant).expect("tenants are never removed").remove_secret(&name);
        }
        self.forget_unused_keys();
    }

    fn forget_unused_keys(&mut self) {
        let secrets = self.records.tenants.values().flat_map(|tenant| tenant.secrets.values());
        self.records.sealing_keys.retain(|key| secrets.clone().any(|sealed| sealed.key == key));
    }

    /// A secret that an attempt on this worker names, after that attempt's tenant and agent.
    pub(crate) fn secret_for(
        &self,
        worker: u32,
        attempt: &Attempt,
        name: &String,
    ) -> Result<(String, String, SealedSecret), Status> {
        let job = self.job_on(worker, attempt)?;
        let sealed = self.records.tenants[job.tenant].secrets.get(name);
        let sealed = sealed.filter(|_| names(job.spec, name));
        let sealed = sealed
            .ok_or_else(|| Status::not_found(format!("this VM has no secret {name:.64?}")))?;
        Ok((job.tenant.into(), job.spec.agent.clone(), sealed.clone()))
    }
}
