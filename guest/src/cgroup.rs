//! One cgroup for each command, so that its limits and its end reach every process that it forks.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::{Context, Result};
use mayfly_proto::limits::{MIB, PROCESSES};

const ROOT: &str = "/sys/fs/cgroup";
const COMMANDS: &str = "/sys/fs/cgroup/commands";
/// Kept from commands, so that the agent and the kernel can still work when they use the rest.
const RESERVED_MEMORY: u64 = 12 * MIB;

pub fn set_up() -> Result<()> {
    fs::write(Path::new(ROOT).join("cgroup.subtree_control"), "+cpu +memory +pids")?;
    fs::create_dir(COMMANDS)?;
    let commands = Path::new(COMMANDS);
    fs::write(commands.join("cgroup.subtree_control"), "+cpu +memory +pids")?;
    let available_kib = counter(&fs::read_to_string("/proc/meminfo")?, "MemAvailable:");
    let available = available_kib.context("/proc/meminfo has no MemAvailable")? << 10;
    let limit = available.saturating_sub(RESERVED_MEMORY);
    Ok(fs::write(commands.join("memory.max"), limit.to_string())?)
}

fn counter(table: &str, name: &str) -> Option<u64> {
    table.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok())
}

pub struct Cgroup(PathBuf);

impl Cgroup {
    pub fn create() -> Result<Self> {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let path = Path::new(COMMANDS).join(NEXT.fetch_add(1, Ordering::Relaxed).to_string());
        fs::create_dir(&path)?;
        let cgroup = Self(path);
        // A parent that outlived its killed child would report some other failure than `oom`.
        fs::write(cgroup.0.join("memory.oom.group"), "1")?;
        cgroup.limit_processes(PROCESSES.default)?;
        Ok(cgroup)
    }

    pub fn members_file(&self) -> PathBuf {
        self.0.join("cgroup.procs")
    }

    pub fn limit_processes(&self, most: u32) -> Result<()> {
        Ok(fs::write(self.0.join("pids.max"), most.to_string())?)
    }

    pub fn kill(&self) -> Result<()> {
        Ok(fs::write(self.0.join("cgroup.kill"), "1")?)
    }

    pub fn ran_out_of_memory(&self) -> Result<bool> {
        let events = fs::read_to_string(self.0.join("memory.events"))?;
        Ok(counter(&events, "oom_kill ").is_some_and(|kills| kills > 0))
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        let path = std::mem::take(&mut self.0);
        tokio::spawn(async move {
            // Not at once: the command's result goes out first. Background children keep it busy.
            let mut wait = Duration::from_millis(200);
            loop {
                tokio::time::sleep(wait).await;
                if rustix::fs::rmdir(&path) != Err(rustix::io::Errno::BUSY) {
                    break;
                }
                wait = (wait * 2).min(Duration::from_secs(60));
            }
        });
    }
}
