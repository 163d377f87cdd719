//! API keys in the form that E2B's SDKs insist on, and the tokens that stand for a key on one sandbox.
//!
//! A token is `KIND KEY SEAL` with nothing between, where KEY is the id of the API key that it was
//! given to. Nothing is stored, and it is good for as long as that key is.

use axum::http::header::AUTHORIZATION;
use axum::http::{HeaderMap, StatusCode};
use mayfly_proto::id::{self, key_id};
use mayfly_proto::public::Scope;
use mayfly_proto::unix_ms;
use mayfly_scheduler::state::State;
use tonic::Status;

use super::error::Error;
use crate::Gateway;
use crate::auth::{Caller, identify};

pub const KEY_HEADER: &str = "x-api-key";
const KEY_PREFIX: &str = "e2b_";

/// A Mayfly key as `E2B_API_KEY` holds it.
pub fn e2b_key(key: &str) -> String {
    format!("{KEY_PREFIX}{}", hex::encode(key))
}

/// The Mayfly key that a request carries, in either form.
pub fn api_key(headers: &HeaderMap) -> Result<String, Error> {
    let refuse = |why| Error::new(StatusCode::UNAUTHORIZED, why);
    let text = |name| headers.get(name)?.to_str().ok();
    let key = text(KEY_HEADER).or_else(|| text(AUTHORIZATION.as_str())?.strip_prefix("Bearer "));
    let key = key.ok_or_else(|| refuse("the request has no API key"))?;
    let Some(digits) = key.strip_prefix(KEY_PREFIX) else { return Ok(key.into()) };
    let key = hex::decode(digits).ok().and_then(|bytes| String::from_utf8(bytes).ok());
    key.ok_or_else(|| refuse("that is not a Mayfly key; `mayfly e2b env` prints E2B_API_KEY"))
}

#[derive(Clone, Copy)]
pub enum Token {
    /// Opens the guest API, and every port.
    Access,
    /// Opens ports, but runs no code.
    Traffic,
}

impl Token {
    pub fn header(self) -> &'static str {
        match self {
            Self::Access => "x-access-token",
            Self::Traffic => "e2b-traffic-access-token",
        }
    }

    pub fn prefix(self) -> &'static str {
        match self {
            Self::Access => "mfa_",
            Self::Traffic => "mft_",
        }
    }

    fn seal(self, secret: &[u8], sandbox_id: &str, key_id: &str) -> blake3::Hash {
        let key = blake3::derive_key("mayfly sandbox token", secret);
        blake3::keyed_hash(&key, format!("{}/{key_id}/{sandbox_id}", self.prefix()).as_bytes())
    }

    pub fn issue(self, secret: &[u8], sandbox_id: &str, key_id: &str) -> String {
        format!("{}{key_id}{}", self.prefix(), self.seal(secret, sandbox_id, key_id))
    }

    /// Returns the id of its API key.
    fn check<'a>(self, secret: &[u8], sandbox_id: &str, token: &'a str) -> Option<&'a str> {
        let rest = token.strip_prefix(self.prefix())?;
        let (key, seal) = rest.split_at(key_id(rest).len());
        // Hashes are compared in constant time.
        (blake3::Hash::from_hex(seal).ok()? == self.seal(secret, sandbox_id, key)).then_some(key)
    }

    /// The holder still has to find the sandbox among its tenant's.
    pub fn holder(self, state: &State, sandbox_id: &str, token: &str) -> Result<Caller, Status> {
        let key = self.check(&state.records.secret, sandbox_id, token).ok_or_else(|| {
            Status::unauthenticated("the access token is missing, or is not this sandbox's")
        })?;
        identify(state, &state.live_key(key, unix_ms())?.digest, Scope::Run)
    }
}

impl Gateway {
    /// As [`Self::reader`].
    pub async fn e2b_caller(&self, headers: &HeaderMap, needed: Scope) -> Result<Caller, Error> {
        Ok(self.reader_by(&id::digest(api_key(headers)?), needed).await?)
    }

    /// As [`Self::writer`].
    pub async fn e2b_writer(&self, headers: &HeaderMap, needed: Scope) -> Result<Caller, Error> {
        Ok(self.writer_by(&id::digest(api_key(headers)?), needed).await?)
    }

    pub fn token_holder(&self, sandbox_id: &str, token: &str) -> Result<Caller, Status> {
        Token::Access.holder(&self.scheduler.state(), sandbox_id, token)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_is_taken_in_either_form() {
        let shown = |name, value: &str| {
            let mut headers = HeaderMap::new();
            headers.insert::<&str>(name, value.parse().unwrap());
            api_key(&headers).ok()
        };
        assert_eq!(e2b_key("mf_1"), "e2b_6d665f31");
        assert_eq!(shown(KEY_HEADER, "e2b_6d665f31").unwrap(), "mf_1");
        assert_eq!(shown(KEY_HEADER, "mf_1").unwrap(), "mf_1");
        assert_eq!(shown("authorization", "Bearer e2b_6d665f31").unwrap(), "mf_1");
        assert_eq!(shown(KEY_HEADER, "e2b_ff00"), None);
        assert_eq!(shown("accept", "mf_1"), None);
    }

    #[test]
    fn a_token_is_for_one_kind_of_use_of_one_sandbox() {
        let (key, traffic) = ("0123456789ab", Token::Traffic);
        let token = traffic.issue(b"fleet", "s1", key);
        assert_eq!(traffic.check(b"fleet", "s1", &token), Some(key));
        assert_eq!(traffic.check(b"fleet", "s2", &token), None);
        assert_eq!(traffic.check(b"other", "s1", &token), None);
        assert_eq!(traffic.check(b"fleet", "s1", &token.replace(key, "ba9876543210")), None);
        let promoted = token.replace(traffic.prefix(), Token::Access.prefix());
        for token in [&*token, &promoted, "", "mfa_", "mfa_0123456789aé"] {
            assert_eq!(Token::Access.check(b"fleet", "s1", token), None, "{token}");
        }
    }
}
