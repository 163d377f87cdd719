//! Kernels and releases of Firecracker that the fleet keeps, for rollouts.

use mayfly_proto::types::Package;

use crate::format::Records;

impl Records {
    pub fn package(&self, version: &str) -> Option<&Package> {
        self.packages.get(version)?.package.as_ref()
    }
}
