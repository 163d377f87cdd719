//! The lifecycle that singles and the tasks of batches share.
//!
//! ```text
//! waiting ─► placed ─► finished, with exactly one result
//!    ▲         │ declined, or failed by the fleet and safe to run again
//!    ├─────────┤
//!    └─ interrupted: a streamed task, whose gateway knows whether any of it was seen
//! ```
//!
//! A sandbox may also leave its worker by pausing.

use mayfly_proto::fleet::{Attempt, Ended};
use mayfly_proto::limits::{MAX_ATTEMPTS, MAX_INLINE_BYTES};
use mayfly_proto::public::Sandbox;
use mayfly_proto::types::{Exit, Outcome, Outputs, RunResult, Saved, Spec};
use tonic::Status;

use super::nodes::restored;
use super::{Effects, Order, State};
use crate::format::{Hear, Placement, Records, Single, Try};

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

    /// Unless it is its worker's.
    pub fn kernel(&self) -> Option<&String> {
        self.saved
            .filter(|_| self.single.is_none_or(|single| !single.reboots))
            .map(|saved| &saved.kernel)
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
            JobId::Batched(number, index) => format!("{}-{index}", self.batches[number].id),
        };
        Attempt { sandbox_id, number: latest.number }
    }
}

impl State {
    /// `id` is a single's, or `BATCH-INDEX`.
    pub(super) fn job_id(&self, id: &str) -> Option<JobId> {
        Some(match id.split_once('-') {
            Some((batch, index)) => {
                JobId::Batched(*self.index.batch_numbers.get(batch)?, index.parse().ok()?)
            }
            None => JobId::Single(id.into()),
        })
    }

    /// The job behind an attempt, if that is its latest and is on this worker. This is the fence
    /// against a worker that is late, or that speaks of another's work.
    pub(crate) fn held_by(&self, worker: u32, attempt: &Attempt) -> Option<JobId> {
        let id = self.job_id(&attempt.sandbox_id)?;
        let latest = self.records.placed(&id)?.latest;
        (latest.worker == worker && latest.number == attempt.number).then_some(id)
    }

    pub(crate) fn job_on(&self, worker: u32, attempt: &Attempt) -> Result<Job<'_>, Status> {
        let job = self.held_by(worker, attempt).and_then(|id| self.records.placed(&id));
        job.ok_or_else(|| Status::permission_denied("that attempt is not this worker's"))
    }

    pub(super) fn place(&mut self, placement: Placement, effects: &mut Effects) {
        let Placement { worker, single, batch, index } = placement;
        let id =
            if single.is_empty() { JobId::Batched(batch, index) } else { JobId::Single(single) };
        let Some(job) = self.records.job(&id) else { return };
        let account = &self.index.accounts[job.tenant];
        let allowed =
            self.records.tenants[job.tenant].has_room(account.vms, account.used, job.spec);
        let (host, info) = (job.single.map(Single::host), self.records.info(worker));
        if job.latest.worker != 0
            || host.zip(info).is_some_and(|(host, info)| !host.admits(info))
            || !allowed
            || job.spec.egress.is_some() && !self.records.has_egress_on(worker)
            || !self.room_on(worker).is_some_and(|room| job.spec.resources().fits_in(room))
        {
            return;
        }
        // A batch's queue has one order, so a task that must not start ends when its turn comes.
        if let JobId::Batched(number, index) = id
            && job.spec.forbids_repeating()
            && self.records.batches[&number].restored
        {
            return self.withdraw_batched(number, index, restored(), effects);
        }
        let latest = Try {
            number: job.latest.number.max(self.records.attempt_floor) + 1,
            count: job.latest.count + 1,
            worker,
            placed_us: self.time().uptime_us,
            ..Try::default()
        };
        let started = match &id {
            JobId::Single(single) => self.start_single(single, latest, effects),
            JobId::Batched(batch, index) => self.start_batched(*batch, *index, latest),
        };
        if let Some(job) = self.records.placed(&id).filter(|_| started) {
            self.index.occupy(id.clone(), &job);
            self.audit_start(&id, &job, effects);
            effects.orders.push((worker, Order::Assign(id)));
        }
    }

    /// A placed job ends when its worker says so, which may be with a result that was on its way.
    pub(super) fn stop(&mut self, id: JobId, reason: &str, effects: &mut Effects) {
        match (self.records.latest_mut(&id).filter(|latest| latest.worker != 0), &id) {
            (Some(latest), _) => {
                latest.stop.get_or_insert_with(|| reason.into());
                latest.evicted = false;
                effects.orders.push((latest.worker, Order::Stop(id)));
            }
            (None, JobId::Single(id)) => {
                self.withdraw_single(id, Exit::because(Outcome::Cancelled, reason), effects)
            }
            (None, JobId::Batched(..)) => {}
        }
    }

    pub(super) fn hear(
        &mut self,
        Hear { worker, ready, ended, declined, reconciled }: Hear,
        effects: &mut Effects,
    ) {
        if reconciled {
            self.trust(worker);
        }
        for attempt in ready {
            if let Some(latest) =
                self.held_by(worker, &attempt).and_then(|id| self.records.latest_mut(&id))
            {
                latest.ready = true;
                let single = self.records.singles.get_mut(&attempt.sandbox_id);
                single.into_iter().for_each(|single| single.is_resuming = false);
                effects.touched.push(attempt.sandbox_id);
            }
        }
        for mut ended in ended {
            let attempt = ended.attempt.take().unwrap_or_default();
            if let Some(id) = self.held_by(worker, &attempt) {
                self.end_try(id, ended, effects);
            }
            effects.orders.push((worker, Order::Forget(attempt)));
        }
        for attempt in declined {
            let Some(id) = self.held_by(worker, &attempt) else { continue };
            if let Some(latest) = self.records.latest_mut(&id) {
                latest.count -= 1;
            }
            self.fail_try(id, DECLINED.into(), true, effects);
        }
    }

    pub(super) fn fail_try(
        &mut self,
        id: JobId,
        reason: String,
        nothing_ran: bool,
        effects: &mut Effects,
    ) {
        let exit = Some(Exit::because(Outcome::InfraError, reason));
        self.end_try(id, Ended { exit, nothing_ran, ..Ended::default() }, effects);
    }

    fn end_try(&mut self, id: JobId, ended: Ended, effects: &mut Effects) {
        let now_us = self.time().uptime_us;
        let job = self.records.placed(&id).expect("only a placed job ends a try");
        self.index.vacate(&id, &job);
        let Ended { exit, start_us, warm, nothing_ran, mut outputs, evidence, paused, .. } = ended;
        let mut exit = exit.unwrap_or_default();
        let fleet_failed =
            |exit: &Exit| matches!(exit.outcome(), Outcome::InfraError | Outcome::Unspecified);
        let overrule = |exit: Exit, outcome, reason: &str| Exit {
            denied: exit.denied,
            alerts: exit.alerts,
            ..Exit::because(outcome, reason)
        };
        let may_rest = job.is_sandbox
            && evidence.is_none()
            && (job.latest.stop.is_none() || job.latest.evicted);
        let paused = paused.filter(|saved| {
            let (outcome, reason) = match (&job.latest.stop, self.check_saved(job.tenant, saved)) {
                (Some(reason), _) if !may_rest => (Outcome::Cancelled, reason.clone()),
                _ if !may_rest => return false,
                (_, Ok(())) => (Outcome::Cancelled, "the sandbox was paused".into()),
                (_, Err(flaw)) => (Outcome::InfraError, format!("can't pause: {}", flaw.message())),
            };
            exit = overrule(std::mem::take(&mut exit), outcome, &reason);
            may_rest && outcome == Outcome::Cancelled
        });
        if !fleet_failed(&exit) && !self.are_whole(job.tenant, outputs.as_ref(), job.is_collected) {
            exit = overrule(exit, Outcome::InfraError, "its output did not reach the store");
        }
        let failed = fleet_failed(&exit);
        let may_retry = failed
            && job.latest.stop.is_none()
            && job.latest.count < MAX_ATTEMPTS
            && evidence.is_none()
            && (nothing_ran || !job.spec.forbids_repeating());
        if failed {
            let cause = std::mem::take(&mut exit.reason);
            exit = match &job.latest.stop {
                Some(reason) => overrule(exit, Outcome::Cancelled, reason),
                None => overrule(exit, Outcome::InfraError, &cause),
            };
            outputs = outputs.filter(|outputs| self.are_whole(job.tenant, Some(outputs), false));
        }
        self.audit_end((&id, &job), &exit, evidence.as_ref(), effects);
        let quarantined = evidence.is_some().then(|| Sandbox {
            exit: Some(exit.clone()),
            evidence,
            ..self.job_view(&id, &job)
        });

        // No caller reaches a resumed VM before it is ready, so none has seen what is undone here.
        let is_undone = may_rest
            && job.single.is_some_and(|single| single.is_resuming)
            && (nothing_ran || failed);
        let setback = is_undone.then(|| match nothing_ran {
            true => exit.reason.clone(),
            false => format!("{}, and it may have run there for a while", exit.reason),
        });

        let worker = &self.records.workers[&job.latest.worker];
        let info = worker.info.as_ref();
        let result = RunResult {
            id: String::new(),
            exit: Some(exit),
            attempts: job.latest.count,
            worker: worker.name.clone(),
            isolation: info.map_or(0, |info| info.isolation),
            kernel: job.kernel().or(info.map(|info| &info.kernel)).cloned().unwrap_or_default(),
            queue_us: job.latest.placed_us.saturating_sub(job.admitted_us),
            start_us,
            warm,
        };
        let (safe, is_sandbox) = (nothing_ran || job.is_repeatable(), job.is_sandbox);
        let number = job.latest.worker;
        if !failed {
            let (share, held_us) =
                (job.spec.resources(), now_us.saturating_sub(job.latest.placed_us));
            let tenant = job.tenant.to_owned();
            self.records
                .tenants
                .get_mut(&tenant)
                .expect("tenants are never removed")
                .bill(share, held_us);
        }
        self.tally(number, &result);
        if let Some(sandbox) = quarantined {
            self.keep_evidence(sandbox);
        }
        if let Some(latest) = self.records.latest_mut(&id) {
            latest.worker = 0;
        }
        match id {
            JobId::Batched(batch, index) if may_retry => self.requeue_batched(batch, index),
            JobId::Batched(batch, index) => {
                self.finish_batched(batch, index, result, outputs, effects)
            }
            JobId::Single(id) if may_retry && safe => self.requeue_single(id, effects),
            JobId::Single(id) if may_retry && !is_sandbox => {
                self.interrupt_single(id, result, effects)
            }
            JobId::Single(id) => match (paused, setback) {
                (Some(saved), _) => self.pause(id, saved, result.worker, effects),
                (None, Some(setback)) => self.park(id, setback, effects),
                (None, None) => self.finish_single(id, result, outputs, effects),
            },
        }
    }

    fn are_whole(&self, tenant: &str, outputs: Option<&Outputs>, required: bool) -> bool {
        outputs.map_or(!required, |outputs| {
            let inline: usize = outputs.payloads().map(|payload| payload.data.len()).sum();
            inline <= MAX_INLINE_BYTES
                && outputs.blobs().all(|digest| self.blob(tenant, digest).is_some())
        })
    }
}
