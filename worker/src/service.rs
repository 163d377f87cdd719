//! What gateways call: commands, ports, saving, policies and evidence.

use std::sync::Arc;

use futures_util::stream::BoxStream;
use mayfly_proto::fleet::attach_frame::Frame;
use mayfly_proto::fleet::worker_server::Worker;
use mayfly_proto::fleet::{
    AttachFrame, AttachOpen, Attempt, EvidenceOf, FeedOf, NudgeOf, PeekAt, Peeked, Police,
    ProcessQuery, Processes, SaveRequest, TunnelOf,
};
use mayfly_proto::limits::MAX_BLOB_PIECE;
use mayfly_proto::membership::Member;
use mayfly_proto::types::{BlobPiece, CommandList, Empty, Event, Metrics, Saved, TunnelFrame};
use tokio_stream::StreamExt;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status, Streaming};

use crate::node::Node;
use crate::sandbox::Sandbox;
use crate::sandbox::spool::Spool;
use crate::{attachment, blobs, blocking};

pub struct Service {
    pub node: Arc<Node>,
    pub member: Arc<Member>,
}

impl Service {
    async fn find(&self, attempt: Option<Attempt>) -> Result<Arc<Sandbox>, Status> {
        let sandbox = self.node.find(&attempt.unwrap_or_default()).await;
        sandbox.ok_or_else(|| Status::aborted("the worker does not hold this sandbox"))
    }

    /// Once it has paused, its commands are wherever it resumes.
    async fn find_commands(&self, attempt: Option<Attempt>) -> Result<Arc<Sandbox>, Status> {
        let sandbox = self.find(attempt).await?;
        sandbox.knows_its_commands().await;
        let is_paused = sandbox.state.borrow().paused.is_some();
        if is_paused { Err(Status::unavailable("the sandbox has paused")) } else { Ok(sandbox) }
    }

    async fn find_command(
        &self,
        attempt: Option<Attempt>,
        command_id: String,
    ) -> Result<(Arc<Sandbox>, Arc<Spool>), Status> {
        self.open(AttachOpen { attempt, command_id, ..AttachOpen::default() }).await
    }

    async fn open(&self, open: AttachOpen) -> Result<(Arc<Sandbox>, Arc<Spool>), Status> {
        let sandbox = self.find_commands(open.attempt).await?;
        let spool = sandbox.command(open.command_id.parse()?, open.command, open.key)?;
        Ok((sandbox, spool))
    }
}

#[tonic::async_trait]
impl Worker for Service {
    type AttachStream = ReceiverStream<Result<Event, Status>>;
    type ReadEvidenceStream = BoxStream<'static, Result<BlobPiece, Status>>;
    type TunnelStream = BoxStream<'static, Result<TunnelFrame, Status>>;

    async fn save(&self, request: Request<SaveRequest>) -> Result<Response<Saved>, Status> {
        self.member.require_scheduler(&request)?;
        let SaveRequest { attempt, pause, copies } = request.into_inner();
        let (sandbox, depot) = (self.find(attempt).await?, &self.node.around.depot);
        sandbox.save(pause, copies, depot).await.map(Response::new)
    }

    async fn nudge(&self, request: Request<NudgeOf>) -> Result<Response<Empty>, Status> {
        self.member.require_scheduler(&request)?;
        let NudgeOf { attempt, command_id, nudge } = request.into_inner();
        let (sandbox, spool) = self.find_command(attempt, command_id).await?;
        sandbox.require_new_agent()?;
        spool.nudge(nudge.unwrap_or_default()).await;
        Ok(Response::new(Empty {}))
    }

    async fn list_commands(
        &self,
        request: Request<Attempt>,
    ) -> Result<Response<CommandList>, Status> {
        self.member.require_scheduler(&request)?;
        Ok(Response::new(CommandList {
            commands: self.find_commands(Some(request.into_inner())).await?.list_commands(),
        }))
    }

    async fn peek(&self, request: Request<PeekAt>) -> Result<Response<Peeked>, Status> {
        self.member.require_scheduler(&request)?;
        let PeekAt { attempt, command_id } = request.into_inner();
        let (_, spool) = self.find_command(attempt, command_id).await?;
        spool.peek().map(Response::new)
    }

    async fn find_processes(
        &self,
        request: Request<ProcessQuery>,
    ) -> Result<Response<Processes>, Status> {
        self.member.require_scheduler(&request)?;
        let sandbox = self.find_commands(request.get_ref().attempt.clone()).await?;
        Ok(Response::new(Processes { processes: sandbox.find_processes(request.get_ref()) }))
    }

    async fn feed(&self, request: Request<FeedOf>) -> Result<Response<Empty>, Status> {
        self.member.require_scheduler(&request)?;
        let FeedOf { attempt, feed } = request.into_inner();
        let feed = feed.unwrap_or_default();
        let command_id = feed.command_id.clone();
        let (sandbox, spool) = self.find_command(attempt, command_id).await?;
        sandbox.feed(&spool, feed).await.map(|()| Response::new(Empty {}))
    }

    async fn measure(&self, request: Request<Attempt>) -> Result<Response<Metrics>, Status> {
        self.member.require_scheduler(&request)?;
        self.find(Some(request.into_inner())).await?.measure().await.map(Response::new)
    }

    async fn tunnel(
        &self,
        request: Request<Streaming<TunnelOf>>,
    ) -> Result<Response<Self::TunnelStream>, Status> {
        self.member.require_scheduler(&request)?;
        let mut rest = request.into_inner();
        let TunnelOf { attempt, frame } = rest.message().await?.unwrap_or_default();
        let frames = tokio_stream::iter(frame).chain(rest.map_while(|next| next.ok()?.frame));
        self.find(attempt).await?.tunnel(frames).await.map(Response::new)
    }

    async fn await_policy(&self, request: Request<Police>) -> Result<Response<Empty>, Status> {
        self.member.require_scheduler(&request)?;
        let Police { attempt, policy } = request.into_inner();
        self.find(attempt).await?.gate.reaches_version(policy.unwrap_or_default().version).await;
        Ok(Response::new(Empty {}))
    }

    async fn read_evidence(
        &self,
        request: Request<EvidenceOf>,
    ) -> Result<Response<Self::ReadEvidenceStream>, Status> {
        self.member.require_scheduler(&request)?;
        let file = self.node.around.locker.open(request.get_ref()).map_err(no_evidence)?;
        let piece = |data: std::io::Result<_>| {
            Ok(BlobPiece { digest: String::new(), data: data.map_err(no_evidence)? })
        };
        Ok(Response::new(Box::pin(tokio_stream::iter(
            blobs::pieces(file, MAX_BLOB_PIECE).map(piece),
        ))))
    }

    async fn delete_evidence(
        &self,
        request: Request<EvidenceOf>,
    ) -> Result<Response<Empty>, Status> {
        self.member.require_scheduler(&request)?;
        let (locker, of) = (Arc::clone(&self.node.around.locker), request.into_inner());
        blocking(move || locker.delete(&of)).await.map_err(no_evidence)?;
        Ok(Response::new(Empty {}))
    }

    async fn attach(
        &self,
        request: Request<Streaming<AttachFrame>>,
    ) -> Result<Response<Self::AttachStream>, Status> {
        self.member.require_scheduler(&request)?;
        let mut frames = request.into_inner();
        let Some(AttachFrame { frame: Some(Frame::Open(open)) }) = frames.message().await? else {
            return Err(Status::invalid_argument("the first frame must be `open`"));
        };
        let (from, wants_pid) = (open.from.unwrap_or_default().into(), open.wants_pid);
        let (sandbox, spool) = self.open(open).await?;
        let node = Arc::clone(&self.node);
        Ok(Response::new(attachment::serve(node, sandbox, spool, frames, from, wants_pid)))
    }

    async fn cancel(&self, request: Request<AttachOpen>) -> Result<Response<Empty>, Status> {
        self.member.require_scheduler(&request)?;
        let (sandbox, spool) = self.open(request.into_inner()).await?;
        sandbox.cancel(&spool)?;
        Ok(Response::new(Empty {}))
    }
}

fn no_evidence(error: impl Into<anyhow::Error>) -> Status {
    Status::data_loss(format!("the worker can't get at the evidence: {:#}", error.into()))
}
