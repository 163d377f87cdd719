//! The shared items as they are now, for another region to copy.

use std::collections::BTreeSet;
use std::ops::Bound::{Excluded, Unbounded};

use mayfly_proto::public::change::{Residency, SetTenant};
use mayfly_proto::types::Template;
use prost::Message;

use super::Item;
use crate::format::shared::Value;
use crate::format::{Copies, Cursor, Lane, Shared, SharedTemplate};
use crate::state::State;

/// A page is one log entry at its reader, and is gathered under the state's lock.
const PAGE_ITEMS: usize = 256;
const PAGE_BYTES: usize = 512 << 10;

impl Shared {
    fn tenant(&self) -> Option<String> {
        match (self.item.parse().ok()?, &self.value) {
            (Item::Grant(tenant, _) | Item::Secret(tenant, _) | Item::Template(tenant, _), _) => {
                Some(tenant)
            }
            (_, Some(Value::Key(key))) => Some(key.tenant.clone()),
            (_, Some(Value::Package(stored))) => Some(stored.tenant.clone()),
            _ => None,
        }
    }

    /// The digests of the blobs that it is made of, and whose they are.
    pub fn blobs(&self) -> (String, Vec<&String>) {
        let digests = match &self.value {
            Some(Value::Template(one)) => one.template.iter().flat_map(Template::blobs).collect(),
            Some(Value::Package(stored)) => stored.blobs().collect(),
            _ => Vec::new(),
        };
        (self.tenant().unwrap_or_default(), digests)
    }
}

impl State {
    fn value_of(&self, item: &Item) -> Option<Value> {
        let records = &self.records;
        Some(match item {
            Item::Tenant(name) => {
                let tenant = records.tenants.get(name)?;
                Value::Tenant(SetTenant {
                    name: name.clone(),
                    weight: tenant.weight,
                    quota: tenant.home_quota.or(tenant.quota),
                    reactions: tenant.reactions,
                    residency: Some(Residency { regions: tenant.residency.clone() }),
                })
            }
            Item::Key(id) => Value::Key(records.keys.get(id)?.clone()),
            Item::Grant(tenant, privilege) => {
                let mut grants = records.tenants.get(tenant)?.grants.iter();
                Value::Grant(grants.find(|grant| grant.privilege() == *privilege)?.clone())
            }
            Item::Secret(tenant, name) => {
                let sealed = records.tenants.get(tenant)?.secrets.get(name);
                Value::Secret(sealed.filter(|sealed| !sealed.rules().temporary)?.clone())
            }
            Item::Template(tenant, name) => {
                let alias = self.lasting_template(tenant, name)?;
                let template = records.template(&alias.digest).cloned();
                Value::Template(SharedTemplate { alias: Some(alias.clone()), template })
            }
            Item::Package(version) => Value::Package(records.packages.get(version)?.clone()),
            Item::Version(version) => Value::Version(records.revocations.get(version)?.clone()),
        })
    }

    fn shared(&self, name: &str) -> Option<Shared> {
        let (item, mark) = (name.parse().ok()?, self.records.mark(name)?);
        let has_value = mark.is_live() || matches!(item, Item::Key(_) | Item::Version(_));
        let value = has_value.then(|| self.value_of(&item)).flatten();
        Some(Shared { item: name.into(), mark: Some(mark.clone()), value })
    }

    /// Each comes after its tenant, so that no key works before its tenant's limits hold.
    fn with_tenants(&self, items: Vec<Shared>) -> Vec<Shared> {
        let tenants = BTreeSet::from_iter(items.iter().filter_map(Shared::tenant));
        let names = tenants.into_iter().map(|name| Item::Tenant(name).to_string());
        names.filter_map(|name| self.shared(&name)).chain(items).collect()
    }

    pub fn offer_item(&self, item: &Item) -> Copies {
        let items = self.with_tenants(Vec::from_iter(self.shared(&item.to_string())));
        Copies { items, ..Copies::default() }
    }

    /// The next page of what has changed since `after`, if anything has.
    pub fn offer(&self, lane: Lane, after: Cursor) -> Option<Copies> {
        let epoch = self.records.ledger.as_ref()?.epoch;
        let mut serial = if after.epoch == epoch { after.serial } else { 0 };
        let changes = self.index.changes[lane as usize].range((Excluded(serial), Unbounded));
        let (mut items, mut bytes) = (Vec::new(), 0);
        for (&next, name) in changes.take(PAGE_ITEMS) {
            let shared = self.shared(name).expect("the index lists only marks");
            (serial, bytes) = (next, bytes + shared.encoded_len());
            items.push(shared);
            if bytes >= PAGE_BYTES {
                break;
            }
        }
        (!items.is_empty()).then(|| Copies {
            items: self.with_tenants(items),
            lane: lane.into(),
            through: Some(Cursor { epoch, serial }),
            ..Copies::default()
        })
    }
}
