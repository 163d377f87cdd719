//! One node of a local fleet: a child process that is restarted when it dies.

use std::ffi::OsString;
use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use mayfly_proto::{QUARANTINED, durable};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};
use tokio_util::sync::CancellationToken;

use crate::daemon::JOIN_VARIABLE;
use crate::daemon::upstream::PROXY_VARIABLE;
use crate::terminal;

const RESTART_PAUSE: Duration = Duration::from_millis(100);
/// A node that gives up this soon after its start will do so again.
const SHORTEST_LIFE: Duration = Duration::from_secs(5);

pub struct Node {
    pub role: &'static str,
    pub name: String,
    /// For its log and its pid.
    pub dir: PathBuf,
    pub data: PathBuf,
    pub args: Vec<OsString>,
    pub token: Option<String>,
    pub proxy: Option<String>,
}

impl Node {
    /// Returns once `stop` has been cancelled and the node has cleaned up, or if it can't run.
    pub async fn supervise(self, stop: CancellationToken) -> Result<()> {
        loop {
            let (began, mut child) = (Instant::now(), self.spawn()?);
            let lifeline = child.stdin.take();
            let Some(status) = stop.run_until_cancelled(child.wait()).await.transpose()? else {
                drop(lifeline);
                child.wait().await?;
                return Ok(fs::remove_file(self.dir.join("pid"))?);
            };
            let log = fs::read_to_string(self.dir.join("log")).unwrap_or_default();
            let last_words = log.lines().last().unwrap_or_default().trim_start_matches("mayfly: ");
            // The rest of the fleet is needed to look into it.
            if last_words.contains(QUARANTINED) {
                terminal::complain(format_args!("{} stays stopped: {last_words}", self.name));
                fs::remove_file(self.dir.join("pid"))?;
                stop.cancelled().await;
                return Ok(());
            }
            if status.code().is_some_and(|code| code != 0) && began.elapsed() < SHORTEST_LIFE {
                bail!("{} can't run: {last_words}", self.name);
            }
            terminal::complain(format_args!(
                "{} has ended ({status}); starting it again",
                self.name
            ));
            tokio::time::sleep(RESTART_PAUSE).await;
        }
    }

    fn spawn(&self) -> Result<Child> {
        durable::make_private_folder(&self.dir)?;
        let log = File::options().create(true).append(true).open(self.dir.join("log"))?;
        let mut command = Command::new(std::env::current_exe()?);
        command
            .args([self.role, "--lifeline", "--name", &self.name, "--dir"])
            .arg(&self.data)
            .args(&self.args);
        for name in crate::config::variables_for(self.role) {
            command.env_remove(name);
        }
        // In a user's shell, these are meant for the user's own program.
        for name in mayfly_telemetry::ENDPOINT_VARIABLES {
            command.env_remove(name);
        }
        // Any user can read a process's arguments.
        command
            .env_remove(JOIN_VARIABLE)
            .envs(self.token.iter().map(|token| (JOIN_VARIABLE, token)))
            .envs(self.proxy.iter().map(|url| (PROXY_VARIABLE, url)));
        // In a group of its own, it does not get the terminal's Ctrl-C, and is stopped in order.
        command.process_group(0).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(log);
        let mut child = command.spawn().with_context(|| format!("can't start {}", self.name))?;
        fs::write(self.dir.join("pid"), format!("{}\n", child.id().unwrap_or_default()))?;
        let mut progress = BufReader::new(child.stdout.take().expect("it is piped")).lines();
        tokio::spawn(async move {
            while let Ok(Some(line)) = progress.next_line().await {
                terminal::complain(line);
            }
        });
        Ok(child)
    }
}
