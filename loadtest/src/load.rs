//! Open-loop load on real VMs, on this machine or on a fleet that already runs.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use mayfly_client::{Client, Config};
use mayfly_proto::types::{Command, Inputs, Spec};

use crate::dev::{Dev, Driver};
use crate::heard::{Heard, stored};
use crate::measure::Measure;
use crate::open_loop::open_loop;
use crate::pools::{USUAL_POOL, until_warm};
use crate::python::{Python, Runner};
use crate::samples::Samples;
use crate::timed::{ECHO, Job, Timed, breakdown};
use crate::{e2b, work};

const SHOWN_FAILURES: usize = 5;

#[derive(clap::Args)]
pub struct Args {
    /// Load the fleet at MAYFLY_URL with MAYFLY_API_KEY, and start none here
    #[arg(long, conflicts_with = "emulate")]
    fleet: bool,
    /// Tasks a second, through one interface after another
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    rate: u32,
    /// For each interface
    #[arg(long, default_value_t = 30, value_parser = clap::value_parser!(u32).range(1..=3600))]
    seconds: u32,
    #[arg(long, value_delimiter = ',', default_value = "run,submit,cli,e2b")]
    through: Vec<Interface>,
    /// Have each task copy this many KiB from stdin to stdout
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..=8192))]
    copy_kib: Option<u16>,
    #[command(flatten)]
    driver: Driver,
    #[command(flatten)]
    python: Python,
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
enum Interface {
    /// A streamed task over gRPC
    Run,
    /// A task that is submitted over gRPC, and awaited
    Submit,
    /// `mayfly run`, a process for each task
    Cli,
    /// A sandbox and one command through E2B's API, which takes the `root` grant
    E2b,
    /// `run` of one `AsyncClient` of the Python client
    Python,
}

struct Target {
    config: Config,
    client: Client,
    e2b: e2b::Api,
    python: Option<Runner>,
    copy_kib: Option<u16>,
}

pub fn run(args: &Args) -> Result<Vec<Measure>> {
    let dev = (!args.fleet).then(|| Dev::start(args.driver, &["--schedulers=3"])).transpose()?;
    let config = match &dev {
        Some(dev) => dev.config.clone(),
        None => Config::from_env()?.context("--fleet needs MAYFLY_URL and MAYFLY_API_KEY")?,
    };
    crate::block_on(async {
        let (client, e2b) = (Client::new(&config)?, e2b::Api::new(&config)?);
        let mut python = None;
        if args.through.contains(&Interface::Python) {
            python = Some(
                Runner::start(&args.python.program()?, &config, job(args.copy_kib).argv).await?,
            );
        }
        let (target, mut measures) =
            (Target { config, client, e2b, python, copy_kib: args.copy_kib }, Vec::new());
        // The label comes from the fleet, since it need not be this machine.
        let first = ECHO.through_api(&target.client, &Spec::default()).await?;
        let driver = Driver::name_of(first.result.isolation());
        for &interface in &args.through {
            target.send(interface).await.context("the first task has failed")?;
            if dev.is_some() {
                until_warm(&target.client, USUAL_POOL).await?;
            }
            let name = format!("load/{driver}/{interface:?}").to_lowercase();
            measures.extend(target.load(args, interface, &name).await?);
        }
        Ok(measures)
    })
}

/// Each has new input, since the fleet stores equal blobs only once.
fn job(copy_kib: Option<u16>) -> Job {
    copy_kib.map_or(ECHO, |kib| Job::copying(work::noise(rand::random(), usize::from(kib) << 10)))
}

impl Target {
    async fn load(&self, args: &Args, interface: Interface, name: &str) -> Result<Vec<Measure>> {
        let (mut latency, mut details, mut failed) = (Samples::default(), Vec::new(), 0);
        let (count, began) = (args.rate * args.seconds, Instant::now());
        let record = |late, outcome| match outcome {
            Ok((whole, timed)) => {
                latency.add(late + whole);
                details.extend::<Option<Timed>>(timed);
            }
            Err(error) => {
                failed += 1;
                if failed <= SHOWN_FAILURES {
                    eprintln!("{name}: {error:#}");
                }
            }
        };
        let gap = Duration::from_secs(1) / args.rate;
        open_loop(count, gap, async |_| self.send(interface).await, record).await;
        ensure!(failed < count as usize, "every task has failed");
        let seconds = began.elapsed().as_secs_f64().max(args.seconds.into());

        let figure = |what: &str, value| Measure::new(format!("{name}/{what}"), value);
        let mut measures = vec![
            figure("tasks_per_s", (f64::from(count) - failed as f64) / seconds)
                .against(args.rate.into()),
            figure("failed_tasks", failed as f64).at_most(0.0),
        ];
        measures.extend([50.0, 99.0, 99.9].map(|at| Measure::percentile(name, &latency, at)));
        measures.push(Measure::slowest(name, &latency));
        if !details.is_empty() {
            let cold = details.iter().filter(|one| !one.result.warm).count();
            measures.push(figure("cold_tasks", cold as f64));
            measures.extend(breakdown(name, &details));
        }
        Ok(measures)
    }

    /// The time to the result, and the fleet's own account of it where the interface gives one.
    async fn send(&self, interface: Interface) -> Result<(Duration, Option<Timed>)> {
        let Self { config, client, e2b, python, copy_kib } = self;
        let (job, began) = (&job(*copy_kib), Instant::now());
        let timed = match interface {
            Interface::Run => job.through_api(client, &Spec::default()).await?,
            Interface::Submit => {
                let inputs =
                    Inputs { stdin: stored(client, job.stdin.clone()).await?, ..Inputs::default() };
                let command = Command { max_output: job.stdout.len() as u64, ..job.command() };
                job.timed(began, Heard::from_submission(client, command, inputs).await?)?
            }
            Interface::Cli => return Ok((job.through_cli(config).await?.whole, None)),
            Interface::E2b => {
                let sandbox = e2b.create().await?;
                let (ran, whole) = (sandbox.run(job).await, began.elapsed());
                client.kill_sandbox(&sandbox.id).await?;
                return ran.map(|()| (whole, None));
            }
            Interface::Python => {
                python.as_ref().expect("it was asked for").run(job).await?;
                return Ok((began.elapsed(), None));
            }
        };
        Ok((timed.times.whole, Some(timed)))
    }
}
