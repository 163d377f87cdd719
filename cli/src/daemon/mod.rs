//! What the two daemons share: their options, logs, and the ways to stop them.

pub mod scheduler;
pub mod upstream;
pub mod worker;

use std::io::{self, Read};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use mayfly_proto::id::NodeName;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt;
use tracing_subscriber::prelude::*;

pub const JOIN_VARIABLE: &str = "MAYFLY_JOIN_TOKEN";

#[derive(clap::Args)]
pub struct NodeOptions {
    /// The folder for this node's identity and data
    #[arg(long, value_name = "FOLDER", required = true)]
    dir: Option<PathBuf>,
    /// Its name in the fleet, fixed when it joins [default: from the host's name and its role]
    #[arg(long)]
    name: Option<NodeName>,
    /// Join the fleet with a token from `mayfly node token`
    #[arg(long, value_name = "TOKEN", env = JOIN_VARIABLE, hide_env_values = true)]
    join: Option<String>,
    /// Where other nodes reach this one, if not at the address that it listens on
    #[arg(long, value_name = "HOST:PORT")]
    advertise: Option<String>,
    /// Stop, and leave nothing running, when stdin closes
    #[arg(long)]
    lifeline: bool,
}

impl NodeOptions {
    fn dir(&self) -> PathBuf {
        self.dir.clone().expect("clap requires it")
    }
}

pub fn name_or_default(name: Option<NodeName>, role: &str) -> Result<NodeName> {
    let from_host = || {
        let host = rustix::system::uname().nodename().to_string_lossy().to_lowercase();
        let first = host.split('.').next().unwrap_or_default().replace('_', "-");
        format!("{first:.50}-{role}")
            .parse()
            .context("the host's name can't name a node; pass --name")
    };
    name.map_or_else(from_host, Ok)
}

/// Under a lifeline, news for a person who is waiting also goes to stdout, for the parent to show.
fn start_logging(lifeline: bool) {
    let log = fmt::layer().with_writer(io::stderr).with_target(false);
    let ours = Targets::new()
        .with_target("mayfly", Level::INFO)
        .with_target(mayfly_worker::PROGRESS, Level::INFO);
    let progress = fmt::layer().without_time().with_level(false).with_target(false);
    let progress =
        progress.with_filter(Targets::new().with_target(mayfly_worker::PROGRESS, Level::INFO));
    tracing_subscriber::registry()
        .with(log.with_filter(ours))
        .with(lifeline.then_some(progress))
        .init();
}

#[derive(PartialEq)]
pub enum Stop {
    Signal,
    LifelineCut,
}

/// The signals are caught from this call on, though the future may be polled much later.
pub fn stop_requested(lifeline: bool) -> Result<impl Future<Output = Stop>> {
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let (holder, cut) = oneshot::channel::<()>();
    if lifeline {
        std::thread::spawn(move || {
            while io::stdin().read(&mut [0; 64]).is_ok_and(|count| count > 0) {}
            drop(holder);
        });
    }
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => Stop::Signal,
            _ = interrupt.recv() => Stop::Signal,
            _ = cut, if lifeline => Stop::LifelineCut,
        }
    })
}

/// The runtime is never dropped: that would drop the worker's VMs, which destroys them.
fn serve(daemon: impl Future<Output = Result<()>>) -> Result<std::process::ExitCode> {
    let runtime = Box::leak(Box::new(tokio::runtime::Runtime::new()?));
    runtime.spawn(async {
        // Left to itself, the allocator keeps most of what the last burst of work needed.
        loop {
            // SAFETY: it may be called at any time, from any thread.
            drop(
                tokio::task::spawn_blocking(|| unsafe { libmimalloc_sys::mi_collect(true) }).await,
            );
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    });
    runtime.block_on(daemon).map(crate::success)
}
