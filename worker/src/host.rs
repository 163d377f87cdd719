//! What this machine offers: KVM, programs, CPUs, memory and disk.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use mayfly_proto::limits::MIB;
use mayfly_proto::types::Resources;
use rustix::fs::Access;

/// Holds a folder for each worker on this machine, with its VMs' disks.
pub const JAIL_ROOT: &str = "/var/lib/mayfly";

/// The Debian package makes it, so that root's `mayfly setup` and `doctor` see what the service sees.
const SYSTEM_CACHE: &str = "/var/cache/mayfly";

/// Earlier releases hang on vsock after a restore, or leak host memory to the guest.
const OLDEST_FIRECRACKER: [u32; 2] = [1, 17];

/// Why KVM can't run a stock guest here, if it can't.
pub fn kvm_problem() -> Option<String> {
    if !Path::new("/dev/kvm").exists() {
        return Some("there is no /dev/kvm".into());
    }
    let assisted = cpu_field("flags").split(' ').any(|flag| flag == "vmx" || flag == "svm");
    (!assisted).then(|| "the CPU offers neither VT-x nor AMD-V".into())
}

/// As `uname -r` prints it.
pub(crate) fn kernel() -> String {
    rustix::system::uname().release().to_string_lossy().into()
}

pub(crate) fn boot_id() -> Result<String> {
    Ok(fs::read_to_string("/proc/sys/kernel/random/boot_id")?.trim().into())
}

/// How many are on a process.
pub(crate) fn seccomp_filters(pid: impl std::fmt::Display) -> Result<u32> {
    let status = fs::read_to_string(format!("/proc/{pid}/status"))?;
    let count = status.lines().find_map(|line| line.strip_prefix("Seccomp_filters:"));
    Ok(count.context("this kernel has no seccomp filters")?.trim().parse()?)
}

/// A snapshot is only good on the same host kernel and kind of CPU.
pub(crate) fn fingerprint() -> String {
    let uname = rustix::system::uname();
    let cpu = ["vendor_id", "cpu family", "model", "stepping", "flags"].map(cpu_field);
    format!("{:?} {:?} {cpu:?}", uname.release(), uname.version())
}

fn cpu_field(name: &str) -> String {
    let info = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let mut fields = info.lines().filter_map(|line| line.split_once(':'));
    fields.find(|(key, _)| key.trim() == name).map_or("", |(_, value)| value.trim()).to_owned()
}

/// Holds kernels, templates and snapshots for this user.
pub fn cache_dir() -> Result<PathBuf> {
    let folder = |name| env::var_os(name).filter(|path| !path.is_empty()).map(PathBuf::from);
    let user_cache = || folder("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
    let is_packaged = rustix::process::geteuid().is_root() && Path::new(SYSTEM_CACHE).is_dir();
    let cache = folder("MAYFLY_CACHE")
        .or(is_packaged.then(|| SYSTEM_CACHE.into()))
        .or_else(|| Some(user_cache()?.join("mayfly")));
    Ok(std::path::absolute(cache.context("there is no home folder; set MAYFLY_CACHE")?)?)
}

/// Looks on PATH, then among the system's tools, then where `mayfly setup` puts downloads.
pub fn find_program(name: &str) -> Option<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    env::split_paths(&path)
        .chain(["/usr/local/sbin", "/usr/sbin", "/sbin"].map(PathBuf::from))
        .chain(cache_dir().map(|cache| cache.join("bin")))
        .map(|folder| folder.join(name))
        .find(|file| file.is_file() && rustix::fs::access(file, Access::EXEC_OK).is_ok())
}

pub(crate) fn require_program(name: &str) -> Result<PathBuf> {
    let found = find_program(name);
    Ok(found
        .with_context(|| format!("{name} is not installed; run `mayfly setup`"))?
        .canonicalize()?)
}

/// The first line that a program prints for `--version`.
pub(crate) fn version_of(program: &Path) -> Result<String> {
    let output = Command::new(program).arg("--version").output();
    let output = output.with_context(|| format!("can't run {}", program.display()))?;
    let text = String::from_utf8_lossy(&output.stdout);
    Ok(text
        .lines()
        .next()
        .with_context(|| format!("{} names no version", program.display()))?
        .into())
}

/// Fails on a release that is too old to be safe.
pub fn firecracker_version(program: &Path) -> Result<String> {
    let version = version_of(program)?;
    let numbers = version.trim_start_matches("Firecracker v").split('.');
    let release: Vec<u32> = numbers.take(2).map_while(|number| number.parse().ok()).collect();
    let [major, minor] = OLDEST_FIRECRACKER;
    ensure!(
        release.as_slice() >= OLDEST_FIRECRACKER.as_slice(),
        "{} is {version:?}, and Mayfly needs Firecracker {major}.{minor} or later",
        program.display()
    );
    Ok(version)
}

/// The machine's CPUs, and four fifths of its memory and of the free disk under `folder`.
pub(crate) fn resources(folder: &Path) -> Result<Resources> {
    let memory = rustix::system::sysinfo();
    let disk = rustix::fs::statvfs(folder)?;
    Ok(Resources {
        cpus: std::thread::available_parallelism()?.get().try_into()?,
        memory_mib: memory.totalram * u64::from(memory.mem_unit) / MIB / 5 * 4,
        disk_mib: disk.f_bavail * disk.f_frsize / MIB / 5 * 4,
    })
}

/// Whether less than a twentieth is free.
pub(crate) fn is_short_of_disk(folder: &Path) -> bool {
    rustix::fs::statvfs(folder).is_ok_and(|disk| disk.f_bavail < disk.f_blocks / 20)
}
