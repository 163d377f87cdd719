//! This region's name, and the list of regions. The home decides who is on the list, and each region
//! decides its own addresses.

mod directory;
mod membership;
#[cfg(test)]
mod tests;

use mayfly_proto::fleet::Token;
use mayfly_proto::id::UNNAMED_REGION;
use mayfly_proto::regions::{Load, Region};
use mayfly_proto::types::Resources;
use tonic::Status;

use super::{Effects, LEDGER, State};
use crate::format::region_change::Change;
use crate::format::{Atlas, RegionChange};

impl State {
    pub(crate) fn name_region(&mut self, name: &str) {
        self.atlas_mut().region = name.into();
    }

    pub(crate) fn found_further_region(&mut self, charter: Token) {
        let Token { region, home, authority, addresses, .. } = charter;
        self.name_region(&region);
        self.atlas_mut().home.clone_from(&home);
        let listed = Region { name: home.clone(), authority, addresses, version: 0 };
        self.records.regions.insert(home, listed);
    }

    fn atlas_mut(&mut self) -> &mut Atlas {
        self.records.atlas.get_or_insert_default()
    }

    fn given_name(&self) -> Option<&str> {
        self.records.atlas.as_ref().map(|atlas| &*atlas.region).filter(|name| !name.is_empty())
    }

    pub fn region(&self) -> &str {
        self.given_name().unwrap_or(UNNAMED_REGION)
    }

    pub fn home(&self) -> &str {
        let home = self.records.atlas.as_ref().map(|atlas| &*atlas.home);
        home.filter(|home| !home.is_empty()).unwrap_or(self.region())
    }

    pub fn is_home(&self) -> bool {
        self.home() == self.region()
    }

    /// Whether it is the home, or has heard from the home that it is a member.
    pub fn is_admitted(&self) -> bool {
        self.is_home() || self.records.atlas.as_ref().is_some_and(|atlas| atlas.is_admitted)
    }

    pub fn has_regions(&self) -> bool {
        self.other_regions().next().is_some()
    }

    pub fn other_regions(&self) -> impl Iterator<Item = &str> {
        self.records.regions.keys().map(String::as_str).filter(|&name| name != self.region())
    }

    /// The home, and then the others by name.
    pub fn region_names(&self) -> Vec<String> {
        let mut names = Vec::from_iter(self.other_regions().chain([self.region()]));
        names.sort_by_key(|&name| (name != self.home(), name));
        names.into_iter().map(Into::into).collect()
    }

    pub fn listed_region(&self, name: &str) -> Result<&Region, Status> {
        self.records.regions.get(name).ok_or_else(|| {
            let known = self.region_names().join(", ");
            Status::not_found(format!("there is no region {name:.64?}; there are: {known}"))
        })
    }

    /// Ends a new id with this region's name, if it was given one.
    pub fn qualify(&self, mut id: String) -> String {
        id.extend(self.given_name().into_iter().flat_map(|name| ["-", name]));
        id
    }

    /// Only a replica knows whether it has a leader.
    pub fn region_load(&self) -> Load {
        let (mut workers, mut free) = (0, Resources::default());
        for room in self.records.workers.iter().filter_map(|(&at, one)| self.room_of(at, one)) {
            workers += 1;
            free += room;
        }
        let queued = self.index.accounts.values().map(|account| account.queued).sum();
        self.with_offers(Load { workers, free: Some(free), queued, ..Load::default() })
    }

    pub(super) fn change_regions(
        &mut self,
        RegionChange { change }: RegionChange,
        key: String,
        effects: &mut Effects,
    ) -> Result<(), Status> {
        match change.expect("the log holds a change from a newer release; upgrade this scheduler") {
            Change::AddToken(token) => self.add_region_token(token, key)?,
            Change::Admit(request) => self.admit_region(request)?,
            Change::Remove(name) => self.remove_region(&name)?,
            Change::Advertise(address) => self.advertise(address),
            Change::Learn(news) => self.learn_of_regions(&news, effects),
        }
        effects.touched.push(LEDGER.into());
        Ok(())
    }
}
