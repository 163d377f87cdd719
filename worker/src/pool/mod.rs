//! The worker's capacity, and the VMs that wait in it for work.
//!
//! A miss grows that kind's pool by one, and a quiet spell shrinks it. Pooled VMs take only the
//! memory and disk that real work leaves. They have no egress, and one that runs a user's start
//! command has only a trickle of CPU, since it counts against nobody's quota.

mod balance;
mod changeover;

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use mayfly_proto::fleet::Pools;
use mayfly_proto::types::{self, Resources, Spec};
use mayfly_telemetry::health::{self, Obstacle};
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot, watch};
use tokio::time::{sleep, timeout};
use tokio_util::sync::{CancellationToken, DropGuard};

pub use self::changeover::Hold;
use crate::factory::{Factory, Vm};
use crate::image::{Kernel, Root};
use crate::link::News;
use crate::upgrade::Platform;

/// Making the next VM would take CPU from the command that is just starting.
const REFILL_DELAY: Duration = Duration::from_millis(100);

pub struct Pool {
    pub factory: Factory,
    pub capacity: Resources,
    /// How many VMs of the default kind are always kept. Zero turns pooling off.
    floor: usize,
    /// For each kind, so that a long bake holds up no other.
    most_in_making: usize,
    news: Arc<News>,
    platform: watch::Receiver<Platform>,
    state: Mutex<State>,
    changed: Notify,
    closed: CancellationToken,
}

#[derive(Clone, Eq, Hash, PartialEq)]
struct Key {
    spec: Spec,
    kernel: Arc<Kernel>,
}

struct State {
    leased: Resources,
    /// For a bake ahead of a switch. Only pooled VMs give way to it.
    reserved: Resources,
    kinds: HashMap<Key, Kind>,
    serving: Arc<Kernel>,
    /// Its pools are being filled, ahead of a switch.
    coming: Option<Arc<Kernel>>,
    switched: Instant,
    /// While the host changes, no VM is wanted.
    is_suspended: bool,
    making_jail: bool,
    paused_until: Option<Instant>,
}

struct Kind {
    root: Arc<Root>,
    ready: VecDeque<Vm>,
    waiting: VecDeque<oneshot::Sender<Result<Vm>>>,
    making: usize,
    /// One has been made, so its snapshot is cached.
    proven: bool,
    floor: usize,
    target: usize,
    /// As much of the target as there is room for.
    allowed: usize,
    last_needed_in_full: Instant,
    /// Ends what is in the making.
    wanted: DropGuard,
}

impl Kind {
    fn new(root: Arc<Root>, floor: usize) -> Self {
        let (ready, waiting) = Default::default();
        Self {
            root,
            ready,
            waiting,
            making: 0,
            proven: false,
            floor,
            target: floor,
            allowed: 0,
            last_needed_in_full: Instant::now(),
            wanted: CancellationToken::new().drop_guard(),
        }
    }

    fn pooled(&self) -> usize {
        self.ready.len() + self.making.saturating_sub(self.waiting.len())
    }
}

/// A share of the capacity, given back on drop.
pub struct Lease {
    pool: Arc<Pool>,
    share: Resources,
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.pool.state.lock().leased -= self.share;
        self.pool.changed.notify_one();
    }
}

pub enum Ticket {
    Warm(Box<Vm>),
    Cold { made: oneshot::Receiver<Result<Vm>>, closed: CancellationToken },
}

impl Ticket {
    pub async fn redeem(self) -> Result<Vm> {
        match self {
            Self::Warm(vm) => Ok(*vm),
            Self::Cold { made, closed } => match made.await {
                // The attempt has not failed: the worker's next start gives it a VM.
                Err(_) if closed.is_cancelled() => std::future::pending().await,
                made => made.context("the pool gave up making a VM")?,
            },
        }
    }
}

impl Pool {
    pub fn new(
        factory: Factory,
        kernel: Arc<Kernel>,
        platform: watch::Receiver<Platform>,
        floor: usize,
        news: Arc<News>,
    ) -> Result<Arc<Self>> {
        let (spec, base) = factory.default_kind()?;
        let state = State {
            leased: Resources::default(),
            reserved: Resources::default(),
            kinds: [(Key { spec, kernel: Arc::clone(&kernel) }, Kind::new(base, floor))].into(),
            serving: kernel,
            coming: None,
            switched: Instant::now(),
            is_suspended: false,
            making_jail: false,
            paused_until: None,
        };
        let capacity = platform.borrow().info.capacity.unwrap_or_default();
        Ok(Arc::new(Self {
            factory,
            capacity,
            floor,
            most_in_making: std::thread::available_parallelism()?.get(),
            news,
            platform,
            state: Mutex::new(state),
            changed: Notify::new(),
            closed: CancellationToken::new(),
        }))
    }

    pub fn has_room(&self, spec: &Spec) -> bool {
        let state = self.state.lock();
        !state.is_suspended && spec.resources().fits_in(self.capacity.less(state.leased))
    }

    pub fn lease(self: &Arc<Self>, spec: &Spec) -> Lease {
        self.state.lock().leased += spec.resources();
        Lease { pool: Arc::clone(self), share: spec.resources() }
    }

    /// The caller holds a lease for this VM. `None` if its root image has yet to be fetched.
    pub fn take_known(self: &Arc<Self>, spec: &Spec, kernel: Arc<Kernel>) -> Option<Ticket> {
        let key = Key { spec: spec.clone(), kernel };
        let known = self.state.lock().kinds.get(&key).map(|kind| Arc::clone(&kind.root));
        let built_in = || self.factory.images.built_in(spec.image()).ok();
        Some(self.take(spec, key.kernel, known.or_else(built_in)?, true))
    }

    /// A farm may have thousands of images with one task each, so a first use is no sign of demand.
    pub fn take(
        self: &Arc<Self>,
        spec: &Spec,
        kernel: Arc<Kernel>,
        root: Arc<Root>,
        is_in_demand: bool,
    ) -> Ticket {
        let mut state = self.state.lock();
        let is_in_demand = is_in_demand && kernel == state.serving;
        let key = Key { spec: spec.clone(), kernel };
        let kind = state.kinds.entry(key).or_insert_with(|| Kind::new(root, 0));
        let warm = std::iter::from_fn(|| kind.ready.pop_front()).find(|vm| vm.jail.is_alive());
        if kind.ready.is_empty() {
            kind.last_needed_in_full = Instant::now();
        }
        self.changed.notify_one();
        if let Some(vm) = warm {
            return Ticket::Warm(vm.into());
        }
        let (waiter, made) = oneshot::channel();
        kind.waiting.push_back(waiter);
        if self.floor > 0 && is_in_demand {
            kind.target = (kind.target + 1).min(self.capacity.cpus as usize).max(kind.floor);
        }
        self.balance(&mut state, false);
        Ticket::Cold { made, closed: self.closed.clone() }
    }

    pub async fn keep_filled(self: Arc<Self>) {
        let refill = async {
            loop {
                self.balance(&mut self.state.lock(), true);
                if timeout(Duration::from_secs(1), self.changed.notified()).await.is_ok() {
                    sleep(REFILL_DELAY).await;
                }
            }
        };
        self.closed.run_until_cancelled(refill).await;
    }

    /// Destroys the pooled VMs, and makes no more.
    pub fn close(&self) {
        self.closed.cancel();
        self.state.lock().kinds.clear();
        self.factory.drop_spare_jail();
    }

    pub fn report(&self) -> Pools {
        self.state.lock().report()
    }

    fn announce(&self, state: &State, before: &Pools) {
        let pools = state.report();
        if pools != *before {
            self.news.post(|report| report.pools = Some(pools));
        }
    }
}

impl State {
    fn set_suspended(&mut self, is_suspended: bool) {
        self.is_suspended = is_suspended;
        health::set(Obstacle::Upgrading, is_suspended);
    }

    fn report(&self) -> Pools {
        let filled =
            self.kinds.iter().filter(|(key, kind)| kind.proven && key.kernel == self.serving);
        let pools = filled.map(|(key, kind)| types::Pool {
            spec: Some(key.spec.clone()),
            ready: kind.ready.len().try_into().unwrap_or(u32::MAX),
        });
        Pools { pools: pools.collect(), ..Pools::default() }
    }
}
