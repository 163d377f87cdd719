//! What all regions share: tenants, keys, grants, secrets, templates, packages and revoked versions.
//!
//! Each such item has a [`Mark`](crate::format::Mark), which says which write it holds and which
//! revocations it has met. A local change moves the mark (`edits`). Other regions are offered the
//! items whose marks have moved (`offer`), and merge them into their own (`absorb`). Merging is
//! commutative, associative and idempotent, so copies may arrive by any path, in any order.

mod absorb;
mod edits;
mod item;
mod mark;
mod offer;

use std::collections::BTreeMap;

pub use self::edits::Edit;
pub use self::item::Item;
use super::files::overhead;
use super::{Effects, Index, State};
use crate::format::{Cursor, Lane, Ledger, Mark, Records};

/// A watch on this wakes whenever a mark moves or a `RegionChange` is made. No id has a slash.
pub const LEDGER: &str = "/ledger";

/// For each lane, its items by serial.
pub(crate) type Changes = [BTreeMap<u64, String>; 2];

fn cursor_name(lane: Lane, region: &str) -> String {
    format!("{}/{region}", i32::from(lane))
}

impl Index {
    pub(super) fn add_marks(&mut self, records: &Records) {
        for (name, mark) in records.ledger.iter().flat_map(|ledger| &ledger.marks) {
            let item = name.parse().expect("only items are marked");
            self.add_mark(&item, mark.serial, None);
        }
    }

    fn add_mark(&mut self, item: &Item, serial: u64, replaced: Option<u64>) {
        let changes = &mut self.changes[item.lane() as usize];
        changes.insert(serial, item.to_string());
        match (replaced, item) {
            (Some(serial), _) => drop(changes.remove(&serial)),
            // Any `run` key can make these, and they stay, so the quota must bound them.
            (None, Item::Secret(tenant, _) | Item::Template(tenant, _)) => {
                self.account(tenant).stored_bytes += overhead(0);
            }
            (None, _) => {}
        }
    }
}

impl Records {
    fn mark(&self, item: &str) -> Option<&Mark> {
        self.ledger.as_ref()?.marks.get(item)
    }

    fn items(&self) -> Vec<Item> {
        let mut items = Vec::new();
        for (owner, tenant) in &self.tenants {
            items.push(Item::Tenant(owner.clone()));
            let grants = tenant.grants.iter();
            items.extend(grants.map(|grant| Item::Grant(owner.clone(), grant.privilege())));
            let secrets = tenant.secrets.iter().filter(|(_, sealed)| !sealed.rules().temporary);
            items.extend(secrets.map(|(name, _)| Item::Secret(owner.clone(), name.clone())));
            let templates = tenant.templates.iter().filter(|(_, alias)| !alias.temporary);
            items.extend(templates.map(|(name, _)| Item::Template(owner.clone(), name.clone())));
        }
        items.extend(self.keys.keys().cloned().map(Item::Key));
        items.extend(self.packages.keys().cloned().map(Item::Package));
        items.extend(self.revocations.keys().cloned().map(Item::Version));
        items
    }
}

impl State {
    /// How much of another region's ledger this one is known to have.
    pub fn cursor(&self, lane: Lane, region: &str) -> Cursor {
        let cursors = self.records.ledger.as_ref().map(|ledger| &ledger.cursors);
        cursors.and_then(|all| all.get(&cursor_name(lane, region))).copied().unwrap_or_default()
    }

    /// The home starts with all that it has.
    pub(super) fn open_ledger(&mut self, epoch: u64, effects: &mut Effects) {
        if self.records.ledger.is_some() {
            return;
        }
        self.records.ledger = Some(Ledger { epoch, ..Ledger::default() });
        if self.is_home() {
            // A home that is restored from before its first region opens a second ledger, with older
            // items. So these versions are below any clock's, and fall as time passes.
            let version = u64::from(u32::MAX).saturating_sub(self.time().unix_ms / 1000);
            for item in self.records.items() {
                let is_revoked = matches!(&item, Item::Key(id) if self.records.keys[id].revoked);
                let edit = if is_revoked { Edit::Revoke(None) } else { Edit::Write };
                self.enter(&item, edit, String::new(), version, effects);
            }
        }
    }

    /// After a restore. Every other region then reads this ledger from its start.
    pub(super) fn begin_epoch(&mut self, epoch: u64) {
        if let Some(ledger) = &mut self.records.ledger {
            ledger.epoch = epoch;
        }
    }

    fn set_mark(&mut self, item: &Item, mark: Mark, effects: &mut Effects) {
        let ledger = self.records.ledger.as_mut().expect("a mark is made from a ledger");
        ledger.serial += 1;
        let old = ledger.marks.insert(item.to_string(), Mark { serial: ledger.serial, ..mark });
        self.index.add_mark(item, ledger.serial, old.map(|old| old.serial));
        if effects.touched.last().is_none_or(|last| last != LEDGER) {
            effects.touched.push(LEDGER.into());
        }
    }
}
