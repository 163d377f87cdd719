//! Quarantining a VM, and the evidence that its worker then keeps.

use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use mayfly_proto::fleet::EvidenceOf;
use mayfly_proto::fleet::worker_client::WorkerClient;
use mayfly_proto::limits::{Invalid, MAX_EVIDENCE, MAX_REASON_BYTES, require};
use mayfly_proto::public::{QuarantineRequest, Sandbox, SandboxState, Scope};
use mayfly_proto::types::BlobPiece;
use mayfly_scheduler::format::Stop;
use mayfly_scheduler::format::command::Op;
use tokio::time::{sleep, timeout};
use tonic::transport::Channel;
use tonic::{Response, Status};

use crate::Gateway;
use crate::auth::Caller;
use crate::calls::may_be_the_link;
use crate::run::REDIAL_PAUSE;
use crate::workers::Target;

/// A busy disk is slow to free gigabytes.
const ANSWER_LIMIT: Duration = Duration::from_secs(60);

pub fn check_reason(reason: &str) -> Result<(), Invalid> {
    require(reason.len() <= MAX_REASON_BYTES, || {
        format!("a reason has at most {MAX_REASON_BYTES} bytes")
    })
}

fn out_of_reach(Sandbox { worker, tenant, id, .. }: &Sandbox) -> Status {
    Status::failed_precondition(format!(
        "{worker} is out of reach; the evidence is evidence/{tenant}/{id}.tar in its data folder"
    ))
}

impl Gateway {
    /// The worker may be restarting, perhaps at another address, so it is dialled until it is lost.
    async fn ask_keeper<T, F: Future<Output = Result<Response<T>, Status>>>(
        &self,
        kept: &Sandbox,
        call: impl Fn(WorkerClient<Channel>, EvidenceOf) -> F,
    ) -> Result<T, Status> {
        let Sandbox { worker, tenant, id, .. } = kept;
        let asking = async {
            loop {
                let target = self
                    .scheduler
                    .state()
                    .worker_named(worker)
                    .and_then(|at| Target::new(id, 0, at));
                let keeper = self.worker(&target.ok_or_else(|| out_of_reach(kept))?)?;
                match call(keeper, EvidenceOf { tenant: tenant.clone(), id: id.clone() }).await {
                    Ok(answer) => return Ok(answer.into_inner()),
                    Err(status) if may_be_the_link(&status) => sleep(REDIAL_PAUSE).await,
                    Err(status) => {
                        return Err(Status::new(
                            status.code(),
                            format!("{worker}: {}", status.message()),
                        ));
                    }
                }
            }
        };
        timeout(ANSWER_LIMIT, asking).await.map_err(|_| out_of_reach(kept))?
    }

    fn evidence(&self, caller: &Caller, id: &str) -> Option<Sandbox> {
        let state = self.scheduler.state();
        state.records.evidence.get(id).filter(|kept| caller.reaches(&kept.tenant)).cloned()
    }

    pub fn with_evidence(&self, ended: Sandbox) -> Sandbox {
        self.scheduler.state().records.evidence.get(&ended.id).cloned().unwrap_or(ended)
    }

    pub async fn quarantine_sandbox(
        &self,
        caller: &Caller,
        QuarantineRequest { id, reason }: QuarantineRequest,
    ) -> Result<Sandbox, Status> {
        check_reason(&reason)?;
        let batch = mayfly_proto::id::batch_of_task(&id).map(|(batch, _)| batch);
        let live = self.scheduler.state().sandbox_view(&id);
        let Some(live) = live.filter(|live| caller.reaches(&live.tenant)) else {
            return match (self.evidence(caller, &id), batch) {
                (Some(kept), _) => Ok(kept),
                (None, Some(_)) => Err(Status::not_found(format!("no task {id:.64?} is running"))),
                (None, None) => self.await_end(caller, &id).await.map(Into::into),
            };
        };
        let kept = self
            .scheduler
            .state()
            .records
            .evidence
            .values()
            .filter(|kept| kept.tenant == live.tenant)
            .count();
        if kept >= MAX_EVIDENCE && caller.scope != Scope::Admin {
            return Err(Status::resource_exhausted(format!(
                "the fleet keeps {kept} of the tenant's VMs already; an admin can quarantine more, or delete some"
            )));
        }
        let stop = Op::Quarantine(Stop { id: id.clone(), reason });
        self.scheduler.propose(&caller.key, stop).await?;
        let ended = match batch {
            Some(batch) => {
                let mut watch = self.scheduler.watch(&batch);
                while self.scheduler.state().is_being_quarantined(&id) {
                    self.still_allowed(caller)?;
                    watch.changed().await?;
                }
                Sandbox { state: SandboxState::Ended.into(), ..live }
            }
            None => {
                self.await_end(&Caller { tenant: live.tenant, ..caller.clone() }, &id).await?.into()
            }
        };
        Ok(self.with_evidence(ended))
    }

    pub async fn read_evidence(
        &self,
        caller: Caller,
        id: &str,
    ) -> Result<BoxStream<'static, Result<BlobPiece, Status>>, Status> {
        let kept = self.evidence(&caller, id);
        let kept =
            kept.ok_or_else(|| Status::not_found(format!("there is no evidence of {id:.64?}")))?;
        let read =
            |mut worker: WorkerClient<_>, file| async move { worker.read_evidence(file).await };
        let pieces = self.ask_keeper(&kept, read).await?;
        self.note(&caller, "read-evidence", &kept.tenant, id).await?;
        // The committed digest, since the file may have been changed on its worker.
        let mut digest = kept.evidence.unwrap_or_default().digest;
        let pieces = pieces
            .map(move |piece| Ok(BlobPiece { digest: std::mem::take(&mut digest), ..piece? }));
        Ok(self.while_allowed(caller, pieces))
    }

    /// A worker that is out of the fleet for good keeps its file, and only the record goes.
    pub async fn delete_evidence(&self, caller: &Caller, id: &str) -> Result<(), Status> {
        let Some(kept) = self.evidence(caller, id) else { return Ok(()) };
        let is_in_the_fleet = self
            .scheduler
            .state()
            .worker_named(&kept.worker)
            .is_some_and(|worker| !worker.quarantined);
        if is_in_the_fleet {
            let delete = |mut worker: WorkerClient<_>, file| async move {
                worker.delete_evidence(file).await
            };
            self.ask_keeper(&kept, delete).await?;
        }
        self.scheduler.propose(&caller.key, Op::DeleteEvidence(id.into())).await.map(drop)
    }
}
