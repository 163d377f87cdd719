//! Faults, one at a time, each healed before the next.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::Result;
use mayfly_proto::types::Role;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tokio::time::sleep;

use super::deck::Deck;
use super::fleet::{Fleet, WORKER_GRACE, WORKERS};
use super::note;
use crate::cluster::{Cluster, REPLICAS, until};
use crate::measure::Measure;

/// The scheduler and the worker with this number are never killed, which would hide what they leak.
pub const SPARED: usize = 0;
const CALM_MS: Range<u64> = 2000..8000;
/// Long enough for another to be elected.
const DEPOSING: Duration = Duration::from_secs(2);
const FAULT_MS: Range<u64> = 1000..5000;

#[derive(Clone, Copy, PartialEq)]
enum Victim {
    Leader,
    Follower,
    Worker,
    /// For so long that its work is given up.
    WorkerPastGrace,
}

#[derive(Clone, Copy, PartialEq)]
enum Harm {
    Kill,
    Partition,
}

const FAULTS: &[((Harm, Victim), usize)] = &[
    ((Harm::Kill, Victim::Leader), 2),
    ((Harm::Kill, Victim::Follower), 1),
    ((Harm::Kill, Victim::Worker), 2),
    ((Harm::Kill, Victim::WorkerPastGrace), 1),
    ((Harm::Partition, Victim::Leader), 1),
    ((Harm::Partition, Victim::Follower), 1),
    ((Harm::Partition, Victim::Worker), 1),
    ((Harm::Partition, Victim::WorkerPastGrace), 1),
];

/// Of a worker, until it was ready again.
#[derive(Clone)]
pub struct Outage {
    pub worker: String,
    pub was_killed: bool,
    pub time: Range<Instant>,
}

impl Outage {
    pub fn outlasted_grace(&self) -> bool {
        self.time.end - self.time.start >= WORKER_GRACE
    }
}

pub struct Mischief {
    deck: Deck<(Harm, Victim)>,
    rng: StdRng,
    outages: Vec<Outage>,
    counts: BTreeMap<String, u32>,
}

impl Mischief {
    pub fn new(seed: u64) -> Self {
        let mut rng = StdRng::seed_from_u64(seed);
        let deck = Deck::new(FAULTS, rng.random());
        Self { deck, rng, outages: Vec::new(), counts: BTreeMap::new() }
    }

    /// A rollout meets only faults of schedulers, since a worker's may rightly turn it back.
    pub async fn make_until(
        &mut self,
        end: Instant,
        fleet: &mut Fleet,
        is_rolling: &Cell<bool>,
    ) -> Result<()> {
        loop {
            sleep(Duration::from_millis(self.rng.random_range(CALM_MS))).await;
            if Instant::now() >= end {
                return Ok(());
            }
            match self.deck.draw() {
                (harm, victim @ (Victim::Leader | Victim::Follower)) => {
                    self.harm_scheduler(fleet, harm, victim).await?
                }
                (harm, _) if is_rolling.get() => {
                    self.harm_scheduler(fleet, harm, Victim::Leader).await?
                }
                (harm, victim) => self.harm_worker(fleet, harm, victim).await?,
            }
        }
    }

    async fn harm_scheduler(
        &mut self,
        fleet: &mut Fleet,
        harm: Harm,
        victim: Victim,
    ) -> Result<()> {
        let cluster = &mut fleet.cluster;
        if (harm, victim) == (Harm::Kill, Victim::Leader) {
            until("a scheduler leads that may be killed", async || {
                let is_spared = cluster.leader().await? == SPARED;
                if is_spared {
                    note("partitioning the spared leader, so that another leads");
                    cluster.hosts[SPARED].partition_for(DEPOSING).await?;
                    cluster.until_whole().await?;
                }
                Ok(!is_spared)
            })
            .await?;
        }
        let leader = cluster.leader().await?;
        let replica = match victim {
            Victim::Leader => leader,
            _ => {
                (0..REPLICAS).find(|one| ![leader, SPARED].contains(one)).expect("there are three")
            }
        };
        // It may have won another election since.
        let harm = if replica == SPARED { Harm::Partition } else { harm };
        let length = self.announce(harm, victim, &Cluster::name_of(Role::Scheduler, replica));
        match harm {
            Harm::Kill => cluster.kill_for(replica, length).await?,
            Harm::Partition => cluster.hosts[replica].partition_for(length).await?,
        }
        fleet.until_whole().await
    }

    async fn harm_worker(&mut self, fleet: &mut Fleet, harm: Harm, victim: Victim) -> Result<()> {
        let was_killed = harm == Harm::Kill;
        let number = if was_killed { SPARED + 1 } else { self.rng.random_range(0..WORKERS) };
        let (worker, began) = (Cluster::name_of(Role::Worker, number), Instant::now());
        let length = self.announce(harm, victim, &worker);
        if was_killed {
            fleet.workers[number] = None;
            sleep(length).await;
            fleet.start_worker(number, None)?;
        } else {
            fleet.worker_hosts[number].partition_for(length).await?;
        }
        fleet.until_whole().await?;
        self.outages.push(Outage { worker, was_killed, time: began..Instant::now() });
        Ok(())
    }

    /// Returns how long the fault is to last.
    fn announce(&mut self, harm: Harm, victim: Victim, node: &str) -> Duration {
        let name = name_of(harm, victim);
        let at_least =
            if victim == Victim::WorkerPastGrace { WORKER_GRACE } else { Duration::ZERO };
        let length = at_least + Duration::from_millis(self.rng.random_range(FAULT_MS));
        note(format_args!("{name}: {node}, for {length:.1?}"));
        *self.counts.entry(name).or_default() += 1;
        length
    }

    pub fn outages_during(&self, time: &Range<Instant>) -> Vec<Outage> {
        let overlaps = |one: &&Outage| one.time.start < time.end && time.start < one.time.end;
        self.outages.iter().filter(overlaps).cloned().collect()
    }

    pub fn measures(&self) -> impl Iterator<Item = Measure> {
        FAULTS.iter().map(|&((harm, victim), _)| {
            let name = name_of(harm, victim);
            let count = self.counts.get(&name).copied().unwrap_or(0);
            Measure::new(format!("faults/{name}"), count.into()).at_least(1.0)
        })
    }
}

fn name_of(harm: Harm, victim: Victim) -> String {
    let whom = match victim {
        Victim::Leader => "leader",
        Victim::Follower => "follower",
        Victim::Worker => "worker",
        Victim::WorkerPastGrace => "worker-past-grace",
    };
    format!("{}-{whom}", if harm == Harm::Kill { "kill" } else { "partition" })
}
