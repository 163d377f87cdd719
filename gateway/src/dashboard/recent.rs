//! The newest ends and tripwires. The audit log has no index and can't be read backwards, so its
//! last segments are read once, a little with each call, and only while somebody is looking.

use std::collections::{BTreeMap, HashMap};

use bytes::Bytes;
use mayfly_proto::fleet::FileSpan;
use mayfly_proto::public::AuditRecord;
use mayfly_proto::public::audit_record::Kind;
use mayfly_proto::types::{Severity, Sighting};
use mayfly_scheduler::Scheduler;
use prost::{DecodeError, Message};
use serde_json::{Value, json};
use tokio::sync::Mutex;
use tonic::Status;

use super::{Answer, Dashboard, PAGE, Parameters, rows};
use crate::auth::Caller;

/// Of 32 MiB at most. A quiet fleet's whole log has fewer.
const SEGMENTS: usize = 16;
/// Of about a MiB each.
const READS_PER_CALL: usize = 16;
/// So that a task that has ended is likely to have its start kept too.
const STARTS_KEPT: usize = 4 * PAGE;

/// An `AuditBlock`, decoded no further than it takes to pass over most of it.
#[derive(Message)]
struct Block {
    #[prost(message, repeated, tag = "3")]
    lines: Vec<Line>,
}

/// The part of an `AuditRecord` that is kept, with its last task alone.
#[derive(Message)]
struct Line {
    #[prost(enumeration = "Kind", tag = "1")]
    kind: i32,
    #[prost(uint64, tag = "2")]
    unix_ms: u64,
    #[prost(bytes = "bytes", tag = "3")]
    tenant: Bytes,
    #[prost(bytes = "bytes", tag = "5")]
    id: Bytes,
    #[prost(bytes = "bytes", tag = "6")]
    worker: Bytes,
    #[prost(bytes = "bytes", tag = "10")]
    task: Bytes,
    #[prost(message, optional, boxed, tag = "11")]
    sighting: Option<Box<Sighting>>,
    #[prost(bytes = "bytes", tag = "13")]
    detail: Bytes,
}

/// Each has its own room, so that a flood of one kind hides no other.
#[derive(Clone, Copy, Eq, Hash, PartialEq)]
enum Shelf {
    Started,
    Ended,
    Tripped(Severity),
}

/// A segment's file, where a read began in it, and a count from there. It orders as the log does.
type Place = (u64, u64, usize);
type Lines = BTreeMap<Place, Vec<u8>>;

#[derive(Default)]
pub struct Recent(Mutex<Kept>);

#[derive(Default)]
struct Kept {
    /// By file: how far it has been read.
    read: HashMap<u64, u64>,
    /// By tenant.
    shelves: HashMap<Vec<u8>, HashMap<Shelf, Lines>>,
}

impl Line {
    fn shelf(&self) -> Option<Shelf> {
        let is_single = || !self.id.starts_with(b"b");
        let severity = self.sighting.as_ref().map(|seen| seen.tripwire().severity());
        match self.kind() {
            Kind::Started if is_single() => Some(Shelf::Started),
            Kind::Ended if is_single() => Some(Shelf::Ended),
            _ => severity.filter(|&severity| severity > Severity::None).map(Shelf::Tripped),
        }
    }
}

impl Kept {
    fn shelve(&mut self, span: FileSpan, blocks: Vec<Bytes>) -> Result<(), DecodeError> {
        let mut count = 0;
        for block in blocks {
            for line in Block::decode(block)?.lines {
                let Some(shelf) = line.shelf() else { continue };
                let lines = self.shelves.entry(line.tenant.to_vec()).or_default();
                let lines = lines.entry(shelf).or_default();
                lines.insert((span.file, span.start, count), line.encode_to_vec());
                if lines.len() > if shelf == Shelf::Started { STARTS_KEPT } else { PAGE } {
                    lines.pop_first();
                }
                count += 1;
            }
        }
        Ok(())
    }

    /// Reads on, the newest segment first, and says what may still be missing.
    async fn catch_up(&mut self, scheduler: &Scheduler) -> Result<Value, Status> {
        let (spans, since_unix_ms, oldest) = {
            let state = scheduler.state();
            let all = &state.records.audit;
            let (older, last) = all.split_at(all.len().saturating_sub(SEGMENTS));
            let spans = last.iter().rev().map(|one| (one.file, state.file_length(one.file)));
            let since_unix_ms = older.last().map_or(0, |segment| segment.latest_unix_ms);
            (Vec::from_iter(spans), since_unix_ms, all.first().map_or(u64::MAX, |one| one.file))
        };
        self.forget_before(oldest);
        let mut reads = 0;
        for (file, end) in spans {
            while let start = self.read.get(&file).copied().unwrap_or_default()
                && start < end
            {
                if reads == READS_PER_CALL {
                    return Ok(json!({"since_unix_ms": since_unix_ms, "reading": true}));
                }
                let span = FileSpan { file, start, end };
                let (blocks, next) = scheduler.audit_blocks(span).await?;
                self.shelve(span, blocks).map_err(unreadable)?;
                self.read.insert(file, next);
                reads += 1;
            }
        }
        Ok(json!({"since_unix_ms": since_unix_ms, "reading": false}))
    }

    /// Files are numbered in order. What has expired from the log must not live on here.
    fn forget_before(&mut self, oldest: u64) {
        self.read.retain(|&file, _| file >= oldest);
        for lines in self.shelves.values_mut().flat_map(HashMap::values_mut) {
            while lines.first_key_value().is_some_and(|(&(file, ..), _)| file < oldest) {
                lines.pop_first();
            }
        }
    }

    /// The newest first.
    fn newest(
        &self,
        reaches: impl Fn(&str) -> bool,
        wanted: &[Shelf],
        most: usize,
    ) -> Result<Vec<AuditRecord>, Status> {
        let visible =
            self.shelves.iter().filter(|(name, _)| str::from_utf8(name).is_ok_and(&reaches));
        let shelves = visible.flat_map(|(_, own)| wanted.iter().filter_map(|shelf| own.get(shelf)));
        let mut lines = Vec::from_iter(shelves.flatten());
        lines.sort_unstable_by_key(|&(place, _)| std::cmp::Reverse(place));
        let decode = |(_, line): &(_, &Vec<u8>)| AuditRecord::decode(&line[..]).map_err(unreadable);
        lines.iter().take(most).map(decode).collect()
    }
}

fn unreadable(flaw: DecodeError) -> Status {
    Status::data_loss(format!("can't read the audit log: {flaw}"))
}

impl Dashboard {
    /// Tasks and sandboxes that are in no batch.
    pub(super) async fn recently_ended(&self, caller: &Caller) -> Answer {
        let mut kept = self.recent.0.lock().await;
        let reach = kept.catch_up(&self.gateway.scheduler).await?;
        let ends = kept.newest(|tenant| caller.reaches(tenant), &[Shelf::Ended], PAGE)?;
        let has_ends = |tenant: &str| ends.iter().any(|end| end.tenant == tenant);
        let starts = kept.newest(has_ends, &[Shelf::Started], 4 * STARTS_KEPT)?;
        let row = |end: &AuditRecord| {
            let start = starts.iter().find(|start| start.id == end.id);
            let task = start.and_then(|start| start.tasks.first());
            let argv = task.map_or(&[][..], |task| &task.argv);
            let since_unix_ms = start.unwrap_or(end).unix_ms;
            rows::merged(rows::event(end), json!({"argv": argv, "since_unix_ms": since_unix_ms}))
        };
        Ok(rows::merged(reach, json!({"events": Vec::from_iter(ends.iter().map(row))})))
    }

    pub(super) async fn tripwires(&self, caller: &Caller, asked: &Parameters) -> Answer {
        let all = [Severity::Low, Severity::Medium, Severity::High];
        let is_least = |one: &Severity| asked.severity.is_empty() || asked.severity == one.name();
        let least = all.iter().position(is_least);
        let least = least.ok_or(Status::invalid_argument("a severity is low, medium or high"))?;
        let mut kept = self.recent.0.lock().await;
        let reach = kept.catch_up(&self.gateway.scheduler).await?;
        let shelves = &all.map(Shelf::Tripped)[least..];
        let trips = kept.newest(|tenant| caller.reaches(tenant), shelves, PAGE)?;
        let quarantined = {
            let state = self.gateway.scheduler.state();
            let visible = state.records.evidence.values().filter(|one| caller.reaches(&one.tenant));
            Vec::from_iter(visible.rev().take(PAGE).map(rows::sandbox))
        };
        let events = Vec::from_iter(trips.iter().map(rows::event));
        Ok(rows::merged(reach, json!({"events": events, "quarantined": quarantined})))
    }
}

#[cfg(test)]
mod tests {
    use mayfly_proto::public::AuditBlock;
    use mayfly_proto::types::Tripwire;

    use super::*;

    fn trips(tenant: &str, tripwire: Tripwire, times: std::ops::Range<u64>) -> Vec<Bytes> {
        let record = |unix_ms| AuditRecord {
            kind: Kind::Sighting.into(),
            unix_ms,
            tenant: tenant.into(),
            sighting: Some(Sighting { tripwire: tripwire.into(), ..Sighting::default() }),
            ..AuditRecord::default()
        };
        let block = AuditBlock { records: times.map(record).collect(), ..AuditBlock::default() };
        vec![block.encode_to_vec().into()]
    }

    #[test]
    fn a_flood_hides_no_graver_tripwire_and_none_of_another_tenant() {
        let (mut kept, file) = (Kept::default(), |file| FileSpan { file, start: 0, end: 1 });
        kept.shelve(file(3), trips("a", Tripwire::Outbound, 10..1000)).unwrap();
        kept.shelve(file(1), trips("a", Tripwire::HostMount, 1..2)).unwrap();
        kept.shelve(file(2), trips("b", Tripwire::Outbound, 2..3)).unwrap();
        let times = |kept: &Kept, tenant: &str, severity| {
            let found = kept.newest(|name| name == tenant, &[Shelf::Tripped(severity)], usize::MAX);
            Vec::from_iter(found.unwrap().iter().map(|record| record.unix_ms))
        };
        assert_eq!(times(&kept, "a", Severity::Low), Vec::from_iter((950..1000).rev()));
        assert_eq!(times(&kept, "a", Severity::High), [1]);
        kept.forget_before(2);
        assert!(times(&kept, "a", Severity::High).is_empty());
        assert_eq!(times(&kept, "b", Severity::Low), [2]);
    }
}
