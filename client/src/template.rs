//! Templates, the tenant's cache of layers, and the bundles that layers are stored as.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};

use mayfly_proto::id::TemplateName;
use mayfly_proto::limits::BUNDLE_PART_BYTES;
use mayfly_proto::public::{LayerKeys, Layers, NamedTemplate, PutTemplateRequest, TemplateRequest};
use mayfly_proto::types::bundle::Compression;
use mayfly_proto::types::{Bundle, Empty};
use tonic::Code;

use crate::{Client, Error};

fn about(name: &TemplateName) -> TemplateRequest {
    TemplateRequest { name: name.to_string() }
}

impl Client {
    /// Work that has been admitted keeps the template that it had.
    pub async fn put_template(&self, request: PutTemplateRequest) -> Result<NamedTemplate, Error> {
        let request = &request;
        self.retry(|mut rpc| async move { rpc.put_template(request.clone()).await }).await
    }

    pub async fn get_template(&self, name: &TemplateName) -> Result<Option<NamedTemplate>, Error> {
        match self.retry(|mut rpc| async move { rpc.get_template(about(name)).await }).await {
            Err(Error::Refused { code: Code::NotFound, .. }) => Ok(None),
            found => found.map(Some),
        }
    }

    pub async fn list_templates(&self) -> Result<Vec<NamedTemplate>, Error> {
        Ok(self.retry(|mut rpc| async move { rpc.list_templates(Empty {}).await }).await?.templates)
    }

    /// What runs on it, or is saved from it, goes on.
    pub async fn delete_template(&self, name: &TemplateName) -> Result<(), Error> {
        self.retry(|mut rpc| async move { rpc.delete_template(about(name)).await }).await.map(drop)
    }

    /// Those of the keys that the cache has.
    pub async fn recall_layers(
        &self,
        keys: Vec<String>,
    ) -> Result<BTreeMap<String, Bundle>, Error> {
        let request = &LayerKeys { keys };
        Ok(self
            .retry(|mut rpc| async move { rpc.recall_layers(request.clone()).await })
            .await?
            .layers)
    }

    pub async fn remember_layers(&self, layers: BTreeMap<String, Bundle>) -> Result<(), Error> {
        let request = &Layers { layers };
        self.retry(|mut rpc| async move { rpc.remember_layers(request.clone()).await })
            .await
            .map(drop)
    }

    /// Stores bytes that are already compressed as `compression` says. They are read on another
    /// thread, one part at a time.
    pub async fn put_bundle(
        &self,
        mut bytes: impl Read + Send + 'static,
        compression: Compression,
    ) -> Result<Bundle, Error> {
        let mut bundle = Bundle { compression: compression.into(), ..Bundle::default() };
        loop {
            let read = tokio::task::spawn_blocking(move || {
                let mut part = Vec::with_capacity(BUNDLE_PART_BYTES);
                bytes.by_ref().take(BUNDLE_PART_BYTES as u64).read_to_end(&mut part)?;
                io::Result::Ok((bytes, part))
            });
            let (rest, part) = read.await.map_err(io::Error::other)??;
            if part.is_empty() {
                return Ok(bundle);
            }
            bytes = rest;
            bundle.bytes += part.len() as u64;
            bundle.blobs.push(self.put_blob(part.into()).await?);
        }
    }

    /// Writes it as it is stored.
    pub async fn get_bundle(&self, bundle: &Bundle, mut to: impl Write) -> Result<(), Error> {
        for digest in &bundle.blobs {
            to.write_all(&self.get_blob(digest).await?)?;
        }
        Ok(())
    }
}
