//! A running scheduler: a replica on its own thread, with a disk and a network around it.

mod audit;
mod blobs;
mod control;
mod driver;
mod handle;
mod mailbox;
mod peers;
mod reading;
mod reports;
mod secrets;
mod skimming;
mod telemetry;
#[cfg(test)]
mod tests;
mod upkeep;
mod watchers;

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use bytes::Bytes;
use mayfly_proto::fleet::control_server::ControlServer;
use mayfly_proto::fleet::membership_server::MembershipServer;
use mayfly_proto::fleet::peer_server::PeerServer;
use mayfly_proto::fleet::{self, Credentials, Token, Welcome};
use mayfly_proto::id::{self, NodeName, RegionName};
use mayfly_proto::membership::Member;
use mayfly_proto::net::{self, MAX_FLEET_MESSAGE};
use mayfly_proto::public::{Key, Scope};
use mayfly_proto::tls::Authority;
use mayfly_proto::types::Role;
use mayfly_proto::{durable, saturate};
use tokio::net::TcpListener;
use tokio::sync::mpsc;
use tokio::time::timeout;

pub use self::handle::{Found, Scheduler};
pub use self::telemetry::Tally;
pub use self::watchers::Watch;
use crate::replica::{TICK_US, Tuning};
use crate::state::{DEFAULT_TENANT, State};
use crate::store::bucket::Bucket;
use crate::store::{self, History, Keyring, Store};

const HANDOVER_LIMIT: Duration = Duration::from_secs(1);
/// Enough for its first start, at which it signs its own again.
const FOUNDING_CERTIFICATE: Duration = Duration::from_secs(3600);

pub struct Config {
    pub dir: PathBuf,
    pub name: NodeName,
    /// A token that admits it to a fleet, or one that founds a further region.
    pub join: Option<String>,
    /// Names the region that it founds, if it founds one.
    pub region: Option<RegionName>,
    /// Where other nodes reach this one.
    pub address: String,
    pub worker_grace: Duration,
    pub retention: Duration,
    pub audit_retention: Duration,
    pub certificate_lifetime: Duration,
    /// `s3://BUCKET[/PREFIX]`, for new blobs. With none, the schedulers hold them.
    pub blob_store: Option<String>,
}

pub struct Running {
    pub scheduler: Scheduler,
    faults: mpsc::Receiver<anyhow::Error>,
    _lock: File,
}

impl Running {
    /// With an empty folder and no token, this founds a fleet, and writes its first key to
    /// `admin.key` in the folder.
    pub async fn start(config: Config, listener: TcpListener) -> Result<Self> {
        let dir = &config.dir;
        let lock = store::lock(dir)?;
        let bucket = match &config.blob_store {
            Some(url) => Some(Bucket::open(url).await?),
            None => None,
        };
        let parsed = config.join.as_deref().map(Token::from_text).transpose()?;
        if let (Some(Token { region, .. }), Some(wanted)) = (&parsed, &config.region) {
            ensure!(
                region.is_empty() || region == wanted.as_str(),
                "the token is for the region {region}, and not for {wanted}"
            );
        }
        let charter = parsed.filter(Token::founds_region);
        let token = config.join.as_deref().filter(|_| charter.is_none());
        if Credentials::load(dir)?.is_none() {
            ensure!(
                !store::is_in_use(dir),
                "{} holds a scheduler's data, but its identity file is missing",
                dir.display()
            );
            if token.is_none() {
                found(&config, charter)?;
            }
        }
        // A scheduler joins once. Joining again would pair an old log with a new identity.
        let token = token.filter(|_| !store::is_in_use(dir));
        let member =
            Member::open(dir, Role::Scheduler, &config.name, &config.address, token).await?;
        let welcome = member.welcome();
        let mut roster = welcome.roster.iter().flat_map(|roster| &roster.schedulers);
        if let Some(known) =
            roster.find(|one| one.raft_id == welcome.raft_id && one.address != config.address)
        {
            anyhow::bail!(
                "the fleet knows this scheduler at {}; to move it, remove it and join it again",
                known.address
            );
        }

        let (store, recovered) = Store::open(dir)?;
        store::claim(dir)?;
        let tuning = Tuning {
            election_ticks: 12..22,
            worker_grace_ticks: saturate(config.worker_grace.as_micros()) / TICK_US,
            retention_us: saturate(config.retention.as_micros()),
            audit_retention_us: saturate(config.audit_retention.as_micros()),
            checkpoint_bytes: 64 << 20,
        };
        let (fault, faults) = mpsc::channel(1);
        let parts = driver::Parts {
            store,
            bucket,
            history: History::open(dir)?,
            keyring: Keyring::open(dir)?,
            authority: Authority::new(&welcome.authority_key)?,
            certificate_lifetime: config.certificate_lifetime,
            member,
            fault,
        };
        let scheduler = driver::start(parts, tuning, recovered)?;
        scheduler.sign_own_certificate()?;
        upkeep::start(&scheduler);
        telemetry::watch(&scheduler, dir);
        tokio::spawn(telemetry::probe(scheduler.clone()));

        let server = net::server()
            .add_service(MembershipServer::new(scheduler.clone()).max_decoding_message_size(4096))
            .add_service(
                ControlServer::new(scheduler.clone()).max_decoding_message_size(MAX_FLEET_MESSAGE),
            )
            .add_service(
                PeerServer::new(scheduler.clone()).max_decoding_message_size(2 * MAX_FLEET_MESSAGE),
            );
        let (connections, serving) =
            (scheduler.member().transport.accept(listener), scheduler.clone());
        tokio::spawn(async move {
            if let Err(error) = server.serve_with_incoming(connections).await {
                serving.0.fail(error.into());
            }
        });
        Ok(Self { scheduler, faults, _lock: lock })
    }

    /// Something that this replica can't go on after, such as a full disk.
    pub async fn fault(&mut self) -> anyhow::Error {
        self.faults.recv().await.expect("the scheduler holds a sender")
    }

    /// Passes leadership on, so that the others need not wait for an election.
    pub async fn hand_over(&self) {
        if self.scheduler.ask(|replica| replica.hand_over()).await.unwrap_or(false) {
            let (mut standing, own) =
                (self.scheduler.0.standing.subscribe(), self.scheduler.0.raft_id);
            let handed_over = async {
                drop(standing.wait_for(|standing| ![0, own].contains(&standing.leader)).await);
                // The heir serves once its first entry is committed, which may take this disk.
                self.scheduler.barrier().await
            };
            drop(timeout(HANDOVER_LIMIT, handed_over).await);
        }
    }
}

/// With a charter, which is a region's token, it has no key or tenant until the home's are copied.
fn found(Config { dir, name, address, region, .. }: &Config, charter: Option<Token>) -> Result<()> {
    let (authority, authority_key) = Authority::generate()?;
    let credentials = Credentials::new(authority, name)?;
    let founder = fleet::Member {
        raft_id: 1,
        name: name.to_string(),
        address: address.clone(),
        public_key: credentials.public_key()?,
    };
    let secret = rand::random::<[u8; 32]>().to_vec().into();
    if let Some(charter) = charter {
        let mut state = State::without_tenants(secret, founder);
        state.found_further_region(charter);
        return establish(dir, credentials, authority_key, 1, 1, &state);
    }
    let api_key = id::new_api_key();
    durable::replace(&dir.join("admin.key"), format!("{api_key}\n"))?;
    let key = Key {
        digest: id::digest(api_key),
        tenant: DEFAULT_TENANT.into(),
        scope: Scope::Admin.into(),
        label: "first".into(),
        ..Key::default()
    };
    let mut state = State::genesis(secret, founder, key);
    state.name_region(region.as_ref().map_or("", RegionName::as_str));
    establish(dir, credentials, authority_key, 1, 1, &state)?;
    tracing::info!("founded a fleet; its first API key is in {}", dir.join("admin.key").display());
    Ok(())
}

/// The identity is written last, so that a folder that has one is complete.
pub(crate) fn establish(
    dir: &Path,
    mut credentials: Credentials,
    authority_key: Bytes,
    raft_id: u64,
    term: u64,
    state: &State,
) -> Result<()> {
    store::found(dir, raft_id, term, &state.records)?;
    let authority = Authority::new(&authority_key)?;
    let welcome = authority.issue(
        Role::Scheduler,
        &credentials.name,
        &credentials.public_key()?,
        FOUNDING_CERTIFICATE,
    )?;
    credentials.welcome =
        Some(Welcome { roster: Some(state.roster()), raft_id, authority_key, ..welcome });
    credentials.save(dir)
}

type Shared = Arc<driver::Shared>;
