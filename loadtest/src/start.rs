//! From a request to the first output of `echo`, out of a warm pool.

use std::io::Read;
use std::process::{Command as Process, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use mayfly_client::{Client, Config, Event, Input};
use mayfly_proto::types::{Command, Spec};
use mayfly_worker::host;
use tokio::time::sleep;

use crate::by_hand::ByHand;
use crate::dev::Dev;
use crate::measure::{Measure, Samples};

pub const ECHO: [&str; 2] = ["echo", "hi"];
/// Lets the last sample's clean-up finish, so that no sample pays for another.
pub const SETTLE: Duration = Duration::from_millis(150);
const POOL: u32 = 2;
const WARM_UP: usize = 2;

#[derive(clap::Args)]
pub struct Args {
    /// Of each figure
    #[arg(long, default_value_t = 100, value_parser = clap::value_parser!(u16).range(1..))]
    samples: u16,
    /// Use QEMU even where KVM is usable
    #[arg(long)]
    emulate: bool,
}

pub fn run(args: &Args) -> Result<Vec<Measure>> {
    let emulate = args.emulate || host::kvm_problem().is_some();
    let dev = Dev::start(if emulate { &["--emulate"] } else { &[] })?;
    let mut by_hand = ByHand::start(emulate)?;
    let [mut api, mut cli, mut from_snapshot, mut straight]: [Samples; 4] = Default::default();
    crate::block_on(async {
        let client = Client::new(&dev.config)?;
        for _ in 0..usize::from(args.samples) + WARM_UP {
            until_warm(&client).await?;
            api.0.push(through_api(&client).await?);
            until_warm(&client).await?;
            cli.0.push(through_cli(&dev.config)?);
            until_warm(&client).await?;
            let sample = by_hand.sample()?;
            from_snapshot.0.push(sample.from_snapshot);
            straight.0.push(sample.straight);
        }
        anyhow::Ok(())
    })?;
    for samples in [&mut api, &mut cli, &mut from_snapshot, &mut straight] {
        samples.0.drain(..WARM_UP);
    }

    let driver = if emulate { "qemu" } else { "firecracker" };
    let mut measures = Vec::new();
    for percent in [50, 99] {
        let measure = |interface: &str, samples: &Samples, baseline: &str| {
            Measure::new(
                format!("start/{driver}/{interface}/vs-{baseline}/p{percent}_ms"),
                samples.percentile_ms(percent),
            )
        };
        let (by_hand, straight) =
            (from_snapshot.percentile_ms(percent), straight.percentile_ms(percent));
        measures.push(measure("api", &api, "by-hand").against(by_hand).at_most(by_hand / 5.0));
        measures.push(measure("cli", &cli, "by-hand").against(by_hand));
        let overhead = measure("api", &api, "running-vm").against(straight);
        measures.push(if emulate && percent == 50 {
            overhead.at_most(straight + 3.0)
        } else {
            overhead
        });
    }
    Ok(measures)
}

pub async fn until_warm(client: &Client) -> Result<()> {
    let mut full_for = 0;
    // Twice running, since the spare jail is made after the last VM.
    while full_for < 2 {
        sleep(SETTLE).await;
        let nodes = client.list_nodes().await?;
        let ready: u32 = nodes.iter().flat_map(|node| &node.pools).map(|pool| pool.ready).sum();
        full_for = if ready >= POOL { full_for + 1 } else { 0 };
    }
    sleep(SETTLE).await;
    Ok(())
}

async fn through_api(client: &Client) -> Result<Duration> {
    let command = Command { argv: ECHO.map(Into::into).into(), ..Command::default() };
    let began = Instant::now();
    let mut run = client.run(Spec::default(), command, Input::default(), None);
    let first = run.next().await?;
    let took = began.elapsed();
    match (first, run.next().await?) {
        (Event::Output(_, output), Event::Result(result)) if output == "hi\n" && result.warm => {
            Ok(took)
        }
        events => bail!("a sample went wrong: {events:?}"),
    }
}

/// This includes starting the process and connecting.
fn through_cli(config: &Config) -> Result<Duration> {
    let mut command = Process::new(crate::mayfly()?);
    command
        .args(["run", "--"])
        .args(ECHO)
        .envs([("MAYFLY_URL", &config.urls), ("MAYFLY_API_KEY", &config.key)]);
    let began = Instant::now();
    let mut process = command.stdin(Stdio::null()).stdout(Stdio::piped()).spawn()?;
    process.stdout.as_mut().context("it is piped")?.read_exact(&mut [0])?;
    let took = began.elapsed();
    ensure!(process.wait()?.success(), "`mayfly run` failed");
    Ok(took)
}
