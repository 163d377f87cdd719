//! Tenants' secrets. The state has them only sealed, and never the keys that open them.

use mayfly_proto::fleet::Attempt;
use mayfly_proto::public::SecretRequest;
use mayfly_proto::types::{Secret, Spec};
use tonic::Status;

use super::{Effects, State};
use crate::format::{SealedSecret, SetSecret};

/// Of one tenant.
pub(super) const MAX_SECRETS: usize = 1024;

impl SealedSecret {
    pub(crate) fn rules(&self) -> &Secret {
        self.secret.as_ref().expect("a secret is set with its rules")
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
        let last_version = match tenant.secrets.get(&secret.name) {
            Some(known) => known.rules().version,
            None if tenant.secrets.len() < MAX_SECRETS => tenant.deleted_version,
            None => {
                return Err(Status::resource_exhausted(format!(
                    "a tenant has at most {MAX_SECRETS} secrets; delete one first"
                )));
            }
        };
        (secret.version, secret.set_unix_ms, secret.set_by) = (last_version + 1, unix_ms, by);
        let (name, key) = (secret.name.clone(), sealed.key.clone());
        tenant.secrets.insert(name.clone(), sealed);
        self.records.sealing_keys.retain(|known| *known != key);
        self.forget_unused_keys();
        self.records.sealing_keys.push(key);
        self.police(&owner, |spec| names(spec, &name), effects);
        Ok(())
    }

    pub(super) fn delete_secret(
        &mut self,
        SecretRequest { tenant: owner, name }: SecretRequest,
        effects: &mut Effects,
    ) -> Result<(), Status> {
        let tenant = self.tenant_mut(&owner)?;
        if let Some(deleted) = tenant.secrets.remove(&name) {
            tenant.deleted_version = tenant.deleted_version.max(deleted.rules().version);
            self.forget_unused_keys();
            self.police(&owner, |spec| names(spec, &name), effects);
        }
        Ok(())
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
