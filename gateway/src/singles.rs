//! Sandboxes, and tasks that are in no batch.

use mayfly_proto::fleet::worker_client::WorkerClient;
use mayfly_proto::fleet::{AttachOpen, Attempt};
use mayfly_proto::id::CommandId;
use mayfly_proto::public::{NewTask, Sandbox, SandboxState, SubmitTaskRequest, TaskResult};
use mayfly_proto::types::{CommandRef, Exit, Inputs, Spec};
use mayfly_scheduler::Found;
use mayfly_scheduler::format::command::Op;
use mayfly_scheduler::format::{Finished, Single, Stop, Submit};
use mayfly_scheduler::state::State;
use tonic::Status;

use crate::auth::Caller;
use crate::telemetry::Admission;
use crate::workers::Target;
use crate::{Gateway, fingerprint};

/// Where a single is in its life.
pub enum Stage {
    /// Or resuming: until that is ready it may be undone, so no caller may reach it.
    Waiting,
    /// It is on its way to another worker, and its callers wait for that.
    Moving,
    Paused,
    Placed(Target),
    Interrupted(Attempt),
    /// With its worker, if that may still have output.
    Finished(Box<Finished>, Option<Target>),
}

impl Gateway {
    pub async fn submit(
        &self,
        caller: &Caller,
        idempotency_key: &str,
        single: impl Into<Box<Single>>,
    ) -> Result<String, Status> {
        let (admission, mut single) = (Admission::begin(), single.into());
        let id = self.id_for('s', caller, idempotency_key)?;
        single.spec = Some(unpinned(single.spec.take().unwrap_or_default())?);
        single.tenant.clone_from(&caller.tenant);
        single.fingerprint = fingerprint(&single);
        let runnable =
            self.scheduler.check_runnable(&caller.tenant, single.spec(), single.host()).await;
        // A request that was admitted once is not refused when it is repeated.
        if runnable.is_err() && self.scheduler.find(&caller.tenant, &id, |_, _| ()).await.is_err() {
            runnable?;
        }
        let submit = Submit { id: id.clone(), single: Some(single), ..Submit::default() };
        admission.commit(caller, [&id], || self.scheduler.submit(&caller.key, submit)).await?;
        Ok(id)
    }

    /// With no `inputs`, the task's input and output are streamed.
    pub async fn submit_task(
        &self,
        caller: &Caller,
        task: NewTask,
        inputs: Option<Inputs>,
    ) -> Result<String, Status> {
        let (idempotency_key, single) = single_of(task, inputs)?;
        self.submit(caller, &idempotency_key, single).await
    }

    pub async fn submit_with_inputs(
        &self,
        caller: &Caller,
        request: SubmitTaskRequest,
    ) -> Result<String, Status> {
        let (idempotency_key, single) =
            single_of(request.task.unwrap_or_default(), Some(request.inputs.unwrap_or_default()))?;
        self.submit(caller, &idempotency_key, single).await
    }

    pub async fn stage(&self, caller: &Caller, id: &str) -> Result<Stage, Status> {
        let found = self.scheduler.find(&caller.tenant, id, |state, single| {
            let latest = single.latest.clone().unwrap_or_default();
            match state.records.workers.get(&latest.worker) {
                _ if single.paused => Stage::Paused,
                _ if single.is_moving() => Stage::Moving,
                _ if single.is_resuming => Stage::Waiting,
                _ if single.interrupted.is_some() => {
                    Stage::Interrupted(Attempt { sandbox_id: id.into(), number: latest.number })
                }
                worker => worker
                    .and_then(|worker| Target::new(id, latest.number, worker))
                    .map_or(Stage::Waiting, Stage::Placed),
            }
        });
        Ok(match found.await? {
            Found::Live(stage) => stage,
            Found::Finished(finished) => {
                let state = self.scheduler.state();
                let worker =
                    finished.result.as_ref().and_then(|result| state.worker_named(&result.worker));
                let target = worker.and_then(|worker| Target::new(id, finished.attempt, worker));
                Stage::Finished(finished, target)
            }
        })
    }

    pub async fn look_at(&self, caller: &Caller, id: &str) -> Result<Found<Sandbox>, Status> {
        let view = |state: &State, _: &Single| state.sandbox_view(id).expect("it is live");
        self.scheduler.find(&caller.tenant, id, view).await
    }

    /// Waits until the single is in a state that `is_awaited` accepts, or has ended.
    pub async fn await_state(
        &self,
        caller: &Caller,
        id: &str,
        is_awaited: fn(SandboxState) -> bool,
    ) -> Result<Found<Sandbox>, Status> {
        let mut watch = self.scheduler.watch(id);
        loop {
            self.still_allowed(caller)?;
            match self.look_at(caller, id).await? {
                Found::Live(sandbox) if !is_awaited(sandbox.state()) => watch.changed().await?,
                found => return Ok(found),
            }
        }
    }

    pub async fn await_end(&self, caller: &Caller, id: &str) -> Result<Finished, Status> {
        match self.await_state(caller, id, |_| false).await? {
            Found::Finished(finished) => Ok(*finished),
            Found::Live(_) => unreachable!("no live state is awaited"),
        }
    }

    pub async fn await_task(&self, caller: &Caller, id: &str) -> Result<TaskResult, Status> {
        let Finished { result, outputs, .. } = self.await_end(caller, id).await?;
        Ok(TaskResult { result, outputs, index: 0 })
    }

    pub async fn stop(&self, caller: &Caller, id: &str, reason: &str) -> Result<(), Status> {
        if let Found::Live(()) = self.scheduler.find(&caller.tenant, id, |_, _| ()).await? {
            self.scheduler
                .propose(&caller.key, Op::Stop(Stop { id: id.into(), reason: reason.into() }))
                .await?;
        }
        Ok(())
    }

    pub async fn kill_sandbox(&self, caller: &Caller, id: &str) -> Result<Sandbox, Status> {
        self.stop(caller, id, "the sandbox was killed").await?;
        Ok(self.with_evidence(self.await_end(caller, id).await?.into()))
    }

    pub async fn cancel(
        &self,
        caller: &Caller,
        CommandRef { sandbox_id, command_id }: CommandRef,
    ) -> Result<(), Status> {
        if command_id.parse::<CommandId>()? == CommandId::main() {
            return self.stop(caller, &sandbox_id, "cancelled by the caller").await;
        }
        if !matches!(
            self.stage(caller, &sandbox_id).await?,
            Stage::Placed(_) | Stage::Moving | Stage::Paused
        ) {
            return Ok(());
        }
        let cancel = |mut worker: WorkerClient<_>, attempt| {
            let (attempt, command_id, key) =
                (Some(attempt), command_id.clone(), caller.key.clone());
            let open = AttachOpen { attempt, command_id, key, ..AttachOpen::default() };
            async move { worker.cancel(open).await }
        };
        self.call(caller, &sandbox_id, cancel).await.map(drop)
    }

    pub fn list_sandboxes(&self, caller: &Caller) -> Vec<Sandbox> {
        let state = self.scheduler.state();
        let own = state.records.singles.iter().filter(|(_, single)| single.tenant == caller.tenant);
        let kept = state.records.evidence.values().filter(|kept| caller.reaches(&kept.tenant));
        let mut sandboxes: Vec<_> =
            own.filter_map(|(id, _)| state.sandbox_view(id)).chain(kept.cloned()).collect();
        drop(state);
        sandboxes.sort_by_key(|sandbox| sandbox.created_unix_ms);
        sandboxes
    }
}

/// With its idempotency key. It is boxed at once, or each future that it passed through would hold it.
fn single_of(task: NewTask, inputs: Option<Inputs>) -> Result<(String, Box<Single>), Status> {
    let NewTask { idempotency_key, spec, command, priority } = task;
    let command = match &inputs {
        Some(inputs) => inputs.resolve(command.unwrap_or_default())?,
        None => command.unwrap_or_default().resolved()?,
    };
    let single = Single { spec, command: Some(command), inputs, priority, ..Single::default() };
    Ok((idempotency_key, single.into()))
}

/// Only admission says what a template's name means.
pub fn unpinned(spec: Spec) -> Result<Spec, Status> {
    Ok(Spec { template_digest: String::new(), ..spec }.resolved()?)
}

pub fn has_ended(id: &str, exit: Option<&Exit>) -> Status {
    let (outcome, reason) = exit.map_or(("", ""), |exit| (exit.outcome().name(), &exit.reason));
    Status::failed_precondition(format!("{id} has ended ({outcome}): {reason}"))
}
