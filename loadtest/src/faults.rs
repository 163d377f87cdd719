//! Real processes, each in a network namespace of its own, that are killed, frozen and cut off while
//! a batch and a stream of single tasks run. It fails unless every task gets its one, right result.

use std::cell::{Cell, RefCell};
use std::time::{Duration, Instant};

use anyhow::Result;
use futures_util::future::try_join_all;
use mayfly_client::Client;
use rustix::process::Signal;
use tokio::time::sleep;

use crate::cluster::{Cluster, REPLICAS};
use crate::measure::Measure;
use crate::network::Host;
use crate::process::Process;
use crate::samples::Samples;
use crate::work;

const TARGET_MS: f64 = 1000.0;
const TASK_MS: u64 = 20;
const WORKERS: usize = 4;
const WORKER_GRACE: Duration = Duration::from_secs(4);
const BATCH_TASKS: u32 = 20_000;
/// Long enough for a new leader to be at work before the old one comes back.
const FAULT_TIME: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct Args {
    /// Of each fault
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u8).range(1..))]
    rounds: u8,
}

#[derive(Clone, Copy)]
enum Fault {
    KillLeader,
    FreezeLeader,
    PartitionLeader,
    RestartAll,
    KillWorkers,
}

struct Trial {
    cluster: Cluster,
    worker_host: Host,
    doomed_workers: Option<Process>,
}

pub async fn run(args: &Args) -> Result<Vec<Measure>> {
    let hosts = (0..).take(REPLICAS).map(Host::new).collect::<Result<_>>()?;
    let (cluster, worker_host) = (Cluster::start_apart(hosts, WORKER_GRACE).await?, Host::new(9)?);
    let _workers = cluster.add_workers(Some(&worker_host), "steady", WORKERS, TASK_MS).await?;
    let mut trial = Trial { cluster, worker_host, doomed_workers: None };
    let mut measures = Vec::new();
    for (fault, name) in [
        (Fault::KillLeader, "kill-leader"),
        (Fault::FreezeLeader, "freeze-leader"),
        (Fault::PartitionLeader, "partition-leader"),
        (Fault::RestartAll, "restart-all"),
        (Fault::KillWorkers, "kill-workers"),
    ] {
        let mut outages = Samples::default();
        for round in 0..args.rounds {
            outages.add(trial.round(fault, round).await?);
        }
        let worst =
            Measure::new(format!("faults/{name}/longest-outage_ms"), outages.percentile_ms(100.0));
        let is_of_the_leader = !matches!(fault, Fault::RestartAll | Fault::KillWorkers);
        measures.push(if is_of_the_leader { worst.at_most(TARGET_MS) } else { worst });
    }
    Ok(measures)
}

impl Trial {
    /// Returns the time from the fault to the first result of a task that was submitted after it.
    async fn round(&mut self, fault: Fault, round: u8) -> Result<Duration> {
        self.cluster.until_whole().await?;
        if matches!(fault, Fault::KillWorkers) {
            let name = format!("doomed-{round}");
            self.doomed_workers = Some(
                self.cluster.add_workers(Some(&self.worker_host), &name, WORKERS, TASK_MS).await?,
            );
        }
        let leader = self.cluster.leader().await?;
        // One caller starts at each replica, and the batch at the leader.
        let from =
            |first: usize| self.cluster.client((0..REPLICAS).map(|step| (first + step) % REPLICAS));
        let (callers, client) =
            ((0..REPLICAS).map(from).collect::<Result<Vec<_>>>()?, from(leader)?);
        let batch = work::create_batch(&client, BATCH_TASKS).await?;
        let (served, count) = (RefCell::new(Vec::new()), Cell::new(0));
        let Self { cluster, doomed_workers, .. } = self;

        let call = async |client: &Client| {
            let number = count.replace(count.get() + 1);
            let began = Instant::now();
            work::check(number, client.await_task(&work::submit(client, number).await?).await?)?;
            served.borrow_mut().push((began, Instant::now()));
            anyhow::Ok(())
        };
        // Calls begin on a schedule, so that one that is stuck does not hide the recovery.
        let calls = async |client| {
            let calls = (0..120).map(async |turn| {
                sleep(turn * Duration::from_millis(25)).await;
                call(client).await
            });
            try_join_all(calls).await
        };
        let strike = async {
            sleep(Duration::from_millis(400)).await;
            inflict(fault, cluster, leader, doomed_workers).await
        };
        let (struck, ..) = tokio::try_join!(
            strike,
            try_join_all(callers.iter().map(&calls)),
            work::upload(&client, &batch),
            work::collect(&client, &batch)
        )?;
        let first_served = served
            .borrow()
            .iter()
            .filter(|(began, _)| *began > struck)
            .map(|(_, ended)| *ended)
            .min();
        Ok(first_served.expect("calls go on after the fault") - struck)
    }
}

/// Returns when the fault began.
async fn inflict(
    fault: Fault,
    cluster: &mut Cluster,
    leader: usize,
    doomed_workers: &mut Option<Process>,
) -> Result<Instant> {
    let signal = |cluster: &Cluster, signal| {
        cluster.replicas[leader].as_ref().expect("it is up").signal(signal)
    };
    // This blocks, so no call begins between here and the fault.
    let began = Instant::now();
    match fault {
        Fault::KillLeader => cluster.kill_for(leader, FAULT_TIME).await?,
        Fault::FreezeLeader => {
            signal(cluster, Signal::STOP)?;
            sleep(FAULT_TIME).await;
            signal(cluster, Signal::CONT)?;
        }
        Fault::PartitionLeader => cluster.hosts[leader].partition_for(FAULT_TIME).await?,
        Fault::RestartAll => {
            cluster.replicas.fill_with(|| None);
            (0..REPLICAS).try_for_each(|replica| cluster.start_replica(replica, None))?;
        }
        Fault::KillWorkers => *doomed_workers = None,
    }
    Ok(began)
}
