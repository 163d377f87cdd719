//! Ten times the work that a fleet can run, and then readers that stall and vanish. It fails unless
//! every submission is either refused as too much, or gets its one, right result.

use std::time::Duration;

use anyhow::{Result, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use mayfly_client::Error;
use tonic::Code;

use crate::cluster::{Cluster, REPLICAS};
use crate::measure::Measure;
use crate::open_loop::open_loop;
use crate::samples::Samples;
use crate::simulated::SLOTS;
use crate::work;

const WORKERS: u32 = 4;
const TASK_MS: u32 = 500;
const EXCESS: u32 = 10;
const CHECKS_AT_ONCE: usize = 256;
/// Their results are many times what a connection's buffers hold.
const BATCH_TASKS: u32 = 400_000;

#[derive(clap::Args)]
pub struct Args {
    /// By default, long enough to fill the tenant's queue
    #[arg(long, default_value_t = 30, value_parser = clap::value_parser!(u32).range(1..=3600))]
    seconds: u32,
    /// Each has a connection of its own
    #[arg(long, default_value_t = 100, value_parser = clap::value_parser!(u16).range(1..))]
    readers: u16,
}

pub async fn run(args: &Args) -> Result<Vec<Measure>> {
    let cluster = Cluster::start().await?;
    let _slow = cluster.add_workers(None, "slow", WORKERS as usize, TASK_MS.into()).await?;
    let (client, elections) = (cluster.client(0..REPLICAS)?, cluster.elections()?);
    let rate = EXCESS * WORKERS * SLOTS * 1000 / TASK_MS;

    let (mut answers, mut accepted, mut refused, mut failure) =
        (Samples::default(), Vec::new(), 0, None);
    let submit = async |number| {
        let began = std::time::Instant::now();
        (work::submit(&client, u64::from(number)).await, number, began.elapsed())
    };
    let record = |late, (answer, number, took): (Result<String>, u32, Duration)| {
        answers.add(late + took);
        match answer {
            Ok(id) => accepted.push((number, id)),
            Err(error) if is_too_much(&error) => refused += 1,
            Err(error) => failure = Some(error),
        }
    };
    open_loop(rate * args.seconds, Duration::from_secs(1) / rate, submit, record).await;
    failure.map_or(Ok(()), Err)?;
    let peak = cluster.memory_mib("VmHWM")?;

    // So that the queue need not take ten times as long to empty.
    let _quick = cluster.add_workers(None, "quick", 100, 0).await?;
    let check = async |(number, id): &(u32, String)| {
        work::check((*number).into(), client.await_task(id).await?)
    };
    stream::iter(&accepted).map(Ok).try_for_each_concurrent(CHECKS_AT_ONCE, &check).await?;

    let mut measures = vec![
        Measure::new("overload/offered/submits_per_s", rate.into()),
        Measure::new("overload/accepted_tasks", accepted.len() as f64),
        Measure::new("overload/refused_tasks", refused.into()),
        Measure::new("overload/replica-memory/peak_mib", peak),
    ];
    measures.extend([50.0, 99.0].map(|at| Measure::percentile("overload/answer", &answers, at)));
    measures.push(Measure::slowest("overload/answer", &answers));
    measures.extend(stall(&cluster, args.readers).await?);
    let elections = cluster.elections()? - elections;
    measures.push(Measure::new("overload/elections", elections as f64).at_most(0.0));
    Ok(measures)
}

fn is_too_much(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(Error::Refused { code: Code::ResourceExhausted, .. }))
}

async fn stall(cluster: &Cluster, count: u16) -> Result<[Measure; 2]> {
    let client = cluster.client(0..REPLICAS)?;
    let batch = work::run_batch(&client, BATCH_TASKS).await?;
    let (leader, before) = (cluster.leader().await?, cluster.memory_at_rest_mib().await?);
    let mut readers = Vec::new();
    for _ in 0..count {
        let mut reader = cluster.client([leader])?.batch_results(&batch.id, 0, false);
        ensure!(reader.next().await?.is_some(), "a reader got no page");
        readers.push(reader);
    }
    let stalled = cluster.memory_at_rest_mib().await?;
    drop(readers);
    let after = cluster.memory_at_rest_mib().await?;
    Ok([
        Measure::new("overload/stalled-reader/each_mib", (stalled - before) / f64::from(count)),
        Measure::new("overload/readers-gone/replica-memory_mib", after).against(before),
    ])
}
