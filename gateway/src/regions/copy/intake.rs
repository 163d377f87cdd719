//! Committing another region's items here, each after its sealing key and its blobs.

use std::time::Duration;

use futures_util::stream;
use mayfly_proto::regions::copying_client::CopyingClient;
use mayfly_proto::regions::{BlobOf, Page};
use mayfly_proto::types::BlobPiece;
use mayfly_scheduler::format::command::Op;
use mayfly_scheduler::format::{Copies, Cursor, Shared};
use tokio_stream::StreamExt;
use tonic::Status;

use super::copies_in;
use crate::Gateway;
use crate::regions::Link;

const PIECE_PATIENCE: Duration = Duration::from_secs(30);
/// Most of what a region offers came from elsewhere, and is known. Passing over that is logged only
/// this often, which bounds what the next leader reads again.
const UNLOGGED_SERIALS: u64 = 1024;

impl Gateway {
    /// Returns how far the page went.
    pub(super) async fn take_in(&self, from: &str, page: Page) -> Result<Option<Cursor>, Status> {
        let copies = copies_in(&page)?;
        let (lane, through) = (copies.lane(), copies.through);
        // Revocations must not wait for this. The next page brings the keys again.
        if let Err(status) = self.scheduler.adopt_keys(page.keys).await {
            tracing::warn!("can't keep the sealing keys of {from}: {}", status.message());
        }
        let blank = Copies { from: from.into(), lane: lane.into(), ..Copies::default() };
        let commit = async |items: Vec<Shared>, through| {
            let copies = Copies { items, through, ..blank.clone() };
            self.scheduler.propose("", Op::Absorb(copies)).await
        };
        let mut ready = Vec::new();
        for shared in copies.items {
            if !self.scheduler.state().is_news(&shared) {
                continue;
            }
            let (tenant, digests) = shared.blobs();
            let lacked = self.lacked_blobs(&tenant, digests);
            // What is ready need not wait for a download, and may be the blobs' tenant.
            if !lacked.is_empty() && !ready.is_empty() {
                commit(std::mem::take(&mut ready), None).await?;
            }
            self.fetch_blobs(from, "", &tenant, lacked).await?;
            ready.push(shared);
        }
        let logged = self.scheduler.state().cursor(lane, from).serial;
        let is_far = through.is_some_and(|to| to.serial.abs_diff(logged) >= UNLOGGED_SERIALS);
        if is_far || !ready.is_empty() {
            commit(ready, through).await?;
        }
        Ok(through)
    }

    pub(super) fn lacked_blobs<'a>(
        &self,
        tenant: &str,
        digests: impl IntoIterator<Item = &'a String>,
    ) -> Vec<String> {
        let state = self.scheduler.state();
        digests.into_iter().filter(|digest| state.blob(tenant, digest).is_none()).cloned().collect()
    }

    /// The store checks each against its digest as it streams in. With no `key`, no quota applies.
    pub(super) async fn fetch_blobs(
        &self,
        from: &str,
        key: &str,
        tenant: &str,
        digests: Vec<String>,
    ) -> Result<(), Status> {
        if digests.is_empty() {
            return Ok(());
        }
        // A connection of their own, so that on a slow route no revocation queues behind them.
        let link = Link::over(self.regions.dial(from).await?, &from.into(), "").await;
        let link = link.map_err(|error| Status::unavailable(format!("{from}: {error:#}")))?;
        let mut source = CopyingClient::new(link);
        for digest in digests {
            let blob = BlobOf { tenant: tenant.into(), digest: digest.clone() };
            let pieces = source.read_blob(blob).await?.into_inner();
            let pieces = pieces.timeout(PIECE_PATIENCE).map(|piece| {
                piece.unwrap_or_else(|_| Err(Status::unavailable("a blob has stopped arriving")))
            });
            let first = stream::iter([Ok(BlobPiece { digest, ..BlobPiece::default() })]);
            self.scheduler.put_blob(key, tenant, first.chain(pieces)).await?;
        }
        Ok(())
    }
}
