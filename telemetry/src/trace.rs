//! One trace for each task or sandbox.
//!
//! ```text
//! task (or sandbox)          the leader, at its end
//! ├─ gateway ─ commit        the replica that was called
//! ├─ placement               the leader, for each attempt
//! └─ attempt                 the leader, at that attempt's end
//!    └─ pool, guest, command, teardown        its worker
//! ```
//!
//! The trace's id, whether it is sampled, and the ids of the spans that are parents in another
//! process all follow from the task's id. So no context travels, in a call or through the log, and
//! a trace outlives any restart. Spans are handed over whole, once they have ended.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};
use std::time::SystemTime;

use aws_lc_rs::digest::{SHA256, digest};
use mayfly_proto::types::{Exit, Outcome};
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{
    Link, SpanContext, SpanId, SpanKind, Status, TraceContextExt, TraceFlags, TraceId, TraceState,
};
use opentelemetry::{InstrumentationScope, KeyValue, Value};
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::{
    BatchSpanProcessor, IdGenerator, RandomIdGenerator, SpanData, SpanProcessor,
};

const TRACEPARENT: &str = "traceparent";

pub(crate) struct Tracer {
    pub processor: BatchSpanProcessor,
    pub ratio: f64,
}

pub(crate) static TRACER: OnceLock<Tracer> = OnceLock::new();

pub fn is_enabled() -> bool {
    TRACER.get().is_some()
}

/// The SHA-256 of a task's id. Its first half is the trace's id.
#[derive(Clone, Copy)]
pub struct Trace([u8; 32]);

impl Trace {
    /// `None` unless the task is sampled. With no collector, that costs one load.
    pub fn of(id: &str) -> Option<Self> {
        Self::sampled(id, TRACER.get()?.ratio)
    }

    /// What a lower ratio keeps, a higher one keeps too.
    fn sampled(id: &str, ratio: f64) -> Option<Self> {
        let hash = digest(&SHA256, id.as_bytes());
        let trace = Self(hash.as_ref().try_into().expect("SHA-256 has 32 bytes"));
        let lot = u32::from_be_bytes(trace.bytes(24));
        (f64::from(lot) < ratio * (f64::from(u32::MAX) + 1.0)).then_some(trace)
    }

    fn bytes<const N: usize>(&self, from: usize) -> [u8; N] {
        *self.0[from..].first_chunk().expect("it lies within the hash")
    }

    /// Attempts count from 1, and 0 stands for the root.
    fn span_id(&self, attempt: u32) -> SpanId {
        SpanId::from(u64::from_be_bytes(self.bytes(16)) ^ u64::from(attempt))
    }

    pub fn root(self, name: &'static str, start: SystemTime) -> Span {
        self.span(name, self.span_id(0), SpanId::INVALID, start)
    }

    pub fn attempt(self, number: u32, start: SystemTime) -> Span {
        let span = self.span("attempt", self.span_id(number), self.span_id(0), start);
        span.with("mayfly.attempt", i64::from(number))
    }

    pub fn under_root(self, name: &'static str, start: SystemTime) -> Span {
        self.under_attempt(0, name, start)
    }

    pub fn under_attempt(self, number: u32, name: &'static str, start: SystemTime) -> Span {
        self.span(name, RandomIdGenerator::default().new_span_id(), self.span_id(number), start)
    }

    fn span(self, name: &'static str, id: SpanId, parent: SpanId, start: SystemTime) -> Span {
        let trace_id = TraceId::from_bytes(self.bytes(0));
        let context = SpanContext::new(trace_id, id, TraceFlags::SAMPLED, false, TraceState::NONE);
        let data = SpanData {
            span_context: context,
            parent_span_id: parent,
            parent_span_is_remote: false,
            span_kind: SpanKind::Internal,
            name: name.into(),
            start_time: start,
            end_time: start,
            attributes: Vec::new(),
            dropped_attributes_count: 0,
            events: Default::default(),
            links: Default::default(),
            status: Status::Unset,
            instrumentation_scope: InstrumentationScope::builder("mayfly").build(),
        };
        Span { trace: self, data }
    }
}

/// Its attributes must hold nothing of a command, its input or output, or a guest's text.
#[must_use = "only a span that is ended is sent"]
pub struct Span {
    trace: Trace,
    data: SpanData,
}

impl Span {
    pub fn with(mut self, key: &'static str, value: impl Into<Value>) -> Self {
        self.data.attributes.push(KeyValue::new(key, value));
        self
    }

    /// Only a failure of the fleet's is an error: a command may well be meant to fail.
    pub fn with_ending(mut self, Ending { outcome, exit_code }: Ending) -> Self {
        if matches!(outcome, Outcome::InfraError | Outcome::Unspecified) {
            self.data.status = Status::error(outcome.name());
        }
        let code = exit_code.map(|code| KeyValue::new("process.exit.code", i64::from(code)));
        self.data.attributes.extend(code);
        self.with("mayfly.outcome", outcome.name())
    }

    /// Marks it as serving a call, and links it to the caller's own span.
    pub fn serving(mut self, caller: &Traceparent) -> Self {
        let link = caller.0.as_deref().cloned().map(Link::with_context);
        self.data.links.links.extend(link);
        self.data.span_kind = SpanKind::Server;
        self
    }

    pub fn child(&self, name: &'static str, start: SystemTime) -> Self {
        let mut child = self.trace.under_root(name, start);
        child.data.parent_span_id = self.data.span_context.span_id();
        child
    }

    pub fn end(self) {
        self.end_at(SystemTime::now());
    }

    /// Never waits: when the queue is full, the span is dropped.
    pub fn end_at(mut self, end: SystemTime) {
        self.data.end_time = end.max(self.data.start_time);
        if let Some(tracer) = TRACER.get() {
            tracer.processor.on_end(self.data);
        }
    }
}

/// The part of an [`Exit`] that may be told. Its reason may hold a guest's text.
#[derive(Clone, Copy)]
pub struct Ending {
    outcome: Outcome,
    exit_code: Option<i32>,
}

impl From<&Exit> for Ending {
    fn from(exit: &Exit) -> Self {
        Self { outcome: exit.outcome(), exit_code: exit.exit_code }
    }
}

/// The span that a caller was in, if it said so in a valid W3C header.
#[derive(Clone, Default)]
pub struct Traceparent(Option<Arc<SpanContext>>);

impl Traceparent {
    /// `header` is asked only if there is a collector.
    pub fn read<'a>(header: impl FnOnce(&'static str) -> Option<&'a str>) -> Self {
        Self(is_enabled().then(|| header(TRACEPARENT)).flatten().and_then(parse).map(Arc::new))
    }
}

fn parse(header: &str) -> Option<SpanContext> {
    let headers = HashMap::from([(TRACEPARENT.to_owned(), header.to_owned())]);
    let context = TraceContextPropagator::new().extract(&headers);
    Some(context.span().span_context().clone()).filter(SpanContext::is_valid)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ratio_keeps_its_share_and_all_that_a_lower_one_keeps() {
        let kept = |ratio| {
            let is_kept = |index: &u32| Trace::sampled(&format!("b1-{index}"), ratio).is_some();
            Vec::from_iter((0..20_000).filter(is_kept))
        };
        let (few, more) = (kept(0.01), kept(0.1));
        assert!((150..250).contains(&few.len()) && (1850..2150).contains(&more.len()));
        assert!(few.iter().all(|index| more.contains(index)));
        assert_eq!((kept(0.0).len(), kept(1.0).len()), (0, 20_000));
    }

    #[test]
    fn only_a_valid_traceparent_is_linked() {
        let valid = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";
        assert_eq!(parse(valid).unwrap().span_id().to_string(), "b7ad6b7169203331");
        for bad in ["", "00-0-0-01", &valid.replace('a', "z"), &valid[..40]] {
            assert!(parse(bad).is_none(), "{bad}");
        }
    }
}
