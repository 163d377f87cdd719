//! Builds templates from OCI images and Dockerfiles, through the public API.
//!
//! ```text
//! a Dockerfile and its context ─┬─► Recipe ─► Builder::build ─► Builder::publish
//! an image ─────────────────────┘             layers, and       a trial in a VM,
//!                                             steps in VMs      and then the name
//! ```
//!
//! It also reads the kernels that rollouts install. Nothing of an image runs on this machine, or is unpacked onto its disk.

mod build;
mod context;
pub mod dockerfile;
mod oci;
mod package;
pub mod recipe;
mod section;

pub use build::{Builder, Failed, Options, Progress};
pub use oci::{Delegated, Guard, Image, Location, Login, Reference};
pub use package::LocalPackage;

/// Makes a file with no name, on a disk that has room for a layer.
pub type Scratch = fn() -> anyhow::Result<std::fs::File>;

/// Not /tmp, which is often held in memory.
pub fn scratch_folder() -> std::ffi::OsString {
    std::env::var_os("TMPDIR").unwrap_or("/var/tmp".into())
}

async fn off_thread<T: Send + 'static>(
    work: impl FnOnce() -> anyhow::Result<T> + Send + 'static,
) -> anyhow::Result<T> {
    tokio::task::spawn_blocking(work).await?
}
