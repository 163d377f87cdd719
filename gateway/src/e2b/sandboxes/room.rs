//! Waiting for quota and for a worker. Work that outlasted its request would start with nobody to use it.

use std::time::Duration;

use mayfly_proto::types::Spec;
use mayfly_scheduler::format::Stop;
use mayfly_scheduler::format::command::Op;
use mayfly_scheduler::state::State;
use tokio::time::sleep;
use tonic::Status;

use super::Call;
use crate::Gateway;
use crate::auth::Caller;

/// How long a sandbox waits for a worker. The SDKs give up on a request after a minute.
const QUEUE_PATIENCE: Duration = Duration::from_secs(30);
const GIVEN_UP: &str = "the request to start it was given up";

/// Harnesses wait and try again on these words.
fn too_many(why: &str) -> Status {
    Status::resource_exhausted(format!(
        "the maximum number of concurrent sandboxes has been reached: {why}"
    ))
}

pub fn require_quota(state: &State, caller: &Caller, spec: &Spec) -> Result<(), Status> {
    if state.is_at_quota(&caller.tenant, spec) {
        return Err(too_many("the tenant is at its quota"));
    }
    Ok(())
}

/// What becomes of sandboxes whose request fails, or whose caller hangs up.
#[derive(Clone, Copy, PartialEq)]
pub enum Otherwise {
    End,
    StayPaused,
    /// A caller that has an idempotency key finds them again by repeating the request.
    StayQueued,
}

struct Unclaimed {
    gateway: Gateway,
    caller: Caller,
    ids: Vec<String>,
    otherwise: Otherwise,
}

impl Unclaimed {
    /// One that has a worker is given as long as its start takes.
    async fn stays_queued(&self) -> Status {
        loop {
            sleep(QUEUE_PATIENCE).await;
            let singles = &self.gateway.scheduler.state().records.singles;
            if self.ids.iter().any(|id| singles.get(id).is_some_and(|one| one.is_waiting())) {
                return too_many(match self.otherwise {
                    Otherwise::StayQueued => "it still waits; repeat the request with the same key",
                    _ => "no room came free in time",
                });
            }
        }
    }
}

impl Drop for Unclaimed {
    fn drop(&mut self) {
        let (ids, otherwise) = (std::mem::take(&mut self.ids), self.otherwise);
        if ids.is_empty() || otherwise == Otherwise::StayQueued {
            return;
        }
        let (gateway, caller) = (self.gateway.clone(), self.caller.clone());
        tokio::spawn(async move {
            gateway.scheduler.barrier().await?;
            for id in ids {
                if otherwise == Otherwise::End {
                    gateway.stop(&caller, &id, GIVEN_UP).await?;
                } else if gateway.record_of(&caller, &id).await?.is_waiting() {
                    let stop = Stop { id, reason: GIVEN_UP.into() };
                    gateway.scheduler.propose(&caller.key, Op::GiveUpResuming(stop)).await?;
                }
            }
            Ok::<_, Status>(())
        });
    }
}

impl Call {
    /// Awaits `start`, which starts the sandboxes `ids`, unless one of them finds no room in time.
    pub(super) async fn unless_full<T>(
        &self,
        ids: Vec<String>,
        otherwise: Otherwise,
        start: impl Future<Output = Result<T, Status>>,
    ) -> Result<T, Status> {
        let (gateway, caller) = (self.gateway.clone(), self.caller.clone());
        let mut unclaimed = Unclaimed { gateway, caller, ids, otherwise };
        let started = tokio::select! {
            started = start => started?,
            refusal = unclaimed.stays_queued() => return Err(refusal),
        };
        unclaimed.ids.clear();
        Ok(started)
    }
}
