//! Tenants and nodes.

use mayfly_proto::fleet::Token;
use mayfly_proto::id::{self, NodeName, TenantName};
use mayfly_proto::limits::{Invalid, JOIN_TOKEN_MS, MAX_NAME_BYTES, require};
use mayfly_proto::public::change::Change as Kind;
use mayfly_proto::public::{Change, JoinTokenRequest, Privilege, Scope, Tenant};
use mayfly_proto::unix_ms;
use mayfly_scheduler::format::JoinToken;
use mayfly_scheduler::format::command::Op;
use tonic::Status;

use crate::Gateway;
use crate::auth::Caller;

const MAX_REASON_BYTES: usize = 1024;
const MAX_WEIGHT: u32 = 10_000;

fn check(change: &Change) -> Result<(), Invalid> {
    match &change.change {
        Some(Kind::SetTenant(tenant)) => {
            tenant.name.parse::<TenantName>()?;
            require(tenant.weight <= MAX_WEIGHT, || format!("a weight is from 1 to {MAX_WEIGHT}"))
        }
        Some(Kind::SetGrant(change)) => {
            let grant = change.grant.clone().unwrap_or_default();
            require(Privilege::try_from(grant.privilege).is_ok(), || {
                "there is no such privilege".into()
            })?;
            let is_explained =
                !grant.reason.trim().is_empty() && grant.reason.len() <= MAX_REASON_BYTES;
            require(is_explained, || {
                format!("a grant needs a reason, of at most {MAX_REASON_BYTES} bytes")
            })
        }
        Some(Kind::AddKey(key)) => {
            let is_digest = blake3::Hash::from_hex(&key.digest)
                .is_ok_and(|hash| hash.to_hex().as_str() == key.digest);
            require(is_digest && Scope::try_from(key.scope).is_ok(), || {
                "a key needs a BLAKE3 digest and a scope".into()
            })?;
            require(key.label.len() <= MAX_NAME_BYTES, || {
                format!("a key's label has at most {MAX_NAME_BYTES} bytes")
            })
        }
        Some(Kind::RemoveNode(name) | Kind::Evict(name)) => name.parse::<NodeName>().map(drop),
        Some(Kind::RevokeKey(_) | Kind::Cordon(_)) | None => Ok(()),
    }
}

impl Gateway {
    pub async fn administer(&self, caller: &Caller, change: Change) -> Result<(), Status> {
        check(&change)?;
        self.scheduler.propose(&caller.key, Op::Administer(change)).await.map(drop)
    }

    pub fn list_tenants(&self, caller: &Caller) -> Vec<Tenant> {
        let state = self.scheduler.state();
        let visible = state
            .records
            .tenants
            .keys()
            .filter(|&name| caller.scope == Scope::Admin || *name == caller.tenant);
        visible.map(|name| state.tenant_view(name)).collect()
    }

    pub async fn create_join_token(
        &self,
        caller: &Caller,
        request: JoinTokenRequest,
    ) -> Result<String, Status> {
        let JoinTokenRequest { secret, role, lifetime_ms } = request;
        require((22..=MAX_NAME_BYTES).contains(&secret.len()), || {
            format!("a token's secret has 22 to {MAX_NAME_BYTES} bytes")
        })?;
        let token = JoinToken {
            digest: id::digest(&secret),
            role,
            expires_unix_ms: unix_ms() + JOIN_TOKEN_MS.resolve(lifetime_ms)?,
            key: caller.key.clone(),
        };
        self.scheduler.propose(&caller.key, Op::AddJoinToken(token)).await?;
        let addresses = self
            .scheduler
            .state()
            .roster()
            .schedulers
            .into_iter()
            .map(|member| member.address)
            .collect();
        Ok(Token { authority: self.scheduler.member().credentials().authority, addresses, secret }
            .to_text())
    }
}
