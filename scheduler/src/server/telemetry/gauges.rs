//! What is read at each scrape. Only the leader reports the figures that are the whole region's.

use std::path::Path;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use mayfly_proto::limits::MIB;
use mayfly_proto::public::rollout::State as RolloutState;
use mayfly_proto::types::{Resources, Role};
use mayfly_telemetry::metrics::{gauge, gauges, watch_node};

use crate::replica::Replica;
use crate::server::Scheduler;
use crate::state::State;

/// A scrape of a replica that is stalled still ends.
const PATIENCE: Duration = Duration::from_millis(500);
const WORKER_STATES: [&str; 7] =
    ["ready", "cordoned", "draining", "upgrading", "unreachable", "lost", "quarantined"];
const ROLLOUT_STATES: [(&str, RolloutState); 7] = [
    ("running", RolloutState::Running),
    ("paused", RolloutState::Paused),
    ("halted", RolloutState::Halted),
    ("done", RolloutState::Done),
    ("rolling_back", RolloutState::RollingBack),
    ("rolled_back", RolloutState::RolledBack),
    ("cancelled", RolloutState::Cancelled),
];

type Series = Vec<(&'static str, u64)>;

pub fn watch(scheduler: &Scheduler, dir: &Path) {
    watch_node(Arc::clone(scheduler.member()), vec![dir.into()]);
    watch_raft(scheduler);
    watch_region(scheduler);
}

fn watch_raft(scheduler: &Scheduler) {
    let own = |name, help, read: fn(&mut Replica<Scheduler>) -> u64| {
        let scheduler = scheduler.clone();
        gauge(name, help, move || scheduler.ask_and_wait(read));
    };
    own("mayfly.raft.leader", "Whether this scheduler leads", |replica| {
        replica.lead(|_, _| ()).is_some().into()
    });
    own("mayfly.raft.term", "Rises with each election", |replica| replica.raft.raft.term);
    own("mayfly.raft.applied.index", "The last entry that this scheduler has applied", |replica| {
        replica.applied.0
    });
    let asked = scheduler.clone();
    gauge("mayfly.raft.lag.entries", "How far the last follower trails the leader", move || {
        asked.ask_and_wait(|replica| replica.greatest_lag())?
    });
    let asked = scheduler.clone();
    gauge("mayfly.raft.voters", "Schedulers that have a vote, reachable or not", move || {
        let voters = |replica: &mut Replica<_>| replica.raft.store().conf_state.voters.len() as u64;
        asked.is_leader().then(|| asked.ask_and_wait(voters))?
    });
}

fn watch_region(scheduler: &Scheduler) {
    let one = |name, help, read: fn(&State) -> u64| {
        let scheduler = scheduler.clone();
        gauge(name, help, move || scheduler.is_leader().then(|| read(&scheduler.state())));
    };
    let each = |name, help, label, read: fn(&State) -> Series| {
        let scheduler = scheduler.clone();
        gauges(name, help, label, move || scheduler.is_leader().then(|| read(&scheduler.state())));
    };
    one("mayfly.queue.depth", "Tasks and sandboxes that wait for a worker", |state| {
        state.index.accounts.values().map(|account| account.queued).sum()
    });
    one("mayfly.vms", "Tasks and sandboxes that are on a worker", |state| {
        state.index.loads.iter().map(|load| load.jobs.len() as u64).sum()
    });
    one("mayfly.storage.bytes", "What tenants store, here or in the bucket", |state| {
        state.index.accounts.values().map(|account| account.stored_bytes).sum()
    });
    each("mayfly.capacity.cpus", "The vCPUs of workers in service", "use", |state| {
        capacity(state, |share| share.cpus.into())
    });
    each("mayfly.capacity.memory.bytes", "The memory of workers in service", "use", |state| {
        capacity(state, |share| share.memory_mib * MIB)
    });
    each("mayfly.capacity.disk.bytes", "The disk of workers in service", "use", |state| {
        capacity(state, |share| share.disk_mib * MIB)
    });
    each("mayfly.rollout", "1 for the state of the latest rollout", "state", |state| {
        let latest = state.records.rollouts.last().map(|rollout| rollout.state());
        ROLLOUT_STATES.map(|(name, one)| (name, (latest == Some(one)).into())).into()
    });
    let nodes = |name, help, role, states| {
        let scheduler = scheduler.clone();
        gauges(name, help, "state", move || scheduler.count_nodes(role, states));
    };
    nodes("mayfly.workers", "Workers, as `node list` shows them", Role::Worker, &WORKER_STATES[..]);
    nodes(
        "mayfly.schedulers",
        "Schedulers, as `node list` shows them",
        Role::Scheduler,
        &["leader", "follower", "learner", "leaving", "unreachable"],
    );
}

fn capacity(state: &State, part: fn(Resources) -> u64) -> Series {
    let (mut used, mut free) = (0, 0);
    for (&number, worker) in &state.records.workers {
        used += part(state.index.loads[number as usize].used);
        free += state.room_of(number, worker).map_or(0, part);
    }
    vec![("used", used), ("free", free)]
}

impl Scheduler {
    fn ask_and_wait<T: Send + 'static>(
        &self,
        call: impl FnOnce(&mut Replica<Self>) -> T + Send + 'static,
    ) -> Option<T> {
        let (reply, answer) = mpsc::channel();
        self.0.call(move |replica| drop(reply.send(call(replica))));
        answer.recv_timeout(PATIENCE).ok()
    }

    fn count_nodes(&self, role: Role, states: &[&'static str]) -> Option<Series> {
        let presence = self.ask_and_wait(Replica::presence)??;
        let mut nodes = self.state().node_views(presence);
        nodes.retain(|node| node.role == role.name());
        let count = |state| nodes.iter().filter(|node| node.state == state).count() as u64;
        Some(states.iter().map(|&state| (state, count(state))).collect())
    }
}
