//! The blob store. A blob's pieces travel in the log, or into a bucket, so all of them are safe
//! before its digest is committed. Each tenant has digests of its own, so none can probe another's.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::time::Duration;

use mayfly_proto::limits::MAX_BLOB_BYTES;
use tonic::Status;

use mayfly_proto::fleet::Attempt;
use mayfly_proto::types::{Inputs, Saved, Template};

use super::files::overhead;
use super::{Effects, JobId, State};
use crate::format::{Blob, StoreBlob};

/// For a blob that nothing holds, and for an upload that has stalled.
pub(super) const GRACE_US: u64 = 3_600_000_000;
/// An object outlives its blob by this long, so that a backup no older than this is whole.
pub(crate) const OBJECT_GRACE: Duration = Duration::from_secs(7 * 86_400);

pub(super) fn key(tenant: &str, digest: &str) -> String {
    format!("{tenant}/{digest}")
}

pub(crate) fn no_such_blob(digest: &str) -> Status {
    Status::not_found(format!("there is no blob {digest:.64?}"))
}

impl State {
    pub fn blob(&self, tenant: &str, digest: &str) -> Option<&Blob> {
        self.records.blobs.get(&key(tenant, digest))
    }

    /// Whether the attempt's task, batch, template or saved VM names the blob.
    pub(crate) fn reads_blob(&self, attempt: &Attempt, digest: &str) -> bool {
        let Some(id) = self.job_id(&attempt.sandbox_id) else { return false };
        let Some(job) = self.records.job(&id) else { return false };
        let inputs = job.single.and_then(|single| single.inputs.as_ref());
        let template = self.records.template(&job.spec.template_digest);
        let mut named = (inputs.into_iter().flat_map(Inputs::blobs))
            .chain(template.into_iter().flat_map(Template::blobs))
            .chain(job.saved.into_iter().flat_map(Saved::blobs));
        named.any(|one| one == digest)
            || matches!(id, JobId::Batched(number, _)
                if self.records.batches[&number].blobs.contains_key(&key(job.tenant, digest)))
    }

    /// The numbers of the objects that the bucket must keep.
    pub(crate) fn needed_objects(&self) -> HashSet<u64> {
        let discarded = self.records.discarded.values().flat_map(|objects| &objects.numbers);
        self.records.blobs.values().map(|blob| blob.object).chain(discarded.copied()).collect()
    }

    pub(super) fn store_blob(
        &mut self,
        piece: StoreBlob,
        effects: &mut Effects,
    ) -> Result<(), Status> {
        let StoreBlob { tenant, upload, offset, data, digest, is_output, in_bucket } = piece;
        let touched_us = self.time().uptime_us;
        if in_bucket && self.blob(&tenant, &digest).is_none() {
            if !is_output {
                self.admit(&tenant, 0)?;
            }
            let file = self.create_file_costing(&tenant, overhead(0) + offset);
            let blob = Blob { file, size: offset, object: upload, ..Blob::default() };
            self.records.blobs.insert(key(&tenant, &digest), blob);
        } else if upload != 0 && !in_bucket {
            let blob = self.records.uploads.remove(&upload);
            let mut blob = blob
                .unwrap_or_else(|| Blob { file: self.create_file(&tenant, 0), ..Blob::default() });
            let checked = if offset != blob.size {
                Err(Status::unavailable("a piece of the blob went missing"))
            } else if offset + data.len() as u64 > MAX_BLOB_BYTES {
                Err(Status::invalid_argument(format!(
                    "a blob holds at most {MAX_BLOB_BYTES} bytes"
                )))
            } else if is_output {
                Ok(())
            } else {
                self.admit(&tenant, 0)
            };
            checked.inspect_err(|_| self.delete_file(blob.file))?;
            if !data.is_empty() {
                self.append(blob.file, &data, effects);
            }
            (blob.size, blob.touched_us) = (offset + data.len() as u64, touched_us);
            if digest.is_empty() {
                self.records.uploads.insert(upload, blob);
                return Ok(());
            }
            if self.records.blobs.entry(key(&tenant, &digest)).or_insert(blob).file != blob.file {
                self.delete_file(blob.file);
            }
        }
        self.records
            .blobs
            .get_mut(&key(&tenant, &digest))
            .ok_or_else(|| no_such_blob(&digest))?
            .touched_us = touched_us;
        Ok(())
    }

    /// Fails unless every blob is there.
    pub(super) fn blob_keys<'a>(
        &self,
        tenant: &str,
        digests: impl IntoIterator<Item = &'a String>,
    ) -> Result<Vec<String>, Status> {
        let find = |digest: &String| {
            self.blob(tenant, digest)
                .map(|_| key(tenant, digest))
                .ok_or_else(|| no_such_blob(digest))
        };
        digests.into_iter().map(find).collect()
    }

    pub(super) fn hold_blob(&mut self, key: &str) {
        if let Some(blob) = self.records.blobs.get_mut(key) {
            blob.holders += 1;
        }
    }

    pub(super) fn hold_blobs_in(&mut self, held: &mut BTreeMap<String, bool>, keys: Vec<String>) {
        for key in keys {
            if held.insert(key.clone(), true).is_none() {
                self.hold_blob(&key);
            }
        }
    }

    pub(super) fn release_blob(&mut self, key: &str) {
        if let Some(blob) = self.records.blobs.get_mut(key) {
            blob.holders -= 1;
        }
    }

    /// The caches of the tenants in `short` give way.
    pub(super) fn expire_blobs(&mut self, retention_us: u64, short: &BTreeSet<String>) {
        let now_us = self.time().uptime_us;
        let is_garbage = |blob: &Blob| blob.holders == 0 && blob.touched_us + GRACE_US < now_us;
        let is_cached = |key: &str, blob: &Blob| {
            blob.cached_us.is_some_and(|then_us| then_us + retention_us >= now_us)
                && key.split_once('/').is_some_and(|(tenant, _)| !short.contains(tenant))
        };
        let blobs = self
            .records
            .blobs
            .extract_if(.., |key, blob| is_garbage(blob) && !is_cached(key, blob));
        let blobs = blobs.map(|(_, blob)| blob);
        let uploads =
            self.records.uploads.extract_if(.., |_, blob| is_garbage(blob)).map(|(_, blob)| blob);
        for blob in Vec::from_iter(blobs.chain(uploads)) {
            self.delete_file(blob.file);
            if blob.object != 0 {
                self.records.discarded.entry(now_us).or_default().numbers.push(blob.object);
            }
        }
        let age = |then_us: u64| Duration::from_micros(now_us.saturating_sub(then_us));
        self.records.discarded.retain(|&then_us, _| age(then_us) <= OBJECT_GRACE);
    }
}
