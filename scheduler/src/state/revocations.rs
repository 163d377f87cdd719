//! Versions that nothing may start on.

use mayfly_proto::types::{Part, Revocation};

use crate::format::Records;

impl Records {
    pub fn revocation(&self, part: Part, version: &str) -> Option<&Revocation> {
        self.revocations.get(version).filter(|revocation| revocation.covers(part, version))
    }
}
