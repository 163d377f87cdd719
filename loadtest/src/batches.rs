//! How fast three replicas take a batch from submission to results, and in how much memory.

use std::time::{Duration, Instant};

use anyhow::Result;

use crate::cluster::{Cluster, REPLICAS};
use crate::measure::Measure;
use crate::work;

const TARGET_RATE: f64 = 35_000.0;
const MEMORY_LIMIT_MIB: f64 = 512.0;

#[derive(clap::Args)]
pub struct Args {
    #[arg(long, default_value_t = 1_000_000)]
    tasks: u32,
    /// Simulated, with 64 slots each
    #[arg(long, default_value_t = 1000)]
    workers: usize,
}

pub async fn run(args: &Args) -> Result<Vec<Measure>> {
    let cluster = Cluster::start(Vec::new()).await?;
    let workers = cluster.add_workers(None, "worker", args.workers, 0).await?;
    let client = cluster.client(0..REPLICAS)?;

    let began = Instant::now();
    let batch = work::create_batch(&client, args.tasks).await?;
    tokio::try_join!(work::upload(&client, &batch), work::collect(&client, &batch))?;
    let rate = f64::from(args.tasks) / began.elapsed().as_secs_f64();

    // Connections' buffers reach their full size in the first of these, whatever the count of tasks.
    let (mut queued, mut after) = (0.0_f64, Vec::new());
    for _ in 0..2 {
        workers.tell("hold")?;
        let batch = work::create_batch(&client, args.tasks).await?;
        work::upload(&client, &batch).await?;
        queued = queued.max(at_rest(&cluster).await?);
        workers.tell("go")?;
        work::collect(&client, &batch).await?;
        after.push(at_rest(&cluster).await?);
    }

    Ok(vec![
        Measure::new("batch/submit-to-result/tasks_per_s", rate).at_least(TARGET_RATE),
        Measure::new("batch/replica-memory/all-queued_mib", queued).at_most(MEMORY_LIMIT_MIB),
        Measure::new("batch/replica-memory/peak_mib", cluster.memory_mib("VmHWM")?)
            .at_most(MEMORY_LIMIT_MIB),
        Measure::new("batch/replica-memory/after-three-vs-two_mib", after[1])
            .against(after[0])
            .at_most(after[0] * 1.1),
    ])
}

async fn at_rest(cluster: &Cluster) -> Result<f64> {
    tokio::time::sleep(Duration::from_secs(3)).await;
    cluster.memory_mib("VmRSS")
}
