//! The audit log. An entry's records are drafted as it is applied, and then chained into the
//! archive, so every replica holds the same bytes and the state holds the chain's head.

use std::collections::BTreeMap;

use bytes::Bytes;
use mayfly_proto::fleet::{FileSpan, Testimony};
use mayfly_proto::limits::{MAX_REASON_BYTES, MIB};
use mayfly_proto::public::audit_record::Kind;
use mayfly_proto::public::settings::Exposure;
use mayfly_proto::public::{AuditLink, AuditQuery, AuditRecord, AuditTask};
use mayfly_proto::types::{Evidence, Exit, Spec};
use prost::Message;

use super::jobs::Job;
use super::{Effects, JobId, Reply, State};
use crate::format::{AuditSegment, Batch, Queued, Single, Testify};

const BLOCK_BYTES: usize = 512 << 10;
/// Of a `queued` record, so that none makes a block much larger.
const QUEUED_BYTES: usize = 128 << 10;
/// A reader starts at the beginning of a segment.
const SEGMENT_BYTES: u64 = 32 * MIB;
const SEGMENTS_PER_RETENTION: u64 = 8;
/// What protobuf puts before each of `AuditBlock.records`, and each of `AuditRecord.tasks`.
const RECORD_TAG: u8 = (3 << 3) | 2;
const TASK_TAG: u8 = (10 << 3) | 2;

/// The records of one entry.
#[derive(Default)]
pub(super) struct Draft {
    /// Each with more of its fields, already encoded.
    lines: Vec<(AuditRecord, Bytes)>,
    /// The last record's kind, batch, shape, worker and `Try.kernel`, if more tasks may join it.
    open: Option<(Kind, u64, u32, u32, String)>,
}

/// A segment as it is now, and the links that it must start and end with.
pub(crate) struct Stretch {
    pub span: FileSpan,
    pub first: AuditLink,
    pub next: AuditLink,
}

impl Draft {
    /// Returns its place.
    pub fn add(&mut self, record: AuditRecord) -> usize {
        self.add_with(record, Bytes::new())
    }

    fn add_with(&mut self, record: AuditRecord, encoded: Bytes) -> usize {
        self.open = None;
        self.lines.push((record, encoded));
        self.lines.len() - 1
    }

    pub fn refuse(&mut self, place: usize, refusal: &str) {
        self.lines[place].0.refusal = refusal.into();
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
    fn record_on(&self, kind: Kind, worker: u32) -> AuditRecord {
        let worker = self.records.workers.get(&worker);
        let info = worker.and_then(|worker| worker.info.as_ref());
        AuditRecord {
            kind: kind.into(),
            worker: worker.map(|worker| worker.name.clone()).unwrap_or_default(),
            kernel: info.map(|info| info.kernel.clone()).unwrap_or_default(),
            host_kernel: info.map(|info| info.host_kernel.clone()).unwrap_or_default(),
            isolation: info.map_or(0, |info| info.isolation),
            ..AuditRecord::default()
        }
    }

    /// Less its id and its tasks.
    pub(super) fn record_of(&self, kind: Kind, job: &Job) -> AuditRecord {
        let spec = match kind {
            Kind::Started | Kind::Policy => Some(job.spec.clone()),
            _ => only_agent(job.spec),
        };
        let mut record = self.record_on(kind, job.latest.worker);
        // Or the kill of a sandbox that paused long ago would pass for the last use of its kernel.
        if job.latest.worker != 0 || !self.has_rollouts() {
            self.records.kernel_of(job).clone_into(&mut record.kernel);
        }
        AuditRecord { tenant: job.tenant.into(), key: job.key.into(), spec, ..record }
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
        let group = match *id {
            JobId::Single(_) => None,
            JobId::Batched(number, index) => {
                task.index = Some(index);
                Some((kind, number, job.shape, job.latest.worker, job.latest.kernel.clone()))
            }
        };
        let joins = group.is_some()
            && draft.open == group
            && draft.lines.last().is_some_and(|(last, _)| last.detail == detail);
        if !joins {
            let id = match id {
                JobId::Single(id) => id.clone(),
                JobId::Batched(number, _) => self.records.batches[number].id.clone(),
            };
            draft.add(AuditRecord { id, detail: detail.into(), ..self.record_of(kind, job) });
            draft.open = group;
        }
        let (record, _) = draft.lines.last_mut().expect("it is not empty");
        record.tasks.push(task);
        record
    }

    pub(super) fn audit_start(&self, id: &JobId, job: &Job, effects: &mut Effects) {
        let mut task = AuditTask::default();
        // What a batch's task runs is in its `queued` record.
        if let JobId::Single(id) = id
            && let single = &self.records.singles[id]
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
        let record = match held.and_then(|id| self.records.placed(&id)) {
            Some(job) => self.record_of(Kind::Sighting, &job),
            None => self.record_on(Kind::Sighting, number),
        };
        let record = record.with_task(&attempt.sandbox_id, attempt.number);
        for sighting in sightings {
            let key = if sighting.key.is_empty() { &record.key } else { &sighting.key }.clone();
            effects.audit.add(AuditRecord { key, sighting: Some(sighting), ..record.clone() });
        }
        Ok(end.to_string())
    }

    pub(super) fn write_audit(&mut self, effects: &mut Effects) {
        let lines = std::mem::take(&mut effects.audit).lines;
        if !self.is_upgraded() {
            return;
        }
        let (mut block, mut charges, count) = (Vec::new(), BTreeMap::new(), lines.len());
        for ((mut record, encoded), written) in lines.into_iter().zip(1..) {
            if block.is_empty() {
                // A link's fields are a block's first two.
                self.audit_head().encode(&mut block).expect("a vector grows");
            }
            record.unix_ms = self.time().unix_ms;
            // A guest decides how many of these there are, so a quota must bound them.
            if record.kind() == Kind::Sighting && !record.tenant.is_empty() {
                *charges.entry(record.tenant.clone()).or_default() += record.encoded_len() as u64;
            }
            block.push(RECORD_TAG);
            prost::encode_length_delimiter(record.encoded_len() + encoded.len(), &mut block)
                .and_then(|()| record.encode(&mut block))
                .expect("a vector grows");
            block.extend_from_slice(&encoded);
            if block.len() >= BLOCK_BYTES || written == count {
                self.chain(&block, std::mem::take(&mut charges), effects);
                block.clear();
            }
        }
    }

    fn chain(&mut self, block: &[u8], charges: BTreeMap<String, u64>, effects: &mut Effects) {
        let (head, time) = (self.audit_head(), self.time());
        let open = self.records.audit.pop_if(|last| !last.closed);
        let mut segment = open.unwrap_or_else(|| AuditSegment {
            file: self.create_file("", 0),
            first: Some(head.clone()),
            opened_us: time.uptime_us,
            earliest_unix_ms: u64::MAX,
            ..AuditSegment::default()
        });
        segment.closed = self.append(segment.file, block, effects) >= SEGMENT_BYTES;
        for (tenant, bytes) in charges {
            self.index.account(&tenant).stored_bytes += bytes;
            *segment.charges.entry(tenant).or_default() += bytes;
        }
        segment.written_us = time.uptime_us;
        segment.earliest_unix_ms = segment.earliest_unix_ms.min(time.unix_ms);
        segment.latest_unix_ms = segment.latest_unix_ms.max(time.unix_ms);
        self.records.audit.push(segment);
        self.records.audit_head = Some(head.after(block));
    }

    pub(super) fn expire_audit(&mut self, retention_us: u64) {
        let now_us = self.time().uptime_us;
        let is_older = |then_us: u64, age_us: u64| now_us.saturating_sub(then_us) > age_us;
        let segments = &mut self.records.audit;
        if let Some(last) = segments.last_mut() {
            last.closed |= is_older(last.opened_us, retention_us / SEGMENTS_PER_RETENTION);
        }
        let expired = segments.iter().take_while(|one| is_older(one.written_us, retention_us));
        for segment in Vec::from_iter(segments.drain(..expired.count())) {
            self.delete_file(segment.file);
            segment
                .charges
                .iter()
                .for_each(|(tenant, bytes)| self.index.account(tenant).stored_bytes -= bytes);
        }
    }

    pub(crate) fn audit_head(&self) -> AuditLink {
        self.records.audit_head.clone().unwrap_or_default()
    }

    /// The link of the oldest block that is kept.
    pub(crate) fn audit_tail(&self) -> AuditLink {
        self.start_of_segment(0)
    }

    fn start_of_segment(&self, place: usize) -> AuditLink {
        let first = self.records.audit.get(place).and_then(|segment| segment.first.clone());
        first.unwrap_or_else(|| self.audit_head())
    }

    /// The segments that reach the query's cursor and times.
    pub(crate) fn audit_stretches(&self, query: &AuditQuery) -> Vec<Stretch> {
        let timely = self.records.audit.iter().enumerate().filter(|(_, segment)| {
            segment.latest_unix_ms >= query.since_unix_ms
                && (query.until_unix_ms == 0 || segment.earliest_unix_ms <= query.until_unix_ms)
        });
        let stretches = timely.map(|(place, &AuditSegment { file, .. })| Stretch {
            span: FileSpan { file, start: 0, end: self.file_length(file) },
            first: self.start_of_segment(place),
            next: self.start_of_segment(place + 1),
        });
        stretches.filter(|stretch| stretch.next.number > query.cursor).collect()
    }
}
