//! How a try ends, and what then becomes of its job.

use mayfly_proto::fleet::Ended;
use mayfly_proto::limits::{MAX_ATTEMPTS, MAX_INLINE_BYTES};
use mayfly_proto::public::Sandbox;
use mayfly_proto::types::{Evidence, Exit, Outcome, Outputs, RunResult, Saved};

use super::jobs::{DECLINED, Job};
use super::{Effects, JobId, Order, State};
use crate::format::Hear;

/// What the fleet makes of a worker's report.
struct Verdict {
    exit: Exit,
    outputs: Option<Outputs>,
    evidence: Option<Evidence>,
    is_billed: bool,
    sequel: Sequel,
}

enum Sequel {
    Finish,
    Retry,
    /// Its gateway decides between those two.
    Interrupt,
    Pause(Box<Saved>),
    Move(Box<Saved>),
    /// A resume is undone, for this reason.
    StayPaused(String),
}

fn fleet_failed(exit: &Exit) -> bool {
    matches!(exit.outcome(), Outcome::InfraError | Outcome::Unspecified)
}

fn overrule(exit: Exit, outcome: Outcome, reason: &str) -> Exit {
    Exit { denied: exit.denied, alerts: exit.alerts, ..Exit::because(outcome, reason) }
}

impl State {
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

    /// What can run again elsewhere does, and the rest is cancelled.
    pub(super) fn evict_job(&mut self, id: JobId, reason: &str, effects: &mut Effects) {
        let job = self.records.placed(&id).expect("only a placed job is evicted");
        if job.is_repeatable() && !job.latest.quarantine {
            let attempt = self.records.attempt(&id, job.latest);
            let worker = job.latest.worker;
            effects.orders.push((worker, Order::Forget(attempt)));
            // A rollout may evict a long task from one host after another, and must not use up its tries.
            if self.records.workers[&worker].upgrading {
                self.records.latest_mut(&id).into_iter().for_each(|latest| latest.count -= 1);
            }
            return self.fail_try(id, reason.into(), false, effects);
        }
        let is_spared = job.may_rest();
        self.stop(id.clone(), reason, effects);
        self.records.latest_mut(&id).into_iter().for_each(|latest| latest.evicted = is_spared);
    }

    fn end_try(&mut self, id: JobId, ended: Ended, effects: &mut Effects) {
        let now_us = self.time().uptime_us;
        let job = self.records.placed(&id).expect("only a placed job ends a try");
        self.index.vacate(&id, &job);
        let (start_us, warm) = (ended.start_us, ended.warm);
        let Verdict { exit, outputs, evidence, is_billed, sequel } = self.judge(&job, ended);
        self.audit_end((&id, &job), &exit, evidence.as_ref(), effects);
        let quarantined = evidence.is_some().then(|| Sandbox {
            exit: Some(exit.clone()),
            evidence,
            ..self.job_view(&id, &job)
        });
        let number = job.latest.worker;
        let worker = &self.records.workers[&number];
        let result = RunResult {
            id: String::new(),
            exit: Some(exit),
            attempts: job.latest.count,
            worker: worker.name.clone(),
            isolation: worker.info.as_ref().map_or(0, |info| info.isolation),
            kernel: self.records.kernel_of(&job).into(),
            queue_us: job.latest.placed_us.saturating_sub(job.admitted_us),
            start_us,
            warm,
        };
        self.chronicle_try((&id, &job), &result, effects);
        if is_billed {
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
        let is_last = matches!((&id, &sequel), (JobId::Single(_), Sequel::Finish));
        if !is_last && let Some(latest) = self.records.latest_mut(&id) {
            latest.worker = 0;
        }
        match (id, sequel) {
            (JobId::Batched(batch, index), Sequel::Retry) => self.requeue_batched(batch, index),
            (JobId::Batched(batch, index), _) => {
                self.finish_batched(batch, index, result, outputs, effects)
            }
            (JobId::Single(id), Sequel::Finish) => self.finish_single(id, result, outputs, effects),
            (JobId::Single(id), Sequel::Retry) => self.requeue_single(id, effects),
            (JobId::Single(id), Sequel::Interrupt) => self.interrupt_single(id, result, effects),
            (JobId::Single(id), Sequel::Pause(saved)) => {
                self.pause(id, *saved, result.worker, effects)
            }
            (JobId::Single(id), Sequel::Move(saved)) => {
                self.pause(id.clone(), *saved, result.worker, effects);
                self.begin_move(id, effects);
            }
            (JobId::Single(id), Sequel::StayPaused(setback)) => self.park(id, setback, effects),
        }
    }

    fn judge(&self, job: &Job, ended: Ended) -> Verdict {
        let Ended { exit, nothing_ran, mut outputs, evidence, paused, vacated, revoked, .. } =
            ended;
        let mut exit = exit.unwrap_or_default();
        let may_rest = job.may_rest() && evidence.is_none();
        let paused = paused.filter(|saved| {
            let (outcome, reason) = match (&job.latest.stop, self.check_saved(job.tenant, saved)) {
                (Some(reason), _) if !may_rest => (Outcome::Cancelled, reason.clone()),
                _ if !may_rest => return false,
                (_, Ok(())) if vacated => (Outcome::Cancelled, "the sandbox was moved".into()),
                (_, Ok(())) => (Outcome::Cancelled, "the sandbox was paused".into()),
                (_, Err(flaw)) => (Outcome::InfraError, format!("can't pause: {}", flaw.message())),
            };
            exit = overrule(std::mem::take(&mut exit), outcome, &reason);
            may_rest && outcome == Outcome::Cancelled
        });
        let is_cut_short = revoked && paused.is_none() && exit.outcome() == Outcome::Cancelled;
        if !fleet_failed(&exit)
            && !is_cut_short
            && !self.are_whole(job.tenant, outputs.as_ref(), job.is_collected)
        {
            exit = overrule(exit, Outcome::InfraError, "its output did not reach the store");
        }
        let (failed, is_safe) = (fleet_failed(&exit), nothing_ran || job.is_repeatable());
        let may_retry = (failed || is_cut_short && is_safe)
            && job.latest.stop.is_none()
            && job.latest.count < MAX_ATTEMPTS
            // No other worker has the VM of such a copy. Format 2 had none.
            && job.saved.is_none_or(|saved| saved.kept_as().is_none())
            && evidence.is_none()
            && (nothing_ran || !job.spec.forbids_repeating());
        if failed {
            let cause = std::mem::take(&mut exit.reason);
            exit = match &job.latest.stop {
                Some(reason) => overrule(exit, Outcome::Cancelled, reason),
                None => overrule(exit, Outcome::InfraError, &cause),
            };
        }
        if failed || is_cut_short {
            outputs = outputs.filter(|outputs| self.are_whole(job.tenant, Some(outputs), false));
        }
        // No caller reaches a resumed VM before it is ready, so none has seen what is undone here.
        let may_undo = may_rest && job.single.is_some_and(|single| single.is_resuming);
        let sequel = match paused {
            _ if may_retry && is_safe => Sequel::Retry,
            _ if may_retry && !job.is_sandbox => Sequel::Interrupt,
            Some(saved) if vacated => Sequel::Move(saved.into()),
            Some(saved) => Sequel::Pause(saved.into()),
            None if may_undo && nothing_ran => Sequel::StayPaused(exit.reason.clone()),
            None if may_undo && (failed || is_cut_short) => Sequel::StayPaused(format!(
                "{}, and it may have run there for a while",
                exit.reason
            )),
            None => Sequel::Finish,
        };
        Verdict { exit, outputs, evidence, is_billed: !failed && !may_retry, sequel }
    }

    fn are_whole(&self, tenant: &str, outputs: Option<&Outputs>, required: bool) -> bool {
        outputs.map_or(!required, |outputs| {
            let inline: usize = outputs.payloads().map(|payload| payload.data.len()).sum();
            inline <= MAX_INLINE_BYTES
                && outputs.blobs().all(|digest| self.blob(tenant, digest).is_some())
        })
    }
}
