//! From the initramfs to a machine with the template as its root. Runs once, before the snapshot.

use std::ffi::CStr;
use std::fs::{self, File, Permissions};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{PermissionsExt, chroot, symlink};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use mayfly_proto::wire::{GATEWAY, GUEST, LOOPBACK, Routing};
use rustix::mount::{
    MountFlags, MountPropagationFlags, UnmountFlags, mount_bind, mount_move, unmount,
};
use rustix::process::{Resource, Rlimit};
use rustix::system::finit_module;
use rustix::thread::{UnshareFlags, unshare_unsafe};

use crate::{cgroup, layout};

/// Holds the `disk` and `template` mounts. An empty filesystem lies over it, or else whatever walks
/// the whole tree would meet each file twice.
pub const PRIVATE: &str = "/dev/.mayfly";
const OPEN_FILES: u64 = 65_536;

/// Free runs of 64 KiB go back to the host. The kernel's own choice, 2 MiB, misses most of what a
/// busy guest frees.
const REPORTING_ORDER: (&str, &str) =
    ("/sys/module/page_reporting/parameters/page_reporting_order", "4");

const SETTINGS: [(&str, &str); 8] = [
    // A huge allocation then ends as `oom`, like a gradual one, and not as an error in the task.
    ("sys/vm/overcommit_memory", "1"),
    ("sys/kernel/dmesg_restrict", "1"),
    ("sys/kernel/kptr_restrict", "2"),
    // Reports of OOM kills and refused forks would stall the guest on its slow serial port.
    ("sys/kernel/printk", "1"),
    ("sys/fs/protected_symlinks", "1"),
    ("sys/fs/protected_hardlinks", "1"),
    // As in a container, where images expect it.
    ("sys/net/ipv4/ip_unprivileged_port_start", "0"),
    ("self/oom_score_adj", "-1000"),
];

pub fn boot() -> Result<Disk> {
    mount("devtmpfs", "/dev", "devtmpfs", MountFlags::NOSUID, c"")?;
    let balloon = load_modules()?;
    let disk = enter_root()?;
    mount_kernel_filesystems()?;
    layout::repair().context("make room in the image for /etc, /run and /tmp")?;
    for (name, value) in SETTINGS {
        fs::write(Path::new("/proc").join(name), value).with_context(|| format!("set {name}"))?;
    }
    // The agent must answer while a task uses every CPU.
    rustix::process::setpriority_process(None, -10)?;
    let open_files = Rlimit { current: Some(OPEN_FILES), maximum: Some(OPEN_FILES) };
    rustix::process::setrlimit(Resource::Nofile, open_files)?;
    join_network().context("join the network")?;
    cgroup::set_up()?;
    // Only now, since memory that is being reported does not count as available.
    if let Some(balloon) = balloon {
        finit_module(balloon, c"", 0).context("load the balloon")?;
    }
    fs::write(REPORTING_ORDER.0, REPORTING_ORDER.1).context("have free pages reported")?;
    Ok(disk)
}

/// The VM's own filesystem, which holds the root's changes.
pub struct Disk(File);

impl Disk {
    /// Lays a folder of the disk itself over `target`.
    pub fn lend(&self, name: &str, target: &str) -> Result<()> {
        let source = format!("/proc/self/fd/{}/{name}", self.0.as_raw_fd());
        fs::create_dir_all(&source)?;
        fs::create_dir_all(target)?;
        Ok(mount_bind(source, target)?)
    }

    pub async fn flush(&self) -> Result<()> {
        let disk = self.0.try_clone()?;
        // Not every filesystem: one that a frozen process serves would never answer.
        Ok(tokio::task::spawn_blocking(|| rustix::fs::syncfs(disk)).await??)
    }
}

/// Lets this process alone see what is below [`PRIVATE`].
pub fn uncover() -> Result<()> {
    // SAFETY: this affects neither descriptors nor memory.
    unsafe { unshare_unsafe(UnshareFlags::NEWNS) }?;
    let private = MountPropagationFlags::PRIVATE | MountPropagationFlags::REC;
    rustix::mount::mount_change("/", private)?;
    unmount(PRIVATE, UnmountFlags::DETACH).context("reach the VM's disk")
}

/// Loads all but the balloon's driver, which it returns unless that is built in.
fn load_modules() -> Result<Option<File>> {
    let entries = fs::read_dir("/modules")?.map(|entry| Ok(entry?.path()));
    let mut modules = entries.collect::<Result<Vec<_>>>()?;
    modules.sort();
    let mut balloon = None;
    for path in modules {
        let module = File::open(&path)?;
        fs::remove_file(&path)?;
        if path.to_string_lossy().ends_with("virtio_balloon.ko") {
            balloon = Some(module);
            continue;
        }
        match finit_module(module, c"", 0) {
            // A module for a CPU feature that this machine lacks.
            Ok(()) | Err(rustix::io::Errno::NODEV) => {}
            Err(error) => return Err(error).context(format!("load {}", path.display())),
        }
    }
    Ok(balloon)
}

/// Lays the private disk over the shared template, and makes that the root.
fn enter_root() -> Result<Disk> {
    let quiet = MountFlags::NOATIME;
    let [template, disk, proc] = ["template", "disk", "proc"].map(|it| format!("{PRIVATE}/{it}"));
    mount(wait_for("/dev/vda")?, &template, "erofs", quiet | MountFlags::RDONLY, c"")?;
    mount(wait_for("/dev/vdb")?, &disk, "ext4", quiet, c"noinit_itable")?;
    // A user namespace may mount /proc only while one is whole, and a copy covers its boot id.
    mount("proc", &proc, "proc", MountFlags::empty(), c"")?;
    fs::set_permissions(PRIVATE, Permissions::from_mode(0o700))?;
    std::env::set_current_dir(PRIVATE)?;
    fs::create_dir_all("disk/files")?;
    fs::create_dir_all("disk/work")?;
    let layers = c"lowerdir=template,upperdir=disk/files,workdir=disk/work,redirect_dir=on";
    mount("overlay", "/new-root", "overlay", quiet, layers)?;
    let disk = Disk(File::open(disk)?);
    mount("tmpfs", PRIVATE, "tmpfs", MountFlags::NOEXEC, c"mode=700,size=64k")?;
    std::env::set_current_dir("/new-root")?;
    for mount_point in ["dev", "proc", "sys"] {
        layout::clear_unless(mount_point, fs::Metadata::is_dir)?;
        fs::create_dir_all(mount_point)?;
    }
    mount_move("/dev", "dev")?;
    mount_move(".", "/")?;
    chroot(".")?;
    std::env::set_current_dir("/")?;
    Ok(disk)
}

fn mount_kernel_filesystems() -> Result<()> {
    let data = MountFlags::NOSUID | MountFlags::NODEV;
    let inert = data | MountFlags::NOEXEC;
    mount("proc", "/proc", "proc", inert, c"")?;
    mount("sysfs", "/sys", "sysfs", inert, c"")?;
    mount("devpts", "/dev/pts", "devpts", MountFlags::NOSUID, c"gid=5,mode=620,ptmxmode=666")?;
    mount("tmpfs", "/dev/shm", "tmpfs", data, c"mode=1777")?;
    mount("mqueue", "/dev/mqueue", "mqueue", inert, c"")?;
    symlink("/proc/self/fd", "/dev/fd")?;
    for (fd, name) in ["stdin", "stdout", "stderr"].into_iter().enumerate() {
        symlink(format!("/proc/self/fd/{fd}"), format!("/dev/{name}"))?;
    }
    Ok(())
}

fn mount(source: &str, target: &str, kind: &str, flags: MountFlags, options: &CStr) -> Result<()> {
    fs::create_dir_all(target)?;
    rustix::mount::mount(source, target, kind, flags, options)
        .with_context(|| format!("mount {source} on {target}"))
}

/// Devices appear a moment after their driver loads.
fn wait_for(device: &str) -> Result<&str> {
    let mut waits = 0..3000;
    while !Path::new(device).exists() {
        ensure!(waits.next().is_some(), "{device} never appeared");
        std::thread::sleep(Duration::from_millis(10));
    }
    Ok(device)
}

fn join_network() -> Result<()> {
    fs::write("/proc/sys/net/ipv6/conf/eth0/disable_ipv6", "1")?;
    let mut routing = Routing::open()?;
    let link = routing.index_of("eth0")?;
    routing.raise(LOOPBACK, None)?;
    routing.raise(link, None)?;
    routing.assign(link, GUEST)?;
    routing.route_all_to_gateway()?;
    Ok(fs::write("/etc/resolv.conf", format!("nameserver {GATEWAY}\n"))?)
}
