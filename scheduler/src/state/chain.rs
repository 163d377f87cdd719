//! The audit log's blocks in the archive: each links to the one before, and they expire by segments.

use std::collections::BTreeMap;

use mayfly_proto::fleet::FileSpan;
use mayfly_proto::limits::MIB;
use mayfly_proto::public::{AuditLink, AuditQuery};

use super::{Effects, State};
use crate::format::AuditSegment;

/// A reader starts at the beginning of a segment.
const SEGMENT_BYTES: u64 = 32 * MIB;
const SEGMENTS_PER_RETENTION: u64 = 8;

/// A segment as it is now, and the links that it must start and end with.
pub(crate) struct Stretch {
    pub span: FileSpan,
    pub first: AuditLink,
    pub next: AuditLink,
}

impl State {
    pub(super) fn chain(
        &mut self,
        block: &[u8],
        charges: BTreeMap<String, u64>,
        effects: &mut Effects,
    ) {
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
