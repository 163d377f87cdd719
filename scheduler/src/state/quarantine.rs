//! Quarantines of VMs and of workers, and the evidence that they leave.

use mayfly_proto::QUARANTINED;
use mayfly_proto::public::{Sandbox, SandboxState};
use tonic::Status;

use super::{Effects, State};
use crate::format::{Stop, Worker};

impl Worker {
    pub(super) fn refuse_if_quarantined(&self) -> Result<(), Status> {
        if !self.quarantined {
            return Ok(());
        }
        let name = &self.name;
        Err(Status::permission_denied(format!(
            "{name} {QUARANTINED}; rebuild its host, run `mayfly node remove {name}`, and join with an empty folder"
        )))
    }
}

impl State {
    /// It overrules a plain stop that the worker has not yet carried out.
    pub(super) fn quarantine(&mut self, Stop { id, reason }: Stop, effects: &mut Effects) {
        let Some(id) = self.job_id(&id) else { return };
        if let Some(latest) = self.records.latest_mut(&id).filter(|latest| !latest.quarantine) {
            (latest.quarantine, latest.stop) = (true, None);
        }
        let colon = if reason.is_empty() { "" } else { ": " };
        self.stop(id, &format!("quarantined{colon}{reason}"), effects);
    }

    /// Whether the job's worker has yet to answer an order to quarantine it.
    pub fn is_being_quarantined(&self, id: &str) -> bool {
        let job = self.job_id(id).and_then(|id| self.records.placed(&id));
        job.is_some_and(|job| job.latest.quarantine)
    }

    pub(super) fn keep_evidence(&mut self, sandbox: Sandbox) {
        let state = SandboxState::Quarantined.into();
        self.records.evidence.insert(sandbox.id.clone(), Sandbox { state, ..sandbox });
    }

    pub(super) fn quarantine_node(
        &mut self,
        name: &str,
        effects: &mut Effects,
    ) -> Result<(), Status> {
        if self.records.schedulers.contains_key(name) {
            return Err(Status::failed_precondition(format!(
                "{name} is a scheduler, and only workers are quarantined; `mayfly node remove {name}` shuts it out"
            )));
        }
        let (_, worker) = self.worker_mut(name)?;
        worker.quarantined = true;
        let token = worker.joined_with.clone();
        self.records.join_tokens.remove(&token);
        self.lose(name, "was quarantined", effects);
        Ok(())
    }

    /// Under any name.
    pub(crate) fn refuse_quarantined_key(&self, public_key: &[u8]) -> Result<(), Status> {
        let workers = self.records.workers.values().filter(|worker| worker.quarantined);
        let mut holders = workers.filter(|worker| worker.public_key == public_key);
        holders.try_for_each(Worker::refuse_if_quarantined)
    }
}
