//! A jail's share of CPU, memory and processes, on either version of cgroups.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use mayfly_proto::limits::MIB;
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

use super::protocol::{Limits, Share};

const ROOT: &str = "/sys/fs/cgroup";
const CONTROLLERS: [&str; 3] = ["cpu", "memory", "pids"];
const PERIOD_US: u64 = 100_000;
/// Beyond one for each vCPU.
const VMM_THREADS: u64 = 256;

pub struct Cgroup {
    unified: bool,
    name: PathBuf,
}

impl Cgroup {
    /// Makes the cgroup that holds all of one worker's jails.
    pub fn parent(name: &str) -> Result<Self> {
        let unified = Path::new(ROOT).join("cgroup.controllers").exists();
        let parent = Self { unified, name: name.into() };
        parent.create()?;
        if unified {
            for level in [Self { unified, name: PathBuf::new() }, parent.child("")] {
                level.set("cgroup.subtree_control", "+cpu +memory +pids")?;
            }
        }
        Ok(parent)
    }

    pub fn child(&self, name: &str) -> Self {
        Self { unified: self.unified, name: self.name.join(name) }
    }

    fn folder(&self, controller: &str) -> PathBuf {
        Path::new(ROOT).join(if self.unified { "" } else { controller }).join(&self.name)
    }

    fn folders(&self) -> impl Iterator<Item = PathBuf> {
        let hierarchies = if self.unified { 1 } else { CONTROLLERS.len() };
        CONTROLLERS[..hierarchies].iter().map(|controller| self.folder(controller))
    }

    /// A setting's name starts with its controller.
    fn file(&self, setting: &str) -> PathBuf {
        self.folder(setting.split('.').next().unwrap_or_default()).join(setting)
    }

    fn set(&self, setting: &str, value: impl ToString) -> Result<()> {
        let file = self.file(setting);
        fs::write(&file, value.to_string()).with_context(|| format!("can't set {}", file.display()))
    }

    pub fn create(&self) -> Result<()> {
        self.folders().try_for_each(|folder| {
            fs::create_dir_all(&folder).with_context(|| format!("can't make {}", folder.display()))
        })
    }

    pub fn enter(&self) -> Result<()> {
        Ok(self.folders().try_for_each(|folder| fs::write(folder.join("cgroup.procs"), "0"))?)
    }

    pub fn limit(&self, limits: Limits) -> Result<()> {
        let memory = limits.memory_mib.saturating_mul(MIB);
        self.set("pids.max", u64::from(limits.cpus) + VMM_THREADS)?;
        self.share_cpus(limits.cpus, limits.share)?;
        if self.unified {
            self.set("memory.max", memory)?;
            if self.file("memory.swap.max").exists() {
                self.set("memory.swap.max", 0)?;
            }
            Ok(())
        } else {
            self.set("memory.limit_in_bytes", memory)?;
            self.set("memory.swappiness", 0)
        }
    }

    pub fn share_cpus(&self, cpus: u32, share: Share) -> Result<()> {
        let cpus = u64::from(cpus);
        // The VMM's own threads get half a CPU, so that a busy guest is not throttled for its I/O.
        let full_us = cpus * PERIOD_US + PERIOD_US / 2;
        let (quota_us, quarters) = match share {
            Share::Full => (full_us, 4 * cpus),
            Share::Background => (full_us, 1),
            Share::Trickle => (PERIOD_US / 10, 4),
        };
        if self.unified {
            self.set("cpu.max", format!("{quota_us} {PERIOD_US}"))?;
            self.set("cpu.weight", quarters * 25)
        } else {
            self.set("cpu.cfs_quota_us", quota_us)?;
            self.set("cpu.shares", quarters * 256)
        }
    }

    pub fn overran_memory(&self) -> bool {
        let counted = |setting: &str, counter: &str| {
            let table = fs::read_to_string(self.file(setting)).unwrap_or_default();
            table.lines().filter_map(|line| line.strip_prefix(counter)).any(|count| count != "0")
        };
        if self.unified {
            counted("memory.events", "oom ")
        } else {
            counted("memory.oom_control", "oom_kill ") && counted("memory.failcnt", "")
        }
    }

    /// Kills its members, and fails if they have not died yet.
    pub fn remove(&self) -> Result<()> {
        let members = || -> Vec<Pid> {
            let list =
                fs::read_to_string(self.folder("cpu").join("cgroup.procs")).unwrap_or_default();
            list.lines().filter_map(|pid| Pid::from_raw(pid.parse().ok()?)).collect()
        };
        for pid in members() {
            // Looking again, with the process pinned, rules out one that has taken over the pid.
            if let Ok(process) = pidfd_open(pid, PidfdFlags::empty())
                && members().contains(&pid)
            {
                let _already_dead = pidfd_send_signal(process, Signal::KILL);
            }
        }
        self.folders().try_for_each(|folder| match fs::remove_dir(&folder) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            removed => removed.with_context(|| format!("can't remove {}", folder.display())),
        })
    }
}
