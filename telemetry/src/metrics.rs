//! Instruments, each of which reaches both `/metrics` and the collector.
//!
//! One that is made before [`crate::start`], or with neither of the two in use, records nothing.
//! A label's values come from a fixed list, or from the operator: never from a tenant or a guest.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI64};

use mayfly_proto::membership::Member;
pub use opentelemetry::KeyValue;
use opentelemetry::global;
pub use opentelemetry::metrics::Counter;
use opentelemetry::metrics::{BoundCounter, BoundHistogram, Meter};

use crate::certificate::expiry;

/// The upper bounds of every histogram's buckets.
pub const BOUNDS_US: [u64; 18] = [
    250,
    500,
    1_000,
    2_500,
    5_000,
    10_000,
    25_000,
    50_000,
    100_000,
    250_000,
    500_000,
    1_000_000,
    2_500_000,
    5_000_000,
    10_000_000,
    30_000_000,
    60_000_000,
    300_000_000,
];

pub(crate) static ENABLED: AtomicBool = AtomicBool::new(false);
/// In Unix seconds. Zero with no certificate.
static PUBLIC_EXPIRY: AtomicI64 = AtomicI64::new(0);

pub fn are_enabled() -> bool {
    ENABLED.load(Relaxed)
}

fn meter() -> Meter {
    global::meter("mayfly")
}

fn seconds(micros: u64) -> f64 {
    micros as f64 / 1e6
}

/// For labels that are not known ahead. Each addition looks its series up.
pub fn open_counter(name: &'static str, help: &'static str) -> Counter<u64> {
    meter().u64_counter(name).with_description(help).build()
}

/// One series for each value of a label. All start at zero, so that a first event is an increase.
pub struct Counters(Vec<(&'static str, BoundCounter<u64>)>);

impl Counters {
    pub fn new(
        name: &'static str,
        help: &'static str,
        label: &'static str,
        values: impl IntoIterator<Item = &'static str>,
    ) -> Self {
        let counter = open_counter(name, help);
        let series = |value| {
            let series = counter.bind(&[KeyValue::new(label, value)]);
            series.add(0);
            (value, series)
        };
        Self(values.into_iter().map(series).collect())
    }

    pub fn add(&self, value: &str, count: u64) {
        if let Some((_, series)) = self.0.iter().find(|(known, _)| *known == value) {
            series.add(count);
        }
    }
}

/// One series of a histogram of durations.
pub struct Durations(BoundHistogram<f64>);

impl Durations {
    pub fn new(name: &'static str, help: &'static str, labels: &[KeyValue]) -> Self {
        let meter = meter();
        let histogram = meter.f64_histogram(name).with_description(help).with_unit("s");
        Self(histogram.with_boundaries(BOUNDS_US.map(seconds).into()).build().bind(labels))
    }

    pub fn record_us(&self, micros: u64) {
        self.0.record(seconds(micros));
    }
}

/// Read at each scrape or export, on a thread that may block. With `None` it has no series.
pub fn gauge(
    name: &'static str,
    help: &'static str,
    read: impl Fn() -> Option<u64> + Send + Sync + 'static,
) {
    let meter = meter();
    let gauge = meter.u64_observable_gauge(name).with_description(help);
    gauge.with_callback(move |to| read().into_iter().for_each(|one| to.observe(one, &[]))).build();
}

/// The same, with a series for each value of a label.
pub fn gauges<Value: Into<opentelemetry::Value>>(
    name: &'static str,
    help: &'static str,
    label: &'static str,
    read: impl Fn() -> Option<Vec<(Value, u64)>> + Send + Sync + 'static,
) {
    let meter = meter();
    let gauge = meter.u64_observable_gauge(name).with_description(help).with_callback(move |to| {
        for (value, reading) in read().unwrap_or_default() {
            to.observe(reading, &[KeyValue::new(label, value)]);
        }
    });
    gauge.build();
}

/// The gauges that both daemons have, and that need the node's identity or its folders.
pub fn watch_node(member: Arc<Member>, folders: Vec<PathBuf>) {
    gauges(
        "mayfly.certificate.expiry.timestamp.seconds",
        "When this node's certificates expire: its own in the fleet, and the public port's",
        "certificate",
        move || {
            let public = u64::try_from(PUBLIC_EXPIRY.load(Relaxed)).ok().filter(|&at| at > 0);
            let own = ("node", member.welcome().expires_unix_ms / 1000);
            Some([own].into_iter().chain(public.map(|at| ("public", at))).collect())
        },
    );
    gauges("mayfly.disk.bytes", "The fullest filesystem that this node uses", "space", move || {
        let disks = folders.iter().filter_map(|folder| rustix::fs::statvfs(folder).ok());
        let disk = disks.min_by_key(|disk| disk.f_bavail * 1000 / disk.f_blocks.max(1))?;
        let bytes = |blocks| blocks * disk.f_frsize;
        Some(vec![("free", bytes(disk.f_bavail)), ("total", bytes(disk.f_blocks))])
    });
}

/// `certificate` is in DER, and is the one that the public port presents from now on.
pub fn note_public_certificate(certificate: &[u8]) {
    PUBLIC_EXPIRY.store(expiry(certificate).unwrap_or_default(), Relaxed);
}
