//! A node's place in the fleet: joining, its certificate, and the schedulers that it knows.

mod credentials;
mod transport;

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tonic::transport::Channel;
use tonic::{Request, Status};

pub use self::credentials::IDENTITY_FILE;
pub use self::transport::Transport;
use crate::fleet::membership_client::MembershipClient;
use crate::fleet::{Credentials, Roster, Token, Welcome};
use crate::id::NodeName;
use crate::tls::{Caller, dns_name};
use crate::types::{Empty, Role};
use crate::unix_ms;

const CALL_LIMIT: Duration = Duration::from_secs(10);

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
