//! Starting commands in a sandbox.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use mayfly_client::{Client, millis};
use mayfly_proto::id::SandboxId;
use mayfly_proto::limits::{OUTPUT_BYTES, TIMEOUT_MS};
use mayfly_proto::types::{Builtin, Command};

use super::copy;
use crate::options::{CommandOptions, RunOptions};
use crate::run::{FAILED, Job, Place, tty};
use crate::{terminal, units};

/// Not a login shell, which would replace the image's PATH.
const SHELL: [&str; 3] = ["/bin/sh", "-c", "command -v bash >/dev/null && exec bash; exec sh"];

/// With no limit of its own, it lasts as long as a sandbox can.
fn make_lasting(command: &mut Command) {
    if command.timeout_ms == 0 {
        command.timeout_ms = *TIMEOUT_MS.range.end();
    }
}

fn give_terminal(command: &mut Command) {
    make_lasting(command);
    command.terminal = Some(tty::size());
    // At its limit, a terminal would go dark.
    if command.max_output == 0 {
        command.max_output = *OUTPUT_BYTES.range.end();
    }
}

#[derive(clap::Args)]
pub struct Exec {
    id: SandboxId,
    /// Run it on a terminal, with no default timeout
    #[arg(short, long)]
    tty: bool,
    /// Leave it running, with no default timeout, and print its id for `logs` and `signal`
    #[arg(short, long, conflicts_with_all = ["output", "json"])]
    detach: bool,
    #[command(flatten)]
    options: RunOptions,
}

impl Exec {
    pub async fn run(self, client: &Client) -> Result<ExitCode> {
        if self.detach {
            return self.run_detached(client).await;
        }
        let mut job = Job::prepare(self.options)?;
        if self.tty {
            give_terminal(&mut job.command);
        }
        job.execute(client, Place::Sandbox(self.id)).await
    }

    async fn run_detached(self, client: &Client) -> Result<ExitCode> {
        let RunOptions { command: options, idempotency_key: key, argv, .. } = self.options;
        let mut command = options.command(argv);
        make_lasting(&mut command);
        if self.tty {
            give_terminal(&mut command);
        }
        if !options.copy.is_empty() {
            let mut job = Job::new(copy::carrier(&command.user, Vec::new()), &options.copy, &[])?;
            job.key = key.as_ref().map(|key| format!("{key}/files"));
            if job.execute(client, Place::Sandbox(self.id.clone())).await? != ExitCode::SUCCESS {
                return Ok(FAILED.into());
            }
        }
        let started = client.spawn(&self.id, command, key.as_deref()).await?;
        terminal::print_escaped(&started.command_id).map(crate::success)
    }
}

#[derive(clap::Args)]
#[command(mut_arg("timeout", |arg| arg.help("End the shell after this long")))]
pub struct Shell {
    id: SandboxId,
    #[command(flatten)]
    options: CommandOptions,
}

impl Shell {
    pub async fn run(self, client: &Client) -> Result<ExitCode> {
        let mut command = self.options.command(SHELL.map(Into::into).into());
        give_terminal(&mut command);
        let mut job = Job::new(command, &self.options.copy, &self.options.output)?;
        job.reads_stdin = true;
        job.execute(client, Place::Sandbox(self.id)).await
    }
}

#[derive(clap::Args)]
pub struct Watch {
    id: SandboxId,
    /// A relative one is under /task
    path: String,
    /// Watch the folders below it too
    #[arg(short, long)]
    recursive: bool,
    /// Stop after this long
    #[arg(long, value_name = "DURATION", value_parser = units::duration)]
    timeout: Option<Duration>,
    /// Watch with this user's rights
    #[arg(short, long, value_name = "USER[:GROUP]")]
    user: Option<String>,
}

impl Watch {
    pub async fn run(self, client: &Client) -> Result<ExitCode> {
        let flag = self.recursive.then(|| "--recursive".into());
        let mut command = Command {
            argv: ["mayfly-watch".into(), self.path].into_iter().chain(flag).collect(),
            builtin: Builtin::Watch.into(),
            timeout_ms: millis(self.timeout),
            user: self.user.unwrap_or_default(),
            ..Command::default()
        };
        make_lasting(&mut command);
        Job::new(command, &[], &[])?.execute(client, Place::Sandbox(self.id)).await
    }
}
