//! How fast three replicas take a batch from submission to results, and in how much memory.

use anyhow::Result;

use crate::cluster::{Cluster, REPLICAS};
use crate::measure::Measure;
use crate::work;

const TARGET_RATE: f64 = 50_000.0;
const MOST_GROWTH: f64 = 1.5;
const MEMORY_LIMIT_MIB: f64 = 512.0;

#[derive(clap::Args)]
pub struct Args {
    #[arg(long, default_value_t = 1_000_000)]
    pub tasks: u32,
    /// Simulated, with 64 slots each
    #[arg(long, default_value_t = 1000)]
    pub workers: usize,
}

pub async fn run(args: &Args) -> Result<Vec<Measure>> {
    let cluster = Cluster::start().await?;
    let workers = cluster.add_workers(None, "worker", args.workers, 0).await?;
    let client = cluster.client(0..REPLICAS)?;

    let rate = f64::from(args.tasks) / work::time_batch(&client, args.tasks).await?.as_secs_f64();

    // Connections' buffers reach their full size in the first of these, whatever the count of tasks.
    let (mut queued, mut after) = (0.0_f64, Vec::new());
    for _ in 0..2 {
        workers.tell("hold")?;
        let batch = work::create_batch(&client, args.tasks).await?;
        work::upload(&client, &batch).await?;
        queued = queued.max(cluster.memory_at_rest_mib().await?);
        workers.tell("go")?;
        work::collect(&client, &batch).await?;
        after.push(cluster.memory_at_rest_mib().await?);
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

/// What a task costs at this size, and with ten times the workers and ten times the tasks.
pub async fn scale(args: &Args) -> Result<Vec<Measure>> {
    let cost = async |times: u16| {
        let (cluster, tasks) = (Cluster::start().await?, args.tasks * u32::from(times));
        // A worker holds a descriptor for each replica, so one process might not be allowed them all.
        let mut processes = Vec::new();
        for part in 0..times {
            let name = format!("worker-{part}");
            processes.push(cluster.add_workers(None, &name, args.workers, 0).await?);
        }
        let took = work::time_batch(&cluster.client(0..REPLICAS)?, tasks).await?;
        anyhow::Ok((took.as_secs_f64() * 1e6 / f64::from(tasks), cluster.memory_mib("VmHWM")?))
    };
    let ((small_us, small_mib), (large_us, large_mib)) = (cost(1).await?, cost(10).await?);
    Ok(vec![
        Measure::new("scale/ten-times/per-task_us", large_us)
            .against(small_us)
            .at_most(small_us * MOST_GROWTH),
        Measure::new("scale/ten-times/replica-memory/peak_mib", large_mib).against(small_mib),
    ])
}
