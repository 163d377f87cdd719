//! The JSON that describes an image, in both Docker's dialect and OCI's.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use mayfly_proto::types::ImageConfig;
use serde::Deserialize;

use super::Digest;
use crate::recipe::absolute;

pub const MEDIA_TYPES: &str = "application/vnd.oci.image.index.v1+json, \
    application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, \
    application/vnd.docker.distribution.manifest.v2+json";

/// An index has `manifests`, and an image has the rest.
#[derive(Default, Deserialize)]
pub struct Manifest {
    pub manifests: Option<Vec<Descriptor>>,
    pub config: Option<Descriptor>,
    pub layers: Option<Vec<Descriptor>>,
}

#[derive(Clone, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Descriptor {
    #[serde(default)]
    pub media_type: String,
    pub digest: Digest,
    pub size: u64,
    platform: Option<Platform>,
    annotations: Option<BTreeMap<String, String>>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct Platform {
    os: String,
    architecture: String,
    variant: Option<String>,
}

impl Platform {
    fn is_ours(&self) -> bool {
        matches!((&*self.os, &*self.architecture), ("linux" | "", "amd64" | "x86_64" | ""))
    }

    fn name(&self) -> String {
        format!("{:.20}/{:.20}", self.os, self.architecture)
    }
}

impl Descriptor {
    /// What an archive calls it.
    pub fn names(&self) -> Vec<String> {
        let keys = ["io.containerd.image.name", "org.opencontainers.image.ref.name"];
        keys.iter().filter_map(|&key| self.annotations.as_ref()?.get(key).cloned()).collect()
    }
}

/// Of several levels of amd64, the lowest runs everywhere.
pub fn for_our_platform(index: &[Descriptor]) -> Result<&Descriptor> {
    let ours = index.iter().filter(|entry| entry.platform.as_ref().is_none_or(Platform::is_ours));
    let rank = |entry: &&Descriptor| {
        (
            entry.platform.is_none(),
            entry.platform.as_ref().and_then(|platform| platform.variant.clone()),
        )
    };
    ours.min_by_key(rank).with_context(|| {
        let others = index.iter().filter_map(|entry| Some(entry.platform.as_ref()?.name()));
        format!(
            "it has no build for linux/amd64, only [{}]",
            Vec::from_iter(others.take(10)).join(", ")
        )
    })
}

#[derive(Deserialize)]
struct ConfigFile {
    #[serde(flatten)]
    platform: Platform,
    config: Option<Settings>,
    rootfs: RootFs,
}

#[derive(Deserialize)]
struct RootFs {
    diff_ids: Option<Vec<Digest>>,
}

/// Go writes an empty list or map as null.
#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Settings {
    env: Option<Vec<String>>,
    user: Option<String>,
    working_dir: Option<String>,
    entrypoint: Option<Vec<String>>,
    cmd: Option<Vec<String>>,
    shell: Option<Vec<String>>,
    labels: Option<BTreeMap<String, String>>,
    on_build: Option<Vec<String>>,
}

pub struct Config {
    pub settings: ImageConfig,
    pub has_triggers: bool,
    /// The digest of each layer, once decompressed.
    pub diff_ids: Vec<Digest>,
}

impl Config {
    pub fn parse(json: &[u8]) -> Result<Self> {
        let ConfigFile { platform, config, rootfs } =
            serde_json::from_slice(json).context("its config is not that of a container image")?;
        ensure!(platform.is_ours(), "it is for {}, and VMs are linux/amd64", platform.name());
        let config = config.unwrap_or_default();
        let variable = |entry: &String| {
            let (name, value) = entry.split_once('=').filter(|(name, _)| !name.is_empty())?;
            Some((name.into(), value.into()))
        };
        let workdir = config.working_dir.filter(|path| !path.is_empty());
        Ok(Self {
            settings: ImageConfig {
                env: config.env.iter().flatten().filter_map(variable).collect(),
                user: config.user.unwrap_or_default(),
                workdir: workdir.map(|path| absolute("/", &path)).unwrap_or_default(),
                entrypoint: config.entrypoint.unwrap_or_default(),
                cmd: config.cmd.unwrap_or_default(),
                shell: config.shell.unwrap_or_default(),
                labels: config.labels.unwrap_or_default(),
            },
            has_triggers: config.on_build.is_some_and(|triggers| !triggers.is_empty()),
            diff_ids: rootfs.diff_ids.unwrap_or_default(),
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_index_gives_the_plainest_amd64_build() {
        let entry = |size: u64, os: &str, architecture: &str, variant: Option<&str>| {
            let platform = json!({"os": os, "architecture": architecture, "variant": variant});
            let digest = format!("sha256:{}", "0".repeat(64));
            serde_json::from_value(json!({"digest": digest, "size": size, "platform": platform}))
                .unwrap()
        };
        let index = [
            entry(1, "linux", "arm64", None),
            entry(2, "windows", "amd64", None),
            entry(3, "linux", "amd64", Some("v3")),
            entry(4, "linux", "amd64", None),
        ];
        assert_eq!(for_our_platform(&index).unwrap().size, 4);
        let refusal = for_our_platform(&index[..2]).err().unwrap().to_string();
        assert!(refusal.contains("linux/arm64, windows/amd64"), "{refusal}");
    }

    #[test]
    fn a_config_may_hold_nulls_and_odd_variables() {
        let config = json!({"Env": ["A=1", "BARE", "A=2=3"], "Cmd": null, "WorkingDir": "app/"});
        let mut file =
            json!({"os": "linux", "architecture": "amd64", "config": config, "rootfs": {}});
        let settings = Config::parse(file.to_string().as_bytes()).unwrap().settings;
        assert_eq!(settings.env, [("A".into(), "2=3".into())].into());
        assert_eq!(settings.workdir, "/app");
        file["architecture"] = "arm64".into();
        assert!(Config::parse(file.to_string().as_bytes()).is_err());
    }
}
