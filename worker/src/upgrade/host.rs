//! Asks root to change the host kernel or Firecracker. Root decides for itself what it trusts.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use mayfly_proto::types::Part;

use crate::blocking;
use crate::jail::Jails;
use crate::jail::installer::{Request, Trust};
use crate::vmm::{Driver, Release};

#[derive(Clone)]
pub struct Installer {
    jails: Arc<Jails>,
    parts: Vec<Part>,
    /// Missing on an emulated worker.
    firecracker: Option<Arc<Release>>,
}

impl Installer {
    /// From here on, the driver's version is that of the Firecracker which root has chosen.
    pub fn new(jails: &Arc<Jails>, driver: &dyn Driver, trust: &Trust) -> Result<Self> {
        let firecracker = driver.release();
        let allowed = [
            (Part::HostKernel, trust.has_any()),
            (Part::Firecracker, trust.digests.is_some() && firecracker.is_some()),
        ];
        let parts = allowed.into_iter().filter_map(|(part, is_allowed)| is_allowed.then_some(part));
        let installer = Self { jails: Arc::clone(jails), parts: parts.collect(), firecracker };
        installer.read_release().with_context(|| {
            let kept = jails.home.display();
            format!(
                "to use the Firecracker on PATH, delete {kept}.firecracker; a rollout's is unfit"
            )
        })?;
        Ok(installer)
    }

    /// Those that need a drain, and that this worker's configuration lets a rollout change.
    pub fn parts(&self) -> Vec<Part> {
        self.parts.clone()
    }

    /// For a host kernel, this returns once the reboot has been asked for. For Firecracker, it returns
    /// once new jails get the new programs. It runs to its end even if it is dropped.
    ///
    /// With no package, the host must still have the version.
    pub async fn install(&self, part: Part, version: &str, package: Option<File>) -> Result<()> {
        let request = match part {
            Part::HostKernel => Request::Kernel { version: version.into() },
            Part::Firecracker => Request::Firecracker { version: version.into() },
            Part::GuestKernel => return Err(anyhow!("a guest kernel is not installed on a host")),
        };
        let installer = self.clone();
        blocking(move || {
            let files: Vec<BorrowedFd> = package.iter().map(AsFd::as_fd).collect();
            installer.jails.ask_installer(&request, &files)?;
            if part == Part::Firecracker { installer.read_release() } else { Ok(()) }
        })
        .await
    }

    /// For a part that has passed the gate. Until then, a new host kernel lasts for one boot.
    pub async fn confirm(&self, part: Part) -> Result<()> {
        if part != Part::HostKernel {
            return Ok(());
        }
        let jails = Arc::clone(&self.jails);
        let confirmed = blocking(move || jails.ask_installer(&Request::ConfirmKernel, &[])).await;
        confirmed.context("the kernel runs, but can't be made the host's default")
    }

    fn read_release(&self) -> Result<()> {
        let read = |release: &Arc<Release>| release.read(&self.jails.firecracker());
        self.firecracker.as_ref().map_or(Ok(()), read)
    }
}
