//! One TCP connection to a port in a VM, relayed through its worker.

use std::future::pending;
use std::time::Duration;

use futures_util::stream::{self, Stream, StreamExt};
use mayfly_proto::fleet::TunnelOf;
use mayfly_proto::fleet::worker_client::WorkerClient;
use mayfly_proto::flow::MAX_CHUNK;
use mayfly_proto::limits::require;
use mayfly_proto::tunnel::Frames;
use mayfly_proto::types::TunnelFrame;
use tokio::sync::mpsc;
use tokio::time::sleep;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Status, Streaming};

use super::access::{Pass, port_number};
use crate::Gateway;
use crate::auth::Caller;
use crate::calls::is_paused;
use crate::e2b::INTERPRETER_PORT;

/// How long a connection may outlive its pass.
const RECHECK: Duration = Duration::from_millis(500);

type Link = (mpsc::Sender<TunnelOf>, Streaming<TunnelFrame>);

impl Gateway {
    pub async fn tunnel(
        &self,
        caller: Caller,
        mut frames: Streaming<TunnelFrame>,
    ) -> Result<Frames, Status> {
        let first = frames.message().await?.unwrap_or_default();
        let pass = Pass { caller, id: first.sandbox_id.clone(), port: port_number(first.port)? };
        self.connect(pass, stream::iter([Ok(first)]).chain(frames)).await
    }

    pub(super) async fn connect(
        &self,
        pass: Pass,
        uplink: impl Stream<Item = Result<TunnelFrame, Status>> + Send + Unpin + 'static,
    ) -> Result<Frames, Status> {
        let (to_worker, from_worker) = self.dial(&pass).await?;
        let (gateway, (replies, stream)) = (self.clone(), mpsc::channel(1));
        tokio::spawn(async move {
            let relayed = tokio::select! {
                relayed = relay_in(uplink, to_worker) => relayed,
                relayed = relay_out(from_worker, &replies) => relayed,
                status = gateway.withdrawal(&pass) => Err(status),
            };
            if let Err(status) = relayed {
                drop(replies.send(Err(status)).await);
            }
        });
        Ok(ReceiverStream::new(stream).boxed())
    }

    async fn dial(&self, Pass { caller, id, port }: &Pass) -> Result<Link, Status> {
        let dial = |mut worker: WorkerClient<_>, attempt| async move {
            let (to_worker, frames) = mpsc::channel(2);
            let frame = Some(TunnelFrame { port: (*port).into(), ..TunnelFrame::default() });
            to_worker
                .try_send(TunnelOf { attempt: Some(attempt), frame })
                .expect("an empty channel");
            let from_worker = worker.tunnel(ReceiverStream::new(frames)).await?;
            Ok(from_worker.map(|from_worker| (to_worker, from_worker)))
        };
        if self.wake(caller, id).await? && *port == INTERPRETER_PORT {
            // It may have been given its first secret while it was paused.
            self.teach_authority(caller, &self.live_sandbox(caller, id).await?).await?;
        }
        match self.call_unless_paused(caller, id, dial).await? {
            Some((link, _)) => Ok(link),
            // It was on its way to a pause.
            None if self.wake(caller, id).await? => self.call(caller, id, dial).await,
            None => Err(is_paused(id)),
        }
    }

    /// An idle connection must end too, so this can't wait for a frame.
    async fn withdrawal(&self, pass: &Pass) -> Status {
        loop {
            sleep(RECHECK).await;
            if let Err(status) = pass.holds(&self.scheduler.state()) {
                return status;
            }
        }
    }
}

/// Returns only with an error, since the VM may still have an answer on its way.
async fn relay_in(
    mut uplink: impl Stream<Item = Result<TunnelFrame, Status>> + Unpin,
    to_worker: mpsc::Sender<TunnelOf>,
) -> Result<(), Status> {
    while let Ok(room) = to_worker.reserve().await
        && let Some(TunnelFrame { data, end, .. }) = uplink.next().await.transpose()?
    {
        require(data.len() <= MAX_CHUNK, || format!("a frame holds at most {MAX_CHUNK} bytes"))?;
        let frame = Some(TunnelFrame { data, end, ..TunnelFrame::default() });
        room.send(TunnelOf { attempt: None, frame });
    }
    drop(to_worker);
    pending().await
}

async fn relay_out(
    mut from_worker: Streaming<TunnelFrame>,
    replies: &mpsc::Sender<Result<TunnelFrame, Status>>,
) -> Result<(), Status> {
    let mut has_ended = false;
    loop {
        let frame = tokio::select! {
            frame = from_worker.message() => frame?,
            // A caller that leaves after the VM's end may have its last bytes on their way.
            () = replies.closed(), if !has_ended => None,
        };
        let Some(frame) = frame else { return Ok(()) };
        has_ended |= frame.end;
        drop(replies.send(Ok(frame)).await);
    }
}
