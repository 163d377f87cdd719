//! What workers, and nodes that are joining, call.

use std::sync::Arc;

use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};
use mayfly_proto::fleet::control_server::Control;
use mayfly_proto::fleet::membership_server::Membership;
use mayfly_proto::fleet::{
    Attempt, BlobOf, Heard, JoinRequest, OpenedSecret, Orders, OutputPiece, Report, SecretOf, Term,
    Testimony, Welcome,
};
use mayfly_proto::id::{self, NodeName};
use mayfly_proto::tls::Caller;
use mayfly_proto::types::{BlobPiece, Empty, Role};
use tokio::sync::{Semaphore, mpsc};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status, Streaming};

use super::{Scheduler, reports};
use crate::format::Testify;
use crate::format::command::Op;
use crate::state::no_such_blob;

const UNSENT_ORDERS: usize = 256;
const QUEUED_REPORTS: usize = 4;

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
        self.check(|state| Ok(state.job_on(state.worker_number(caller)?, attempt)?.tenant.into()))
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
            state.refuse_quarantined_key(&request.public_key)?;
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
        let first = reports::bounded(reports.message().await?.unwrap_or_default())?;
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
                && let Ok(report) = reports::bounded(report)
            {
                shared.contribute(move |replica| {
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
        let Some(attempt) = attempt else {
            let owner = self.check(|state| {
                state
                    .owner_of_wanted_blob(state.worker_number(&caller)?, &digest)
                    .map(str::to_owned)
            });
            return self.get_blob(&owner.await?, &digest).await.map(Response::new);
        };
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

    async fn open_secret(
        &self,
        request: Request<SecretOf>,
    ) -> Result<Response<OpenedSecret>, Status> {
        let caller = Caller::of(&request, Role::Worker)?;
        self.reveal(&caller, request.into_inner()).await.map(Response::new)
    }

    async fn testify(&self, request: Request<Testimony>) -> Result<Response<Heard>, Status> {
        let caller = Caller::of(&request, Role::Worker)?;
        self.check(|state| state.worker_number(&caller)).await?;
        reports::check_testimony(request.get_ref())?;
        let (worker, testimony) = (caller.name.to_string(), Some(request.into_inner()));
        let end = self.propose("", Op::Testify(Testify { worker, testimony })).await?;
        Ok(Response::new(Heard { end: end.parse().expect("the answer is an offset") }))
    }
}
