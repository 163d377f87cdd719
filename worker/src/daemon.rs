//! Starting and stopping a worker.

use std::fs;
use std::net::SocketAddr;
use std::os::unix::fs::{lchown, symlink};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use mayfly_proto::fleet::worker_server::WorkerServer;
use mayfly_proto::id::NodeName;
use mayfly_proto::limits::CPUS;
use mayfly_proto::membership::Member;
use mayfly_proto::net;
use mayfly_proto::types::{Exit, Outcome, Part, Reaction, Resources, Role, WorkerInfo};
use rustix::process::{Gid, Uid};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use crate::cache::Cache;
use crate::drain::drain;
use crate::egress::{EgressSettings, Uplink};
use crate::evidence::Locker;
use crate::factory::Factory;
use crate::folder::Folder;
use crate::image::{self, Images, Kernels};
use crate::jail::helper::Settings;
use crate::jail::installer::Trust;
use crate::jail::{Jails, WORKER_UID};
use crate::link::{self, News};
use crate::node::Node;
use crate::pool::Pool;
use crate::sandbox::life::Surroundings;
use crate::saved::Depot;
use crate::service::Service;
use crate::snapshot::Store;
use crate::upgrade::host::Installer;
use crate::upgrade::{Ledger, Platform, Upgrader};
use crate::vmm::{self, Emulation};
use crate::{blocking, host};

pub struct Config {
    pub name: NodeName,
    pub join: Option<String>,
    pub listen: SocketAddr,
    /// Where gateways reach this worker, if not at the address that it listens on.
    pub advertise: Option<String>,
    pub pool: usize,
    pub labels: Vec<String>,
    /// Each of these that is zero is taken from the machine.
    pub offer: Resources,
    pub cpu_overcommit: f64,
    pub memory_overcommit: f64,
    pub egress: EgressSettings,
    /// For templates and saved VMs. With zero, it is a tenth of the disk that is on offer.
    pub cache_mib: u64,
    /// Once it is cancelled, the worker drains and then stops, leaving its sandboxes.
    pub draining: CancellationToken,
    pub drain_timeout: Duration,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Stop {
    /// For a restart, after which the worker takes them back.
    LeavingSandboxes,
    DestroyingAll,
}

/// A worker that has done all that takes root, or the rights of the user who started it.
pub struct Worker {
    dir: Folder,
    pub factory: Factory,
    installer: Installer,
}

impl Worker {
    /// Gives up root, and so must be called before any thread is started.
    pub fn set_up(
        dir: &Path,
        emulation: Emulation,
        trust: Trust,
        mayfly: &Path,
        agent: &'static [u8],
    ) -> Result<Self> {
        let folder = Folder::open(dir)?;
        ensure!(folder.file().try_lock().is_ok(), "another worker is using {}", dir.display());
        let driver = vmm::choose(emulation)?;
        let cache = image::prepare()?;
        let (images, snapshots) =
            (Images::open(&cache, agent)?, Folder::open(&cache.join("snapshots"))?);

        let uid = rustix::process::geteuid();
        let key =
            blake3::hash(dir.canonicalize()?.as_os_str().as_encoded_bytes()).to_hex()[..16].into();
        let worker_uid = if uid.is_root() { WORKER_UID } else { uid.as_raw() };
        let settings = Settings { key, worker_uid, program: driver.program(), trust };
        let jails = Jails::start(mayfly, &settings)?;
        let installer = Installer::new(&jails, &*driver, &settings.trust)?;
        let _from_the_last_run = fs::remove_file(folder.join("jails"));
        symlink(&jails.home, folder.join("jails"))?;

        net::allow_many_files()?;
        let owned: [PathBuf; 2] = [folder.join("."), snapshots.join(".")];
        let factory = Factory::new(driver, jails, images, Store(snapshots))?;
        if uid.is_root() {
            owned.iter().try_for_each(|path| lchown(path, Some(WORKER_UID), Some(WORKER_UID)))?;
            rustix::thread::set_thread_groups(&[])?;
            rustix::thread::set_thread_gid(Gid::from_raw(WORKER_UID))?;
            rustix::thread::set_thread_uid(Uid::from_raw(WORKER_UID))?;
        }
        rustix::thread::set_no_new_privs(true)?;
        Ok(Self { dir: folder, factory, installer })
    }

    pub async fn serve(self, config: Config, stop: impl Future<Output = Stop>) -> Result<()> {
        let Self { dir, factory, installer } = self;
        let jails = Arc::clone(&factory.jails);
        let listener = net::listen(config.listen)?;
        let mut ledger = Ledger::read(&dir.join("software"))?;
        let kernels = Kernels::open(
            Folder::open(&dir.join("kernels"))?,
            Arc::clone(&factory.images.kernel),
            &ledger.kernels_to_keep(),
        )?;
        let kernel = ledger.serving_kernel(&kernels);
        let mut info = describe(&factory, &kernel.version, &installer, &config)?;
        let uplink = Arc::new(Uplink::new(config.egress, &dir)?);
        let locker = Arc::new(Locker::new(Folder::open(&dir.join("evidence"))?));
        let cache_mib = if config.cache_mib == 0 {
            info.largest.unwrap_or_default().disk_mib / 10
        } else {
            config.cache_mib
        };
        let depot = Depot::new(Cache::open(Folder::open(&dir.join("cache"))?, cache_mib)?);
        let (mut stop, home) = (std::pin::pin!(stop), dir.path());
        let member = tokio::select! {
            member = Member::open(&home, Role::Worker, &config.name, "", config.join.as_deref()) => member?,
            _ = &mut stop => return Ok(()),
            () = config.draining.cancelled() => return Ok(()),
        };
        info.address = match config.advertise {
            Some(address) => address,
            None => net::reachable_address(
                listener.local_addr()?,
                member.schedulers().borrow().keys().next().map(String::as_str),
            )?,
        };

        let news = Arc::<News>::default();
        let address = info.address.clone();
        let platform =
            watch::Sender::new(Platform { info, revocations: ledger.revocations.clone() });
        let pool =
            Pool::new(factory, kernel, platform.subscribe(), config.pool, Arc::clone(&news))?;
        crate::metrics::watch(&pool, &member, home.clone());
        let around = Surroundings {
            pool: Arc::clone(&pool),
            news,
            member: Arc::clone(&member),
            uplink,
            locker,
            depot,
            kernels,
            platform,
        };
        let upgrader = Upgrader::new(dir.join("software"), ledger, installer);
        let node = Node::recover(upgrader, around, Folder::open(&dir.join("sandboxes"))?)?;
        tracing::info!("{} offers {}, on {address}", member.name(), pool.capacity);
        tokio::spawn(Arc::clone(&pool).keep_filled());
        let service = Service { node: Arc::clone(&node), member: Arc::clone(&member) };
        let server = net::server().add_service(WorkerServer::new(service));
        let drained = async {
            config.draining.cancelled().await;
            drain(&node, config.drain_timeout).await;
        };
        // On the runtime's own threads, an order gets from the socket to its VM with no thread woken.
        let link = tokio::spawn(link::run(Arc::clone(&node), Arc::clone(&member)));
        let (how, outcome) = tokio::select! {
            how = stop => (how, Ok(())),
            () = drained => (Stop::LeavingSandboxes, Ok(())),
            served = server.serve_with_incoming(member.transport.accept(listener)) => (Stop::LeavingSandboxes, served.map_err(Into::into)),
            never = member.keep_renewed() => match never {},
            never = node.upgrader.run(&node.around) => match never {},
            _ = jails.helper_lost() => bail!("the root helper has died"),
            Ok(refusal) = AbortOnDropHandle::new(link) => {
                if refusal.message().contains(mayfly_proto::QUARANTINED) {
                    node.halt_all(&Exit::because(Outcome::Cancelled, refusal.message()), Reaction::Quarantine);
                }
                (Stop::DestroyingAll, Err(anyhow::anyhow!("the fleet refuses this worker: {}", refusal.message())))
            }
        };

        pool.close();
        if how == Stop::LeavingSandboxes {
            jails.finish_removals().await;
            return outcome;
        }
        node.halt_all(
            &Exit::because(Outcome::InfraError, "the worker was shut down"),
            Reaction::Record,
        );
        jails.dismantle().await?;
        // With the VMs gone, the next run is a new incarnation.
        blocking(move || {
            Ok(fs::remove_dir_all(dir.join("sandboxes")).and(fs::remove_file(dir.join("jails")))?)
        })
        .await?;
        outcome
    }
}

fn describe(
    factory: &Factory,
    kernel: &str,
    installer: &Installer,
    config: &Config,
) -> Result<WorkerInfo> {
    let mut machine = host::resources(&factory.jails.folder.path())?;
    // The disks of VMs from the last run are no longer free, but they are still on offer.
    machine.disk_mib += factory.jails.disk_in_use_mib()?;
    let or = |offer: u64, detected: u64| if offer == 0 { detected } else { offer };
    let cpus = or(config.offer.cpus.into(), machine.cpus.into());
    let largest = Resources {
        cpus: u32::try_from(cpus)?.min(*CPUS.range.end()),
        memory_mib: or(config.offer.memory_mib, machine.memory_mib),
        disk_mib: or(config.offer.disk_mib, machine.disk_mib),
    };
    #[expect(
        clippy::cast_possible_truncation,
        clippy::cast_sign_loss,
        reason = "rounding down is meant"
    )]
    let times = |amount: u64, ratio: f64| (amount as f64 * ratio) as u64;
    let capacity = Resources {
        cpus: times(cpus, config.cpu_overcommit).try_into()?,
        memory_mib: times(largest.memory_mib, config.memory_overcommit),
        disk_mib: largest.disk_mib,
    };
    Ok(WorkerInfo {
        address: String::new(),
        capacity: Some(capacity),
        largest: Some(largest),
        isolation: factory.driver.isolation().into(),
        kernel: kernel.into(),
        vmm_version: factory.driver.version(),
        templates: factory.images.templates.keys().cloned().collect(),
        labels: config.labels.clone(),
        has_egress: true,
        finds_processes: true,
        machine: factory.machine(),
        host_kernel: host::kernel(),
        upgradable: installer
            .parts()
            .into_iter()
            .chain([Part::GuestKernel])
            .map(Into::into)
            .collect(),
    })
}
