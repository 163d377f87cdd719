//! The daemons' options for logs, metrics and traces.

use std::io;
use std::net::SocketAddr;

use anyhow::{Result, ensure};
use mayfly_proto::id::NodeName;
use mayfly_proto::types::Role;
use mayfly_telemetry::{Config, parse_endpoint};
use mayfly_worker::PROGRESS;
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt;
use tracing_subscriber::prelude::*;

#[derive(clap::Args, Clone)]
#[command(next_help_heading = "Monitoring")]
pub struct TelemetryOptions {
    /// Where it serves /metrics, /healthz and /readyz, with no key and no TLS
    #[arg(long, value_name = "IP:PORT")]
    metrics_listen: Option<SocketAddr>,
    /// Send traces and metrics to this OTLP/HTTP collector [default: OTEL_EXPORTER_OTLP_ENDPOINT]
    #[arg(long, value_name = "URL", value_parser = parse_endpoint)]
    otlp_endpoint: Option<String>,
    /// The share of tasks and sandboxes to trace, from 0 to 1; give every node the same
    #[arg(long, value_name = "RATIO", default_value = "0.01", value_parser = share)]
    trace_ratio: f64,
    /// How the log on stderr is written
    #[arg(long, value_name = "FORMAT", default_value = "text")]
    log_format: LogFormat,
    /// The least that is logged
    #[arg(long, value_name = "LEVEL", default_value = "info")]
    log_level: LogLevel,
}

#[derive(clap::ValueEnum, Clone, Copy)]
enum LogFormat {
    Text,
    Json,
}

#[derive(clap::ValueEnum, Clone, Copy)]
enum LogLevel {
    Error,
    Warn,
    Info,
    Debug,
}

fn share(text: &str) -> Result<f64> {
    let share = text.parse()?;
    ensure!((0.0..=1.0).contains(&share), "it must be from 0 to 1");
    Ok(share)
}

impl TelemetryOptions {
    /// Under a lifeline, news for a person who is waiting also goes to stdout, for the parent to show.
    pub fn start_logging(&self, lifeline: bool) {
        let log = fmt::layer().with_writer(io::stderr).with_target(false);
        let log = match self.log_format {
            LogFormat::Text => log.boxed(),
            LogFormat::Json => log.json().flatten_event(true).boxed(),
        };
        let level = match self.log_level {
            LogLevel::Error => Level::ERROR,
            LogLevel::Warn => Level::WARN,
            LogLevel::Info => Level::INFO,
            LogLevel::Debug => Level::DEBUG,
        };
        let ours = Targets::new().with_target("mayfly", level).with_target(PROGRESS, level);
        let progress = fmt::layer().without_time().with_level(false).with_target(false);
        let progress = progress.with_filter(Targets::new().with_target(PROGRESS, Level::INFO));
        tracing_subscriber::registry()
            .with(log.with_filter(ours))
            .with(lifeline.then_some(progress))
            .init();
    }

    /// Measures `daemon` from before it starts, and sends what is left once it has stopped.
    pub async fn around(
        self,
        role: Role,
        name: NodeName,
        daemon: impl Future<Output = Result<()>>,
    ) -> Result<()> {
        let telemetry = mayfly_telemetry::start(Config {
            role,
            name: name.as_str(),
            listen: self.metrics_listen,
            endpoint: self.otlp_endpoint.as_deref(),
            trace_ratio: self.trace_ratio,
        })?;
        let outcome = daemon.await;
        telemetry.stop().await;
        outcome
    }
}
