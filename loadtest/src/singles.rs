//! How many single tasks three replicas accept each second, against etcd's rate of writes.

use std::cell::Cell;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures_util::future::try_join_all;
use mayfly_client::Client;

use crate::cluster::Cluster;
use crate::etcd::Etcd;
use crate::measure::Measure;
use crate::work;

const LEAST_SPEED_UP: f64 = 3.0;
const CONNECTIONS: usize = 16;

#[derive(clap::Args)]
pub struct Args {
    /// Each has one request in flight
    #[arg(long, default_value_t = 256)]
    clients: usize,
    #[arg(long, default_value_t = 10)]
    seconds: u64,
    /// Simulated, with 64 slots each
    #[arg(long, default_value_t = 1000)]
    workers: usize,
}

pub async fn run(args: &Args) -> Result<Vec<Measure>> {
    let streamed =
        mayfly(args, async |client, number| work::submit(client, number).await.map(drop)).await?;
    let streamed = Measure::new("singles/client-library/submits_per_s", streamed);
    let by_call = Measure::new(
        "singles/one-call-each/submits_per_s",
        mayfly(args, work::submit_by_call).await?,
    );
    let Some(etcd) = Etcd::start().await? else {
        eprintln!("etcd is not on PATH, so single submits have no baseline");
        return Ok(vec![streamed, by_call]);
    };
    let connections = try_join_all((0..CONNECTIONS).map(|_| etcd.connect_to_leader())).await?;
    let put = async |client: usize, number| {
        connections[client % CONNECTIONS].put(number, work::input(number)).await
    };
    let theirs = rate(args, put).await?;
    Ok([streamed, by_call]
        .map(|ours| ours.against(theirs).at_least(LEAST_SPEED_UP * theirs))
        .into())
}

/// The tasks are also placed, run and finished meanwhile.
async fn mayfly(args: &Args, submit: impl AsyncFn(&Client, u64) -> Result<()>) -> Result<f64> {
    let cluster = Cluster::start().await?;
    let _workers = cluster.add_workers(None, "worker", args.workers, 0).await?;
    let leader = cluster.leader().await?;
    let connections =
        (0..CONNECTIONS).map(|_| cluster.client([leader])).collect::<Result<Vec<_>>>()?;
    let rate =
        rate(args, async |client, number| submit(&connections[client % CONNECTIONS], number).await)
            .await?;
    let backlog = connections[0].list_sandboxes().await?.len();
    ensure!(
        backlog <= 4 * args.clients,
        "tasks were accepted faster than they ran: {backlog} are left"
    );
    Ok(rate)
}

async fn rate(args: &Args, write: impl AsyncFn(usize, u64) -> Result<()>) -> Result<f64> {
    let (began, count) = (Instant::now(), Cell::new(0));
    let keep_writing = async |client| {
        while began.elapsed() < Duration::from_secs(args.seconds) {
            write(client, count.replace(count.get() + 1)).await?;
        }
        anyhow::Ok(())
    };
    try_join_all((0..args.clients).map(&keep_writing)).await?;
    Ok(count.get() as f64 / began.elapsed().as_secs_f64())
}
