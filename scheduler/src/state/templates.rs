//! The names that a tenant gives to templates, and the pinning of a name to a digest.

use mayfly_proto::limits::DEFAULT_TEMPLATE;
use mayfly_proto::public::{NamedTemplate, PutTemplateRequest};
use mayfly_proto::types::{Bundle, Spec, Template};
use tonic::Status;

use super::State;
use super::blobs::no_such_blob;
use super::files::overhead;
use crate::format::{Alias, Manifest, Named, PutTemplate};

const MAX_TEMPLATES: usize = 100_000;
const TEMPORARY_US: u64 = 24 * 3_600_000_000;

impl Alias {
    pub(super) fn overhead(&self) -> u64 {
        overhead(self.source.len())
    }
}

impl State {
    /// What the name means now. For `base`, that is empty.
    pub(super) fn digest_of(&self, tenant: &str, name: &str) -> Result<&str, Status> {
        if name == DEFAULT_TEMPLATE {
            return Ok("");
        }
        let alias = self.records.tenants.get(tenant).and_then(|tenant| tenant.templates.get(name));
        alias.map(|alias| alias.digest.as_str()).ok_or_else(|| {
            Status::failed_precondition(format!(
                "there is no template {name:?}; `mayfly template build` makes one"
            ))
        })
    }

    /// Admission refuses a name that means nothing.
    pub fn pin(&self, tenant: &str, spec: &mut Spec) {
        spec.template_digest = self.digest_of(tenant, &spec.template).unwrap_or_default().into();
    }

    /// `Aborted` means that the gateway was behind, and must pin it again.
    pub(super) fn check_pin(&self, tenant: &str, spec: &Spec) -> Result<(), Status> {
        // By bytes, since `memcmp` stalls on the dangling pointer of an empty string.
        let pinned = spec.template_digest.bytes();
        if self.is_upgraded() && self.digest_of(tenant, &spec.template)?.bytes().ne(pinned) {
            return Err(Status::aborted("the template has been replaced"));
        }
        Ok(())
    }

    /// Sets its size from the store, which must have all of it.
    pub fn measure(&self, tenant: &str, bundle: &mut Bundle) -> Result<(), Status> {
        let size = |digest: &String| {
            self.blob(tenant, digest).map(|blob| blob.size).ok_or_else(|| no_such_blob(digest))
        };
        bundle.bytes = bundle.blobs.iter().map(size).sum::<Result<_, _>>()?;
        Ok(())
    }

    pub(super) fn put_template(
        &mut self,
        PutTemplate { tenant, digest, request }: PutTemplate,
    ) -> Result<(), Status> {
        let PutTemplateRequest { name, template, temporary, source } = request.unwrap_or_default();
        let names = &self.tenant_mut(&tenant)?.templates;
        if names.len() >= MAX_TEMPLATES && !names.contains_key(&name) {
            return Err(Status::resource_exhausted(format!(
                "a tenant has at most {MAX_TEMPLATES} templates; delete one first"
            )));
        }
        if temporary
            && self.records.ledger.is_some()
            && self.lasting_template(&tenant, &name).is_some()
        {
            return Err(Status::already_exists(format!(
                "every region has the template {name}, so a temporary one can't take its name"
            )));
        }
        self.admit(&tenant, 0)?;
        let alias = Alias { digest, temporary, source, created: self.records.time };
        self.keep_template(&tenant, name, alias, template)
    }

    /// Fails unless every blob is there.
    pub(super) fn keep_template(
        &mut self,
        tenant: &str,
        name: String,
        alias: Alias,
        template: Option<Template>,
    ) -> Result<(), Status> {
        self.tenant_mut(tenant)?;
        let manifest = Manifest { tenant: tenant.into(), template, ..Manifest::default() };
        self.blob_keys(tenant, manifest.blobs())?;
        self.keep_manifest(&alias.digest, manifest);
        self.drop_alias(tenant, &name);
        self.index.account(tenant).stored_bytes += alias.overhead();
        self.tenant_mut(tenant)?.templates.insert(name, alias);
        Ok(())
    }

    pub(super) fn lasting_template(&self, tenant: &str, name: &str) -> Option<&Alias> {
        self.records.tenants.get(tenant)?.templates.get(name).filter(|alias| !alias.temporary)
    }

    /// Its layers then stay only while something else holds them. A temporary template's are what
    /// the cache is for.
    pub(super) fn delete_template(&mut self, Named { tenant, name }: Named) {
        if let Some(alias) = self.lasting_template(&tenant, &name) {
            let keys = self.blob_keys(&tenant, self.records.manifests[&alias.digest].blobs());
            for key in keys.iter().flatten() {
                self.records.blobs.entry(key.clone()).and_modify(|blob| blob.cached_us = None);
            }
        }
        self.drop_alias(&tenant, &name);
    }

    fn drop_alias(&mut self, tenant: &str, name: &str) {
        let owner = self.records.tenants.get_mut(tenant);
        if let Some(alias) = owner.and_then(|owner| owner.templates.remove(name)) {
            self.index.account(tenant).stored_bytes -= alias.overhead();
            self.release_manifest(&alias.digest);
        }
    }

    pub(super) fn expire_templates(&mut self) {
        let (now_us, mut expired) = (self.time().uptime_us, Vec::new());
        for (owner, tenant) in &self.records.tenants {
            let old = tenant.templates.iter().filter(|(_, alias)| {
                alias.temporary
                    && alias.created.unwrap_or_default().uptime_us + TEMPORARY_US < now_us
            });
            expired.extend(old.map(|(name, _)| (owner.clone(), name.clone())));
        }
        expired.iter().for_each(|(tenant, name)| self.drop_alias(tenant, name));
    }

    /// Less the template itself.
    pub fn template_view(&self, name: &str, alias: &Alias) -> NamedTemplate {
        let layers = self.records.template(&alias.digest).into_iter().flat_map(|one| &one.layers);
        NamedTemplate {
            name: name.into(),
            digest: alias.digest.clone(),
            template: None,
            source: alias.source.clone(),
            created_unix_ms: alias.created.unwrap_or_default().unix_ms,
            bytes: layers.map(|layer| layer.bytes).sum(),
        }
    }
}
