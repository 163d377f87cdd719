//! Changes to what a live sandbox may reach, and to secrets.

use mayfly_proto::fleet::{Police, Policy};
use mayfly_proto::id::{SecretName, TenantName};
use mayfly_proto::public::{
    Grant, Privilege, Sandbox, SecretRequest, SetEgressRequest, SetSecretRequest,
};
use mayfly_proto::regions::write_request::Write;
use mayfly_proto::types::{Egress, Secret};
use mayfly_proto::unix_ms;
use mayfly_scheduler::Found;
use mayfly_scheduler::format::command::Op;
use mayfly_scheduler::format::{SetEgress, Single};
use mayfly_scheduler::state::{Item, State};
use tokio::time::{Instant, sleep, timeout_at};
use tonic::Status;

use crate::Gateway;
use crate::auth::Caller;
use crate::run::{EXEC_PATIENCE, REDIAL_PAUSE};
use crate::singles::has_ended;
use crate::workers::Target;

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
    /// The tenant's `egress` grant, or one that allows nothing.
    pub fn egress_grant(&self, caller: &Caller) -> Grant {
        let state = self.scheduler.state();
        let grant = state.records.tenants[&caller.tenant].grant(Privilege::Egress, unix_ms());
        grant.cloned().unwrap_or_default()
    }

    /// For a caller of E2B's API that names nothing.
    pub fn default_egress(&self, caller: &Caller) -> Option<Egress> {
        let allow = self.egress_grant(caller).default_allow;
        (!allow.is_empty()).then(|| Egress { allow, ..Egress::default() })
    }

    pub async fn set_egress(
        &self,
        caller: &Caller,
        SetEgressRequest { id, egress }: SetEgressRequest,
    ) -> Result<Sandbox, Status> {
        let egress = egress.map_or(Ok(None), Egress::resolved)?;
        self.live_sandbox(caller, &id).await?;
        if let Some(egress) = &egress {
            let objection = self.scheduler.state().records.tenants[&caller.tenant]
                .egress_objection(egress, unix_ms());
            objection.map_or(Ok(()), |objection| Err(Status::permission_denied(objection)))?;
            self.scheduler.require_keys(&caller.tenant, &egress.secrets).await?;
        }
        let change = Op::SetEgress(SetEgress { id: id.clone(), egress });
        let version = self.scheduler.propose(&caller.key, change).await?;
        self.await_policy(caller, &id, version.parse().expect("the answer is a version")).await?;
        self.live_sandbox(caller, &id).await
    }

    pub async fn live_sandbox(&self, caller: &Caller, id: &str) -> Result<Sandbox, Status> {
        match self.look_at(caller, id).await? {
            Found::Live(sandbox) => Ok(sandbox),
            Found::Finished(ended) => {
                Err(has_ended(id, ended.result.unwrap_or_default().exit.as_ref()))
            }
        }
    }

    /// A sandbox that is on no worker has no old policy in force.
    pub async fn await_policy(
        &self,
        caller: &Caller,
        id: &str,
        version: u32,
    ) -> Result<(), Status> {
        let deadline = Instant::now() + EXEC_PATIENCE;
        // Even one that is still resuming has been given a policy.
        let placed = |state: &State, single: &Single| {
            let latest = single.latest.as_ref()?;
            Target::new(id, latest.number, state.records.workers.get(&latest.worker)?)
        };
        while let Found::Live(Some(target)) =
            self.scheduler.find(&caller.tenant, id, placed).await?
        {
            if Instant::now() >= deadline {
                return Err(Status::failed_precondition(format!(
                    "the new policy is stored, but {}, which runs {id}, is unreachable; the old one may hold until it is back",
                    target.worker
                )));
            }
            let policy = Some(Policy { version, ..Policy::default() });
            let police = Police { attempt: Some(target.attempt.clone()), policy };
            let mut worker = self.worker(&target)?;
            if let Ok(Ok(_)) = timeout_at(deadline, worker.await_policy(police)).await {
                break;
            }
            sleep(REDIAL_PAUSE).await;
        }
        Ok(())
    }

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
