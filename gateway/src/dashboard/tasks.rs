//! Tasks and sandboxes: those that are live, and any one by its id.

use std::ops::Bound::{Excluded, Unbounded};

use mayfly_proto::id::{SandboxId, batch_of_task};
use mayfly_proto::limits::require;
use mayfly_proto::public::{Sandbox, TaskResult};
use mayfly_proto::types::{CommandInfo, Outputs, RunResult};
use mayfly_scheduler::Found;
use mayfly_scheduler::format::Single;
use serde_json::json;
use tonic::Status;

use super::batches::{Search, name_of};
use super::{Answer, Dashboard, PAGE, Parameters, rows};
use crate::auth::Caller;
use crate::singles::Stage;
use crate::workers::Target;

/// Of all tenants' records, in one call. The state is locked meanwhile.
pub const MOST_EXAMINED: usize = 20_000;
/// Tasks start in order, so a result comes ahead of its index by no more than ran at once.
const USUAL_LEAD: u32 = 20_000;

/// All that is known of one task or sandbox.
#[derive(Default)]
pub struct Task {
    pub state: String,
    pub is_sandbox: bool,
    sandbox: Option<Sandbox>,
    result: Option<RunResult>,
    pub outputs: Option<Outputs>,
    /// The worker that may have its output.
    pub target: Option<Target>,
    name: Option<String>,
    /// The place of its result in its batch, or where the search for that goes on.
    at: Option<u32>,
    created_unix_ms: u64,
}

impl From<Sandbox> for Task {
    fn from(sandbox: Sandbox) -> Self {
        Self {
            state: rows::state_name(sandbox.state().as_str_name()),
            created_unix_ms: sandbox.created_unix_ms,
            is_sandbox: !sandbox.task,
            sandbox: Some(sandbox),
            ..Self::default()
        }
    }
}

fn state_of(single: &Single) -> &'static str {
    match single {
        Single { paused: true, .. } => "paused",
        _ if single.is_waiting() => "queued",
        _ => "running",
    }
}

impl Dashboard {
    /// Ids usually start with their time, so the newest come first.
    pub(super) fn sandboxes(&self, caller: &Caller, asked: &Parameters) -> Answer {
        require(["", "running", "queued", "paused"].contains(&&*asked.state), || {
            "a state is running, queued or paused".into()
        })?;
        let state = self.gateway.scheduler.state();
        let end = if asked.from.is_empty() { Unbounded } else { Excluded(&*asked.from) };
        let mut older = state.records.singles.range::<str, _>((Unbounded, end)).rev();
        let mut wanted = older.by_ref().take(MOST_EXAMINED).filter(|(_, single)| {
            single.tenant == caller.tenant
                && (asked.state.is_empty() || asked.state == state_of(single))
        });
        let page = wanted.by_ref().take(PAGE).filter_map(|(id, _)| state.sandbox_view(id));
        let (page, has_more) = (Vec::from_iter(page), wanted.next().is_some());
        let partial = !has_more && older.next().is_some();
        drop(state);
        // Never the last id that was examined, which may be another tenant's.
        let next = page.last().filter(|_| has_more || partial).map(|last| &last.id);
        let sandboxes = Vec::from_iter(page.iter().map(rows::sandbox));
        Ok(json!({"sandboxes": sandboxes, "next": next, "partial": partial}))
    }

    pub(super) async fn task(&self, caller: &Caller, asked: &Parameters) -> Answer {
        let task = self.find(caller, asked).await?;
        Ok(json!({
            "state": task.state,
            "sandbox": task.sandbox.as_ref().map(rows::sandbox),
            "result": task.result.as_ref().map(rows::result),
            "batch": batch_of_task(&asked.id).map(|(batch, _)| batch),
            "name": task.name,
            "at": task.at,
            "since_unix_ms": task.created_unix_ms,
        }))
    }

    pub(super) async fn commands(&self, caller: &Caller, asked: &Parameters) -> Answer {
        let all = self.gateway.list_commands(caller, &asked.id).await?.commands;
        let row = |CommandInfo { id, argv, started_unix_ms, exit, .. }: &CommandInfo| {
            let exit = exit.as_ref().map(rows::exit);
            json!({"id": id, "argv": argv, "started_unix_ms": started_unix_ms, "exit": exit})
        };
        let commands = Vec::from_iter(all.iter().rev().take(PAGE).map(row));
        Ok(json!({"commands": commands, "total": all.len()}))
    }

    pub(super) async fn find(&self, caller: &Caller, asked: &Parameters) -> Result<Task, Status> {
        let id = asked.id.parse::<SandboxId>()?;
        match batch_of_task(id.as_str()) {
            Some((batch, index)) => self.find_batched(caller, asked, &batch, index).await,
            None => self.find_single(caller, id.as_str()).await,
        }
    }

    async fn find_single(&self, caller: &Caller, id: &str) -> Result<Task, Status> {
        let target = match self.gateway.stage(caller, id).await? {
            Stage::Placed(target) => Some(target),
            Stage::Finished(_, target) => target,
            _ => None,
        };
        Ok(match self.gateway.look_at(caller, id).await? {
            Found::Live(sandbox) => Task { target, ..sandbox.into() },
            Found::Finished(mut finished) => {
                let (result, outputs) = (finished.result.clone(), finished.outputs.take());
                let sandbox = self.gateway.with_evidence((*finished).into());
                Task { result, outputs, target, ..sandbox.into() }
            }
        })
    }

    async fn find_batched(
        &self,
        caller: &Caller,
        Parameters { id, at, .. }: &Parameters,
        batch_id: &str,
        index: u32,
    ) -> Result<Task, Status> {
        let (task, done) = {
            let state = self.gateway.scheduler.state();
            let batch = state.batch(&caller.tenant, batch_id)?;
            if index >= batch.received {
                return Err(Status::not_found(format!("the batch has no task {index}")));
            }
            if let Some((latest, view)) = batch.running.get(&index).zip(state.sandbox_view(id)) {
                let worker = state.records.workers.get(&latest.worker);
                let target = worker.and_then(|worker| Target::new(id, latest.number, worker));
                return Ok(Task { target, ..view.into() });
            }
            let created_unix_ms = batch.created.unwrap_or_default().unix_ms;
            let task = Task { created_unix_ms, ..Task::default() };
            if index >= batch.next || batch.retries.contains_key(&index) {
                return Ok(Task { state: "queued".into(), ..task });
            }
            (task, batch.done)
        };
        let start = at.unwrap_or(index.saturating_sub(USUAL_LEAD)).min(done);
        let is_it = |task: &TaskResult| task.index == index;
        let Search { mut found, next } = self.search(caller, batch_id, start, 1, is_it).await?;
        let Some((at, found)) = found.pop() else {
            let at = Some(if next < done { next } else { 0 });
            return Ok(Task { state: "searching".into(), at, ..task });
        };
        let (name, at) = (Some(name_of(&found).into()), Some(at));
        let TaskResult { result, outputs, .. } = found;
        Ok(Task { state: "ended".into(), result, outputs, name, at, ..task })
    }
}
