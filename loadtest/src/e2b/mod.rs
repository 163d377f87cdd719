//! A new sandbox and its first command, through E2B's API and through gRPC, out of a warm pool.
//!
//! The command's run varies by more than the target under emulation, so the figure that is judged
//! leaves it out, as the guest's agent timed it. All else counts, the agent's own work included.

mod api;

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use mayfly_client::{Client, Input};
use mayfly_proto::id::SandboxId;
use mayfly_proto::types::{Command, Profile, Spec};

pub use self::api::Api;
use crate::dev::{Dev, Driver};
use crate::heard::Heard;
use crate::measure::Measure;
use crate::pools::{USUAL_POOL, until_warm};
use crate::samples::Samples;
use crate::timed::ECHO;

const MOST_ADDED_MS: f64 = 2.0;
const WARM_UP: usize = 2;
const LIFETIME: Duration = Duration::from_secs(300);

#[derive(clap::Args)]
pub struct Args {
    /// Through each API
    #[arg(long, default_value_t = 100, value_parser = clap::value_parser!(u16).range(1..))]
    samples: u16,
    #[command(flatten)]
    driver: Driver,
}

struct Sample {
    create: Duration,
    whole: Duration,
    /// The part of `whole` for which the command's process ran.
    running: Duration,
}

pub fn run(args: &Args) -> Result<Vec<Measure>> {
    // One VM of the default kind, and one of the root profile once that has been asked for.
    let dev = Dev::start(args.driver, &["--pool=1"])?;
    let mut samples: [Vec<Sample>; 2] = Default::default();
    crate::block_on(async {
        let (client, api) = (Client::new(&dev.config)?, Api::new(&dev.config)?);
        let first = client.create_sandbox(spec(), None, None).await?;
        client.kill_sandbox(&first.id.parse()?).await?;
        for round in 0..usize::from(args.samples) + WARM_UP {
            // Neither always follows the other.
            for which in [round % 2, 1 - round % 2] {
                until_warm(&client, USUAL_POOL).await?;
                let began = Instant::now();
                let (id, create) = match which {
                    0 => through_e2b(&api, began).await?,
                    _ => through_grpc(&client, began).await?,
                };
                let whole = began.elapsed();
                let running = run_time(&client, &id).await?;
                let ended = client.kill_sandbox(&id).await?;
                ensure!(
                    ended.spec == first.spec,
                    "the two APIs made different VMs: {:?}",
                    ended.spec
                );
                samples[which].push(Sample { create, whole, running });
            }
        }
        anyhow::Ok(())
    })?;

    let prefix = format!("e2b/{}", args.driver.name());
    let [e2b, grpc] = samples.each_ref().map(|samples| &samples[WARM_UP..]);
    let compare = |name: &str, part: fn(&Sample) -> Duration| {
        let [own, baseline] =
            [e2b, grpc].map(|all| Samples::from_iter(all.iter().map(part)).percentile_ms(50.0));
        Measure::new(format!("{prefix}/{name}/p50_ms"), own).against(baseline)
    };
    let outside = |sample: &Sample| sample.whole.saturating_sub(sample.running);
    let added = e2b
        .iter()
        .zip(grpc)
        .map(|(e2b, grpc)| (outside(e2b).as_secs_f64() - outside(grpc).as_secs_f64()) * 1000.0);
    let (added, margin) = median_and_margin(added.collect());
    Ok(vec![
        compare("create", |sample| sample.create),
        compare("create-and-command", |sample| sample.whole),
        compare("less-the-commands-run", outside),
        Measure::new(format!("{prefix}/added/p50_ms"), added).at_most(MOST_ADDED_MS),
        Measure::new(format!("{prefix}/added/margin-of-error_ms"), margin),
    ])
}

/// The margin is half the width of the median's 95% interval, which goes by rank alone.
fn median_and_margin(mut values: Vec<f64>) -> (f64, f64) {
    values.sort_by(f64::total_cmp);
    let (middle, reach) = (values.len() / 2, values.len().isqrt());
    let (low, high) = (middle.saturating_sub(reach), (middle + reach).min(values.len() - 1));
    (values[middle], (values[high] - values[low]) / 2.0)
}

fn spec() -> Spec {
    Spec { profile: Profile::Root.into(), ..Spec::default() }
}

async fn run_time(client: &Client, id: &SandboxId) -> Result<Duration> {
    let commands = client.list_commands(id).await?;
    let echo = commands.into_iter().find(|command| command.argv == ECHO.argv);
    let exit =
        echo.and_then(|command| command.exit).context("the command is not listed as ended")?;
    ensure!(exit.exit_code == Some(0), "the command has failed: {exit:?}");
    Ok(Duration::from_micros(exit.run_us))
}

/// Returns once the command has ended, with how long the sandbox took to make.
async fn through_e2b(api: &Api, began: Instant) -> Result<(SandboxId, Duration)> {
    let (sandbox, create) = (api.create().await?, began.elapsed());
    sandbox.run(&ECHO).await?;
    Ok((sandbox.id, create))
}

async fn through_grpc(client: &Client, began: Instant) -> Result<(SandboxId, Duration)> {
    let id = client.create_sandbox(spec(), Some(LIFETIME), None).await?.id.parse()?;
    let create = began.elapsed();
    // As the user, and in the folder, that E2B's API takes by default.
    let command = Command { user: "user".into(), from_home: true, ..ECHO.command() };
    let heard = Heard::from_stream(client.exec(&id, command, Input::default(), None)).await?;
    heard.require_printed(&ECHO.stdout)?;
    Ok((id, create))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn outliers_move_neither_the_median_nor_its_margin() {
        let values = (0..100).map(|rank| if rank < 80 { f64::from(rank) } else { 1e6 });
        assert_eq!(median_and_margin(values.rev().collect()), (50.0, 10.0));
        assert_eq!(median_and_margin(vec![3.0]), (3.0, 0.0));
    }
}
