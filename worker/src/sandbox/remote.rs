//! What callers ask of a sandbox's agent apart from commands: its metrics, its ports, and stdin.

use std::time::Duration;

use futures_util::stream::BoxStream;
use futures_util::{Stream, StreamExt};
use mayfly_proto::flow::MAX_CHUNK;
use mayfly_proto::types::{Empty, Feed, Metrics, TunnelFrame};
use tokio::time::timeout;
use tonic::{Code, Status};

use super::Sandbox;
use super::transcript::shorten;
use crate::agent::Remote;

pub const MAX_TUNNELS: usize = 256;
const ANSWER_LIMIT: Duration = Duration::from_secs(30);

impl Sandbox {
    /// Waits while the VM is starting, or is stopped for a snapshot.
    async fn remote(&self) -> Result<Remote, Status> {
        self.require_new_agent()?;
        let remote = self
            .state
            .subscribe()
            .wait_for(|state| state.remote.is_some() || state.ended.is_some())
            .await
            .ok()
            .and_then(|state| state.remote.clone());
        remote.ok_or_else(|| {
            Status::unavailable(format!("{} no longer runs here", self.attempt.sandbox_id))
        })
    }

    pub async fn measure(&self) -> Result<Metrics, Status> {
        let Remote { mut client, .. } = self.remote().await?;
        Ok(Metrics {
            unix_ms: mayfly_proto::unix_ms(),
            ..answer(client.measure(Empty {})).await?.into_inner()
        })
    }

    /// It has no time limit: the process reads when it likes.
    pub(super) async fn pass_on(&self, feed: Feed) -> Result<(), Status> {
        let Remote { mut client, hung_up } = self.remote().await?;
        tokio::select! {
            biased;
            () = hung_up.cancelled() => Err(Status::unavailable("the sandbox is being saved")),
            answer = client.feed(feed) => answer.map(drop).map_err(vetted),
        }
    }

    pub async fn tunnel(
        &self,
        frames: impl Stream<Item = TunnelFrame> + Send + 'static,
    ) -> Result<BoxStream<'static, Result<TunnelFrame, Status>>, Status> {
        let turn = self.tunnels.clone().try_acquire_owned();
        let turn = turn.map_err(|_| {
            Status::resource_exhausted(format!(
                "a sandbox has at most {MAX_TUNNELS} connections to its ports"
            ))
        })?;
        let Remote { mut client, hung_up } = self.remote().await?;
        let replies = answer(client.tunnel(frames.take_until(hung_up.clone().cancelled_owned())))
            .await?
            .into_inner();
        // In a task of its own, so that a caller that has stopped reading can't hold the connection open.
        let (sender, receiver) = tokio::sync::mpsc::channel(1);
        tokio::spawn(async move {
            let mut replies = replies.map(vetted_frame);
            let relay = async {
                while let Some(frame) = replies.next().await
                    && sender.send(frame).await.is_ok()
                {}
            };
            let is_cut = tokio::select! {
                () = relay => false,
                () = sender.closed() => false,
                () = hung_up.cancelled() => true,
            };
            drop((replies, turn));
            if is_cut {
                drop(
                    sender.send(Err(Status::aborted("the sandbox was saved, or has ended"))).await,
                );
            }
        });
        Ok(tokio_stream::wrappers::ReceiverStream::new(receiver).boxed())
    }
}

async fn answer<T>(call: impl Future<Output = Result<T, Status>>) -> Result<T, Status> {
    timeout(ANSWER_LIMIT, call)
        .await
        .map_err(|_| Status::internal("the guest's agent did not answer"))?
        .map_err(vetted)
}

/// No status of a guest's may pass for the fleet's, such as one that has the caller try again.
fn vetted(status: Status) -> Status {
    let code = if status.code() == Code::FailedPrecondition {
        Code::FailedPrecondition
    } else {
        Code::Internal
    };
    Status::new(code, shorten(status.message()))
}

fn vetted_frame(frame: Result<TunnelFrame, Status>) -> Result<TunnelFrame, Status> {
    let TunnelFrame { data, end, .. } = frame.map_err(vetted)?;
    if data.len() > MAX_CHUNK {
        return Err(Status::internal("the guest sent too much at once"));
    }
    Ok(TunnelFrame { data, end, ..TunnelFrame::default() })
}

#[cfg(test)]
mod tests {
    use prost::Message;

    use super::*;

    #[test]
    fn a_mangled_tunnel_frame_passes_on_only_a_bounded_chunk() {
        let samples = [5, MAX_CHUNK, MAX_CHUNK + 1].map(|size| {
            let data = vec![7; size].into();
            TunnelFrame { data, end: true, sandbox_id: "other".into(), port: 22 }.encode_to_vec()
        });
        mayfly_fuzz::fuzz(2000, &samples, |bytes| {
            let Ok(sent) = TunnelFrame::decode(bytes) else { return };
            let passed = vetted_frame(Ok(sent.clone())).ok();
            let bare = TunnelFrame { sandbox_id: String::new(), port: 0, ..sent };
            assert!(passed == Some(bare).filter(|frame| frame.data.len() <= MAX_CHUNK));
        });
    }

    #[test]
    fn no_status_of_a_guest_has_its_caller_try_again() {
        for code in (0..=16).map(Code::from_i32) {
            let passed = vetted(Status::new(code, "é".repeat(10_000)));
            assert!(matches!(passed.code(), Code::FailedPrecondition | Code::Internal));
            assert!(passed.message().len() <= 1000);
        }
    }
}
