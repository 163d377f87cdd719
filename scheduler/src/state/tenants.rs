//! Tenants, with their keys, grants, quotas and usage.

use mayfly_proto::id::key_id;
use mayfly_proto::limits::MIB;
use mayfly_proto::public::change::{Change as Kind, SetGrant, SetTenant};
use mayfly_proto::public::{Change, Grant, Key, Privilege, Quota, Scope};
use mayfly_proto::types::{Reactions, Resources, Spec};
use tonic::Status;

use super::{Account, Effects, State};
use crate::format::Tenant;

pub const DEFAULT_TENANT: &str = "default";
const DEFAULT_QUOTA: Quota =
    Quota { vms: 0, cpus: 0, memory_mib: 0, queued: 10_000_000, storage_mib: 64 << 10 };

fn within(limit: u64, amount: u64) -> bool {
    limit == 0 || amount <= limit
}

fn combine(old: Option<Quota>, new: Option<Quota>, pick: fn(u64, u64) -> u64) -> Option<Quota> {
    let (old, new) = (old.unwrap_or_default(), new.unwrap_or_default());
    Some(Quota {
        vms: pick(old.vms, new.vms),
        cpus: pick(old.cpus, new.cpus),
        memory_mib: pick(old.memory_mib, new.memory_mib),
        queued: pick(old.queued, new.queued),
        storage_mib: pick(old.storage_mib, new.storage_mib),
    })
}

fn changed(quota: Option<Quota>, changes: Option<Quota>) -> Option<Quota> {
    combine(quota, changes, |old, new| match new {
        0 => old,
        u64::MAX => 0,
        new => new,
    })
}

impl Tenant {
    pub fn may(&self, privilege: Privilege, unix_ms: u64) -> bool {
        self.grant(privilege, unix_ms).is_some()
    }

    pub fn grant(&self, privilege: Privilege, unix_ms: u64) -> Option<&Grant> {
        self.grants
            .iter()
            .find(|grant| grant.privilege() == privilege && grant.expires_unix_ms > unix_ms)
    }

    /// Whether one more VM keeps within the quota.
    pub(crate) fn has_room(&self, vms: u64, mut used: Resources, spec: &Spec) -> bool {
        let quota = self.quota.unwrap_or_default();
        used += spec.resources();
        within(quota.vms, vms + 1)
            && within(quota.cpus, used.cpus.into())
            && within(quota.memory_mib, used.memory_mib)
    }

    pub(crate) fn check_storage(&self, account: &Account) -> Result<(), Status> {
        let most = self.quota.unwrap_or_default().storage_mib;
        if within(most.saturating_mul(MIB), account.stored_bytes) {
            return Ok(());
        }
        Err(Status::resource_exhausted(format!(
            "the tenant has used its quota of {most} MiB of storage"
        )))
    }

    pub(super) fn bill(&mut self, share: Resources, held_us: u64) {
        let usage = self.usage.get_or_insert_default();
        usage.ended += 1;
        usage.cpu_ms += u64::from(share.cpus) * held_us / 1000;
        usage.memory_mib_ms +=
            share.memory_mib * (held_us / 1000) + share.memory_mib * (held_us % 1000) / 1000;
    }
}

impl State {
    pub(super) fn found_tenant(&mut self, key: Key) {
        self.set_tenant(SetTenant { name: key.tenant.clone(), ..SetTenant::default() });
        self.records.keys.insert(key_id(&key.digest).into(), key);
    }

    pub fn live_key(&self, id: &str, unix_ms: u64) -> Result<&Key, Status> {
        match self.records.keys.get(id) {
            None => Err(Status::unauthenticated("this fleet does not know that API key")),
            Some(key) if key.revoked => {
                Err(Status::unauthenticated("that API key has been revoked"))
            }
            Some(key) if !within(key.expires_unix_ms, unix_ms) => {
                Err(Status::unauthenticated("that API key has expired"))
            }
            Some(key) => Ok(key),
        }
    }

    pub(super) fn tenant_mut(&mut self, name: &str) -> Result<&mut Tenant, Status> {
        self.records
            .tenants
            .get_mut(name)
            .ok_or_else(|| Status::not_found(format!("there is no tenant {name:.64?}")))
    }

    pub(crate) fn check_storage(&self, tenant: &str) -> Result<(), Status> {
        self.records.tenants[tenant].check_storage(&self.index.accounts[tenant])
    }

    /// Whether a VM that fits the tenant's quota would have to wait for a part of it, or could not.
    pub fn is_at_quota(&self, tenant: &str, spec: &Spec) -> bool {
        let (account, tenant) = (&self.index.accounts[tenant], &self.records.tenants[tenant]);
        let may_queue = within(tenant.quota.unwrap_or_default().queued, account.queued + 1);
        tenant.has_room(0, Resources::default(), spec)
            && !(may_queue && tenant.has_room(account.vms, account.used, spec))
    }

    /// Whether the tenant may queue this many more, and store any more.
    pub(super) fn admit(&mut self, tenant: &str, count: u32) -> Result<(), Status> {
        let quota = self.tenant_mut(tenant)?.quota.unwrap_or_default();
        let account = &self.index.accounts[tenant];
        if count > 0 && !within(quota.queued, account.queued + u64::from(count)) {
            let (queued, most) = (account.queued, quota.queued);
            return Err(Status::resource_exhausted(format!(
                "{count} more would pass the tenant's quota of {most} queued tasks, of which {queued} are in use"
            )));
        }
        self.check_storage(tenant)
    }

    pub(super) fn administer(
        &mut self,
        Change { change }: Change,
        by: String,
        effects: &mut Effects,
    ) -> Result<(), Status> {
        match change.ok_or(Status::invalid_argument("the change is empty"))? {
            Kind::SetTenant(tenant) => {
                tenant.residency.iter().try_for_each(|rule| self.check_regions(&rule.regions))?;
                let name = tenant.name.clone();
                let before = self.records.tenants.get(&name).and_then(|known| known.reactions);
                self.set_tenant(tenant);
                if self.records.tenants[&name].reactions != before {
                    self.police(&name, |_| true, effects);
                }
            }
            Kind::SetGrant(SetGrant { tenant, grant }) => {
                let grant = Grant { granted_by: by, ..grant.unwrap_or_default() };
                self.set_grant(&tenant, grant, effects)?;
            }
            Kind::AddKey(key) => {
                self.tenant_mut(&key.tenant)?;
                // A repeated request must not bring back a key that has since been revoked.
                if self.records.keys.entry(key_id(&key.digest).into()).or_insert(key.clone()).digest
                    != key.digest
                {
                    return Err(Status::already_exists("another key has the same id; try again"));
                }
            }
            Kind::RevokeKey(id) => self.revoke_key(&id)?,
            Kind::Cordon(cordon) => self.cordon(&cordon)?,
            Kind::Evict(worker) => self.evict(&worker, effects)?,
            Kind::RemoveNode(name) => self.remove_node(&name, effects)?,
            Kind::QuarantineNode(node) => self.quarantine_node(&node.id, effects)?,
        }
        Ok(())
    }

    pub(super) fn set_grant(
        &mut self,
        tenant: &str,
        grant: Grant,
        effects: &mut Effects,
    ) -> Result<(), Status> {
        let grants = &mut self.tenant_mut(tenant)?.grants;
        grants.retain(|earlier| earlier.privilege != grant.privilege);
        let is_ceiling = grant.privilege() == Privilege::Egress;
        grants.push(grant);
        if is_ceiling {
            self.police(tenant, |spec| spec.egress.is_some(), effects);
        }
        Ok(())
    }

    fn tenant_or_new(&mut self, name: String) -> &mut Tenant {
        self.index.accounts.entry(name.clone()).or_default();
        let new = Tenant { weight: 1, quota: Some(DEFAULT_QUOTA), ..Tenant::default() };
        self.records.tenants.entry(name).or_insert(new)
    }

    fn set_tenant(&mut self, SetTenant { name, weight, quota, reactions, residency }: SetTenant) {
        let tenant = self.tenant_or_new(name);
        if weight != 0 {
            tenant.weight = weight;
        }
        if let Some(new) = reactions.filter(|new| *new != Reactions::default()) {
            let old = tenant.reactions.unwrap_or_default();
            tenant.reactions = Some(Reactions {
                low: new.low.or(old.low),
                medium: new.medium.or(old.medium),
                high: new.high.or(old.high),
            });
        }
        if let Some(residency) = residency {
            tenant.residency = residency.regions;
        }
        tenant.quota = changed(tenant.quota, quota);
        if tenant.home_quota.is_some() {
            let latest = |old, new| if new == 0 { old } else { new };
            tenant.quota_changes = combine(tenant.quota_changes, quota, latest);
        }
    }

    /// Takes another region's settings whole, but for the quotas that this one has set itself.
    pub(super) fn copy_tenant(&mut self, settings: SetTenant, effects: &mut Effects) {
        let SetTenant { name, weight, quota, reactions, residency } = settings;
        let is_home = self.is_home();
        let tenant = self.tenant_or_new(name.clone());
        (tenant.weight, tenant.residency) = (weight, residency.unwrap_or_default().regions);
        tenant.home_quota = quota.filter(|_| !is_home);
        tenant.quota = changed(quota, tenant.quota_changes);
        if std::mem::replace(&mut tenant.reactions, reactions) != reactions {
            self.police(&name, |_| true, effects);
        }
    }

    fn revoke_key(&mut self, id: &str) -> Result<(), Status> {
        let unix_ms = self.time().unix_ms;
        let administers =
            |id: &str| self.live_key(id, unix_ms).is_ok_and(|key| key.scope() == Scope::Admin);
        if administers(id)
            && !self.records.keys.keys().any(|other| other != id && administers(other))
        {
            return Err(Status::failed_precondition(
                "that is the last admin key; make another first",
            ));
        }
        let key = self
            .records
            .keys
            .get_mut(id)
            .ok_or_else(|| Status::not_found(format!("there is no key {id:.64?}")))?;
        key.revoked = true;
        Ok(())
    }
}
