//! What workers, and nodes that are joining, call.

use std::sync::Arc;

use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};
use mayfly_proto::fleet::control_server::Control;
use mayfly_proto::fleet::membership_server::Membership;
use mayfly_proto::fleet::{
    Attempt, BlobOf, JoinRequest, Orders, OutputPiece, Report, Term, Welcome,
};
use mayfly_proto::id::{self, NodeName};
use mayfly_proto::limits::{Invalid, MAX_INLINE_BYTES, MAX_NAME_BYTES, require};
use mayfly_proto::tls::Caller;
use mayfly_proto::types::{BlobPiece, Empty, Role};
use prost::Message;
use tokio::sync::{Semaphore, mpsc};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status, Streaming};

use super::Scheduler;
use crate::format::command::Op;
use crate::state::no_such_blob;

const UNSENT_ORDERS: usize = 256;
const QUEUED_REPORTS: usize = 4;
const MAX_DESCRIPTION_BYTES: usize = 256 << 10;

/// Some of this is kept in the state, or copied into every result.
fn check(report: &Report) -> Result<(), Invalid> {
    let is_small = |message: usize| message <= MAX_DESCRIPTION_BYTES;
    let hello_fits = report.hello.as_ref().is_none_or(|hello| {
        let names =
            [hello.incarnation.len(), hello.info.as_ref().map_or(0, |info| info.kernel.len())];
        names.iter().all(|&bytes| bytes <= MAX_NAME_BYTES)
            && hello.info.iter().all(|info| is_small(info.encoded_len()))
    });
    let pools_fit = report.pools.iter().all(|pools| is_small(pools.encoded_len()));
    let results_fit = report.ended.iter().all(|ended| ended.encoded_len() <= 4 * MAX_INLINE_BYTES);
    require(hello_fits && pools_fit && results_fit, || "the report is too large".into())
}

fn not_leader() -> Status {
    Status::unavailable("this scheduler is not the leader")
}

impl Scheduler {
    fn certify(&self, role: Role, name: &str, public_key: &[u8]) -> Result<Welcome, Status> {
        let issued =
            self.0.parts.authority.issue(role, name, public_key, self.0.parts.certificate_lifetime);
        issued.map_err(|error| Status::invalid_argument(format!("{error:#}")))
    }

    /// The tenant of an attempt that the caller holds.
    async fn tenant_of(&self, caller: &Caller, attempt: &Attempt) -> Result<String, Status> {
        self.check(|state| {
            let job = state.held_by(state.worker_number(caller)?, attempt);
            let tenant = job.and_then(|id| Some(state.records.placed(&id)?.tenant.to_owned()));
            tenant.ok_or(Status::permission_denied("that attempt is not this worker's"))
        })
        .await
    }
}

#[tonic::async_trait]
impl Membership for Scheduler {
    async fn join(&self, request: Request<JoinRequest>) -> Result<Response<Welcome>, Status> {
        let mut request = request.into_inner();
        let (role, name) = (request.role(), request.name.parse::<NodeName>()?);
        request.secret = id::digest(&request.secret);
        // Anyone can call this, so nothing is logged for a caller who has no token.
        let unknown =
            || Status::permission_denied("the join token has expired, or is for another fleet");
        self.check(|state| {
            state
                .records
                .join_tokens
                .contains_key(&request.secret)
                .then_some(())
                .ok_or_else(unknown)
        })
        .await?;
        let mut welcome = self.certify(role, name.as_str(), &request.public_key)?;
        self.propose("", Op::Join(request)).await?;

        let state = self.state();
        welcome.roster = Some(state.roster());
        if let Some(scheduler) =
            state.records.schedulers.get(name.as_str()).filter(|_| role == Role::Scheduler)
        {
            (welcome.raft_id, welcome.authority_key) =
                (scheduler.member().raft_id, self.member().welcome().authority_key);
        }
        Ok(Response::new(welcome))
    }

    async fn renew(&self, request: Request<Empty>) -> Result<Response<Welcome>, Status> {
        let caller = Caller::of(&request, Role::Worker)?;
        self.barrier().await?;
        self.state().worker_number(&caller)?;
        self.certify(Role::Worker, caller.name.as_str(), &caller.public_key).map(Response::new)
    }
}

#[tonic::async_trait]
impl Control for Scheduler {
    type SessionStream = BoxStream<'static, Result<Orders, Status>>;
    type ReadInputStream = BoxStream<'static, Result<BlobPiece, Status>>;

    async fn await_leadership(&self, request: Request<Term>) -> Result<Response<Term>, Status> {
        Caller::of(&request, Role::Worker)?;
        let (least, mut standing) = (request.get_ref().term, self.0.standing.subscribe());
        let leading = standing
            .wait_for(|standing| standing.leading >= Some(least))
            .await
            .map(|standing| standing.leading);
        Ok(Response::new(Term { term: leading.ok().flatten().ok_or_else(not_leader)? }))
    }

    async fn session(
        &self,
        request: Request<Streaming<Report>>,
    ) -> Result<Response<Self::SessionStream>, Status> {
        let caller = Caller::of(&request, Role::Worker)?;
        // A refusal makes the worker destroy its VMs, so a deposed leader must not give one.
        self.check(|state| state.worker_number(&caller)).await?;
        let mut reports = request.into_inner();
        let first = reports.message().await?.unwrap_or_default();
        check(&first)?;
        let (sender, orders) = mpsc::channel(UNSENT_ORDERS);
        let opened = self.ask(move |replica| {
            replica.lead(|leader, state| leader.connect(state, &caller, first, sender))
        });
        let (worker, session) = opened.await?.ok_or_else(not_leader)??;

        let shared = self.0.clone();
        tokio::spawn(async move {
            let turns = Arc::new(Semaphore::new(QUEUED_REPORTS));
            while let Ok(turn) = Arc::clone(&turns).acquire_owned().await
                && let Ok(Some(report)) = reports.message().await
                && check(&report).is_ok()
            {
                shared.call(move |replica| {
                    replica.lead(|leader, state| leader.report(state, worker, session, report));
                    drop(turn);
                });
            }
            shared.call(move |replica| {
                replica.lead(|leader, _| leader.disconnect(worker, session)).unwrap_or(())
            });
        });
        Ok(Response::new(ReceiverStream::new(orders).map(Ok).boxed()))
    }

    async fn read_input(
        &self,
        request: Request<BlobOf>,
    ) -> Result<Response<Self::ReadInputStream>, Status> {
        let caller = Caller::of(&request, Role::Worker)?;
        let BlobOf { attempt, digest } = request.into_inner();
        let attempt = attempt.unwrap_or_default();
        let tenant = self.tenant_of(&caller, &attempt).await?;
        if !self.state().reads_blob(&attempt, &digest) {
            return Err(no_such_blob(&digest));
        }
        self.get_blob(&tenant, &digest).await.map(Response::new)
    }

    async fn write_output(
        &self,
        request: Request<Streaming<OutputPiece>>,
    ) -> Result<Response<Empty>, Status> {
        let caller = Caller::of(&request, Role::Worker)?;
        let mut pieces = request.into_inner();
        let first = pieces.message().await?.unwrap_or_default();
        let tenant = self.tenant_of(&caller, &first.attempt.clone().unwrap_or_default()).await?;
        let pieces = stream::iter([Ok(first)])
            .chain(pieces)
            .map_ok(|output| output.piece.unwrap_or_default());
        self.put_blob("", &tenant, pieces).await.map(|()| Response::new(Empty {}))
    }
}
