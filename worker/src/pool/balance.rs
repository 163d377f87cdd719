//! Shares the room that real work leaves among the pools, and makes their VMs.

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::{Duration, Instant};

use mayfly_proto::types::Resources;
use tokio_util::sync::CancellationToken;

use super::{Key, Pool, State};
use crate::image::{Root, Unfit};
use crate::jail::Share;

const RETRY_DELAY: Duration = Duration::from_secs(5);
const LONGEST_HEAD_START: Duration = Duration::from_secs(1);
const SHRINK_INTERVAL: Duration = Duration::from_secs(60);
/// Assignments name the old kernel until the scheduler has heard of a switch.
const AFTERLIFE: Duration = Duration::from_secs(10);

/// Of a kind's kernel, in the order of their claims to room.
#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
enum Standing {
    Serving,
    Coming,
    Past,
}

impl Pool {
    /// Starts a VM for each waiter, drops those that are in the way, and perhaps fills the pools.
    pub(super) fn balance(self: &Arc<Self>, state: &mut State, refill: bool) {
        let before = state.report();
        let now = Instant::now();
        // Idle VMs use no CPU.
        let mut room =
            Resources { cpus: u32::MAX, ..self.capacity.less(state.leased).less(state.reserved) };
        // A bake runs a user's code, and only a waiter's lease accounts for it.
        state.kinds.retain(|_, kind| {
            kind.proven
                || kind.root.template.is_none()
                || kind.waiting.iter().any(|waiter| !waiter.is_closed())
        });
        let standing = |key: &Key| match &key.kernel {
            kernel if *kernel == state.serving => Standing::Serving,
            kernel if Some(kernel) == state.coming.as_ref() => Standing::Coming,
            _ => Standing::Past,
        };
        let mut kinds =
            Vec::from_iter(state.kinds.iter_mut().map(|(key, kind)| (standing(key), key, kind)));
        kinds.sort_by_key(|(standing, _, kind)| (*standing, Reverse(kind.last_needed_in_full)));
        let (mut nobody_waits, mut is_warming) = (true, false);
        for (standing, _, kind) in &mut kinds {
            kind.ready.retain(|vm| vm.jail.is_alive());
            kind.waiting.retain(|waiter| !waiter.is_closed());
            nobody_waits &= kind.waiting.is_empty();
            is_warming |= *standing == Standing::Coming && kind.making > 0;
            if *standing == Standing::Past && now - state.switched > AFTERLIFE {
                (kind.target, kind.floor) = (0, 0);
            }
            let is_quiet = now - kind.last_needed_in_full > SHRINK_INTERVAL && !state.is_suspended;
            if kind.target > kind.floor && is_quiet {
                kind.target = (kind.target / 2).max(kind.floor);
                kind.last_needed_in_full = now;
            }
        }
        let is_well = !state.is_suspended && state.paused_until.is_none_or(|until| until <= now);
        let (mut slack, platform) = (Some(self.slack()), self.platform.borrow());
        let refill = refill && nobody_waits && is_well;
        for (standing, key, kind) in kinds {
            if let Some(slack) = slack.take_if(|_| standing != Standing::Serving) {
                room += slack;
            }
            let is_barred =
                state.is_suspended || platform.revocation(&key.kernel.version).is_some();
            kind.allowed = 0;
            while !is_barred && kind.allowed < kind.target && key.spec.resources().fits_in(room) {
                room -= key.spec.resources();
                kind.allowed += 1;
            }
            if is_barred && kind.making > 0 && kind.waiting.is_empty() {
                (kind.wanted, kind.making) = (CancellationToken::new().drop_guard(), 0);
            }
            while kind.pooled() > kind.allowed && kind.ready.pop_back().is_some() {}
            loop {
                let may_fill = match standing {
                    Standing::Serving => refill,
                    // One at a time, and however busy the worker is, or it might never be ready.
                    Standing::Coming => !is_warming && !state.is_suspended,
                    Standing::Past => false,
                };
                let is_short =
                    kind.making < kind.waiting.len() || may_fill && kind.pooled() < kind.allowed;
                if !is_short || kind.making >= self.most_in_making {
                    break;
                }
                kind.making += 1;
                is_warming |= standing == Standing::Coming;
                let wanted = kind.wanted.token().clone();
                self.spawn(Arc::clone(self).make(key.clone(), Arc::clone(&kind.root), wanted));
            }
        }
        drop(platform);
        state.kinds.retain(|_, kind| kind.target + kind.making + kind.waiting.len() > 0);

        let idle = state.kinds.values().all(|kind| kind.making == 0);
        if refill && idle && self.floor > 0 && !state.making_jail && !self.factory.has_spare_jail()
        {
            state.making_jail = true;
            self.spawn(Arc::clone(self).make_spare_jail());
        }
        self.announce(state, &before);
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

    async fn make(self: Arc<Self>, key: Key, root: Arc<Root>, wanted: CancellationToken) {
        let (factory, Key { spec, kernel }, began) = (&self.factory, &key, Instant::now());
        let made = async {
            let vm = factory.launch(spec, &root, factory.stage(spec, &root, kernel).await?).await?;
            let nobody_waits =
                || self.state.lock().kinds.get(&key).is_some_and(|kind| kind.waiting.is_empty());
            factory.rehearse(&vm, &root, nobody_waits).await?;
            if root.has_start() {
                vm.jail.give(spec.cpus, Share::Trickle).await?;
            }
            Ok(vm)
        };
        let made = wanted.run_until_cancelled(made).await;
        let mut state = self.state.lock();
        let Some(mut made) = made.filter(|_| !wanted.is_cancelled()) else { return };
        let (before, is_serving) = (state.report(), *kernel == state.serving);
        let is_unfit = made.as_ref().is_err_and(anyhow::Error::is::<Unfit>);
        match &made {
            Err(error) if !is_serving => tracing::warn!("on {}: {error:#}", kernel.version),
            Err(error) if !is_unfit => state.pause(error),
            _ => {}
        }
        let Some(kind) = state.kinds.get_mut(&key) else { return };
        kind.making -= 1;
        kind.proven = made.is_ok();
        if made.is_err() && !is_serving {
            (kind.target, kind.floor) = (0, 0);
        }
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
                Ok(()) => break state.give_head_start(began.elapsed()),
                Err(unwanted) => made = unwanted,
            }
        }
        self.announce(&state, &before);
        self.balance(&mut state, false);
        self.changed.notify_one();
    }
}

impl State {
    /// The first command in a VM that had no rehearsal takes about as long as making the VM did.
    fn give_head_start(&mut self, making_took: Duration) {
        let until = Instant::now() + making_took.min(LONGEST_HEAD_START);
        self.paused_until = self.paused_until.max(Some(until));
    }

    fn pause(&mut self, error: &anyhow::Error) {
        tracing::error!("{error:#}");
        self.paused_until = Some(Instant::now() + RETRY_DELAY);
    }
}
