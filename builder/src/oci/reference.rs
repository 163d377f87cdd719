//! An image's name in a registry, as Docker reads it.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Error, Result, ensure};

use super::Digest;

pub const DOCKER_HUB: &str = "docker.io";

#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub struct Reference {
    /// With any port.
    pub registry: String,
    pub repository: String,
    tag: String,
    /// It wins over the tag.
    pub digest: Option<Digest>,
}

impl FromStr for Reference {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::parse(text).with_context(|| format!("{text:.300} is not an image's name"))
    }
}

impl Reference {
    fn parse(text: &str) -> Result<Self> {
        ensure!(!text.contains("://"), "leave out the scheme");
        let (name, digest) = match text.split_once('@') {
            Some((name, digest)) => (name, Some(digest.to_owned().try_into()?)),
            None => (text, None),
        };
        let (name, tag) =
            name.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).unwrap_or((name, "latest"));
        let is_host = |first: &str| first.contains(['.', ':']) || first == "localhost";
        let (registry, repository) =
            name.split_once('/').filter(|(first, _)| is_host(first)).unwrap_or((DOCKER_HUB, name));

        let made_of = |text: &str, extra: &str| {
            !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || extra.contains(c))
        };
        let is_part = |part| made_of(part, "._-") && part.starts_with(char::is_alphanumeric);
        ensure!(
            made_of(registry, ".-:[]")
                && !registry.starts_with(['.', ':'])
                && repository.split('/').all(is_part),
            "write it as [REGISTRY/]NAME[:TAG][@DIGEST]"
        );
        ensure!(repository == repository.to_lowercase(), "write its repository in lowercase");
        ensure!(
            made_of(tag, "._-") && !tag.starts_with(['.', '-']) && tag.len() <= 128,
            "a tag is 1 to 128 letters, digits, dots, dashes and underscores"
        );
        let registry = canonical_registry(registry);
        let is_official = registry == DOCKER_HUB && !repository.contains('/');
        let repository = format!("{}{repository}", if is_official { "library/" } else { "" });
        Ok(Self { registry, repository, tag: tag.into(), digest })
    }

    /// What its manifest is asked for by.
    pub fn version(&self) -> String {
        self.digest.as_ref().map_or_else(|| self.tag.clone(), Digest::to_string)
    }
}

/// Docker Hub goes by several names.
pub fn canonical_registry(host: &str) -> String {
    match &*host.to_lowercase() {
        "index.docker.io" | "registry-1.docker.io" => DOCKER_HUB.into(),
        other => other.into(),
    }
}

impl fmt::Display for Reference {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mark = if self.digest.is_some() { '@' } else { ':' };
        write!(out, "{}/{}{mark}{}", self.registry, self.repository, self.version())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn short_names_are_docker_hubs() {
        let digest = format!("sha256:{}", "0a".repeat(32));
        for (text, full) in [
            ("python", "docker.io/library/python:latest"),
            ("python:3.12-slim", "docker.io/library/python:3.12-slim"),
            ("index.docker.io/python", "docker.io/library/python:latest"),
            ("acme/a.b__c:V1", "docker.io/acme/a.b__c:V1"),
            ("localhost/app", "localhost/app:latest"),
            ("localhost:5000", "docker.io/library/localhost:5000"),
            ("Registry.test:5000/a/b", "registry.test:5000/a/b:latest"),
            ("[::1]:5000/app:1", "[::1]:5000/app:1"),
            (&format!("r.test/app:1@{digest}"), &format!("r.test/app@{digest}")),
        ] {
            assert_eq!(text.parse::<Reference>().unwrap().to_string(), full);
        }
    }

    #[test]
    fn nothing_parses_that_could_change_a_url() {
        for text in [
            "",
            "App",
            "a/../b",
            "a//b",
            "a:",
            "a:..",
            "a?b",
            "a@sha256:0",
            "https://r.test/a",
            "r.test#/a",
        ] {
            assert!(text.parse::<Reference>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_mangled_name_is_refused_or_stays_within_its_repository() {
        let pinned = format!("[::1]:5000/app:1@sha256:{}", "0a".repeat(32));
        mayfly_fuzz::fuzz(5000, &["python:3.12", "r.test:5000/a/b.c_d", &pinned], |text| {
            let Ok(name) = String::from_utf8_lossy(text).parse::<Reference>() else { return };
            let full = name.to_string();
            assert_eq!(full.parse::<Reference>().unwrap().to_string(), full);
            let path = format!("/v2/{}/manifests/{}", name.repository, name.version());
            if let Ok(url) = reqwest::Url::parse(&format!("https://{}{path}", name.registry)) {
                assert_eq!((url.path(), url.username()), (&*path, ""));
            }
        });
    }
}
