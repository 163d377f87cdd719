//! The audit log. An entry's records are drafted as it is applied, and then chained into the
//! archive, so every replica holds the same bytes and the state holds the chain's head.

use std::collections::BTreeMap;
use std::ops::Range;

use bytes::Bytes;
use mayfly_proto::fleet::Testimony;
use mayfly_proto::limits::MAX_REASON_BYTES;
use mayfly_proto::public::audit_record::Kind;
use mayfly_proto::public::settings::Exposure;
use mayfly_proto::public::{AuditRecord, AuditTask};
use mayfly_proto::types::{Evidence, Exit, Spec};
use prost::Message;

use super::jobs::Job;
use super::{Effects, JobId, Reply, State};
use crate::format::{Batch, Queued, Single, Testify};

const BLOCK_BYTES: usize = 512 << 10;
/// Of a `queued` record, so that none makes a block much larger.
const QUEUED_BYTES: usize = 128 << 10;
/// What protobuf puts before each of `AuditBlock.records`, and each of `AuditRecord.tasks`.
const RECORD_TAG: u8 = (3 << 3) | 2;
const TASK_TAG: u8 = (10 << 3) | 2;

/// The records of one entry.
#[derive(Default)]
pub(super) struct Draft {
    lines: Vec<Line>,
    /// The bytes of the lines that are `Encoded`.
    encoded: Vec<u8>,
    /// The latest record of tasks. Each reuses the memory of the one before.
    of_tasks: AuditRecord,
    /// That record is the last, and is not among the lines yet.
    is_pending: bool,
    /// Its kind, batch, shape, worker and `Try.kernel`, if more tasks may join it.
    open: Option<(Kind, u64, u32, u32, String)>,
}

enum Line {
    /// With more of its fields, already encoded.
    Record(Box<AuditRecord>, Bytes),
    Encoded(Range<usize>),
}

impl Draft {
    /// Returns its place.
    pub fn add(&mut self, record: AuditRecord) -> usize {
        self.add_with(record, Bytes::new())
    }

    fn add_with(&mut self, record: AuditRecord, encoded: Bytes) -> usize {
        self.close();
        self.lines.push(Line::Record(record.into(), encoded));
        self.lines.len() - 1
    }

    fn close(&mut self) {
        self.open = None;
        if std::mem::take(&mut self.is_pending) {
            let start = self.encoded.len();
            self.of_tasks.encode_raw(&mut self.encoded);
            self.lines.push(Line::Encoded(start..self.encoded.len()));
        }
    }

    pub fn refuse(&mut self, place: usize, refusal: &str) {
        let Line::Record(record, _) = &mut self.lines[place] else {
            unreachable!("`add` gave the place")
        };
        record.refusal = refusal.into();
    }

    pub fn add_queued(&mut self, batch: &Batch, key: &str, queued: Vec<Queued>) {
        for Queued { shape, tasks } in queued {
            let record = AuditRecord {
                kind: Kind::Queued.into(),
                tenant: batch.tenant.clone(),
                key: key.into(),
                id: batch.id.clone(),
                spec: batch.shapes.get(shape as usize).and_then(only_agent),
                ..AuditRecord::default()
            };
            self.add_with(record, tasks);
        }
    }
}

/// Encodes a batch's tasks, each given with its shape. A gateway does it for all the replicas.
pub fn describe_queued(tasks: impl IntoIterator<Item = (u32, AuditTask)>) -> Vec<Queued> {
    let (mut tasks, mut queued) = (tasks.into_iter().peekable(), Vec::new());
    while let Some(&(shape, _)) = tasks.peek() {
        let mut encoded = Vec::new();
        while let Some((_, task)) =
            tasks.next_if(|(next, _)| *next == shape && encoded.len() < QUEUED_BYTES)
        {
            encoded.push(TASK_TAG);
            task.encode_length_delimited(&mut encoded).expect("a vector grows");
        }
        queued.push(Queued { shape, tasks: encoded.into() });
    }
    queued
}

fn only_agent(spec: &Spec) -> Option<Spec> {
    (!spec.agent.is_empty()).then(|| Spec { agent: spec.agent.clone(), ..Spec::default() })
}

pub(super) trait WithTask {
    /// `id` is a single's, or `BATCH-INDEX`.
    fn with_task(self, id: &str, attempt: u32) -> Self;
}

impl WithTask for AuditRecord {
    fn with_task(self, id: &str, attempt: u32) -> Self {
        let batched = mayfly_proto::id::batch_of_task(id);
        let (id, index) = batched.map_or((id.into(), None), |(id, index)| (id, Some(index)));
        let tasks = vec![AuditTask { index, attempt, ..AuditTask::default() }];
        Self { id: id.into(), tasks, ..self }
    }
}

/// Why it booted afresh, if it did, and how others than its tenant can reach it.
fn describe_start(single: &Single) -> String {
    let notes = [
        (!single.rebooted.is_empty()).then_some(&*single.rebooted),
        (single.exposure() == Exposure::Open).then_some("its ports are open"),
        single.settings.iter().any(|settings| settings.wakes_on_use).then_some("it wakes on use"),
    ];
    Vec::from_iter(notes.into_iter().flatten()).join("; ")
}

impl State {
    fn name_worker(&self, record: &mut AuditRecord, worker: u32) {
        let worker = self.records.workers.get(&worker);
        let info = worker.and_then(|worker| worker.info.as_ref());
        worker.map_or("", |worker| &worker.name).clone_into(&mut record.worker);
        info.map_or("", |info| &info.kernel).clone_into(&mut record.kernel);
        info.map_or("", |info| &info.host_kernel).clone_into(&mut record.host_kernel);
        record.isolation = info.map_or(0, |info| info.isolation);
    }

    fn name_job(&self, record: &mut AuditRecord, kind: Kind, job: &Job) {
        record.kind = kind.into();
        record.spec = match kind {
            Kind::Started | Kind::Policy => Some(job.spec.clone()),
            _ => only_agent(job.spec),
        };
        self.name_worker(record, job.latest.worker);
        // Or the kill of a sandbox that paused long ago would pass for the last use of its kernel.
        if job.latest.worker != 0 || !self.has_rollouts() {
            self.records.kernel_of(job).clone_into(&mut record.kernel);
        }
        job.tenant.clone_into(&mut record.tenant);
        job.key.clone_into(&mut record.key);
    }

    /// Less its id and its tasks.
    pub(super) fn record_of(&self, kind: Kind, job: &Job) -> AuditRecord {
        let mut record = AuditRecord::default();
        self.name_job(&mut record, kind, job);
        record
    }

    /// The record that the task is then in, which it shares with those like it just before.
    fn audit_task<'a>(
        &self,
        kind: Kind,
        (id, job): (&JobId, &Job),
        detail: &str,
        mut task: AuditTask,
        draft: &'a mut Draft,
    ) -> &'a mut AuditRecord {
        let (id, group) = match id {
            JobId::Single(id) => (id, None),
            JobId::Batched(number, index) => {
                task.index = Some(*index);
                let group =
                    (kind, *number, job.shape, job.latest.worker, job.latest.kernel.clone());
                (&self.records.batches[number].id, Some(group))
            }
        };
        if group.is_none() || draft.open != group || draft.of_tasks.detail != detail {
            draft.close();
            (draft.open, draft.is_pending) = (group, true);
            let record = &mut draft.of_tasks;
            self.name_job(record, kind, job);
            id.clone_into(&mut record.id);
            detail.clone_into(&mut record.detail);
            record.tasks.clear();
            (record.unix_ms, record.evidence) = (self.time().unix_ms, None);
        }
        draft.of_tasks.tasks.push(task);
        &mut draft.of_tasks
    }

    pub(super) fn audit_start(&self, id: &JobId, job: &Job, effects: &mut Effects) {
        let mut task = AuditTask::default();
        // What a batch's task runs is in its `queued` record.
        if let Some(single) = job.single
            && let Some(command) = &single.command
        {
            task = AuditTask::running(command, single.inputs.as_ref());
        }
        task.attempt = job.latest.number;
        let detail = job.single.map(describe_start).unwrap_or_default();
        self.audit_task(Kind::Started, (id, job), &detail, task, &mut effects.audit);
    }

    /// For a job that is on no worker, the attempt is zero.
    pub(super) fn audit_end(
        &self,
        (id, job): (&JobId, &Job),
        exit: &Exit,
        evidence: Option<&Evidence>,
        effects: &mut Effects,
    ) {
        let task = AuditTask {
            attempt: if job.latest.worker == 0 { 0 } else { job.latest.number },
            outcome: exit.outcome,
            exit_code: exit.exit_code,
            ..AuditTask::default()
        };
        let reason = &exit.reason[..exit.reason.floor_char_boundary(MAX_REASON_BYTES)];
        let draft = &mut effects.audit;
        // Evidence belongs to one task, which therefore has the record to itself.
        draft.open.take_if(|_| evidence.is_some());
        self.audit_task(Kind::Ended, (id, job), reason, task, draft).evidence = evidence.cloned();
        draft.open.take_if(|_| evidence.is_some());
    }

    pub(super) fn audit_policy(&self, id: &JobId, key: String, effects: &mut Effects) {
        let job = self.records.job(id).expect("it has just been changed");
        let task = AuditTask { attempt: job.latest.number, ..AuditTask::default() };
        self.audit_task(Kind::Policy, (id, &job), "", task, &mut effects.audit).key = key;
    }

    /// Answers with where the next testimony must start.
    pub(super) fn testify(
        &mut self,
        Testify { worker, testimony }: Testify,
        effects: &mut Effects,
    ) -> Reply {
        let Testimony { attempt, start, end, sightings } = testimony.unwrap_or_default();
        let (attempt, (number, worker)) = (attempt.unwrap_or_default(), self.worker_mut(&worker)?);
        worker.refuse_if_quarantined()?;
        let held = self.held_by(number, &attempt);
        if let Some(latest) = held.as_ref().and_then(|id| self.records.latest_mut(id)) {
            if latest.heard != start {
                return Ok(latest.heard.to_string());
            }
            latest.heard = end;
        }
        // What a lost worker saw still matters, but nothing shows whose VM it was, and a worker
        // must not be able to write into any tenant's log.
        let mut record = AuditRecord { kind: Kind::Sighting.into(), ..AuditRecord::default() };
        match held.and_then(|id| self.records.placed(&id)) {
            Some(job) => self.name_job(&mut record, Kind::Sighting, &job),
            None => self.name_worker(&mut record, number),
        }
        let record = record.with_task(&attempt.sandbox_id, attempt.number);
        for sighting in sightings {
            let key = if sighting.key.is_empty() { &record.key } else { &sighting.key }.clone();
            effects.audit.add(AuditRecord { key, sighting: Some(sighting), ..record.clone() });
        }
        Ok(end.to_string())
    }

    pub(super) fn write_audit(&mut self, effects: &mut Effects) {
        effects.audit.close();
        let Draft { lines, encoded, .. } = std::mem::take(&mut effects.audit);
        if !self.is_upgraded() {
            return;
        }
        let (mut block, mut charges, count) =
            (Vec::with_capacity(encoded.len().min(BLOCK_BYTES)), BTreeMap::new(), lines.len());
        for (mut line, written) in lines.into_iter().zip(1..) {
            if block.is_empty() {
                // A link's fields are a block's first two.
                self.audit_head().encode(&mut block).expect("a vector grows");
            }
            let (record, rest) = match &mut line {
                Line::Record(record, rest) => {
                    record.unix_ms = self.time().unix_ms;
                    (Some(&**record), &rest[..])
                }
                Line::Encoded(range) => (None, &encoded[range.clone()]),
            };
            let size = record.map_or(0, Message::encoded_len);
            // A guest decides how many of these there are, so a quota must bound them.
            if let Some(record) = record
                && record.kind() == Kind::Sighting
                && !record.tenant.is_empty()
            {
                *charges.entry(record.tenant.clone()).or_default() += size as u64;
            }
            block.push(RECORD_TAG);
            prost::encode_length_delimiter(size + rest.len(), &mut block).expect("a vector grows");
            record.into_iter().for_each(|record| record.encode_raw(&mut block));
            block.extend_from_slice(rest);
            if block.len() >= BLOCK_BYTES || written == count {
                self.chain(&block, std::mem::take(&mut charges), effects);
                block.clear();
            }
        }
    }
}
