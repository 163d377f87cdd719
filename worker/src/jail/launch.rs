//! How a VMM enters its chroot and loses its rights: Firecracker through its jailer, and QEMU by
//! the same steps taken here.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::symlink;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::io::FdFlags;
use rustix::mount::{self, MountFlags, MountPropagationFlags, UnmountFlags};
use rustix::process::{Gid, Resource, Rlimit, Uid};
use rustix::thread::{self, CapabilitySet, UnshareFlags};
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

use super::helper::Program;
use super::network;
use super::protocol::Access;

const JAILER_ID: &str = "vm";

/// The jailer decides this layout.
pub fn root(base: &Path) -> PathBuf {
    base.join("firecracker").join(JAILER_ID).join("root")
}

pub fn command(program: &Program, base: &Path, uid: u32) -> io::Result<Command> {
    let (mut command, own_root) = match program {
        Program::Firecracker { firecracker, jailer } => {
            let (mut command, uid) = (Command::new(jailer), uid.to_string());
            command.args(["--id", JAILER_ID, "--uid", &uid, "--gid", &uid]);
            command
                .arg("--exec-file")
                .arg(firecracker)
                .arg("--chroot-base-dir")
                .arg(base)
                .arg("--");
            (command, None)
        }
        Program::Qemu(qemu) => {
            let (mut command, tap) = (Command::new(qemu), network::open_tap()?);
            // Its root has no /dev. The keeper starts no other process that could inherit this.
            rustix::io::fcntl_setfd(&tap, FdFlags::empty())?;
            command.arg("-netdev").arg(format!("tap,id=tap,fd={}", tap.as_raw_fd()));
            (command, Some((root(base), tap)))
        }
    };
    let confine = move || {
        // A core dump would hold the guest's memory.
        rustix::process::setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) })?;
        thread::set_no_new_privs(true)?;
        own_root.as_ref().map_or(Ok(()), |(root, _)| {
            enter(root)
                .and_then(|()| become_user(uid))
                .and_then(|()| skip_hole_punching().map_err(io::Error::other))
        })
    };
    // SAFETY: the keeper has one thread, so its child may do anything before it executes.
    unsafe { command.env_clear().pre_exec(confine) };
    Ok(command)
}

/// QEMU is linked dynamically, so its root holds the host's /usr.
fn enter(root: &Path) -> io::Result<()> {
    // SAFETY: this affects neither descriptors nor memory.
    unsafe { thread::unshare_unsafe(UnshareFlags::NEWNS) }?;
    mount::mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?;
    mount::mount_bind_recursive(root, root)?;
    std::env::set_current_dir(root)?;
    fs::create_dir("usr")?;
    mount::mount_bind("/usr", "usr")?;
    restrict_mount(File::open("usr")?, Access::Read)?;
    for name in ["lib", "lib64"] {
        symlink(Path::new("usr").join(name), name)?;
    }
    fs::create_dir("proc")?;
    let inert = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC | MountFlags::RDONLY;
    mount::mount("proc", "proc", "proc", inert, c"subset=pid,hidepid=invisible")?;
    rustix::process::pivot_root(".", ".")?;
    mount::unmount(".", UnmountFlags::DETACH)?;
    std::env::set_current_dir("/")
}

fn become_user(uid: u32) -> io::Result<()> {
    for (_, capability) in CapabilitySet::all().iter_names() {
        thread::remove_capability_from_bounding_set(capability)?;
    }
    thread::set_thread_groups(&[])?;
    thread::set_thread_gid(Gid::from_raw(uid))?;
    Ok(thread::set_thread_uid(Uid::from_raw(uid))?)
}

/// QEMU gives a guest's freed pages back only once it has punched them out of the memory's file, which
/// is sealed. So the call is made to succeed, and do nothing.
fn skip_hole_punching() -> Result<(), seccompiler::Error> {
    let (calls, arch) =
        ([(libc::SYS_fallocate, Vec::new())].into(), std::env::consts::ARCH.try_into()?);
    let filter = SeccompFilter::new(calls, SeccompAction::Allow, SeccompAction::Errno(0), arch)?;
    seccompiler::apply_filter(&BpfProgram::try_from(filter)?)
}

pub fn restrict_mount(mount: impl AsFd, access: Access) -> io::Result<()> {
    let read_only = if access == Access::Read { libc::MOUNT_ATTR_RDONLY } else { 0 };
    let attributes = libc::mount_attr {
        attr_set: libc::MOUNT_ATTR_NOSUID | libc::MOUNT_ATTR_NODEV | read_only,
        attr_clr: 0,
        propagation: libc::MS_PRIVATE,
        userns_fd: 0,
    };
    let (fd, size) = (mount.as_fd().as_raw_fd(), size_of_val(&attributes));
    // SAFETY: the call reads an empty string and `size` bytes of `attributes`, which both outlive it.
    let status = unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            fd,
            c"".as_ptr(),
            libc::AT_EMPTY_PATH,
            &attributes,
            size,
        )
    };
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}
