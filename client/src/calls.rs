//! The public API, call by call.
//!
//! Whatever creates something takes an idempotency key. A repeated key finds what the first request
//! made. `None` draws a fresh one, which still makes this client's own retries safe.

use std::time::Duration;

use mayfly_proto::id::{CommandId, SandboxId, digest, new_idempotency_key, random_text};
use mayfly_proto::limits::MAX_REQUEST_BYTES;
use mayfly_proto::public::change::Change as Kind;
use mayfly_proto::public::open::Target;
use mayfly_proto::public::{
    Change, JoinTokenRequest, NewCommand, NewTask, Node, QuarantineRequest, Sandbox,
    SandboxRequest, SetEgressRequest, SubmitTaskRequest, TaskResult, Tenant,
};
use mayfly_proto::types::{Command, CommandRef, Egress, Empty, Inputs, Role, Spec};

use prost::Message;
use tonic::Code;

use crate::conversation::Reading;
use crate::{Client, Error, Input, Run, Work, millis};

impl Client {
    /// Runs a command in a VM of its own.
    pub fn run(&self, spec: Spec, command: Command, input: Input, key: Option<&str>) -> Run {
        let command = Some(input.announced_in(command));
        let task = NewTask {
            idempotency_key: or_fresh(key),
            spec: Some(spec),
            command,
            priority: self.priority,
        };
        let reading = Reading::Take;
        Run::start_keyed(self.clone(), Target::Task(task), key.is_some(), input, reading)
    }

    /// Runs a command in a sandbox.
    pub fn exec(&self, id: &SandboxId, command: Command, input: Input, key: Option<&str>) -> Run {
        let target = new_command(id, input.announced_in(command), key);
        Run::start(self.clone(), target, input, Reading::Take)
    }

    /// Queues a task whose inputs are given ahead, and returns its id once a quorum has it on disk.
    ///
    /// With several regions, put its blobs and submit it through one client from [`Self::place`].
    pub async fn submit_task(&self, mut task: NewTask, inputs: Inputs) -> Result<String, Error> {
        let has_lasting_key = fill_key(&mut task.idempotency_key);
        let names_blobs = inputs.blobs().next().is_some();
        let request = &SubmitTaskRequest { task: Some(task), inputs: Some(inputs) };
        // The fleet would break the stream over it, and could not say which request was at fault.
        if request.encoded_len() > MAX_REQUEST_BYTES {
            let message = format!("a request holds at most {MAX_REQUEST_BYTES} bytes");
            return Err(Error::Refused { code: Code::InvalidArgument, message, shape: None });
        }
        let task = request.task.as_ref().expect("it was just put there");
        let work = Work { shapes: task.spec.as_slice(), has_lasting_key, ..Work::default() };
        let submit = |client: Self| async move {
            client.retry_on(|replica| replica.submit(&client.route, request)).await
        };
        let beside_blobs = names_blobs.then(|| self.without_alternatives());
        beside_blobs.as_ref().unwrap_or(self).admit(&work, &task.idempotency_key, submit).await
    }

    pub async fn await_task(&self, id: &str) -> Result<TaskResult, Error> {
        let request = &SandboxRequest { id: id.into() };
        self.retry(|mut rpc| async move { rpc.await_task(request.clone()).await }).await
    }

    pub async fn cancel(&self, command: &CommandRef) -> Result<(), Error> {
        self.retry(|mut rpc| async move { rpc.cancel(command.clone()).await }).await.map(drop)
    }

    /// Ends a sandbox or a task, and returns once it has ended.
    pub async fn kill_sandbox(&self, id: &SandboxId) -> Result<Sandbox, Error> {
        let request = &SandboxRequest { id: id.to_string() };
        self.retry(|mut rpc| async move { rpc.kill_sandbox(request.clone()).await }).await
    }

    /// Replaces a sandbox's policy, and returns once its worker enforces the new one.
    pub async fn set_egress(
        &self,
        id: &SandboxId,
        egress: Option<Egress>,
    ) -> Result<Sandbox, Error> {
        let request = &SetEgressRequest { id: id.to_string(), egress };
        self.retry(|mut rpc| async move { rpc.set_egress(request.clone()).await }).await
    }

    /// Ends a sandbox or a task, and has its worker keep the VM as evidence.
    pub async fn quarantine_sandbox(&self, id: &SandboxId, reason: &str) -> Result<Sandbox, Error> {
        let request = &QuarantineRequest { id: id.to_string(), reason: reason.into() };
        self.retry(|mut rpc| async move { rpc.quarantine_sandbox(request.clone()).await }).await
    }

    pub async fn delete_evidence(&self, id: &SandboxId) -> Result<(), Error> {
        let request = &SandboxRequest { id: id.to_string() };
        self.retry(|mut rpc| async move { rpc.delete_evidence(request.clone()).await })
            .await
            .map(drop)
    }

    pub async fn list_sandboxes(&self) -> Result<Vec<Sandbox>, Error> {
        let list = self.retry(|mut rpc| async move { rpc.list_sandboxes(Empty {}).await }).await?;
        Ok(list.sandboxes)
    }

    pub async fn administer(&self, change: Kind) -> Result<(), Error> {
        let change = &Change { change: Some(change) };
        self.retry(|mut rpc| async move { rpc.administer(change.clone()).await }).await.map(drop)
    }

    /// Any number of nodes may join with the token until it expires.
    pub async fn create_join_token(
        &self,
        role: Role,
        lifetime: Option<Duration>,
    ) -> Result<String, Error> {
        let lifetime_ms = millis(lifetime);
        let request = &JoinTokenRequest { secret: random_text(32), role: role.into(), lifetime_ms };
        Ok(self
            .retry(|mut rpc| async move { rpc.create_join_token(request.clone()).await })
            .await?
            .token)
    }

    /// The caller's own tenant, or with the `admin` scope, all of them.
    pub async fn list_tenants(&self) -> Result<Vec<Tenant>, Error> {
        Ok(self.retry(|mut rpc| async move { rpc.list_tenants(Empty {}).await }).await?.tenants)
    }

    pub async fn list_nodes(&self) -> Result<Vec<Node>, Error> {
        Ok(self.retry(|mut rpc| async move { rpc.list_nodes(Empty {}).await }).await?.nodes)
    }
}

/// Says whether the caller had given one.
pub(crate) fn fill_key(key: &mut String) -> bool {
    let is_given = !key.is_empty();
    if !is_given {
        *key = or_fresh(None);
    }
    is_given
}

pub(crate) fn new_command(id: &SandboxId, command: Command, key: Option<&str>) -> Target {
    // A key is any text, and a command's id is not.
    let command_id = match key {
        Some(key) => digest(key)[..32].into(),
        None => CommandId::random().to_string(),
    };
    let id = Some(CommandRef { sandbox_id: id.to_string(), command_id });
    Target::Exec(NewCommand { id, command: Some(command) })
}

pub(crate) fn or_fresh(key: Option<&str>) -> String {
    key.map_or_else(new_idempotency_key, Into::into)
}
