//! A node's place in the fleet: joining, its certificate, and the schedulers that it knows.

mod transport;

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use bytes::Bytes;
use parking_lot::Mutex;
use prost::Message;
use rcgen::KeyPair;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tonic::transport::Channel;
use tonic::{Code, Request, Status};

pub use self::transport::Transport;
use crate::fleet::membership_client::MembershipClient;
use crate::fleet::{Credentials, JoinRequest, Roster, Token, Welcome};
use crate::id::NodeName;
use crate::tls::{Caller, dns_name, new_key};
use crate::types::{Empty, Role};
use crate::{durable, unix_ms};

pub const IDENTITY_FILE: &str = "identity";
const TOKEN_PREFIX: &str = "mfjoin_";
const JOIN_PATIENCE: Duration = Duration::from_secs(30);
const CALL_LIMIT: Duration = Duration::from_secs(10);

impl Token {
    pub fn founds_region(&self) -> bool {
        !self.home.is_empty()
    }

    pub fn to_text(&self) -> String {
        TOKEN_PREFIX.to_owned() + &BASE64_URL_SAFE_NO_PAD.encode(self.encode_to_vec())
    }

    pub fn from_text(text: &str) -> Result<Self> {
        let bytes = text
            .trim()
            .strip_prefix(TOKEN_PREFIX)
            .and_then(|body| BASE64_URL_SAFE_NO_PAD.decode(body).ok());
        let token = bytes
            .and_then(|bytes| Self::decode(&*bytes).ok())
            .filter(|token| !token.secret.is_empty());
        token.context("that is not a whole join token; `mayfly node token` makes one")
    }
}

impl Credentials {
    /// With a new key, and no certificate yet.
    pub fn new(authority: Bytes, name: &NodeName) -> Result<Self> {
        let key = new_key()?.serialize_der().into();
        Ok(Self { authority, key, welcome: None, name: name.to_string() })
    }

    pub fn load(dir: &Path) -> Result<Option<Self>> {
        match std::fs::read(dir.join(IDENTITY_FILE)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            bytes => {
                Ok(Some(Self::decode(&*bytes?).context("this node's identity file is damaged")?))
            }
        }
    }

    pub fn save(&self, dir: &Path) -> Result<()> {
        durable::replace(&dir.join(IDENTITY_FILE), self.encode_to_vec())
    }

    pub fn public_key(&self) -> Result<Bytes> {
        Ok(Bytes::copy_from_slice(KeyPair::try_from(&*self.key)?.public_key_raw()))
    }

    /// Asks the token's schedulers for a certificate.
    pub async fn join(&mut self, token: &Token, role: Role, address: &str) -> Result<()> {
        ensure!(
            token.authority == self.authority,
            "the token is for another fleet than the one this node is in"
        );
        let request = JoinRequest {
            secret: token.secret.clone(),
            role: role.into(),
            name: self.name.clone(),
            public_key: self.public_key()?,
            address: address.into(),
        };
        let (transport, began) = (Transport::new(&self.authority)?, Instant::now());
        for address in token.addresses.iter().cycle() {
            let mut scheduler =
                MembershipClient::new(transport.channel(address, dns_name(Role::Scheduler, None))?);
            let refusal = match timeout(CALL_LIMIT, scheduler.join(request.clone())).await {
                Ok(Ok(welcome)) => {
                    self.welcome = Some(welcome.into_inner());
                    return Ok(());
                }
                Ok(Err(status)) => status,
                Err(_) => Status::unavailable("it did not answer"),
            };
            let passing =
                matches!(refusal.code(), Code::Unavailable | Code::Unknown | Code::Cancelled);
            ensure!(
                passing && began.elapsed() < JOIN_PATIENCE,
                "can't join through {address}: {}",
                refusal.message()
            );
            sleep(Duration::from_millis(100)).await;
        }
        bail!("the token names no scheduler")
    }
}

pub struct Member {
    /// A simulated node has none.
    dir: Option<PathBuf>,
    credentials: Mutex<Credentials>,
    pub transport: Transport,
    /// By address.
    schedulers: watch::Sender<BTreeMap<String, Channel>>,
}

impl Member {
    /// Opens the identity in `dir`. It joins first if it has no valid certificate, or if the
    /// token names only schedulers that it does not know, as after a restore elsewhere.
    pub async fn open(
        dir: &Path,
        role: Role,
        name: &NodeName,
        address: &str,
        token: Option<&str>,
    ) -> Result<Arc<Self>> {
        let token = token.map(Token::from_text).transpose()?;
        ensure!(
            !token.as_ref().is_some_and(Token::founds_region),
            "that token founds a region; `mayfly node token` makes one for a node"
        );
        let mut credentials = match (Credentials::load(dir)?, &token) {
            (Some(known), _) if known.welcome.is_some() => known,
            // The fleet may already have this key, from a join whose answer was lost.
            (Some(known), Some(token))
                if known.authority == token.authority && known.name == name.as_str() =>
            {
                known
            }
            (_, Some(token)) => Credentials::new(token.authority.clone(), name)?,
            (_, None) => {
                bail!("this node is in no fleet; pass --join with a token from `mayfly node token`")
            }
        };
        // A scheduler signs its own.
        let valid = credentials
            .welcome
            .as_ref()
            .filter(|welcome| role == Role::Scheduler || welcome.expires_unix_ms > unix_ms());
        let known = valid.and_then(|welcome| welcome.roster.clone()).unwrap_or_default().schedulers;
        match token {
            Some(token)
                if !known.iter().any(|member| token.addresses.contains(&member.address)) =>
            {
                credentials.save(dir)?;
                credentials.join(&token, role, address).await?;
                credentials.save(dir)?;
            }
            _ => ensure!(
                valid.is_some(),
                "this node's certificate has expired; pass --join with a new token"
            ),
        }
        Self::new(Some(dir.into()), credentials)
    }

    pub fn new(dir: Option<PathBuf>, credentials: Credentials) -> Result<Arc<Self>> {
        let (transport, welcome) =
            (Transport::new(&credentials.authority)?, credentials.welcome.clone());
        let member = Self {
            dir,
            credentials: Mutex::new(credentials),
            transport,
            schedulers: Default::default(),
        };
        member.take_on(&welcome.context("this node has not joined")?)?;
        Ok(Arc::new(member))
    }

    pub fn credentials(&self) -> Credentials {
        self.credentials.lock().clone()
    }

    pub fn name(&self) -> String {
        self.credentials.lock().name.clone()
    }

    pub fn welcome(&self) -> Welcome {
        self.credentials.lock().welcome.clone().unwrap_or_default()
    }

    pub fn schedulers(&self) -> watch::Receiver<BTreeMap<String, Channel>> {
        self.schedulers.subscribe()
    }

    /// Reaches only the node of this role and name.
    pub fn channel(&self, address: &str, role: Role, name: &str) -> Result<Channel> {
        self.transport.channel(address, dns_name(role, Some(name)))
    }

    /// Passes only a scheduler that is on the roster now.
    pub fn require_scheduler<T>(&self, request: &Request<T>) -> Result<(), Status> {
        let known = self.is_on_roster(&Caller::of(request, Role::Scheduler)?.public_key);
        // The roster may be about to change, so this is no final refusal.
        known
            .then_some(())
            .ok_or_else(|| Status::unavailable("the worker does not know this scheduler"))
    }

    pub fn is_on_roster(&self, public_key: &[u8]) -> bool {
        let credentials = self.credentials.lock();
        let mut roster = credentials.welcome.iter().flat_map(|welcome| &welcome.roster);
        roster.any(|roster| roster.schedulers.iter().any(|member| member.public_key == public_key))
    }

    pub fn adopt(&self, roster: Roster) {
        self.update(|welcome| welcome.roster = Some(roster));
    }

    pub fn renew(&self, renewed: Welcome) {
        self.update(|welcome| {
            welcome.certificate = renewed.certificate;
            (welcome.renew_unix_ms, welcome.expires_unix_ms) =
                (renewed.renew_unix_ms, renewed.expires_unix_ms);
        });
    }

    fn update(&self, change: impl FnOnce(&mut Welcome)) {
        let credentials = {
            let mut credentials = self.credentials.lock();
            let before = credentials.welcome.clone();
            change(credentials.welcome.get_or_insert_default());
            if credentials.welcome == before {
                return;
            }
            // Saved under the lock, since two changes share one draft file.
            if let Some(Err(error)) = self.dir.as_ref().map(|dir| credentials.save(dir)) {
                tracing::error!("{error:#}");
            }
            credentials.clone()
        };
        if let Err(error) = self.take_on(&credentials.welcome.unwrap_or_default()) {
            tracing::error!("{error:#}");
        }
    }

    fn take_on(&self, welcome: &Welcome) -> Result<()> {
        self.transport.present(&welcome.certificate, &self.credentials.lock().key)?;
        let mut channels = BTreeMap::new();
        for member in welcome.roster.iter().flat_map(|roster| &roster.schedulers) {
            let known = self.schedulers.borrow().get(&member.address).cloned();
            let connect =
                || self.transport.channel(&member.address, dns_name(Role::Scheduler, None));
            channels.insert(member.address.clone(), known.map_or_else(connect, Ok)?);
        }
        ensure!(!channels.is_empty(), "the roster names no scheduler");
        self.schedulers.send_replace(channels);
        Ok(())
    }

    /// Sleeps in short steps, since the clock may jump.
    pub async fn renewal_is_due(&self) {
        while let Some(wait_ms @ 1..) = self.welcome().renew_unix_ms.checked_sub(unix_ms()) {
            sleep(Duration::from_millis(wait_ms.min(60_000))).await;
        }
    }

    pub async fn keep_renewed(&self) -> Infallible {
        loop {
            self.renewal_is_due().await;
            let schedulers: Vec<_> = self.schedulers.borrow().values().cloned().collect();
            for channel in schedulers {
                if let Ok(Ok(renewed)) =
                    timeout(CALL_LIMIT, MembershipClient::new(channel).renew(Empty {})).await
                {
                    self.renew(renewed.into_inner());
                    break;
                }
            }
            sleep(Duration::from_secs(1)).await;
        }
    }
}
