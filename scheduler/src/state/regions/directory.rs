//! How the list of regions spreads. Members and removals only accumulate, and addresses have
//! versions, so news may come late, twice or out of order.

use std::collections::BTreeSet;

use mayfly_proto::id;
use mayfly_proto::regions::{Directory, Region};

use super::membership::MAX_REGIONS;
use crate::format::{RegionAddress, RegionNews};
use crate::state::deeds::deed;
use crate::state::{Effects, State};

impl State {
    pub(super) fn removed_regions(&self) -> &[String] {
        self.records.atlas.as_ref().map_or(&[], |atlas| &atlas.removed)
    }

    pub fn directory(&self) -> Directory {
        let regions = self.records.regions.values().cloned().collect();
        Directory { regions, removed: self.removed_regions().into() }
    }

    pub(super) fn advertise(&mut self, own: RegionAddress) {
        let Some(scheduler) = self.records.schedulers.get_mut(&own.scheduler) else { return };
        scheduler.region_address = own.address;
        let name = self.region().to_owned();
        let fresh = Region { name: name.clone(), authority: own.authority, ..Region::default() };
        self.records.regions.entry(name).or_insert(fresh);
        self.gather_region_addresses();
    }

    pub(in crate::state) fn gather_region_addresses(&mut self) {
        let all = self.records.schedulers.values().map(|one| one.region_address.clone());
        let addresses = Vec::from_iter(BTreeSet::from_iter(all.filter(|one| !one.is_empty())));
        let (name, now) = (self.region().to_owned(), self.time().unix_ms);
        if let Some(own) = self.records.regions.get_mut(&name)
            && own.addresses != addresses
        {
            // The clock takes it past the versions that a restore has forgotten.
            (own.addresses, own.version) = (addresses, now.max(own.version + 1));
        }
    }

    /// The part of what `from` says that is new here, and that is for `from` to say.
    pub fn news_of_regions(&self, from: &str, told: &Directory) -> Option<Directory> {
        let is_from_home = from == self.home();
        let is_fresh = |digest: &&String| is_from_home && !self.removed_regions().contains(digest);
        let removed = Vec::from_iter(told.removed.iter().filter(is_fresh).cloned());
        let is_gone = |region: &Region| {
            let digest = id::digest(&region.authority);
            removed.contains(&digest) || self.removed_regions().contains(&digest)
        };
        let is_news = |region: &&Region| match self.records.regions.get(&region.name) {
            _ if region.name == self.region() => {
                is_from_home && !self.is_admitted() && self.is_member(region)
            }
            Some(known) if known.authority == region.authority => {
                region.version > known.version && (is_from_home || region.name == from)
            }
            known => is_from_home && known.is_none_or(is_gone) && !is_gone(region),
        };
        let regions = told.regions.iter().take(MAX_REGIONS).filter(is_news).cloned().collect();
        Some(Directory { regions, removed }).filter(|news| *news != Directory::default())
    }

    pub(super) fn learn_of_regions(&mut self, news: &RegionNews, effects: &mut Effects) {
        let fresh = news.directory.as_ref().and_then(|told| self.news_of_regions(&news.from, told));
        let Some(Directory { regions, removed }) = fresh else { return };
        let is_gone = |_: &String, one: &mut Region| removed.contains(&id::digest(&one.authority));
        for (name, _) in self.records.regions.extract_if(.., is_gone) {
            effects.audit.add(deed("remove-region", "", &name));
        }
        self.atlas_mut().removed.extend(removed);
        for region in regions {
            let name = region.name.clone();
            if name == self.region() {
                self.atlas_mut().is_admitted = true;
            } else if self.records.regions.insert(name.clone(), region).is_some() {
                continue;
            }
            effects.audit.add(deed("join-region", "", &name));
        }
    }
}
