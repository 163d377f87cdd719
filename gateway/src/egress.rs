//! What a tenant is granted to reach, and changes to what a live sandbox may.

use mayfly_proto::fleet::{Police, Policy};
use mayfly_proto::public::{Grant, Privilege, Sandbox, SetEgressRequest};
use mayfly_proto::types::Egress;
use mayfly_proto::unix_ms;
use mayfly_scheduler::Found;
use mayfly_scheduler::format::command::Op;
use mayfly_scheduler::format::{SetEgress, Single};
use mayfly_scheduler::state::State;
use tokio::time::{Instant, sleep, timeout_at};
use tonic::Status;

use crate::Gateway;
use crate::auth::Caller;
use crate::run::{EXEC_PATIENCE, REDIAL_PAUSE};
use crate::workers::Target;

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

    pub fn require_granted(&self, caller: &Caller, egress: &Egress) -> Result<(), Status> {
        let state = self.scheduler.state();
        let objection = state.records.tenants[&caller.tenant].egress_objection(egress, unix_ms());
        objection.map_or(Ok(()), |objection| Err(Status::permission_denied(objection)))
    }

    pub async fn set_egress(
        &self,
        caller: &Caller,
        SetEgressRequest { id, egress }: SetEgressRequest,
    ) -> Result<Sandbox, Status> {
        let egress = egress.map_or(Ok(None), Egress::resolved)?;
        self.live_sandbox(caller, &id).await?;
        if let Some(egress) = &egress {
            self.require_granted(caller, egress)?;
            self.scheduler.require_keys(&caller.tenant, &egress.secrets).await?;
        }
        let change = Op::SetEgress(SetEgress { id: id.clone(), egress });
        let version = self.scheduler.propose(&caller.key, change).await?;
        self.await_policy(caller, &id, version.parse().expect("the answer is a version")).await?;
        self.live_sandbox(caller, &id).await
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
}
