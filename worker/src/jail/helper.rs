//! The root helper. It makes and removes jails for one worker, and ends when that worker does.
//!
//! It has one thread, so it can fork. It never reads a byte that a guest or a user wrote: packages go
//! to its child, the installer.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use rustix::process::{Pid, WaitOptions};
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space, unshare_unsafe};
use serde::{Deserialize, Serialize};

use super::cgroup::Cgroup;
use super::installer::{IN_USE, Installer, Shelf, Trust};
use super::keeper;
use super::protocol::{self, HelperRequest, plain};
use crate::folder::Folder;
use crate::host::JAIL_ROOT;

/// Fixed when the helper starts, so that a worker that is taken over later can't change it.
#[derive(Deserialize, Serialize)]
pub struct Settings {
    pub key: String,
    pub worker_uid: u32,
    pub program: Program,
    pub trust: Trust,
}

#[derive(Clone, Deserialize, Serialize)]
pub enum Program {
    Firecracker { firecracker: PathBuf, jailer: PathBuf },
    Qemu(PathBuf),
}

struct Helper {
    home: PathBuf,
    lock: File,
    program: Program,
    cgroup: Cgroup,
    pid_namespace: File,
    installer: Option<Pid>,
}

/// Serves the socket that is its stdin.
pub fn main(settings: &str) -> Result<()> {
    let settings = serde_json::from_str(settings)?;
    // SAFETY: there is one thread. Detaching lets sudo end, and keeps terminal signals away.
    ensure!(unsafe { libc::daemon(0, 1) } == 0, "can't detach: {}", io::Error::last_os_error());
    ignore_signals(true);
    rustix::process::umask(0o022.into());

    let socket = io::stdin();
    let (helper, for_the_worker) = match Helper::set_up(settings) {
        Ok(ready) => ready,
        Err(error) => return protocol::reply(&socket, Err(error)),
    };
    protocol::reply(&socket, Ok(for_the_worker))?;
    while let Ok(Some((request, fds))) = protocol::receive(&socket) {
        let _worker_gone =
            protocol::reply(&socket, helper.handle(request, fds).map(|()| Vec::new()));
    }
    // The next worker waits for the lock, and so does not see an install half done.
    if let Some(installer) = helper.installer {
        let _reaped_by_the_kernel = rustix::process::waitpid(Some(installer), WaitOptions::empty());
    }
    // With no jail to take back, the next worker has no use for any of it.
    if fs::remove_dir(helper.home.join("vms")).is_ok() {
        helper.handle(HelperRequest::Dismantle, Vec::new())?;
    }
    Ok(())
}

/// Ignoring SIGCHLD has the kernel reap the keepers. systemd sends SIGTERM to all of a service's
/// processes at once, and a worker that is stopping still needs its helper.
fn ignore_signals(ignore: bool) {
    for signal in [libc::SIGCHLD, libc::SIGTERM] {
        // SAFETY: no handler is installed.
        unsafe { libc::signal(signal, if ignore { libc::SIG_IGN } else { libc::SIG_DFL }) };
    }
}

impl Helper {
    /// Also returns the folder in which the worker keeps its VMs' files, and perhaps the installer's socket.
    fn set_up(settings: Settings) -> Result<(Self, Vec<OwnedFd>)> {
        let Settings { key, worker_uid, mut program, trust } = settings;
        trust.check()?;
        let home = Path::new(JAIL_ROOT).join(plain(&key)?);
        // The helper of a killed worker may still be at its last request, or removing this folder.
        let lock = loop {
            fs::create_dir_all(&home).with_context(|| format!("can't make {}", home.display()))?;
            let Ok(lock) = File::open(&home) else { continue };
            lock.lock()?;
            if lock.metadata()?.nlink() > 0 {
                break lock;
            }
        };
        fs::create_dir_all(home.join(keeper::MOUNT_POINT))?;
        let vms = Folder::open(&home.join("vms"))?;
        fchown(vms.file(), Some(worker_uid), None)?;
        // Each jail's own folder is private. Their number is no secret.
        vms.file().set_permissions(Permissions::from_mode(0o755))?;

        let mut shelf = None;
        if let Program::Firecracker { firecracker, jailer } = &mut program {
            shelf = Some(Shelf::open(&home, [firecracker, jailer])?);
            *firecracker = home.join(IN_USE).join("firecracker");
            *jailer = firecracker.with_file_name("jailer");
        }
        let cgroup = Cgroup::parent(&format!("mayfly-{key}"))?;
        let pid_namespace = File::open("/proc/self/ns/pid")?;
        let installer = trust.has_any().then(|| start(Installer::new(trust, &home, shelf)));
        let (installer, socket) = installer.transpose()?.unzip();
        let for_the_worker = [vms.file().try_clone()?.into()].into_iter().chain(socket).collect();
        Ok((Self { home, lock, program, cgroup, pid_namespace, installer }, for_the_worker))
    }

    fn handle(&self, request: HelperRequest, fds: Vec<OwnedFd>) -> Result<()> {
        match request {
            HelperRequest::Make { name } => {
                let [listener, ending] =
                    fds.try_into().map_err(|_| anyhow!("Make takes two files"))?;
                self.make(self.cgroup.child(plain(&name)?), listener, ending.into())
            }
            HelperRequest::Remove { name } => self.cgroup.child(plain(&name)?).remove(),
            HelperRequest::Dismantle => {
                self.cgroup.remove()?;
                Ok(fs::remove_dir_all(&self.home)?)
            }
        }
    }

    fn make(&self, cgroup: Cgroup, listener: OwnedFd, ending: File) -> Result<()> {
        cgroup.create()?;
        // SAFETY: this changes only the namespace that the next child is born into.
        unsafe { unshare_unsafe(UnshareFlags::NEWPID) }?;
        // SAFETY: there is one thread, so the child may do anything.
        let child = unsafe { libc::fork() };
        if child == 0 {
            // SAFETY: the child never returns to drop `lock`.
            unsafe { libc::close(self.lock.as_raw_fd()) };
            ignore_signals(false);
            keeper::main(&self.home, &self.program, &cgroup, listener, ending);
        }
        let fork_error = io::Error::last_os_error();
        move_into_link_name_space(self.pid_namespace.as_fd(), Some(LinkNameSpaceType::ProcessID))?;
        ensure!(child > 0, "can't fork: {fork_error}");
        Ok(())
    }
}

/// Returns the worker's end of its socket.
fn start(installer: Installer) -> Result<(Pid, OwnedFd)> {
    let (ours, theirs) = protocol::socket_pair()?;
    let null = File::open("/dev/null")?;
    // SAFETY: there is one thread, so the child may do anything.
    let child = unsafe { libc::fork() };
    ensure!(child >= 0, "can't fork: {}", io::Error::last_os_error());
    if let Some(child) = Pid::from_raw(child) {
        return Ok((child, theirs));
    }
    drop(theirs);
    ignore_signals(false);
    // Or the helper's socket would stay open when the helper has died.
    if rustix::stdio::dup2_stdin(&null).is_ok() {
        installer.serve(&ours);
    }
    std::process::exit(0)
}
