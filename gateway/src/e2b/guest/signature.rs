//! Who may read or write a file: whoever has the access token, or a URL that was signed with it.
//!
//! A signature names neither the API key nor, where there is no wildcard domain, the sandbox. They
//! are found by trying each, for a caller who may be anyone, so that search is rationed.

use std::collections::HashMap;
use std::ops::Bound;
use std::time::Instant;

use aws_lc_rs::constant_time::verify_slices_are_equal;
use aws_lc_rs::digest::{Context, SHA256};
use axum::extract::Query;
use axum::http::request::Parts;
use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use mayfly_proto::public::Scope;
use mayfly_proto::unix_ms;
use serde::Deserialize;
use tokio::sync::{Semaphore, oneshot};
use tonic::Status;

use super::visit::{Visit, addressed};
use crate::Gateway;
use crate::e2b::auth::Token;

/// Pairs of a sandbox and a key, the newest sandboxes first.
const MAX_TRIES: usize = 250_000;
/// Sandboxes and tasks that are copied from the state at a time, so that its lock is held briefly.
const PAGE: usize = 512;
/// A search that finds nothing holds up the next for this many times as long as it took.
const REST_FACTOR: u32 = 3;
static WAITING: Semaphore = Semaphore::const_new(256);
static SEARCHING: Semaphore = Semaphore::const_new(1);

#[derive(Default, Deserialize)]
#[serde(default)]
struct FileQuery {
    path: String,
    username: String,
    signature: Option<String>,
    signature_expiration: Option<i64>,
}

struct Signature {
    digest: Vec<u8>,
    /// What is signed, before the token and after it.
    before: Context,
    after: String,
}

fn invalid() -> Status {
    Status::unauthenticated("the signature is not that of a sandbox's access token")
}

impl Signature {
    fn of(query: &FileQuery, operation: &str) -> Option<Self> {
        let digest =
            BASE64_STANDARD_NO_PAD.decode(query.signature.as_ref()?.strip_prefix("v1_")?).ok()?;
        let mut before = Context::new(&SHA256);
        before.update(format!("{}:{operation}:{}:", query.path, query.username).as_bytes());
        let after = query.signature_expiration.map(|end| format!(":{end}")).unwrap_or_default();
        // With a colon in the user, one text could be read as another path and operation.
        (!query.username.contains(':')).then_some(Self { digest, before, after })
    }

    fn is_by(&self, token: &str) -> bool {
        let mut signed = self.before.clone();
        signed.update(token.as_bytes());
        signed.update(self.after.as_bytes());
        verify_slices_are_equal(signed.finish().as_ref(), &self.digest).is_ok()
    }

    /// Returns the sandbox and the token.
    fn search(&self, gateway: &Gateway, only: Option<&str>) -> Option<(String, String)> {
        let (mut keys, state) = (HashMap::<_, Vec<_>>::new(), gateway.scheduler.state());
        let tenant = match only {
            Some(id) => Some(&state.records.singles.get(id)?.tenant),
            None => None,
        };
        for (id, key) in &state.records.keys {
            if !key.revoked
                && key.scope() >= Scope::Run
                && tenant.is_none_or(|it| *it == key.tenant)
            {
                keys.entry(key.tenant.clone()).or_default().push(id.clone());
            }
        }
        let secret = state.records.secret.clone();
        drop(state);
        let lowest = only.map_or(Bound::Unbounded, |id| Bound::Included(id.to_owned()));
        let (mut highest, mut tries) = (lowest.clone(), 0);
        while tries < MAX_TRIES {
            let page = Vec::from_iter(
                gateway
                    .scheduler
                    .state()
                    .records
                    .singles
                    .range((lowest.clone(), highest))
                    .rev()
                    .take(PAGE)
                    .map(|(id, one)| {
                        (id.clone(), keys.get(&one.tenant).filter(|_| one.command.is_none()))
                    }),
            );
            for (id, key) in page
                .iter()
                .flat_map(|(id, keys)| keys.iter().copied().flatten().map(move |key| (id, key)))
                .take(MAX_TRIES - tries)
            {
                let token = Token::Access.issue(&secret, id, key);
                if self.is_by(&token) {
                    return Some((id.clone(), token));
                }
                tries += 1;
            }
            highest = Bound::Excluded(page.get(PAGE - 1)?.0.clone());
        }
        None
    }

    async fn find_signer(
        self,
        gateway: &Gateway,
        only: Option<&str>,
    ) -> Result<(String, String), Status> {
        if only.is_some() {
            gateway.scheduler.barrier().await?;
            return self.search(gateway, only).ok_or_else(invalid);
        }
        let _place = WAITING.try_acquire().map_err(|_| {
            Status::resource_exhausted("too many signed URLs that name no sandbox are waiting; add the header E2b-Sandbox-Id")
        })?;
        gateway.scheduler.barrier().await?;
        let (turn, gateway, (reply, found)) =
            (SEARCHING.acquire().await, gateway.clone(), oneshot::channel());
        tokio::task::spawn_blocking(move || {
            let began = Instant::now();
            let found = self.search(&gateway, None);
            let rest = began.elapsed() * if found.is_some() { 0 } else { REST_FACTOR };
            drop(reply.send(found));
            std::thread::sleep(rest);
            drop(turn);
        });
        found.await.ok().flatten().ok_or_else(invalid)
    }
}

/// Also returns the path, which may be empty. `operation` is `read` or `write`.
pub async fn admit(
    gateway: &Gateway,
    head: &Parts,
    operation: &str,
) -> Result<(Visit, String), Status> {
    let query = Query::<FileQuery>::try_from_uri(&head.uri);
    let Query(query) = query.map_err(|refusal| Status::invalid_argument(refusal.body_text()))?;
    if query.signature.is_none() || head.headers.contains_key(Token::Access.header()) {
        let visit = Visit::by_token(gateway, head).await?;
        let user = if query.username.is_empty() { visit.user } else { query.username };
        return Ok((Visit { user, ..visit }, query.path));
    }
    if query.signature_expiration.is_some_and(|end| end < (unix_ms() / 1000).cast_signed()) {
        // E2B's clients compare these words.
        return Err(Status::unauthenticated("signature is already expired"));
    }
    let signature = Signature::of(&query, operation).ok_or_else(invalid)?;
    let (id, token) = signature.find_signer(gateway, addressed(head)).await?;
    let caller = gateway.token_holder(&id, &token)?;
    Ok((Visit { gateway: gateway.clone(), caller, id, user: query.username }, query.path))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn signed(text: &str) -> Option<String> {
        let digest = aws_lc_rs::digest::digest(&SHA256, text.as_bytes());
        Some(format!("v1_{}", BASE64_STANDARD_NO_PAD.encode(digest)))
    }

    #[test]
    fn a_signature_is_for_one_path_operation_user_and_end() {
        let fits = |text, path: &str, operation, username: &str, end| {
            let (path, username, signature) = (path.into(), username.into(), signed(text));
            let query = FileQuery { path, username, signature, signature_expiration: end };
            Signature::of(&query, operation).is_some_and(|signature| signature.is_by("token"))
        };
        assert!(fits("a:read::token", "a", "read", "", None));
        assert!(fits("a:write:me:token:9", "a", "write", "me", Some(9)));
        assert!(!fits("a:read::token", "a", "write", "", None));
        assert!(!fits("a:read::token", "a", "read", "root", None));
        assert!(!fits("a:read::token:9", "a", "read", "", None));
        assert!(!fits("a:write:b:read::token", "a", "write", "b:read:", None));
    }
}
