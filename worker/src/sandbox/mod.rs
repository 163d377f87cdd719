//! One attempt at a sandbox or a task.
//!
//! ```text
//! accepted ─► has a VM ─► runs commands ─► ended ─► forgotten ─► output taken or expired ─► deleted
//!     └──────────┴─ stopped, out of time, VMM died ─┘
//! ```
//!
//! After a restart, the journal puts it back at the step that it had reached.

mod collect;
pub mod journal;
pub mod life;
mod relay;
pub mod spool;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use mayfly_proto::fleet::assignment::Work;
use mayfly_proto::fleet::{Attempt, Ended};
use mayfly_proto::id::CommandId;
use mayfly_proto::limits::MAX_RUNNING_COMMANDS;
use mayfly_proto::types::{Command, Exit, Inputs, Outcome, Spec};
use mayfly_proto::{saturate, unix_time};
use parking_lot::Mutex;
use tokio::sync::{mpsc, watch};
use tonic::Status;

use self::journal::{CommandRecord, Journal, Record};
use self::life::Life;
use self::relay::Job;
use self::spool::{Progress, Spool};

pub struct Sandbox {
    pub attempt: Attempt,
    spec: Spec,
    /// A task has none: it ends with its command.
    lifetime: Option<Duration>,
    inputs: Option<Inputs>,
    accepted_unix_us: u64,
    journal: Journal,
    commands: Mutex<HashMap<CommandId, Arc<Spool>>>,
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
        let assignment = record.assignment?;
        let accepted_unix_us = record.accepted_unix_us;
        let lifetime = match assignment.work? {
            Work::SandboxLifetimeMs(ms) => Some(Duration::from_millis(ms)),
            Work::Task(command) => {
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
            ended: record.ended,
            forgotten: record.forgotten,
        };
        let sandbox = Self {
            attempt: assignment.attempt?,
            spec: assignment.spec?.machine(),
            inputs: assignment.inputs,
            lifetime,
            accepted_unix_us,
            journal,
            commands: Mutex::default(),
            jobs,
            state: watch::Sender::new(state),
        };
        for (id, command) in record.commands {
            let spool = sandbox.enlist(id.parse().ok()?, command);
            sandbox.commands.lock().insert(spool.id.clone(), spool);
        }
        Some(Life { sandbox: Arc::new(sandbox), jobs: queue })
    }

    pub fn spec(&self) -> &Spec {
        &self.spec
    }

    pub fn is_task(&self) -> bool {
        self.lifetime.is_none()
    }

    /// A task's own command.
    pub fn main(&self) -> Option<Arc<Spool>> {
        self.commands.lock().get(&CommandId::main()).filter(|_| self.is_task()).cloned()
    }

    fn enlist(&self, id: CommandId, record: CommandRecord) -> Arc<Spool> {
        let CommandRecord { command, accepted_unix_us, exit, start_us, released } = record;
        let state = self.state.borrow();
        let exit = exit.or_else(|| Some(self.cut_short(state.ended.as_ref()?.exit.as_ref()?)));
        let command = command.filter(|_| exit.is_none());
        let progress = Progress { exit, start_us, released, ..Progress::default() };
        let (spool, inputs) = Spool::new(&self.journal.folder, id, progress);
        if state.has_vm {
            spool.recount();
        }
        let spool = Arc::new(spool);
        if let Some(command) = command {
            let _never_full = self.jobs.try_send(Job {
                spool: Arc::clone(&spool),
                command,
                accepted_unix_us,
                inputs,
            });
        }
        spool
    }

    /// Finds a command, or starts `new` under that id.
    pub fn command(&self, id: CommandId, new: Option<Command>) -> Result<Arc<Spool>, Status> {
        let mut commands = self.commands.lock();
        if let Some(spool) = commands.get(&id) {
            return Ok(Arc::clone(spool));
        }
        let name = &self.attempt.sandbox_id;
        let command =
            new.ok_or_else(|| Status::not_found(format!("{name} has no command {id}")))?;
        if self.is_task() || self.state.borrow().ended.is_some() {
            return Err(Status::failed_precondition(format!("{name} takes no more commands")));
        }
        let running =
            || commands.values().filter(|spool| spool.progress.borrow().exit.is_none()).count();
        if commands.len() >= MAX_RUNNING_COMMANDS && running() >= MAX_RUNNING_COMMANDS {
            let refusal = format!("a sandbox runs at most {MAX_RUNNING_COMMANDS} commands at once");
            return Err(Status::resource_exhausted(refusal));
        }
        let record = CommandRecord {
            command: Some(command),
            accepted_unix_us: now_us(),
            ..Default::default()
        };
        self.note_command(&id, record.clone()).map_err(|error| {
            Status::internal(format!("the worker can't record the command: {error}"))
        })?;
        let spool = self.enlist(id.clone(), record);
        commands.insert(id, Arc::clone(&spool));
        Ok(spool)
    }

    fn note_command(&self, id: &CommandId, record: CommandRecord) -> std::io::Result<()> {
        self.journal
            .append(&Record { commands: [(id.to_string(), record)].into(), ..Record::default() })
    }

    /// Deletes the output of a command that has ended.
    pub fn release(&self, spool: &Spool) {
        let Progress { exit: exit @ Some(_), start_us, .. } = spool.progress.borrow().clone()
        else {
            return;
        };
        let record = CommandRecord { exit, start_us, released: true, ..CommandRecord::default() };
        // Unrecorded, missing output would pass for empty output after a restart.
        if self.note_command(&spool.id, record).is_ok() {
            spool.delete_output();
        }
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
