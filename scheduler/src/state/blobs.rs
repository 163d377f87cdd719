//! The blob store. A blob's pieces travel in the log, so a quorum has synced them all before its
//! digest is committed. Each tenant has digests of its own, so none can probe another's.

use std::collections::BTreeMap;

use mayfly_proto::limits::MAX_BLOB_BYTES;
use tonic::Status;

use mayfly_proto::fleet::Attempt;

use super::{Effects, JobId, State};
use crate::format::{Blob, StoreBlob};

/// For a blob that nothing holds, and for an upload that has stalled.
const GRACE_US: u64 = 3_600_000_000;

fn key(tenant: &str, digest: &str) -> String {
    format!("{tenant}/{digest}")
}

pub(crate) fn no_such_blob(digest: &str) -> Status {
    Status::not_found(format!("there is no blob {digest:.64?}"))
}

impl State {
    pub fn blob(&self, tenant: &str, digest: &str) -> Option<&Blob> {
        self.records.blobs.get(&key(tenant, digest))
    }

    /// Whether the attempt's task, or its batch, names the blob.
    pub(crate) fn reads_blob(&self, attempt: &Attempt, digest: &str) -> bool {
        match self.job_id(&attempt.sandbox_id) {
            Some(JobId::Single(id)) => {
                let inputs =
                    self.records.singles.get(&id).and_then(|single| single.inputs.as_ref());
                inputs.is_some_and(|inputs| inputs.blobs().any(|input| input == digest))
            }
            Some(JobId::Batched(number, _)) => {
                let batch = &self.records.batches[&number];
                batch.blobs.contains_key(&key(&batch.tenant, digest))
            }
            None => false,
        }
    }

    pub(super) fn store_blob(
        &mut self,
        piece: StoreBlob,
        effects: &mut Effects,
    ) -> Result<(), Status> {
        let StoreBlob { tenant, upload, offset, data, digest, is_output } = piece;
        let touched_us = self.time().uptime_us;
        if upload != 0 {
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

    pub(super) fn expire_blobs(&mut self) {
        let now_us = self.time().uptime_us;
        let is_garbage = |blob: &Blob| blob.holders == 0 && blob.touched_us + GRACE_US < now_us;
        let blobs =
            self.records.blobs.extract_if(.., |_, blob| is_garbage(blob)).map(|(_, blob)| blob);
        let uploads =
            self.records.uploads.extract_if(.., |_, blob| is_garbage(blob)).map(|(_, blob)| blob);
        for blob in Vec::from_iter(blobs.chain(uploads)) {
            self.delete_file(blob.file);
        }
    }
}
