//! Child processes, and what `/proc` says about processes.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, ensure};
use mayfly_client::Config;
use rustix::process::{Pid, Signal, kill_process};

/// Killed on drop.
pub struct Process(Child);

impl Process {
    pub fn spawn(command: &mut Command) -> Result<Self> {
        let child = command.stdin(Stdio::piped()).spawn();
        Ok(Self(child.with_context(|| format!("can't start {}", command.get_program().display()))?))
    }

    pub fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill_process(Pid::from_child(&self.0), signal)?)
    }

    pub fn tell(&self, line: &str) -> Result<()> {
        Ok(writeln!(self.0.stdin.as_ref().context("it is piped")?, "{line}")?)
    }

    pub fn is_running(&mut self) -> bool {
        matches!(self.0.try_wait(), Ok(None))
    }

    /// Waiting closes its stdin first, which is its `--lifeline`.
    pub fn wind_up(&mut self) {
        drop(self.0.wait());
    }

    pub fn pid(&self) -> u32 {
        self.0.id()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        drop(self.0.kill());
        drop(self.0.wait());
    }
}

/// What it prints, if it succeeds.
pub fn printed(command: &mut Command) -> Result<String> {
    let program = command.get_program().display().to_string();
    let output = command.stderr(Stdio::inherit()).output();
    let output = output.with_context(|| format!("can't run {program}"))?;
    ensure!(output.status.success(), "{program} has failed");
    Ok(String::from_utf8(output.stdout)?.trim().into())
}

/// A program that is pointed at a fleet.
pub fn client_of(config: &Config, program: impl AsRef<Path>) -> Command {
    let mut command = Command::new(program.as_ref());
    command.envs([("MAYFLY_URL", &config.urls), ("MAYFLY_API_KEY", &config.key)]);
    command.envs(config.authority.iter().map(|file| ("MAYFLY_CA", file)));
    command
}

/// What the CLI prints, given these space-separated arguments.
pub fn mayfly(config: &Config, words: &str) -> Result<String> {
    printed(client_of(config, crate::mayfly()?).args(words.split(' ')))
}

/// Those whose cgroup has this in its name.
pub fn processes_in(cgroup: &str) -> Result<Vec<u32>> {
    let is_inside = |pid: &u32| {
        fs::read_to_string(format!("/proc/{pid}/cgroup")).is_ok_and(|all| all.contains(cgroup))
    };
    Ok(processes()?.into_iter().filter(is_inside).collect())
}

/// A line of its status, such as `VmRSS`.
pub fn memory_mib(pid: u32, field: &str) -> Result<f64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status"))?;
    let kib = status
        .lines()
        .find_map(|line| line.strip_prefix(field)?.split_whitespace().nth(1)?.parse::<f64>().ok());
    Ok(kib.context("the process has ended")? / 1024.0)
}

/// `None` once it has ended.
pub fn namespace(pid: u32, kind: &str) -> Option<PathBuf> {
    fs::read_link(format!("/proc/{pid}/ns/{kind}")).ok()
}

pub fn processes() -> Result<Vec<u32>> {
    Ok(names_in("/proc")?.iter().filter_map(|name| name.parse().ok()).collect())
}

pub fn names_in(folder: impl AsRef<Path>) -> Result<Vec<String>> {
    let entries = fs::read_dir(folder)?.flatten();
    Ok(entries.map(|entry| entry.file_name().to_string_lossy().into()).collect())
}
