//! `mayfly setup`: what `ops/setup` does for running VMs, by the same scripts, with no checkout.

use std::process::{Command, ExitCode, Stdio};

use anyhow::{Context, Result};
use mayfly_worker::{host, image};

const SCRIPT: &str = concat!(
    include_str!("../../ops/lib/host.sh"),
    include_str!("../../ops/lib/packages.sh"),
    include_str!("../../ops/lib/firecracker.sh"),
    include_str!("setup.sh"),
);

#[derive(clap::Args)]
pub struct Args {
    /// Leave the system's packages alone, and only fill the cache
    #[arg(long)]
    no_packages: bool,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let mut bash = Command::new("bash");
    bash.args(["-c", SCRIPT, "mayfly"]).args(args.no_packages.then_some("--no-packages"));
    bash.env("MAYFLY_CACHE", host::cache_dir()?).stdin(Stdio::null());
    // The script has said why.
    if !bash.status().context("can't run bash")?.success() {
        return Ok(ExitCode::FAILURE);
    }
    image::prepare().map(|_| ExitCode::SUCCESS)
}
