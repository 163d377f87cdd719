//! Templates and saved VMs, by digest. Each lasts while anything holds it, and holds its blobs.

use mayfly_proto::id;
use mayfly_proto::limits::{MAX_MANIFEST_BYTES, MAX_NAME_BYTES};
use mayfly_proto::types::{Saved, Spec, Template};
use prost::Message;
use tonic::Status;

use super::State;
use super::files::overhead;
use crate::format::{Manifest, Records};

impl Manifest {
    pub(crate) fn blobs(&self) -> impl Iterator<Item = &String> {
        let layers = self.template.iter().flat_map(Template::blobs);
        layers.chain(self.saved.iter().flat_map(Saved::blobs))
    }

    pub(super) fn overhead(&self) -> u64 {
        let template = self.template.as_ref().map_or(0, Message::encoded_len);
        overhead(template + self.saved.as_ref().map_or(0, Message::encoded_len))
    }
}

impl Records {
    pub fn template(&self, digest: &str) -> Option<&Template> {
        self.manifests.get(digest)?.template.as_ref()
    }

    pub fn saved(&self, digest: &str) -> Option<&Saved> {
        self.manifests.get(digest)?.saved.as_ref()
    }
}

impl State {
    /// A worker made it, and its texts are copied into results.
    pub(super) fn check_saved(&self, tenant: &str, saved: &Saved) -> Result<(), Status> {
        let is_sound = saved.encoded_len() <= MAX_MANIFEST_BYTES
            && (1..=MAX_NAME_BYTES).contains(&saved.machine.len())
            && saved.kernel.len() <= MAX_NAME_BYTES;
        if !is_sound {
            return Err(Status::failed_precondition(format!(
                "a saved VM must name its machine, and list its blobs in {MAX_MANIFEST_BYTES} bytes"
            )));
        }
        self.blob_keys(tenant, saved.blobs()).map(drop)
    }

    /// For a VM that is described apart from what held it, which may have gone since.
    pub(super) fn check_source(
        &self,
        tenant: &str,
        spec: &Spec,
        saved: &Saved,
    ) -> Result<(), Status> {
        let digest = &spec.template_digest;
        let has_template = digest.is_empty() || self.records.template(digest).is_some();
        has_template
            .then_some(())
            .ok_or(Status::not_found("what it was to be made from has just been deleted"))?;
        self.check_saved(tenant, saved)
    }

    /// Returns its digest. It is held once more, and its blobs must have been checked.
    pub(super) fn keep_saved(&mut self, tenant: &str, saved: Saved) -> String {
        let digest = id::digest([tenant.as_bytes(), b":", &saved.encode_to_vec()].concat());
        let manifest =
            Manifest { tenant: tenant.into(), saved: Some(saved), ..Manifest::default() };
        self.keep_manifest(&digest, manifest);
        digest
    }

    pub(super) fn keep_manifest(&mut self, digest: &str, manifest: Manifest) {
        if !self.records.manifests.contains_key(digest) {
            let keys = self.blob_keys(&manifest.tenant, manifest.blobs());
            keys.iter().flatten().for_each(|key| self.hold_blob(key));
            self.index.account(&manifest.tenant).stored_bytes += manifest.overhead();
            self.records.manifests.insert(digest.into(), manifest);
        }
        self.hold_manifest(digest);
    }

    /// An empty digest stands for none, here and in releasing.
    pub(super) fn hold_manifest(&mut self, digest: &str) {
        if let Some(manifest) = self.records.manifests.get_mut(digest) {
            manifest.holders += 1;
        }
    }

    pub(super) fn release_manifest(&mut self, digest: &str) {
        let Some(manifest) = self.records.manifests.get_mut(digest) else { return };
        manifest.holders -= 1;
        if manifest.holders == 0
            && let Some(manifest) = self.records.manifests.remove(digest)
        {
            let keys = self.blob_keys(&manifest.tenant, manifest.blobs());
            keys.iter().flatten().for_each(|key| self.release_blob(key));
            self.index.account(&manifest.tenant).stored_bytes -= manifest.overhead();
        }
    }
}
