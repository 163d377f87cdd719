//! `mayfly run` and `mayfly sandbox exec`: a command in a VM that feels like a local one.
//!
//! ```text
//! check the files ─► start ─► relay output ─► result ─► unpack outputs ─► report
//!                                  └─ a signal, or a failure here ─► cancel
//! ```
//!
//! Whatever can block runs off the runtime's thread, so that a signal is always heard.

mod feed;
mod relay;
pub mod signals;
pub mod tty;

use std::process::ExitCode;
use std::slice;
use std::time::Duration;

use anyhow::Result;
use mayfly_client::{Client, Config, Run, Work};
use mayfly_proto::id::SandboxId;
use mayfly_proto::types::{Builtin, Command, Spec};
use tokio::time::timeout;

use crate::dev::Embedded;
use crate::files::{Download, Transfer, Upload};
use crate::options::{Queueing, RunOptions, SpecOptions};
use crate::terminal;
use feed::Feeds;
use relay::Relay;
use signals::{INTERRUPTED, Signals};

/// The exit status when Mayfly fails, and not the command.
pub const FAILED: u8 = 125;

/// How long a cancelled command's result is waited for.
const RESULT_PATIENCE: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    queueing: Queueing,
    #[command(flatten)]
    spec: SpecOptions,
    #[command(flatten)]
    command: RunOptions,
}

pub async fn run(Args { queueing, spec, command }: Args) -> Result<ExitCode> {
    let (spec, images) = spec.spec()?;
    let mut job = Job::prepare(command)?;
    let execute = async |job: Job, config: Config| {
        let (shapes, has_lasting_key) = (slice::from_ref(&spec), job.key.is_some());
        let work = Work { shapes, has_lasting_key, ..Work::default() };
        let client = queueing.apply_to(&Client::new(&config)?)?;
        let client = images.provide_for(client, &work, true).await?;
        job.execute(&client, Place::FreshVm(spec)).await
    };
    if let Some(config) = Config::from_env()? {
        return execute(job, config).await;
    }
    let mut fleet = Embedded::new()?;
    let start_and_execute = async {
        let config = tokio::select! {
            config = fleet.start() => config?,
            () = job.signals.first() => return Ok(INTERRUPTED.into()),
        };
        execute(job, config).await
    };
    let status = start_and_execute.await;
    fleet.stop().await;
    status
}

pub enum Place {
    FreshVm(Spec),
    Sandbox(SandboxId),
}

pub struct Job {
    pub command: Command,
    pub key: Option<String>,
    pub reads_stdin: bool,
    json: bool,
    upload: Option<Upload>,
    download: Option<Download>,
    signals: Signals,
}

impl Job {
    /// `command` must already name the `outputs`.
    pub fn new(command: Command, copies: &[Transfer], outputs: &[Transfer]) -> Result<Self> {
        Ok(Self {
            command,
            key: None,
            reads_stdin: false,
            json: false,
            upload: Upload::plan(copies)?,
            download: Download::plan(outputs)?,
            signals: Signals::catch()?,
        })
    }

    pub fn prepare(options: RunOptions) -> Result<Self> {
        let RunOptions { command, idempotency_key: key, no_stdin, json, argv } = options;
        let job = Self::new(command.command(argv), &command.copy, &command.output)?;
        Ok(Self { key, reads_stdin: !no_stdin, json, ..job })
    }

    pub async fn execute(self, client: &Client, place: Place) -> Result<ExitCode> {
        let Self { command, key, reads_stdin, json, upload, download, mut signals } = self;
        let has_terminal = command.terminal.is_some();
        let _restored_on_drop = (has_terminal && reads_stdin).then(tty::Raw::enter).transpose()?;
        let resizes = has_terminal.then(tty::Resizes::catch).transpose()?;
        let (feeds, input) = Feeds::start(reads_stdin, upload);
        let (in_sandbox, is_copy) =
            (matches!(place, Place::Sandbox(_)), command.builtin() == Builtin::Nothing);
        let mut relay = Relay::new(json, download, in_sandbox, is_copy);
        let mut run = match place {
            Place::FreshVm(spec) => client.run(spec, command, input, key.as_deref()),
            Place::Sandbox(id) => client.exec(&id, command, input, key.as_deref()),
        };
        if let Some(resizes) = resizes {
            tokio::spawn(resizes.pass_on(client.clone(), run.canceller()));
        }
        let ending = tokio::select! {
            status = relay.follow(&mut run) => status.map(Some),
            error = feeds.failure() => Err(error),
            () = signals.first() => Ok(None),
        };
        tty::restore();
        match ending {
            Ok(Some(status)) => {
                run.close().await;
                Ok(status.into())
            }
            Ok(None) => {
                cancel(run, relay.interrupted()).await;
                Ok(INTERRUPTED.into())
            }
            // The fleet has refused the command, or can't be told to stop it.
            Err(error) if is_final(&error) => Err(error),
            Err(error) => {
                cancel(run, Relay::silent()).await;
                Err(error)
            }
        }
    }
}

fn is_final(error: &anyhow::Error) -> bool {
    use mayfly_client::Error::{Refused, Unavailable, Unreachable};
    matches!(error.downcast_ref(), Some(Refused { .. } | Unavailable { .. } | Unreachable { .. }))
}

/// Stops the command, and reads on to its result so that the fleet can drop the output.
async fn cancel(mut run: Run, mut relay: Relay) {
    let cancelled = run.canceller().cancel().await;
    let wind_down = async {
        match cancelled {
            Ok(()) => {
                let _ = relay.follow(&mut run).await;
                run.close().await;
            }
            Err(error) => {
                let warning = format!("the command may still be running: {error}");
                off_thread(move || terminal::complain(warning)).await;
            }
        }
    };
    let _ = timeout(RESULT_PATIENCE, wind_down).await;
}

pub async fn off_thread<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    tokio::task::spawn_blocking(work).await.expect("blocking work runs to its end")
}
