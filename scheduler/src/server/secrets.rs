//! Sealing and opening secrets, signing identity tokens, and passing the keys between schedulers.

use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use mayfly_proto::egress::{Rules, host_name};
use mayfly_proto::fleet::{Keyring, OpenedSecret, SecretOf};
use mayfly_proto::tls::Caller;
use mayfly_proto::types::Secret;
use mayfly_proto::{id, unix_time};
use prost::Message;
use serde_json::{Value, json};
use tokio::time::timeout;
use tonic::Status;

use super::Scheduler;
use crate::format::command::Op;
use crate::format::{SealedSecret, SetSecret};
use crate::store::SealingKey;

const PEER_PATIENCE: Duration = Duration::from_secs(2);
const TOKEN_LIFE_SECONDS: u64 = 300;

fn base64(bytes: impl AsRef<[u8]>) -> String {
    BASE64_URL_SAFE_NO_PAD.encode(bytes)
}

fn key_id(name: &[u8]) -> String {
    base64(&name[..name.len().min(12)])
}

fn sign(key: &SealingKey, claims: &Value) -> String {
    let header = json!({"alg": "EdDSA", "typ": "JWT", "kid": key_id(key.name())});
    let signed = format!("{}.{}", base64(header.to_string()), base64(claims.to_string()));
    format!("{signed}.{}", base64(key.sign(signed.as_bytes())))
}

impl Scheduler {
    pub(super) async fn merge_keys(&self, theirs: Keyring) -> Result<Keyring, Status> {
        let merged = self.blocking(move |scheduler| scheduler.0.parts.keyring.merge(&theirs.keys));
        Ok(Keyring { keys: merged.await? })
    }

    /// Trades keys with every peer, and says whether `is_enough` came to hold. That is given the
    /// Raft ids of those that have synced all that this one had.
    async fn trade_keys(&self, is_enough: impl Fn(&[u64]) -> bool) -> Result<bool, Status> {
        let (own, roster) = (self.merge_keys(Keyring::default()).await?, self.state().roster());
        let trade = |raft_id| {
            let (scheduler, own) = (self.clone(), own.clone());
            // Spawned, so that the slower peers get the keys too.
            tokio::spawn(async move {
                let mut peer = scheduler.peer(raft_id)?;
                let theirs = timeout(PEER_PATIENCE, peer.share_keys(own)).await.ok()?.ok()?;
                scheduler.merge_keys(theirs.into_inner()).await.ok().map(|_| raft_id)
            })
        };
        let members = roster.schedulers.iter().map(|member| member.raft_id);
        let mut trades: FuturesUnordered<_> =
            members.filter(|&raft_id| raft_id != self.0.raft_id).map(trade).collect();
        let mut synced = vec![self.0.raft_id];
        while !is_enough(&synced) {
            let Some(traded) = trades.next().await else { return Ok(false) };
            synced.extend(traded.ok().flatten());
        }
        Ok(true)
    }

    /// Before a scheduler leaves, which may hold a key that a newcomer has yet to fetch.
    pub async fn spread_keys(&self) -> Result<(), Status> {
        if !self.state().records.sealing_keys.is_empty() {
            self.trade_keys(|_| false).await?;
        }
        Ok(())
    }

    /// `None` if no scheduler has it.
    pub(super) async fn sealing_key(&self, name: &[u8]) -> Result<Option<Arc<SealingKey>>, Status> {
        let held = || self.0.parts.keyring.get(name);
        let everyone = self.state().records.schedulers.len();
        if held().is_some()
            || self.trade_keys(|asked| held().is_some() || asked.len() >= everyone).await?
        {
            return Ok(held());
        }
        Err(Status::unavailable("no scheduler that answers has the key that seals this secret"))
    }

    async fn key_of(&self, sealed: &SealedSecret) -> Result<Arc<SealingKey>, Status> {
        self.sealing_key(&sealed.key).await?.ok_or_else(|| {
            Status::data_loss(format!(
                "no scheduler has the key that seals the secret {}; copy secrets.key into a scheduler's folder, or set the secret again",
                sealed.rules().name
            ))
        })
    }

    pub async fn require_keys(&self, tenant: &str, secrets: &[String]) -> Result<(), Status> {
        for name in secrets {
            let sealed = self.state().records.tenants[tenant].secrets.get(name).cloned();
            if let Some(sealed) = sealed {
                self.key_of(&sealed).await?;
            }
        }
        Ok(())
    }

    async fn put_keys_on_quorum(&self) -> Result<(), Status> {
        let voters = self.ask(|replica| replica.raft.store().conf_state.voters.clone()).await?;
        let is_quorum = |synced: &[u64]| {
            2 * voters.iter().filter(|voter| synced.contains(voter)).count() > voters.len()
        };
        self.trade_keys(is_quorum).await?.then_some(()).ok_or_else(|| {
            Status::unavailable("the key that seals secrets can't reach a quorum of schedulers")
        })
    }

    /// The names of the sealing keys that this scheduler has.
    pub fn held_keys(&self) -> Vec<Bytes> {
        self.0.parts.keyring.names()
    }

    /// For another region, which has those named in `held`: the rest of those in use.
    pub fn keys_beyond(&self, held: &[Bytes]) -> Vec<Bytes> {
        let names = self.state().records.sealing_keys.clone();
        let lacked = names.iter().filter(|name| !held.contains(name));
        lacked.filter_map(|name| self.0.parts.keyring.get(name)).map(|key| key.root()).collect()
    }

    /// Returns once a quorum has synced them.
    pub async fn adopt_keys(&self, keys: Vec<Bytes>) -> Result<(), Status> {
        if keys.is_empty() {
            return Ok(());
        }
        self.merge_keys(Keyring { keys }).await?;
        self.put_keys_on_quorum().await
    }

    /// The key that was used last if it can be had, and in any case one that a quorum has synced.
    async fn key_for_sealing(&self) -> Result<Arc<SealingKey>, Status> {
        let in_use = || {
            let names = self.state().records.sealing_keys.clone();
            names.iter().rev().find_map(|name| self.0.parts.keyring.get(name))
        };
        if in_use().is_none() {
            self.put_keys_on_quorum().await?;
        }
        let key = match in_use() {
            Some(key) => key,
            None => self.blocking(|scheduler| scheduler.0.parts.keyring.any()).await?,
        };
        self.put_keys_on_quorum().await.map(|()| key)
    }

    /// Only the sealed value leaves this process. `key` is the id of the caller's API key.
    pub async fn set_secret(
        &self,
        key: &str,
        tenant: String,
        secret: &Secret,
        value: &[u8],
    ) -> Result<(), Status> {
        self.check(|state| state.require_format(2)).await?;
        let sealed = Some(self.key_for_sealing().await?.seal(&tenant, secret, value));
        self.propose(key, Op::SetSecret(SetSecret { tenant, sealed })).await.map(drop)
    }

    /// Returns its name, which is the same for the same rules and value, so that many sandboxes
    /// share one. Without the sealing key, the name does not help to guess the value.
    pub async fn set_temporary_secret(
        &self,
        key: &str,
        tenant: String,
        secret: Secret,
        value: &[u8],
    ) -> Result<String, Status> {
        let sealing = self.key_for_sealing().await?;
        let rules = secret.encode_length_delimited_to_vec();
        let signed = sealing.sign(&[tenant.as_bytes(), b"\0", &rules, value].concat());
        let name = format!("temporary-{:.32}", id::digest(signed));
        let secret = Secret { name: name.clone(), temporary: true, ..secret };
        let sealed = Some(sealing.seal(&tenant, &secret, value));
        self.propose(key, Op::SetSecret(SetSecret { tenant, sealed })).await.map(|_| name)
    }

    pub(super) async fn reveal(
        &self,
        caller: &Caller,
        SecretOf { attempt, name, host }: SecretOf,
    ) -> Result<OpenedSecret, Status> {
        // A replica that is behind would go on serving a quarantined worker, or a deleted secret.
        self.barrier().await?;
        let attempt = attempt.unwrap_or_default();
        let (tenant, agent, sealed) = {
            let state = self.state();
            state.secret_for(state.worker_number(caller)?, &attempt, &name)?
        };
        let is_bound = |host: &String| Rules::of(&sealed.rules().hosts).has_name(host, None);
        let host = host_name(&host).filter(is_bound).ok_or_else(|| {
            Status::not_found(format!("the secret {name} is not for {host:.300?}"))
        })?;
        let key = self.key_of(&sealed).await?;
        let value = key.open(&tenant, &sealed).ok_or_else(|| {
            Status::data_loss(format!("the stored secret {name} has been altered; set it again"))
        })?;
        if !sealed.rules().identity {
            return Ok(OpenedSecret { secret: sealed.secret, value, fresh_ms: 0 });
        }
        let now = unix_time().as_secs();
        let claims = json!({
            "iss": "mayfly",
            "sub": attempt.sandbox_id,
            "tenant": tenant,
            "agent": agent,
            "aud": host,
            "iat": now,
            "exp": now + TOKEN_LIFE_SECONDS,
        });
        let (value, fresh_ms) = (sign(&key, &claims).into(), TOKEN_LIFE_SECONDS * 1000 / 2);
        Ok(OpenedSecret { secret: sealed.secret, value, fresh_ms })
    }

    /// The JSON Web Key Set that checks identity tokens.
    pub fn token_keys(&self) -> String {
        let names = self.state().records.sealing_keys.clone();
        let keys = names.iter().map(|name| {
            json!({
                "kty": "OKP",
                "crv": "Ed25519",
                "alg": "EdDSA",
                "use": "sig",
                "kid": key_id(name),
                "x": base64(name),
            })
        });
        json!({"keys": Vec::from_iter(keys)}).to_string()
    }
}
