//! A join token, and the key and certificate that a node gets with it.

use std::io::ErrorKind;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use bytes::Bytes;
use prost::Message;
use rcgen::KeyPair;
use tokio::time::{sleep, timeout};
use tonic::{Code, Status};

use super::{CALL_LIMIT, Transport};
use crate::durable;
use crate::fleet::membership_client::MembershipClient;
use crate::fleet::{Credentials, JoinRequest, Token};
use crate::id::NodeName;
use crate::tls::{dns_name, new_key};
use crate::types::Role;

pub const IDENTITY_FILE: &str = "identity";
const TOKEN_PREFIX: &str = "mfjoin_";
const JOIN_PATIENCE: Duration = Duration::from_secs(30);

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
