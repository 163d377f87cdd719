//! A `mayfly dev` fleet that ends with this process.

use std::fs;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use mayfly_client::Config;
use mayfly_proto::types::Isolation;
use mayfly_worker::host;
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use crate::process::{self, Process, names_in, processes_in};

#[derive(Clone, Copy, Default, clap::Args)]
pub struct Driver {
    /// Use QEMU even where KVM is usable
    #[arg(long)]
    emulate: bool,
}

impl Driver {
    pub fn is_emulated(self) -> bool {
        self.emulate || host::kvm_problem().is_some()
    }

    pub fn option(self) -> Option<&'static str> {
        self.is_emulated().then_some("--emulate")
    }

    pub fn name(self) -> &'static str {
        Self::name_of(if self.is_emulated() { Isolation::Emulated } else { Isolation::Firecracker })
    }

    pub fn name_of(isolation: Isolation) -> &'static str {
        if isolation == Isolation::Emulated { "qemu" } else { "firecracker" }
    }
}

pub struct Dev {
    pub config: Config,
    process: Process,
    dir: TempDir,
}

impl Dev {
    pub fn start(driver: Driver, args: &[&str]) -> Result<Self> {
        let dir = crate::scratch()?;
        let mut command = Command::new(crate::mayfly()?);
        command
            .args(["dev", "--lifeline", "--dir"])
            .arg(dir.path())
            .args(args)
            .args(driver.option());
        let mut process = Process::spawn(&mut command)?;
        let env = loop {
            ensure!(process.is_running(), "the fleet did not start");
            match fs::read_to_string(dir.path().join("env")) {
                Ok(env) => break env,
                Err(_) => std::thread::sleep(Duration::from_millis(20)),
            }
        };
        let value =
            |prefix| env.lines().find_map(|line| line.strip_prefix(prefix)).unwrap_or_default();
        let config = Config::new(value("export MAYFLY_URL="), value("export MAYFLY_API_KEY="));
        Ok(Self { config, process, dir })
    }

    /// What the CLI prints, given these space-separated arguments.
    pub fn mayfly(&self, words: &str) -> Result<String> {
        process::mayfly(&self.config, words)
    }

    /// The fleet then starts the node again.
    pub fn kill(&self, node: &str) -> Result<()> {
        let pid = fs::read_to_string(self.dir.path().join(node).join("pid"))?.trim().parse()?;
        Ok(kill_process(Pid::from_raw(pid).context("it has no pid")?, Signal::KILL)?)
    }

    /// A process in a sandbox's jail. Its journal names the jail, and so does the jail's cgroup.
    pub fn jail_process(&self, sandbox: &str) -> Result<u32> {
        let data = self.dir.path().join("worker-1/data");
        let jails = self.jails()?;
        let folder =
            names_in(data.join("sandboxes"))?.into_iter().find(|name| name.contains(sandbox));
        let journal = data
            .join("sandboxes")
            .join(folder.context("the sandbox has no folder")?)
            .join("journal");
        let journal = String::from_utf8_lossy(&fs::read(journal)?).into_owned();
        let jail =
            jails.iter().find(|jail| journal.contains(*jail)).context("the sandbox has no jail")?;
        processes_in(jail)?.first().copied().context("the jail is empty")
    }

    pub fn jails(&self) -> Result<Vec<String>> {
        names_in(self.dir.path().join("worker-1/data/jails/vms"))
    }
}

impl Drop for Dev {
    fn drop(&mut self) {
        self.process.wind_up();
    }
}
