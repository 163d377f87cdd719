//! Tenants and nodes.

use mayfly_proto::egress::Rules;
use mayfly_proto::fleet::Token;
use mayfly_proto::id::{self, NodeName, TenantName};
use mayfly_proto::limits::{Invalid, JOIN_TOKEN_MS, MAX_NAME_BYTES, MAX_REASON_BYTES, require};
use mayfly_proto::public::change::{Change as Kind, SetTenant};
use mayfly_proto::public::{Change, JoinTokenRequest, Privilege, Quota, Scope, Tenant};
use mayfly_proto::regions::write_request::Write;
use mayfly_proto::types::{Reaction, Reactions};
use mayfly_proto::{egress, unix_ms};
use mayfly_scheduler::format::JoinToken;
use mayfly_scheduler::format::command::Op;
use prost::Message;
use tonic::Status;

use crate::Gateway;
use crate::auth::Caller;
use crate::quarantine::check_reason;

const MAX_WEIGHT: u32 = 10_000;
/// Even a change that is refused goes into the audit log.
const MAX_CHANGE_BYTES: usize = 128 << 10;

fn resolve(change: &mut Change) -> Result<(), Invalid> {
    require(change.encoded_len() <= MAX_CHANGE_BYTES, || {
        format!("a change has at most {MAX_CHANGE_BYTES} bytes")
    })?;
    match &mut change.change {
        Some(Kind::SetTenant(tenant)) => {
            tenant.name.parse::<TenantName>()?;
            if let Some(residency) = &mut tenant.residency {
                residency.regions.sort_unstable();
                residency.regions.dedup();
            }
            let Reactions { low, medium, high } = tenant.reactions.unwrap_or_default();
            let mut reactions = [low, medium, high].into_iter().flatten();
            require(reactions.all(|reaction| Reaction::try_from(reaction).is_ok()), || {
                "a reaction is `record`, `kill` or `quarantine`".into()
            })?;
            require(tenant.weight <= MAX_WEIGHT, || format!("a weight is from 1 to {MAX_WEIGHT}"))
        }
        Some(Kind::SetGrant(change)) => {
            let grant = change.grant.get_or_insert_default();
            require(Privilege::try_from(grant.privilege).is_ok(), || {
                "there is no such privilege".into()
            })?;
            require(grant.allow.is_empty() || grant.privilege() == Privilege::Egress, || {
                "only an `egress` grant has rules".into()
            })?;
            grant.allow = egress::canonical(&grant.allow)?;
            grant.default_allow = egress::canonical(&grant.default_allow)?;
            if let Some(rule) = Rules::of(&grant.default_allow).beyond(&Rules::of(&grant.allow)) {
                return Err(Invalid(format!("the default {rule} is beyond the grant's ceiling")));
            }
            require(grant.controls.len() <= MAX_REASON_BYTES, || {
                format!("a grant's controls have at most {MAX_REASON_BYTES} bytes")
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
            require(key.owner.len() <= MAX_NAME_BYTES, || {
                format!("a key's owner has at most {MAX_NAME_BYTES} bytes")
            })?;
            require(key.label.len() <= MAX_NAME_BYTES, || {
                format!("a key's label has at most {MAX_NAME_BYTES} bytes")
            })
        }
        Some(Kind::RemoveNode(name) | Kind::Evict(name)) => name.parse::<NodeName>().map(drop),
        Some(Kind::QuarantineNode(node)) => {
            node.id.parse::<NodeName>()?;
            check_reason(&node.reason)
        }
        Some(Kind::RevokeKey(_) | Kind::Cordon(_)) | None => Ok(()),
    }
}

pub fn check_token_secret(secret: &str) -> Result<(), Invalid> {
    require((22..=MAX_NAME_BYTES).contains(&secret.len()), || {
        format!("a token's secret has 22 to {MAX_NAME_BYTES} bytes")
    })
}

impl Gateway {
    pub async fn administer(&self, caller: &Caller, mut change: Change) -> Result<(), Status> {
        resolve(&mut change)?;
        if let Some(Kind::RemoveNode(name)) = &change.change
            && self.scheduler.state().records.schedulers.contains_key(name)
        {
            let _a_node_must_be_removable_regardless = self.scheduler.spread_keys().await;
        }
        let op = Op::Administer(change.clone());
        let Some(item) = self.item_for_home(&op).await? else {
            return self.commit_and_spread(caller, op).await;
        };
        let own = self.take_own_quota(&mut change);
        self.hand_home(caller, &item, Write::Change(change)).await?;
        if let Some(own) = own {
            let change = Change { change: Some(Kind::SetTenant(own)) };
            self.scheduler.propose(&caller.key, Op::Administer(change)).await?;
        }
        Ok(())
    }

    /// The part of a change that is for this region alone. A new tenant's quota is for all.
    fn take_own_quota(&self, change: &mut Change) -> Option<SetTenant> {
        let Some(Kind::SetTenant(set)) = &mut change.change else { return None };
        let exists = self.scheduler.state().records.tenants.contains_key(&set.name);
        let quota = set.quota.take_if(|quota| exists && *quota != Quota::default());
        quota.is_some().then(|| SetTenant { name: set.name.clone(), quota, ..SetTenant::default() })
    }

    pub fn list_tenants(&self, caller: &Caller) -> Vec<Tenant> {
        let state = self.scheduler.state();
        let visible = state.records.tenants.keys().filter(|name| caller.reaches(name));
        visible.map(|name| state.tenant_view(name)).collect()
    }

    pub async fn create_join_token(
        &self,
        caller: &Caller,
        request: JoinTokenRequest,
    ) -> Result<String, Status> {
        let JoinTokenRequest { secret, role, lifetime_ms } = request;
        check_token_secret(&secret)?;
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
        let authority = self.scheduler.member().credentials().authority;
        let region = self.scheduler.state().region().into();
        Ok(Token { authority, addresses, secret, region, ..Token::default() }.to_text())
    }
}
