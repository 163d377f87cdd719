//! One attempt at a sandbox or a task.
//!
//! ```text
//! accepted ─► has a VM ─► runs commands ─► ended ─► forgotten ─► output taken or expired ─► deleted
//!     └──────────┴─ stopped, out of time, VMM died ─┘
//! ```
//!
//! After a restart, the journal puts it back at the step that it had reached.

mod collect;
mod commands;
pub mod journal;
pub mod life;
mod relay;
pub mod spool;
mod transcript;

use std::sync::Arc;
use std::time::Duration;

use mayfly_proto::fleet::assignment::Work;
use mayfly_proto::fleet::{Attempt, Ended};
use mayfly_proto::id::CommandId;
use mayfly_proto::limits::MAX_RUNNING_COMMANDS;
use mayfly_proto::types::{Exit, Inputs, Outcome, Spec};
use mayfly_proto::{saturate, unix_time};
use parking_lot::Mutex;
use tokio::sync::{mpsc, watch};

use self::commands::Commands;
use self::journal::{CommandRecord, Journal, Record};
use self::life::Life;
use self::relay::Job;

pub struct Sandbox {
    pub attempt: Attempt,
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
}

#[derive(Default)]
pub struct State {
    pub has_vm: bool,
    pub warm: bool,
    stop: Option<Exit>,
    pub ended: Option<Ended>,
    pub forgotten: bool,
}

pub fn now_us() -> u64 {
    saturate(unix_time().as_micros())
}

impl Sandbox {
    /// `None` for a record that was never finished.
    pub fn from_record(journal: Journal, mut record: Record) -> Option<Life> {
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
            stop: None,
            ended: record.ended.take(),
            forgotten: record.forgotten,
        };
        let sandbox = Self {
            attempt: assignment.attempt?,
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
        self.state.send_modify(|state| state.stop = state.stop.take().or(Some(exit)));
    }

    pub fn forget(&self) {
        self.stop(Exit::because(Outcome::InfraError, "the scheduler has given up on this attempt"));
        self.state.send_modify(|state| state.forgotten = true);
    }

    /// The end of a command that was still running when its sandbox ended.
    fn cut_short(&self, exit: &Exit) -> Exit {
        match exit.outcome() {
            // It is not the command that ran out of time.
            Outcome::Timeout if !self.is_task() => Exit::because(Outcome::Cancelled, &exit.reason),
            _ => exit.clone(),
        }
    }
}
