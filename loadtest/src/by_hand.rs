//! The baselines for a start: the same VMM, snapshot and command, with no fleet around them.
//!
//! This is a process of its own, since setting up gives up root. It takes one sample of each for
//! every line on its stdin, so that they alternate with the fleet's.

use std::io::{BufRead, BufReader, Lines, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use mayfly_proto::types::Spec;
use mayfly_worker::agent::Agent;
use mayfly_worker::factory::{Factory, Vm};
use mayfly_worker::image::Root;
use mayfly_worker::{Emulation, Worker};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

use crate::dev::Driver;
use crate::pools::SETTLE;
use crate::timed::ECHO;

#[derive(clap::Args)]
pub struct Args {
    dir: PathBuf,
    #[arg(long)]
    emulate: bool,
}

#[derive(Deserialize, Serialize)]
pub struct Sample {
    /// Starting the VMM, loading the snapshot, and running the command.
    pub from_snapshot: Duration,
    /// The part of that which is the same for any VM, and which a worker does ahead.
    pub vmm_start: Duration,
    /// Sending the command to the agent of a VM that has been running it all along.
    pub straight: Duration,
}

pub struct ByHand {
    process: Child,
    answers: Lines<BufReader<ChildStdout>>,
    _dir: TempDir,
}

impl ByHand {
    pub fn start(driver: Driver) -> Result<Self> {
        let dir = crate::scratch()?;
        let mut process =
            command(&["by-hand"], dir.path(), driver)?.stdin(Stdio::piped()).spawn()?;
        let answers = BufReader::new(process.stdout.take().context("it is piped")?).lines();
        Ok(Self { process, answers, _dir: dir })
    }

    pub fn sample(&mut self) -> Result<Sample> {
        writeln!(self.process.stdin.as_ref().context("it is piped")?)?;
        Ok(serde_json::from_str(&self.answers.next().context("the baseline has failed")??)?)
    }
}

impl Drop for ByHand {
    fn drop(&mut self) {
        drop(self.process.wait());
    }
}

/// A copy of this program that takes these [`Args`], and answers on a pipe.
fn command(words: &[&str], dir: &Path, driver: Driver) -> Result<Command> {
    let mut command = Command::new(std::env::current_exe()?);
    command.args(words).arg(dir).args(driver.option()).stdout(Stdio::piped());
    Ok(command)
}

/// Reads what a hidden subcommand prints.
pub fn take<T: DeserializeOwned>(words: &[&str], driver: Driver) -> Result<T> {
    let dir = crate::scratch()?;
    let output = command(words, dir.path(), driver)?.spawn()?.wait_with_output()?;
    serde_json::from_slice(&output.stdout).context("the baseline has failed")
}

pub fn main(
    Args { dir, emulate }: &Args,
    work: impl AsyncFnOnce(&Factory) -> Result<()>,
) -> Result<()> {
    let agent = Command::new(crate::mayfly()?).arg("print-agent").output()?.stdout.leak();
    let emulation = if *emulate { Emulation::Always } else { Emulation::Never };
    let factory =
        Worker::set_up(dir, emulation, Default::default(), &crate::mayfly()?, agent)?.factory;
    tokio::runtime::Runtime::new()?.block_on(async {
        let outcome = work(&factory).await;
        factory.jails.dismantle().await.and(outcome)
    })
}

pub async fn exercised(factory: &Factory, spec: &Spec) -> Result<Vm> {
    let root = factory.images.built_in(&spec.template)?;
    let vm = factory
        .launch(spec, &root, factory.stage(spec, &root, &factory.images.kernel).await?)
        .await?;
    factory.rehearse(&vm, &root, || true).await?;
    Ok(vm)
}

pub async fn serve(factory: &Factory) -> Result<()> {
    let spec = Spec::default().resolved()?;
    let root = factory.images.built_in(&spec.template)?;
    let running = exercised(factory, &spec).await?;
    for line in std::io::stdin().lines() {
        line?;
        let straight = straight(&running).await?;
        let (vmm_start, rest) = from_snapshot(factory, &spec, &root).await?;
        let sample = Sample { from_snapshot: vmm_start + rest, vmm_start, straight };
        println!("{}", serde_json::to_string(&sample)?);
    }
    Ok(())
}

async fn straight(vm: &Vm) -> Result<Duration> {
    vm.agent.keep_spare_line().await?;
    tokio::time::sleep(SETTLE).await;
    let began = Instant::now();
    Ok(echo(vm).await? - began)
}

/// Returns when its first output came.
pub async fn echo(vm: &Vm) -> Result<Instant> {
    let finished = vm.agent.run_to_end(Agent::own_command(ECHO.argv)?).await?;
    finished
        .first_output
        .filter(|_| finished.has_succeeded())
        .with_context(|| format!("echo {finished}"))
}

/// The VMM's start, and all the rest. Making the jail and the disk is left off the clock.
async fn from_snapshot(
    factory: &Factory,
    spec: &Spec,
    root: &Root,
) -> Result<(Duration, Duration)> {
    let jail = factory.jails.make().await?;
    tokio::time::sleep(SETTLE).await;
    let began = Instant::now();
    factory.driver.get_ahead(&jail).await?;
    let starting = began.elapsed();
    let staged = factory.stage_in(jail, spec, root).await?;

    let began = Instant::now();
    let vm = factory.launch(spec, root, staged).await?;
    let rest = echo(&vm).await? - began;
    vm.jail.destroy().await;
    Ok((starting, rest))
}
