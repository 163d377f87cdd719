//! Packages and revocations.

use std::io::Write as _;

use futures_util::TryStreamExt;
use mayfly_proto::limits::{BUNDLE_PART_BYTES, Invalid, MAX_PACKAGE_BYTES, require};
use mayfly_proto::public::RevokeRequest;
use mayfly_proto::regions::write_request::Write;
use mayfly_proto::software::{Sha256, check_version};
use mayfly_proto::types::bundle::Compression;
use mayfly_proto::types::package::Format;
use mayfly_proto::types::{Bundle, Package, Part, Revocation};
use mayfly_scheduler::format::StoredPackage;
use mayfly_scheduler::format::command::Op;
use tonic::Status;

use crate::Gateway;
use crate::auth::Caller;
use crate::quarantine::check_reason;

const MAX_DEADLINE_DAYS: u64 = 365;

fn check_revocation(revocation: &Revocation, deadline_ms: u64) -> Result<(), Invalid> {
    check_version(&revocation.version)?;
    check_reason(&revocation.reason)?;
    require(!revocation.reason.trim().is_empty(), || {
        "a revocation needs a reason, such as a CVE's number".into()
    })?;
    require(revocation.parts.iter().all(|&part| Part::try_from(part).is_ok()), || {
        "there is no such part".into()
    })?;
    require(deadline_ms <= MAX_DEADLINE_DAYS * 86_400_000, || {
        format!("a deadline is at most {MAX_DEADLINE_DAYS} days away")
    })
}

impl Gateway {
    pub async fn add_package(&self, caller: &Caller, mut package: Package) -> Result<(), Status> {
        check_version(&package.version)?;
        let bundle = package.bundle.get_or_insert_default();
        let is_plain = bundle.compression == i32::from(Compression::None);
        require(is_plain && Format::try_from(package.format).is_ok(), || {
            "a package has one of the known formats, and no compression of its own".into()
        })?;
        self.scheduler.state().measure(&caller.tenant, bundle)?;
        let fits = (1..=MAX_PACKAGE_BYTES).contains(&bundle.bytes)
            && bundle.blobs.len() as u64 <= MAX_PACKAGE_BYTES / BUNDLE_PART_BYTES as u64;
        require(fits, || {
            format!("a package has 1 to {MAX_PACKAGE_BYTES} bytes, in blobs of {BUNDLE_PART_BYTES}")
        })?;
        // Workers check it too, but would find out only in the middle of a rollout.
        let found = self.sha256(&caller.tenant, bundle).await?;
        require(found == package.sha256, || {
            format!("the file's SHA-256 is {found}, and not {:.64?}", package.sha256)
        })?;
        let stored =
            StoredPackage { tenant: caller.tenant.clone(), package: Some(package.clone()) };
        self.write_shared(caller, Op::AddPackage(stored), Write::AddPackage(package)).await
    }

    async fn sha256(&self, tenant: &str, bundle: &Bundle) -> Result<String, Status> {
        let mut hasher = Sha256::default();
        for digest in &bundle.blobs {
            let mut pieces = self.scheduler.get_blob(tenant, digest).await?;
            while let Some(piece) = pieces.try_next().await? {
                hasher.write_all(&piece.data)?;
            }
        }
        Ok(hasher.finish())
    }

    pub async fn remove_package(&self, caller: &Caller, version: String) -> Result<(), Status> {
        check_version(&version)?;
        let op = Op::RemovePackage(version.clone());
        let Some(item) = self.item_for_home(&op).await? else {
            return self.commit_and_spread(caller, op).await;
        };
        self.scheduler.state().check_removable(&version)?;
        self.hand_home(caller, &item, Write::RemovePackage(version)).await
    }

    pub async fn revoke(
        &self,
        caller: &Caller,
        mut request: RevokeRequest,
    ) -> Result<Revocation, Status> {
        let revocation = request.revocation.get_or_insert_default();
        check_revocation(revocation, request.deadline_ms)?;
        revocation.parts.sort_unstable();
        revocation.parts.dedup();
        let asked = revocation.clone();
        self.commit_and_spread(caller, Op::Revoke(request)).await?;
        let state = self.scheduler.state();
        let all = state.records.revocations[&asked.version].by_part.iter();
        let named = Vec::from_iter(
            all.filter(|one| asked.parts.is_empty() || asked.parts.contains(&one.parts[0])),
        );
        // By the latest of their deadlines, all of the parts have stopped.
        let deadline_unix_ms =
            named.iter().map(|one| one.deadline_unix_ms).max().unwrap_or_default();
        Ok(Revocation {
            parts: named.iter().map(|one| one.parts[0]).collect(),
            deadline_unix_ms,
            ..asked
        })
    }
}
