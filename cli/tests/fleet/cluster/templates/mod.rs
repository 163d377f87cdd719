//! Templates from registries, archives and Dockerfiles, in namespaces with no route out.

mod archives;
mod dockerfiles;
mod registries;
mod start;

use std::fs;
use std::process::Command;

use serde_json::Value;
use tar::EntryType;

use crate::harness::{Call, Cluster, Layer, User, as_root, enter_loopback, saved_image, tool};

/// With room for `slots` VMs, on a network that is only loopback.
fn offline(schedulers: usize, slots: u32, test: impl FnOnce(&mut Cluster)) {
    as_root(|| {
        enter_loopback();
        let mut cluster = Cluster::start(schedulers, "");
        cluster.add_worker("w1", slots, "");
        test(&mut cluster);
    });
}

fn busybox() -> Layer {
    let programs = "sh cat echo env find httpd id ln ls mkdir nc readlink rm sleep stat tr wget";
    let link =
        |layer: Layer, name| layer.link(EntryType::Symlink, &format!("bin/{name}"), "busybox");
    programs.split(' ').fold(Layer::default().copy("/bin/busybox"), link)
}

impl Cluster {
    fn save(&self, name: &str, config: Value, layers: &[&[u8]]) {
        self.write(name, saved_image(config, layers));
    }

    fn write(&self, name: &str, data: impl AsRef<[u8]>) {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, data)).unwrap();
    }

    /// In the cluster's folder, and with none of this machine's logins.
    fn call(&self, user: &User, words: &str) -> Call {
        let call = user.mayfly(words).in_folder(self.path("")).env("MAYFLY_REGISTRY_AUTH", "");
        call.env("DOCKER_CONFIG", self.path("docker"))
    }

    fn build(&self, words: &str) -> Call {
        self.call(self, &format!("template build {words}"))
    }

    /// Runs a script in the image's own shell.
    fn sh(&self, options: &str, script: &str) -> Call {
        self.call(self, &format!("run {options} -- sh -ec")).args([script])
    }

    fn tool(&self, script: &str) -> String {
        let mut shell = Command::new("sh");
        tool(shell.args(["-ec", script]).current_dir(self.path("")).env("NO_PROXY", "*"))
    }
}
