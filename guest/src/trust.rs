//! Has programs trust the worker, which stands in for the hosts that the VM has secrets for.

use std::io::{self, Write};
use std::path::Path;

use mayfly_proto::types::Command;
use parking_lot::Mutex;
use rustix::fs::OFlags;

use crate::root::Root;

/// Debian's and Alpine's, Fedora's, and SUSE's.
const BUNDLES: [&str; 3] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
];
/// Where `update-ca-certificates` finds it, should it write the bundle anew.
pub const OWN_FILE: &str = "/usr/local/share/ca-certificates/mayfly.crt";

/// The newest authority, and the bundle that has it. A saved VM may go on under another worker.
#[derive(Default)]
pub struct Trust(Mutex<(String, &'static str)>);

impl Trust {
    pub fn extend_to(&self, authority: String, root: &Root, command: &mut Command) {
        let (trusted, bundle) = &mut *self.0.lock();
        if *trusted != authority {
            *bundle = BUNDLES.into_iter().find(|it| Path::new(it).is_file()).unwrap_or(BUNDLES[0]);
            // If the guest has filled its disk, the command can still do all that needs no secret.
            if append(root, bundle, &authority).is_ok() {
                let _ = append(root, OWN_FILE, &authority);
                *trusted = authority;
            }
        }
        // For programs that carry a bundle of their own.
        for (name, path) in [
            ("AWS_CA_BUNDLE", *bundle),
            ("NODE_EXTRA_CA_CERTS", OWN_FILE),
            ("REQUESTS_CA_BUNDLE", bundle),
            ("SSL_CERT_FILE", bundle),
        ] {
            command.env.entry(name.into()).or_insert(path.into());
        }
    }
}

fn append(root: &Root, path: &str, authority: &str) -> io::Result<()> {
    let mut file = root.create(path, OFlags::WRONLY | OFlags::APPEND)?;
    file.write_all(format!("\n{authority}").as_bytes())
}
