//! The ways in which a caller gets its result.

use std::time::Duration;

use futures_util::TryStreamExt;
use mayfly_proto::fleet::{AttachFrame, attach_frame};
use mayfly_proto::flow::OUTPUTS;
use mayfly_proto::public::run_frame::Frame;
use mayfly_proto::types::event::Event as Kind;
use mayfly_proto::types::{Chunk, Outcome, RunResult};
use mayfly_scheduler::format::Finished;
use tokio::time::timeout;
use tonic::Status;

use super::link::Link;
use super::{Conversation, tell};

const RELEASE_PATIENCE: Duration = Duration::from_secs(30);

pub enum Ending {
    /// The caller has all the output, and the worker waits for the release.
    Delivered(Box<RunResult>, Box<Link>),
    /// The output is in the committed result.
    Stored(Box<Finished>),
    WithoutOutput(Box<Finished>),
}

impl Conversation {
    pub(super) async fn end(self, ending: Ending) -> Result<(), Status> {
        match ending {
            Ending::Delivered(result, link) => self.conclude(*result, *link).await,
            Ending::Stored(finished) => self.replay(*finished).await,
            Ending::WithoutOutput(finished) => self.conclude_without_output(*finished).await,
        }
    }

    /// Sends what the caller lacks of an output that is in the committed result.
    async fn replay(self, Finished { result, outputs, .. }: Finished) -> Result<(), Status> {
        let outputs = outputs.unwrap_or_default();
        if outputs.blobs().next().is_some() {
            return Err(Status::failed_precondition(
                "this task was submitted with its inputs; AwaitTask has its result",
            ));
        }
        for (stream, payload) in
            OUTPUTS.into_iter().zip([outputs.stdout, outputs.stderr, outputs.files])
        {
            let data = payload.unwrap_or_default().data;
            if data.len() as u64 > self.delivered[stream] {
                let rest =
                    Chunk::new(stream, 0, data).after(self.delivered[stream]).unwrap_or_default();
                tell(&self.events, Kind::Output(Chunk::new(stream, self.delivered[stream], rest)))
                    .await?;
            }
        }
        tell(&self.events, Kind::Result(result.unwrap_or_default())).await
    }

    /// An exit code without its output would be a wrong result, so that is an error.
    async fn conclude_without_output(
        self,
        Finished { result, .. }: Finished,
    ) -> Result<(), Status> {
        let result = result.unwrap_or_default();
        match result.exit.as_ref().map(|exit| exit.outcome()).unwrap_or_default() {
            Outcome::InfraError | Outcome::Cancelled => {
                tell(&self.events, Kind::Result(result)).await
            }
            outcome => Err(Status::data_loss(format!(
                "{} ended as `{}`, but its output has already been delivered, has expired, or was lost with {}",
                result.id,
                outcome.name(),
                result.worker
            ))),
        }
    }

    async fn conclude(mut self, result: RunResult, mut link: Link) -> Result<(), Status> {
        tell(&self.events, Kind::Result(result)).await?;
        let release = async {
            while let Some(frame) = self.uplink.frames.try_next().await? {
                if let Some(Frame::Release(release)) = frame.frame {
                    drop(
                        link.to_worker
                            .send(AttachFrame {
                                frame: Some(attach_frame::Frame::Release(release)),
                            })
                            .await,
                    );
                    return link.from_worker.message().await.map(drop);
                }
            }
            Ok(())
        };
        let _the_output_expires_anyway = timeout(RELEASE_PATIENCE, release).await;
        Ok(())
    }
}
