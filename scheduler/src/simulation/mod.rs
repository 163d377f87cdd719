//! The real replica and state machine, in a world that one seed decides entirely.
//!
//! For a while, replicas and workers crash, stall and lose unsynced writes, the network splits,
//! drops, repeats and reorders, clocks jump, and members come and go. Meanwhile an operator rolls out
//! kernels, some of them bad. Then the faults stop, and all that was acknowledged must finish.
//!
//! `MAYFLY_SEEDS=A..B` picks the seeds.

mod audit;
mod checks;
mod clients;
mod faults;
mod link;
mod node;
mod operator;
mod sleepers;
mod software;
mod witness;
mod worker;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Range, RangeInclusive};
use std::panic::{AssertUnwindSafe, catch_unwind};

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use self::checks::Ledger;
use self::clients::Clients;
use self::node::{Node, Packet};
use self::operator::Operator;
use self::worker::Worker;
use crate::format::{Records, Rollout};

const STEP_MS: u64 = 5;
const FAULTY_MS: u64 = 10_000;
const LARGE_FLEET: u16 = 1000;
/// Long enough for a rollout to get through several waves.
const LARGE_FAULTY_MS: u64 = 25_000;
/// A revocation can leave nearly all of the work to one small worker, after the last rollout.
const RECOVERY_MS: u64 = 240_000;

/// A promise that the world can be made to break, to show that the checks would notice.
#[derive(Clone, Copy, PartialEq)]
enum Sabotage {
    SyncsLie,
    WorkersHideTheirReboots,
}

/// What the nodes, workers and clients all act on.
struct World {
    rng: StdRng,
    now: u64,
    /// How many workers there are at first.
    fleet: u16,
    sabotage: Option<Sabotage>,
    /// By time of arrival and a tie-breaker: the sender, the receiver and the packet.
    in_flight: BTreeMap<(u64, u64), (u64, u64, Packet)>,
    /// Pairs of Raft ids between which nothing passes, in that direction.
    cuts: BTreeSet<(u64, u64)>,
    /// The chance of each mishap to a packet, a sync or a task.
    mischief: f64,
    ledger: Ledger,
}

impl World {
    fn is_large(&self) -> bool {
        self.fleet == LARGE_FLEET
    }

    fn faults_end(&self) -> u64 {
        if self.is_large() { LARGE_FAULTY_MS } else { FAULTY_MS }
    }

    fn is_faulty(&self) -> bool {
        self.now < self.faults_end()
    }

    fn misfortune(&mut self) -> bool {
        self.is_faulty() && self.rng.random_bool(self.mischief)
    }

    /// Usually short, and now and then longer than an election.
    fn delay(&mut self) -> u64 {
        let longest = if self.misfortune() { 700 } else { 8 };
        self.rng.random_range(0..longest)
    }

    fn post(&mut self, from: u64, to: u64, packet: Packet) {
        let key = (self.now + self.delay(), self.rng.random());
        self.in_flight.insert(key, (from, to, packet));
    }
}

struct Simulation {
    world: World,
    nodes: BTreeMap<u64, Node>,
    workers: Vec<Worker>,
    clients: Clients,
}

impl Simulation {
    fn new(seed: u64, sabotage: Option<Sabotage>) -> Self {
        Self::sized(seed, 1..=6, sabotage)
    }

    fn sized(seed: u64, fleet: RangeInclusive<u16>, sabotage: Option<Sabotage>) -> Self {
        let mut rng = StdRng::seed_from_u64(seed);
        let (replicas, fleet) =
            ([1, 3, 3, 3, 5][rng.random_range(..5usize)], rng.random_range(fleet));
        let mischief = [0.0, 0.005, 0.02, 0.08][rng.random_range(..4usize)];
        let (in_flight, cuts, ledger) = Default::default();
        let mut world = World { rng, now: 0, fleet, sabotage, in_flight, cuts, mischief, ledger };
        let workers: Vec<_> = (0..fleet).map(|number| Worker::new(number, &mut world)).collect();
        let has_operator = world.is_large() || world.rng.random_bool(0.8);
        let operator = has_operator.then(|| Operator::new(&mut world));
        // Joining one by one would outlast the faults.
        let joining = if world.is_large() { 0 } else { workers.len() };
        let clients = Clients::new(replicas, &workers, joining, operator);
        let founder = Node::founder(&mut world, &workers[joining..]);
        Self { nodes: [(1, founder)].into(), world, workers, clients }
    }

    fn step(&mut self) {
        let Self { world, nodes, workers, clients } = self;
        world.now += STEP_MS;
        faults::inject(world, nodes, workers);
        // Twice, so that a quick network can carry a message and its answer within one step.
        for _ in 0..2 {
            while let Some(due) =
                world.in_flight.first_entry().filter(|first| first.key().0 <= world.now)
            {
                let (from, to, packet) = due.remove();
                node::deliver(world, nodes, from, to, packet);
            }
            nodes.values_mut().for_each(|node| node.run(world));
        }
        workers.iter_mut().for_each(|worker| worker.run(world, nodes));
        clients.run(world, nodes);
        clients.operate(world, nodes, workers);
    }

    /// Panics at the first broken promise.
    fn run(mut self) -> Ledger {
        while self.world.is_faulty() || !self.is_at_rest() {
            assert!(
                self.world.now < self.world.faults_end() + RECOVERY_MS,
                "no progress after the faults stopped: {:.4000}",
                self.what_is_left()
            );
            self.step();
        }
        for node in self.nodes.values().filter(|node| self.clients.keeps(node.id)) {
            self.world.ledger.check_results(node);
        }
        self.world.ledger
    }

    fn what_is_left(&self) -> String {
        let replicas = self.nodes.values().filter_map(|node| node.replica.as_ref());
        let state = replicas.max_by_key(|replica| replica.applied).unwrap().state.read();
        let Records { singles, rollouts, workers, .. } = &state.records;
        let out =
            workers.values().filter(|one| one.upgrading || one.lost || !one.wanted.is_empty());
        let out = Vec::from_iter(out.map(|one| (&one.name, one.upgrading, one.lost, &one.wanted)));
        format!("{:?}, {out:?}, {:?}", rollouts.last().map(Rollout::view), singles.keys())
    }

    fn is_at_rest(&self) -> bool {
        let mut members = self.nodes.values().filter(|node| self.clients.keeps(node.id));
        self.clients.are_done()
            && self.workers.iter().all(Worker::is_empty)
            && members.all(|node| node.is_at_rest(&self.world))
    }
}

fn fails(seed: u64, sabotage: Option<Sabotage>) -> bool {
    catch_unwind(AssertUnwindSafe(|| Simulation::new(seed, sabotage).run())).is_err()
}

fn seeds(default: &str) -> Range<u64> {
    let seeds = std::env::var("MAYFLY_SEEDS").unwrap_or(default.into());
    let (first, end) = seeds.split_once("..").expect("MAYFLY_SEEDS is written A..B");
    first.parse().unwrap()..end.parse().unwrap()
}

#[test]
fn every_promise_holds_under_faults() {
    let failed: Vec<u64> = seeds("0..300").filter(|&seed| fails(seed, None)).take(10).collect();
    assert!(failed.is_empty(), "these seeds fail: {failed:?}");
}

#[test]
fn a_thousand_workers_use_the_budget_of_a_rollout_and_never_pass_it() {
    let mut is_used_up = false;
    for seed in seeds("4..5") {
        println!("seed {seed}");
        let outages = Simulation::sized(seed, LARGE_FLEET..=LARGE_FLEET, None).run().outages;
        println!("at most {} were out, of {} allowed", outages.peak, outages.allowed);
        is_used_up |= outages.peak >= outages.allowed * 3 / 4;
    }
    assert!(is_used_up, "no run came close enough to the budget to show anything");
}

#[test]
fn a_seed_decides_the_whole_run() {
    assert_eq!(Simulation::new(7, None).run().states, Simulation::new(7, None).run().states);
}

#[test]
fn the_faults_reach_the_paths_that_they_are_for() {
    let seen: BTreeSet<_> =
        (0..100).flat_map(|seed| Simulation::new(seed, None).run().milestones).collect();
    let wanted = [
        "a boot from a saved disk",
        "a copy",
        "a failed resume",
        "a gate shut by crashes",
        "a host that never returns",
        "a lost write",
        "a member left",
        "a move",
        "a resume",
        "a retry",
        "a revoked target",
        "a rollback",
        "a rollout evicts",
        "a rollout halts",
        "a snapshot",
        "a stale attempt",
        "a task ended by a revocation",
        "an infra_error",
        "an upgrade outside a rollout",
        "late testimony",
    ];
    assert_eq!(Vec::from_iter(seen), wanted);
}

#[test]
fn a_sync_that_lies_is_caught() {
    assert!((0..100).any(|seed| !fails(seed, None) && fails(seed, Some(Sabotage::SyncsLie))));
}

#[test]
fn a_second_run_is_caught() {
    assert!(
        (0..100)
            .any(|seed| !fails(seed, None) && fails(seed, Some(Sabotage::WorkersHideTheirReboots)))
    );
}
