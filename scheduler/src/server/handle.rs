//! What a gateway can ask of the scheduler that it runs in.

use std::sync::Arc;

use anyhow::Result;
use mayfly_proto::id::{stamp_of, text_from};
use mayfly_proto::membership::Member;
use mayfly_proto::types::{Role, Spec};
use mayfly_proto::unix_ms;
use parking_lot::{RwLock, RwLockReadGuard};
use prost::Message;
use tokio::sync::oneshot;
use tonic::Status;

use super::Shared;
use crate::format::command::Op;
use crate::format::{Finished, Single, Submit};
use crate::replica::{Io, Replica};
use crate::state::{Host, Reply, State, reused_key};

/// Of which at least 17, or 85 bits, can't be guessed.
const ID_DIGITS: usize = 23;
const SMALL_TESTIMONY_BYTES: usize = 64 << 10;

#[derive(Clone)]
pub struct Scheduler(pub(super) Shared);

pub enum Found<T> {
    Live(T),
    Finished(Box<Finished>),
}

fn stopping<T>(_: T) -> Status {
    Status::unavailable("the scheduler is stopping")
}

/// Another replica may have what this one's disk has lost.
pub(super) fn unreadable(error: anyhow::Error) -> Status {
    Status::unavailable(format!("{error:#}"))
}

impl Scheduler {
    pub(super) fn shared_state(&self) -> &RwLock<State> {
        self.0.state.get().expect("it is set before the scheduler is handed out")
    }

    /// It may lag behind other replicas, unless it follows a [`Self::barrier`] or a reply.
    pub fn state(&self) -> RwLockReadGuard<'_, State> {
        self.shared_state().read()
    }

    pub fn retention_us(&self) -> u64 {
        self.0.retention_us
    }

    pub fn member(&self) -> &Arc<Member> {
        &self.0.parts.member
    }

    pub fn is_leader(&self) -> bool {
        self.0.standing.borrow().leading.is_some()
    }

    /// As far as this replica knows, without asking.
    pub fn has_leader(&self) -> bool {
        let standing = *self.0.standing.borrow();
        standing.leader != 0 && !standing.cut_off
    }

    pub(super) async fn ask<T: Send + 'static>(
        &self,
        call: impl FnOnce(&mut Replica<Self>) -> T + Send + 'static,
    ) -> Result<T, Status> {
        let (reply, answer) = oneshot::channel();
        self.0.call(move |replica| drop(reply.send(call(replica))));
        answer.await.map_err(stopping)
    }

    /// Returns once a quorum has synced the command and this replica has applied it. `key` is the
    /// id of the API key that it is made with, if any.
    pub async fn propose(&self, key: &str, op: Op) -> Reply {
        self.propose_shared(key, op.into()).await
    }

    async fn propose_shared(&self, key: &str, op: Arc<Op>) -> Reply {
        if let format @ 2.. = op.format() {
            self.check(|state| state.require_format(format)).await?;
        }
        let is_bulk = match &*op {
            Op::Testify(testimony) => testimony.encoded_len() > SMALL_TESTIMONY_BYTES,
            op => matches!(op, Op::AddTasks(_) | Op::StoreBlob(_)),
        };
        if is_bulk {
            return self.begin_bulk(key, op).await?.await;
        }
        self.begin(key, op).await.map_err(stopping)?
    }

    /// Commands reach the log in the order in which they were begun, if at all.
    fn begin(&self, key: &str, op: Arc<Op>) -> oneshot::Receiver<Reply> {
        let (key, (reply, answer)) = (key.into(), oneshot::channel());
        self.0.contribute(move |replica| replica.propose(key, op, reply));
        answer
    }

    /// Waits for a turn, which ends with the commit whether or not the reply is awaited.
    pub(super) async fn begin_bulk(
        &self,
        key: &str,
        op: Arc<Op>,
    ) -> Result<impl Future<Output = Reply> + use<>, Status> {
        let turn = Arc::clone(&self.0.bulk).acquire_owned().await.map_err(stopping)?;
        let answer = self.begin(key, op);
        let reply = self.0.runtime.spawn(async move {
            let _turn = turn;
            answer.await.map_err(stopping)?
        });
        Ok(async { reply.await.map_err(stopping)? })
    }

    /// Makes the reads that follow linearizable.
    pub async fn barrier(&self) -> Result<(), Status> {
        let (reply, answer) = oneshot::channel();
        self.0.call(move |replica| replica.barrier(reply));
        answer.await.map_err(stopping)?.map(drop)
    }

    /// A refusal may only mean that this replica is behind, so it is checked again after a barrier.
    pub async fn check<T>(&self, check: impl Fn(&State) -> Result<T, Status>) -> Result<T, Status> {
        if let Ok(passed) = check(&self.state()) {
            return Ok(passed);
        }
        self.barrier().await?;
        check(&self.state())
    }

    /// Refuses what could wait for ever, or would run without a secret that it names.
    pub async fn check_runnable(
        &self,
        tenant: &str,
        spec: &Spec,
        host: Host<'_>,
    ) -> Result<(), Status> {
        let runnable = self.check(|state| {
            if spec.egress.is_some() {
                state.require_format(2)?;
            }
            state.check_residency(tenant)?;
            state.check_runnable(tenant, spec, host, unix_ms())
        });
        runnable.await?;
        match &spec.egress {
            // Boxed, so that it adds nothing to the future of every other submission.
            Some(egress) => Box::pin(self.require_keys(tenant, &egress.secrets)).await,
            None => Ok(()),
        }
    }

    /// The same for a saved VM, whose memory holds `kernel`. Returns what it would ask of a worker.
    pub async fn check_resumable<'a>(
        &self,
        single: &'a Single,
        kernel: &str,
    ) -> Result<Host<'a>, Status> {
        let (host, _) = self.state().plan_start(single, kernel, unix_ms());
        self.check_runnable(&single.tenant, single.spec(), host).await.map(|()| host)
    }

    /// The same key always gives the same id, which is what makes a create idempotent.
    pub fn derive_id(&self, kind: char, tenant: &str, idempotency_key: &str) -> String {
        let (state, mut hasher) = (self.state(), blake3::Hasher::new());
        hasher
            .update(&state.records.secret)
            .update(format!("{kind}{tenant}/{idempotency_key}").as_bytes());
        let stamp = stamp_of(idempotency_key).unwrap_or_default();
        let digits = text_from(&hasher.finalize().as_bytes()[stamp.len()..ID_DIGITS]);
        state.qualify(format!("{kind}{stamp}{digits}"))
    }

    pub(super) async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T, Status> {
        let scheduler = self.clone();
        self.0
            .runtime
            .spawn_blocking(move || work(&scheduler))
            .await
            .map_err(stopping)?
            .map_err(unreadable)
    }

    pub(super) fn index_history(&self) -> Result<()> {
        self.0.parts.history.catch_up(self.shared_state(), |span| self.0.frames(span))
    }

    async fn finished(&self, id: &str) -> Result<Option<Finished>, Status> {
        let id = id.to_owned();
        let turn = Arc::clone(&self.0.lookups).acquire_owned().await.map_err(stopping)?;
        self.blocking(move |scheduler| {
            let _turn = turn;
            scheduler.index_history()?;
            let Ok((file, offset)) =
                scheduler.0.parts.history.find(&id, scheduler.shared_state())?
            else {
                return Ok(None);
            };
            Ok(Some(Finished::decode(scheduler.read_archive(file, offset)?)?))
        })
        .await
    }

    /// Looks at a tenant's single, or returns its record if it has ended. Another tenant's is as
    /// absent as one that never was.
    pub async fn find<T>(
        &self,
        tenant: &str,
        id: &str,
        look: impl FnOnce(&State, &Single) -> T,
    ) -> Result<Found<T>, Status> {
        {
            let state = self.state();
            if let Some(single) =
                state.records.singles.get(id).filter(|single| single.tenant == tenant)
            {
                return Ok(Found::Live(look(&state, single)));
            }
        }
        let finished = self.finished(id).await?.filter(|finished| finished.tenant == tenant);
        let absent = || Status::not_found(format!("there is no sandbox or task {id:.64?}"));
        finished.map(|finished| Found::Finished(finished.into())).ok_or_else(absent)
    }

    /// Admits a single with its template pinned, unless one of this id is live or in the history.
    pub async fn submit(&self, key: &str, request: Submit) -> Result<(), Status> {
        let (id, fingerprint) =
            (request.id.clone(), request.single.as_ref().map(|one| one.fingerprint));
        let mut op = Arc::new(Op::Submit(request));
        loop {
            let found = self.0.parts.history.find(&id, self.shared_state()).map_err(unreadable)?;
            if let (Err(checked), Op::Submit(submit)) = (found, Arc::make_mut(&mut op)) {
                self.state().prepare(submit, checked);
                match self.propose_shared(key, Arc::clone(&op)).await {
                    Err(status) if status.code() == tonic::Code::Aborted => {}
                    reply => return reply.map(drop),
                }
            }
            if let Some(finished) = self.finished(&id).await? {
                return if Some(finished.fingerprint) == fingerprint {
                    Ok(())
                } else {
                    Err(reused_key())
                };
            }
        }
    }

    pub(super) fn sign_own_certificate(&self) -> Result<()> {
        let (parts, credentials) = (&self.0.parts, self.member().credentials());
        let welcome = parts.authority.issue(
            Role::Scheduler,
            &credentials.name,
            &credentials.public_key()?,
            parts.certificate_lifetime,
        )?;
        self.member().renew(welcome);
        Ok(())
    }

    pub(super) fn adopt_roster(&self) {
        let (roster, own_key) =
            (self.state().roster(), self.member().credentials().public_key().unwrap_or_default());
        if self.state().records.revoked_schedulers.contains(&own_key) {
            self.0.fail(anyhow::anyhow!(super::peers::REMOVED));
        } else if roster.schedulers.iter().any(|member| member.raft_id == self.0.raft_id) {
            let _runtime = self.0.runtime.enter();
            self.member().adopt(roster);
        }
    }
}
