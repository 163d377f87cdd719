//! Work in the background: indexing the history, repairing damage, fetching keys, renewal, and
//! emptying the bucket of garbage.

use std::time::Duration;

use anyhow::{Result, bail};
use mayfly_proto::fleet::FileSpan;
use tokio::time::{sleep, timeout};

use super::Scheduler;
use crate::store::parcels;

const INDEX_INTERVAL: Duration = Duration::from_millis(100);
const SCRUB_INTERVAL: Duration = Duration::from_secs(86_400);
const REPAIR_PAUSE: Duration = Duration::from_secs(1);
/// Each round lists the whole bucket.
const COLLECTION_INTERVAL: Duration = Duration::from_secs(6 * 3600);
const KEY_INTERVAL: Duration = Duration::from_millis(200);
const KEY_RETRY: Duration = Duration::from_secs(2);
const PEER_PATIENCE: Duration = Duration::from_secs(5);

pub fn start(scheduler: &Scheduler) {
    tokio::spawn(index(scheduler.clone()));
    tokio::spawn(scrub(scheduler.clone()));
    tokio::spawn(repair(scheduler.clone()));
    tokio::spawn(fetch_keys(scheduler.clone()));
    tokio::spawn(renew(scheduler.clone()));
    tokio::spawn(collect(scheduler.clone()));
}

async fn index(scheduler: Scheduler) {
    let oldest_file = || {
        let state = scheduler.state();
        state.records.history.first().map_or(state.records.counter, |segment| segment.file)
    };
    let mut first_segment = None;
    loop {
        sleep(INDEX_INTERVAL).await;
        if scheduler.0.parts.history.is_behind(&scheduler.state()) {
            let _repaired_or_tried_again = scheduler.blocking(Scheduler::index_history).await;
        }
        let first = scheduler.state().records.history.first().map(|segment| segment.file);
        if std::mem::replace(&mut first_segment, first).is_some_and(|before| Some(before) != first)
        {
            let oldest = oldest_file();
            let _only_wastes_space =
                scheduler.blocking(move |scheduler| scheduler.0.parts.history.purge(oldest)).await;
        }
    }
}

/// Reads every file now and then, so that damage is found while a peer still has a good copy.
async fn scrub(scheduler: Scheduler) {
    loop {
        let files: Vec<_> = scheduler.state().records.files.keys().copied().collect();
        for file in files {
            if first_damage(&scheduler, file).await.is_some() {
                scheduler.0.note_damage(file);
            }
        }
        sleep(SCRUB_INTERVAL).await;
    }
}

async fn first_damage(scheduler: &Scheduler, file: u64) -> Option<FileSpan> {
    let mut rest = FileSpan { file, start: 0, end: scheduler.state().file_length(file) };
    let found = scheduler.blocking(move |scheduler| {
        while rest.start < rest.end {
            let Ok(frames) = scheduler.0.parts.store.archive.frames(rest) else {
                return Ok(Some(rest));
            };
            rest.start += frames.len() as u64;
        }
        Ok(None)
    });
    found.await.ok().flatten()
}

async fn repair(scheduler: Scheduler) {
    loop {
        scheduler.0.damage_found.notified().await;
        let files = std::mem::take(&mut *scheduler.0.damaged.lock());
        for file in files {
            let Some(span) = first_damage(&scheduler, file).await else { continue };
            match fetch(&scheduler, span).await {
                Ok(()) => tracing::warn!("repaired archive/{file} from a peer"),
                Err(error) => tracing::error!("archive/{file} is damaged, and {error:#}"),
            }
        }
        sleep(REPAIR_PAUSE).await;
    }
}

/// Each peer may be damaged somewhere else, so one takes over where the last failed.
async fn fetch(scheduler: &Scheduler, mut span: FileSpan) -> Result<()> {
    let peers = scheduler
        .state()
        .roster()
        .schedulers
        .into_iter()
        .filter(|member| member.raft_id != scheduler.0.raft_id);
    for mut peer in peers.filter_map(|member| scheduler.peer(member.raft_id)) {
        let Ok(Ok(parcels)) = timeout(PEER_PATIENCE, peer.read_file(span)).await else { continue };
        let mut parcels = parcels.into_inner();
        while let Ok(Ok(Some(parcel))) = timeout(PEER_PATIENCE, parcels.message()).await {
            span.start += scheduler
                .blocking(move |scheduler| {
                    parcels::unpack_span(&scheduler.0.parts.store.archive, &parcel)
                })
                .await?;
        }
        if span.start >= span.end {
            return Ok(scheduler
                .blocking(|scheduler| scheduler.0.parts.store.archive.sync())
                .await?);
        }
    }
    bail!("no peer has a good copy")
}

/// A replica that was away or has just joined lacks keys, and may be the next to be left alone.
async fn fetch_keys(scheduler: Scheduler) {
    loop {
        let (names, mut pause) = (scheduler.state().records.sealing_keys.clone(), KEY_INTERVAL);
        for name in names {
            if !matches!(scheduler.sealing_key(&name).await, Ok(Some(_))) {
                pause = KEY_RETRY;
            }
        }
        sleep(pause).await;
    }
}

async fn renew(scheduler: Scheduler) {
    loop {
        scheduler.member().renewal_is_due().await;
        if let Err(error) = scheduler.sign_own_certificate() {
            return scheduler.0.fail(error);
        }
    }
}

async fn collect(scheduler: Scheduler) {
    let Some(bucket) = &scheduler.0.parts.bucket else { return };
    let mut standing = scheduler.0.standing.subscribe();
    while standing.wait_for(|standing| standing.leading.is_some()).await.is_ok() {
        match scheduler.collect_objects(bucket).await {
            Ok(0) => {}
            Ok(count) => tracing::info!("deleted {count} objects from the bucket"),
            Err(error) => tracing::warn!("can't delete garbage from the bucket: {error}"),
        }
        sleep(COLLECTION_INTERVAL).await;
    }
}
