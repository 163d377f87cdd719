//! `mayfly worker`.

use std::net::SocketAddr;
use std::path::{self, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, ensure};
use mayfly_proto::limits::check_labels;
use mayfly_proto::types::{Resources, Role};
use mayfly_worker::{Config, Emulation, Trust, Worker};

use super::telemetry::TelemetryOptions;
use super::upstream::UpstreamOptions;
use super::{NodeOptions, Stop};
use crate::units;

pub const AGENT: &[u8] = include_bytes!(env!("MAYFLY_AGENT"));

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    node: NodeOptions,
    /// Where it listens for schedulers
    #[arg(long, value_name = "IP:PORT", default_value = "0.0.0.0:7072")]
    listen: SocketAddr,
    /// Run VMs in QEMU without KVM, which is slow and is no security boundary
    #[arg(long)]
    emulate: bool,
    /// The fewest VMs of the default kind to keep warm; 0 turns all pools off
    #[arg(long, value_name = "N", default_value_t = 2)]
    pool: usize,
    /// A label that tasks can ask for, such as zone=a
    #[arg(long = "label", value_name = "LABEL")]
    labels: Vec<String>,
    /// The CPUs to offer [default: all]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    cpus: Option<u32>,
    /// The memory to offer [default: four fifths]
    #[arg(long, value_name = "SIZE", value_parser = units::mebibytes)]
    memory: Option<u64>,
    /// The disk to offer, which is never overcommitted [default: four fifths of what is free]
    #[arg(long, value_name = "SIZE", value_parser = units::mebibytes)]
    disk: Option<u64>,
    /// The disk for templates and saved VMs that are not in use [default: a tenth of --disk]
    #[arg(long, value_name = "SIZE", value_parser = units::mebibytes)]
    cache_size: Option<u64>,
    /// How many vCPUs may share one CPU
    #[arg(long, value_name = "RATIO", default_value_t = 4.0, value_parser = ratio)]
    cpu_overcommit: f64,
    /// How many times its memory the VMs may add up to
    #[arg(long, value_name = "RATIO", default_value_t = 1.0, value_parser = ratio)]
    memory_overcommit: f64,
    /// After SIGTERM, how long it waits for its tasks; the rest run on, for its next start
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = units::duration_or_zero)]
    drain_timeout: Duration,
    #[command(flatten)]
    upstream: UpstreamOptions,
    #[command(flatten)]
    trust: TrustOptions,
    #[command(flatten)]
    telemetry: TelemetryOptions,
}

#[derive(clap::Args)]
#[command(next_help_heading = "What a rollout may install on this host")]
#[command(group(clap::ArgGroup::new("trust").multiple(true)))]
struct TrustOptions {
    /// Kernels that are in apt's signed package lists
    #[arg(long, group = "trust")]
    trust_apt: bool,
    /// Kernels and Firecracker archives whose SHA-256 is in this file, which only root may write to
    #[arg(long, value_name = "FILE", group = "trust")]
    trust_digests: Option<PathBuf>,
    /// Installs and boots a kernel, as `PROGRAM install VERSION [FILE]`, and makes it the default,
    /// as `PROGRAM confirm VERSION` [default: a step for Debian with GRUB]
    #[arg(long, value_name = "PROGRAM", requires = "trust")]
    host_kernel_step: Option<PathBuf>,
}

impl TrustOptions {
    fn settings(self) -> Result<Trust> {
        Ok(Trust {
            apt: self.trust_apt,
            digests: self.trust_digests.map(path::absolute).transpose()?,
            kernel_step: self.host_kernel_step.map(path::absolute).transpose()?,
        })
    }
}

fn ratio(text: &str) -> Result<f64> {
    let ratio = text.parse()?;
    ensure!((1.0..=64.0).contains(&ratio), "a ratio is from 1 to 64");
    Ok(ratio)
}

pub fn run(args: Args) -> Result<ExitCode> {
    check_labels(&args.labels)?;
    let (join, only_checks) = (args.node.token(Role::Worker)?, args.node.config.check);
    let (dir, NodeOptions { name, advertise, lifeline, .. }) = (args.node.dir(), args.node);
    let config = Config {
        name: super::name_or_default(name, "worker")?,
        join,
        listen: args.listen,
        advertise,
        pool: args.pool,
        labels: args.labels,
        offer: Resources {
            cpus: args.cpus.unwrap_or_default(),
            memory_mib: args.memory.unwrap_or_default(),
            disk_mib: args.disk.unwrap_or_default(),
        },
        cpu_overcommit: args.cpu_overcommit,
        memory_overcommit: args.memory_overcommit,
        egress: args.upstream.settings()?,
        cache_mib: args.cache_size.unwrap_or_default(),
        draining: Default::default(),
        drain_timeout: args.drain_timeout,
    };
    if only_checks {
        return Ok(ExitCode::SUCCESS);
    }
    args.telemetry.start_logging(lifeline);
    let emulation = if args.emulate { Emulation::Always } else { Emulation::Never };
    let trust = args.trust.settings()?;
    let worker = Worker::set_up(&dir, emulation, trust, &std::env::current_exe()?, AGENT)?;
    super::serve(
        tokio::runtime::Runtime::new()?,
        args.telemetry.around(Role::Worker, config.name.clone(), async {
            let (draining, stop) = super::stop::watch(lifeline)?;
            let stop = async {
                match stop.await {
                    Stop::Signal => mayfly_worker::Stop::LeavingSandboxes,
                    Stop::LifelineCut => mayfly_worker::Stop::DestroyingAll,
                }
            };
            worker.serve(Config { draining, ..config }, stop).await
        }),
    )
}
