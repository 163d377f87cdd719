//! Start times under steady load before, during and after a rollout of the guest kernel, in the
//! middle of which the leader is killed.

use std::cell::Cell;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use mayfly_client::{Client, Config, Input};
use mayfly_proto::public::rollout::State;
use mayfly_proto::public::{Rollout, RolloutPlan, rollout_step};
use mayfly_proto::types::{Command, Spec};
use tokio::time::{interval, sleep};

use crate::dev::{Dev, Driver};
use crate::heard::Heard;
use crate::measure::Measure;
use crate::pools::{SETTLE, until_warm};
use crate::process::{client_of, printed};
use crate::samples::Samples;

const PHASES: [&str; 3] = ["before", "during", "after"];
/// Two for each of the two workers.
const WARM_VMS: u32 = 4;

#[derive(clap::Args)]
pub struct Args {
    /// A Debian package of another kernel than the one that workers come with
    #[arg(value_name = "FILE.deb")]
    package: PathBuf,
    /// Before the rollout, and again after it
    #[arg(long, default_value_t = 100, value_parser = clap::value_parser!(u32).range(1..))]
    samples: u32,
    /// Between tasks, whether or not the last has ended
    #[arg(long, default_value_t = 1000, value_parser = clap::value_parser!(u64).range(1..))]
    interval_ms: u64,
}

struct Sample {
    phase: usize,
    took: Duration,
    /// `None` if the task failed.
    kernel: Option<String>,
    was_warm: bool,
}

pub fn run(args: &Args) -> Result<Vec<Measure>> {
    let dev = Dev::start(Driver::default(), &["--schedulers", "3", "--workers", "2"])?;
    let version = add_kernel(&dev.config, &args.package)?;
    let samples = crate::block_on(load(&dev, args, &version))?;
    let driver = Driver::default().name();
    let (mut measures, mut baseline) = (Vec::new(), None);
    for (phase, name) in PHASES.into_iter().enumerate() {
        let own = || samples.iter().filter(move |sample| sample.phase == phase);
        let is_right = |sample: &Sample| {
            sample
                .kernel
                .as_ref()
                .is_some_and(|kernel| name == "during" || (*kernel == version) == (name == "after"))
        };
        let measure =
            |what: &str, value| Measure::new(format!("rollout/{driver}/{name}/{what}"), value);
        let times = Samples::from_iter(own().map(|sample| sample.took));
        let figures = [50.0, 99.0].map(|percent| times.percentile_ms(percent));
        let before = *baseline.get_or_insert(figures);
        measures.extend([
            measure("tasks", own().count() as f64),
            measure("failed_tasks", own().filter(|sample| !is_right(sample)).count() as f64)
                .at_most(0.0),
            measure("cold_tasks", own().filter(|sample| !sample.was_warm).count() as f64)
                .at_most(0.0),
            measure("p50_ms", figures[0]).against(before[0]),
            measure("p99_ms", figures[1]).against(before[1]),
        ]);
    }
    Ok(measures)
}

async fn load(dev: &Dev, args: &Args, version: &str) -> Result<Vec<Sample>> {
    let (client, gap, phase) =
        (&Client::new(&dev.config)?, Duration::from_millis(args.interval_ms), Cell::new(0));
    until_warm(client, WARM_VMS).await?;
    let mut story = std::pin::pin!(async {
        sleep(gap * args.samples).await;
        phase.set(1);
        roll_and_kill_leader(dev, client, version).await?;
        phase.set(2);
        sleep(gap * args.samples).await;
        anyhow::Ok(())
    });
    let (mut ticks, mut running, mut samples) =
        (interval(gap), FuturesUnordered::new(), Vec::new());
    loop {
        tokio::select! {
            told = &mut story => break told?,
            _ = ticks.tick() => running.push(sample(client, phase.get())),
            Some(sample) = running.next() => samples.push(sample),
        }
    }
    samples.extend(running.collect::<Vec<_>>().await);
    Ok(samples)
}

/// Returns its version.
pub fn add_kernel(config: &Config, package: &Path) -> Result<String> {
    printed(client_of(config, crate::mayfly()?).args(["kernel", "add"]).arg(package))
}

/// Returns once it is done. `watch` is shown how it stands, again and again.
pub async fn roll(
    client: &Client,
    version: &str,
    mut watch: impl AsyncFnMut(&Rollout) -> Result<()>,
) -> Result<()> {
    let plan = RolloutPlan { version: version.into(), ..RolloutPlan::default() };
    let mut rollout = client.start_rollout(plan, Vec::new(), false).await?;
    while rollout.state() == State::Running {
        watch(&rollout).await?;
        sleep(SETTLE).await;
        rollout = client.get_rollout(&rollout.id).await?;
    }
    ensure!(rollout.state() == State::Done, "the rollout went wrong: {rollout:?}");
    Ok(())
}

async fn roll_and_kill_leader(dev: &Dev, client: &Client, version: &str) -> Result<()> {
    let mut has_killed = false;
    let kill_after_canary = async |rollout: &Rollout| {
        let mut states = rollout.steps.iter().map(|step| step.state());
        if !has_killed && states.any(|state| state == rollout_step::State::Done) {
            let nodes = client.list_nodes().await?;
            let leader = nodes.iter().find(|node| node.state == "leader");
            dev.kill(&leader.context("there is no leader")?.name)?;
            has_killed = true;
        }
        Ok(())
    };
    roll(client, version, kill_after_canary).await?;
    ensure!(has_killed, "the rollout was done before the leader could be killed");
    Ok(())
}

/// The time is to the first output.
async fn sample(client: &Client, phase: usize) -> Sample {
    let command = Command { argv: vec!["uname".into(), "-r".into()], ..Command::default() };
    let began = Instant::now();
    let heard =
        Heard::from_stream(client.run(Spec::default(), command, Input::default(), None)).await;
    let sample = heard.and_then(|heard| {
        heard.require_printed(format!("{}\n", heard.result.kernel).as_bytes())?;
        let took = heard.first_output.expect("it has printed") - began;
        Ok(Sample { phase, took, was_warm: heard.result.warm, kernel: Some(heard.result.kernel) })
    });
    sample.unwrap_or_else(|error| {
        eprintln!("{error:#}");
        Sample { phase, took: began.elapsed(), kernel: None, was_warm: false }
    })
}
