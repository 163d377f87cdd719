//! Takes layers into the fleet: checked, stored, and remembered, in that order.

use std::collections::BTreeMap;
use std::io::{self, Read};

use anyhow::{Context, Result, bail};
use futures_util::{StreamExt, TryStreamExt, stream};
use mayfly_proto::limits::{MAX_IMAGE_BYTES, MIB};
use mayfly_proto::types::Bundle;
use mayfly_proto::types::bundle::Compression;

use super::Builder;
use crate::oci::Digest;
use crate::section::{Packing, Section};
use crate::{Image, off_thread};

/// Each holds a part of a bundle in memory.
pub const AT_ONCE: usize = 3;

impl Builder {
    pub(super) async fn import(&self, image: &Image) -> Result<Vec<Bundle>> {
        let key = |index: usize| image.layers[index].diff_id.to_string();
        let all = 0..image.layers.len();
        let mut known = self.client.recall_layers(all.clone().map(key).collect()).await?;
        let is_first = |index: usize| (0..index).all(|lower| key(lower) != key(index));
        let missing = Vec::from_iter(
            all.clone().filter(|&index| is_first(index) && !known.contains_key(&key(index))),
        );
        if !missing.is_empty() {
            let size: u64 = missing.iter().map(|&index| image.layers[index].size()).sum();
            let (name, new, size) = (&image.name, missing.len(), size.div_ceil(MIB));
            self.note(format!("{name}: fetching {new} of {} layers, {size}M", all.len())).await;
        }
        let blame = |index: usize| {
            format!("can't use the layer {} of {}", image.layers[index].diff_id.short(), image.name)
        };
        let alone = |index: usize| async move {
            let layer = &image.layers[index];
            let admit = async {
                let bytes = image.fetch(layer).await?;
                match self.check(&[], &bytes, Some(&layer.diff_id)).await? {
                    None => self.keep_layer(bytes, &layer.diff_id).await.map(Ok),
                    Some(_) => anyhow::Ok(Err(bytes)),
                }
            };
            admit.await.map(|outcome| (index, outcome)).with_context(|| blame(index))
        };
        let outcomes: BTreeMap<_, _> =
            stream::iter(missing).map(alone).buffer_unordered(AT_ONCE).try_collect().await?;
        for (index, outcome) in outcomes {
            let bundle = match outcome {
                Ok(bundle) => bundle,
                Err(bytes) => {
                    let diff_id = &image.layers[index].diff_id;
                    let below = Vec::from_iter((0..index).map(|lower| known[&key(lower)].clone()));
                    self.check_over(&below, &bytes, Some(diff_id))
                        .await
                        .with_context(|| blame(index))?;
                    self.keep_layer(bytes, diff_id).await?
                }
            };
            known.insert(key(index), bundle);
        }
        Ok(all.map(|index| known[&key(index)].clone()).collect())
    }

    /// For what a VM captured. A layer with nothing in it takes no blob.
    pub(super) async fn admit(&self, below: &[Bundle], bytes: Section) -> Result<Bundle> {
        if bytes.len() <= 1024 && !bytes.is_tar() {
            return Ok(Bundle::default());
        }
        if self.check(&[], &bytes, None).await?.is_some() {
            self.check_over(below, &bytes, None).await.context("its changes are refused")?;
        }
        self.upload(bytes).await
    }

    pub(super) async fn remember(&self, keys: Vec<String>, layer: &Bundle) -> Result<()> {
        Ok(self
            .client
            .remember_layers(keys.into_iter().map(|key| (key, layer.clone())).collect())
            .await?)
    }

    async fn keep_layer(&self, bytes: Section, diff_id: &Digest) -> Result<Bundle> {
        let bundle = self.upload(bytes).await?;
        self.remember(vec![diff_id.to_string()], &bundle).await?;
        self.note(format!("stored the layer {}", diff_id.short())).await;
        Ok(bundle)
    }

    async fn upload(&self, bytes: Section) -> Result<Bundle> {
        let (stored, compression): (Box<dyn Read + Send>, _) = match bytes.packing()? {
            Packing::Gzip => (Box::new(bytes), Compression::Gzip),
            Packing::Zstd => (Box::new(bytes), Compression::Zstd),
            _ => (
                Box::new(zstd::stream::read::Encoder::new(bytes.decompressed()?, 0)?),
                Compression::Zstd,
            ),
        };
        Ok(self.client.put_bundle(stored, compression).await?)
    }

    /// For a layer that makes no sense alone, as one with a hard link into a lower one does not.
    async fn check_over(
        &self,
        below: &[Bundle],
        bytes: &Section,
        diff_id: Option<&Digest>,
    ) -> Result<()> {
        match self.check(below, bytes, diff_id).await? {
            None => Ok(()),
            Some(refusal) => bail!(refusal),
        }
    }

    /// Returns why a worker would refuse it.
    async fn check(
        &self,
        below: &[Bundle],
        bytes: &Section,
        diff_id: Option<&Digest>,
    ) -> Result<Option<String>> {
        let mut lower = Vec::new();
        for bundle in below {
            let file = (self.options.scratch)()?;
            self.client.get_bundle(bundle, &file).await?;
            lower.push(Section::whole(file)?);
        }
        let (bytes, diff_id) = (bytes.clone(), diff_id.cloned());
        let permit = self.checks.clone().acquire_owned().await?;
        off_thread(move || {
            let _permit = permit;
            let mut lower =
                lower.iter().map(Section::decompressed).collect::<io::Result<Vec<_>>>()?;
            let mut check = |top: &mut dyn Read| {
                let layers = lower
                    .iter_mut()
                    .map(|layer| layer as &mut dyn Read)
                    .chain([top as &mut dyn Read]);
                match mayfly_image::check(layers.map(|layer| (Compression::None, layer))) {
                    Ok(()) => Ok(None),
                    Err(mayfly_image::Error::Refused(why)) => Ok(Some(why)),
                    Err(error) => Err(anyhow::Error::new(error).context("it can't be unpacked")),
                }
            };
            // Headers and padding come on top of the files' own bytes.
            let mut top = bytes.decompressed()?.take(2 * MAX_IMAGE_BYTES);
            let Some(diff_id) = diff_id else { return check(&mut top) };
            // Unchecked, one image could put its own files under the name of another's layer.
            let mut top = diff_id.verifier(top);
            match check(&mut top)? {
                None => top.finish().map(|()| None),
                refusal => Ok(refusal),
            }
        })
        .await
    }
}
