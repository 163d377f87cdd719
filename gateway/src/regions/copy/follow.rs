//! The leader's long polls of the other regions.

use std::collections::HashMap;
use std::time::Duration;

use mayfly_proto::id::random_text;
use mayfly_proto::regions::{FollowRequest, Page};
use mayfly_scheduler::format::command::Op;
use mayfly_scheduler::format::{Cursor, Lane};
use mayfly_scheduler::state::{State, short_hash};
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;
use tonic::Status;

use super::service::POLL;
use crate::Gateway;

const REVIEW_INTERVAL: Duration = Duration::from_millis(100);
const RETRY_PAUSE: Duration = Duration::from_millis(250);
/// Each try at a page may leave part of a blob in the store, so those slow down.
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
const POLL_PATIENCE: Duration = POLL.saturating_mul(3);

/// Revocations come straight from every region. Blobs come only from the home, so that none is
/// fetched twice, and the home asks the others only for what a restore has lost.
fn sources(state: &State) -> Vec<(String, Lane)> {
    let lanes = state.other_regions().flat_map(|name| [(name, Lane::Light), (name, Lane::Heavy)]);
    lanes
        .filter(|&(name, lane)| lane == Lane::Light || state.is_home() || name == state.home())
        .map(|(name, lane)| (name.into(), lane))
        .collect()
}

/// Runs in every scheduler, and acts while that one leads.
pub async fn follow(gateway: Gateway) {
    let (scheduler, mut followers) = (&gateway.scheduler, HashMap::new());
    loop {
        let mut wanted = sources(&scheduler.state());
        let follows = !wanted.is_empty() && scheduler.is_leader() && gateway.open_ledger().await;
        if !follows {
            wanted.clear();
        }
        followers.retain(|source, _| wanted.contains(source));
        for (region, lane) in wanted {
            followers.entry((region.clone(), lane)).or_insert_with(|| {
                AbortOnDropHandle::new(tokio::spawn(gateway.clone().keep_up_with(region, lane)))
            });
        }
        sleep(REVIEW_INTERVAL).await;
    }
}

impl Gateway {
    /// Says whether it is open.
    async fn open_ledger(&self) -> bool {
        let is_open = self.scheduler.state().records.ledger.is_some();
        let open = || Op::OpenLedger(short_hash(random_text(32)));
        is_open || self.scheduler.propose("", open()).await.is_ok()
    }

    async fn keep_up_with(self, region: String, lane: Lane) {
        let (mut cursor, mut pause) = (self.scheduler.state().cursor(lane, &region), RETRY_PAUSE);
        loop {
            let page = match self.next_page(&region, lane, cursor).await {
                Ok(page) => page,
                // The link reports its own troubles.
                Err(status) => {
                    tracing::debug!("can't follow the region {region}: {}", status.message());
                    sleep(RETRY_PAUSE).await;
                    continue;
                }
            };
            match self.take_in(&region, page).await {
                Ok(through) => (cursor, pause) = (through.unwrap_or(cursor), RETRY_PAUSE),
                Err(status) => {
                    tracing::warn!("can't copy from the region {region}: {}", status.message());
                    sleep(pause).await;
                    pause = LONGEST_PAUSE.min(pause * 2);
                }
            }
        }
    }

    async fn next_page(&self, region: &str, lane: Lane, after: Cursor) -> Result<Page, Status> {
        let (Cursor { epoch, serial }, held_keys) = (after, self.scheduler.held_keys());
        let request = FollowRequest { lane: lane.into(), epoch, serial, held_keys };
        let mut source = self.copying(region).await?;
        // Once a partition heals, a new link is up long before the old one's calls have failed.
        let lost = async {
            while self.regions.presence(region).reachable {
                sleep(RETRY_PAUSE).await;
            }
        };
        tokio::select! {
            page = source.follow(request) => Ok(page?.into_inner()),
            _ = timeout(POLL_PATIENCE, lost) => Err(Status::unavailable("it has stopped answering")),
        }
    }
}
