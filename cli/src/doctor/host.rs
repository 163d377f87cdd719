//! All that the checks may know of a host, in a form that tests can make up.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use mayfly_worker::host::{JAIL_ROOT, find_program, firecracker_version, kvm_problem};

pub const RELEASE: &str = "/proc/sys/kernel/osrelease";
const PROGRAMS: [&str; 5] = ["firecracker", "jailer", "qemu-system-x86_64", "mkfs.ext4", "sudo"];

pub struct Host {
    /// The folder that holds `dev`, `proc` and `sys`.
    root: PathBuf,
    pub is_root: bool,
    pub kvm_problem: Option<String>,
    pub programs: BTreeMap<&'static str, PathBuf>,
    /// Firecracker's version, or why it will not do. `None` if it is missing.
    pub firecracker: Option<Result<String, String>>,
    /// The jails' folder or, until it is made, its nearest ancestor, with links resolved.
    pub jail_root: PathBuf,
    pub jail_free_bytes: Option<u64>,
    /// A path that the jailer trusts as root, and that someone else can change.
    pub exposed_path: Option<PathBuf>,
}

pub struct Mount {
    pub point: PathBuf,
    pub kind: String,
    options: Vec<String>,
}

impl Mount {
    /// Parses a line of `mountinfo`, as proc(5) describes it.
    fn parse(line: &str) -> Option<Self> {
        let (mount, filesystem) = line.split_once(" - ")?;
        let mut mount = mount.split(' ').skip(4);
        let mut filesystem = filesystem.split(' ');
        let point = mount.next()?.replace("\\040", " ").into();
        let kind = filesystem.next()?.to_owned();
        let options = mount.next()?.split(',').chain(filesystem.nth(1)?.split(','));
        Some(Self { point, kind, options: options.map(str::to_owned).collect() })
    }

    pub fn has(&self, option: &str) -> bool {
        self.options.iter().any(|ours| ours == option)
    }
}

impl Host {
    pub fn probe() -> Self {
        let programs: BTreeMap<_, _> =
            PROGRAMS.into_iter().filter_map(|name| Some((name, find_program(name)?))).collect();
        let jail_root = Path::new(JAIL_ROOT)
            .ancestors()
            .find_map(|path| path.canonicalize().ok())
            .unwrap_or_else(|| "/".into());
        let trusted = [programs.get("firecracker"), programs.get("jailer"), Some(&jail_root)];
        let exposed_path = trusted.into_iter().flatten().find_map(|path| exposed_part(path));
        Self {
            root: "/".into(),
            is_root: rustix::process::geteuid().is_root(),
            kvm_problem: kvm_problem(),
            firecracker: programs
                .get("firecracker")
                .map(|path| firecracker_version(path).map_err(|error| format!("{error:#}"))),
            jail_free_bytes: rustix::fs::statvfs(&jail_root)
                .ok()
                .map(|disk| disk.f_bavail.saturating_mul(disk.f_frsize)),
            exposed_path,
            jail_root,
            programs,
        }
    }

    fn locate(&self, path: &Path) -> PathBuf {
        self.root.join(path.strip_prefix("/").unwrap_or(path))
    }

    /// A file's trimmed text, or `None` if this kernel or this user has no such file.
    pub fn read(&self, path: impl AsRef<Path>) -> Option<String> {
        Some(fs::read_to_string(self.locate(path.as_ref())).ok()?.trim().to_owned())
    }

    /// The major and minor version.
    pub fn kernel(&self) -> Option<(u32, u32)> {
        let release = self.read(RELEASE)?;
        let mut numbers = release.split(['.', '-']).map_while(|number| number.parse().ok());
        numbers.next().zip(numbers.next())
    }

    /// The names in a folder, sorted.
    pub fn list(&self, folder: &str) -> Vec<String> {
        let entries = fs::read_dir(self.locate(folder.as_ref())).into_iter().flatten().flatten();
        let mut names: Vec<_> = entries.filter_map(|e| e.file_name().into_string().ok()).collect();
        names.sort();
        names
    }

    pub fn mounts(&self) -> Vec<Mount> {
        let table = self.read("/proc/self/mountinfo").unwrap_or_default();
        table.lines().filter_map(Mount::parse).collect()
    }

    /// The mount that provides a cgroup controller, in either version.
    pub fn cgroup_mount(&self, controller: &str) -> Option<Mount> {
        self.mounts().into_iter().find(|mount| match mount.kind.as_str() {
            "cgroup" => mount.has(controller),
            "cgroup2" => self
                .read(mount.point.join("cgroup.controllers"))
                .is_some_and(|names| names.split(' ').any(|name| name == controller)),
            _ => false,
        })
    }
}

/// The first of a path and its ancestors that a user other than root can change.
fn exposed_part(path: &Path) -> Option<PathBuf> {
    let resolved = path.canonicalize().ok()?;
    let exposed = |part: &&Path| {
        fs::metadata(part).is_ok_and(|meta| {
            let group_writes = meta.gid() != 0 && meta.mode() & 0o020 != 0;
            meta.uid() != 0 || group_writes || meta.mode() & 0o002 != 0
        })
    };
    resolved.ancestors().chain(path.ancestors().skip(1)).find(exposed).map(Path::to_owned)
}

#[cfg(test)]
pub mod made_up {
    use super::*;
    use crate::doctor::finding::{Finding, Status};
    use crate::doctor::{needs, production};

    pub const MOUNTS: &str = "/proc/self/mountinfo";
    pub const DISK: &str = "20 1 8:1 / / rw,relatime shared:1 - ext4 /dev/sda1 rw\n";
    pub const CGROUP2: &str =
        "21 20 0:26 / /sys/fs/cgroup rw,nodev,noexec - cgroup2 cgroup2 rw,favordynmods\n";

    const IDEAL: [(&str, &str); 14] = [
        ("/dev/net/tun", ""),
        ("/proc/consoles", "ttyS0    -W- (EC p a)    4:64\n"),
        ("/proc/swaps", "Filename\tType\tSize\tUsed\tPriority\n"),
        ("/proc/sys/kernel/osrelease", "6.12.9-amd64\n"),
        ("/proc/sys/kernel/printk", "1\t4\t1\t7\n"),
        ("/sys/devices/system/cpu/smt/active", "0\n"),
        ("/sys/devices/system/cpu/vulnerabilities/itlb_multihit", "Not affected\n"),
        ("/sys/devices/system/cpu/vulnerabilities/old_microcode", "Not affected\n"),
        ("/sys/devices/system/edac/mc/mc0/dimm0/dimm_edac_mode", "SECDED\n"),
        ("/sys/fs/cgroup/cgroup.controllers", "cpuset cpu io memory pids\n"),
        ("/sys/kernel/mm/ksm/pages_shared", "0\n"),
        ("/sys/kernel/mm/ksm/run", "0\n"),
        ("/sys/module/kvm/parameters/min_timer_period_us", "500\n"),
        ("/sys/module/kvm/parameters/nx_huge_pages", "never\n"),
    ];

    /// Asserts the findings, other than `ok`, on an ideal host once `change` has been made to it.
    #[track_caller]
    pub fn expect(change: impl FnOnce(&mut Host), expected: &[(&str, Status)]) -> Vec<Finding> {
        let root = tempfile::tempdir().unwrap();
        let mut host = Host {
            root: root.path().into(),
            is_root: true,
            kvm_problem: None,
            programs: PROGRAMS.map(|name| (name, Path::new("/usr/bin").join(name))).into(),
            firecracker: Some(Ok("1.18.0".into())),
            jail_root: "/var/lib/mayfly".into(),
            jail_free_bytes: Some(500 << 30),
            exposed_path: None,
        };
        host.write(MOUNTS, &[DISK, CGROUP2].concat());
        for (path, text) in IDEAL {
            host.write(path, text);
        }
        change(&mut host);

        let mut findings = needs::check(&host);
        findings.extend(production::check(&host));
        findings.retain(|finding| finding.status != Status::Ok);
        let found: Vec<_> = findings.iter().map(|found| (found.check, found.status)).collect();
        assert_eq!(found, expected, "{findings:#?}");
        findings
    }

    impl Host {
        pub fn write(&self, path: &str, text: &str) {
            let path = self.locate(path.as_ref());
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }

        pub fn remove(&self, folder: &str) {
            fs::remove_dir_all(self.locate(folder.as_ref())).unwrap();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn a_file_that_anyone_can_write_is_exposed() {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::set_permissions(&file, fs::Permissions::from_mode(0o757)).unwrap();
        assert_eq!(exposed_part(file.path()), file.path().canonicalize().ok());
        assert_eq!(exposed_part("/proc/version".as_ref()), None);
    }
}
