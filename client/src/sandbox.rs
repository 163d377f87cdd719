//! Sandboxes: their lives, their snapshots, their commands and their ports.

use std::time::Duration;

use mayfly_proto::id::SandboxId;
use mayfly_proto::public::open::Target;
use mayfly_proto::public::{
    CreateSandboxRequest, ForkRequest, NudgeRequest, PortRequest, ResumeRequest, Sandbox,
    SandboxRequest, Snapshot, SnapshotRequest, UpdateSandboxRequest,
};
use mayfly_proto::saturate;
use mayfly_proto::tunnel::Tunnel;
use mayfly_proto::types::{
    Command, CommandInfo, CommandRef, Empty, Metrics, Nudge, Offsets, Spec, TunnelFrame, nudge,
};
use mayfly_proto::wish::region_named_by;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;

use crate::calls::{fill_key, new_command, or_fresh};
use crate::conversation::Reading;
use crate::{Client, Error, Input, Run, Work};

/// An HTTP port of a sandbox, as the gateway serves it.
pub struct PortUrl {
    /// With no path.
    pub origin: String,
    /// For the header `Mayfly-Token`, or the query parameter `mayfly_token`.
    pub token: String,
}

/// As the contracts carry a time for which zero takes the default.
pub fn millis(time: Option<Duration>) -> u64 {
    time.map_or(0, |time| saturate(time.as_millis()))
}

fn about(id: &SandboxId) -> SandboxRequest {
    SandboxRequest { id: id.to_string() }
}

impl Client {
    /// Returns once the sandbox can run commands.
    pub async fn create_sandbox(
        &self,
        spec: Spec,
        lifetime: Option<Duration>,
        key: Option<&str>,
    ) -> Result<Sandbox, Error> {
        self.create_sandbox_with(CreateSandboxRequest {
            idempotency_key: key.unwrap_or_default().into(),
            spec: Some(spec),
            lifetime_ms: millis(lifetime),
            priority: self.priority,
            ..CreateSandboxRequest::default()
        })
        .await
    }

    /// The same with every option, such as tags or a snapshot to start from.
    pub async fn create_sandbox_with(
        &self,
        mut request: CreateSandboxRequest,
    ) -> Result<Sandbox, Error> {
        let has_lasting_key = fill_key(&mut request.idempotency_key);
        let request = &request;
        let create = |client: Self| async move {
            client.retry(|mut rpc| async move { rpc.create_sandbox(request.clone()).await }).await
        };
        let work = Work { shapes: request.spec.as_slice(), has_lasting_key, ..Work::default() };
        match request.snapshot.as_str() {
            "" => self.admit(&work, &request.idempotency_key, create).await,
            id if self.wish.allows(region_named_by(id)) => create(self.near(id)).await,
            // The fleet explains that a copy starts where its snapshot is.
            _ => create(self.clone()).await,
        }
    }

    pub async fn get_sandbox(&self, id: &SandboxId) -> Result<Sandbox, Error> {
        self.retry(|mut rpc| async move { rpc.get_sandbox(about(id)).await }).await
    }

    pub async fn update_sandbox(&self, request: &UpdateSandboxRequest) -> Result<Sandbox, Error> {
        self.retry(|mut rpc| async move { rpc.update_sandbox(request.clone()).await }).await
    }

    /// Returns once it is saved, and holds nothing on a worker.
    pub async fn pause_sandbox(&self, id: &SandboxId) -> Result<Sandbox, Error> {
        self.retry(|mut rpc| async move { rpc.pause_sandbox(about(id)).await }).await
    }

    /// Returns once it can run commands. With no lifetime, it gets the one that it was last given.
    pub async fn resume_sandbox(
        &self,
        id: &SandboxId,
        lifetime: Option<Duration>,
        reboot: bool,
    ) -> Result<Sandbox, Error> {
        let request = &ResumeRequest { id: id.to_string(), lifetime_ms: millis(lifetime), reboot };
        self.retry(|mut rpc| async move { rpc.resume_sandbox(request.clone()).await }).await
    }

    pub async fn snapshot_sandbox(
        &self,
        id: &SandboxId,
        key: Option<&str>,
    ) -> Result<Snapshot, Error> {
        let request = &SnapshotRequest {
            id: id.to_string(),
            idempotency_key: or_fresh(key),
            ..Default::default()
        };
        self.retry(|mut rpc| async move { rpc.snapshot_sandbox(request.clone()).await }).await
    }

    pub async fn list_snapshots(&self) -> Result<Vec<Snapshot>, Error> {
        let list = self.retry(|mut rpc| async move { rpc.list_snapshots(Empty {}).await }).await?;
        Ok(list.snapshots)
    }

    pub async fn delete_snapshot(&self, id: &str) -> Result<(), Error> {
        let request = &SandboxRequest { id: id.into() };
        self.retry(|mut rpc| async move { rpc.delete_snapshot(request.clone()).await })
            .await
            .map(drop)
    }

    /// Returns once every copy can run commands.
    pub async fn fork_sandbox(&self, mut request: ForkRequest) -> Result<Vec<Sandbox>, Error> {
        fill_key(&mut request.idempotency_key);
        let request = &request;
        let copies = self.retry(|mut rpc| async move { rpc.fork_sandbox(request.clone()).await });
        Ok(copies.await?.sandboxes)
    }

    pub async fn metrics(&self, id: &SandboxId) -> Result<Metrics, Error> {
        self.retry(|mut rpc| async move { rpc.get_metrics(about(id)).await }).await
    }

    /// Starts a command with no input, and leaves its output for [`Self::attach`].
    pub async fn spawn(
        &self,
        id: &SandboxId,
        command: Command,
        key: Option<&str>,
    ) -> Result<CommandRef, Error> {
        let (input, reading) = (Input::default(), Reading::Peek(Offsets::default()));
        let target = new_command(id, input.announced_in(command), key);
        let mut run = Run::start(self.clone(), target, input, reading);
        match run.canceller().command().await {
            Some(command) => Ok(command),
            None => Err(run.next().await.err().unwrap_or(Error::Finished)),
        }
    }

    /// Reads a command's output from these offsets on, and leaves it there to be read again.
    pub fn attach(&self, command: CommandRef, from: Offsets) -> Run {
        Run::start(self.clone(), Target::Attach(command), Input::default(), Reading::Peek(from))
    }

    /// The oldest first.
    pub async fn list_commands(&self, id: &SandboxId) -> Result<Vec<CommandInfo>, Error> {
        let list = self.retry(|mut rpc| async move { rpc.list_commands(about(id)).await }).await?;
        Ok(list.commands)
    }

    /// Sends a signal or a terminal's new size. If the reply is lost, a signal may arrive twice.
    pub async fn nudge(&self, command: &CommandRef, nudge: nudge::Nudge) -> Result<(), Error> {
        let request = &NudgeRequest {
            command: Some(command.clone()),
            nudge: Some(Nudge { nudge: Some(nudge) }),
        };
        self.retry(|mut rpc| async move { rpc.nudge(request.clone()).await }).await.map(drop)
    }

    /// Connects to a port on the sandbox's loopback. Once made, a connection that breaks stays broken.
    pub async fn tunnel(&self, id: &SandboxId, port: u16) -> Result<Tunnel, Error> {
        self.retry_on(|replica| async move {
            let (outward, frames) = mpsc::channel(2);
            let first =
                TunnelFrame { sandbox_id: id.to_string(), port: port.into(), ..Default::default() };
            outward.try_send(first).expect("an empty channel");
            let inward = replica.rpc(&self.route).tunnel(ReceiverStream::new(frames)).await?;
            Tunnel::open(outward, Box::pin(inward.into_inner())).await
        })
        .await
    }

    /// `lifetime` is the token's.
    pub async fn port_url(
        &self,
        id: &SandboxId,
        port: u16,
        lifetime: Option<Duration>,
    ) -> Result<PortUrl, Error> {
        let request =
            &PortRequest { id: id.to_string(), port: port.into(), lifetime_ms: millis(lifetime) };
        self.retry_on(|replica| async move {
            let access =
                replica.rpc(&self.route).get_port_access(request.clone()).await?.into_inner();
            let gateway: tonic::transport::Uri = replica.url.parse().expect("it was checked");
            let scheme = gateway.scheme_str().unwrap_or_default();
            let port = gateway.port().map(|port| format!(":{port}")).unwrap_or_default();
            Ok(PortUrl { origin: format!("{scheme}://{}{port}", access.host), token: access.token })
        })
        .await
    }
}
