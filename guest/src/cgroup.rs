//! One cgroup for each command, so that its limits and its end reach every process that it forks.
//!
//! They share one parent, which the VM sees as the root of all cgroups. So whatever Docker makes
//! beside them is frozen with them, and shares their memory limit.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use mayfly_proto::limits::{MIB, PROCESSES};
use rustix::mount::{MountFlags, UnmountFlags};
use rustix::thread::{UnshareFlags, unshare_unsafe};

use crate::metrics::counter;

const ROOT: &str = "/sys/fs/cgroup";
/// Kept from commands, so that the agent and the kernel can still work when they use the rest.
const RESERVED_MEMORY: u64 = 12 * MIB;
/// A process that outlasts this is stuck in the kernel, and runs no more code of its own.
const PATIENCE: Duration = Duration::from_secs(5);

pub fn set_up() -> Result<()> {
    let inert = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    let mount = || rustix::mount::mount("cgroup2", ROOT, "cgroup2", inert, c"favordynmods");
    mount()?;
    let (root, commands) = (Path::new(ROOT), Path::new(ROOT).join("commands"));
    fs::write(root.join("cgroup.subtree_control"), "+cpu +cpuset +io +memory +pids")?;
    fs::create_dir(&commands)?;
    // A namespace starts where its maker is. The agent itself stays outside.
    fs::write(commands.join("cgroup.procs"), "0")?;
    // SAFETY: this affects neither descriptors nor memory.
    unsafe { unshare_unsafe(UnshareFlags::NEWCGROUP) }?;
    fs::write(root.join("cgroup.procs"), "0")?;
    rustix::mount::unmount(ROOT, UnmountFlags::DETACH)?;
    mount()?;

    fs::write(root.join("cgroup.subtree_control"), "+cpu +memory +pids")?;
    let available_kib = counter(&fs::read_to_string("/proc/meminfo")?, "MemAvailable:");
    let available = available_kib.context("/proc/meminfo has no MemAvailable")? << 10;
    let limit = available.saturating_sub(RESERVED_MEMORY);
    Ok(fs::write(root.join("memory.max"), limit.to_string())?)
}

/// Of all commands together.
pub fn memory_limit() -> Result<u64> {
    Ok(fs::read_to_string(Path::new(ROOT).join("memory.max"))?.trim().parse()?)
}

pub async fn freeze_all() -> Result<()> {
    fs::write(Path::new(ROOT).join("cgroup.freeze"), "1")?;
    wait_until(Path::new(ROOT), "frozen 1").await
}

pub fn thaw_all() -> Result<()> {
    Ok(fs::write(Path::new(ROOT).join("cgroup.freeze"), "0")?)
}

pub fn count_processes() -> usize {
    let (mut count, mut cgroups) = (0, vec![PathBuf::from(ROOT)]);
    // Any of them may vanish meanwhile.
    while let Some(cgroup) = cgroups.pop() {
        count += fs::read_to_string(cgroup.join("cgroup.procs")).map_or(0, |it| it.lines().count());
        let entries = fs::read_dir(cgroup).into_iter().flatten().flatten();
        let children = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        cgroups.extend(children.map(|entry| entry.path()));
    }
    count
}

async fn wait_until(cgroup: &Path, event: &str) -> Result<()> {
    let began = Instant::now();
    while !fs::read_to_string(cgroup.join("cgroup.events"))?.contains(event)
        && began.elapsed() < PATIENCE
    {
        tokio::time::sleep(began.elapsed() / 4).await;
    }
    Ok(())
}

pub struct Cgroup(PathBuf);

impl Cgroup {
    pub fn create() -> Result<Self> {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let number = NEXT.fetch_add(1, Ordering::Relaxed);
        let path = Path::new(ROOT).join(format!("command-{number}"));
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

    pub async fn emptied(&self) -> Result<()> {
        wait_until(&self.0, "populated 0").await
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
