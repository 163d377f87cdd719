//! An OCI layout or what `docker save` writes, as a folder or a tar archive. Nothing is unpacked.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use mayfly_proto::limits::MAX_IMAGE_BYTES;
use serde::Deserialize;

use super::Blob;
use super::reference::Reference;
use crate::Scratch;
use crate::recipe::absolute;
use crate::section::{Packing, Section};

pub const OCI_INDEX: &str = "index.json";
pub const DOCKER_INDEX: &str = "manifest.json";
const MAX_MEMBERS: usize = 100_000;

pub enum Archive {
    Folder(PathBuf),
    /// By absolute path.
    Tar(HashMap<String, Section>),
}

/// One image in `manifest.json`.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Saved {
    pub config: String,
    pub repo_tags: Option<Vec<String>>,
    pub layers: Vec<String>,
}

impl Archive {
    pub fn open(path: &Path, scratch: Scratch) -> Result<Self> {
        if path.is_dir() {
            return Ok(Self::Folder(path.into()));
        }
        let mut file = File::open(path)?;
        let mut whole = Section::whole(file.try_clone()?)?;
        ensure!(whole.is_tar(), "it is not a tar archive");
        if whole.packing()? != Packing::Plain {
            file = scratch()?;
            let copied = io::copy(&mut whole.decompressed()?.take(MAX_IMAGE_BYTES), &mut file);
            ensure!(
                copied.context("can't decompress it into TMPDIR")? < MAX_IMAGE_BYTES,
                "it expands past {MAX_IMAGE_BYTES} bytes"
            );
            file.rewind()?;
            whole = Section::whole(file.try_clone()?)?;
        }
        let (mut members, mut links) = (HashMap::new(), Vec::new());
        for (count, entry) in tar::Archive::new(file).entries_with_seek()?.enumerate() {
            ensure!(count < MAX_MEMBERS, "it has more than {MAX_MEMBERS} entries");
            let entry = entry.context("it is damaged or cut short")?;
            let name = absolute("/", &entry.path()?.to_string_lossy());
            let kind = entry.header().entry_type();
            if kind.is_file() {
                members.insert(name, whole.part(entry.raw_file_position(), entry.size())?);
            } else if let Some(target) = entry.link_name()? {
                let from = if kind.is_symlink() { absolute(&name, "..") } else { "/".into() };
                links.push((name, absolute(&from, &target.to_string_lossy())));
            }
        }
        // That is how `docker save` stores a layer that it has already.
        for (name, target) in links {
            members.extend(members.get(&target).cloned().map(|section| (name, section)));
        }
        Ok(Self::Tar(members))
    }

    pub fn member(&self, name: &str) -> Result<Section> {
        let path = absolute("/", name);
        let found = match self {
            Self::Tar(members) => members.get(&path).cloned().context("it is missing"),
            Self::Folder(folder) => {
                // Opening a FIFO would block.
                let file = File::options()
                    .read(true)
                    .custom_flags(libc::O_NONBLOCK)
                    .open(folder.join(&path[1..]));
                file.map_err(Into::into).and_then(Section::whole)
            }
        };
        found.with_context(|| format!("can't read {name:.200} in the archive"))
    }

    /// A member that `manifest.json` names. Most names hold a digest.
    pub fn blob(&self, path: String) -> Result<Blob> {
        let stem = path.strip_suffix(".json").or(path.strip_prefix("blobs/sha256/"));
        let digest = stem.and_then(|hex| format!("sha256:{hex}").try_into().ok());
        Ok(Blob { size: self.member(&path)?.len(), path, digest })
    }
}

/// Those of an archive's images that go by `wanted`. With no such name, all must go by the same.
pub fn pick<T>(
    images: Vec<T>,
    names: impl Fn(&T) -> Vec<String>,
    wanted: Option<&str>,
) -> Result<Vec<T>> {
    let mut all = Vec::from_iter(images.iter().filter_map(|image| names(image).into_iter().next()));
    all.sort();
    all.dedup();
    let listed = all.join(", ");
    let Some(wanted) = wanted else {
        ensure!(
            all.len() <= 1,
            "it holds several images; write PATH:NAME, with one of {listed:.1000}"
        );
        return Ok(images);
    };
    let reference = wanted.parse::<Reference>().ok();
    let is_wanted =
        |name: &String| name == wanted || (reference.is_some() && name.parse().ok() == reference);
    let picked =
        Vec::from_iter(images.into_iter().filter(|image| names(image).iter().any(is_wanted)));
    if picked.is_empty() {
        bail!("it holds no image called {wanted}, only [{listed:.1000}]");
    }
    Ok(picked)
}
