//! The two VMMs, behind one trait.

mod ending;
mod firecracker;
mod qemu;

use std::sync::Arc;

use anyhow::{Result, bail};
use mayfly_proto::types::{Isolation, Spec};
use tokio::net::UnixStream;

pub use self::firecracker::Release;
use crate::agent::Agent;
use crate::host;
use crate::jail::{FILES, Jail, Program};
use crate::snapshot::Snapshot;

/// The names under which a VMM finds its files. A snapshot records them, so every jail has the same.
pub mod file {
    pub const KERNEL: &str = "kernel";
    pub const INITRAMFS: &str = "initramfs";
    pub const TEMPLATE: &str = "template";
    pub const DISK: &str = "disk";
    pub const MEMORY: &str = "memory";
    pub const STATE: &str = "state";
    /// The disk as it was restored, which the VMM has no use for. It is there to outlive the cache.
    pub const ORIGIN: &str = "origin";
    /// These two are what a running VM is saved to.
    pub const WRITTEN: &str = "written";
    pub const NEW_STATE: &str = "newstate";
}

const AGENT_SOCKET: &str = "agent";
pub const CONTROL_SOCKET: &str = "control";
const DISK_BYTES_PER_SECOND: u64 = 512 << 20;

/// A panic ends the VMM. Huge pages would have a clone copy 2 MiB for each page that it touches.
const KERNEL_ARGS: &str = "console=ttyS0 quiet panic=-1 oops=panic transparent_hugepage=madvise \
    cryptomgr.notests no_timer_check i8042.noaux i8042.nomux i8042.dumbkbd";

#[tonic::async_trait]
pub trait Driver: Send + Sync {
    fn isolation(&self) -> Isolation;
    fn version(&self) -> String;
    /// Of a VMM that a rollout can change.
    fn release(&self) -> Option<Arc<Release>> {
        None
    }
    fn program(&self) -> Program;
    /// The most host memory that a guest of this size can rightly take.
    fn memory_limit_mib(&self, spec: &Spec) -> u64;

    /// Does in a new jail whatever is the same for every VM.
    async fn get_ahead(&self, jail: &Jail) -> Result<()>;
    async fn boot(&self, jail: &Jail, spec: &Spec) -> Result<()>;
    /// Hangs up on the agent, and stops the guest.
    async fn pause(&self, jail: &Jail, agent: Option<Agent>) -> Result<()>;

    /// Fills the shared files of these names. Only pages that the guest has written need be in `memory`.
    async fn save(&self, jail: &Jail, memory: &str, state: &str) -> Result<()>;

    /// Harmless if the guest runs.
    async fn resume(&self, jail: &Jail) -> Result<()>;
    async fn restore(&self, jail: &Jail, spec: &Spec, snapshot: &Snapshot) -> Result<()>;
    /// Opens a byte stream to the agent. It may fail while the guest is still booting.
    async fn dial(&self, jail: &Jail) -> Result<UnixStream>;
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Emulation {
    Never,
    Always,
}

pub fn choose(emulation: Emulation) -> Result<Box<dyn Driver>> {
    Ok(match (emulation, host::kvm_problem()) {
        (Emulation::Always, _) => Box::new(qemu::Qemu::find()?),
        (_, None) => Box::new(firecracker::Firecracker::find()?),
        (Emulation::Never, Some(problem)) => bail!(
            "KVM is not usable, since {problem}; --emulate runs VMs without it, and with no security boundary"
        ),
    })
}

fn in_jail(file: &str) -> String {
    format!("/{FILES}/{file}")
}
