//! Setting and deleting a tenant's secrets.

use mayfly_proto::id::{SecretName, TenantName};
use mayfly_proto::public::{SecretRequest, SetSecretRequest};
use mayfly_proto::regions::write_request::Write;
use mayfly_proto::types::Secret;
use mayfly_scheduler::format::command::Op;
use mayfly_scheduler::state::Item;
use tonic::Status;

use crate::Gateway;
use crate::auth::Caller;

/// The caller's own, unless it names another.
fn owner(caller: &Caller, tenant: String) -> Result<String, Status> {
    if tenant.is_empty() {
        return Ok(caller.tenant.clone());
    }
    tenant.parse::<TenantName>()?;
    caller.reaches(&tenant).then_some(tenant).ok_or_else(|| {
        Status::permission_denied("another tenant's secrets take a key with the `admin` scope")
    })
}

impl Gateway {
    pub async fn set_secret(
        &self,
        caller: &Caller,
        SetSecretRequest { tenant, secret, value }: SetSecretRequest,
    ) -> Result<(), Status> {
        let (tenant, secret) =
            (owner(caller, tenant)?, secret.unwrap_or_default().resolved(&value)?);
        let secret = Secret { temporary: false, ..secret };
        let item = Item::Secret(tenant.clone(), secret.name.clone());
        if !self.scheduler.state().is_home() {
            let request = SetSecretRequest { tenant, secret: Some(secret), value };
            return self.hand_home(caller, &item, Write::SetSecret(request)).await;
        }
        self.scheduler.set_secret(&caller.key, tenant, &secret, &value).await?;
        self.await_regions(&item).await;
        Ok(())
    }

    pub async fn delete_secret(
        &self,
        caller: &Caller,
        SecretRequest { tenant, name }: SecretRequest,
    ) -> Result<(), Status> {
        name.parse::<SecretName>()?;
        let secret = SecretRequest { tenant: owner(caller, tenant)?, name };
        self.commit_and_spread(caller, Op::DeleteSecret(secret)).await
    }
}
