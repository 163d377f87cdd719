//! Kernels and releases of Firecracker that the fleet keeps, for rollouts.

use mayfly_proto::software::PARTS;
use mayfly_proto::types::Package;
use tonic::Status;

use super::{Effects, State};
use crate::format::{Records, StoredPackage};

const MAX_PACKAGES: usize = 256;

impl StoredPackage {
    pub(super) fn blobs(&self) -> impl Iterator<Item = &String> {
        self.package.iter().flat_map(|package| &package.bundle).flat_map(|bundle| &bundle.blobs)
    }
}

impl Records {
    pub fn package(&self, version: &str) -> Option<&Package> {
        self.packages.get(version)?.package.as_ref()
    }

    fn why_package_stays(&self, package: &Package) -> Option<String> {
        let version = &package.version;
        let parts = || PARTS.into_iter().filter(|&part| package.provides(part));
        let runner = self.workers.values().filter(|worker| !worker.quarantined).find(|worker| {
            worker.info.iter().any(|info| parts().any(|part| info.version_of(part) == version))
        });
        match runner {
            Some(worker) => Some(format!("{} runs it", worker.name)),
            None if self.needs_package(version) => Some("a rollout needs it".into()),
            None => parts()
                .find(|&part| self.current.get(&part.into()) == Some(version))
                .map(|part| format!("it is the fleet's current {}", part.name())),
        }
    }
}

impl State {
    pub(super) fn add_package(
        &mut self,
        stored: StoredPackage,
        effects: &mut Effects,
    ) -> Result<(), Status> {
        let Package { version, format, sha256, .. } = stored.package.clone().unwrap_or_default();
        match self.records.package(&version) {
            Some(known) if (known.format, &known.sha256) == (format, &sha256) => return Ok(()),
            Some(known) => {
                return Err(Status::already_exists(format!(
                    "{version} stands for another file, whose SHA-256 is {}; `mayfly kernel remove {version}` frees the name",
                    known.sha256
                )));
            }
            None if self.records.packages.len() >= MAX_PACKAGES => {
                return Err(Status::resource_exhausted(format!(
                    "a fleet keeps at most {MAX_PACKAGES} packages; `mayfly kernel remove` makes room"
                )));
            }
            None => {}
        }
        self.keep_package(version, stored, effects)
    }

    /// Fails unless every blob is there.
    pub(super) fn keep_package(
        &mut self,
        version: String,
        stored: StoredPackage,
        effects: &mut Effects,
    ) -> Result<(), Status> {
        self.blob_keys(&stored.tenant, stored.blobs())?.iter().for_each(|key| self.hold_blob(key));
        // A worker may have been told to run it while the store lacked it.
        effects.software_changed |= self.records.needs_package(&version);
        self.drop_package(&version);
        self.records.packages.insert(version, stored);
        Ok(())
    }

    pub fn check_removable(&self, version: &str) -> Result<(), Status> {
        let package = self.records.package(version);
        if let Some(reason) = package.and_then(|package| self.records.why_package_stays(package)) {
            return Err(Status::failed_precondition(format!(
                "can't remove {version}: {reason}; roll out another version first"
            )));
        }
        Ok(())
    }

    pub(super) fn remove_package(&mut self, version: &str) -> Result<(), Status> {
        self.check_removable(version).map(|()| self.drop_package(version))
    }

    fn drop_package(&mut self, version: &str) {
        if let Some(stored) = self.records.packages.remove(version) {
            let keys = self.blob_keys(&stored.tenant, stored.blobs());
            keys.iter().flatten().for_each(|key| self.release_blob(key));
        }
    }

    /// Whose blob it is, if it is part of a package that is wanted of the worker.
    pub(crate) fn owner_of_wanted_blob(&self, worker: u32, digest: &str) -> Result<&str, Status> {
        let wanted = self.records.workers[&worker].wanted.iter();
        let mut packages = wanted.filter_map(|wanted| self.records.packages.get(&wanted.version));
        let holder = packages.find(|stored| stored.blobs().any(|blob| blob == digest));
        holder.map(|stored| stored.tenant.as_str()).ok_or_else(|| {
            Status::permission_denied("that blob is in no package that this worker is to run")
        })
    }
}
