//! Reading the archive a piece at a time, so that a reader who stalls holds little.

use anyhow::Result;
use bytes::Bytes;
use mayfly_proto::fleet::FileSpan;
use mayfly_proto::public::TaskResult;
use tokio::sync::mpsc;
use tonic::Status;

use super::Scheduler;
use super::driver::Shared;
use super::handle::unreadable;
use crate::store::READ_BYTES;
use crate::{backup, frame};

/// Decoded, a page of results is several times this, and a reader that stalls holds one.
const PAGE_BYTES: u64 = 256 << 10;

impl Shared {
    pub fn frames(&self, span: FileSpan) -> Result<Bytes> {
        self.frames_within(span, READ_BYTES)
    }

    fn frames_within(&self, span: FileSpan, bytes: u64) -> Result<Bytes> {
        let frames = self.parts.store.archive.frames_within(span, bytes);
        frames.inspect_err(|_| self.note_damage(span.file))
    }

    /// Of the span's first frame and those that fit in `bytes` with it, and the offset that follows.
    pub fn payloads(&self, span: FileSpan, bytes: u64) -> Result<(Vec<Bytes>, u64)> {
        let frames = self.frames_within(span, bytes)?;
        let next = span.start + frames.len() as u64;
        Ok((frame::split_all(frames)?, next))
    }
}

impl Scheduler {
    /// Results from the start of a span of a batch's file, and the offset that follows them.
    pub async fn results(&self, span: FileSpan) -> Result<(Vec<TaskResult>, u64), Status> {
        self.blocking(move |scheduler| {
            let ((payloads, next), mut results) =
                (scheduler.0.payloads(span, PAGE_BYTES)?, Vec::new());
            for payload in payloads {
                results.extend(frame::messages::<TaskResult>(payload)?);
            }
            Ok((results, next))
        })
        .await
    }

    /// About a MiB of blocks from the start of a span of a segment, and the offset that follows them.
    /// Their checksums are checked, and their place in the chain is not.
    pub async fn audit_blocks(&self, span: FileSpan) -> Result<(Vec<Bytes>, u64), Status> {
        self.blocking(move |scheduler| scheduler.0.payloads(span, READ_BYTES)).await
    }

    /// Runs `produce` on a thread of its own, which waits while the reader is slow.
    pub(super) fn produce<T: Send + 'static>(
        &self,
        produce: impl FnOnce(&Self, &mut dyn FnMut(T) -> Result<()>) -> Result<()> + Send + 'static,
    ) -> mpsc::Receiver<Result<T, Status>> {
        let (scheduler, (sender, receiver)) = (self.clone(), mpsc::channel(2));
        self.0.runtime.spawn_blocking(move || {
            let mut send = |item| {
                sender.blocking_send(Ok(item)).map_err(|_| anyhow::anyhow!("the reader has gone"))
            };
            if let Err(error) = produce(&scheduler, &mut send) {
                drop(sender.blocking_send(Err(unreadable(error))));
            }
        });
        receiver
    }

    /// The pieces of a backup that holds every write that was acknowledged before this call.
    pub async fn backup(&self) -> Result<mpsc::Receiver<Result<Bytes, Status>>, Status> {
        self.barrier().await?;
        let checkpoint = self.ask(|replica| replica.capture()).await?;
        Ok(self.produce(move |scheduler, send| {
            backup::write(
                &checkpoint,
                scheduler.member().credentials(),
                |span| scheduler.0.frames(span),
                |bytes| send(bytes.into()),
            )
        }))
    }
}
