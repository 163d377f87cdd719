//! The root helper. It makes and removes jails for one worker, and ends when that worker does.
//!
//! It has one thread, so it can fork. It never reads a byte that a guest or a user wrote.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space, unshare_unsafe};
use serde::{Deserialize, Serialize};

use super::cgroup::Cgroup;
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
}

/// Serves the socket that is its stdin.
pub fn main(settings: &str) -> Result<()> {
    let settings = serde_json::from_str(settings)?;
    // SAFETY: there is one thread. Detaching lets sudo end, and keeps terminal signals away.
    ensure!(unsafe { libc::daemon(0, 1) } == 0, "can't detach: {}", io::Error::last_os_error());
    // SAFETY: no handler is installed. This has the kernel reap the keepers.
    unsafe { libc::signal(libc::SIGCHLD, libc::SIG_IGN) };
    rustix::process::umask(0o022.into());

    let socket = io::stdin();
    let (helper, vms) = match Helper::set_up(settings) {
        Ok(ready) => ready,
        Err(error) => return protocol::reply(&socket, Err(error)),
    };
    protocol::reply(&socket, Ok(vec![vms]))?;
    while let Ok(Some((request, fds))) = protocol::receive(&socket) {
        let _worker_gone =
            protocol::reply(&socket, helper.handle(request, fds).map(|()| Vec::new()));
    }
    // With no jail to take back, the next worker has no use for any of it.
    if fs::remove_dir(helper.home.join("vms")).is_ok() {
        helper.handle(HelperRequest::Dismantle, Vec::new())?;
    }
    Ok(())
}

impl Helper {
    /// Also returns the folder in which the worker keeps its VMs' files.
    fn set_up(Settings { key, worker_uid, mut program }: Settings) -> Result<(Self, OwnedFd)> {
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

        if let Program::Firecracker { firecracker, jailer } = &mut program {
            // The originals may belong to the worker's user, and root runs the jailer.
            for (path, name) in [(firecracker, "firecracker"), (jailer, "jailer")] {
                let copy = tempfile::NamedTempFile::new_in(&home)?;
                io::copy(&mut File::open(&path)?, &mut copy.as_file())?;
                copy.as_file().set_permissions(Permissions::from_mode(0o755))?;
                *path = home.join(name);
                copy.persist(&path)?;
            }
        }
        let cgroup = Cgroup::parent(&format!("mayfly-{key}"))?;
        let pid_namespace = File::open("/proc/self/ns/pid")?;
        Ok((Self { home, lock, program, cgroup, pid_namespace }, vms.file().try_clone()?.into()))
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
            // SAFETY: the child never returns to drop `lock`, and installs no handler.
            unsafe {
                libc::close(self.lock.as_raw_fd());
                libc::signal(libc::SIGCHLD, libc::SIG_DFL);
            }
            keeper::main(&self.home, &self.program, &cgroup, listener, ending);
        }
        let fork_error = io::Error::last_os_error();
        move_into_link_name_space(self.pid_namespace.as_fd(), Some(LinkNameSpaceType::ProcessID))?;
        ensure!(child > 0, "can't fork: {fork_error}");
        Ok(())
    }
}
