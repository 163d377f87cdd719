//! The other regions, and the links to them.
//!
//! ```text
//! neighbour: dials, greets ── mutual TLS ──► port: who calls? ─┬─► the regions' own services
//!            and keeps a link                                  └─► the same front as the public port
//! ```
//!
//! Each scheduler keeps its own link to each other region. Nothing here is on a start's path.

mod copy;
mod enrol;
mod greeting;
mod link;
mod membership;
mod neighbour;
mod port;
pub mod route;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::Result;
use mayfly_proto::id::RegionName;
use mayfly_proto::regions::Load;
use mayfly_proto::regions::neighbour_server::NeighbourServer;
use mayfly_scheduler::Scheduler;
use mayfly_scheduler::state::{LEDGER, State};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio::time::sleep;
use tonic::Status;
use tonic::service::Routes;

pub use self::link::Link;
use self::neighbour::Neighbour;
pub use self::port::Peer;
use crate::Gateway;
use crate::listener::Front;

/// How soon a change in the list of regions takes effect on the links.
const REVIEW_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Default)]
pub struct RegionConfig {
    /// What the operator takes this region to be called.
    pub name: Option<RegionName>,
    /// With the address at which other regions reach it.
    pub listener: Option<(TcpListener, String)>,
    /// The one that the scheduler was started with, of either kind.
    pub token: Option<String>,
}

/// What was last heard of a region.
#[derive(Clone, Default)]
pub struct Presence {
    pub reachable: bool,
    pub load: Load,
    pub round_trip: Duration,
    /// Why it can't be reached.
    pub trouble: String,
}

pub struct Regions {
    /// The log has this scheduler's address, or that it has none.
    is_advertised: AtomicBool,
    scheduler: Scheduler,
    neighbours: Mutex<HashMap<String, Arc<Neighbour>>>,
    promises: route::Promises,
}

/// What member regions may call, beside the public API.
fn services(gateway: &Gateway) -> Routes {
    Routes::new(NeighbourServer::new(gateway.clone())).add_service(copy::service(gateway.clone()))
}

/// Returns only if this scheduler can't take its place among the regions.
pub async fn serve(gateway: Gateway, front: Arc<Front>, config: RegionConfig) -> Result<()> {
    let RegionConfig { name, listener, token } = config;
    let (listener, address) = listener.unzip();
    if let Some(listener) = listener {
        tokio::spawn(port::serve(gateway.clone(), front, listener));
    }
    enrol::advertise(&gateway.scheduler, name, address.unwrap_or_default()).await?;
    gateway.regions.is_advertised.store(true, Ordering::Release);
    enrol::join(&gateway.scheduler, token.as_deref()).await?;
    await_other_regions(&gateway.scheduler).await;
    tokio::spawn(copy::follow(gateway.clone()));
    tokio::spawn(crate::rollouts::lead_tours(gateway.clone()));
    loop {
        gateway.regions.review();
        sleep(REVIEW_INTERVAL).await;
    }
}

/// So that a fleet of one region runs no timer for them. A tour may outlast the regions that it names.
async fn await_other_regions(scheduler: &Scheduler) {
    let is_alone = |state: &State| !state.has_regions() && state.records.tours.is_empty();
    let mut watch = scheduler.watch(LEDGER);
    while is_alone(&scheduler.state()) {
        watch.woken().await;
    }
}

impl Regions {
    pub fn new(scheduler: Scheduler) -> Self {
        Self {
            is_advertised: false.into(),
            scheduler,
            neighbours: Mutex::default(),
            promises: Default::default(),
        }
    }

    /// An error means that nothing was sent. It comes at once if the region is known to be down.
    pub async fn link(&self, region: &str) -> Result<Link, Status> {
        self.neighbour(region)?.link().await
    }

    /// A connection of the caller's own, on which it may also speak HTTP/1.
    pub async fn dial(
        &self,
        region: &str,
    ) -> Result<impl AsyncRead + AsyncWrite + Send + Unpin + use<>, Status> {
        self.neighbour(region)?.dial().await
    }

    /// It asks nobody.
    pub fn presence(&self, region: &str) -> Presence {
        if region == self.scheduler.state().region() {
            return Presence { reachable: true, load: self.own_load(), ..Presence::default() };
        }
        match self.neighbour(region) {
            Ok(neighbour) => neighbour.presence(),
            Err(status) => Presence { trouble: status.message().into(), ..Presence::default() },
        }
    }

    fn own_load(&self) -> Load {
        Load { has_leader: self.scheduler.has_leader(), ..self.scheduler.state().region_load() }
    }

    /// One is made, and starts to dial, when it is first asked for.
    fn neighbour(&self, name: &str) -> Result<Arc<Neighbour>, Status> {
        let authority = self.scheduler.state().listed_region(name)?.authority.clone();
        let mut neighbours = self.neighbours.lock();
        if let Some(known) = neighbours.get(name).filter(|known| known.authority == authority) {
            return Ok(Arc::clone(known));
        }
        let fresh = Neighbour::start(&self.scheduler, name, authority)?;
        if let Some(replaced) = neighbours.insert(name.into(), Arc::clone(&fresh)) {
            replaced.removed.cancel();
        }
        Ok(fresh)
    }

    /// Drops those that have been removed, and returns all the others.
    fn review(&self) -> Vec<Arc<Neighbour>> {
        let names = Vec::from_iter(self.scheduler.state().other_regions().map(str::to_owned));
        for (_, gone) in self.neighbours.lock().extract_if(|name, _| !names.contains(name)) {
            gone.removed.cancel();
        }
        names.iter().filter_map(|name| self.neighbour(name).ok()).collect()
    }
}
