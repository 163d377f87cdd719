//! `mayfly sandbox`: VMs that outlive one command.

mod commands;
mod copy;
mod evidence;
mod exec;
mod life;
mod metrics;
mod ports;
mod rows;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::builder::NonEmptyStringValueParser;
use mayfly_proto::id::SandboxId;

use crate::egress::EgressOptions;
use crate::listing::Listing;
use crate::{connect, terminal, units};
pub use rows::SpecRow;

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum Action {
    /// Start a sandbox and print its id
    Create(Box<life::Create>),
    /// List the sandboxes and tasks that have not ended, or are quarantined
    List(life::List),
    /// Renew a sandbox's lifetime, or change its tags or public ports
    Update(life::Update),
    /// Run a command in a sandbox
    Exec(exec::Exec),
    /// Open a shell in a sandbox, on a terminal
    Shell(exec::Shell),
    /// List a sandbox's commands, the oldest first
    Ps {
        id: SandboxId,
        #[command(flatten)]
        listing: Listing,
    },
    /// Print a command's output, and leave it there to be read again
    Logs(commands::Logs),
    /// Send a signal to a command's process group
    Signal(commands::Signal),
    /// Copy a file or folder into a sandbox, or out of it
    Cp(copy::Args),
    /// Print a line of JSON for each change to a file or folder
    Watch(exec::Watch),
    /// Show what a sandbox uses
    Metrics {
        id: SandboxId,
        /// Print a JSON object
        #[arg(long)]
        json: bool,
    },
    /// Lead ports on this machine's loopback to a sandbox's, until interrupted
    PortForward(ports::Forward),
    /// Print the URL of a sandbox's HTTP port
    Url(ports::Url),
    /// Save a sandbox, and free its worker
    Pause { id: SandboxId },
    /// Let a paused sandbox go on
    Resume {
        /// Boot its disk afresh, which any worker can do; its files stay, and its processes are gone
        #[arg(long)]
        reboot: bool,
        id: SandboxId,
        /// How long it lasts from now [default: as long as it was last given]
        #[arg(long, value_name = "DURATION", value_parser = units::duration)]
        lifetime: Option<Duration>,
    },
    /// Save a sandbox as it goes on, and print an id for `create --from`
    Snapshot {
        id: SandboxId,
        /// Make at most one snapshot, however often the request is repeated with this key
        #[arg(long, value_name = "KEY", value_parser = NonEmptyStringValueParser::new())]
        idempotency_key: Option<String>,
    },
    /// Make independent copies of a sandbox, with its files and processes, and print their ids
    Fork(life::Fork),
    /// End sandboxes or tasks
    Kill {
        #[arg(value_name = "ID", required = true)]
        ids: Vec<SandboxId>,
    },
    /// Replace a sandbox's whole policy, and cut the connections that it no longer allows
    Egress {
        id: SandboxId,
        /// Let it reach nothing
        #[arg(long, conflicts_with = "EgressOptions")]
        none: bool,
        #[command(flatten)]
        egress: EgressOptions,
    },
    /// Freeze a sandbox or a task, keep its memory and disk as evidence, and print their digest
    Quarantine {
        id: SandboxId,
        /// Why, for the record
        #[arg(long)]
        reason: Option<String>,
    },
    /// Fetch or delete what was kept of a quarantined VM
    #[command(group = clap::ArgGroup::new("what").required(true))]
    Evidence {
        id: SandboxId,
        /// Write it to this file, as a tar archive
        #[arg(long, value_name = "FILE", group = "what")]
        save: Option<PathBuf>,
        /// Delete it from its worker
        #[arg(long, group = "what")]
        delete: bool,
    },
}

pub async fn run(action: Action) -> Result<ExitCode> {
    let client = &connect::client()?;
    match action {
        Action::Create(args) => args.run(client).await?,
        Action::List(args) => args.run(client).await?,
        Action::Update(args) => args.run(client).await?,
        Action::Exec(args) => return args.run(client).await,
        Action::Shell(args) => return args.run(client).await,
        Action::Ps { id, listing } => commands::list(client, &id, &listing).await?,
        Action::Logs(args) => args.run(client).await?,
        Action::Signal(args) => args.run(client).await?,
        Action::Cp(args) => return args.run(client).await,
        Action::Watch(args) => return args.run(client).await,
        Action::Metrics { id, json } => metrics::show(client, &id, json).await?,
        Action::PortForward(args) => args.run(client).await?,
        Action::Url(args) => args.run(client).await?,
        Action::Pause { id } => drop(client.pause_sandbox(&id).await?),
        Action::Resume { id, lifetime, reboot } => {
            let sandbox = client.resume_sandbox(&id, lifetime, reboot).await?;
            if !reboot {
                life::tell_of_reboot(&sandbox);
            }
        }
        Action::Snapshot { id, idempotency_key } => {
            let snapshot = client.snapshot_sandbox(&id, idempotency_key.as_deref()).await?;
            terminal::print_escaped(&snapshot.id)?;
        }
        Action::Fork(args) => args.run(client).await?,
        Action::Kill { ids } => return life::kill(client, &ids).await,
        Action::Egress { id, none, egress } => {
            let egress = egress.policy()?;
            ensure!(
                none || egress.is_some(),
                "this replaces the whole policy, so give its rules with --allow, or --none"
            );
            client.set_egress(&id, egress).await?;
        }
        Action::Quarantine { id, reason } => {
            evidence::quarantine(client, &id, &reason.unwrap_or_default()).await?;
        }
        Action::Evidence { id, save: Some(file), .. } => {
            let saved = evidence::save(client, &id, &file).await;
            saved.with_context(|| format!("can't save the evidence to {}", file.display()))?;
        }
        Action::Evidence { id, save: None, .. } => evidence::delete(client, &id).await?,
    }
    Ok(ExitCode::SUCCESS)
}
