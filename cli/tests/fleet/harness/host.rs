//! What one fleet's worker holds on this host.

use std::collections::BTreeSet;
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::Fleet;

pub struct Footprint {
    data: PathBuf,
    pub home: PathBuf,
    key: String,
}

impl Footprint {
    pub fn of(fleet: &Fleet) -> Self {
        let data = fleet.path("worker-1/data");
        let home = fs::read_link(data.join("jails")).unwrap();
        Self { key: home.file_name().unwrap().to_str().unwrap().into(), data, home }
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

    /// The VMM that runs a sandbox.
    pub fn vmm(&self, sandbox: &str) -> i32 {
        let journals = files_holding(sandbox, &["--include=journal"], &[&self.data, &self.home]);
        let journal = fs::read(journals.first().expect("a journal")).unwrap();
        let is_named = |cgroup: &PathBuf| {
            String::from_utf8_lossy(&journal)
                .contains(cgroup.file_name().unwrap().to_str().unwrap())
        };
        let cgroup = self.cgroups().into_iter().find(is_named).expect("the journal names a jail");
        let members = fs::read_to_string(cgroup.join("cgroup.procs")).unwrap();
        let is_vmm = |pid: &&str| {
            let name = fs::read_to_string(format!("/proc/{pid}/comm")).unwrap_or_default();
            name.starts_with("qemu") || name.starts_with("firecracker")
        };
        members.lines().find(is_vmm).expect("a VMM").parse().unwrap()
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

/// `options` are grep's, which skips a sparse file's holes.
pub fn files_holding(text: &str, options: &[&str], below: &[&Path]) -> Vec<PathBuf> {
    let mut grep = Command::new("grep");
    grep.env("LC_ALL", "C").args(["-rlsF", "--devices=skip", "-e", text]).args(options).args(below);
    String::from_utf8(grep.output().unwrap().stdout).unwrap().lines().map(Into::into).collect()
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
