//! The regions in which a tenant's work may run.

use tonic::Status;

use super::State;

impl State {
    /// Sorted. Empty means anywhere.
    pub fn residency(&self, tenant: &str) -> &[String] {
        self.records.tenants.get(tenant).map_or(&[], |tenant| &tenant.residency)
    }

    /// Fails if this region is not one of them.
    pub fn check_residency(&self, tenant: &str) -> Result<(), Status> {
        let regions = self.residency(tenant);
        if regions.is_empty() || regions.iter().any(|region| region == self.region()) {
            return Ok(());
        }
        Err(Status::permission_denied(format!(
            "the tenant's residency rule keeps its work in {}, and this is {}",
            regions.join(", "),
            self.region()
        )))
    }

    pub(super) fn check_regions(&self, regions: &[String]) -> Result<(), Status> {
        let is_known =
            |name: &&String| *name == self.region() || self.records.regions.contains_key(*name);
        regions.iter().find(|name| !is_known(name)).map_or(Ok(()), |name| {
            Err(Status::invalid_argument(format!(
                "there is no region {name:.64?}; `mayfly region list` shows them"
            )))
        })
    }
}
