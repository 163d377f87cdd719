//! Who may reach a port.

use mayfly_proto::id;
use mayfly_proto::limits::{Invalid, PORT_TOKEN_MS};
use mayfly_proto::public::settings::Exposure;
use mayfly_proto::public::{PortAccess, PortRequest, Scope};
use mayfly_proto::unix_ms;
use mayfly_scheduler::state::State;
use tonic::Status;

use super::credentials::Credentials;
use crate::Gateway;
use crate::auth::{Caller, identify};
use crate::e2b::auth::Token::{Access, Traffic};
use crate::e2b::{GUEST_PORT, INTERPRETER_PORT};

/// Leave to reach one port.
pub struct Pass {
    /// With no key, it rests on the port being public.
    pub caller: Caller,
    pub id: String,
    pub port: u16,
}

pub fn port_number(port: u32) -> Result<u16, Invalid> {
    let number = u16::try_from(port).ok().filter(|&port| port > 0);
    number.ok_or_else(|| Invalid(format!("a port is from 1 to 65535, not {port}")))
}

impl Pass {
    /// Its holder still has to find the sandbox among its tenant's.
    pub fn grant(
        state: &State,
        id: &str,
        port: u16,
        target: &str,
        shown: &Credentials,
    ) -> Option<Self> {
        let by_token = |token: &String| {
            let key = Token::check(&state.records.secret, id, port, token, unix_ms())?;
            Caller::on_behalf_of(state, key).ok()
        };
        // An API key is not taken from a URL or a cookie, where it would be kept and passed on.
        let by_key = |key: &String| identify(state, &id::digest(key), Scope::Run).ok();
        let traffic = shown.traffic.as_ref().filter(|_| is_traffic(port, target));
        let caller = public_owner(state, id, port)
            .map(|tenant| Caller::visitor("", tenant))
            .or_else(|| shown.all().find_map(by_token))
            .or_else(|| shown.header.as_ref().and_then(by_key))
            .or_else(|| Access.holder(state, id, shown.access.as_ref()?).ok())
            .or_else(|| Traffic.holder(state, id, traffic?).ok())?;
        Some(Self { caller, id: id.into(), port })
    }

    pub fn holds(&self, state: &State) -> Result<(), Status> {
        if self.caller.key.is_empty() {
            let owner = public_owner(state, &self.id, self.port);
            owner.map(drop).ok_or_else(|| Status::permission_denied("the port is no longer public"))
        } else {
            state.live_key(&self.caller.key, unix_ms()).map(drop)
        }
    }
}

fn public_owner<'a>(state: &'a State, id: &str, port: u16) -> Option<&'a str> {
    let single = state.records.singles.get(id)?;
    let is_open = single.exposure() == Exposure::Open && !runs_code(port);
    (is_open || single.public_ports.contains(&port.into())).then_some(&single.tenant)
}

fn runs_code(port: u16) -> bool {
    matches!(port, GUEST_PORT | INTERPRETER_PORT)
}

/// E2B's interpreter client sends the access token only with code, and not to manage contexts.
fn is_traffic(port: u16, target: &str) -> bool {
    let is_plain =
        || target.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"/-".contains(&byte));
    !runs_code(port) || port == INTERPRETER_PORT && target.starts_with("/contexts") && is_plain()
}

/// `KEY.EXPIRY.SEAL`, where KEY is the id of the API key that asked for it.
pub struct Token;

impl Token {
    fn seal(secret: &[u8], id: &str, port: u16, claims: &str) -> blake3::Hash {
        let key = blake3::derive_key("mayfly port token", secret);
        blake3::keyed_hash(&key, format!("{port}/{id}/{claims}").as_bytes())
    }

    pub fn issue(secret: &[u8], id: &str, port: u16, key: &str, expires_unix_ms: u64) -> String {
        let claims = format!("{key}.{expires_unix_ms}");
        format!("{claims}.{}", Self::seal(secret, id, port, &claims))
    }

    /// Returns the id of its API key.
    pub fn check<'a>(
        secret: &[u8],
        id: &str,
        port: u16,
        token: &'a str,
        unix_ms: u64,
    ) -> Option<&'a str> {
        let (claims, seal) = token.rsplit_once('.')?;
        let (key, expires_unix_ms) = claims.split_once('.')?;
        // Hashes are compared in constant time.
        let is_sealed = blake3::Hash::from_hex(seal).ok()? == Self::seal(secret, id, port, claims);
        (is_sealed && unix_ms < expires_unix_ms.parse().ok()?).then_some(key)
    }
}

impl Gateway {
    pub async fn port_access(
        &self,
        caller: &Caller,
        PortRequest { id, port, lifetime_ms }: PortRequest,
    ) -> Result<PortAccess, Status> {
        let (port, expires) = (port_number(port)?, unix_ms() + PORT_TOKEN_MS.resolve(lifetime_ms)?);
        self.live_sandbox(caller, &id).await?;
        Ok(PortAccess {
            host: format!("{port}-{id}.{}", self.domain),
            token: Token::issue(
                &self.scheduler.state().records.secret,
                &id,
                port,
                &caller.key,
                expires,
            ),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_traffic_token_runs_no_code() {
        assert!(is_traffic(8000, "/execute"));
        assert!(is_traffic(INTERPRETER_PORT, "/contexts/1-a/restart"));
        for target in ["/execute", "/contexts/../execute", "/contexts/%2e%2e/execute"] {
            assert!(!is_traffic(INTERPRETER_PORT, target), "{target}");
        }
        assert!(!is_traffic(GUEST_PORT, "/contexts"));
    }

    #[test]
    fn a_token_opens_one_port_of_one_sandbox_until_it_expires() {
        let token = Token::issue(b"fleet", "s1", 80, "key", 100);
        assert_eq!(Token::check(b"fleet", "s1", 80, &token, 99), Some("key"));
        assert_eq!(Token::check(b"fleet", "s1", 80, &token, 100), None);
        assert_eq!(Token::check(b"fleet", "s1", 81, &token, 99), None);
        assert_eq!(Token::check(b"fleet", "s2", 80, &token, 99), None);
        assert_eq!(Token::check(b"other", "s1", 80, &token, 99), None);
        for altered in [token.replace("key", "kez"), token.replacen("100", "900", 1), String::new()]
        {
            assert_eq!(Token::check(b"fleet", "s1", 80, &altered, 99), None);
        }
    }
}
