//! `mayfly dev`: a whole fleet on this machine.

mod embedded;
mod fleet;
mod host;
mod node;

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::value_parser;
use mayfly_client::Config;
use mayfly_proto::durable;
use mayfly_proto::id::RegionName;

pub use self::embedded::Embedded;
use self::fleet::{Fleet, Shape, region_dir};
use self::host::prepare_host;
use crate::daemon::upstream::UpstreamOptions;
use crate::{daemon, e2b, terminal, units};

#[derive(clap::Args)]
pub struct Args {
    /// The folder for the fleet's data, and for its `env` file
    #[arg(long, value_name = "FOLDER", default_value = ".mayfly")]
    dir: PathBuf,
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u8).range(1..=9))]
    schedulers: u8,
    #[arg(long, value_name = "N", default_value_t = 1)]
    workers: u8,
    /// Run these regions, each with that many schedulers and workers; the first is the home
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    regions: Vec<RegionName>,
    /// The fewest VMs that each worker keeps warm; 0 turns all pools off
    #[arg(long, value_name = "N", default_value_t = 2)]
    pool: usize,
    /// The CPUs that each worker offers [default: all]
    #[arg(long, value_name = "N")]
    cpus: Option<u32>,
    /// The memory that each worker offers [default: four fifths]
    #[arg(long, value_name = "SIZE", value_parser = units::mebibytes)]
    memory: Option<u64>,
    /// Run VMs in QEMU even where KVM is usable
    #[arg(long)]
    emulate: bool,
    /// How long a worker may be silent before its work is given up [default: 30s]
    #[arg(long, value_name = "DURATION")]
    worker_grace: Option<String>,
    /// Keep new blobs in s3://BUCKET[/PREFIX], with the usual AWS_ variables
    #[arg(long, value_name = "URL")]
    blob_store: Option<String>,
    /// Stop when stdin closes
    #[arg(long)]
    lifeline: bool,
    #[command(flatten)]
    upstream: UpstreamOptions,
}

pub async fn run(
    Args {
        dir,
        schedulers,
        workers,
        regions,
        pool,
        cpus,
        memory,
        emulate,
        worker_grace,
        blob_store,
        lifeline,
        upstream,
    }: Args,
) -> Result<ExitCode> {
    upstream.settings()?;
    let mut shape = Shape {
        schedulers: schedulers.into(),
        workers: workers.into(),
        pool,
        cpus,
        memory_mib: memory,
        emulate,
        worker_grace,
        blob_store,
        upstream,
    };
    let (mut fleet, env) = (Fleet::new(&dir)?, dir.join("env"));
    let lock = File::open(&dir)?;
    ensure!(lock.try_lock().is_ok(), "another `mayfly dev` is using {}", dir.display());
    // Its presence says that the fleet is ready.
    let _from_a_run_that_was_killed = fs::remove_file(&env);

    let stop = daemon::stop_requested(lifeline)?;
    let live = async {
        prepare_host(&mut shape).await?;
        let configs = match regions.as_slice() {
            [] => vec![fleet.start(&shape).await?],
            regions => fleet.start_regions(&shape, regions).await?,
        };
        for (region, config) in regions.iter().zip(&configs) {
            write_env(&region_dir(&dir, region).join("env"), config)?;
        }
        write_env(&env, &configs[0])?;
        let url = configs[0].urls.split(',').next().unwrap_or_default();
        terminal::complain(format_args!("the dashboard is at {url}/dashboard"));
        terminal::complain(format_args!(
            "the fleet is ready; in another shell, run: . {}",
            env.canonicalize()?.display()
        ));
        fleet.unless_a_node_fails(std::future::pending()).await
    };
    let outcome = tokio::select! {
        failed = live => failed,
        _ = stop => Ok(ExitCode::SUCCESS),
    };
    let _never_written = fs::remove_file(&env);
    fleet.stop().await;
    outcome
}

fn write_env(path: &Path, config: &Config) -> Result<()> {
    let (Config { urls, key, .. }, e2b) = (config, e2b::exports(config)?);
    durable::replace(path, format!("export MAYFLY_URL={urls}\nexport MAYFLY_API_KEY={key}\n{e2b}"))
}
