//! Has programs trust the worker, which stands in for the hosts that the VM has secrets for.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::PathBuf;
use std::sync::Once;

use mayfly_proto::types::Command;
use rustix::mount::OpenTreeFlags;

const BUNDLE: &str = "/etc/ssl/certs/ca-certificates.crt";
/// Where `update-ca-certificates` finds it, should it write the bundle anew.
const OWN_FILE: &str = "/usr/local/share/ca-certificates/mayfly.crt";
/// For programs that carry a bundle of their own.
const VARIABLES: [(&str, &str); 4] = [
    ("AWS_CA_BUNDLE", BUNDLE),
    ("NODE_EXTRA_CA_CERTS", OWN_FILE),
    ("REQUESTS_CA_BUNDLE", BUNDLE),
    ("SSL_CERT_FILE", BUNDLE),
];

pub struct Trust {
    /// It stays writable when the `strict` profile seals the root.
    root: OwnedFd,
    installed: Once,
}

impl Trust {
    pub fn new() -> io::Result<Self> {
        let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
        Ok(Self {
            root: rustix::mount::open_tree(rustix::fs::CWD, "/", flags)?,
            installed: Once::new(),
        })
    }

    pub fn extend_to(&self, authority: &str, command: &mut Command) {
        // If the guest has filled its disk, the command can still do all that needs no secret.
        self.installed.call_once(|| drop(self.install(authority)));
        for (name, path) in VARIABLES {
            command.env.entry(name.into()).or_insert(path.into());
        }
    }

    fn install(&self, authority: &str) -> io::Result<()> {
        [OWN_FILE, BUNDLE].into_iter().try_for_each(|file| {
            let path = PathBuf::from(format!("/proc/self/fd/{}{file}", self.root.as_raw_fd()));
            fs::create_dir_all(path.with_file_name(""))?;
            write!(File::options().create(true).append(true).open(path)?, "\n{authority}")
        })
    }
}
