//! Traces, metrics and health checks, for the two daemons.
//!
//! All of it belongs to the process, as its log does, and does nothing until [`start`].

mod certificate;
mod collector;
mod endpoint;
pub mod health;
pub mod metrics;
pub mod trace;

use std::net::SocketAddr;
use std::sync::LazyLock;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use mayfly_proto::net;
use mayfly_proto::types::Role;
use opentelemetry::{KeyValue, global};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::metrics::SdkMeterProvider;
use opentelemetry_sdk::trace::SpanProcessor;
use prometheus::Registry;
use reqwest::Url;
use tokio::sync::mpsc;
use tokio::time::timeout;

pub use self::collector::ENDPOINT_VARIABLES;
use self::trace::{TRACER, Tracer};

/// All that a collector can add to a daemon's stop.
const FLUSH_LIMIT: Duration = Duration::from_millis(250);

pub struct Config<'a> {
    pub role: Role,
    pub name: &'a str,
    pub listen: Option<SocketAddr>,
    /// The collector's base URL. With none, the standard variables may name one.
    pub endpoint: Option<&'a str>,
    /// The share of tasks that are traced.
    pub trace_ratio: f64,
}

pub struct Telemetry {
    /// If a collector takes the metrics.
    pushed: Option<SdkMeterProvider>,
}

pub fn parse_endpoint(text: &str) -> Result<String> {
    let url = Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    let url =
        url.context("it must be an http:// or https:// URL, such as http://collector:4318")?;
    ensure!(
        url.username().is_empty() && url.password().is_none(),
        "give the collector's credentials in OTEL_EXPORTER_OTLP_HEADERS, not in its URL"
    );
    Ok(url.into())
}

/// Call it once, in the runtime, before any instrument is made.
pub fn start(Config { role, name, listen, endpoint, trace_ratio }: Config) -> Result<Telemetry> {
    let resource = Resource::builder()
        .with_service_name(format!("mayfly-{}", role.name()))
        .with_attribute(KeyValue::new("service.instance.id", name.to_owned()))
        .with_attribute(KeyValue::new("service.version", env!("CARGO_PKG_VERSION")))
        .build();
    let pushed = start_metrics(listen, endpoint, &resource)?;
    if trace_ratio > 0.0
        && let Some(processor) = collector::spans(endpoint, &resource)?
    {
        TRACER.get_or_init(|| Tracer { processor, ratio: trace_ratio });
    }
    Ok(Telemetry { pushed })
}

fn start_metrics(
    listen: Option<SocketAddr>,
    endpoint: Option<&str>,
    resource: &Resource,
) -> Result<Option<SdkMeterProvider>> {
    let pusher = collector::metrics(endpoint)?;
    let is_pushed = pusher.is_some();
    if listen.is_none() && !is_pushed {
        return Ok(None);
    }
    let (mut provider, registry) = (SdkMeterProvider::builder(), Registry::new());
    if let Some(pusher) = pusher {
        provider = provider.with_reader(pusher);
    }
    if listen.is_some() {
        let scraped = opentelemetry_prometheus::exporter().with_registry(registry.clone());
        provider = provider.with_reader(scraped.scope_info_enabled(false).build()?);
    }
    let provider = provider.with_resource(resource.clone()).build();
    global::set_meter_provider(provider.clone());
    metrics::ENABLED.store(true, Relaxed);
    LazyLock::force(&collector::FAILURES);
    metrics::gauge("mayfly.ready", "Whether /readyz answers 200", || {
        Some(health::is_ready().into())
    });
    if let Some(address) = listen {
        let listener = net::listen(address)?;
        tracing::info!("serving metrics on {}", listener.local_addr()?);
        tokio::spawn(endpoint::serve(listener, registry));
    }
    Ok(is_pushed.then_some(provider))
}

impl Telemetry {
    /// Sends what is left, unless the collector is known to be failing.
    pub async fn stop(self) {
        // The SDK would wait for seconds, so it does so on threads that are left behind.
        let (busy, mut all_done) = mpsc::channel::<()>(1);
        if let Some(tracer) = TRACER.get().filter(|_| !collector::TRACES.is_failing()) {
            let busy = busy.clone();
            thread::spawn(move || drop((tracer.processor.force_flush(), busy)));
        }
        if let Some(provider) = self.pushed.filter(|_| !collector::METRICS.is_failing()) {
            let busy = busy.clone();
            thread::spawn(move || drop((provider.force_flush(), busy)));
        }
        drop(busy);
        let _too_slow = timeout(FLUSH_LIMIT, all_done.recv()).await;
    }
}
