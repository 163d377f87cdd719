//! The versions that a worker runs, and that rollouts change.

use std::io::{self, Read, Write};

use aws_lc_rs::digest::{Context, SHA256};

use crate::limits::{Invalid, MAX_NAME_BYTES, require};
use crate::types::package::Format;
use crate::types::{Package, Part, Revocation, WorkerInfo};

pub const PARTS: [Part; 3] = [Part::GuestKernel, Part::HostKernel, Part::Firecracker];

/// A version becomes a file's name and an argument on a host.
pub fn check_version(version: &str) -> Result<(), Invalid> {
    let is_plain = version.starts_with(|first: char| first.is_ascii_alphanumeric())
        && version.len() <= MAX_NAME_BYTES
        && version.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".+-_~".contains(&byte));
    require(is_plain, || {
        format!("{version:.64?} is not a version; write it as `mayfly kernel list` does")
    })
}

/// The digest by which makers name their packages.
pub struct Sha256(Context);

impl Default for Sha256 {
    fn default() -> Self {
        Self(Context::new(&SHA256))
    }
}

impl Sha256 {
    /// In hex, like [`Self::finish`].
    pub fn of(mut bytes: impl Read) -> io::Result<String> {
        let mut sum = Self::default();
        io::copy(&mut bytes, &mut sum)?;
        Ok(sum.finish())
    }

    pub fn finish(self) -> String {
        hex::encode(self.0.finish())
    }
}

impl Write for Sha256 {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.update(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Part {
    pub fn name(self) -> &'static str {
        match self {
            Self::GuestKernel => "guest kernel",
            Self::HostKernel => "host kernel",
            Self::Firecracker => "Firecracker",
        }
    }

    /// Whether a worker must be empty to change it. Saved memory then no longer fits that worker.
    pub fn needs_drain(self) -> bool {
        self != Self::GuestKernel
    }
}

impl Package {
    pub fn provides(&self, part: Part) -> bool {
        match self.format() {
            Format::Deb => part != Part::Firecracker,
            Format::KernelTar => part == Part::GuestKernel,
            Format::Firecracker => part == Part::Firecracker,
        }
    }
}

impl WorkerInfo {
    /// Empty if it has no such part, or does not say.
    pub fn version_of(&self, part: Part) -> &str {
        match part {
            Part::GuestKernel => &self.kernel,
            Part::HostKernel => &self.host_kernel,
            Part::Firecracker => self.vmm_version.strip_prefix("Firecracker ").unwrap_or_default(),
        }
    }
}

impl Revocation {
    pub fn covers(&self, part: Part, version: &str) -> bool {
        self.version == version && self.parts.contains(&part.into())
    }

    /// Whether it covers a VM of this guest kernel on this worker.
    pub fn covers_vm(&self, kernel: &str, worker: &WorkerInfo) -> bool {
        let version =
            |part: Part| if part.needs_drain() { worker.version_of(part) } else { kernel };
        PARTS.into_iter().any(|part| self.covers(part, version(part)))
    }

    /// For the callers whose work it stops or reboots.
    pub fn explanation(&self) -> String {
        format!("{} has been revoked ({})", self.version, self.reason)
    }
}
