//! Container images, made with no Docker.

use std::fs;
use std::process::Command;

use aws_lc_rs::digest::{SHA256, digest};
use serde_json::{Value, json};
use tar::{EntryType, Header};

use super::tool;

pub struct Layer {
    tar: tar::Builder<Vec<u8>>,
    owner: u64,
}

impl Default for Layer {
    fn default() -> Self {
        Self { tar: tar::Builder::new(Vec::new()), owner: 0 }
    }
}

impl Layer {
    /// Programs of this machine's, with the libraries that they load.
    pub fn of_programs(paths: &[&str]) -> Self {
        let libraries = tool(Command::new("ldd").args(paths));
        let libraries = libraries
            .split_whitespace()
            .filter(|word| word.starts_with('/') && !word.ends_with(':'));
        let all = std::collections::BTreeSet::from_iter(libraries.chain(paths.iter().copied()));
        all.into_iter().fold(Self::default(), Self::copy)
    }

    pub fn copy(self, path: &str) -> Self {
        self.file(&path[1..], 0o755, fs::read(path).unwrap())
    }

    /// The user and group of what follows.
    pub fn owned_by(self, owner: u64) -> Self {
        Self { owner, ..self }
    }

    /// For the next entry.
    pub fn xattr(mut self, name: &str, value: &str) -> Self {
        self.tar
            .append_pax_extensions([(&*format!("SCHILY.xattr.{name}"), value.as_bytes())])
            .unwrap();
        self
    }

    pub fn file(self, path: &str, mode: u32, data: impl AsRef<[u8]>) -> Self {
        self.entry(EntryType::Regular, path, mode, data.as_ref(), |_| {})
    }

    pub fn folder(self, path: &str) -> Self {
        self.entry(EntryType::Directory, path, 0o755, &[], |_| {})
    }

    pub fn link(self, kind: EntryType, path: &str, target: &str) -> Self {
        self.entry(kind, path, 0o777, &[], |header| header.set_link_name(target).unwrap())
    }

    /// Nothing about it is checked, so it may be as wrong as a test likes.
    pub fn entry(
        mut self,
        kind: EntryType,
        path: &str,
        mode: u32,
        data: &[u8],
        alter: impl FnOnce(&mut Header),
    ) -> Self {
        let mut header = Header::new_gnu();
        header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
        header.set_entry_type(kind);
        header.set_mode(mode);
        header.set_uid(self.owner);
        header.set_gid(self.owner);
        header.set_mtime(1);
        header.set_size(data.len() as u64);
        alter(&mut header);
        header.set_cksum();
        self.tar.append(&header, data).unwrap();
        self
    }

    pub fn finish(self) -> Vec<u8> {
        self.tar.into_inner().unwrap()
    }
}

pub fn sha256(data: &[u8]) -> String {
    hex::encode(digest(&SHA256, data))
}

/// What `docker save` wrote before version 25. `config` holds `Env`, `User` and the like.
pub fn saved_image(config: Value, layers: &[&[u8]]) -> Vec<u8> {
    let diff_ids = Vec::from_iter(layers.iter().map(|layer| format!("sha256:{}", sha256(layer))));
    let rootfs = json!({"type": "layers", "diff_ids": diff_ids});
    let config =
        json!({"os": "linux", "architecture": "amd64", "config": config, "rootfs": rootfs})
            .to_string();
    let config_path = format!("{}.json", sha256(config.as_bytes()));
    let paths = Vec::from_iter((0..layers.len()).map(|index| format!("{index}/layer.tar")));
    let manifest = json!([{"Config": config_path, "RepoTags": ["test:latest"], "Layers": paths}]);
    let archive = Layer::default().file(&config_path, 0o644, config).file(
        "manifest.json",
        0o644,
        manifest.to_string(),
    );
    paths
        .iter()
        .zip(layers)
        .fold(archive, |archive, (path, layer)| archive.file(path, 0o644, layer))
        .finish()
}
