//! `mayfly sandbox`: VMs that outlive one command.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use clap::builder::NonEmptyStringValueParser;
use mayfly_proto::id::SandboxId;
use mayfly_proto::public::{Sandbox, SandboxState};
use mayfly_proto::types::Spec;
use serde::Serialize;

use crate::listing::{Listing, Row};
use crate::options::{Priority, RunOptions, SpecOptions};
use crate::{connect, run, terminal, units};

#[derive(clap::Subcommand)]
pub enum Action {
    /// Start a sandbox and print its id
    Create {
        /// Kill the sandbox after this long [default: 1h]
        #[arg(long, value_name = "DURATION", value_parser = units::duration)]
        lifetime: Option<Duration>,
        /// Make at most one sandbox, however often the request is repeated with this key
        #[arg(long, value_name = "KEY", value_parser = NonEmptyStringValueParser::new())]
        idempotency_key: Option<String>,
        #[command(flatten)]
        priority: Priority,
        #[command(flatten)]
        spec: SpecOptions,
    },
    /// Run a command in a sandbox
    Exec {
        id: SandboxId,
        #[command(flatten)]
        command: RunOptions,
    },
    /// End sandboxes or tasks
    Kill {
        #[arg(value_name = "ID", required = true)]
        ids: Vec<SandboxId>,
    },
    /// List the sandboxes and tasks that have not ended
    List(Listing),
}

pub async fn run(action: Action) -> Result<ExitCode> {
    let client = connect::client()?;
    let mut status = ExitCode::SUCCESS;
    match action {
        Action::Create { lifetime, idempotency_key, priority, spec } => {
            let client = client.with_priority(priority.priority);
            let key = idempotency_key.as_deref();
            let sandbox = client.create_sandbox(spec.spec(), lifetime, key).await?;
            terminal::print_line(terminal::escape(&sandbox.id))?;
        }
        Action::Exec { id, command } => status = run::exec(&client, id, command).await?,
        Action::Kill { ids } => {
            for id in ids {
                match client.kill_sandbox(&id).await {
                    Ok(_) => {}
                    // One wrong id must not leave the others running.
                    Err(refusal @ mayfly_client::Error::Refused { .. }) => {
                        terminal::complain(format_args!("can't kill {id}: {refusal}"));
                        status = ExitCode::FAILURE;
                    }
                    Err(error) => return Err(error.into()),
                }
            }
        }
        Action::List(listing) => {
            let sandboxes = client.list_sandboxes().await?;
            listing.print(&sandboxes.into_iter().map(SandboxRow::from).collect::<Vec<_>>())?;
        }
    }
    Ok(status)
}

#[derive(Serialize)]
pub struct SpecRow {
    template: String,
    cpus: u32,
    memory_mib: u64,
    disk_mib: u64,
    profile: &'static str,
}

impl From<Spec> for SpecRow {
    fn from(spec: Spec) -> Self {
        let profile = spec.profile().name();
        let Spec { template, cpus, memory_mib, disk_mib, .. } = spec;
        Self { template, cpus, memory_mib, disk_mib, profile }
    }
}

#[derive(Serialize)]
struct SandboxRow {
    id: String,
    kind: &'static str,
    state: &'static str,
    #[serde(flatten)]
    spec: SpecRow,
    worker: String,
    isolation: Option<&'static str>,
    created: String,
}

impl From<Sandbox> for SandboxRow {
    fn from(sandbox: Sandbox) -> Self {
        Self {
            kind: if sandbox.task { "task" } else { "sandbox" },
            state: match sandbox.state() {
                SandboxState::Queued => "queued",
                SandboxState::Starting => "starting",
                SandboxState::Running => "running",
                SandboxState::Ended => "ended",
            },
            isolation: sandbox.isolation().name(),
            created: units::show_time(sandbox.created_unix_ms),
            id: sandbox.id,
            spec: sandbox.spec.unwrap_or_default().into(),
            worker: sandbox.worker,
        }
    }
}

impl Row for SandboxRow {
    const HEADINGS: &[&str] =
        &["ID", "KIND", "STATE", "TEMPLATE", "CPUS", "MEMORY", "PROFILE", "WORKER", "CREATED"];

    fn cells(&self) -> Vec<String> {
        vec![
            self.id.clone(),
            self.kind.into(),
            self.state.into(),
            self.spec.template.clone(),
            self.spec.cpus.to_string(),
            units::show_mebibytes(self.spec.memory_mib),
            self.spec.profile.into(),
            self.worker.clone(),
            self.created.clone(),
        ]
    }
}
