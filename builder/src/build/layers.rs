//! Takes layers into the fleet: checked, stored, and remembered, in that order.

use std::collections::BTreeMap;
use std::io::{self, Read};

use anyhow::{Context, Result, bail};
use futures_util::{StreamExt, TryStreamExt, stream};
use mayfly_proto::limits::{MAX_IMAGE_BYTES, MIB};
use mayfly_proto::types::Bundle;
use mayfly_proto::types::bundle::Compression;
use tokio_util::sync::CancellationToken;

use super::Builder;
use crate::oci::Digest;
use crate::section::{Packing, Section};
use crate::{Image, off_thread};

/// Each holds a part of a bundle in memory.
const AT_ONCE: usize = 3;

/// Fails once nobody waits for what it is read for.
struct Until<'a, R>(R, &'a CancellationToken);

impl<R: Read> Read for Until<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.1.is_cancelled() {
            return Err(io::Error::other("the build has stopped"));
        }
        self.0.read(buffer)
    }
}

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
        // An image may list one layer any number of times.
        let (mut lower, mut files) = (Vec::new(), BTreeMap::new());
        for bundle in below {
            if !files.contains_key(&bundle.blobs) {
                let file = (self.options.scratch)()?;
                self.client.get_bundle(bundle, &file).await?;
                files.insert(bundle.blobs.clone(), Section::whole(file)?);
            }
            lower.push((bundle.compression(), files[&bundle.blobs].clone()));
        }
        let (bytes, diff_id, mut permits) = (bytes.clone(), diff_id.cloned(), Vec::new());
        for checks in &self.checks {
            permits.push(checks.clone().acquire_owned().await?);
        }
        let abandoned = CancellationToken::new();
        let _stops_the_thread = abandoned.clone().drop_guard();
        off_thread(move || {
            let _permits = permits;
            // As they are stored, so that only one decoder's window is in memory at a time.
            let check = |top: &mut dyn Read| {
                let lower = lower.iter().map(|(compression, layer)| {
                    (*compression, Box::new(layer.clone()) as Box<dyn Read + '_>)
                });
                let layers =
                    lower.chain([(Compression::None, Box::new(top) as Box<dyn Read + '_>)]);
                let layers = layers.map(|(packing, layer)| (packing, Until(layer, &abandoned)));
                match mayfly_image::check(layers) {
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
