//! The lifecycle that singles and the tasks of batches share.
//!
//! ```text
//! waiting ─► placed ─► finished, with exactly one result
//!    ▲         │ declined, or failed by the fleet and safe to run again
//!    ├─────────┤
//!    └─ interrupted: a streamed task, whose gateway knows whether any of it was seen
//! ```
//!
//! A sandbox may also leave its worker by pausing. The steps are in `starts` and `ends`.

use mayfly_proto::fleet::Attempt;
use mayfly_proto::id::{batch_of_task, task_of_batch};
use mayfly_proto::types::{Saved, Spec};
use tonic::Status;

use super::State;
use crate::format::{Records, Single, Try};

pub(super) const DECLINED: &str = "the worker declined it";

#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum JobId {
    Single(String),
    /// A batch's number, and an index into it.
    Batched(u64, u32),
}

pub struct Job<'a> {
    pub tenant: &'a str,
    /// The id of the API key that made it.
    pub key: &'a str,
    pub spec: &'a Spec,
    /// The place of `spec` among its batch's.
    pub shape: u32,
    pub policy_version: u32,
    pub latest: &'a Try,
    pub admitted_us: u64,
    pub is_sandbox: bool,
    /// Its inputs were given ahead, and nobody sees any of it before its result.
    pub is_collected: bool,
    pub single: Option<&'a Single>,
    /// What its VM goes on from.
    pub saved: Option<&'a Saved>,
}

impl Job<'_> {
    /// Whether it may run again after any amount of it has run.
    pub fn is_repeatable(&self) -> bool {
        self.is_collected && !self.spec.forbids_repeating()
    }

    /// Whether it is a sandbox that may outlive this try: nothing but a drain has stopped it.
    pub fn may_rest(&self) -> bool {
        self.is_sandbox && (self.latest.stop.is_none() || self.latest.evicted)
    }
}

const NEVER_TRIED: &Try = &Try {
    number: 0,
    count: 0,
    worker: 0,
    placed_us: 0,
    stop: None,
    ready: false,
    quarantine: false,
    heard: 0,
    evicted: false,
    kernel: String::new(),
};

impl Records {
    /// A job that is waiting, placed or interrupted. In a batch, only the next task counts as waiting.
    pub(crate) fn job(&self, id: &JobId) -> Option<Job<'_>> {
        match id {
            JobId::Single(id) => self.singles.get(id).map(|single| Job {
                tenant: &single.tenant,
                key: &single.key,
                spec: single.spec(),
                shape: 0,
                policy_version: single.policy_version,
                latest: single.latest.as_ref().unwrap_or(NEVER_TRIED),
                admitted_us: single.queued_us(),
                is_sandbox: single.command.is_none(),
                is_collected: single.inputs.is_some(),
                single: Some(single),
                saved: self.saved(&single.saved),
            }),
            JobId::Batched(number, index) => {
                let batch = self.batches.get(number)?;
                let fresh =
                    (*index == batch.next && batch.next < batch.received).then_some(NEVER_TRIED);
                let latest = fresh
                    .or_else(|| batch.running.get(index))
                    .or_else(|| batch.retries.get(index))?;
                let (place, run) = batch.run(*index);
                Some(Job {
                    tenant: &batch.tenant,
                    key: &batch.key,
                    spec: &batch.shapes[run.shapes[place] as usize],
                    shape: run.shapes[place],
                    policy_version: 0,
                    latest,
                    admitted_us: run.admitted_us,
                    is_sandbox: false,
                    is_collected: true,
                    single: None,
                    saved: None,
                })
            }
        }
    }

    pub(crate) fn placed(&self, id: &JobId) -> Option<Job<'_>> {
        self.job(id).filter(|job| job.latest.worker != 0)
    }

    /// The guest kernel that its VM has, or that its saved memory holds.
    pub(crate) fn kernel_of<'a>(&'a self, job: &Job<'a>) -> &'a str {
        match job.saved.filter(|_| !job.single.is_some_and(Single::boots_disk)) {
            Some(saved) => &saved.kernel,
            None if job.latest.worker != 0 && !job.latest.kernel.is_empty() => &job.latest.kernel,
            None => self.info(job.latest.worker).map_or("", |info| &info.kernel),
        }
    }

    pub(super) fn latest_mut(&mut self, id: &JobId) -> Option<&mut Try> {
        match id {
            JobId::Single(id) => self.singles.get_mut(id)?.latest.as_mut(),
            JobId::Batched(number, index) => self.batches.get_mut(number)?.running.get_mut(index),
        }
    }

    /// What workers call the job's latest try.
    pub(crate) fn attempt(&self, id: &JobId, latest: &Try) -> Attempt {
        let sandbox_id = match id {
            JobId::Single(id) => id.clone(),
            JobId::Batched(number, index) => task_of_batch(&self.batches[number].id, *index),
        };
        Attempt { sandbox_id, number: latest.number }
    }
}

impl State {
    /// `id` is a single's, or `BATCH-INDEX`.
    pub(super) fn job_id(&self, id: &str) -> Option<JobId> {
        Some(match batch_of_task(id) {
            Some((batch, index)) => JobId::Batched(*self.index.batch_numbers.get(&*batch)?, index),
            None => JobId::Single(id.into()),
        })
    }

    /// The job behind an attempt, if that is its latest and is on this worker. This is the fence
    /// against a worker that is late, or that speaks of another's work.
    pub(crate) fn holding(&self, worker: u32, attempt: &Attempt) -> Option<(JobId, Job<'_>)> {
        let id = self.job_id(&attempt.sandbox_id)?;
        let job = self.records.placed(&id)?;
        (job.latest.worker == worker && job.latest.number == attempt.number).then_some((id, job))
    }

    pub(crate) fn held_by(&self, worker: u32, attempt: &Attempt) -> Option<JobId> {
        self.holding(worker, attempt).map(|(id, _)| id)
    }

    pub(crate) fn job_on(&self, worker: u32, attempt: &Attempt) -> Result<Job<'_>, Status> {
        let job = self.holding(worker, attempt).map(|(_, job)| job);
        job.ok_or_else(|| Status::permission_denied("that attempt is not this worker's"))
    }
}
