//! Templates and saved VMs, which are lists of blobs.

use prost::Message;

use crate::limits::{Invalid, MAX_LAYERS, MAX_MANIFEST_BYTES, READY_TIMEOUT_MS, require};
use crate::types::bundle::Compression;
use crate::types::{Bundle, Command, Saved, Template};

impl Template {
    /// Fills in the defaults and checks the limits.
    pub fn resolved(mut self) -> Result<Self, Invalid> {
        require(self.layers.len() <= MAX_LAYERS, || {
            format!("a template has at most {MAX_LAYERS} layers")
        })?;
        require(
            self.layers.iter().all(|layer| Compression::try_from(layer.compression).is_ok()),
            || "there is no such compression".into(),
        )?;
        require(self.encoded_len() <= MAX_MANIFEST_BYTES, || {
            format!(
                "a template's settings and list of blobs take at most {MAX_MANIFEST_BYTES} bytes"
            )
        })?;
        require(self.ready.is_empty() || !self.start.is_empty(), || {
            "a ready check needs a start command".into()
        })?;
        let config = self.config.get_or_insert_default();
        require(config.workdir.is_empty() || config.workdir.starts_with('/'), || {
            "a template's WORKDIR must be absolute".into()
        })?;
        let argv = ["start".into()]
            .into_iter()
            .chain(self.start.clone())
            .chain(self.ready.clone())
            .collect();
        Command {
            argv,
            env: config.env.clone(),
            cwd: config.workdir.clone(),
            user: config.user.clone(),
            ..Command::default()
        }
        .resolved()?;
        self.ready_timeout_ms = READY_TIMEOUT_MS.resolve(self.ready_timeout_ms)?;
        Ok(self)
    }

    /// It covers the tenant, so that no two tenants share the memory that a start command leaves.
    pub fn digest(&self, tenant: &str) -> String {
        crate::id::digest([tenant.as_bytes(), b"/", &self.encode_to_vec()].concat())
    }

    pub fn blobs(&self) -> impl Iterator<Item = &String> {
        self.layers.iter().flat_map(|layer| &layer.blobs)
    }
}

impl Saved {
    /// The number under which its worker keeps it, if it is not wholly in the store.
    pub fn kept_as(&self) -> Option<u64> {
        self.state.as_ref().filter(|state| state.blobs.is_empty()).map(|state| state.bytes)
    }

    pub fn bundles(&self) -> impl Iterator<Item = &Bundle> {
        self.memory
            .iter()
            .chain(&self.disk)
            .chain(&self.state)
            .chain(&self.commands)
            .chain(&self.root)
    }

    pub fn blobs(&self) -> impl Iterator<Item = &String> {
        self.bundles().flat_map(|bundle| &bundle.blobs)
    }
}
