//! One other region: finding a scheduler of it that answers, and noticing when it stops.
//!
//! ```text
//! dialling ─► up ── its scheduler closes the link ──► dialling
//!     │       ▲ │
//!     ▼       │ ▼ a greeting gets no answer
//!    down ────┴─down, and it dials all the region's addresses again
//! ```

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use mayfly_proto::membership::Transport;
use mayfly_proto::regions::neighbour_client::NeighbourClient;
use mayfly_scheduler::Scheduler;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tonic::Status;

use super::{Link, Presence, greeting};

const GREETING_INTERVAL: Duration = Duration::from_millis(500);
/// For a connection, and for a greeting. Both take a few round trips of the longest route on Earth.
const PATIENCE: Duration = Duration::from_secs(3);

pub(super) struct Neighbour {
    pub name: Arc<str>,
    pub authority: Bytes,
    /// It trusts this region alone.
    pub transport: Transport,
    pub removed: CancellationToken,
    scheduler: Scheduler,
    contact: watch::Sender<Contact>,
}

#[allow(clippy::large_enum_variant)]
enum Contact {
    Dialling,
    Up(Link, Presence),
    Down(String),
}

impl Neighbour {
    pub fn start(scheduler: &Scheduler, name: &str, authority: Bytes) -> Result<Arc<Self>, Status> {
        let transport = scheduler.member().transport.trusting([&*authority]);
        let neighbour = Arc::new(Self {
            transport: transport.map_err(|error| Status::internal(format!("{name}: {error:#}")))?,
            name: name.into(),
            authority,
            removed: CancellationToken::new(),
            scheduler: scheduler.clone(),
            contact: watch::Sender::new(Contact::Dialling),
        });
        let tended = Arc::clone(&neighbour);
        tokio::spawn(async move {
            tended.removed.run_until_cancelled(tended.tend()).await;
            tended.contact.send_replace(Contact::Down("it has been removed".into()));
        });
        Ok(neighbour)
    }

    /// Asks the state, which knows before `removed` does.
    pub fn is_member(&self) -> bool {
        let state = self.scheduler.state();
        state.listed_region(&self.name).is_ok_and(|listed| listed.authority == self.authority)
    }

    pub fn presence(&self) -> Presence {
        match &*self.contact.borrow() {
            Contact::Up(_, presence) => presence.clone(),
            Contact::Down(trouble) => Presence { trouble: trouble.clone(), ..Presence::default() },
            Contact::Dialling => Presence { trouble: "connecting".into(), ..Presence::default() },
        }
    }

    pub async fn link(&self) -> Result<Link, Status> {
        let mut contact = self.contact.subscribe();
        let settled = contact.wait_for(|contact| match contact {
            Contact::Dialling => false,
            Contact::Up(link, _) => !link.closed.is_cancelled(),
            Contact::Down(_) => true,
        });
        match timeout(PATIENCE, settled).await.ok().and_then(Result::ok).as_deref() {
            Some(Contact::Up(link, _)) => Ok(link.clone()),
            Some(Contact::Down(trouble)) => Err(self.unreachable(trouble)),
            _ => Err(self.unreachable("it does not answer")),
        }
    }

    pub async fn dial(&self) -> Result<impl AsyncRead + AsyncWrite + Send + Unpin + use<>, Status> {
        let address = self.link().await?.address;
        let connected = patiently(self.transport.connect(&address)).await;
        connected.map_err(|error| self.unreachable(&format!("{error:#}")))
    }

    fn unreachable(&self, trouble: &str) -> Status {
        Status::unavailable(format!("the region {} can't be reached: {trouble}", self.name))
    }

    async fn tend(&self) {
        loop {
            match self.find().await {
                Ok((link, presence)) => self.keep(link, presence).await,
                Err(error) => {
                    self.lose(&error);
                    sleep(GREETING_INTERVAL).await;
                }
            }
        }
    }

    /// Returns when it is time to look for another scheduler.
    async fn keep(&self, link: Link, mut presence: Presence) {
        loop {
            let has_leader = presence.load.has_leader;
            if !matches!(
                self.contact.send_replace(Contact::Up(link.clone(), presence)),
                Contact::Up(..)
            ) {
                tracing::info!("linked to the region {} at {}", self.name, link.address);
            }
            link.closed.run_until_cancelled(sleep(GREETING_INTERVAL)).await;
            if !has_leader {
                return;
            }
            presence = match self.greet(&link).await {
                Ok(presence) => presence,
                // A scheduler that stops says nothing of the rest of its region.
                Err(error) if !error.is::<Silence>() => {
                    return drop(self.contact.send_replace(Contact::Dialling));
                }
                Err(error) => return self.lose(&error),
            };
        }
    }

    fn lose(&self, error: &anyhow::Error) {
        let trouble = format!("{error:#}");
        if !matches!(self.contact.send_replace(Contact::Down(trouble.clone())), Contact::Down(_)) {
            tracing::warn!("{}", self.unreachable(&trouble).message());
        }
    }

    /// The first scheduler to answer that has a leader, or failing that, any that answers.
    async fn find(&self) -> Result<(Link, Presence)> {
        let addresses = self.scheduler.state().listed_region(&self.name)?.addresses.clone();
        let mut tries =
            FuturesUnordered::from_iter(addresses.iter().map(|address| self.try_at(address)));
        let mut best = Err(anyhow!("none of its schedulers has --region-listen"));
        while let Some(tried) = tries.next().await {
            if tried.as_ref().is_ok_and(|(_, presence)| presence.load.has_leader) {
                return tried;
            }
            best = best.or(tried);
        }
        best
    }

    async fn try_at(&self, address: &str) -> Result<(Link, Presence)> {
        let tried = async {
            let stream = patiently(self.transport.connect(address)).await?;
            let link = Link::over(stream, &self.name, address).await?;
            self.greet(&link).await.map(|presence| (link, presence))
        };
        tried.await.with_context(|| address.to_owned())
    }

    pub async fn greet(&self, link: &Link) -> Result<Presence> {
        let (directory, began) = (self.scheduler.state().directory(), Instant::now());
        let answer = patiently(async {
            let answer = NeighbourClient::new(link.clone()).greet(directory).await;
            answer.map_err(|status| anyhow!("{:.300}", status.message()))
        });
        let (answer, round_trip) = (answer.await?.into_inner(), began.elapsed());
        greeting::learn(&self.scheduler, &self.name, &answer.directory.unwrap_or_default()).await;
        let load = answer.load.unwrap_or_default();
        Ok(Presence { reachable: true, load, round_trip, trouble: String::new() })
    }
}

#[derive(Debug, thiserror::Error)]
#[error("no answer within {PATIENCE:?}")]
struct Silence;

pub(super) async fn patiently<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    timeout(PATIENCE, work).await.map_err(|_| Silence)?
}
