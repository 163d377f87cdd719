//! The worker's capacity, and the VMs that wait in it for work.
//!
//! A miss grows that kind's pool by one, and a quiet spell shrinks it. Pooled VMs take only the
//! memory and disk that real work leaves.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use mayfly_proto::fleet::Pools;
use mayfly_proto::types::{self, Resources, Spec};
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};
use tokio::time::{sleep, timeout};
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::factory::{Factory, Vm};
use crate::image::{Root, Unfit};
use crate::link::News;

/// Making the next VM would take CPU from the command that is just starting.
const REFILL_DELAY: Duration = Duration::from_millis(100);
const RETRY_DELAY: Duration = Duration::from_secs(5);
const SHRINK_INTERVAL: Duration = Duration::from_secs(60);

pub struct Pool {
    pub factory: Factory,
    pub capacity: Resources,
    /// How many VMs of the default kind are always kept. Zero turns pooling off.
    floor: usize,
    /// For each kind, so that a long bake holds up no other.
    most_in_making: usize,
    news: Arc<News>,
    state: Mutex<State>,
    changed: Notify,
    closed: CancellationToken,
}

#[derive(Default)]
struct State {
    leased: Resources,
    kinds: HashMap<Spec, Kind>,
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
    Cold(oneshot::Receiver<Result<Vm>>),
}

impl Ticket {
    pub async fn redeem(self) -> Result<Vm> {
        match self {
            Self::Warm(vm) => Ok(*vm),
            Self::Cold(made) => made.await.context("the worker is stopping")?,
        }
    }
}

impl Pool {
    pub fn new(
        factory: Factory,
        capacity: Resources,
        floor: usize,
        news: Arc<News>,
    ) -> Result<Arc<Self>> {
        let mut state = State::default();
        let spec = Spec::default().resolved()?;
        let base = factory.images.built_in(&spec.template)?;
        state.kinds.insert(spec, Kind::new(base, floor));
        Ok(Arc::new(Self {
            factory,
            capacity,
            floor,
            most_in_making: std::thread::available_parallelism()?.get(),
            news,
            state: Mutex::new(state),
            changed: Notify::new(),
            closed: CancellationToken::new(),
        }))
    }

    pub fn has_room(&self, spec: &Spec) -> bool {
        spec.resources().fits_in(self.capacity.less(self.state.lock().leased))
    }

    pub fn lease(self: &Arc<Self>, spec: &Spec) -> Lease {
        self.state.lock().leased += spec.resources();
        Lease { pool: Arc::clone(self), share: spec.resources() }
    }

    /// The caller holds a lease for this VM. `None` if its root image has yet to be fetched.
    pub fn take_known(self: &Arc<Self>, spec: &Spec) -> Option<Ticket> {
        let known = self.state.lock().kinds.get(spec).map(|kind| Arc::clone(&kind.root));
        let built_in = || self.factory.images.built_in(spec.image()).ok();
        Some(self.take(spec, known.or_else(built_in)?, true))
    }

    /// A farm may have thousands of images with one task each, so a first use is no sign of demand.
    pub fn take(self: &Arc<Self>, spec: &Spec, root: Arc<Root>, is_in_demand: bool) -> Ticket {
        let mut state = self.state.lock();
        let kind = state.kinds.entry(spec.clone()).or_insert_with(|| Kind::new(root, 0));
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
        Ticket::Cold(made)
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

    /// Starts a VM for each waiter, drops those that are in the way, and perhaps fills the pools.
    fn balance(self: &Arc<Self>, state: &mut State, refill: bool) {
        let before = state.report();
        let now = Instant::now();
        // Idle VMs use no CPU.
        let mut room = Resources { cpus: u32::MAX, ..self.capacity.less(state.leased) };
        // A bake runs a user's code, and only a waiter's lease accounts for it.
        state.kinds.retain(|_, kind| {
            kind.proven
                || kind.root.template.is_none()
                || kind.waiting.iter().any(|waiter| !waiter.is_closed())
        });
        let mut kinds: Vec<_> = state.kinds.iter_mut().collect();
        kinds.sort_by_key(|(_, kind)| std::cmp::Reverse(kind.last_needed_in_full));
        let mut nobody_waits = true;
        for (_, kind) in &mut kinds {
            kind.ready.retain(|vm| vm.jail.is_alive());
            kind.waiting.retain(|waiter| !waiter.is_closed());
            nobody_waits &= kind.waiting.is_empty();
            if kind.target > kind.floor && now - kind.last_needed_in_full > SHRINK_INTERVAL {
                kind.target = (kind.target / 2).max(kind.floor);
                kind.last_needed_in_full = now;
            }
        }
        let refill = refill && nobody_waits && state.paused_until.is_none_or(|until| until <= now);
        for (spec, kind) in kinds {
            let mut allowed = 0;
            while allowed < kind.target && spec.resources().fits_in(room) {
                room -= spec.resources();
                allowed += 1;
            }
            while kind.pooled() > allowed && kind.ready.pop_back().is_some() {}
            while kind.making < self.most_in_making
                && (kind.making < kind.waiting.len() || refill && kind.pooled() < allowed)
            {
                kind.making += 1;
                self.spawn(Arc::clone(self).make(
                    spec.clone(),
                    Arc::clone(&kind.root),
                    kind.wanted.token().clone(),
                ));
            }
        }
        state.kinds.retain(|_, kind| kind.target + kind.making + kind.waiting.len() > 0);

        let idle = state.kinds.values().all(|kind| kind.making == 0);
        if refill && idle && self.floor > 0 && !state.making_jail && !self.factory.has_spare_jail()
        {
            state.making_jail = true;
            self.spawn(Arc::clone(self).make_spare_jail());
        }
        self.announce(state, &before);
    }

    fn announce(&self, state: &State, before: &Pools) {
        let pools = state.report();
        if pools != *before {
            self.news.post(|report| report.pools = Some(pools));
        }
    }

    fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) {
        tokio::spawn(self.closed.clone().run_until_cancelled_owned(work));
    }

    async fn make_spare_jail(self: Arc<Self>) {
        let made = self.factory.make_spare_jail().await;
        let mut state = self.state.lock();
        state.making_jail = false;
        if self.closed.is_cancelled() {
            self.factory.drop_spare_jail();
        } else if let Err(error) = made {
            state.pause(&error);
        }
    }

    async fn make(self: Arc<Self>, spec: Spec, root: Arc<Root>, wanted: CancellationToken) {
        let made = async {
            let vm =
                self.factory.launch(&spec, &root, self.factory.stage(&spec, &root).await?).await?;
            let nobody_waits =
                || self.state.lock().kinds.get(&spec).is_some_and(|kind| kind.waiting.is_empty());
            self.factory.rehearse(&vm, &root, nobody_waits).await?;
            Ok(vm)
        };
        let made = wanted.run_until_cancelled(made).await;
        let mut state = self.state.lock();
        let Some(mut made) = made.filter(|_| !wanted.is_cancelled()) else { return };
        let before = state.report();
        let is_unfit = made.as_ref().is_err_and(anyhow::Error::is::<Unfit>);
        if let Some(error) = made.as_ref().err().filter(|_| !is_unfit) {
            state.pause(error);
        }
        let Some(kind) = state.kinds.get_mut(&spec) else { return };
        kind.making -= 1;
        kind.proven = made.is_ok();
        if let Some(error) = made.as_ref().err().filter(|_| is_unfit) {
            // Each would otherwise wait for a bake of its own, which would fail in the same way.
            kind.waiting
                .drain(..)
                .for_each(|waiter| drop(waiter.send(Err(Unfit(format!("{error:#}")).into()))));
            kind.target = 0;
        }
        loop {
            let Some(waiter) = kind.waiting.pop_front() else { break kind.ready.extend(made) };
            match waiter.send(made) {
                Ok(()) => break,
                Err(unwanted) => made = unwanted,
            }
        }
        self.announce(&state, &before);
        self.balance(&mut state, false);
        self.changed.notify_one();
    }
}

impl State {
    fn pause(&mut self, error: &anyhow::Error) {
        tracing::error!("{error:#}");
        self.paused_until = Some(Instant::now() + RETRY_DELAY);
    }

    fn report(&self) -> Pools {
        let filled = self.kinds.iter().filter(|(_, kind)| kind.proven);
        let pools = filled.map(|(spec, kind)| types::Pool {
            spec: Some(spec.clone()),
            ready: kind.ready.len().try_into().unwrap_or(u32::MAX),
        });
        Pools { pools: pools.collect() }
    }
}
