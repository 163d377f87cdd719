//! Kernels and releases of Firecracker, as the fleet stores them. A file that its makers published is
//! kept as it is, so that its digest stays theirs. Loose files always pack to the same bytes.

mod firecracker;
mod kernel;
#[cfg(test)]
mod tests;

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use mayfly_client::Client;
use mayfly_proto::limits::{MAX_PACKAGE_BYTES, MAX_UNPACKED_PACKAGE_BYTES, MIB};
use mayfly_proto::software::{Sha256, check_version};
use mayfly_proto::types::Package;
use mayfly_proto::types::bundle::Compression;
use mayfly_proto::types::package::Format;

use crate::section::Section;

/// A package on this machine.
pub struct LocalPackage {
    pub version: String,
    pub sha256: String,
    format: Format,
    bytes: Section,
}

impl LocalPackage {
    fn new(version: String, format: Format, bytes: Section) -> Result<Self> {
        check_version(&version)?;
        check_size(&bytes)?;
        Ok(Self { version, sha256: Sha256::of(bytes.clone())?, format, bytes })
    }

    pub async fn store(&self, client: &Client) -> Result<()> {
        let bundle = Some(client.put_bundle(self.bytes.clone(), Compression::None).await?);
        let (version, sha256) = (self.version.clone(), self.sha256.clone());
        Ok(client
            .add_package(&Package { version, format: self.format.into(), sha256, bundle })
            .await?)
    }
}

fn check_size(bytes: &Section) -> Result<()> {
    ensure!(
        bytes.len() <= MAX_PACKAGE_BYTES,
        "a package has at most {} MiB",
        MAX_PACKAGE_BYTES / MIB
    );
    Ok(())
}

fn open(path: &Path) -> Result<Section> {
    let open = || {
        // Opening a pipe would wait for its writer.
        ensure!(path.metadata()?.is_file(), "it is not a plain file");
        let bytes = Section::whole(File::open(path)?)?;
        check_size(&bytes).map(|()| bytes)
    };
    open().with_context(|| format!("can't read {}", path.display()))
}

/// The paths of a compressed tar archive's plain files. Reading it all shows that it is whole.
fn files_in(archive: &Section) -> Result<Vec<String>> {
    let mut archive = tar::Archive::new(archive.decompressed()?.take(MAX_UNPACKED_PACKAGE_BYTES));
    let mut paths = Vec::new();
    for entry in archive.entries()? {
        let entry = entry?;
        if entry.header().entry_type().is_file() {
            paths
                .push(String::from_utf8_lossy(&entry.path_bytes()).trim_start_matches("./").into());
        }
    }
    let mut rest = archive.into_inner();
    io::copy(&mut rest, &mut io::sink())?;
    ensure!(rest.limit() > 0, "it unpacks to more than {} MiB", MAX_UNPACKED_PACKAGE_BYTES / MIB);
    Ok(paths)
}

fn append(
    archive: &mut tar::Builder<impl Write>,
    path: impl AsRef<Path>,
    mode: u32,
    bytes: Section,
) -> Result<()> {
    let mut header = tar::Header::new_gnu();
    header.set_size(bytes.len());
    header.set_mode(mode);
    header.set_uid(0);
    header.set_gid(0);
    Ok(archive.append_data(&mut header, path, bytes)?)
}
