//! How long the dashboard's calls take once a large batch has run.

use std::time::Instant;

use anyhow::{Result, ensure};
use mayfly_client::Config;
use serde_json::Value;

use crate::batches::Args;
use crate::cluster::{Cluster, REPLICAS};
use crate::measure::Measure;
use crate::work;

const ROUNDS: usize = 10;
const LIMIT_MS: f64 = 500.0;

pub async fn run(args: &Args) -> Result<Vec<Measure>> {
    let cluster = Cluster::start().await?;
    let _workers = cluster.add_workers(None, "worker", args.workers, 0).await?;
    let client = cluster.client(0..REPLICAS)?;
    let batch = work::run_batch(&client, args.tasks).await?;

    let Config { urls, key, .. } = cluster.config([0]);
    let http = reqwest::Client::builder().no_proxy().build()?;
    let (id, middle) = (&batch.id, args.tasks / 2);
    let mut measures = Vec::new();
    for (name, call) in [
        ("overview", "overview".into()),
        ("nodes", "nodes".into()),
        ("recent", "recent".into()),
        ("batch", format!("batch?id={id}")),
        ("page-of-results", format!("results?id={id}&from={middle}")),
        ("search-of-results", format!("results?id={id}&name=absent")),
        ("task", format!("task?id={id}-{middle}")),
        ("timeline", format!("events?id={id}-{middle}")),
    ] {
        let mut slowest_ms = 0.0_f64;
        for _ in 0..ROUNDS {
            let began = Instant::now();
            let answer = http.get(format!("{urls}/dashboard/api/{call}")).bearer_auth(&key).send();
            let answer = answer.await?;
            let (status, body) = (answer.status(), answer.json::<Value>().await?);
            ensure!(status.is_success(), "{call} failed: {body}");
            slowest_ms = slowest_ms.max(began.elapsed().as_secs_f64() * 1000.0);
        }
        let measure = Measure::new(format!("dashboard/{name}/slowest_ms"), slowest_ms);
        measures.push(measure.at_most(LIMIT_MS));
    }
    Ok(measures)
}
