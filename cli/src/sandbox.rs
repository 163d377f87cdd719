//! `mayfly sandbox`: VMs that outlive one command.

use std::io::Seek;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::builder::NonEmptyStringValueParser;
use mayfly_client::Client;
use mayfly_proto::id::SandboxId;
use mayfly_proto::public::{Sandbox, SandboxState};
use mayfly_proto::types::{Egress, Evidence, Spec};
use serde::Serialize;

use crate::draft::Draft;
use crate::egress::EgressOptions;
use crate::listing::{Listing, Row, brief};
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
    /// List the sandboxes and tasks that have not ended, or are quarantined
    List(Listing),
}

pub async fn run(action: Action) -> Result<ExitCode> {
    let client = connect::client()?;
    let mut status = ExitCode::SUCCESS;
    match action {
        Action::Create { lifetime, idempotency_key, priority, spec } => {
            let client = client.with_priority(priority.priority);
            let key = idempotency_key.as_deref();
            let sandbox = client.create_sandbox(spec.spec()?, lifetime, key).await?;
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
        Action::Egress { id, none, egress } => {
            let egress = egress.policy()?;
            ensure!(
                none || egress.is_some(),
                "this replaces the whole policy, so give its rules with --allow, or --none"
            );
            client.set_egress(&id, egress).await?;
        }
        Action::Quarantine { id, reason } => {
            let Sandbox { evidence, exit, .. } =
                client.quarantine_sandbox(&id, &reason.unwrap_or_default()).await?;
            let evidence = evidence.with_context(|| {
                let why = exit.as_ref().and_then(crate::report::explain);
                format!(
                    "{id} has ended, but no evidence was kept{}",
                    why.map(|why| format!(" ({why})")).unwrap_or_default()
                )
            })?;
            terminal::complain(format_args!(
                "`mayfly sandbox evidence {id} --save FILE` fetches its memory and disk"
            ));
            terminal::print_line(terminal::escape(&evidence.digest))?;
        }
        Action::Evidence { id, save: Some(file), .. } => {
            let saved = save_evidence(&client, &id, &file).await;
            saved.with_context(|| format!("can't save the evidence to {}", file.display()))?;
        }
        Action::Evidence { id, save: None, .. } => {
            let is_kept =
                |sandbox: &Sandbox| sandbox.id == id.as_str() && sandbox.evidence.is_some();
            if !client.list_sandboxes().await?.iter().any(is_kept) {
                terminal::complain(format_args!("there is no evidence of {id} to delete"));
            }
            client.delete_evidence(&id).await?;
        }
        Action::List(listing) => {
            let sandboxes = client.list_sandboxes().await?;
            listing.print(&sandboxes.into_iter().map(SandboxRow::from).collect::<Vec<_>>())?;
        }
    }
    Ok(status)
}

async fn save_evidence(client: &Client, id: &SandboxId, path: &Path) -> Result<()> {
    let draft = Draft::of(path)?;
    let recorded = client.read_evidence(id, draft.file()).await?;
    draft.file().rewind()?;
    let found = blake3::Hasher::new().update_reader(draft.file())?.finalize().to_string();
    ensure!(
        found == recorded,
        "it has been altered: its digest is {found}, and {recorded} was recorded"
    );
    draft.keep()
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
    tenant: String,
    agent: String,
    allow: Vec<String>,
    secrets: Vec<String>,
    evidence: Option<EvidenceRow>,
}

#[derive(Serialize)]
struct EvidenceRow {
    bytes: u64,
    digest: String,
}

impl From<Sandbox> for SandboxRow {
    fn from(sandbox: Sandbox) -> Self {
        let spec = sandbox.spec.clone().unwrap_or_default();
        let Egress { allow, secrets, .. } = spec.egress.clone().unwrap_or_default();
        Self {
            kind: if sandbox.task { "task" } else { "sandbox" },
            state: match sandbox.state() {
                SandboxState::Queued => "queued",
                SandboxState::Starting => "starting",
                SandboxState::Running => "running",
                SandboxState::Ended => "ended",
                SandboxState::Quarantined => "quarantined",
            },
            isolation: sandbox.isolation().name(),
            created: units::show_time(sandbox.created_unix_ms),
            id: sandbox.id,
            agent: spec.agent.clone(),
            spec: spec.into(),
            worker: sandbox.worker,
            tenant: sandbox.tenant,
            allow,
            secrets,
            evidence: sandbox
                .evidence
                .map(|Evidence { bytes, digest }| EvidenceRow { bytes, digest }),
        }
    }
}

impl Row for SandboxRow {
    const HEADINGS: &[&str] = &[
        "ID", "KIND", "STATE", "TEMPLATE", "CPUS", "MEMORY", "PROFILE", "WORKER", "CREATED",
        "EGRESS",
    ];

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
            brief(&self.allow),
        ]
    }
}
