//! Sending to an OTLP collector, from threads that nothing else waits for.

use std::sync::LazyLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use opentelemetry_otlp::{
    MetricExporter, OTEL_EXPORTER_OTLP_ENDPOINT, OTEL_EXPORTER_OTLP_METRICS_ENDPOINT,
    OTEL_EXPORTER_OTLP_TRACES_ENDPOINT, Protocol, WithExportConfig,
};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::metrics::data::ResourceMetrics;
use opentelemetry_sdk::metrics::exporter::PushMetricExporter;
use opentelemetry_sdk::metrics::{PeriodicReader, Temporality};
use opentelemetry_sdk::trace::{
    BatchConfigBuilder, BatchSpanProcessor, SpanData, SpanExporter, SpanProcessor,
};
use parking_lot::Mutex;

use crate::metrics::Counters;

/// About 3 s of spans at 60,000 tasks a second and the default ratio.
const QUEUED_SPANS: usize = 16_384;
const COMPLAINT_INTERVAL: Duration = Duration::from_secs(600);

/// Any of these turns sending on.
pub const ENDPOINT_VARIABLES: [&str; 3] = [
    OTEL_EXPORTER_OTLP_ENDPOINT,
    OTEL_EXPORTER_OTLP_TRACES_ENDPOINT,
    OTEL_EXPORTER_OTLP_METRICS_ENDPOINT,
];

pub static TRACES: Signal = Signal::new("traces", OTEL_EXPORTER_OTLP_TRACES_ENDPOINT);
pub static METRICS: Signal = Signal::new("metrics", OTEL_EXPORTER_OTLP_METRICS_ENDPOINT);

pub static FAILURES: LazyLock<Counters> = LazyLock::new(|| {
    let help = "Exports that the OTLP collector did not take, and that were dropped";
    Counters::new("mayfly.otlp.failures", help, "signal", [TRACES.name, METRICS.name])
});

#[derive(Debug)]
pub struct Signal {
    name: &'static str,
    variable: &'static str,
    is_failing: AtomicBool,
    complained: Mutex<Option<Instant>>,
}

impl Signal {
    const fn new(name: &'static str, variable: &'static str) -> Self {
        Self { name, variable, is_failing: AtomicBool::new(false), complained: Mutex::new(None) }
    }

    /// `None` with no collector, where the library would try localhost.
    fn url(&self, option: Option<&str>) -> Result<Option<String>> {
        let set = |variable| {
            let value = std::env::var(variable).ok().filter(|value| !value.is_empty());
            value.map(|url| crate::parse_endpoint(&url).context(variable)).transpose()
        };
        let below = |base: &str| format!("{}/v1/{}", base.trim_end_matches('/'), self.name);
        Ok(match option {
            Some(base) => Some(below(base)),
            None => set(self.variable)?.or(set(OTEL_EXPORTER_OTLP_ENDPOINT)?.as_deref().map(below)),
        })
    }

    pub fn is_failing(&self) -> bool {
        self.is_failing.load(Relaxed)
    }

    fn note(&self, outcome: &OTelSdkResult) {
        self.is_failing.store(outcome.is_err(), Relaxed);
        let Err(error) = outcome else { return };
        FAILURES.add(self.name, 1);
        let mut complained = self.complained.lock();
        if complained.is_none_or(|at| at.elapsed() >= COMPLAINT_INTERVAL) {
            *complained = Some(Instant::now());
            tracing::warn!(signal = self.name, "can't send to the OTLP collector: {error}");
        }
    }
}

/// An exporter whose failures are counted, and logged now and then.
#[derive(Debug)]
pub struct Watched<E>(E);

pub fn spans(option: Option<&str>, resource: &Resource) -> Result<Option<BatchSpanProcessor>> {
    let Some(url) = TRACES.url(option)? else { return Ok(None) };
    let exporter = opentelemetry_otlp::SpanExporter::builder().with_http();
    let exporter = exporter.with_protocol(Protocol::HttpBinary).with_endpoint(url).build()?;
    let config = BatchConfigBuilder::default().with_max_queue_size(QUEUED_SPANS).build();
    let mut processor = BatchSpanProcessor::new(Watched(exporter), config);
    processor.set_resource(resource);
    Ok(Some(processor))
}

pub fn metrics(option: Option<&str>) -> Result<Option<PeriodicReader<Watched<MetricExporter>>>> {
    let Some(url) = METRICS.url(option)? else { return Ok(None) };
    let exporter = MetricExporter::builder().with_http();
    let exporter = exporter.with_protocol(Protocol::HttpBinary).with_endpoint(url).build()?;
    Ok(Some(PeriodicReader::builder(Watched(exporter)).build()))
}

impl<E: SpanExporter> SpanExporter for Watched<E> {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        let outcome = self.0.export(batch).await;
        TRACES.note(&outcome);
        outcome
    }

    fn set_resource(&mut self, resource: &Resource) {
        self.0.set_resource(resource);
    }
}

impl<E: PushMetricExporter> PushMetricExporter for Watched<E> {
    async fn export(&self, metrics: &ResourceMetrics) -> OTelSdkResult {
        let outcome = self.0.export(metrics).await;
        METRICS.note(&outcome);
        outcome
    }

    fn force_flush(&self) -> OTelSdkResult {
        self.0.force_flush()
    }

    fn shutdown_with_timeout(&self, timeout: Duration) -> OTelSdkResult {
        self.0.shutdown_with_timeout(timeout)
    }

    fn temporality(&self) -> Temporality {
        self.0.temporality()
    }
}
