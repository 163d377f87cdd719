//! One attempt at a sandbox or a task.
//!
//! ```text
//! accepted ─► has a VM ─► runs commands ─► ended ─► forgotten ─► output taken or expired ─► deleted
//!     └──────────┴─ stopped, paused, VMM died ──────┘
//! ```
//!
//! After a restart, the journal puts it back at the step that it had reached.

mod collect;
mod commands;
pub mod journal;
pub mod life;
mod luggage;
mod obtain;
mod peek;
mod processes;
mod quarantine;
mod relay;
mod remote;
mod retreat;
mod saving;
pub mod spool;
pub mod tenure;
mod transcript;
mod turns;
mod vigil;

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use mayfly_proto::fleet::assignment::Work;
use mayfly_proto::fleet::{Attempt, Ended, Policy};
use mayfly_proto::id::CommandId;
use mayfly_proto::limits::MAX_RUNNING_COMMANDS;
use mayfly_proto::types::{Evidence, Exit, Inputs, Outcome, Reaction, Saved, Spec, Template};
use mayfly_proto::{saturate, unix_time};
use mayfly_telemetry::trace::{Span, Trace};
use parking_lot::Mutex;
use prost::Message;
use tokio::sync::{Semaphore, mpsc, watch};
use tonic::Status;

use self::commands::Commands;
use self::journal::{CommandRecord, Journal, Record};
use self::life::{Life, Surroundings};
use self::relay::Job;
use self::saving::SaveRequest;
use crate::agent::Remote;
use crate::egress::Gate;
use crate::link::Schedulers;
use crate::pool::Ticket;
use crate::witness::{Halt, Witness};

pub struct Sandbox {
    pub attempt: Attempt,
    tenant: String,
    spec: Spec,
    pub kernel: String,
    /// It outlives a change of the worker's own.
    vmm_version: String,
    /// Missing for `base`.
    template: Option<Template>,
    /// What its VM is restored from, if not the template's snapshot.
    saved: Option<Saved>,
    is_copy: bool,
    reboots: bool,
    /// The last release started its VM, whose agent only runs plain commands.
    has_old_agent: bool,
    /// A task has none: it ends with its command.
    lifetime: Option<Duration>,
    inputs: Option<Inputs>,
    /// For a stored result, whose reader may never have seen the command.
    output_paths: Vec<String>,
    accepted_unix_us: u64,
    journal: Journal,
    commands: Mutex<Commands>,
    jobs: mpsc::Sender<Job>,
    saves: mpsc::Sender<SaveRequest>,
    tunnels: Arc<Semaphore>,
    pub state: watch::Sender<State>,
    pub gate: Arc<Gate>,
    witness: Arc<Witness>,
    schedulers: Schedulers,
}

#[derive(Default)]
pub struct State {
    pub has_vm: bool,
    pub warm: bool,
    /// While it runs commands.
    remote: Option<Remote>,
    is_stopped: bool,
    /// The number of the save that is under way.
    saving: Option<u64>,
    is_pausing: bool,
    must_vacate: bool,
    /// The pause that is under way, or done, is not its owner's.
    is_moving: bool,
    is_revoked: bool,
    pub paused: Option<Saved>,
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
                    argv: mayfly_proto::audit::abridge(&command.argv),
                    command: Some(command),
                    accepted_unix_us,
                    ..Default::default()
                };
                record.commands.entry(CommandId::main().to_string()).or_insert(main);
                None
            }
        };
        let (jobs, queue) = mpsc::channel(MAX_RUNNING_COMMANDS);
        let (saves, save_queue) = mpsc::channel(1);
        let state = State {
            remote: None,
            is_stopped: record.is_stopped.unwrap_or_default(),
            saving: None,
            is_pausing: false,
            must_vacate: false,
            is_moving: record.vacated,
            is_revoked: record.revoked,
            paused: record
                .ended
                .as_ref()
                .map_or(record.paused.take(), |ended| ended.paused.clone()),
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
        let kernels = [
            assignment.saved.as_ref().filter(|_| !assignment.reboots).map(|saved| &saved.kernel),
            Some(&record.kernel),
            Some(&around.kernels.built_in.version),
        ];
        let kernel = kernels.into_iter().flatten().find(|kernel| !kernel.is_empty()).cloned();
        let sandbox = Self {
            attempt: schedulers.attempt.clone(),
            tenant: assignment.tenant,
            kernel: kernel.unwrap_or_default(),
            vmm_version: std::mem::take(&mut record.vmm_version),
            template: assignment.template,
            saved: assignment.saved,
            is_copy: assignment.is_copy,
            reboots: assignment.reboots,
            has_old_agent: record.kernel.is_empty() && state.has_vm,
            saves,
            tunnels: Arc::new(Semaphore::new(remote::MAX_TUNNELS)),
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
        sandbox.take_up(record);
        Some(Life { sandbox: Arc::new(sandbox), jobs: queue, saves: save_queue })
    }

    pub fn spec(&self) -> &Spec {
        &self.spec
    }

    /// From the pool, if nothing must be fetched first.
    pub fn ticket(&self, around: &Surroundings) -> Option<Ticket> {
        let kernel = around.kernels.find(&self.kernel).ok().filter(|_| self.saved.is_none())?;
        around.pool.take_known(&self.spec, kernel)
    }

    /// A saved VM's commands are known only once it has been restored.
    pub async fn knows_its_commands(&self) {
        drop(
            self.state
                .subscribe()
                .wait_for(|state| {
                    self.saved.is_none()
                        || state.remote.is_some()
                        || state.is_stopped
                        || state.ended.is_some()
                })
                .await,
        );
    }

    pub fn require_new_agent(&self) -> Result<(), Status> {
        let refusal = || {
            Status::failed_precondition(format!(
                "{} was started before its worker was upgraded, and only runs plain commands",
                self.attempt.sandbox_id
            ))
        };
        if self.has_old_agent { Err(refusal()) } else { Ok(()) }
    }

    /// The certificate that the guest must trust, if it has secrets. Its key is the VM's own, and is
    /// recorded, since processes that trust it outlive the worker and may move to another.
    fn authority(&self) -> String {
        self.gate.authority(|key| {
            drop(self.journal.append(&Record { authority_key: key, ..Record::default() }))
        })
    }

    /// `None` unless it is traced.
    fn span(&self, name: &'static str, start: SystemTime) -> Option<Span> {
        let trace = Trace::of(&self.attempt.sandbox_id)?;
        Some(trace.under_attempt(self.attempt.number, name, start))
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
