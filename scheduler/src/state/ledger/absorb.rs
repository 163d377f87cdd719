//! Merging another region's items into this one's. No quota or count refuses a copy, since the
//! regions would then differ for good.

use mayfly_proto::public::change::{Change as Kind, SetGrant, SetTenant};
use mayfly_proto::public::{AuditRecord, Change, Key, SecretRequest};
use mayfly_proto::types::Spec;
use tonic::Status;

use super::{Item, cursor_name};
use crate::format::shared::Value;
use crate::format::{Copies, Mark, Named, Shared, SharedTemplate};
use crate::state::deeds::{deed, on_version};
use crate::state::{Effects, State};

impl State {
    fn merged_mark(&self, shared: &Shared) -> Option<Mark> {
        let theirs = shared.mark.as_ref()?;
        self.records.mark(&shared.item).unwrap_or(&Mark::default()).merged(theirs)
    }

    /// Whether absorbing it would change anything.
    pub fn is_news(&self, shared: &Shared) -> bool {
        self.merged_mark(shared).is_some()
    }

    /// After a failure the cursor stays, so the rest is offered again.
    pub(in crate::state) fn absorb(
        &mut self,
        copies: Copies,
        effects: &mut Effects,
    ) -> Result<(), Status> {
        if self.records.ledger.is_none() {
            return Err(Status::unavailable("this region has not begun to copy"));
        }
        let cursor = cursor_name(copies.lane(), &copies.from);
        for shared in copies.items {
            let Some(mark) = self.merged_mark(&shared) else { continue };
            let item = shared.item.parse()?;
            let known = self.records.mark(&shared.item).and_then(Mark::last_write);
            let is_newer = mark.last_write() > known;
            if let Some(record) = self.settle(&item, &mark, is_newer, shared.value, effects)? {
                let (key, copied_from) = (mark.by.clone(), copies.from.clone());
                effects.audit.add(AuditRecord { key, copied_from, ..record });
            }
            self.set_mark(&item, mark, effects);
        }
        if let (Some(ledger), Some(through)) = (&mut self.records.ledger, copies.through) {
            ledger.cursors.insert(cursor, through);
        }
        Ok(())
    }

    /// Brings an item into line with its merged mark, and says what it did. `theirs` belongs to
    /// the mark's write only if that `is_newer` than the one that this region had.
    fn settle(
        &mut self,
        item: &Item,
        mark: &Mark,
        is_newer: bool,
        theirs: Option<Value>,
        effects: &mut Effects,
    ) -> Result<Option<AuditRecord>, Status> {
        Ok(match (item, theirs) {
            (Item::Key(id), Some(Value::Key(key))) => self.copy_key(id, key, mark.is_revoked()),
            (Item::Version(version), Some(Value::Version(revocations))) => {
                let reason = revocations.by_part.first().map_or("", |one| &one.reason);
                let record = on_version("revoke", version, &format!("{version}: {reason}"));
                self.copy_revocations(version, revocations, effects);
                Some(record)
            }
            _ if !mark.is_live() => self.drop_copy(item, mark, effects)?,
            (_, Some(value)) if is_newer => self.keep_copy(item, value, effects)?,
            _ => None,
        })
    }

    fn record_of_change(&self, change: Kind) -> Option<AuditRecord> {
        self.change_deed(&Change { change: Some(change) })
    }

    fn copy_key(&mut self, id: &str, key: Key, is_revoked: bool) -> Option<AuditRecord> {
        let known = self.records.keys.entry(id.into()).or_insert(key);
        known.revoked |= is_revoked;
        let change =
            if known.revoked { Kind::RevokeKey(id.into()) } else { Kind::AddKey(known.clone()) };
        self.record_of_change(change)
    }

    fn copy_grant(
        &mut self,
        change: SetGrant,
        effects: &mut Effects,
    ) -> Result<Option<AuditRecord>, Status> {
        self.set_grant(&change.tenant, change.grant.clone().unwrap_or_default(), effects)?;
        Ok(self.record_of_change(Kind::SetGrant(change)))
    }

    fn keep_copy(
        &mut self,
        item: &Item,
        value: Value,
        effects: &mut Effects,
    ) -> Result<Option<AuditRecord>, Status> {
        Ok(match (item, value) {
            (Item::Tenant(name), Value::Tenant(settings)) => {
                let settings = SetTenant { name: name.clone(), ..settings };
                self.copy_tenant(settings.clone(), effects);
                self.record_of_change(Kind::SetTenant(settings))
            }
            (Item::Grant(tenant, _), Value::Grant(grant)) => {
                self.copy_grant(SetGrant { tenant: tenant.clone(), grant: Some(grant) }, effects)?
            }
            (Item::Secret(tenant, name), Value::Secret(sealed)) => {
                let secret = sealed.secret.clone();
                self.keep_secret(tenant, sealed, effects)?;
                Some(AuditRecord { secret, ..deed("set-secret", tenant, name) })
            }
            (Item::Template(tenant, name), Value::Template(SharedTemplate { alias, template })) => {
                let alias = alias.unwrap_or_default();
                let (template_digest, record) =
                    (alias.digest.clone(), deed("put-template", tenant, name));
                self.keep_template(tenant, name.clone(), alias, template)?;
                let spec = Spec { template: name.clone(), template_digest, ..Spec::default() };
                Some(AuditRecord { spec: Some(spec), ..record })
            }
            (Item::Package(version), Value::Package(stored)) => {
                self.keep_package(version.clone(), stored, effects)?;
                Some(on_version("add-package", version, version))
            }
            _ => return Err(Status::invalid_argument(format!("{item} has the wrong value"))),
        })
    }

    fn drop_copy(
        &mut self,
        item: &Item,
        mark: &Mark,
        effects: &mut Effects,
    ) -> Result<Option<AuditRecord>, Status> {
        Ok(match item.clone() {
            Item::Grant(tenant, _) => {
                let grant = mark.withdrawal.as_ref().and_then(|left| left.grant.clone());
                self.copy_grant(SetGrant { tenant, grant }, effects)?
            }
            Item::Secret(tenant, name) => {
                let record = deed("delete-secret", &tenant, &name);
                self.delete_secret(SecretRequest { tenant, name }, effects)?;
                Some(record)
            }
            Item::Template(tenant, name) => {
                let record = deed("delete-template", &tenant, &name);
                self.tenant_mut(&tenant)?;
                self.delete_template(Named { tenant, name });
                Some(record)
            }
            // One that this region still runs stays here, until it is removed again.
            Item::Package(version) => {
                let refusal = self.remove_package(&version).err();
                let refusal = refusal.map(|status| status.message().into()).unwrap_or_default();
                Some(AuditRecord { refusal, ..on_version("remove-package", &version, &version) })
            }
            Item::Tenant(_) | Item::Key(_) | Item::Version(_) => None,
        })
    }
}
