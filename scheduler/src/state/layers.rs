//! Each tenant's cache of layers. An entry only marks its blobs as wanted, and is good while they
//! last, so blobs can be given up without a search for the entries that name them.

use std::collections::BTreeSet;

use mayfly_proto::limits::MIB;
use mayfly_proto::types::Bundle;
use prost::Message;
use tonic::Status;

use super::State;
use super::blobs::{GRACE_US, key};
use super::files::overhead;
use crate::format::{CachedLayer, Remember};

const MAX_LAYERS: usize = 1_000_000;

impl CachedLayer {
    pub(super) fn overhead(&self) -> u64 {
        overhead(self.bundle.as_ref().map_or(0, Message::encoded_len))
    }
}

impl State {
    /// Also says whether its use is due to be recorded. Once that is done, its blobs are sure to
    /// last for half their grace, in which a build can name them.
    pub fn recall(&self, tenant: &str, name: &str, retention_us: u64) -> Option<(&Bundle, bool)> {
        let layer = self.records.tenants[tenant].layers.get(name)?;
        let (bundle, fresh_us) = (layer.bundle.as_ref()?, GRACE_US.min(retention_us / 4) / 2);
        let is_old = |then_us: u64| then_us + fresh_us < self.time().uptime_us;
        let mut is_due = is_old(layer.used_us);
        for digest in &bundle.blobs {
            is_due |= self.blob(tenant, digest)?.cached_us.is_none();
        }
        Some((bundle, is_due))
    }

    /// A cache that is full takes no more, and that is no fault.
    pub(super) fn remember(&mut self, Remember { tenant, layers }: Remember) -> Result<(), Status> {
        let now_us = self.time().uptime_us;
        for (name, bundle) in layers {
            let Ok(keys) = self.blob_keys(&tenant, &bundle.blobs) else { continue };
            let has_storage = self.admit(&tenant, 0).is_ok();
            let cache = &mut self.tenant_mut(&tenant)?.layers;
            if !(has_storage && cache.len() < MAX_LAYERS || cache.contains_key(&name)) {
                continue;
            }
            let layer = CachedLayer { bundle: Some(bundle), used_us: now_us };
            let (added, old) = (layer.overhead(), cache.insert(name, layer));
            let stored = &mut self.index.account(&tenant).stored_bytes;
            *stored = *stored + added - old.map_or(0, |old| old.overhead());
            for key in keys {
                let blob = self.records.blobs.entry(key);
                blob.and_modify(|blob| (blob.cached_us, blob.touched_us) = (Some(now_us), now_us));
            }
        }
        Ok(())
    }

    /// Those that have used nine tenths of their storage. Their caches keep nothing alive.
    pub(super) fn tenants_short_of_storage(&self) -> BTreeSet<String> {
        let short = self.records.tenants.iter().filter(|(name, tenant)| {
            let most = tenant.quota.unwrap_or_default().storage_mib.saturating_mul(MIB);
            most != 0 && self.index.accounts[*name].stored_bytes > most / 10 * 9
        });
        short.map(|(name, _)| name.clone()).collect()
    }

    pub(super) fn expire_layers(&mut self, retention_us: u64, short: &BTreeSet<String>) {
        let (now_us, blobs) = (self.time().uptime_us, &self.records.blobs);
        for (name, tenant) in &mut self.records.tenants {
            let is_short = short.contains(name);
            let expired = tenant.layers.extract_if(.., |_, layer| {
                let mut digests = layer.bundle.iter().flat_map(|bundle| &bundle.blobs);
                layer.used_us + retention_us < now_us
                    || is_short && digests.any(|digest| !blobs.contains_key(&key(name, digest)))
            });
            self.index.account(name).stored_bytes -=
                expired.map(|(_, layer)| layer.overhead()).sum::<u64>();
        }
    }
}
