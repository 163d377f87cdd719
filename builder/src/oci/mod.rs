//! Container images, wherever they are. Every byte is checked against the digest that named it.

mod archive;
mod credentials;
mod digest;
mod location;
mod manifest;
mod reference;
mod registry;
mod transport;

use std::io::Read;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use mayfly_proto::limits::{MAX_IMAGE_BYTES, MAX_LAYERS};
use mayfly_proto::types::ImageConfig;
use serde::de::DeserializeOwned;

use self::archive::{Archive, DOCKER_INDEX, OCI_INDEX, Saved};
pub use self::credentials::Login;
pub use self::digest::Digest;
pub use self::location::Location;
use self::manifest::{Config, Descriptor, Manifest};
pub use self::reference::Reference;
use self::registry::Registry;
pub use self::transport::Guard;
use crate::recipe::Base;
use crate::section::Section;
use crate::{Scratch, off_thread};

const MAX_JSON_BYTES: u64 = 8 << 20;
const MAX_NESTED_INDEXES: usize = 4;

/// An image whose manifest and config have been read, but none of its layers.
pub struct Image {
    pub config: ImageConfig,
    /// It has ONBUILD instructions, for whatever is built from it.
    pub has_triggers: bool,
    pub(crate) name: String,
    pub(crate) layers: Vec<Layer>,
    source: Source,
}

pub(crate) struct Layer {
    /// Its digest once decompressed, which does not depend on how it travelled.
    pub diff_id: Digest,
    blob: Blob,
}

struct Blob {
    /// In an archive.
    path: String,
    /// Only old `docker save` archives have none.
    digest: Option<Digest>,
    size: u64,
}

impl From<&Descriptor> for Blob {
    fn from(Descriptor { digest, size, .. }: &Descriptor) -> Self {
        Self { path: digest.path(), digest: Some(digest.clone()), size: *size }
    }
}

enum Source {
    Registry(Box<Registry>, Scratch),
    Archive(Archive),
}

/// A pull on behalf of someone who does not own this machine. It uses none of the machine's logins.
#[derive(Clone)]
pub struct Delegated {
    pub guard: Arc<dyn Guard>,
    pub login: Option<Login>,
}

impl Location {
    pub async fn open(&self, scratch: Scratch) -> Result<Base> {
        let parts = match self {
            Self::Builtin => return Ok(Base::Builtin),
            Self::Registry(reference) => Source::of_registry(reference, None, scratch).await,
            Self::Archive(path, name) => {
                let path = path.clone();
                let archive = off_thread(move || Archive::open(&path, scratch));
                async { Source::of_archive(archive.await?, name.as_deref()).await }.await
            }
        };
        Ok(Base::Image(Arc::new(Image::of(self.to_string(), parts).await?)))
    }
}

impl Image {
    pub async fn pull(
        reference: &Reference,
        delegated: Delegated,
        scratch: Scratch,
    ) -> Result<Self> {
        let parts = Source::of_registry(reference, Some(delegated), scratch).await;
        Self::of(reference.to_string(), parts).await
    }

    async fn of(name: String, parts: Result<Parts>) -> Result<Self> {
        let blame = format!("can't use the image {name}");
        let read = async {
            let (source, config, layers) = parts?;
            let Config { settings, has_triggers, diff_ids } =
                Config::parse(&source.json(&config).await?)?;
            ensure!(
                layers.len() == diff_ids.len(),
                "its manifest and its config disagree about its layers"
            );
            ensure!(layers.len() <= MAX_LAYERS, "it has more than {MAX_LAYERS} layers");
            let layers =
                diff_ids.into_iter().zip(layers).map(|(diff_id, blob)| Layer { diff_id, blob });
            let layers = layers.collect();
            let image = Self { config: settings, has_triggers, name, layers, source };
            ensure!(image.size() <= MAX_IMAGE_BYTES, "it is larger than {MAX_IMAGE_BYTES} bytes");
            Ok(image)
        };
        read.await.context(blame)
    }

    /// Of its layers, as they are stored.
    pub fn size(&self) -> u64 {
        self.layers.iter().fold(0, |sum, layer| layer.size().saturating_add(sum))
    }

    /// As it is stored. Its diff id is left for whoever decompresses it to check.
    pub(crate) async fn fetch(&self, layer: &Layer) -> Result<Section> {
        self.source.fetch(&layer.blob).await
    }
}

impl Layer {
    pub fn size(&self) -> u64 {
        self.blob.size
    }
}

/// Where an image is, its config and its layers.
type Parts = (Source, Blob, Vec<Blob>);

impl Source {
    async fn of_registry(
        reference: &Reference,
        delegated: Option<Delegated>,
        scratch: Scratch,
    ) -> Result<Parts> {
        let registry = Registry::connect(reference, delegated).await?;
        let top = registry.manifest(&reference.version()).await?;
        reference.digest.iter().try_for_each(|digest| digest.verify(&*top))?;
        Self::Registry(registry.into(), scratch).descend(parse(&top)?).await
    }

    async fn of_archive(archive: Archive, name: Option<&str>) -> Result<Parts> {
        if let Ok(index) = archive.member(DOCKER_INDEX) {
            let images: Vec<Saved> = parse(&small(index)?)?;
            let images =
                archive::pick(images, |image| image.repo_tags.clone().unwrap_or_default(), name)?;
            let Saved { config, layers, .. } =
                images.into_iter().next().context("it holds no image")?;
            let config = archive.blob(config)?;
            let layers =
                layers.into_iter().map(|path| archive.blob(path)).collect::<Result<_>>()?;
            return Ok((Self::Archive(archive), config, layers));
        }
        let Ok(index) = archive.member(OCI_INDEX) else {
            bail!(
                "it has neither {OCI_INDEX} nor {DOCKER_INDEX}; use `docker save`, not `docker export`, or ADD it in a Dockerfile"
            )
        };
        let Manifest { manifests, .. } = parse(&small(index)?)?;
        let manifests =
            Some(archive::pick(manifests.unwrap_or_default(), Descriptor::names, name)?);
        Self::Archive(archive).descend(Manifest { manifests, ..Manifest::default() }).await
    }

    /// Follows indexes down to an image.
    async fn descend(self, mut manifest: Manifest) -> Result<Parts> {
        for _ in 0..MAX_NESTED_INDEXES {
            let Some(index) = &manifest.manifests else { break };
            let entry = manifest::for_our_platform(index)?;
            manifest = parse(&match &self {
                Self::Archive(_) => self.json(&entry.into()).await?,
                Self::Registry(registry, _) => {
                    let json = registry.manifest(&entry.digest.to_string()).await?;
                    entry.digest.verify(&*json).context("its manifest")?;
                    json
                }
            })?;
        }
        let config = manifest.config.context(
            "its manifest names no config; if it is in Docker's schema 1, push it again with a newer tool",
        )?;
        let layers = manifest.layers.unwrap_or_default();
        for Descriptor { media_type: kind, .. } in &layers {
            ensure!(
                kind.contains("tar") && !kind.contains("encrypted"),
                "it has a layer of the type {kind:.100}, which is not a tar archive"
            );
        }
        Ok((self, Blob::from(&config), layers.iter().map(Blob::from).collect()))
    }

    async fn json(&self, blob: &Blob) -> Result<Vec<u8>> {
        ensure!(
            blob.size <= MAX_JSON_BYTES,
            "a manifest or config has more than {MAX_JSON_BYTES} bytes"
        );
        small(self.fetch(blob).await.context("its manifest or config")?)
    }

    async fn fetch(&self, blob: &Blob) -> Result<Section> {
        let digest = blob.digest.clone();
        let section = match self {
            Self::Archive(archive) => archive.member(&blob.path)?,
            Self::Registry(registry, scratch) => {
                let file = scratch()?;
                registry
                    .blob(digest.as_ref().context("it has no digest")?, blob.size, &file)
                    .await?;
                Section::whole(file)?
            }
        };
        off_thread(move || {
            digest.iter().try_for_each(|digest| digest.verify(section.clone())).map(|()| section)
        })
        .await
    }
}

fn small(mut section: Section) -> Result<Vec<u8>> {
    ensure!(section.len() <= MAX_JSON_BYTES, "a manifest has more than {MAX_JSON_BYTES} bytes");
    let mut json = Vec::new();
    section.read_to_end(&mut json)?;
    Ok(json)
}

fn parse<T: DeserializeOwned>(json: &[u8]) -> Result<T> {
    serde_json::from_slice(json).context("its manifest is malformed")
}
