//! Each call of the contract, with the scope that it takes.

use std::sync::Arc;

use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt};
use mayfly_proto::public::mayfly_server::Mayfly;
use mayfly_proto::public::*;
use mayfly_proto::types::{
    BlobPiece, CommandList, CommandRef, Empty, Event, Metrics, Package, Revocation, TunnelFrame,
};
use mayfly_scheduler::format::command::Op;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status, Streaming};

use crate::{Gateway, run};

type Answer<T> = Result<Response<T>, Status>;
type Pieces = BoxStream<'static, Result<BlobPiece, Status>>;

/// On one stream.
const SUBMISSIONS_AT_ONCE: usize = 256;

fn done((): ()) -> Response<Empty> {
    Response::new(Empty {})
}

#[tonic::async_trait]
impl Mayfly for Gateway {
    type RunStream = ReceiverStream<Result<Event, Status>>;
    type BatchResultsStream = ReceiverStream<Result<ResultPage, Status>>;
    type SubmitTasksStream = BoxStream<'static, Result<Submitted, Status>>;
    type TunnelStream = mayfly_proto::tunnel::Frames;
    type GetBlobStream = Pieces;
    type BackupStream = Pieces;
    type ReadEvidenceStream = Pieces;
    type ReadAuditStream = BoxStream<'static, Result<AuditPage, Status>>;
    type ExportAuditStream = BoxStream<'static, Result<AuditExport, Status>>;

    async fn choose_region(&self, request: Request<ChoiceRequest>) -> Answer<Choice> {
        let (metadata, _, request) = request.into_parts();
        let needed = if request.only_find { Scope::Read } else { Scope::Run };
        let caller = self.writer(&metadata, needed).await?;
        Ok(Response::new(Choice { region: self.choose_region(&caller, &metadata, request).await? }))
    }

    async fn run(&self, request: Request<Streaming<RunFrame>>) -> Answer<Self::RunStream> {
        let caller = self.writer(request.metadata(), Scope::Run).await?;
        Ok(Response::new(run::start(self.clone(), caller, request.into_inner())))
    }

    async fn cancel(&self, request: Request<CommandRef>) -> Answer<Empty> {
        let caller = self.reader(request.metadata(), Scope::Run).await?;
        self.cancel(&caller, request.into_inner()).await.map(done)
    }

    async fn create_sandbox(&self, request: Request<CreateSandboxRequest>) -> Answer<Sandbox> {
        let caller = self.writer(request.metadata(), Scope::Run).await?;
        self.create_sandbox(&caller, request.into_inner()).await.map(Response::new)
    }

    async fn kill_sandbox(&self, request: Request<SandboxRequest>) -> Answer<Sandbox> {
        let caller = self.reader(request.metadata(), Scope::Run).await?;
        self.kill_sandbox(&caller, &request.get_ref().id).await.map(Response::new)
    }

    async fn list_sandboxes(&self, request: Request<Empty>) -> Answer<SandboxList> {
        let caller = self.reader(request.metadata(), Scope::Read).await?;
        Ok(Response::new(SandboxList { sandboxes: self.list_sandboxes(&caller) }))
    }

    async fn get_sandbox(&self, request: Request<SandboxRequest>) -> Answer<Sandbox> {
        let caller = self.reader(request.metadata(), Scope::Read).await?;
        self.get_sandbox(&caller, &request.get_ref().id).await.map(Response::new)
    }

    async fn update_sandbox(&self, request: Request<UpdateSandboxRequest>) -> Answer<Sandbox> {
        let caller = self.reader(request.metadata(), Scope::Run).await?;
        self.update_sandbox(&caller, request.into_inner()).await.map(Response::new)
    }

    async fn pause_sandbox(&self, request: Request<SandboxRequest>) -> Answer<Sandbox> {
        let caller = self.reader(request.metadata(), Scope::Run).await?;
        self.pause_sandbox(&caller, &request.get_ref().id).await.map(Response::new)
    }

    async fn resume_sandbox(&self, request: Request<ResumeRequest>) -> Answer<Sandbox> {
        let caller = self.reader(request.metadata(), Scope::Run).await?;
        self.resume_sandbox(&caller, request.into_inner()).await.map(Response::new)
    }

    async fn snapshot_sandbox(&self, request: Request<SnapshotRequest>) -> Answer<Snapshot> {
        let caller = self.reader(request.metadata(), Scope::Run).await?;
        self.snapshot_sandbox(&caller, request.into_inner()).await.map(Response::new)
    }

    async fn list_snapshots(&self, request: Request<Empty>) -> Answer<SnapshotList> {
        let caller = self.reader(request.metadata(), Scope::Read).await?;
        Ok(Response::new(SnapshotList { snapshots: self.list_snapshots(&caller) }))
    }

    async fn delete_snapshot(&self, request: Request<SandboxRequest>) -> Answer<Empty> {
        let caller = self.reader(request.metadata(), Scope::Run).await?;
        self.delete_snapshot(&caller, request.into_inner().id).await.map(done)
    }

    async fn fork_sandbox(&self, request: Request<ForkRequest>) -> Answer<SandboxList> {
        let caller = self.reader(request.metadata(), Scope::Run).await?;
        let sandboxes = self.fork_sandbox(&caller, request.into_inner()).await?;
        Ok(Response::new(SandboxList { sandboxes }))
    }

    async fn nudge(&self, request: Request<NudgeRequest>) -> Answer<Empty> {
        let caller = self.reader(request.metadata(), Scope::Run).await?;
        self.nudge(&caller, request.into_inner()).await.map(done)
    }

    async fn list_commands(&self, request: Request<SandboxRequest>) -> Answer<CommandList> {
        let caller = self.reader(request.metadata(), Scope::Read).await?;
        self.list_commands(&caller, &request.get_ref().id).await.map(Response::new)
    }

    async fn get_metrics(&self, request: Request<SandboxRequest>) -> Answer<Metrics> {
        let caller = self.reader(request.metadata(), Scope::Read).await?;
        self.metrics(&caller, &request.get_ref().id).await.map(Response::new)
    }

    async fn put_template(&self, request: Request<PutTemplateRequest>) -> Answer<NamedTemplate> {
        let caller = self.reader(request.metadata(), Scope::Run).await?;
        self.put_template(&caller, request.into_inner()).await.map(Response::new)
    }

    async fn get_template(&self, request: Request<TemplateRequest>) -> Answer<NamedTemplate> {
        let caller = self.reader(request.metadata(), Scope::Read).await?;
        self.template(&caller, &request.get_ref().name).map(Response::new)
    }

    async fn list_templates(&self, request: Request<Empty>) -> Answer<TemplateList> {
        let caller = self.reader(request.metadata(), Scope::Read).await?;
        Ok(Response::new(TemplateList { templates: self.list_templates(&caller) }))
    }

    async fn delete_template(&self, request: Request<TemplateRequest>) -> Answer<Empty> {
        let caller = self.reader(request.metadata(), Scope::Run).await?;
        self.delete_template(&caller, request.into_inner().name).await.map(done)
    }

    async fn recall_layers(&self, request: Request<LayerKeys>) -> Answer<Layers> {
        let caller = self.reader(request.metadata(), Scope::Run).await?;
        let layers = self.recall_layers(&caller, request.into_inner().keys).await?;
        Ok(Response::new(Layers { layers }))
    }

    async fn remember_layers(&self, request: Request<Layers>) -> Answer<Empty> {
        let caller = self.reader(request.metadata(), Scope::Run).await?;
        self.remember_layers(&caller, request.into_inner().layers).await.map(done)
    }

    async fn tunnel(&self, request: Request<Streaming<TunnelFrame>>) -> Answer<Self::TunnelStream> {
        let caller = self.reader(request.metadata(), Scope::Run).await?;
        self.tunnel(caller, request.into_inner()).await.map(Response::new)
    }

    async fn get_port_access(&self, request: Request<PortRequest>) -> Answer<PortAccess> {
        let caller = self.reader(request.metadata(), Scope::Run).await?;
        self.port_access(&caller, request.into_inner()).await.map(Response::new)
    }

    async fn set_egress(&self, request: Request<SetEgressRequest>) -> Answer<Sandbox> {
        let caller = self.reader(request.metadata(), Scope::Run).await?;
        self.set_egress(&caller, request.into_inner()).await.map(Response::new)
    }

    async fn quarantine_sandbox(&self, request: Request<QuarantineRequest>) -> Answer<Sandbox> {
        let caller = self.reader(request.metadata(), Scope::Run).await?;
        self.quarantine_sandbox(&caller, request.into_inner()).await.map(Response::new)
    }

    async fn read_evidence(&self, request: Request<SandboxRequest>) -> Answer<Pieces> {
        let caller = self.reader(request.metadata(), Scope::Run).await?;
        self.read_evidence(caller, &request.get_ref().id).await.map(Response::new)
    }

    async fn delete_evidence(&self, request: Request<SandboxRequest>) -> Answer<Empty> {
        let caller = self.reader(request.metadata(), Scope::Admin).await?;
        self.delete_evidence(&caller, &request.get_ref().id).await.map(done)
    }

    async fn set_secret(&self, request: Request<SetSecretRequest>) -> Answer<Empty> {
        let caller = self.reader(request.metadata(), Scope::Run).await?;
        self.set_secret(&caller, request.into_inner()).await.map(done)
    }

    async fn delete_secret(&self, request: Request<SecretRequest>) -> Answer<Empty> {
        let caller = self.writer(request.metadata(), Scope::Run).await?;
        self.delete_secret(&caller, request.into_inner()).await.map(done)
    }

    async fn get_token_keys(&self, request: Request<Empty>) -> Answer<TokenKeys> {
        self.reader(request.metadata(), Scope::Read).await?;
        Ok(Response::new(TokenKeys { jwks: self.scheduler.token_keys() }))
    }

    async fn read_audit(&self, request: Request<AuditQuery>) -> Answer<Self::ReadAuditStream> {
        let caller = self.reader(request.metadata(), Scope::Read).await?;
        self.read_audit(caller, request.into_inner()).map(Response::new)
    }

    async fn export_audit(&self, request: Request<AuditCursor>) -> Answer<Self::ExportAuditStream> {
        let caller = self.reader(request.metadata(), Scope::Admin).await?;
        self.note(&caller, "export-audit", "", "").await?;
        let blocks = self.scheduler.export_audit(request.get_ref().block);
        Ok(Response::new(self.while_allowed(caller, blocks)))
    }

    async fn submit_task(&self, request: Request<SubmitTaskRequest>) -> Answer<SandboxRequest> {
        let caller = self.writer(request.metadata(), Scope::Run).await?;
        let id = self.submit_with_inputs(&caller, request.into_inner()).await?;
        Ok(Response::new(SandboxRequest { id }))
    }

    async fn submit_tasks(
        &self,
        request: Request<Streaming<SubmitTaskRequest>>,
    ) -> Answer<Self::SubmitTasksStream> {
        let shared = Arc::new((self.clone(), self.writer(request.metadata(), Scope::Run).await?));
        let submit = move |request| {
            let shared = Arc::clone(&shared);
            async move {
                let (gateway, caller) = &*shared;
                Ok(match gateway.submit_with_inputs(caller, request).await {
                    Ok(id) => Submitted { id, ..Submitted::default() },
                    Err(status) => Submitted {
                        id: String::new(),
                        code: status.code().into(),
                        message: status.message().into(),
                    },
                })
            }
        };
        Ok(Response::new(
            request.into_inner().map_ok(submit).try_buffered(SUBMISSIONS_AT_ONCE).boxed(),
        ))
    }

    async fn await_task(&self, request: Request<SandboxRequest>) -> Answer<TaskResult> {
        let caller = self.reader(request.metadata(), Scope::Read).await?;
        self.await_task(&caller, &request.get_ref().id).await.map(Response::new)
    }

    async fn create_batch(&self, request: Request<CreateBatchRequest>) -> Answer<Batch> {
        let caller = self.writer(request.metadata(), Scope::Run).await?;
        self.create_batch(&caller, request.into_inner()).await.map(Response::new)
    }

    async fn add_tasks(&self, request: Request<AddTasksRequest>) -> Answer<Batch> {
        let caller = self.writer(request.metadata(), Scope::Run).await?;
        self.add_tasks(&caller, request.into_inner()).await.map(Response::new)
    }

    async fn get_batch(&self, request: Request<BatchRequest>) -> Answer<Batch> {
        let caller = self.reader(request.metadata(), Scope::Read).await?;
        self.batch(&caller, &request.get_ref().id).map(Response::new)
    }

    async fn list_batches(&self, request: Request<Empty>) -> Answer<BatchList> {
        let caller = self.reader(request.metadata(), Scope::Read).await?;
        Ok(Response::new(BatchList { batches: self.list_batches(&caller) }))
    }

    async fn cancel_batch(&self, request: Request<BatchRequest>) -> Answer<Batch> {
        let caller = self.writer(request.metadata(), Scope::Run).await?;
        self.cancel_batch(&caller, &request.get_ref().id).await.map(Response::new)
    }

    async fn close_batch(&self, request: Request<BatchRequest>) -> Answer<Batch> {
        let (caller, id) =
            (self.writer(request.metadata(), Scope::Run).await?, &request.get_ref().id);
        self.change_batch(&caller, id, Op::CloseBatch(id.clone())).await.map(Response::new)
    }

    async fn delete_batch(&self, request: Request<BatchRequest>) -> Answer<Empty> {
        let (caller, id) =
            (self.reader(request.metadata(), Scope::Run).await?, request.into_inner().id);
        self.batch(&caller, &id)?;
        self.scheduler.propose(&caller.key, Op::DeleteBatch(id)).await.map(drop).map(done)
    }

    async fn batch_results(
        &self,
        request: Request<BatchResultsRequest>,
    ) -> Answer<Self::BatchResultsStream> {
        let (caller, gateway) = (self.reader(request.metadata(), Scope::Read).await?, self.clone());
        let (pages, stream) = mpsc::channel(1);
        tokio::spawn(async move {
            if let Err(status) = gateway.send_results(&caller, request.into_inner(), &pages).await {
                drop(pages.send(Err(status)).await);
            }
        });
        Ok(Response::new(ReceiverStream::new(stream)))
    }

    async fn put_blob(&self, request: Request<Streaming<BlobPiece>>) -> Answer<Empty> {
        let caller = self.writer(request.metadata(), Scope::Run).await?;
        self.scheduler.put_blob(&caller.key, &caller.tenant, request.into_inner()).await.map(done)
    }

    async fn get_blob(&self, request: Request<BlobRequest>) -> Answer<Pieces> {
        let caller = self.reader(request.metadata(), Scope::Read).await?;
        let pieces = self.scheduler.get_blob(&caller.tenant, &request.get_ref().digest).await?;
        Ok(Response::new(self.while_allowed(caller, pieces)))
    }

    async fn list_tenants(&self, request: Request<Empty>) -> Answer<TenantList> {
        let caller = self.reader(request.metadata(), Scope::Read).await?;
        Ok(Response::new(TenantList { tenants: self.list_tenants(&caller) }))
    }

    async fn list_nodes(&self, request: Request<Empty>) -> Answer<NodeList> {
        self.reader(request.metadata(), Scope::Admin).await?;
        let presence = self.scheduler.survey().await?;
        Ok(Response::new(NodeList { nodes: self.scheduler.state().node_views(presence) }))
    }

    async fn administer(&self, request: Request<Change>) -> Answer<Empty> {
        let caller = self.writer(request.metadata(), Scope::Admin).await?;
        self.administer(&caller, request.into_inner()).await.map(done)
    }

    async fn create_join_token(&self, request: Request<JoinTokenRequest>) -> Answer<JoinToken> {
        let caller = self.writer(request.metadata(), Scope::Admin).await?;
        Ok(Response::new(JoinToken {
            token: self.create_join_token(&caller, request.into_inner()).await?,
        }))
    }

    async fn list_regions(&self, request: Request<Empty>) -> Answer<RegionList> {
        let caller = self.reader(request.metadata(), Scope::Read).await?;
        Ok(Response::new(RegionList { regions: self.list_regions(&caller) }))
    }

    async fn create_region_token(&self, request: Request<RegionTokenRequest>) -> Answer<JoinToken> {
        let caller = self.writer(request.metadata(), Scope::Admin).await?;
        self.create_region_token(&caller, request).await
    }

    async fn remove_region(&self, request: Request<RegionRequest>) -> Answer<Empty> {
        let caller = self.writer(request.metadata(), Scope::Admin).await?;
        self.remove_region(&caller, request).await
    }

    async fn add_package(&self, request: Request<Package>) -> Answer<Empty> {
        let caller = self.reader(request.metadata(), Scope::Admin).await?;
        self.add_package(&caller, request.into_inner()).await.map(done)
    }

    async fn remove_package(&self, request: Request<VersionRequest>) -> Answer<Empty> {
        let caller = self.writer(request.metadata(), Scope::Admin).await?;
        self.remove_package(&caller, request.into_inner().version).await.map(done)
    }

    async fn list_versions(&self, request: Request<Empty>) -> Answer<VersionList> {
        self.reader(request.metadata(), Scope::Admin).await?;
        Ok(Response::new(VersionList { versions: self.scheduler.state().version_views() }))
    }

    async fn revoke(&self, request: Request<RevokeRequest>) -> Answer<Revocation> {
        let caller = self.writer(request.metadata(), Scope::Admin).await?;
        self.revoke(&caller, request.into_inner()).await.map(Response::new)
    }

    async fn start_rollout(&self, request: Request<StartRolloutRequest>) -> Answer<Rollout> {
        let caller = self.reader(request.metadata(), Scope::Admin).await?;
        self.start_rollout(&caller, request).await.map(Response::new)
    }

    async fn get_rollout(&self, request: Request<RolloutRequest>) -> Answer<Rollout> {
        self.reader(request.metadata(), Scope::Admin).await?;
        self.get_rollout(request.metadata(), &request.get_ref().id).await.map(Response::new)
    }

    async fn steer_rollout(&self, request: Request<SteerRolloutRequest>) -> Answer<Rollout> {
        let caller = self.reader(request.metadata(), Scope::Admin).await?;
        self.steer_rollout(&caller, request).await.map(Response::new)
    }

    async fn backup(&self, request: Request<Empty>) -> Answer<Pieces> {
        let caller = self.reader(request.metadata(), Scope::Admin).await?;
        self.note(&caller, "backup", "", "").await?;
        let pieces = ReceiverStream::new(self.scheduler.backup().await?);
        Ok(Response::new(self.while_allowed(
            caller,
            pieces.map_ok(|data| BlobPiece { digest: String::new(), data }),
        )))
    }
}
