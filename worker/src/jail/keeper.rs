//! The keeper: PID 1 of one jail, and the parent of its VMM.
//!
//! It owns the jail's namespaces and mounts, which vanish when it dies. It outlives the worker, so
//! a restarted worker can ask it for the VMM's sockets, or read how the VMM ended.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};

use anyhow::{Context, Result, ensure};
use mayfly_proto::limits::MIB;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{Mode, OFlags};
use rustix::mount::{self, MountFlags, MountPropagationFlags, MoveMountFlags, OpenTreeFlags};
use rustix::net::SocketFlags;
use rustix::process::{
    Pid, PidfdFlags, Resource, Rlimit, Signal, WaitId, WaitIdOptions, pidfd_open,
};
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space, unshare_unsafe};

use super::cgroup::Cgroup;
use super::helper::Program;
use super::launch;
use super::network::Network;
use super::protocol::{self, Access, Ending, FILES, KeeperRequest, Limits, SOCKETS, plain};
use crate::folder::path_of;
use crate::vmm::file::MEMORY;

/// In the helper's home. Each keeper mounts a filesystem of its own there.
pub const MOUNT_POINT: &str = "chroot";
/// A VMM runs as this plus its keeper's pid, which no other live jail on the machine has.
const FIRST_UID: u32 = super::WORKER_UID + 1;
const TAIL_BYTES: usize = 16 << 10;

struct Keeper<'a> {
    program: &'a Program,
    cgroup: &'a Cgroup,
    uid: u32,
    base: PathBuf,
    files: File,
    sockets: File,
    host_mounts: File,
    own_mounts: File,
    network: Network,
    vmm: Option<Child>,
    /// The guest's memory, if that is not among the shared files.
    memory: Option<OwnedFd>,
}

pub fn main(
    home: &Path,
    program: &Program,
    cgroup: &Cgroup,
    listener: OwnedFd,
    mut report: File,
) -> ! {
    let ending = Keeper::set_up(home, program, cgroup).and_then(|keeper| keeper.keep(&listener));
    let ending = ending.unwrap_or_else(|error| Ending {
        complaint: format!("the jail failed: {error:#}"),
        ..Ending::default()
    });
    let reported = serde_json::to_vec(&ending).is_ok_and(|json| report.write_all(&json).is_ok());
    std::process::exit((!reported).into())
}

impl<'a> Keeper<'a> {
    fn set_up(home: &Path, program: &'a Program, cgroup: &'a Cgroup) -> Result<Self> {
        cgroup.enter()?;
        let null = File::options().read(true).write(true).open("/dev/null")?;
        rustix::stdio::dup2_stdin(&null)?;
        rustix::stdio::dup2_stdout(&null)?;
        rustix::stdio::dup2_stderr(&null)?;
        // This /proc is still the host's.
        let outer_pid: u32 = fs::read_link("/proc/self")?.to_string_lossy().parse()?;

        let host_mounts = File::open("/proc/self/ns/mnt")?;
        let own = UnshareFlags::NEWNS
            | UnshareFlags::NEWNET
            | UnshareFlags::NEWIPC
            | UnshareFlags::NEWUTS;
        // SAFETY: none of these affects descriptors or memory.
        unsafe { unshare_unsafe(own) }?;
        mount::mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?;
        let base = home.join(MOUNT_POINT);
        // Small, so that a VMM that has been taken over can fill nothing.
        mount::mount(
            "jail",
            &base,
            "tmpfs",
            MountFlags::NOSUID,
            c"size=32m,nr_inodes=128,mode=755",
        )?;
        // Files that are shared later must reach a VMM that is already inside.
        mount::mount_change(&base, MountPropagationFlags::SHARED)?;

        let root = launch::root(&base);
        // The worker can climb from the sockets to every folder here, so only root may write to them.
        fs::create_dir_all(root.join(FILES))?;
        // The worker, which has another uid, must be able to use the sockets that the VMM makes.
        rustix::process::umask(Mode::empty());
        fs::create_dir(root.join(SOCKETS))?;
        Ok(Self {
            program,
            cgroup,
            uid: FIRST_UID + outer_pid,
            files: File::open(root.join(FILES))?,
            sockets: File::open(root.join(SOCKETS))?,
            base,
            host_mounts,
            own_mounts: File::open("/proc/self/ns/mnt")?,
            network: Network::set_up(FIRST_UID + outer_pid)?,
            vmm: None,
            memory: None,
        })
    }

    /// Answers the worker, and gathers what the VMM prints, until the VMM has ended.
    fn keep(mut self, listener: &OwnedFd) -> Result<Ending> {
        let mut vmm = loop {
            self.answer(listener)?;
            if let Some(vmm) = &mut self.vmm {
                break [Tail::of(vmm.stdout.take()), Tail::of(vmm.stderr.take())];
            }
        };
        while vmm.iter().any(|tail| tail.pipe.is_some()) {
            let pipes = vmm.iter().filter_map(|tail| tail.pipe.as_ref()).map(AsFd::as_fd);
            let fds = [listener.as_fd()].into_iter().chain(pipes);
            let mut waits: Vec<_> =
                fds.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
            rustix::io::retry_on_intr(|| poll(&mut waits, None))?;
            let ready: Vec<_> = waits.iter().map(|wait| !wait.revents().is_empty()).collect();
            if ready[0] {
                self.answer(listener)?;
            }
            let open = vmm.iter_mut().filter(|tail| tail.pipe.is_some());
            open.zip(&ready[1..]).filter(|(_, ready)| **ready).for_each(|(tail, _)| tail.read());
        }
        let status = self.vmm.take().context("no VMM")?.wait()?;
        let [console, complaint] =
            vmm.map(|tail| String::from_utf8_lossy(&tail.bytes).into_owned());
        let overran_memory = self.cgroup.overran_memory();
        Ok(Ending {
            code: status.code(),
            signal: status.signal(),
            overran_memory,
            console,
            complaint,
        })
    }

    fn answer(&mut self, listener: &OwnedFd) -> Result<()> {
        let socket = rustix::net::accept_with(listener, SocketFlags::CLOEXEC)?;
        if let Ok(Some((request, fds))) = protocol::receive(&socket) {
            let _worker_gone = protocol::reply(&socket, self.handle(request, fds));
        }
        Ok(())
    }

    fn handle(&mut self, request: KeeperRequest, mut fds: Vec<OwnedFd>) -> Result<Vec<OwnedFd>> {
        match request {
            KeeperRequest::Open => {
                let keeper = pidfd_open(rustix::process::getpid(), PidfdFlags::empty())?;
                return Ok(vec![self.sockets.try_clone()?.into(), keeper]);
            }
            KeeperRequest::Files => return Ok(vec![self.files.try_clone()?.into()]),
            KeeperRequest::Listen => return self.network.open_sockets(),
            KeeperRequest::Inspect { freeze } => return self.inspect(freeze),
            KeeperRequest::Share { cpus, share } => self.cgroup.share_cpus(cpus, share)?,
            KeeperRequest::Kill => self.vmm.as_mut().context("no VMM")?.kill()?,
            KeeperRequest::Furnish { files, limits } => {
                for ((name, access), file) in files.iter().zip(&fds) {
                    self.share(plain(name)?, file, *access)
                        .with_context(|| format!("can't share {name}"))?;
                }
                limits.map_or(Ok(()), |limits| self.limit(limits))?;
            }
            KeeperRequest::Start { args } => {
                ensure!(self.vmm.is_none(), "the VMM has already started");
                let mut command = launch::command(self.program, &self.base, self.uid)?;
                self.memory = fds.last().map(OwnedFd::try_clone).transpose()?;
                command.args(args).stdin(fds.pop().map_or(Stdio::null(), Stdio::from));
                let vmm = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
                self.vmm = Some(vmm.context("can't start the VMM")?);
            }
        }
        Ok(Vec::new())
    }

    fn inspect(&self, freeze: bool) -> Result<Vec<OwnedFd>> {
        let vmm =
            pidfd_open(Pid::from_child(self.vmm.as_ref().context("no VMM")?), PidfdFlags::empty())?;
        if freeze {
            rustix::process::pidfd_send_signal(&vmm, Signal::STOP)?;
            let stilled = WaitIdOptions::STOPPED | WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
            rustix::process::waitid(WaitId::PidFd(vmm.as_fd()), stilled)?;
        }
        // This /proc is the host's, where the VMM has another number.
        let about = fs::read_to_string(format!("/proc/self/fdinfo/{}", vmm.as_raw_fd()))?;
        let pid = about
            .lines()
            .find_map(|line| line.strip_prefix("Pid:\t"))
            .context("the VMM has no pid")?;
        let base = self.memory.as_ref().map_or_else(|| path_of(&self.files).join(MEMORY), path_of);
        let paths = ["maps", "pagemap", "mem"].map(|name| Path::new("/proc").join(pid).join(name));
        paths.into_iter().chain([base]).map(|path| Ok(File::open(path)?.into())).collect()
    }

    fn limit(&self, limits: Limits) -> Result<()> {
        let bytes = Some(limits.largest_file_mib.saturating_mul(MIB));
        // With no VMM yet, this limits the keeper, from which the VMM will inherit it.
        let process = self.vmm.as_ref().map(Pid::from_child);
        rustix::process::prlimit(
            process,
            Resource::Fsize,
            Rlimit { current: bytes, maximum: bytes },
        )?;
        self.cgroup.limit(limits)
    }

    fn share(&self, name: &str, file: &OwnedFd, access: Access) -> Result<()> {
        // A mount can be copied only from within its own namespace.
        let enter = |mounts: &File| {
            move_into_link_name_space(mounts.as_fd(), Some(LinkNameSpaceType::Mount))
        };
        enter(&self.host_mounts)?;
        let copy = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
        let tree = mount::open_tree(file, "", copy | OpenTreeFlags::AT_EMPTY_PATH);
        enter(&self.own_mounts)?;
        let tree = tree?;
        launch::restrict_mount(&tree, access)?;

        let create = OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let place = rustix::fs::openat(&self.files, name, create, Mode::empty())?;
        let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_SYMLINKS;
        Ok(mount::move_mount(tree, "", rustix::fs::CWD, path_of(&place), flags)?)
    }
}

/// The end of what has come through a pipe.
struct Tail {
    pipe: Option<File>,
    bytes: Vec<u8>,
}

impl Tail {
    fn of(pipe: Option<impl Into<OwnedFd>>) -> Self {
        Self { pipe: pipe.map(|pipe| pipe.into().into()), bytes: Vec::new() }
    }

    fn read(&mut self) {
        let mut buffer = [0; 4096];
        match self.pipe.as_mut().map(|pipe| pipe.read(&mut buffer)) {
            Some(Ok(count @ 1..)) => self.bytes.extend(&buffer[..count]),
            _ => self.pipe = None,
        }
        self.bytes.drain(..self.bytes.len().saturating_sub(TAIL_BYTES));
    }
}
