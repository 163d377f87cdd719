//! Blobs on their way into and out of the store, which is the log or else a bucket.

use std::collections::VecDeque;

use bytes::Bytes;
use futures_util::stream::{self, BoxStream};
use futures_util::{Stream, StreamExt, TryStreamExt};
use mayfly_proto::fleet::FileSpan;
use mayfly_proto::limits::{MAX_BLOB_BYTES, MAX_BLOB_PIECE, require};
use mayfly_proto::types::BlobPiece;
use tonic::Status;

use super::Scheduler;
use crate::format::StoreBlob;
use crate::format::command::Op;
use crate::state::{OBJECT_GRACE, no_such_blob};
use crate::store::READ_BYTES;
use crate::store::bucket::{Bucket, object_name};

/// Pieces are gathered up to this size, since each proposal has a cost of its own.
const PROPOSAL_BYTES: usize = 1 << 20;
/// Of one blob. The next is read and hashed while these are committed.
const PROPOSALS_AHEAD: usize = 4;

/// A blob as it arrives.
struct Arrival<S> {
    pieces: S,
    next: Option<BlobPiece>,
    digest: String,
    hasher: blake3::Hasher,
}

impl<S: Stream<Item = Result<BlobPiece, Status>> + Unpin> Arrival<S> {
    /// More bytes, and whether they are the last. By then, all of it has matched its digest.
    async fn gather(&mut self) -> Result<(Bytes, bool), Status> {
        let mut data = Vec::new();
        while let Some(piece) = self.next.take_if(|_| data.len() < PROPOSAL_BYTES) {
            require(piece.data.len() <= MAX_BLOB_PIECE, || {
                format!("a piece holds at most {MAX_BLOB_PIECE} bytes")
            })?;
            self.next = self.pieces.try_next().await?;
            if data.is_empty() && self.next.is_some() {
                data.reserve(PROPOSAL_BYTES);
            }
            data.extend_from_slice(&piece.data);
        }
        require(self.hasher.update(&data).count() <= MAX_BLOB_BYTES, || {
            format!("a blob holds at most {MAX_BLOB_BYTES} bytes")
        })?;
        let is_last = self.next.is_none();
        require(!is_last || self.hasher.finalize().to_hex().as_str() == self.digest, || {
            "the blob does not match its digest".into()
        })?;
        Ok((data.into(), is_last))
    }
}

fn cut(data: Bytes) -> impl Stream<Item = Result<BlobPiece, Status>> {
    let piece = |part| Ok(BlobPiece { digest: String::new(), data: data.slice_ref(part) });
    stream::iter(Vec::from_iter(data.chunks(MAX_BLOB_PIECE).map(piece)))
}

impl Scheduler {
    /// With no `key`, it is a task's output. A blob that is already stored is not read again.
    pub async fn put_blob(
        &self,
        key: &str,
        tenant: &str,
        pieces: impl Stream<Item = Result<BlobPiece, Status>>,
    ) -> Result<(), Status> {
        let mut pieces = std::pin::pin!(pieces);
        let next = pieces.try_next().await?;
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
        digest.parse::<blake3::Hash>().map_err(|_| {
            Status::invalid_argument(
                "the blob does not match its digest, which must be BLAKE3 in hex",
            )
        })?;
        let arrival = Arrival { pieces, next, digest, hasher: blake3::Hasher::new() };
        let blank = StoreBlob { upload: rand::random::<u64>() | 1, ..blank };
        // A leader of format 1 knows nothing of buckets.
        let bucket = self.0.parts.bucket.as_ref().filter(|_| self.state().is_upgraded());
        match bucket {
            Some(bucket) => self.put_in_bucket(bucket, key, blank, arrival).await,
            None => self.put_in_log(key, blank, arrival).await,
        }
    }

    async fn put_in_log(
        &self,
        key: &str,
        blank: StoreBlob,
        mut arrival: Arrival<impl Stream<Item = Result<BlobPiece, Status>> + Unpin>,
    ) -> Result<(), Status> {
        let mut replies = VecDeque::new();
        loop {
            let offset = arrival.hasher.count();
            let (data, is_last) = arrival.gather().await?;
            let digest = if is_last { arrival.digest.clone() } else { String::new() };
            let piece = StoreBlob { offset, data, digest, ..blank.clone() };
            replies.push_back(self.begin_bulk(key, Op::StoreBlob(piece).into()).await?);
            while (is_last || replies.len() >= PROPOSALS_AHEAD)
                && let Some(reply) = replies.pop_front()
            {
                reply.await?;
            }
            if is_last {
                return Ok(());
            }
        }
    }

    async fn put_in_bucket(
        &self,
        bucket: &Bucket,
        key: &str,
        blank: StoreBlob,
        mut arrival: Arrival<impl Stream<Item = Result<BlobPiece, Status>> + Unpin>,
    ) -> Result<(), Status> {
        if !blank.is_output {
            self.check(|state| state.check_storage(&blank.tenant)).await?;
        }
        let object = object_name(&self.fleet_name(), blank.upload, &arrival.digest);
        let (mut upload, mut is_whole) = (bucket.upload(object), false);
        while !is_whole {
            let (data, is_last) = arrival.gather().await?;
            upload.put(data).await?;
            is_whole = is_last;
        }
        upload.finish().await?;
        let (offset, digest) = (arrival.hasher.count(), arrival.digest);
        let whole = StoreBlob { offset, digest, in_bucket: true, ..blank };
        self.propose(key, Op::StoreBlob(whole)).await.map(drop)
    }

    fn fleet_name(&self) -> String {
        let name = blake3::derive_key("mayfly bucket folder", &self.state().records.secret);
        mayfly_proto::id::text_from(&name[..16])
    }

    pub async fn get_blob(
        &self,
        tenant: &str,
        digest: &str,
    ) -> Result<BoxStream<'static, Result<BlobPiece, Status>>, Status> {
        let found = self.check(|state| {
            let blob = *state.blob(tenant, digest).ok_or_else(|| no_such_blob(digest))?;
            Ok((blob, FileSpan { file: blob.file, start: 0, end: state.file_length(blob.file) }))
        });
        let (blob, span) = found.await?;
        if blob.object != 0 {
            let bucket = self.0.parts.bucket.as_ref().ok_or_else(|| {
                Status::unimplemented(format!(
                    "the blob is in a bucket, and {} was started with no --blob-store; give every scheduler the same one",
                    self.member().credentials().name
                ))
            })?;
            let object = object_name(&self.fleet_name(), blob.object, digest);
            return Ok(bucket.download(object, blob.size).map_ok(cut).try_flatten().boxed());
        }
        let batches = stream::try_unfold((self.clone(), span), async |(scheduler, span)| {
            if span.start == span.end {
                return Ok::<_, Status>(None);
            }
            let read = scheduler.blocking(move |scheduler| scheduler.0.payloads(span, READ_BYTES));
            let (payloads, start) = read.await?;
            Ok(Some((
                stream::iter(payloads).flat_map(cut),
                (scheduler, FileSpan { start, ..span }),
            )))
        });
        Ok(batches.try_flatten().boxed())
    }

    /// An object that the state does not know yet is younger than the grace.
    pub(super) async fn collect_objects(&self, bucket: &Bucket) -> anyhow::Result<u64> {
        self.barrier().await?;
        let needed = self.state().needed_objects();
        bucket.collect(&self.fleet_name(), needed, OBJECT_GRACE).await
    }
}
