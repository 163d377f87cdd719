//! What a sandbox costs to keep, to pause, to fork and to fill, on real VMs.

pub mod baseline;
mod memory;
mod saving;
mod transfer;

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use mayfly_client::{Client, Event, Input};
use mayfly_proto::id::SandboxId;
use mayfly_proto::types::{Command, Spec, Stream};

use crate::by_hand;
use crate::dev::{Dev, Driver};
use crate::heard::shell;
use crate::measure::Measure;
use crate::pools::{USUAL_POOL, until_warm};
use crate::samples::Samples;

const MAX_SAMPLES: usize = 5;
/// No more samples of a figure are begun after this, so a slow machine takes few.
const PATIENCE: Duration = Duration::from_secs(8);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    driver: Driver,
    /// Run one part alone
    #[arg(long)]
    only: Option<Part>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Part {
    /// Pauses, resumes and forks
    Saving,
    /// A file in and out
    Transfer,
    /// What an idle VM costs
    Memory,
}

pub fn run(args: &Args) -> Result<Vec<Measure>> {
    let emulate = args.driver.is_emulated();
    let wants = |part| args.only.is_none_or(|only| only == part);
    let channels = wants(Part::Transfer).then(|| by_hand::take(&["channel-baseline"], args.driver));
    let snapshot = wants(Part::Saving) && !emulate;
    let snapshot = snapshot.then(|| by_hand::take(&["snapshot-baseline"], args.driver));
    let (channels, full_snapshot_ms) = (channels.transpose()?, snapshot.transpose()?);
    // Room for eleven VMs, which touch little of their memory.
    let dev = Dev::start(args.driver, &["--cpus=8", "--memory=12G"])?;
    let prefix = &format!("sandboxes/{}", args.driver.name());
    crate::block_on(async {
        let client = Client::new(&dev.config)?;
        until_warm(&client, USUAL_POOL).await?;
        let mut measures = Vec::new();
        if wants(Part::Memory) {
            let name = format!("{prefix}/idle/private_mib");
            let idle = Measure::new(name, memory::of_idle_vm(&dev)?);
            measures.push(if emulate { idle } else { idle.at_most(8.0) });
        }
        if let Some(channels) = &channels {
            measures.extend(transfer::measure(prefix, &dev, &client, channels).await?);
        }
        if wants(Part::Saving) {
            measures.extend(saving::measure(prefix, &client, full_snapshot_ms).await?);
        }
        Ok(measures)
    })
}

/// The medians, in ms, of the times that each sample gives.
async fn medians<const N: usize>(
    mut sample: impl AsyncFnMut() -> Result<[Duration; N]>,
) -> Result<[f64; N]> {
    let (began, mut all) = (Instant::now(), Vec::new());
    while all.len() < MAX_SAMPLES && began.elapsed() < PATIENCE {
        all.push(sample().await?);
    }
    Ok(std::array::from_fn(|index| {
        Samples::from_iter(all.iter().map(|times| times[index])).percentile_ms(50.0)
    }))
}

async fn timed<T, E: Into<anyhow::Error>>(
    work: impl Future<Output = Result<T, E>>,
) -> Result<(T, Duration)> {
    let began = Instant::now();
    Ok((work.await.map_err(Into::into)?, began.elapsed()))
}

/// Fills memory with bytes that do not compress.
fn dirty(mib: u64) -> Command {
    shell(&format!("head -c {mib}M /dev/urandom >/dev/shm/dirt"))
}

async fn create(client: &Client, memory_mib: u64) -> Result<SandboxId> {
    let spec = Spec { memory_mib, ..Spec::default() };
    Ok(client.create_sandbox(spec, None, None).await?.id.parse()?)
}

/// Returns the size of its output files.
async fn exec(client: &Client, id: &SandboxId, command: Command, input: Input) -> Result<usize> {
    let (mut run, mut bytes) = (client.exec(id, command, input, None), 0);
    loop {
        match run.next().await? {
            Event::Output(Stream::FilesOut, data) => bytes += data.len(),
            Event::Output(..) => {}
            Event::Result(result) => {
                let exit = result.exit.unwrap_or_default();
                ensure!(exit.exit_code == Some(0), "a command has failed: {exit:?}");
                return Ok(bytes);
            }
        }
    }
}
