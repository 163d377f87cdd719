//! `mayfly scheduler`.

use std::fs;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use mayfly_gateway::Closing;
use mayfly_proto::egress::host_name;
use mayfly_proto::fleet::{Credentials, Token};
use mayfly_proto::types::Role;
use mayfly_proto::{durable, net};
use mayfly_scheduler::{Config, Running};
use tokio::net::TcpListener;
use tokio::time::{sleep, timeout};

use super::certificate::{Certificate, reload_on_hangup};
use super::telemetry::TelemetryOptions;
use super::{NodeOptions, Stop};
use crate::{backup, units};

/// In the scheduler's folder: the public address that it last listened on.
pub const PUBLIC_ADDRESS_FILE: &str = "public-address";
pub const DEFAULT_FLEET_ADDRESS: &str = "127.0.0.1:7071";
const FLEET_ADDRESS_FILE: &str = "fleet-address";
/// Threads for blocking work take turns, so a trickle would keep all that a burst has made, and each
/// holds on to what others have freed of its memory.
const IDLE_THREAD_LIFE: Duration = Duration::from_millis(50);

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true, subcommand_negates_reqs = true)]
pub struct Args {
    #[command(subcommand)]
    action: Option<backup::Action>,
    #[command(flatten)]
    node: NodeOptions,
    #[command(flatten)]
    regions: super::region::RegionOptions,
    /// Where it serves users; port 0 picks a free one and keeps it
    #[arg(long, value_name = "IP:PORT", default_value = "127.0.0.1:7070")]
    listen: SocketAddr,
    /// Where it serves other nodes
    #[arg(long, value_name = "IP:PORT", default_value = DEFAULT_FLEET_ADDRESS)]
    fleet_listen: SocketAddr,
    /// The certificate chain for users, in PEM; needed unless --listen is on loopback
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The key of --tls-cert
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Sandboxes' ports are served as PORT-ID.NAME, so *.NAME must lead to --listen
    #[arg(long, value_name = "NAME", default_value = "localhost", value_parser = domain)]
    domain: String,
    /// How long a worker may be silent before its work is given up
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = worker_grace)]
    worker_grace: Duration,
    /// How long results and idempotency keys are kept
    #[arg(long, value_name = "DURATION", default_value = "7days", value_parser = units::duration)]
    retention: Duration,
    /// How long the audit log keeps an event
    #[arg(long, value_name = "DURATION", default_value = "90days", value_parser = units::duration)]
    audit_retention: Duration,
    /// How long the certificates that it signs last; nodes renew theirs after a third of it
    #[arg(long, value_name = "DURATION", default_value = "90days", value_parser = certificate_lifetime)]
    certificate_lifetime: Duration,
    /// Keep new blobs in s3://BUCKET[/PREFIX], with the usual AWS_ variables; give every scheduler the same
    #[arg(long, value_name = "URL")]
    blob_store: Option<String>,
    /// After SIGTERM, how long it serves on while unready, for a load balancer to notice
    #[arg(long, value_name = "DURATION", default_value = "0s", value_parser = units::duration_or_zero)]
    drain_delay: Duration,
    /// How long it then waits for the calls in flight
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = units::duration_or_zero)]
    drain_timeout: Duration,
    #[command(flatten)]
    telemetry: TelemetryOptions,
}

fn domain(text: &str) -> Result<String> {
    host_name(text).context("it must be a DNS name, such as sandboxes.example.com")
}

fn worker_grace(text: &str) -> Result<Duration> {
    let grace = units::duration(text)?;
    ensure!(grace >= Duration::from_secs(3), "workers report every 2s, so it must be 3s or more");
    Ok(grace)
}

fn certificate_lifetime(text: &str) -> Result<Duration> {
    let lifetime = units::duration(text)?;
    ensure!((3..=3650 * 86_400).contains(&lifetime.as_secs()), "it must be from 3s to 3650days");
    Ok(lifetime)
}

pub fn run(args: Args) -> Result<ExitCode> {
    if let Some(action) = args.action {
        return crate::as_client(backup::run(action));
    }
    let files = args.tls_cert.clone().zip(args.tls_key.clone());
    let certificate = files.map(|(chain, key)| Certificate::read(chain, key)).transpose()?;
    ensure!(
        certificate.is_some() || args.listen.ip().is_loopback(),
        "API keys would cross the network in clear; pass --tls-cert and --tls-key, or listen on loopback"
    );
    let join = args.node.token(Role::Scheduler)?;
    let name = super::name_or_default(args.node.name.clone(), "scheduler")?;
    if args.node.config.check {
        return Ok(ExitCode::SUCCESS);
    }
    args.telemetry.start_logging(args.node.lifeline);
    let telemetry = args.telemetry.clone();
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    let runtime = runtime.enable_all().thread_keep_alive(IDLE_THREAD_LIFE).build()?;
    super::serve(runtime, telemetry.around(Role::Scheduler, name, serve(args, certificate, join)))
}

async fn serve(args: Args, certificate: Option<Certificate>, join: Option<String>) -> Result<()> {
    let (dir, NodeOptions { name, advertise, lifeline, .. }) = (args.node.dir(), args.node);
    let (draining, stop) = super::stop::watch(lifeline)?;
    let mut stop = std::pin::pin!(stop);
    let tls = certificate.as_ref().map(|certificate| certificate.tls.clone());
    reload_on_hangup(certificate)?;

    net::allow_many_files()?;
    let public = listen(&dir, PUBLIC_ADDRESS_FILE, args.listen)?;
    let fleet = listen(&dir, FLEET_ADDRESS_FILE, args.fleet_listen)?;
    let (public_address, fleet_address) = (public.local_addr()?, fleet.local_addr()?);
    let address = match advertise {
        Some(address) => address,
        None => net::reachable_address(fleet_address, landmark(&dir, join.as_deref())?.as_deref())?,
    };
    let regions = args.regions.open(&dir, join.clone())?;
    let config = Config {
        dir: dir.clone(),
        name: super::name_or_default(name, "scheduler")?,
        join,
        region: regions.name.clone(),
        address,
        worker_grace: args.worker_grace,
        retention: args.retention,
        audit_retention: args.audit_retention,
        certificate_lifetime: args.certificate_lifetime,
        blob_store: args.blob_store,
    };
    let mut running = tokio::select! {
        running = Running::start(config, fleet) => running?,
        _ = &mut stop => return Ok(()),
        () = draining.cancelled() => return Ok(()),
    };
    tracing::info!("serving users on {public_address}, and nodes on {fleet_address}");
    let closing = Closing::default();
    let gateway = tokio::spawn(mayfly_gateway::serve(
        running.scheduler.clone(),
        public,
        tls,
        args.domain,
        closing.clone(),
        regions,
    ));
    let mut ended = tokio::select! {
        fault = running.fault() => return Err(fault.context("this scheduler has stopped")),
        served = gateway => return served?,
        how = &mut stop => Some(how),
        () = draining.cancelled() => None,
    };
    if ended.is_none() {
        ended = tokio::select! {
            how = stop => Some(how),
            () = drain(&running, &closing, args.drain_delay, args.drain_timeout) => None,
        };
    }
    // After a drain too, since it may have been elected again meanwhile.
    if ended != Some(Stop::Signal) {
        running.hand_over().await;
    }
    Ok(())
}

async fn drain(running: &Running, closing: &Closing, delay: Duration, limit: Duration) {
    tracing::info!("draining");
    tokio::join!(running.hand_over(), sleep(delay));
    match timeout(limit, closing.close()).await {
        Ok(()) => tracing::info!("drained"),
        Err(_) => tracing::info!("cutting the calls that are still open after {limit:?}"),
    }
}

/// An address on the fleet's network, which picks one of this host's. A start with no token must
/// pick the same as the first did.
fn landmark(dir: &Path, join: Option<&str>) -> Result<Option<String>> {
    if let Some(token) = join {
        return Ok(Token::from_text(token)?.addresses.into_iter().next());
    }
    let welcome = Credentials::load(dir)?.and_then(|known| known.welcome).unwrap_or_default();
    let mut roster = welcome.roster.unwrap_or_default().schedulers.into_iter();
    Ok(roster.find(|one| one.raft_id == welcome.raft_id).map(|own| own.address))
}

/// The address is written down before anyone else can learn it.
pub fn listen(dir: &Path, file: &str, mut address: SocketAddr) -> Result<TcpListener> {
    let remembered = fs::read_to_string(dir.join(file))
        .ok()
        .and_then(|text| text.trim().parse::<SocketAddr>().ok());
    if address.port() == 0 {
        address.set_port(remembered.map_or(0, |remembered| remembered.port()));
    }
    let listener = net::listen(address)?;
    if remembered != Some(listener.local_addr()?) {
        durable::make_private_folder(dir)?;
        durable::replace(&dir.join(file), format!("{}\n", listener.local_addr()?))?;
    }
    Ok(listener)
}
