//! The pools while the guest kernel, or the host under them, is changed.
//!
//! ```text
//! guest kernel:  bake each kind ─► warm, beside the serving pools ─► switch ─► the old ones drain
//! host:          suspend ─► (install) ─► bake each kind ─► resume ─► warm
//! ```

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use mayfly_proto::types::{Resources, Spec};
use tokio::time::{sleep, timeout};

use super::{Key, Kind, Pool, State};
use crate::image::{Kernel, Root};

const POLL: Duration = Duration::from_millis(50);
/// A pool that is still short after this costs a task a restore, and no bake.
const WARMING_LIMIT: Duration = Duration::from_secs(60);

/// Undoes a change to the pool when it is dropped.
pub struct Hold {
    pool: Arc<Pool>,
    undo: fn(&mut State),
}

impl Drop for Hold {
    fn drop(&mut self) {
        (self.undo)(&mut self.pool.state.lock());
        self.pool.changed.notify_one();
    }
}

impl Pool {
    pub fn serving(&self) -> Arc<Kernel> {
        Arc::clone(&self.state.lock().serving)
    }

    /// What a changeover may use beyond the capacity, so that a full worker can change too. By
    /// default, twice as much of the machine is left out of the offer.
    pub(super) fn slack(&self) -> Resources {
        let largest = self.platform.borrow().info.largest.unwrap_or_default();
        Resources { cpus: 0, memory_mib: largest.memory_mib / 8, disk_mib: largest.disk_mib / 8 }
    }

    /// The most recently needed comes first.
    pub fn kinds_in_demand(&self) -> Vec<(Spec, Arc<Root>)> {
        let state = self.state.lock();
        let mut kinds = Vec::from_iter(
            state.kinds.iter().filter(|(key, kind)| key.kernel == state.serving && kind.target > 0),
        );
        kinds.sort_by_key(|(_, kind)| Reverse(kind.last_needed_in_full));
        kinds.into_iter().map(|(key, kind)| (key.spec.clone(), Arc::clone(&kind.root))).collect()
    }

    /// Room for one VM that has no lease. `None` if real work leaves too little.
    pub fn reserve(self: &Arc<Self>, spec: &Spec) -> Option<Hold> {
        let beyond_slack = Resources { cpus: 0, ..spec.resources().less(self.slack()) };
        let mut state = self.state.lock();
        beyond_slack.fits_in(self.capacity.less(state.leased)).then(|| {
            self.change(
                &mut state,
                |state| state.reserved = beyond_slack,
                |state| state.reserved = Resources::default(),
            )
        })
    }

    /// Takes no more work, and returns once there is no VM, and no jail that waits for one.
    pub async fn suspend(self: &Arc<Self>) -> Hold {
        let hold = self.change(
            &mut self.state.lock(),
            |state| state.set_suspended(true),
            |state| state.set_suspended(false),
        );
        self.until(|state| state.leased == Resources::default() && !state.making_jail).await;
        self.factory.drop_spare_jail();
        hold
    }

    /// Fills a pool of each of these baked kinds, to the size of the one that serves now.
    pub async fn warm(
        self: &Arc<Self>,
        kernel: &Arc<Kernel>,
        kinds: Vec<(Spec, Arc<Root>)>,
    ) -> Hold {
        let mut keys = Vec::new();
        let begin = |state: &mut State| {
            state.coming = Some(Arc::clone(kernel));
            for (spec, root) in kinds {
                let mut key = Key { spec, kernel: Arc::clone(&state.serving) };
                let Some(&Kind { floor, target, .. }) = state.kinds.get(&key) else { continue };
                key.kernel = Arc::clone(kernel);
                let kind = state.kinds.entry(key.clone()).or_insert_with(|| Kind::new(root, floor));
                (kind.proven, kind.floor, kind.target) = (true, floor, target);
                keys.push(key);
            }
        };
        let hold = self.change(&mut self.state.lock(), begin, |state| state.coming = None);
        let is_warm = |state: &State| {
            let mut kinds = keys.iter().filter_map(|key| state.kinds.get(key));
            kinds.all(|kind| kind.ready.len() >= kind.allowed)
        };
        drop(timeout(WARMING_LIMIT, self.until(is_warm)).await);
        hold
    }

    pub fn switch(&self, kernel: Arc<Kernel>) -> Result<()> {
        let (spec, base) = self.factory.default_kind()?;
        let mut state = self.state.lock();
        let (before, key) = (state.report(), Key { spec, kernel: Arc::clone(&kernel) });
        let default = state.kinds.entry(key).or_insert_with(|| Kind::new(base, self.floor));
        (default.floor, default.target) = (self.floor, default.target.max(self.floor));
        (state.serving, state.switched) = (kernel, Instant::now());
        self.announce(&state, &before);
        self.changed.notify_one();
        Ok(())
    }

    /// Destroys the pooled VMs that a revocation now covers.
    pub fn review(self: &Arc<Self>) {
        self.balance(&mut self.state.lock(), false);
    }

    fn change(
        self: &Arc<Self>,
        state: &mut State,
        change: impl FnOnce(&mut State),
        undo: fn(&mut State),
    ) -> Hold {
        change(state);
        self.balance(state, false);
        Hold { pool: Arc::clone(self), undo }
    }

    async fn until(&self, is_so: impl Fn(&State) -> bool) {
        while !is_so(&self.state.lock()) {
            sleep(POLL).await;
        }
    }
}
