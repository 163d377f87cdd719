//! What a region tells the others of its workers, so that they can choose it without asking.

use std::collections::BTreeMap;

use mayfly_proto::public::Privilege;
use mayfly_proto::regions::{Load, Offer};
use mayfly_proto::types::{Spec, WorkerInfo};
use prost::Message;

use super::fitness::slots;
use super::{Host, State};

/// What a region could do for some work.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Prospect {
    /// None of its workers could run it.
    Unfit,
    /// Those that could are lost or out of service.
    Unmanned,
    /// This many more VMs would start at once.
    Room(u64),
}

impl State {
    pub(super) fn with_offers(&self, mut load: Load) -> Load {
        let mut offers = BTreeMap::new();
        for (&number, worker) in self.records.workers.iter().filter(|(_, one)| !one.quarantined) {
            let Some(info) = &worker.info else { continue };
            let kind = WorkerInfo { address: String::new(), ..info.clone() };
            let offer = offers
                .entry(kind.encode_to_vec())
                .or_insert(Offer { kind: Some(kind), free: Vec::new() });
            offer.free.extend(self.room_of(number, worker));
        }
        load.offers = offers.into_values().collect();
        let least = Spec { cpus: 1, memory_mib: 1, ..Spec::default() };
        for (name, account) in self.index.accounts.iter().filter(|(_, account)| account.vms > 0) {
            if !self.records.tenants[name].has_room(account.vms, account.used, &least) {
                load.at_quota.insert(name.clone(), account.queued);
            }
        }
        load
    }

    /// Judges any region's load, since grants and revocations are the same in all. With several
    /// shapes, the room is that of the one that has least.
    pub fn prospect(&self, load: &Load, tenant: &str, shapes: &[Spec], unix_ms: u64) -> Prospect {
        let own = self.records.tenants.get(tenant);
        let may_emulate = own.is_some_and(|own| own.may(Privilege::Emulated, unix_ms));
        let mut least = Some(u64::MAX);
        for spec in shapes {
            let suits = |kind| self.records.may_start(kind, spec, Host::Any, may_emulate);
            let suited =
                Vec::from_iter(load.offers.iter().filter(|one| one.kind.iter().all(suits)));
            if suited.is_empty() {
                return Prospect::Unfit;
            }
            let free = suited.iter().flat_map(|offer| &offer.free);
            let slots = free.map(|&free| slots(free, spec.resources())).reduce(u64::saturating_add);
            least = least.zip(slots).map(|(least, slots)| least.min(slots));
        }
        // What waits for its tenant's quota takes no room from anyone else.
        let ahead = load.queued.saturating_sub(load.at_quota.values().sum());
        match least {
            None => Prospect::Unmanned,
            Some(_) if load.at_quota.contains_key(tenant) => Prospect::Room(0),
            Some(slots) => Prospect::Room(slots.saturating_sub(ahead)),
        }
    }
}
