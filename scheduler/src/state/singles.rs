//! Sandboxes, and tasks that are in no batch. Once ended, they move to the history files.

use mayfly_proto::limits::MIB;
use mayfly_proto::public::AuditRecord;
use mayfly_proto::types::{Exit, Outputs, RunResult};
use prost::Message;
use tonic::Status;

use super::audit::WithTask;
use super::deeds::deed;
use super::{Account, Effects, JobId, Order, State};
use crate::format::{Decide, Finished, Segment, Single, Source, Submit, Try};

const MAX_QUEUED_BYTES: u64 = 128 * MIB;
/// The queue's cost for one single, beyond its command and inputs.
const OVERHEAD_BYTES: u64 = 1024;
const MAX_WAITING_KINDS: usize = 256;
const SEGMENTS_PER_RETENTION: u64 = 8;

impl Single {
    pub fn is_waiting(&self) -> bool {
        self.worker() == 0 && self.interrupted.is_none() && !self.paused
    }
}

impl Account {
    pub(super) fn check_lanes(&self, single: &Single) -> Result<(), Status> {
        if self.lanes.len() < MAX_WAITING_KINDS || self.lanes.contains_key(&single.kind()) {
            return Ok(());
        }
        Err(Status::resource_exhausted(format!(
            "a tenant's single tasks wait for at most {MAX_WAITING_KINDS} kinds of VM"
        )))
    }
}

pub fn short_hash(bytes: impl AsRef<[u8]>) -> u64 {
    u64::from_le_bytes(*blake3::hash(bytes.as_ref()).as_bytes().first_chunk().expect("32 bytes"))
}

pub fn reused_key() -> Status {
    Status::already_exists("that idempotency key was used for a different request")
}

impl State {
    /// Fills in what admission will check. The id is not among the first `checked` that ended.
    pub(crate) fn prepare(&self, submit: &mut Submit, checked: u64) {
        submit.checked_through = self.check_recent(&submit.id, checked);
        if let (None, Some(Single { tenant, spec: Some(spec), .. })) =
            (&submit.source, submit.single.as_deref_mut())
        {
            self.pin(tenant, spec);
        }
    }

    /// `Aborted` means that the id may have ended meanwhile, or the template changed, and the
    /// caller must look again.
    pub(super) fn submit(
        &mut self,
        Submit { id, single, checked_through, source, siblings }: Submit,
        key: String,
        effects: &mut Effects,
    ) -> Result<(), Status> {
        if single.is_none() && source.is_some() {
            return Err(Status::resource_exhausted(
                "the copies can't all start beside their original",
            ));
        }
        let mut single = single
            .filter(|single| single.spec.is_some())
            .ok_or(Status::invalid_argument("no spec"))?;
        if let Some(known) = self.records.singles.get(&id) {
            return if known.fingerprint == single.fingerprint {
                Ok(())
            } else {
                Err(reused_key())
            };
        }
        if self.may_have_ended(&id, checked_through) {
            return Err(Status::aborted("the history has moved on"));
        }
        match source.as_ref().and_then(|source| source.saved.as_ref()) {
            Some(saved) => self.check_source(&single.tenant, single.spec(), saved)?,
            None => self.check_pin(&single.tenant, single.spec())?,
        }
        self.check_residency(&single.tenant)?;
        self.admit(&single.tenant, u32::try_from(1 + siblings.len()).unwrap_or(u32::MAX))?;
        let account = &self.index.accounts[&single.tenant];
        let waiting: usize = account.lanes.values().map(|lane| lane.len()).sum();
        if account.queued_bytes as u64 + waiting as u64 * OVERHEAD_BYTES >= MAX_QUEUED_BYTES {
            return Err(Status::resource_exhausted(
                "too many single tasks are waiting; send this many as a batch",
            ));
        }
        account.check_lanes(&single)?;
        let blobs =
            self.blob_keys(&single.tenant, single.inputs.iter().flat_map(|inputs| inputs.blobs()))?;
        blobs.iter().for_each(|key| self.hold_blob(key));
        self.records.track_agent(&single.tenant, &key, single.spec());
        single.key = self.key_to_keep(key);
        let Some(Source { id: original, saved, worker }) = source else {
            self.enrol(id, single);
            return Ok(());
        };
        single.saved = self.keep_saved(&single.tenant, saved.unwrap_or_default());
        (single.saved_on, single.is_copy) = (worker, true);
        for id in [id].into_iter().chain(siblings) {
            if !self.records.singles.contains_key(&id) {
                let record = deed("fork", &single.tenant, &original).with_task(&id, 0);
                effects.audit.add(AuditRecord { key: single.key.clone(), ..record });
                self.enrol(id, single.clone());
            }
        }
        // Each copy holds it now.
        self.release_manifest(&single.saved);
        Ok(())
    }

    fn enrol(&mut self, id: String, mut single: Box<Single>) {
        self.hold_manifest(&single.spec().template_digest);
        self.hold_manifest(&single.saved);
        (single.order, single.admitted) = (self.next_number(), self.records.time);
        self.index.enqueue(&id, &single);
        self.records.singles.insert(id, single);
    }

    pub(super) fn start_single(
        &mut self,
        id: &str,
        latest: Try,
        rebooted: Option<String>,
        effects: &mut Effects,
    ) -> bool {
        let unix_ms = self.time().unix_ms;
        let Some(single) = self.records.singles.get_mut(id).filter(|single| single.is_waiting())
        else {
            return false;
        };
        self.index.dequeue(single);
        (single.latest, single.rebooted) = (Some(latest), rebooted.unwrap_or_default());
        if single.is_moving() {
            // So that its new worker is told its end, and does not start the count again.
            single.is_renewed = true;
        } else if single.command.is_none() {
            (single.ends_unix_ms, single.is_renewed) = (unix_ms + single.lifetime_ms, false);
        }
        effects.touched.push(id.into());
        true
    }

    pub(super) fn requeue_single(&mut self, id: String, effects: &mut Effects) {
        self.index.enqueue(&id, &self.records.singles[&id]);
        effects.touched.push(id);
    }

    pub(super) fn interrupt_single(
        &mut self,
        id: String,
        result: RunResult,
        effects: &mut Effects,
    ) {
        let Some(single) = self.records.singles.get_mut(&id) else { return };
        single.interrupted = Some(result);
        let latest = single.latest.clone().unwrap_or_default();
        effects.orders.push((
            0,
            Order::Interrupted(self.records.attempt(&JobId::Single(id.clone()), &latest)),
        ));
        effects.touched.push(id);
    }

    pub(super) fn decide(&mut self, Decide { attempt, retry }: Decide, effects: &mut Effects) {
        let attempt = attempt.unwrap_or_default();
        let is_latest = |single: &&mut Box<Single>| {
            single.latest.as_ref().is_some_and(|latest| latest.number == attempt.number)
        };
        let single = self.records.singles.get_mut(&attempt.sandbox_id).filter(is_latest);
        match single.and_then(|single| single.interrupted.take()) {
            Some(_) if retry => self.requeue_single(attempt.sandbox_id, effects),
            Some(result) => self.finish_single(attempt.sandbox_id, result, None, effects),
            None => {}
        }
    }

    /// Ends one that is on no worker.
    pub(super) fn withdraw_single(&mut self, id: &str, exit: Exit, effects: &mut Effects) {
        let Some(single) = self.records.singles.get(id) else { return };
        if single.is_waiting() {
            self.index.dequeue(single);
        }
        let job_id = JobId::Single(id.into());
        let job = self.records.job(&job_id).expect("it was found above");
        self.audit_end((&job_id, &job), &exit, None, effects);
        let result = RunResult {
            exit: Some(exit),
            attempts: single.latest.as_ref().map_or(0, |latest| latest.count),
            queue_us: match single.paused {
                true => 0,
                false => self.time().uptime_us.saturating_sub(single.queued_us()),
            },
            ..RunResult::default()
        };
        self.finish_single(id.into(), result, Some(Outputs::default()), effects);
    }

    pub(super) fn finish_single(
        &mut self,
        id: String,
        result: RunResult,
        outputs: Option<Outputs>,
        effects: &mut Effects,
    ) {
        let single = self.records.singles.remove(&id).expect("only a live single finishes");
        self.chronicle_single((&id, &single), &result, effects);
        self.release_manifest(&single.spec().template_digest);
        self.release_manifest(&single.saved);
        let inputs = single.inputs.iter().flat_map(|inputs| inputs.blobs());
        self.blob_keys(&single.tenant, inputs)
            .iter()
            .flatten()
            .for_each(|key| self.release_blob(key));

        let now_us = self.time().uptime_us;
        if self.records.history.is_empty() {
            self.open_segment();
        }
        let mut segment = self.records.history.pop().expect("there is an open segment");
        segment.written_us = now_us;
        let blobs = self.blob_keys(&single.tenant, outputs.iter().flat_map(Outputs::blobs));
        self.hold_blobs_in(&mut segment.blobs, blobs.unwrap_or_default());

        let finished = Finished {
            tenant: single.tenant,
            fingerprint: single.fingerprint,
            spec: single.spec,
            task: single.command.is_some(),
            created_unix_ms: single.admitted.unwrap_or_default().unix_ms,
            attempt: single.latest.unwrap_or_default().number,
            result: Some(RunResult { id: id.clone(), ..result }),
            outputs,
            tags: single.tags,
        };
        let (record, tenant) = (finished.encode_to_vec(), finished.tenant);
        self.append(segment.file, &record, effects);
        self.index.account(&tenant).stored_bytes += record.len() as u64;
        *segment.charges.entry(tenant).or_default() += record.len() as u64;
        self.records.history.push(segment);

        self.count_as_ended(&id);
        effects.touched.push(id);
    }

    fn open_segment(&mut self) {
        let (file, now_us) = (self.create_file("", 0), self.time().uptime_us);
        let first = self.records.singles_ended;
        self.records.history.push(Segment {
            file,
            opened_us: now_us,
            written_us: now_us,
            first,
            ..Segment::default()
        });
    }

    pub(super) fn expire_history(&mut self, retention_us: u64) {
        let now_us = self.time().uptime_us;
        while self
            .records
            .history
            .first()
            .is_some_and(|oldest| oldest.written_us + retention_us < now_us)
        {
            let segment = self.records.history.remove(0);
            self.delete_file(segment.file);
            segment
                .charges
                .iter()
                .for_each(|(tenant, bytes)| self.index.account(tenant).stored_bytes -= bytes);
            segment.blobs.keys().for_each(|key| self.release_blob(key));
        }
        let is_full = |open: &Segment| {
            open.first < self.records.singles_ended
                && open.opened_us + retention_us / SEGMENTS_PER_RETENTION < now_us
        };
        if self.records.history.last().is_some_and(is_full) {
            self.open_segment();
        }
    }
}
