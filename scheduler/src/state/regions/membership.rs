//! At the home: tokens, joining and removal.

use mayfly_proto::id;
use mayfly_proto::public::AuditRecord;
use mayfly_proto::regions::{JoinRequest, Region};
use tonic::Status;

use crate::format::region_change::Change;
use crate::format::{RegionChange, RegionToken};
use crate::state::State;
use crate::state::deeds::deed;

/// Every scheduler keeps a link to each of the others.
pub(super) const MAX_REGIONS: usize = 32;

impl State {
    fn refuse_taken_name(&self, name: &str) -> Result<(), Status> {
        if name == self.region() || self.records.regions.contains_key(name) {
            return Err(Status::already_exists(format!(
                "there is a region called {name}; its further schedulers join with a token from \
                 `mayfly node token --scheduler --region {name}`"
            )));
        }
        if self.records.regions.len() >= MAX_REGIONS {
            return Err(Status::resource_exhausted(format!(
                "there can be at most {MAX_REGIONS} regions"
            )));
        }
        Ok(())
    }

    pub(super) fn add_region_token(
        &mut self,
        token: RegionToken,
        key: String,
    ) -> Result<(), Status> {
        if self.records.regions.get(self.region()).is_none_or(|own| own.addresses.is_empty()) {
            return Err(Status::failed_precondition(
                "no scheduler of the home listens for other regions; restart them with --region-listen",
            ));
        }
        self.refuse_taken_name(&token.region)?;
        let now = self.time().unix_ms;
        let tokens = &mut self.atlas_mut().tokens;
        tokens.retain(|_, token| token.expires_unix_ms > now);
        tokens.insert(token.digest.clone(), RegionToken { key, ..token });
        Ok(())
    }

    /// Whether it is a member under this very authority.
    pub fn is_member(&self, region: &Region) -> bool {
        let known = self.records.regions.get(&region.name);
        known.is_some_and(|known| known.authority == region.authority)
    }

    pub fn region_token(&self, digest: &str, unix_ms: u64) -> Result<&RegionToken, Status> {
        let token = self.records.atlas.as_ref().and_then(|atlas| atlas.tokens.get(digest));
        let is_live = |token: &&RegionToken| {
            token.expires_unix_ms > unix_ms && self.live_key(&token.key, unix_ms).is_ok()
        };
        token.filter(is_live).ok_or(Status::permission_denied(
            "the token is missing, expired or used; pass --join with a new one from \
             `mayfly region token`",
        ))
    }

    pub(super) fn admit_region(
        &mut self,
        JoinRequest { secret, region }: JoinRequest,
    ) -> Result<(), Status> {
        let region = region.unwrap_or_default();
        if self.is_member(&region) {
            return Ok(());
        }
        let invited = &self.region_token(&secret, self.time().unix_ms)?.region;
        if *invited != region.name {
            return Err(Status::permission_denied(format!("the token is for {invited}")));
        }
        self.refuse_taken_name(&region.name)?;
        let is_taken = self.records.regions.values().any(|one| one.authority == region.authority);
        if is_taken || self.removed_regions().contains(&id::digest(&region.authority)) {
            return Err(Status::permission_denied(
                "this region was removed; found it again in an empty folder",
            ));
        }
        // A spare token must not bring the name back after a removal.
        self.atlas_mut().tokens.retain(|_, token| token.region != region.name);
        self.records.regions.insert(region.name.clone(), region);
        Ok(())
    }

    pub(super) fn remove_region(&mut self, name: &str) -> Result<(), Status> {
        if name == self.home() {
            return Err(Status::failed_precondition(format!("{name} is the home, which stays")));
        }
        let digest = id::digest(&self.listed_region(name)?.authority);
        self.records.regions.remove(name);
        self.atlas_mut().removed.push(digest);
        Ok(())
    }

    /// The actions' names are stored, so they never change.
    pub(in crate::state) fn region_deed(
        &self,
        change: &RegionChange,
        key: &str,
    ) -> Option<AuditRecord> {
        let (action, detail, key) = match change.change.as_ref()? {
            Change::AddToken(token) => ("create-region-token", &token.region, key),
            Change::Admit(JoinRequest { secret, region }) => {
                let token = self.records.atlas.as_ref()?.tokens.get(secret)?;
                ("join-region", &region.as_ref()?.name, &*token.key)
            }
            Change::Remove(name) => ("remove-region", name, key),
            Change::Advertise(_) | Change::Learn(_) => return None,
        };
        Some(AuditRecord { key: key.into(), ..deed(action, "", detail) })
    }
}
