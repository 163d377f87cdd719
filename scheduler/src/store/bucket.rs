//! An S3 bucket that holds blobs' bytes, as `PREFIX/FLEET/NUMBER-DIGEST`.
//!
//! Each upload has a random number of its own, so no deletion can hit a later upload of the same
//! bytes. Fleets that share a prefix never see each other's objects.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use bytes::Bytes;
use futures_util::stream::{self, Stream};
use futures_util::{StreamExt, TryStreamExt};
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
use object_store::buffered::BufWriter;
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use object_store::{ObjectStore, ObjectStoreExt, RetryConfig};
use tokio::io::AsyncWriteExt;
use tonic::Status;

const PART_BYTES: usize = 8 << 20;
/// Of one upload or download, which bounds its memory.
const PARTS_AT_ONCE: usize = 3;
/// After that the caller is told, and tries again by itself.
const PATIENCE: Duration = Duration::from_secs(10);
const RETRIES: usize = 6;

pub struct Bucket(Arc<dyn ObjectStore>);

/// Abandoned if it is dropped.
pub struct Upload(Option<BufWriter>);

pub fn object_name(fleet: &str, number: u64, digest: &str) -> Path {
    Path::from_iter([fleet, &format!("{number:016x}-{digest}")])
}

fn number_of(object: &Path) -> Option<u64> {
    u64::from_str_radix(object.filename()?.split_once('-')?.0, 16).ok()
}

/// The details name the bucket and its account, so they are for the operator.
fn outage(error: impl std::fmt::Display) -> Status {
    tracing::error!("the blob store's bucket failed: {error}");
    Status::unavailable("the blob store's bucket is failing; the scheduler's log says how")
}

impl Bucket {
    /// Fails unless it may write, read, list and delete there.
    pub async fn open(url: &str) -> Result<Self> {
        let rest =
            url.strip_prefix("s3://").filter(|rest| !rest.is_empty() && !rest.starts_with('/'));
        let rest = rest.with_context(|| format!("{url:?} is not s3://BUCKET[/PREFIX]"))?;
        let (name, prefix) = rest.split_once('/').unwrap_or((rest, ""));
        let open = async {
            let retry =
                RetryConfig { max_retries: RETRIES, retry_timeout: PATIENCE, ..Default::default() };
            let mut s3 = AmazonS3Builder::from_env().with_bucket_name(name).with_retry(retry);
            // Whoever writes `http://` means it.
            let mut endpoints = [AmazonS3ConfigKey::S3Endpoint, AmazonS3ConfigKey::Endpoint]
                .into_iter()
                .filter_map(|key| s3.get_config_value(&key));
            if endpoints.next().is_some_and(|endpoint| endpoint.starts_with("http://")) {
                s3 = s3.with_allow_http(true);
            }
            let bucket = Self(Arc::new(PrefixStore::new(s3.build()?, Path::parse(prefix)?)));
            // First, since some servers make a bucket of any name that is written to.
            bucket.0.list(Some(&"probes".into())).try_next().await?;
            bucket.clock().await?;
            anyhow::Ok(bucket)
        };
        // The library's errors spell out their own causes.
        open.await.map_err(|error| {
            anyhow::anyhow!(
                "can't use {url}; check that the bucket exists, and the AWS_ variables for its keys, region and endpoint: {error}"
            )
        })
    }

    /// The time by the bucket, which is what dates its objects.
    async fn clock(&self) -> Result<SystemTime> {
        let probe = object_name("probes", rand::random(), "clock");
        self.0.put(&probe, "clock".into()).await?;
        let written = self.0.head(&probe).await?.last_modified;
        self.0.delete(&probe).await?;
        Ok(written.into())
    }

    pub fn upload(&self, object: Path) -> Upload {
        let writer = BufWriter::with_capacity(Arc::clone(&self.0), object, PART_BYTES);
        Upload(Some(writer.with_max_concurrency(PARTS_AT_ONCE)))
    }

    /// By ranges, so that each is retried by itself and a slow reader makes no request time out.
    pub fn download(
        &self,
        object: Path,
        size: u64,
    ) -> impl Stream<Item = Result<Bytes, Status>> + use<> {
        let store = Arc::clone(&self.0);
        let read = move |start: u64| {
            let (store, object) = (Arc::clone(&store), object.clone());
            // Spawned, so that it goes on while the reader is busy with the last.
            let part = tokio::spawn(async move {
                store.get_range(&object, start..size.min(start + PART_BYTES as u64)).await
            });
            async move {
                part.await.map_err(outage)?.map_err(|error| match error {
                    object_store::Error::NotFound { path, .. } => {
                        Status::data_loss(format!("{path} is missing from the blob store's bucket"))
                    }
                    error => outage(error),
                })
            }
        };
        stream::iter((0..size).step_by(PART_BYTES)).map(read).buffered(PARTS_AT_ONCE)
    }

    /// Deletes a fleet's objects that are older than `age` and not `needed`, and counts them.
    pub async fn collect(&self, fleet: &str, needed: HashSet<u64>, age: Duration) -> Result<u64> {
        let now = self.clock().await?;
        let garbage = self.0.list(Some(&fleet.into())).try_filter_map(move |object| {
            let is_old = SystemTime::from(object.last_modified) + age < now;
            let is_spare = number_of(&object.location).is_some_and(|one| !needed.contains(&one));
            std::future::ready(Ok((is_old && is_spare).then_some(object.location)))
        });
        let deleted = self.0.delete_stream(garbage.boxed());
        Ok(deleted.try_fold(0, |count, _| std::future::ready(Ok(count + 1))).await?)
    }
}

impl Upload {
    pub async fn put(&mut self, data: Bytes) -> Result<(), Status> {
        self.0.as_mut().expect("only finishing takes it").put(data).await.map_err(outage)
    }

    pub async fn finish(mut self) -> Result<(), Status> {
        self.0.take().expect("only finishing takes it").shutdown().await.map_err(outage)
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        if let Some(mut writer) = self.0.take() {
            tokio::spawn(async move { writer.abort().await });
        }
    }
}

#[cfg(test)]
mod tests {
    use object_store::memory::InMemory;

    use super::*;

    #[tokio::test]
    async fn only_old_objects_that_this_fleet_does_not_need_are_collected() {
        let bucket = Bucket(Arc::new(InMemory::new()));
        let objects = [("ours", 1), ("ours", 2), ("ours-too", 3)]
            .map(|(fleet, number)| object_name(fleet, number, "same"));
        for object in objects.iter().cloned().chain(["ours/notes".into()]) {
            let mut upload = bucket.upload(object);
            upload.put("data".into()).await.unwrap();
            upload.finish().await.unwrap();
        }
        let collect = async |age| bucket.collect("ours", [1].into(), age).await.unwrap();
        assert_eq!([collect(PATIENCE).await, collect(Duration::ZERO).await], [0, 1]);
        for (object, is_kept) in objects.into_iter().zip([true, false, true]) {
            let read: Result<Vec<_>, _> = bucket.download(object, 4).try_collect().await;
            let expected =
                if is_kept { Ok(vec!["data".into()]) } else { Err(tonic::Code::DataLoss) };
            assert_eq!(read.map_err(|status| status.code()), expected);
        }
    }
}
