//! One command in a real VM, timed and checked, through the Rust client or the CLI.

use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use mayfly_client::{Client, Config, Input};
use mayfly_proto::types::{Command, RunResult, Spec};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::heard::{Heard, streamed};
use crate::measure::Measure;
use crate::process::client_of;
use crate::samples::Samples;

#[derive(Clone)]
pub struct Job {
    pub argv: &'static [&'static str],
    pub stdin: Bytes,
    pub stdout: Bytes,
}

/// Tasks that a new fleet runs before any is timed.
pub const WARM_UP: usize = 2;
pub const ECHO: Job = Job::printing(&["echo", "hi"], b"hi\n");
pub const TRUE: Job = Job::printing(&["true"], b"");

/// Both are from the request on.
pub struct Times {
    /// The whole time, if there was none.
    pub first_output: Duration,
    pub whole: Duration,
}

pub struct Timed {
    pub times: Times,
    pub result: RunResult,
}

impl Job {
    const fn printing(argv: &'static [&'static str], stdout: &'static [u8]) -> Self {
        Self { argv, stdin: Bytes::new(), stdout: Bytes::from_static(stdout) }
    }

    pub fn copying(data: Bytes) -> Self {
        Self { argv: &["cat"], stdin: data.clone(), stdout: data }
    }

    pub fn command(&self) -> Command {
        Command { argv: self.argv.iter().map(|&word| word.into()).collect(), ..Command::default() }
    }

    pub async fn through_api(&self, client: &Client, spec: &Spec) -> Result<Timed> {
        let (input, began) =
            (Input { stdin: streamed(self.stdin.clone()), files: None }, Instant::now());
        let run = client.run(spec.clone(), self.command(), input, None);
        self.timed(began, Heard::from_stream(run).await?)
    }

    pub fn timed(&self, began: Instant, heard: Heard) -> Result<Timed> {
        let times = Times::until_now(began, heard.first_output.map(|moment| moment - began));
        heard.require_printed(&self.stdout)?;
        Ok(Timed { times, result: heard.result })
    }

    /// This includes starting the process and connecting.
    pub async fn through_cli(&self, config: &Config) -> Result<Times> {
        let mut command = tokio::process::Command::from(client_of(config, crate::mayfly()?));
        command.args(["run", "--"]).args(self.argv).stdout(Stdio::piped());
        command.stdin(if self.stdin.is_empty() { Stdio::null() } else { Stdio::piped() });
        let (began, mut first_output, mut stdout) = (Instant::now(), None, Vec::new());
        let mut process = command.spawn()?;
        let (stdin, mut pipe) = (process.stdin.take(), process.stdout.take().context("no pipe")?);
        let feed = async {
            let Some(mut stdin) = stdin else { return Ok(()) };
            stdin.write_all(&self.stdin).await
        };
        let read = async {
            while pipe.read_buf(&mut stdout).await? > 0 {
                first_output.get_or_insert_with(|| began.elapsed());
            }
            Ok(())
        };
        let (.., status) = tokio::try_join!(feed, read, process.wait())?;
        ensure!(status.success() && stdout == self.stdout, "`mayfly run` went wrong: {status}");
        Ok(Times::until_now(began, first_output))
    }
}

impl Times {
    fn until_now(began: Instant, first_output: Option<Duration>) -> Self {
        let whole = began.elapsed();
        Self { first_output: first_output.unwrap_or(whole), whole }
    }
}

impl Timed {
    pub fn running(&self) -> Duration {
        Duration::from_micros(self.result.exit.as_ref().map_or(0, |exit| exit.run_us))
    }
}

/// Where the time went, by the clocks of the leader, the worker and the guest. What none of them saw
/// is the two commits, and the hops between client, gateway, leader and worker.
pub fn breakdown<'a>(name: &str, tasks: impl IntoIterator<Item = &'a Timed>) -> Vec<Measure> {
    let mut parts: [Samples; 4] = Default::default();
    for task in tasks {
        let [queued, starting] =
            [task.result.queue_us, task.result.start_us].map(Duration::from_micros);
        let rest = task.times.whole.saturating_sub(queued + starting + task.running());
        for (samples, time) in parts.iter_mut().zip([queued, starting, task.running(), rest]) {
            samples.add(time);
        }
    }
    let names = ["queued", "worker-to-process", "process", "commits-and-hops"];
    let figures = names.into_iter().zip(&parts).flat_map(|(part, samples)| {
        [50.0, 99.0].map(|percent| Measure::percentile(&format!("{name}/{part}"), samples, percent))
    });
    figures.collect()
}
