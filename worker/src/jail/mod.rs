//! Jails: a uid, chroot, cgroup and set of namespaces for each VMM.
//!
//! ```text
//! worker ──Make──► root helper ──fork──► keeper ──Start──► VMM
//!    └───────────── Open, Start, Listen ────┘
//! ```
//!
//! A jail's folder is made first and removed last, so after a crash the folders list every jail.

mod cgroup;
pub mod helper;
mod inspection;
pub mod installer;
mod keeper;
mod launch;
mod network;
mod protocol;
mod steering;

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use mayfly_proto::durable;
use mayfly_proto::id::random_text;
use mayfly_proto::limits::MIB;
use parking_lot::Mutex;
use rustix::fs::{Mode, OFlags};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::net::UnixStream;
use tokio::time::sleep;
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;

pub use self::helper::Program;
pub use self::inspection::Inspection;
pub use self::protocol::{Access, Ending, FILES, Limits, SOCKETS, Share};
use self::protocol::{HelperRequest, KeeperRequest};
use crate::blocking;
use crate::egress::Wire;
use crate::folder::{Folder, path_of};
use crate::host::JAIL_ROOT;
use crate::vmm::file::DISK;

/// What a worker that was started as root runs as. It is far above the ids that distributions use.
pub const WORKER_UID: u32 = 1_900_000_000;
/// The subcommand of `mayfly` that calls [`helper::main`].
pub const HELPER_COMMAND: &str = "jail-helper";

const KEEPER_SOCKET: &str = "keeper";
const ENDING_FILE: &str = "ending";

/// All the jails of one worker.
pub struct Jails {
    helper: Mutex<OwnedFd>,
    installer: Option<Mutex<OwnedFd>>,
    pub folder: Folder,
    pub home: PathBuf,
    claims: TaskTracker,
    removals: TaskTracker,
}

impl Jails {
    /// Starts the root helper, through sudo unless this process is root.
    pub fn start(mayfly: &Path, settings: &helper::Settings) -> Result<Arc<Self>> {
        let (ours, theirs) = protocol::socket_pair()?;
        let mut command = Command::new(mayfly);
        if !rustix::process::geteuid().is_root() {
            command = Command::new("sudo");
            command.arg("--").arg(mayfly);
        }
        command
            .arg(HELPER_COMMAND)
            .arg(serde_json::to_string(settings)?)
            .stdin(theirs)
            .stdout(Stdio::null());
        let started = command.status().is_ok_and(|status| status.success());
        drop(command);
        ensure!(
            started,
            "making jails takes root: run this as root, or as a user who may use sudo"
        );
        let mut sent =
            protocol::await_reply(&ours).context("the root helper can't start")?.into_iter();
        let folder = sent.next();
        Ok(Arc::new(Self {
            helper: Mutex::new(ours),
            installer: sent.next().map(Mutex::new),
            folder: Folder::open(&path_of(&folder.context("the root helper sent no folder")?))?,
            home: Path::new(JAIL_ROOT).join(&settings.key),
            claims: TaskTracker::new(),
            removals: TaskTracker::new(),
        }))
    }

    /// Waits for the helper to die, after which no jail can be made or removed.
    pub async fn helper_lost(&self) -> Result<()> {
        let helper = watch(self.helper.lock().try_clone()?, Interest::PRIORITY)?;
        drop(helper.ready(Interest::PRIORITY).await?);
        Ok(())
    }

    fn ask(&self, request: &HelperRequest, fds: &[BorrowedFd]) -> Result<()> {
        protocol::call(&*self.helper.lock(), request, fds).map(drop)
    }

    /// This blocks for as long as an install takes, and holds up no jail.
    pub fn ask_installer(&self, request: &installer::Request, fds: &[BorrowedFd]) -> Result<()> {
        let socket = self.installer.as_ref().context(
            "this worker installs nothing on its host; start it with --trust-apt or --trust-digests",
        )?;
        let answer = protocol::call(&*socket.lock(), request, fds);
        if answer.as_ref().is_err_and(|error| error.is::<protocol::NoAnswer>()) {
            std::thread::sleep(installer::SHUTDOWN_GRACE);
            return answer.map(drop).context("the root installer has died; restart the worker");
        }
        answer.map(drop)
    }

    /// The one that new jails get.
    pub(crate) fn firecracker(&self) -> PathBuf {
        self.home.join(installer::IN_USE).join("firecracker")
    }

    /// Takes charge of a jail by name. Dropping the claim removes the jail.
    pub fn claim(self: &Arc<Self>, name: String) -> Claim {
        Claim { jails: Arc::clone(self), name, _counted: self.claims.token() }
    }

    pub async fn make(self: &Arc<Self>) -> Result<Jail> {
        let claim = self.claim(random_text(12));
        let made = blocking(move || {
            durable::make_private_folder(&claim.path(""))?;
            let listener = packet_socket()?;
            net::bind(&listener, &SocketAddrUnix::new(claim.path(KEEPER_SOCKET))?)?;
            net::listen(&listener, 4)?;
            let ending = File::create(claim.path(ENDING_FILE))?;
            let make = HelperRequest::Make { name: claim.name.clone() };
            claim.jails.ask(&make, &[listener.as_fd(), ending.as_fd()])?;
            Ok(claim)
        });
        made.await
            .context("can't make a jail")?
            .open()
            .await
            .map_err(|ending| anyhow!("can't make a jail: {}", ending.complaint))
    }

    /// Waits until every jail has been dropped and removed, then removes what they shared.
    pub async fn dismantle(self: Arc<Self>) -> Result<()> {
        self.claims.close();
        self.claims.wait().await;
        self.finish_removals().await;
        blocking(move || self.ask(&HelperRequest::Dismantle, &[])).await
    }

    pub async fn finish_removals(&self) {
        self.removals.close();
        self.removals.wait().await;
    }

    pub fn disk_in_use_mib(&self) -> Result<u64> {
        let disks = self.folder.names()?.into_iter().map(|name| self.folder.join(name).join(DISK));
        Ok(disks.filter_map(|disk| fs::metadata(disk).ok()).map(|meta| meta.len() / MIB).sum())
    }

    async fn remove(self: Arc<Self>, name: String) -> Result<()> {
        let mut pause = Duration::from_millis(5);
        loop {
            let (jails, name) = (Arc::clone(&self), name.clone());
            let removed = blocking(move || {
                jails.ask(&HelperRequest::Remove { name: name.clone() }, &[])?;
                Ok(fs::remove_dir_all(jails.folder.join(name)))
            });
            match removed.await {
                Err(_) if pause < Duration::from_secs(30) => sleep(pause).await,
                removed => return Ok(removed??),
            }
            pause = pause * 3 / 2;
        }
    }
}

fn watch(fd: OwnedFd, interest: Interest) -> Result<AsyncFd<OwnedFd>> {
    // SAFETY: an owned descriptor stays open, and the same, for as long as it is held.
    Ok(unsafe { AsyncFd::register_with_interest(fd, interest) }?)
}

fn packet_socket() -> Result<OwnedFd> {
    Ok(net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?)
}

/// The duty to remove a jail, whether or not anything in it still runs.
pub struct Claim {
    jails: Arc<Jails>,
    name: String,
    _counted: TaskTrackerToken,
}

impl Claim {
    fn path(&self, file: &str) -> PathBuf {
        self.jails.folder.join(&self.name).join(file)
    }

    /// Fails if the jail's keeper has gone.
    pub async fn open(self) -> Result<Jail, Ending> {
        let opened = async {
            let fds = self.ask_keeper(KeeperRequest::Open, Vec::new()).await?;
            let [sockets, keeper] = fds.try_into().map_err(|_| anyhow!("a wrong answer"))?;
            anyhow::Ok((sockets, watch(keeper, Interest::READABLE)?))
        };
        match opened.await {
            Ok((sockets, keeper)) => Ok(Jail { claim: self, sockets, keeper }),
            Err(_) => Err(self.ending()),
        }
    }

    async fn ask_keeper(&self, request: KeeperRequest, files: Vec<File>) -> Result<Vec<OwnedFd>> {
        let address = SocketAddrUnix::new(self.path(KEEPER_SOCKET))?;
        blocking(move || {
            let socket = packet_socket()?;
            net::connect(&socket, &address)?;
            protocol::call(socket, &request, &files.iter().map(AsFd::as_fd).collect::<Vec<_>>())
        })
        .await
    }

    fn ending(&self) -> Ending {
        let report = fs::read(self.path(ENDING_FILE)).unwrap_or_default();
        serde_json::from_slice(&report).unwrap_or_else(|_| Ending {
            complaint: "the jail was killed from outside".into(),
            ..Ending::default()
        })
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let (jails, name) = (Arc::clone(&self.jails), self.name.clone());
        self.jails.removals.spawn(async move {
            if let Err(error) = jails.remove(name.clone()).await {
                tracing::error!(jail = name, "can't remove the jail: {error:#}");
            }
        });
    }
}

/// A jail whose keeper was alive when it was opened. Dropping it kills the VMM.
pub struct Jail {
    claim: Claim,
    sockets: OwnedFd,
    keeper: AsyncFd<OwnedFd>,
}

impl Jail {
    pub fn name(&self) -> &str {
        &self.claim.name
    }

    /// A place on the host for a file that goes when the jail does.
    pub fn private_path(&self, name: &str) -> PathBuf {
        self.claim.path(name)
    }

    /// Shows files to the VMM under [`FILES`], and perhaps sets its limits.
    pub async fn furnish(
        &self,
        files: &[(&str, &File, Access)],
        limits: Option<Limits>,
    ) -> Result<()> {
        let fds = files.iter().map(|(_, file, _)| file.try_clone()).collect::<Result<_, _>>()?;
        let files = files.iter().map(|&(name, _, access)| (name.into(), access)).collect();
        self.claim.ask_keeper(KeeperRequest::Furnish { files, limits }, fds).await.map(drop)
    }

    pub async fn start(&self, args: Vec<String>, stdin: Option<File>) -> Result<()> {
        self.claim.ask_keeper(KeeperRequest::Start { args }, Vec::from_iter(stdin)).await.map(drop)
    }

    /// Nothing listens to the guest once these are closed.
    pub async fn listen(&self) -> Result<Wire> {
        let sockets = self.claim.ask_keeper(KeeperRequest::Listen, Vec::new()).await?;
        Wire::new(sockets.try_into().map_err(|_| anyhow!("a wrong answer"))?)
    }

    /// With `freeze`, the VMM is first stopped for good.
    pub async fn inspect(&self, freeze: bool) -> Result<Inspection> {
        let files = self.claim.ask_keeper(KeeperRequest::Inspect { freeze }, Vec::new()).await?;
        let [maps, pagemap, mem, base] =
            <[_; 4]>::try_from(files).map_err(|_| anyhow!("a wrong answer"))?.map(File::from);
        Ok(Inspection { maps, pagemap, mem, base })
    }

    /// A file that the jail has been furnished with, even if it has since been deleted.
    pub async fn shared(&self, name: &str) -> Result<File> {
        let folder = self
            .claim
            .ask_keeper(KeeperRequest::Files, Vec::new())
            .await?
            .pop()
            .context("a wrong answer")?;
        Ok(File::open(path_of(&folder).join(name))?)
    }

    /// One of the VMM's sockets. A link in its place must not lead the worker to a socket of the host's.
    pub fn pin(&self, name: &str) -> io::Result<OwnedFd> {
        let pinned = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        Ok(rustix::fs::openat(&self.sockets, name, pinned, Mode::empty())?)
    }

    /// Connects to one of the VMM's sockets, waiting for the VMM to make it.
    pub async fn connect(&self, name: &str) -> UnixStream {
        let mut pause = Duration::from_millis(1);
        loop {
            if let Ok(socket) = self.pin(name)
                && let Ok(stream) = UnixStream::connect(path_of(&socket)).await
            {
                return stream;
            }
            sleep(pause).await;
            pause = (pause * 9 / 8).min(Duration::from_millis(50));
        }
    }

    pub async fn give(&self, cpus: u32, share: Share) -> Result<()> {
        let given = self.claim.ask_keeper(KeeperRequest::Share { cpus, share }, Vec::new()).await;
        given.map(drop).context("can't change a VM's share of the CPUs")
    }

    pub async fn kill(&self) -> Result<()> {
        self.claim.ask_keeper(KeeperRequest::Kill, Vec::new()).await.map(drop)
    }

    pub fn is_alive(&self) -> bool {
        futures_util::FutureExt::now_or_never(self.keeper.readable()).is_none()
    }

    pub async fn ended(&self) -> Ending {
        drop(self.keeper.readable().await);
        self.claim.ending()
    }

    /// Returns once the VMM is dead. The rest of the clean-up goes on behind.
    pub async fn destroy(self) {
        drop(self.claim);
        drop(self.keeper.readable().await);
    }
}
