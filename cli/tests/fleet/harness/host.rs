//! What one fleet's worker holds on this host.

use std::collections::BTreeSet;
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::Fleet;

pub struct Footprint {
    home: PathBuf,
    key: String,
}

impl Footprint {
    pub fn of(fleet: &Fleet) -> Self {
        let home = fs::read_link(fleet.path("worker-1/data/jails")).unwrap();
        Self { key: home.file_name().unwrap().to_str().unwrap().into(), home }
    }

    pub fn jails(&self) -> Vec<PathBuf> {
        folders(&self.home.join("vms"))
    }

    pub fn cgroups(&self) -> Vec<PathBuf> {
        let root = |controller| Path::new("/sys/fs/cgroup").join(controller);
        let own = |controller| root(controller).join(format!("mayfly-{}", self.key));
        ["", "cpu", "memory", "pids"].map(own).iter().flat_map(|own| folders(own)).collect()
    }

    /// A jail has one cgroup in each hierarchy, all of one name.
    pub fn cgroup_count(&self) -> usize {
        self.cgroups().iter().map(|cgroup| cgroup.file_name()).collect::<BTreeSet<_>>().len()
    }

    pub fn processes(&self) -> BTreeSet<i32> {
        let members = |cgroup: PathBuf| fs::read_to_string(cgroup.join("cgroup.procs")).ok();
        let lists: String = self.cgroups().into_iter().filter_map(members).collect();
        // A process of another PID namespace is listed as 0, which `kill` takes for its own group.
        lists.lines().map(|pid| pid.parse().unwrap()).filter(|&pid| pid > 0).collect()
    }

    /// Mounts, which include any namespace that is kept alive without a process.
    pub fn mount_count(&self) -> usize {
        let mounts = fs::read_to_string("/proc/self/mountinfo").unwrap();
        mounts.lines().filter(|mount| mount.contains(&self.key)).count()
    }

    /// Each VMM has a user of its own, so this takes root.
    pub fn signal_vmms(&self, signal: &str) {
        let pids: Vec<_> = self.processes().iter().map(i32::to_string).collect();
        assert!(!pids.is_empty(), "the worker's cgroups hold no process");
        let as_root = if rustix::process::geteuid().is_root() { "" } else { "sudo -n" };
        let script = format!("{as_root} bash -c 'kill -{signal} {}'", pids.join(" "));
        assert!(Command::new("bash").args(["-c", &script]).status().unwrap().success());
    }
}

pub fn is_alive(pid: i32) -> bool {
    let status = fs::read_to_string(format!("/proc/{pid}/status"));
    status.is_ok_and(|status| !status.contains("State:\tZ"))
}

fn folders(parent: &Path) -> Vec<PathBuf> {
    match fs::read_dir(parent) {
        Ok(entries) => {
            let is_folder =
                |entry: &fs::DirEntry| entry.file_type().is_ok_and(|kind| kind.is_dir());
            entries.flatten().filter(is_folder).map(|entry| entry.path()).collect()
        }
        Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
        Err(error) => panic!("can't list {}: {error}", parent.display()),
    }
}
