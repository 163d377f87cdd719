//! A build's state and log, kept in the fleet as a list of blobs under one key of the layer cache.
//!
//! Each blob is a page: the state at that time, and the lines since the page before. The gateway that
//! runs the build keeps using the key, so the fleet's own clock tells when that gateway is gone.

use std::time::Duration;

use futures_util::TryStreamExt;
use mayfly_builder::Progress;
use mayfly_proto::types::Bundle;
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;
use tokio::time::{Instant, interval, sleep, timeout_at};
use tonic::{Code, Status};

use super::log::{Line, Log};
use super::name::{BuildId, Name};
use super::shape::Shape;
use crate::Gateway;
use crate::auth::Caller;

const TICK: Duration = Duration::from_millis(200);
const RENEWAL: Duration = Duration::from_secs(5);
/// A build that can't write for this long stops, before any reader takes it for lost.
const PATIENCE: Duration = Duration::from_secs(30);
const LOST_AFTER: Duration = Duration::from_secs(45);
const START_WITHIN: Duration = Duration::from_secs(2 * 3600);
/// A tenant can put anything under the key.
const MAX_READ_BYTES: u64 = 8 << 20;

#[derive(Clone, Deserialize, Serialize)]
pub struct Order {
    /// Tags of one name.
    pub names: Vec<Name>,
    pub shape: Shape,
}

#[derive(Clone, Deserialize, PartialEq, Serialize)]
pub enum Phase {
    Waiting,
    Building,
    Ready,
    Failed(Reason),
}

#[derive(Clone, Deserialize, PartialEq, Serialize)]
pub struct Reason {
    pub message: String,
    /// `base`, `finalize` or a step's number, by which an SDK finds the caller's line.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub step: Option<String>,
}

impl Reason {
    pub fn new(message: impl Into<String>) -> Self {
        Self { message: message.into(), step: None }
    }
}

#[derive(Deserialize, Serialize)]
pub struct Page {
    pub order: Order,
    pub phase: Phase,
    /// How many lines come before these.
    first: usize,
    pub lines: Vec<Line>,
}

fn key(id: &BuildId) -> String {
    format!("e2b build {id}")
}

/// The latest page, with all the lines from `offset` on.
pub async fn read(
    gateway: &Gateway,
    caller: &Caller,
    id: &BuildId,
    offset: usize,
) -> Result<Page, Status> {
    let missing = || Status::not_found(format!("the build {id} was not found"));
    let (pages, silence) = {
        let state = gateway.scheduler.state();
        let entry =
            state.records.tenants[&caller.tenant].layers.get(&key(id)).ok_or_else(missing)?;
        let silence = Duration::from_micros(state.time().uptime_us.saturating_sub(entry.used_us));
        (entry.bundle.clone().filter(|pages| pages.bytes <= MAX_READ_BYTES), silence)
    };
    let load = async |digest: &str| {
        let pieces = gateway.scheduler.get_blob(&caller.tenant, digest).await?;
        let json: Vec<u8> = pieces.map_ok(|piece| piece.data.to_vec()).try_concat().await?;
        serde_json::from_slice::<Page>(&json).map_err(|_| missing())
    };
    let mut digests = pages.unwrap_or_default().blobs;
    let mut page = load(&digests.pop().ok_or_else(missing)?).await?;
    while page.first > offset {
        let Page { first, mut lines, .. } = load(&digests.pop().ok_or_else(missing)?).await?;
        lines.append(&mut page.lines);
        (page.first, page.lines) = (first, lines);
    }
    page.lines.drain(..page.lines.len().min(offset - page.first));
    let lapse = match page.phase {
        Phase::Waiting if silence > START_WITHIN => "the build was not started within two hours",
        Phase::Building if silence > LOST_AFTER => {
            "the build was lost: its gateway stopped, its key was revoked, or the tenant's storage is full; \
             build again, and the steps that had ended are cached"
        }
        _ => return Ok(page),
    };
    Ok(Page { phase: Phase::Failed(Reason::new(lapse)), ..page })
}

pub struct Journal {
    gateway: Gateway,
    caller: Caller,
    key: String,
    order: Order,
    log: Log,
    pages: Bundle,
    saved_lines: usize,
    written_at: Instant,
}

impl Journal {
    /// Replaces whatever the build had.
    pub async fn begin(
        gateway: Gateway,
        caller: Caller,
        id: &BuildId,
        order: Order,
        phase: Phase,
    ) -> Result<Self, Status> {
        let (log, pages, saved_lines) = Default::default();
        let (key, written_at) = (key(id), Instant::now());
        let mut journal = Self { gateway, caller, key, order, log, pages, saved_lines, written_at };
        journal.write(Some(phase)).await.map(|()| journal)
    }

    /// Returns once every sender has gone, or as soon as the build must stop.
    pub async fn follow(&mut self, mut progress: mpsc::Receiver<Progress>) -> Result<(), Status> {
        let (mut ticks, mut ticks_since_page) = (interval(TICK), 0);
        loop {
            tokio::select! {
                next = progress.recv() => match next {
                    Some(progress) => self.log.add(progress),
                    None => return Ok(()),
                },
                _ = ticks.tick() => {
                    // A page costs 64 KiB of storage, so they come ever more slowly.
                    ticks_since_page += 1;
                    if ticks_since_page >= self.pages.blobs.len() && !self.log.unsaved.is_empty() {
                        self.write(Some(Phase::Building)).await?;
                        ticks_since_page = 0;
                    } else if self.written_at.elapsed() >= RENEWAL {
                        self.write(None).await?;
                    }
                }
            }
        }
    }

    pub async fn end(mut self, outcome: Result<(), Reason>) -> Result<(), Status> {
        self.log.end_line();
        let with_tail = |mut reason: Reason| {
            reason.message.extend(self.log.tail.iter().flat_map(|line| ["\n", line]));
            Phase::Failed(reason)
        };
        let phase = outcome.map_or_else(with_tail, |()| Phase::Ready);
        self.write(Some(phase)).await
    }

    /// With a phase, it adds a page. It outlasts an election.
    async fn write(&mut self, phase: Option<Phase>) -> Result<(), Status> {
        let page = phase.map(|phase| {
            let (first, lines) = (self.saved_lines, std::mem::take(&mut self.log.unsaved));
            self.saved_lines += lines.len();
            let page = Page { order: self.order.clone(), phase, first, lines };
            serde_json::to_vec(&page).expect("it is plain data")
        });
        let (gateway, caller) = (&self.gateway, &self.caller);
        let store = async {
            loop {
                let attempt = async {
                    let mut pages = self.pages.clone();
                    if let Some(page) = &page {
                        pages.blobs.push(gateway.store_part(caller, page.clone().into()).await?);
                    }
                    gateway.keep_bundle(caller, &self.key, pages.clone()).await.map(|()| pages)
                };
                match attempt.await {
                    Err(status) if status.code() == Code::Unavailable => sleep(TICK).await,
                    outcome => return outcome,
                }
            }
        };
        let pages = timeout_at(self.written_at + PATIENCE, store).await;
        self.pages = pages.map_err(|_| Status::unavailable("the fleet takes no writes"))??;
        self.written_at = Instant::now();
        Ok(())
    }
}
