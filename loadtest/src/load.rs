//! Open-loop load on real VMs, on this machine or on a fleet that already runs.
//!
//! Requests go out on a schedule, and each is timed from when it was due. So a stall shows in every
//! request that it held up, and not only in the one that was in flight.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use mayfly_client::{Client, Config};
use mayfly_proto::public::NewTask;
use mayfly_proto::types::{Inputs, Spec};
use tokio::time::sleep_until;

use crate::dev::{Dev, Driver};
use crate::measure::Measure;
use crate::pools::{USUAL_POOL, until_warm};
use crate::samples::Samples;
use crate::timed::{ECHO, Job, Timed, Times, breakdown};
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
    /// Have each task copy this many KiB from stdin to stdout; only for `run` and `cli`
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..=8192))]
    copy_kib: Option<u16>,
    #[command(flatten)]
    driver: Driver,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum Interface {
    /// A streamed task over gRPC
    Run,
    /// A task that is submitted over gRPC, and awaited
    Submit,
    /// `mayfly run`, a process for each task
    Cli,
    /// A sandbox and one command through E2B's API, which takes the `root` grant
    E2b,
}

struct Target {
    config: Config,
    client: Client,
    e2b: e2b::Api,
    job: Job,
}

pub fn run(args: &Args) -> Result<Vec<Measure>> {
    let can_stream = |one: &Interface| matches!(one, Interface::Run | Interface::Cli);
    ensure!(
        args.copy_kib.is_none() || args.through.iter().all(can_stream),
        "--copy-kib needs --through run, cli or both"
    );
    let dev = (!args.fleet).then(|| Dev::start(args.driver, &["--schedulers=3"])).transpose()?;
    let config = match &dev {
        Some(dev) => dev.config.clone(),
        None => Config::from_env()?.context("--fleet needs MAYFLY_URL and MAYFLY_API_KEY")?,
    };
    let job =
        args.copy_kib.map_or(ECHO, |kib| Job::copying(work::noise(0, usize::from(kib) << 10)));
    crate::block_on(async {
        let (client, e2b) = (Client::new(&config)?, e2b::Api::new(&config)?);
        let (target, mut measures) = (Target { config, client, e2b, job }, Vec::new());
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

/// Gives what each request came to, with how late it was begun.
pub async fn open_loop<T>(
    count: u32,
    gap: Duration,
    send: impl AsyncFn(u32) -> T,
    mut record: impl FnMut(Duration, T),
) {
    let (began, mut running, mut sent) = (Instant::now(), FuturesUnordered::new(), 0);
    let send = async |number, due: Instant| (due.elapsed(), send(number).await);
    while sent < count || !running.is_empty() {
        let due = began + gap * sent;
        tokio::select! {
            () = sleep_until(due.into()), if sent < count => {
                running.push(send(sent, due));
                sent += 1;
            }
            Some((late, outcome)) = running.next() => record(late, outcome),
        }
    }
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
        let (Self { config, client, e2b, job }, began) = (self, Instant::now());
        let timed = match interface {
            Interface::Run => job.through_api(client, &Spec::default()).await?,
            Interface::Submit => {
                let task = NewTask { command: Some(job.command()), ..NewTask::default() };
                let id = client.submit_task(task, Inputs::default()).await?;
                let (ended, whole) = (client.await_task(&id).await?, began.elapsed());
                let stdout = ended.outputs.and_then(|outputs| outputs.stdout).unwrap_or_default();
                let result = ended.result.unwrap_or_default();
                job.check(&result, &stdout.data)?;
                Timed { times: Times { first_output: whole, whole }, result }
            }
            Interface::Cli => return Ok((job.through_cli(config).await?.whole, None)),
            Interface::E2b => {
                let ((id, _), whole) = (e2b.echo(began).await?, began.elapsed());
                client.kill_sandbox(&id).await?;
                return Ok((whole, None));
            }
        };
        Ok((timed.times.whole, Some(timed)))
    }
}

#[cfg(test)]
mod tests {
    use tokio::sync::Barrier;

    use super::*;

    #[test]
    fn no_request_waits_for_an_earlier_one_and_a_stall_counts_against_those_that_were_due() {
        let (all_in_flight, stall, mut lateness) =
            (Barrier::new(5), Duration::from_millis(50), Vec::new());
        let send = async |number| {
            std::thread::sleep(if number == 0 { stall } else { Duration::ZERO });
            all_in_flight.wait().await;
            number
        };
        let record = |late, number| lateness.push((number, late));
        let run = async {
            open_loop(5, stall / 10, send, record).await;
            Ok(())
        };
        crate::block_on(run).unwrap();
        lateness.sort();
        assert!(lateness.len() == 5 && lateness[4].1 >= stall * 6 / 10, "{lateness:?}");
    }
}
