//! `mayfly scheduler`.

use std::fs;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use mayfly_gateway::Tls;
use mayfly_proto::egress::host_name;
use mayfly_proto::fleet::Token;
use mayfly_proto::{durable, net};
use mayfly_scheduler::{Config, Running};
use tokio::net::TcpListener;

use super::NodeOptions;
use crate::{backup, units};

/// In the scheduler's folder: the public address that it last listened on.
pub const PUBLIC_ADDRESS_FILE: &str = "public-address";
pub const DEFAULT_FLEET_ADDRESS: &str = "127.0.0.1:7071";
const FLEET_ADDRESS_FILE: &str = "fleet-address";

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true, subcommand_negates_reqs = true)]
pub struct Args {
    #[command(subcommand)]
    action: Option<backup::Action>,
    #[command(flatten)]
    node: NodeOptions,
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
    super::start_logging(args.node.lifeline);
    super::serve(serve(args))
}

async fn serve(args: Args) -> Result<()> {
    let (dir, NodeOptions { name, join, advertise, lifeline, .. }) = (args.node.dir(), args.node);
    let mut stop = std::pin::pin!(super::stop_requested(lifeline)?);
    let read =
        |path: PathBuf| fs::read(&path).with_context(|| format!("can't read {}", path.display()));
    let tls = args
        .tls_cert
        .zip(args.tls_key)
        .map(|(chain, key)| Tls::from_pem(&read(chain)?, &read(key)?));
    let tls = tls.transpose()?;
    ensure!(
        tls.is_some() || args.listen.ip().is_loopback(),
        "API keys would cross the network in clear; pass --tls-cert and --tls-key, or listen on loopback"
    );
    net::allow_many_files()?;
    let public = listen(&dir, PUBLIC_ADDRESS_FILE, args.listen)?;
    let fleet = listen(&dir, FLEET_ADDRESS_FILE, args.fleet_listen)?;
    let (public_address, fleet_address) = (public.local_addr()?, fleet.local_addr()?);
    let peers = join.as_deref().map(Token::from_text).transpose()?.unwrap_or_default().addresses;
    let address = advertise.map_or_else(
        || net::reachable_address(fleet_address, peers.first().map(String::as_str)),
        Ok,
    )?;
    let config = Config {
        dir: dir.clone(),
        name: super::name_or_default(name, "scheduler")?,
        join,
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
    };
    tracing::info!("serving users on {public_address}, and nodes on {fleet_address}");
    let gateway =
        tokio::spawn(mayfly_gateway::serve(running.scheduler.clone(), public, tls, args.domain));
    tokio::select! {
        fault = running.fault() => Err(fault.context("this scheduler has stopped")),
        served = gateway => served?.context("can't serve users"),
        _ = stop => {
            running.hand_over().await;
            Ok(())
        }
    }
}

/// The address is written down before anyone else can learn it.
fn listen(dir: &Path, file: &str, mut address: SocketAddr) -> Result<TcpListener> {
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
