//! The values of one VM's secrets. They are fetched when first needed, and held only in memory.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::header::HeaderValue;
use mayfly_proto::fleet::{OpenedSecret, SecretOf};
use mayfly_proto::types::Secret;
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep};
use tonic::Status;

use super::blank;
use crate::link::Schedulers;
use crate::witness::Witness;

/// A wait for the schedulers that may well cost the task its result.
const OUTAGE: Duration = Duration::from_secs(5);
const MAX_HELD: usize = 256;

pub struct Opened {
    /// The rules that were set with this value, which may be newer than the policy's.
    pub secret: Secret,
    pub credential: HeaderValue,
    /// The ways in which a server might echo it.
    pub spellings: Vec<Vec<u8>>,
    stale_at: Option<Instant>,
}

/// A name, a version and, for a token, its audience.
type Key = (String, u64, Option<String>);

pub struct Vault {
    schedulers: Schedulers,
    held: Mutex<HashMap<Key, Arc<Opened>>>,
}

impl Vault {
    pub fn new(schedulers: Schedulers) -> Self {
        Self { schedulers, held: Mutex::default() }
    }

    pub async fn open(
        &self,
        secret: &Secret,
        host: &str,
        witness: &Witness,
    ) -> Result<Arc<Opened>, Status> {
        let (key, mut held) = (
            (secret.name.clone(), secret.version, secret.identity.then(|| host.to_owned())),
            self.held.lock().await,
        );
        if let Some(opened) =
            held.get(&key).filter(|opened| opened.stale_at.is_none_or(|at| Instant::now() < at))
        {
            return Ok(Arc::clone(opened));
        }
        let request = &SecretOf {
            attempt: Some(self.schedulers.attempt.clone()),
            name: secret.name.clone(),
            host: host.into(),
        };
        let answer = self
            .schedulers
            .ask(|mut scheduler| async move { scheduler.open_secret(request.clone()).await });
        let outage = async {
            sleep(OUTAGE).await;
            witness.blame_fleet("no scheduler answered while it waited for a secret");
            std::future::pending().await
        };
        let answer = tokio::select! { biased; answer = answer => answer?, never = outage => never };
        let OpenedSecret { secret, value, fresh_ms } = answer.into_inner();
        let secret = secret.unwrap_or_default();
        let token = match &secret.basic_user {
            Some(user) => {
                BASE64_STANDARD.encode([user.as_bytes(), b":", &value].concat()).into_bytes()
            }
            None => value.to_vec(),
        };
        let credential = HeaderValue::from_bytes(&[secret.prefix.as_bytes(), &token].concat());
        let mut credential =
            credential.map_err(|_| Status::data_loss("its value can't go in a header"))?;
        credential.set_sensitive(true);
        let mut spellings = [blank::spellings(&value), blank::spellings(&token)].concat();
        spellings.sort();
        spellings.dedup();
        let stale_at = (fresh_ms > 0).then(|| Instant::now() + Duration::from_millis(fresh_ms));
        if held.len() >= MAX_HELD {
            held.clear();
        }
        let opened = Arc::new(Opened { secret, credential, spellings, stale_at });
        held.insert(key, Arc::clone(&opened));
        Ok(opened)
    }
}
