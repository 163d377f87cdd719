//! Makes this machine ready for a local fleet's workers.

use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Result, ensure};
use mayfly_worker::{host, image};

use super::fleet::Shape;
use crate::terminal;

const SUDO_REFRESH: Duration = Duration::from_secs(60);

/// Does all that may ask for a password or take minutes, while it still has the terminal.
pub async fn prepare_host(shape: &mut Shape) -> Result<()> {
    if shape.workers == 0 {
        return Ok(());
    }
    if let Some(problem) = host::kvm_problem().filter(|_| !shape.emulate) {
        terminal::complain(format_args!(
            "KVM is not usable ({problem}), so VMs are emulated: slower, and no security boundary"
        ));
        shape.emulate = true;
    }
    tokio::task::spawn_blocking(image::prepare).await??;
    if !rustix::process::geteuid().is_root() {
        let sudo =
            tokio::process::Command::new("sudo").arg("true").stdin(Stdio::null()).status().await;
        ensure!(
            sudo.is_ok_and(|status| status.success()),
            "making jails takes root: run this as root, or as a user who may use sudo"
        );
        // A worker that is restarted hours later can't ask for the password.
        std::thread::spawn(|| {
            loop {
                std::thread::sleep(SUDO_REFRESH);
                drop(Command::new("sudo").args(["-n", "true"]).output());
            }
        });
    }
    Ok(())
}
