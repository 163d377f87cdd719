//! Calls that a sandbox's worker answers.
//!
//! A worker may take long to answer, as when it saves a VM. So a call has no time limit, and fails
//! when the worker can't be reached, or when the fleet gives up on it.

use std::error::Error;
use std::future::pending;
use std::time::Duration;

use mayfly_proto::fleet::worker_client::WorkerClient;
use mayfly_proto::fleet::{Attempt, FeedOf, NudgeOf, Police, Policy, Process, ProcessQuery};
use mayfly_proto::id::CommandId;
use mayfly_proto::limits::require;
use mayfly_proto::net::MAX_FLEET_MESSAGE;
use mayfly_proto::public::NudgeRequest;
use mayfly_proto::types::nudge::Nudge;
use mayfly_proto::types::{CommandList, CommandRef, Feed, Metrics};
use tokio::time::{Instant, sleep, timeout};
use tonic::transport::Channel;
use tonic::{Code, Response, Status};

use crate::Gateway;
use crate::auth::Caller;
use crate::run::{EXEC_PATIENCE, REDIAL_PAUSE};
use crate::singles::{Stage, has_ended};
use crate::workers::Target;

/// A call that takes longer than this is followed by a probe.
const SLOW: Duration = Duration::from_millis(500);

/// The worker itself said to try again, as it does around a save.
pub fn is_busy(status: &Status) -> bool {
    status.code() == Code::Unavailable && status.source().is_none()
}

/// The link may be to blame, and not whatever was called.
pub fn may_be_the_link(status: &Status) -> bool {
    matches!(status.code(), Code::Unavailable | Code::Unknown | Code::Cancelled)
}

pub fn is_paused(id: &str) -> Status {
    Status::failed_precondition(format!("{id} is paused; `mayfly sandbox resume {id}` wakes it"))
}

pub fn is_too_old(id: &str) -> Status {
    Status::failed_precondition(format!(
        "{id} is on a worker whose release can't do that; make a new sandbox"
    ))
}

pub fn unreachable(Target { worker, attempt, .. }: &Target) -> Status {
    let id = &attempt.sandbox_id;
    Status::failed_precondition(format!("{worker}, which runs {id}, is unreachable"))
}

/// Returns only if the worker does not answer the simplest of calls.
async fn is_silent(mut worker: WorkerClient<Channel>, attempt: Attempt) {
    sleep(SLOW).await;
    let probe = Police { attempt: Some(attempt), policy: Some(Policy::default()) };
    if timeout(EXEC_PATIENCE, worker.await_policy(probe)).await.is_ok() {
        pending().await
    }
}

impl Gateway {
    /// `None` if the sandbox is paused, or pauses meanwhile. The call waits out a move, and may be
    /// repeated.
    pub async fn call_unless_paused<T, F: Future<Output = Result<Response<T>, Status>>>(
        &self,
        caller: &Caller,
        id: &str,
        call: impl Fn(WorkerClient<Channel>, Attempt) -> F,
    ) -> Result<Option<(T, Target)>, Status> {
        let (mut watch, mut failing_since) = (self.scheduler.watch(id), None);
        loop {
            self.still_allowed(caller)?;
            let target = match self.stage(caller, id).await? {
                Stage::Placed(target) => target,
                Stage::Moving => {
                    failing_since = None;
                    watch.changed().await?;
                    continue;
                }
                Stage::Paused => return Ok(None),
                Stage::Finished(finished, _) => {
                    return Err(has_ended(id, finished.result.unwrap_or_default().exit.as_ref()));
                }
                Stage::Waiting | Stage::Interrupted(_) => {
                    return Err(Status::failed_precondition(format!("{id} is not running yet")));
                }
            };
            let worker = self.worker(&target)?;
            let answer = tokio::select! {
                answer = call(worker.clone(), target.attempt.clone()) => answer,
                () = is_silent(worker, target.attempt.clone()) => return Err(unreachable(&target)),
                left = self.await_leaving(caller, &target, &mut watch) => {
                    left?;
                    continue;
                }
            };
            match answer {
                Ok(answer) => return Ok(Some((answer.into_inner(), target))),
                Err(status) if is_busy(&status) => failing_since = None,
                Err(status) if status.code() == Code::Unimplemented => return Err(is_too_old(id)),
                Err(status) if status.source().is_none() && status.code() != Code::Aborted => {
                    return Err(Status::new(status.code(), status.message()));
                }
                Err(_)
                    if failing_since.get_or_insert_with(Instant::now).elapsed() < EXEC_PATIENCE => {
                }
                Err(_) => return Err(unreachable(&target)),
            }
            sleep(REDIAL_PAUSE).await;
        }
    }

    pub async fn call<T, F: Future<Output = Result<Response<T>, Status>>>(
        &self,
        caller: &Caller,
        id: &str,
        call: impl Fn(WorkerClient<Channel>, Attempt) -> F,
    ) -> Result<T, Status> {
        let answer = self.call_unless_paused(caller, id, call).await?;
        answer.map(|(answer, _)| answer).ok_or_else(|| is_paused(id))
    }

    /// For a call that counts as a use of a sandbox that wakes on use.
    pub async fn call_awake<T, F: Future<Output = Result<Response<T>, Status>>>(
        &self,
        caller: &Caller,
        id: &str,
        call: impl Fn(WorkerClient<Channel>, Attempt) -> F,
    ) -> Result<T, Status> {
        self.wake(caller, id).await?;
        loop {
            match self.call_unless_paused(caller, id, &call).await? {
                Some((answer, _)) => return Ok(answer),
                None if self.wake(caller, id).await? => {}
                None => return Err(is_paused(id)),
            }
        }
    }

    /// Returns once the attempt is over.
    pub async fn await_leaving(
        &self,
        caller: &Caller,
        target: &Target,
        watch: &mut mayfly_scheduler::Watch,
    ) -> Result<(), Status> {
        let id = &target.attempt.sandbox_id;
        while matches!(self.stage(caller, id).await?, Stage::Placed(now) if now == *target) {
            watch.changed().await?;
        }
        Ok(())
    }

    pub async fn nudge(&self, caller: &Caller, request: NudgeRequest) -> Result<(), Status> {
        let CommandRef { sandbox_id, command_id } = request.command.unwrap_or_default();
        command_id.parse::<CommandId>()?;
        match request.nudge.and_then(|nudge| nudge.nudge) {
            Some(Nudge::Signal(signal)) => require((1..=64).contains(&signal), || {
                format!("a signal is from 1 to 64, not {signal}")
            })?,
            Some(Nudge::Resize(size)) => size.check()?,
            None => return Err(Status::invalid_argument("the nudge is empty")),
        }
        let send = |mut worker: WorkerClient<_>, attempt| {
            let (attempt, command_id) = (Some(attempt), command_id.clone());
            async move { worker.nudge(NudgeOf { attempt, command_id, nudge: request.nudge }).await }
        };
        self.call(caller, &sandbox_id, send).await.map(drop)
    }

    pub async fn list_commands(&self, caller: &Caller, id: &str) -> Result<CommandList, Status> {
        self.call(caller, id, |mut worker, on| async move { worker.list_commands(on).await }).await
    }

    pub async fn find_processes(
        &self,
        caller: &Caller,
        id: &str,
        query: ProcessQuery,
    ) -> Result<Vec<Process>, Status> {
        let find = |worker: WorkerClient<_>, attempt| {
            let query = ProcessQuery { attempt: Some(attempt), ..query.clone() };
            async move {
                worker.max_decoding_message_size(MAX_FLEET_MESSAGE).find_processes(query).await
            }
        };
        Ok(self.call_awake(caller, id, find).await?.processes)
    }

    pub async fn feed(&self, caller: &Caller, id: &str, feed: &Feed) -> Result<(), Status> {
        let send = |mut worker: WorkerClient<_>, attempt| {
            let feed = FeedOf { attempt: Some(attempt), feed: Some(feed.clone()) };
            async move { worker.feed(feed).await }
        };
        self.call_awake(caller, id, send).await.map(drop)
    }

    pub async fn metrics(&self, caller: &Caller, id: &str) -> Result<Metrics, Status> {
        self.call(caller, id, |mut worker, on| async move { worker.measure(on).await }).await
    }
}
