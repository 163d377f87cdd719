//! A VM's root image: `base`, a template's layers made into one, or the `base` of another worker.

use std::fs::File;
use std::io::{self, Read};
use std::sync::Arc;

use anyhow::Result;
use mayfly_proto::id::digest;
use mayfly_proto::types::{ImageConfig, Template};
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio_util::sync::CancellationToken;

use crate::blocking;
use crate::cache::{Cache, Keep, Parts};
use crate::link::Schedulers;

pub struct Root {
    pub file: File,
    /// Equal only for equal bytes and settings.
    pub digest: String,
    /// Missing for `base`.
    pub template: Option<Template>,
}

/// The template is at fault, and not the fleet.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Unfit(pub String);

/// Each may take a CPU, and more than a gigabyte of memory.
static FLATTENING: Semaphore = Semaphore::const_new(2);
/// Little enough that even the most compressed layer is checked on often.
const READ_BYTES: usize = 32 << 10;

/// A layer that breaks off when nobody waits for it, or the disk is nearly full.
struct Watched {
    parts: Parts,
    wanted: CancellationToken,
    cache: Arc<Cache>,
    _turn: Arc<SemaphorePermit<'static>>,
}

impl Read for Watched {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.wanted.is_cancelled() || self.cache.is_short_of_disk() {
            return Err(io::Error::other("the worker's disk is nearly full, or the task has gone"));
        }
        let most = buffer.len().min(READ_BYTES);
        self.parts.read(&mut buffer[..most])
    }
}

impl Root {
    pub fn digest_for(template_digest: &str) -> String {
        digest(format!("{template_digest} in layout {}", mayfly_image::LAYOUT))
    }

    /// Also says whether the image was in the cache. Templates that differ only in settings share one.
    pub async fn of(
        template: Template,
        template_digest: &str,
        cache: &Arc<Cache>,
        schedulers: &Schedulers,
    ) -> Result<(Self, bool)> {
        let (layers, mut was_cached) = (&template.layers, true);
        let key = Vec::from_iter(
            layers.iter().map(|layer| format!("{}:{}", layer.compression, layer.blobs.join(" "))),
        );
        let flatten = |file: File| {
            was_cached = false;
            async move {
                let parts = cache.fetch(layers, schedulers).await?;
                let (turn, wanted) =
                    (Arc::new(FLATTENING.acquire().await?), CancellationToken::new().drop_guard());
                let (cache, token) = (Arc::clone(cache), wanted.token());
                let watched = parts.into_iter().map(|parts| Watched {
                    parts,
                    wanted: token.clone(),
                    cache: Arc::clone(&cache),
                    _turn: Arc::clone(&turn),
                });
                let layers =
                    Vec::from_iter(layers.iter().map(|layer| layer.compression()).zip(watched));
                blocking(move || match mayfly_image::flatten(layers, &file) {
                    Err(mayfly_image::Error::Refused(why)) => {
                        Err(Unfit(format!("the template can't be unpacked: {why}")).into())
                    }
                    flattened => Ok(flattened?),
                })
                .await
            }
        };
        let file = cache
            .find_or_make(
                &format!("{key:?} in layout {}", mayfly_image::LAYOUT),
                Keep::Durably,
                flatten,
            )
            .await?;
        Ok((
            Self { file, digest: Self::digest_for(template_digest), template: Some(template) },
            was_cached,
        ))
    }

    pub fn config(&self) -> Option<ImageConfig> {
        self.template.as_ref()?.config.clone()
    }

    pub fn has_start(&self) -> bool {
        self.template.as_ref().is_some_and(|template| !template.start.is_empty())
    }
}
