//! Fetches a package from the fleet's store, and checks it.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use mayfly_proto::fleet::Attempt;
use mayfly_proto::limits::{BUNDLE_PART_BYTES, MAX_PACKAGE_BYTES};
use mayfly_proto::software::Sha256;
use mayfly_proto::types::Package;

use crate::link::Schedulers;
use crate::sandbox::life::Surroundings;

/// It gives about a quarter of the usual share of a busy CPU.
const NICENESS: i32 = 6;

/// The file has no name, and goes when it is closed.
pub async fn fetch(package: &Package, around: &Surroundings) -> Result<File> {
    let (bundle, cache) = (package.bundle.clone().unwrap_or_default(), &around.depot.cache);
    ensure!(
        bundle.blobs.len() as u64 <= MAX_PACKAGE_BYTES.div_ceil(BUNDLE_PART_BYTES as u64),
        "the package has more than {MAX_PACKAGE_BYTES} bytes"
    );
    let schedulers = Schedulers { member: Arc::clone(&around.member), attempt: Attempt::default() };
    let parts = cache.fetch(&[bundle], &schedulers).await?.pop().context("it has no blobs")?;
    let (file, sha256) = (cache.draft()?.into_file(), package.sha256.clone());
    in_background(move || join(parts, file, &sha256)).await
}

fn join(parts: impl Read, mut file: File, sha256: &str) -> Result<File> {
    io::copy(&mut parts.take(MAX_PACKAGE_BYTES), &mut file)?;
    file.rewind()?;
    let found = Sha256::of(&file)?;
    ensure!(found == sha256, "the package's SHA-256 is {found}, and should be {sha256}");
    file.rewind()?;
    Ok(file)
}

/// On a thread of its own, since none can take its priority back. Programs that it runs inherit that.
pub async fn in_background<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let (done, outcome) = tokio::sync::oneshot::channel();
    std::thread::Builder::new().spawn(move || {
        let _only_less_polite = rustix::process::nice(NICENESS);
        drop(done.send(work()));
    })?;
    outcome.await?
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_package_must_match_its_digest() {
        let abc = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";
        let join = |bytes: &[u8]| join(bytes, tempfile::tempfile().unwrap(), abc);
        assert_eq!(std::io::read_to_string(join(b"abc").unwrap()).unwrap(), "abc");
        assert!(join(b"abd").unwrap_err().to_string().contains("should be ba78"));
    }
}
