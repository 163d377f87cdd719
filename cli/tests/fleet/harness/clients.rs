//! Other people's clients, pointed at a lab.

use std::ffi::{OsStr, OsString};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::{env, fs, iter};

use super::{Lab, ROUTER, Site, binary, skip};

pub fn clients_cache() -> PathBuf {
    mayfly_worker::host::cache_dir().unwrap().join("clients")
}

/// Something that `ops/setup` has installed.
#[track_caller]
pub fn installed(name: &str) -> PathBuf {
    let path = clients_cache().join(name);
    assert!(path.exists(), "{} is missing; run ops/setup --test", path.display());
    path
}

/// Node.js, or else says that `what` is skipped.
pub fn node_for(what: &str) -> Option<PathBuf> {
    let program = clients_cache().join("node/bin/node");
    if !program.exists() {
        skip(&format!("{what}: `ops/setup --test` needs micromamba to install Node"));
        return None;
    }
    Some(program)
}

/// This process's own, after the folder of the binary under test.
pub fn path_with_binary() -> OsString {
    let (own, others) = (binary().with_file_name(""), env::var_os("PATH").unwrap());
    env::join_paths(iter::once(own).chain(env::split_paths(&others))).unwrap()
}

impl Lab {
    /// It has the fleet's variables and none of the user's, and looks up names in the lab's internet.
    pub fn client(&self, program: impl AsRef<OsStr>, site: &Site) -> Command {
        let resolver = self.internet.path("resolv.conf");
        fs::write(&resolver, format!("nameserver {ROUTER}\n")).unwrap();
        let mut client = Command::new("unshare");
        client.args(["--mount", "sh", "-c", r#"mount --bind "$0" /etc/resolv.conf && exec "$@""#]);
        client.arg(resolver).arg(program).stdin(Stdio::null());

        let is_kept = |name: &str| name == "HOME" || name.starts_with("MAYFLY_TEST_");
        client.env_clear().envs(env::vars().filter(|(name, _)| is_kept(name)));
        client.envs(self.fleet.variables()).env("PATH", path_with_binary());
        client.env("PYTHONDONTWRITEBYTECODE", "1");
        client.env("MAYFLY_TEST_SITE", &site.domain).env("MAYFLY_TEST_SITE_IP", &site.ip);
        client.env("MAYFLY_TEST_SITE_LOG", self.internet.path("log"));
        client.env("MAYFLY_TEST_CA", self.internet.path("ca.pem"));
        client
    }
}
