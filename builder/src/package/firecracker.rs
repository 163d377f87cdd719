//! Firecracker and its jailer, from a release's archive or as two programs.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use flate2::write::GzEncoder;
use mayfly_proto::software::check_version;
use mayfly_proto::types::package::Format;

use super::{LocalPackage, append, files_in, open};
use crate::Scratch;
use crate::section::{Packing, Section};

impl LocalPackage {
    pub fn firecracker_release(path: &Path) -> Result<Self> {
        let bytes = open(path)?;
        let read = || Self::new(version_in_release(&bytes)?, Format::Firecracker, bytes.clone());
        read().with_context(|| format!("can't use {}", path.display()))
    }

    /// `folder` holds `firecracker` and `jailer`.
    pub fn loose_firecracker(folder: &Path, version: String, scratch: Scratch) -> Result<Self> {
        check_version(&version)?;
        let mut archive =
            tar::Builder::new(GzEncoder::new(scratch()?, flate2::Compression::default()));
        for program in ["firecracker", "jailer"] {
            append(
                &mut archive,
                format!("{program}-{version}-x86_64"),
                0o755,
                open(&folder.join(program))?,
            )?;
        }
        Self::new(version, Format::Firecracker, Section::whole(archive.into_inner()?.finish()?)?)
    }
}

fn version_in_release(archive: &Section) -> Result<String> {
    const WANTED: &str = "give a release's firecracker-VERSION-x86_64.tgz";
    ensure!(archive.packing()? == Packing::Gzip, "it is not a gzipped archive; {WANTED}");
    let paths = files_in(archive).context("it is damaged")?;
    let version_of = |program: &str| {
        let mut names = paths.iter().filter_map(|path| path.rsplit('/').next());
        let version = names.find_map(|name| {
            name.strip_prefix(program)?.strip_prefix('-')?.strip_suffix("-x86_64")
        });
        version.with_context(|| format!("it holds no {program} for x86_64; {WANTED}"))
    };
    let (version, jailer) = (version_of("firecracker")?, version_of("jailer")?);
    ensure!(version == jailer, "it holds Firecracker {version}, and the jailer of {jailer}");
    Ok(version.into())
}
