//! The installer: a child of the root helper that changes the host kernel and Firecracker.
//!
//! ```text
//! worker's file ─► root's copy ─► SHA-256 ─► trusted? ─► the version named? ─► installed
//! ```
//!
//! The worker may have been taken over, so nothing parses a package before it is trusted. This is a
//! process of its own, so that the helper goes on making jails meanwhile.

mod apt;
mod digests;
mod firecracker;
mod kernel;
mod owner;
mod program;
#[cfg(test)]
mod tests;

use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use mayfly_proto::limits::{MAX_PACKAGE_BYTES, MIB};
use mayfly_proto::software::{Sha256, check_version};
use serde::{Deserialize, Serialize};

pub use self::firecracker::{IN_USE, Shelf};
use self::program::Programs;
use super::protocol;

/// A host that shuts down kills its processes in any order. Whoever sees another die first waits this
/// long for its own turn, before it calls that a failure.
pub const SHUTDOWN_GRACE: Duration = Duration::from_secs(20);
/// In the helper's home. apt knows a package by this ending.
const COPY: &str = "package.deb";

/// What a worker may install on its host. By default that is nothing.
#[derive(Clone, Default, Deserialize, Serialize)]
pub struct Trust {
    /// The kernels in the package lists that the host's apt has verified.
    pub apt: bool,
    /// A file of SHA-256 sums, which is read at each install.
    pub digests: Option<PathBuf>,
    /// Takes the place of `debian.sh`.
    pub kernel_step: Option<PathBuf>,
}

impl Trust {
    pub fn has_any(&self) -> bool {
        self.apt || self.digests.is_some()
    }

    /// So that a mistake shows when the worker starts, and not in the middle of a rollout.
    pub fn check(&self) -> Result<()> {
        self.digests.as_deref().map(digests::List::read).transpose()?;
        self.kernel_step.as_deref().map_or(Ok(()), kernel::check_step)
    }
}

/// The first two may come with a package.
#[derive(Deserialize, Serialize)]
pub enum Request {
    Kernel {
        version: String,
    },
    Firecracker {
        version: String,
    },
    /// Makes the kernel that runs the host's default.
    ConfirmKernel,
}

pub struct Installer {
    trust: Trust,
    home: PathBuf,
    programs: Programs,
    /// Missing on an emulated worker.
    shelf: Option<Shelf>,
}

impl Installer {
    pub fn new(trust: Trust, home: &Path, shelf: Option<Shelf>) -> Self {
        Self { trust, home: home.into(), programs: Programs::new(home), shelf }
    }

    /// Until the worker has gone.
    pub fn serve(mut self, socket: &OwnedFd) {
        while let Ok(Some((request, mut files))) = protocol::receive(socket) {
            let done = self.handle(&request, files.pop().map(File::from));
            let _worker_gone = protocol::reply(socket, done.map(|()| Vec::new()));
        }
    }

    fn handle(&mut self, request: &Request, package: Option<File>) -> Result<()> {
        let copy = tempfile::TempPath::try_from_path(self.home.join(COPY))?;
        match request {
            Request::Kernel { version } => {
                check_version(version)?;
                let (names, is_here) = (kernel::names(version), kernel::is_installed(version));
                let package = self.admit(version, package, &copy, &names, is_here)?;
                kernel::install(&self.programs, self.trust.kernel_step.as_deref(), version, package)
            }
            Request::Firecracker { version } => {
                check_version(version)?;
                let is_here = self.shelf.as_ref().is_some_and(|shelf| shelf.has(version));
                let package = self.admit(version, package, &copy, &[], is_here)?;
                let shelf = self.shelf.as_mut().context("this worker runs no Firecracker")?;
                shelf.switch(version, package)
            }
            Request::ConfirmKernel => {
                kernel::confirm(&self.programs, self.trust.kernel_step.as_deref())
            }
        }
    }

    /// Returns the copy if it is trusted. If not, what the host already has will do: mirrors drop old
    /// packages, and that must not stand in the way of a rollback.
    fn admit<'a>(
        &self,
        version: &str,
        package: Option<File>,
        copy: &'a Path,
        names_in_apt: &[String],
        is_here: bool,
    ) -> Result<Option<&'a Path>> {
        let Some(package) = package else {
            ensure!(is_here, "this host does not have {version}; add it with `mayfly kernel add`");
            return Ok(None);
        };
        take_copy(package, copy).context("can't copy the package")?;
        let sum = Sha256::of(File::open(copy)?)?;
        let doubts = match self.vouch(&sum, names_in_apt) {
            Ok(()) => return Ok(Some(copy)),
            Err(_) if is_here => return Ok(None),
            Err(doubts) => doubts.join("; "),
        };
        bail!("this host does not trust the package of {version}, with SHA-256 {sum}: {doubts}")
    }

    /// Fails with what each source of trust had to say.
    fn vouch(&self, sum: &str, names_in_apt: &[String]) -> Result<(), Vec<String>> {
        let listed = self.trust.digests.iter().map(|path| digests::List::read(path)?.require(sum));
        let uses_apt = self.trust.apt && !names_in_apt.is_empty();
        let signed = uses_apt.then_some(names_in_apt).into_iter();
        let mut doubts = Vec::new();
        for verdict in listed.chain(signed.map(|names| apt::require(&self.programs, names, sum))) {
            match verdict {
                Ok(()) => return Ok(()),
                Err(doubt) => doubts.push(format!("{doubt:#}")),
            }
        }
        if doubts.is_empty() {
            doubts.push("its worker has no --trust-digests".into());
        }
        Err(doubts)
    }
}

/// The worker can still write to its own file, so only the copy is hashed and used.
fn take_copy(mut package: File, copy: &Path) -> Result<()> {
    let about = package.metadata()?;
    ensure!(about.is_file(), "it is not a regular file");
    ensure!(about.len() <= MAX_PACKAGE_BYTES, "it is over {} MiB", MAX_PACKAGE_BYTES / MIB);
    package.rewind()?;
    io::copy(&mut package.take(about.len()), &mut File::create(copy)?)?;
    Ok(())
}
