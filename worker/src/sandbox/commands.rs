//! The commands of one sandbox, and the bounds on what the worker keeps of them.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use mayfly_proto::audit;
use mayfly_proto::id::CommandId;
use mayfly_proto::limits::{MAX_BLOB_BYTES, MAX_RUNNING_COMMANDS, MIB};
use mayfly_proto::process::BEING_PAUSED;
use mayfly_proto::types::sighting::Kind;
use mayfly_proto::types::{Command, CommandInfo, Exit, Sighting};
use tonic::Status;

use super::journal::{CommandRecord, ProcessRecord, Record};
use super::processes::Process;
use super::relay::Job;
use super::spool::{Progress, Spool};
use super::{Sandbox, now_us};

/// How many ended commands are remembered, so that a repeated request does not run one again.
const ENDED_KEPT: usize = 4096;
/// Room for the unfetched output of other commands, beyond all that one command may write.
const SHARED_OUTPUT_BYTES: u64 = 256 * MIB;

#[derive(Default)]
pub struct Commands {
    pub by_id: HashMap<CommandId, Arc<Spool>>,
    /// The oldest first.
    ended: VecDeque<Arc<Spool>>,
    stored_bytes: u64,
    /// The VM's agent is of a release that serves no processes.
    lacks_processes: bool,
}

fn unrecorded(error: std::io::Error) -> Status {
    Status::internal(format!("the worker can't record that: {error}"))
}

impl Sandbox {
    /// A task's own command.
    pub fn main(&self) -> Option<Arc<Spool>> {
        self.commands.lock().by_id.get(&CommandId::main()).filter(|_| self.is_task()).cloned()
    }

    /// Takes up the commands of a journal, or of a saved VM.
    pub(super) fn take_up(&self, mut record: Record) {
        self.gate.keep_authority(&record.authority_key);
        record.lookups.iter().for_each(|lookup| self.gate.learn(lookup));
        self.commands.lock().lacks_processes = !record.jail.is_empty() && !record.finds_processes;
        let mut commands = Vec::from_iter(std::mem::take(&mut record.commands));
        commands.sort_by_key(|(_, command)| command.accepted_unix_us);
        for (id, command) in
            commands.into_iter().filter_map(|(id, command)| Some((id.parse().ok()?, command)))
        {
            self.enlist(&mut self.commands.lock(), id, command, &record);
        }
    }

    pub fn list_commands(&self) -> Vec<CommandInfo> {
        let mut spools = Vec::from_iter(self.commands.lock().by_id.values().cloned());
        spools.sort_by_key(|spool| spool.accepted_unix_us);
        spools.iter().map(|spool| spool.info()).collect()
    }

    fn enlist(
        &self,
        commands: &mut Commands,
        id: CommandId,
        record: CommandRecord,
        marks: &Record,
    ) -> Arc<Spool> {
        let CommandRecord { command, accepted_unix_us, exit, start_us, released, argv } = record;
        let state = self.state.borrow();
        let exit = exit.or_else(|| Some(self.cut_short(state.ended.as_ref()?.exit.as_ref()?)));
        let command = command.filter(|_| exit.is_none());
        let [cancelled, cut] = [&marks.cancelled, &marks.cut]
            .map(|ids| ids.iter().any(|marked| marked == id.as_str()));
        let ProcessRecord { pid, outline, delivered } =
            marks.processes.get(id.as_str()).cloned().unwrap_or_default();
        let progress = Progress { exit, start_us, released, cut, pid, ..Progress::default() };
        let (mut spool, inputs) =
            Spool::new(&self.journal.folder, id.clone(), argv, accepted_unix_us, progress);
        spool.process = command.as_ref().or(outline.as_ref()).and_then(Process::of);
        if let Some(process) = &spool.process {
            *process.delivered.lock() = delivered.unwrap_or_default().into();
        }
        if !marks.jail.is_empty() {
            spool.recount();
        }
        if cancelled {
            spool.cancel.cancel();
        }
        let spool = Arc::new(spool);
        commands.stored_bytes += spool.stored_bytes();
        commands.by_id.insert(id, Arc::clone(&spool));
        match command {
            Some(command) => drop(self.jobs.try_send(Job {
                spool: Arc::clone(&spool),
                command,
                inputs: inputs.into(),
            })),
            None => commands.ended.push_back(Arc::clone(&spool)),
        }
        spool
    }

    /// Finds a command, or starts `new` under that id.
    pub fn command(
        &self,
        id: CommandId,
        new: Option<Command>,
        key: String,
    ) -> Result<Arc<Spool>, Status> {
        let mut commands = self.commands.lock();
        if let Some(spool) = commands.by_id.get(&id) {
            return Ok(Arc::clone(spool));
        }
        let name = &self.attempt.sandbox_id;
        let command =
            new.ok_or_else(|| Status::not_found(format!("{name} has no command {id}")))?;
        self.refuse_if_moving()?;
        if self.is_task() || self.state.borrow().ended.is_some() {
            return Err(Status::failed_precondition(format!("{name} takes no more commands")));
        }
        if !command.user.is_empty()
            || command.terminal.is_some()
            || command.builtin != 0
            || command.capture != 0
        {
            self.require_new_agent()?;
        }
        if command.is_for_a_process() && commands.lacks_processes {
            return Err(Status::failed_precondition(format!(
                "{name} was booted by a release that can't serve E2B's API; make a new sandbox"
            )));
        }
        if self.state.borrow().is_pausing {
            return Err(Status::failed_precondition(format!("{name} {BEING_PAUSED}")));
        }
        if commands.by_id.len() - commands.ended.len() >= MAX_RUNNING_COMMANDS {
            let refusal = format!("a sandbox runs at most {MAX_RUNNING_COMMANDS} commands at once");
            return Err(Status::resource_exhausted(refusal));
        }
        let argv = audit::abridge(&command.argv);
        if !self.witness.note(Sighting {
            kind: Kind::Command.into(),
            target: id.to_string(),
            key,
            argv: argv.clone(),
            ..Sighting::default()
        }) {
            return Err(Status::internal("the worker can't record that"));
        }
        let record = CommandRecord {
            command: Some(command),
            accepted_unix_us: now_us(),
            argv,
            ..Default::default()
        };
        self.note_command(&id, record.clone()).map_err(unrecorded)?;
        Ok(self.enlist(&mut commands, id, record, &Record::default()))
    }

    fn note_command(&self, id: &CommandId, record: CommandRecord) -> std::io::Result<()> {
        self.journal
            .append(&Record { commands: [(id.to_string(), record)].into(), ..Record::default() })
    }

    pub(super) fn note_exit(
        &self,
        spool: &Spool,
        exit: &Exit,
        released: bool,
    ) -> std::io::Result<()> {
        let start_us = spool.progress.borrow().start_us;
        self.note_command(
            &spool.id,
            CommandRecord {
                exit: Some(exit.clone()),
                start_us,
                released,
                argv: spool.argv.clone(),
                accepted_unix_us: spool.accepted_unix_us,
                command: None,
            },
        )
    }

    /// Recorded first, or a restarted worker would take the agent's report of it for a lie.
    pub fn cancel(&self, spool: &Spool) -> Result<(), Status> {
        if !spool.cancel.is_cancelled() {
            self.journal
                .append(&Record { cancelled: vec![spool.id.to_string()], ..Record::default() })
                .map_err(unrecorded)?;
            spool.cancel.cancel();
        }
        Ok(())
    }

    pub(super) fn retire(&self, spool: Arc<Spool>, exit: Exit) {
        let mut commands = self.commands.lock();
        spool.progress.send_modify(|progress| progress.exit = Some(exit));
        spool.process.iter().for_each(|process| process.forget_details());
        commands.ended.push_back(spool);
        if commands.ended.len() > ENDED_KEPT
            && let Some(oldest) = commands.ended.pop_front()
        {
            self.delete_output(&mut commands, &oldest);
            commands.by_id.remove(&oldest.id);
        }
        let is_known = |id: &str| id.parse().is_ok_and(|id| commands.by_id.contains_key(&id));
        let _tried_again_next_time = self.journal.compact_if_long(is_known);
    }

    /// Deletes the output of a command that has ended.
    pub fn release(&self, spool: &Spool) {
        self.delete_output(&mut self.commands.lock(), spool);
    }

    fn delete_output(&self, commands: &mut Commands, spool: &Spool) {
        let Progress { exit: Some(exit), released: false, .. } = spool.progress.borrow().clone()
        else {
            return;
        };
        // Unrecorded, missing output would pass for empty output after a restart.
        if self.note_exit(spool, &exit, true).is_ok() {
            commands.stored_bytes -= spool.stored_bytes();
            spool.delete_output();
        }
    }

    pub(super) fn max_files_out(&self) -> u64 {
        (self.spec.disk_mib * MIB).min(self.inputs.as_ref().map_or(u64::MAX, |_| MAX_BLOB_BYTES))
    }

    /// Whether a command may store more. Output that nobody is fetching makes way first.
    pub(super) fn find_room(&self, spool: &Spool, bytes: u64, max_output: u64) -> bool {
        let (mut commands, budget) =
            (self.commands.lock(), self.max_files_out() + 2 * max_output + SHARED_OUTPUT_BYTES);
        while commands.stored_bytes + bytes > budget {
            let is_abandoned =
                |ended: &&Arc<Spool>| *ended.attached.borrow() == 0 && ended.stored_bytes() > 0;
            let (before, abandoned) =
                (commands.stored_bytes, commands.ended.iter().find(is_abandoned).cloned());
            abandoned
                .into_iter()
                .for_each(|abandoned| self.delete_output(&mut commands, &abandoned));
            if commands.stored_bytes == before {
                drop(
                    self.journal
                        .append(&Record { cut: vec![spool.id.to_string()], ..Record::default() }),
                );
                return false;
            }
        }
        commands.stored_bytes += bytes;
        true
    }
}
