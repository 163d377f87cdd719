//! The Python client's `map` against the Rust client, on the same fleet and the same tasks.

mod runner;

use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};

pub use self::runner::Runner;
use crate::cluster::{Cluster, REPLICAS};
use crate::measure::Measure;
use crate::process::{client_of, printed};
use crate::samples::Samples;
use crate::{network, work};

const TARGET_RATE: f64 = 10_000.0;
const ROUNDS: usize = 3;
const KINDS: [&str; 2] = ["sync", "async"];

#[derive(clap::Args)]
pub struct Args {
    #[arg(long, default_value_t = 200_000)]
    tasks: u32,
    /// Simulated, with 64 slots each
    #[arg(long, default_value_t = 1000)]
    workers: usize,
    #[command(flatten)]
    python: Python,
}

#[derive(clap::Args)]
pub struct Python {
    /// A Python that has the client [default: the one that `python/check --install` gives it to]
    #[arg(long, value_name = "PROGRAM")]
    python: Option<PathBuf>,
}

impl Python {
    pub fn program(&self) -> Result<PathBuf> {
        self.python.clone().map_or_else(|| install().map(Into::into), Ok)
    }
}

/// `words` are the arguments that name this suite.
pub fn run(args: &Args, words: &[String]) -> Result<Vec<Measure>> {
    // Nothing can be fetched from inside.
    let installed =
        if args.python.python.is_none() { vec!["--python".into(), install()?] } else { Vec::new() };
    network::isolated(&[words, &installed].concat(), || crate::block_on(measure(args)))
}

fn install() -> Result<String> {
    let mut check = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../python/check"));
    printed(check.arg("--install"))
        .context("can't install the Python client; name a --python that has it")
}

async fn measure(args: &Args) -> Result<Vec<Measure>> {
    let cluster = Cluster::start().await?;
    let _workers = cluster.add_workers(None, "worker", args.workers, 0).await?;
    let (client, config) = (cluster.client(0..REPLICAS)?, cluster.config(0..REPLICAS));

    let (mut rust, mut python) = (Samples::default(), KINDS.map(|_| Samples::default()));
    for _ in 0..ROUNDS {
        rust.add(work::time_batch(&client, args.tasks).await?);
        for (kind, samples) in KINDS.iter().zip(&mut python) {
            let mut map = client_of(&config, args.python.program()?);
            map.args(["-Ic", include_str!("map.py"), kind, &args.tasks.to_string()]);
            // The Rust client's connections answer pings meanwhile.
            let seconds = tokio::task::spawn_blocking(move || printed(&mut map)).await??;
            samples.add(Duration::from_secs_f64(seconds.parse()?));
        }
    }

    let rate = |samples: &Samples| f64::from(args.tasks) * 1000.0 / samples.percentile_ms(50.0);
    let measures = KINDS.iter().zip(&python).flat_map(|(kind, samples)| {
        let (own, baseline) = (rate(samples), rate(&rust));
        [
            Measure::new(format!("python/{kind}-map/tasks_per_s"), own)
                .against(baseline)
                .at_least(TARGET_RATE),
            Measure::new(format!("python/{kind}-map/of-rust_percent"), 100.0 * own / baseline),
        ]
    });
    Ok(measures.collect())
}
