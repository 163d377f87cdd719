//! The rules by which two histories of an item become one.

use crate::format::Mark;
use crate::format::mark::{Withdrawal, Write};

impl Mark {
    pub(super) fn last_write(&self) -> Option<(u64, u64)> {
        self.write.as_ref().map(|write| (write.version, write.epoch))
    }

    /// Whether there is a revocation that the write had not seen.
    pub(super) fn is_revoked(&self) -> bool {
        let seen = |epoch| self.write.as_ref().and_then(|write| write.seen.get(epoch));
        self.revoked.iter().any(|(epoch, count)| seen(epoch) < Some(count))
    }

    pub(super) fn is_live(&self) -> bool {
        self.write.as_ref().is_some_and(|write| !write.deletes) && !self.is_revoked()
    }

    fn last_withdrawal(&self) -> Option<(u64, &str, &str)> {
        let Withdrawal { rank, grant } = self.withdrawal.as_ref()?;
        grant.as_ref().map(|grant| (*rank, grant.reason.as_str(), grant.granted_by.as_str()))
    }

    pub(super) fn record_write(&mut self, epoch: u64, least_version: u64, deletes: bool) {
        let version = self.last_write().map_or(1, |(version, _)| version.saturating_add(1));
        let version = version.max(least_version);
        self.write = Some(Write { version, epoch, deletes, seen: self.revoked.clone() });
    }

    /// `None` if theirs adds nothing.
    pub(super) fn merged(&self, theirs: &Self) -> Option<Self> {
        let mut merged = self.clone();
        if theirs.last_write() > self.last_write() {
            merged.write.clone_from(&theirs.write);
        }
        for (&epoch, &count) in &theirs.revoked {
            let known = merged.revoked.entry(epoch).or_default();
            *known = count.max(*known);
        }
        if theirs.last_withdrawal() > self.last_withdrawal() {
            merged.withdrawal.clone_from(&theirs.withdrawal);
        }
        (merged != *self).then(|| Self { by: theirs.by.clone(), ..merged })
    }
}
