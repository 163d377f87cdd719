//! Blobs on their way into and out of the store.

use futures_util::stream::{self, BoxStream};
use futures_util::{Stream, StreamExt, TryStreamExt};
use mayfly_proto::fleet::FileSpan;
use mayfly_proto::limits::MAX_BLOB_PIECE;
use mayfly_proto::types::BlobPiece;
use tonic::Status;

use super::Scheduler;
use crate::format::StoreBlob;
use crate::format::command::Op;
use crate::frame;
use crate::state::no_such_blob;

/// Pieces are gathered up to this size, since each proposal costs a commit.
const PROPOSAL_BYTES: usize = 1 << 20;

impl Scheduler {
    /// With no `key`, it is a task's output. A blob that is already stored is not read again.
    pub async fn put_blob(
        &self,
        key: &str,
        tenant: &str,
        pieces: impl Stream<Item = Result<BlobPiece, Status>>,
    ) -> Result<(), Status> {
        let mut pieces = std::pin::pin!(pieces);
        let mut next = pieces.try_next().await?;
        let digest = next.as_ref().map(|first| first.digest.clone()).unwrap_or_default();
        let blank =
            StoreBlob { tenant: tenant.into(), is_output: key.is_empty(), ..StoreBlob::default() };
        let is_stored = self.state().blob(tenant, &digest).is_some();
        if is_stored
            && self
                .propose(key, Op::StoreBlob(StoreBlob { digest: digest.clone(), ..blank.clone() }))
                .await
                .is_ok()
        {
            return Ok(());
        }

        let (upload, mut offset, mut hasher) =
            (rand::random::<u64>() | 1, 0, blake3::Hasher::new());
        loop {
            let mut data = Vec::new();
            while let Some(piece) = next.take_if(|_| data.len() < PROPOSAL_BYTES) {
                if piece.data.len() > MAX_BLOB_PIECE {
                    return Err(Status::invalid_argument(format!(
                        "a piece holds at most {MAX_BLOB_PIECE} bytes"
                    )));
                }
                data.extend(piece.data);
                next = pieces.try_next().await?;
            }
            let size = hasher.update(&data).count() - offset;
            let mut piece = StoreBlob { upload, offset, data: data.into(), ..blank.clone() };
            if next.is_none() {
                if hasher.finalize().to_hex().as_str() != digest {
                    return Err(Status::invalid_argument("the blob does not match its digest"));
                }
                piece.digest = digest;
                return self.propose(key, Op::StoreBlob(piece)).await.map(drop);
            }
            self.propose(key, Op::StoreBlob(piece)).await?;
            offset += size;
        }
    }

    pub async fn get_blob(
        &self,
        tenant: &str,
        digest: &str,
    ) -> Result<BoxStream<'static, Result<BlobPiece, Status>>, Status> {
        let span = self.check(|state| {
            let file = state.blob(tenant, digest).ok_or_else(|| no_such_blob(digest))?.file;
            Ok(FileSpan { file, start: 0, end: state.file_length(file) })
        });
        let batches = stream::try_unfold((self.clone(), span.await?), async |(scheduler, span)| {
            if span.start == span.end {
                return Ok::<_, Status>(None);
            }
            let read = scheduler.blocking(move |scheduler| {
                let (mut frames, mut pieces) = (scheduler.0.frames(span)?, Vec::new());
                let start = span.start + frames.len() as u64;
                while !frames.is_empty() {
                    let payload = frame::split(&mut frames)?;
                    let piece = |data| {
                        Ok(BlobPiece { digest: String::new(), data: payload.slice_ref(data) })
                    };
                    pieces.extend(payload.chunks(MAX_BLOB_PIECE).map(piece));
                }
                Ok((pieces, start))
            });
            let (pieces, start) = read.await?;
            Ok(Some((stream::iter(pieces), (scheduler, FileSpan { start, ..span }))))
        });
        Ok(batches.try_flatten().boxed())
    }
}
