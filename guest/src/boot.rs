//! From the initramfs to a machine with the template as its root. Runs once, before the snapshot.

use std::ffi::CStr;
use std::fs::{self, File};
use std::os::unix::fs::{chroot, symlink};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use mayfly_proto::wire::{GATEWAY, GUEST, LOOPBACK, Routing};
use rustix::mount::{MountFlags, mount_move};
use rustix::process::{Resource, Rlimit};

use crate::cgroup;

const OPEN_FILES: u64 = 65_536;

const SETTINGS: [(&str, &str); 7] = [
    // A huge allocation then ends as `oom`, like a gradual one, and not as an error in the task.
    ("sys/vm/overcommit_memory", "1"),
    ("sys/kernel/dmesg_restrict", "1"),
    ("sys/kernel/kptr_restrict", "2"),
    // Reports of OOM kills and refused forks would stall the guest on its slow serial port.
    ("sys/kernel/printk", "1"),
    ("sys/fs/protected_symlinks", "1"),
    ("sys/fs/protected_hardlinks", "1"),
    ("self/oom_score_adj", "-1000"),
];

pub fn boot() -> Result<()> {
    mount("devtmpfs", "/dev", "devtmpfs", MountFlags::NOSUID, c"")?;
    load_modules()?;
    enter_root()?;
    mount_kernel_filesystems()?;
    for (name, value) in SETTINGS {
        fs::write(Path::new("/proc").join(name), value).with_context(|| format!("set {name}"))?;
    }
    // The agent must answer while a task uses every CPU.
    rustix::process::setpriority_process(None, -10)?;
    let open_files = Rlimit { current: Some(OPEN_FILES), maximum: Some(OPEN_FILES) };
    rustix::process::setrlimit(Resource::Nofile, open_files)?;
    join_network().context("join the network")?;
    cgroup::set_up()
}

fn load_modules() -> Result<()> {
    let entries = fs::read_dir("/modules")?.map(|entry| Ok(entry?.path()));
    let mut modules = entries.collect::<Result<Vec<_>>>()?;
    modules.sort();
    for path in modules {
        match rustix::system::finit_module(File::open(&path)?, c"", 0) {
            // A module for a CPU feature that this machine lacks.
            Ok(()) | Err(rustix::io::Errno::NODEV) => fs::remove_file(path)?,
            Err(error) => return Err(error).context(format!("load {}", path.display())),
        }
    }
    Ok(())
}

/// Lays the private disk over the shared template, and makes that the root.
fn enter_root() -> Result<()> {
    let quiet = MountFlags::NOATIME;
    mount(wait_for("/dev/vda")?, "/template", "erofs", quiet | MountFlags::RDONLY, c"")?;
    mount(wait_for("/dev/vdb")?, "/disk", "ext4", quiet, c"noinit_itable")?;
    fs::create_dir_all("/disk/files")?;
    fs::create_dir_all("/disk/work")?;
    let layers = c"lowerdir=/template,upperdir=/disk/files,workdir=/disk/work,redirect_dir=on";
    mount("overlay", "/new-root", "overlay", quiet, layers)?;
    std::env::set_current_dir("/new-root")?;
    mount_move("/dev", "dev")?;
    mount_move(".", "/")?;
    chroot(".")?;
    Ok(std::env::set_current_dir("/")?)
}

fn mount_kernel_filesystems() -> Result<()> {
    let data = MountFlags::NOSUID | MountFlags::NODEV;
    let inert = data | MountFlags::NOEXEC;
    mount("proc", "/proc", "proc", inert, c"")?;
    mount("sysfs", "/sys", "sysfs", inert, c"")?;
    mount("cgroup2", "/sys/fs/cgroup", "cgroup2", inert, c"favordynmods")?;
    mount("devpts", "/dev/pts", "devpts", MountFlags::NOSUID, c"gid=5,mode=620,ptmxmode=666")?;
    mount("tmpfs", "/dev/shm", "tmpfs", data, c"mode=1777")?;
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
    let _may_be_a_link = fs::remove_file("/etc/resolv.conf");
    Ok(fs::write("/etc/resolv.conf", format!("nameserver {GATEWAY}\n"))?)
}
