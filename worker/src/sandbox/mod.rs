//! One attempt at a sandbox or a task.
//!
//! ```text
//! accepted ─► has a VM ─► runs commands ─► ended ─► forgotten ─► output taken or expired ─► deleted
//!     └──────────┴─ stopped, out of time, VMM died ─┘
//! ```
//!
//! After a restart, the journal puts it back at the step that it had reached.

pub mod collect;
mod commands;
pub mod journal;
pub mod life;
mod quarantine;
mod relay;
pub mod spool;
mod transcript;
mod vigil;

use std::sync::Arc;
use std::time::Duration;

use mayfly_proto::fleet::assignment::Work;
use mayfly_proto::fleet::{Attempt, Ended, Policy};
use mayfly_proto::id::CommandId;
use mayfly_proto::limits::MAX_RUNNING_COMMANDS;
use mayfly_proto::types::{Evidence, Exit, Inputs, Outcome, Reaction, Spec};
use mayfly_proto::{saturate, unix_time};
use parking_lot::Mutex;
use prost::Message;
use tokio::sync::{mpsc, watch};

use self::commands::Commands;
use self::journal::{CommandRecord, Journal, Record};
use self::life::{Life, Surroundings};
use self::relay::Job;
use crate::egress::Gate;
use crate::link::Schedulers;
use crate::witness::{Halt, Witness};

pub struct Sandbox {
    pub attempt: Attempt,
    tenant: String,
    spec: Spec,
    /// A task has none: it ends with its command.
    lifetime: Option<Duration>,
    inputs: Option<Inputs>,
    /// For a stored result, whose reader may never have seen the command.
    output_paths: Vec<String>,
    accepted_unix_us: u64,
    journal: Journal,
    commands: Mutex<Commands>,
    jobs: mpsc::Sender<Job>,
    pub state: watch::Sender<State>,
    pub gate: Arc<Gate>,
    witness: Arc<Witness>,
    schedulers: Schedulers,
}

#[derive(Default)]
pub struct State {
    pub has_vm: bool,
    pub warm: bool,
    evidence: Option<Evidence>,
    pub ended: Option<Ended>,
    pub forgotten: bool,
}

pub fn now_us() -> u64 {
    saturate(unix_time().as_micros())
}

impl Sandbox {
    /// `None` for a record that was never finished.
    pub fn from_record(
        journal: Journal,
        mut record: Record,
        around: &Surroundings,
    ) -> Option<Life> {
        let assignment = record.assignment.take()?;
        let accepted_unix_us = record.accepted_unix_us;
        let mut output_paths = Vec::new();
        let lifetime = match assignment.work? {
            Work::SandboxLifetimeMs(ms) => Some(Duration::from_millis(ms)),
            Work::Task(command) => {
                if assignment.inputs.is_some() {
                    output_paths.clone_from(&command.outputs);
                }
                let main = CommandRecord {
                    command: Some(command),
                    accepted_unix_us,
                    ..Default::default()
                };
                record.commands.entry(CommandId::main().to_string()).or_insert(main);
                None
            }
        };
        let (jobs, queue) = mpsc::channel(MAX_RUNNING_COMMANDS);
        let state = State {
            has_vm: !record.jail.is_empty(),
            warm: record.warm,
            evidence: record.evidence.take(),
            ended: record.ended.take(),
            forgotten: record.forgotten,
        };
        let schedulers =
            Schedulers { member: Arc::clone(&around.member), attempt: assignment.attempt? };
        let policy = record
            .policy
            .take()
            .map_or(assignment.policy, |changed| Policy::decode(&*changed).ok());
        let witness = Arc::new(Witness::new(&journal.folder));
        let gate = Gate::new(
            Arc::clone(&around.uplink),
            Arc::clone(&witness),
            schedulers.clone(),
            policy.unwrap_or_default(),
        );
        witness.recover(|sighting| gate.recall(sighting));
        if state.has_vm && gate.has_egress() {
            witness.blame_fleet("its worker restarted, which cut its network");
        }
        let sandbox = Self {
            attempt: schedulers.attempt.clone(),
            tenant: assignment.tenant,
            gate,
            witness,
            schedulers,
            spec: assignment.spec?.machine(),
            inputs: assignment.inputs,
            output_paths,
            lifetime,
            accepted_unix_us,
            journal,
            commands: Mutex::default(),
            jobs,
            state: watch::Sender::new(state),
        };
        for (id, command) in std::mem::take(&mut record.commands) {
            sandbox.enlist(&mut sandbox.commands.lock(), id.parse().ok()?, command, &record);
        }
        Some(Life { sandbox: Arc::new(sandbox), jobs: queue })
    }

    pub fn spec(&self) -> &Spec {
        &self.spec
    }

    pub fn is_task(&self) -> bool {
        self.lifetime.is_none()
    }

    pub fn stop(&self, exit: Exit) {
        self.halt(exit, Reaction::Record);
    }

    pub fn halt(&self, exit: Exit, reaction: Reaction) {
        self.witness.stop(Halt { exit, reaction, is_automatic: false });
    }

    /// Recorded first, or a restarted worker would go back to the old one.
    pub fn police(&self, policy: Policy) {
        if self.gate.enforces(&policy) {
            return;
        }
        if let Err(error) = self
            .journal
            .append(&Record { policy: Some(policy.encode_to_vec()), ..Record::default() })
        {
            self.stop(Exit::because(
                Outcome::InfraError,
                format!("the worker can't record a new policy: {error}"),
            ));
        }
        self.gate.enforce(policy);
    }

    pub fn forget(&self) {
        self.stop(Exit::because(Outcome::InfraError, "the scheduler has given up on this attempt"));
        self.state.send_modify(|state| state.forgotten = true);
    }

    /// The end of a command that was still running when its sandbox ended.
    fn cut_short(&self, exit: &Exit) -> Exit {
        match exit.outcome() {
            // It is not the command that ran out of time.
            Outcome::Timeout if !self.is_task() => {
                Exit { outcome: Outcome::Cancelled.into(), run_us: 0, ..exit.clone() }
            }
            _ => exit.clone(),
        }
    }
}
