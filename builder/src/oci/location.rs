//! Where a user says that an image is.

use std::fmt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Error, Result, ensure};
use mayfly_proto::id::{TemplateName, digest};
use mayfly_proto::limits::DEFAULT_TEMPLATE;

use super::archive::{DOCKER_INDEX, OCI_INDEX};
use super::reference::Reference;

#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub enum Location {
    /// The template that workers build for themselves.
    Builtin,
    Registry(Reference),
    /// With the name of one of its images.
    Archive(PathBuf, Option<String>),
}

/// This looks at the disk, so it is only for text from whoever owns this process.
impl FromStr for Location {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        if text == DEFAULT_TEMPLATE {
            return Ok(Self::Builtin);
        }
        if let Some(reference) = text.strip_prefix("docker://") {
            return reference.parse().map(Self::Registry);
        }
        let prefixes = ["oci:", "oci-archive:", "docker-archive:"];
        let bare = prefixes.iter().find_map(|prefix| text.strip_prefix(prefix)).unwrap_or(text);
        let named = bare.match_indices(':').map(|(at, _)| (&bare[..at], Some(&bare[at + 1..])));
        for (path, name) in [(bare, None)].into_iter().chain(named) {
            if is_archive(path) {
                return Ok(Self::Archive(Path::new(path).canonicalize()?, name.map(Into::into)));
            }
        }
        // A mistyped path must not be looked up on Docker Hub.
        ensure!(
            bare == text && !looks_like_path(text.split(':').next().unwrap_or(text)),
            "there is no image archive, or folder with an OCI layout, at {bare}"
        );
        text.parse().map(Self::Registry)
    }
}

fn looks_like_path(text: &str) -> bool {
    let endings = [".tar", ".tgz", ".gz", ".zst", ".xz", ".bz2"];
    text.starts_with(['.', '/', '~']) || endings.iter().any(|ending| text.ends_with(ending))
}

/// A script called `python`, or a folder called `node`, does not hide the image of that name.
fn is_archive(text: &str) -> bool {
    let path = Path::new(text);
    if path.is_dir() {
        let is_saved = looks_like_path(text) && path.join(DOCKER_INDEX).is_file();
        return is_saved || path.join("oci-layout").is_file();
    }
    let is_tar =
        || Some(crate::section::Section::whole(std::fs::File::open(path).ok()?).ok()?.is_tar());
    path.is_file() && (looks_like_path(text) || is_tar() == Some(true))
}

impl Location {
    /// The template that stands for it. An archive gets a new one whenever it is written.
    pub fn template_name(&self) -> TemplateName {
        let (label, identity) = match self {
            Self::Builtin => return DEFAULT_TEMPLATE.parse().expect("it is a name"),
            Self::Registry(reference) => (reference.to_string(), String::new()),
            Self::Archive(path, _) => {
                let stamp = |file: PathBuf| {
                    let meta = file.metadata().ok().filter(|meta| meta.is_file())?;
                    Some((meta.len(), meta.ctime(), meta.ctime_nsec()))
                };
                let stamps =
                    [path.clone(), path.join(OCI_INDEX), path.join(DOCKER_INDEX)].map(stamp);
                (self.to_string(), format!("{stamps:?}"))
            }
        };
        let last = label.rsplit('/').next().unwrap_or_default().to_ascii_lowercase();
        let words =
            last.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
        let words = Vec::from_iter(["image"].into_iter().chain(words)).join("-");
        let hash = digest(format!("{label}\n{identity}"));
        format!("{words:.42}-{hash:.20}").parse().expect("it is made of what a name may hold")
    }
}

impl fmt::Display for Location {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Builtin => DEFAULT_TEMPLATE.fmt(out),
            Self::Registry(reference) => reference.fmt(out),
            Self::Archive(path, None) => path.display().fmt(out),
            Self::Archive(path, Some(name)) => write!(out, "{}:{name}", path.display()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn name(text: &str) -> String {
        text.parse::<Location>().unwrap().template_name().to_string()
    }

    #[test]
    fn one_image_has_one_template_however_it_is_spelled() {
        assert_eq!(name("python:3.12"), name("docker://docker.io/library/python:3.12"));
        assert!(name("python:3.12").starts_with("image-python-3-12-"));
        assert_ne!(name("python:3.12"), name("r.test/python:3.12"));
        assert_eq!(name(&"long".repeat(40)).len(), 63);
    }

    #[test]
    fn an_archives_template_follows_the_file() {
        let folder = tempfile::tempdir().unwrap();
        let path = format!("{}/É 1.tar", folder.path().display());
        assert!(path.parse::<Location>().is_err() && "app.tar".parse::<Location>().is_err());
        std::fs::write(&path, "one").unwrap();
        let first = name(&path);
        assert_eq!(first, name(&format!("docker-archive:{path}")));
        assert_ne!(first, name(&format!("{path}:app:1")));
        std::fs::write(&path, "three").unwrap();
        assert_ne!(first, name(&path));
    }
}
