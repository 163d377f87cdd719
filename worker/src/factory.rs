//! Makes VMs: bakes a snapshot once, then restores clones of it.
//!
//! ```text
//! jail ─► stage (disk, files, limits) ─► launch (restore, connect, Prepare) ─► rehearse
//! ```

use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use mayfly_proto::limits::MIB;
use mayfly_proto::types::Spec;
use parking_lot::Mutex;
use rustix::fs::FallocateFlags;
use tokio::time::{sleep, timeout};

use crate::agent::Agent;
use crate::egress::Wire;
use crate::image::Images;
use crate::jail::{Access, Jail, Jails, Limits};
use crate::snapshot::{self, Lookup, Snapshot, Store, sparse};
use crate::vmm::{Driver, file};
use crate::{blocking, host};

/// Raise this when a change to the machine or the disk makes cached snapshots wrong.
const RECIPE: u32 = 2;
/// Each touches fewer new pages than the last.
const REHEARSALS: usize = 5;
const BAKE_LIMIT: Duration = Duration::from_secs(600);
const STEP_LIMIT: Duration = Duration::from_secs(120);

pub struct Vm {
    pub jail: Jail,
    pub agent: Agent,
    pub wire: Wire,
}

/// A jail that has all that its VM needs.
pub struct Staged {
    jail: Jail,
    snapshot: Snapshot,
}

pub struct Factory {
    pub driver: Box<dyn Driver>,
    pub jails: Arc<Jails>,
    pub images: Images,
    snapshots: Arc<Store>,
    mkfs: PathBuf,
    /// All that a snapshot depends on, apart from its spec.
    setting: blake3::Hasher,
    spare_jail: Mutex<Option<Jail>>,
}

impl Factory {
    pub fn new(
        driver: Box<dyn Driver>,
        jails: Arc<Jails>,
        images: Images,
        snapshots: Store,
    ) -> Result<Self> {
        let mut setting = blake3::Hasher::new();
        let parts = (RECIPE, driver.version(), &images.kernel.digest, host::fingerprint());
        setting.update(format!("{parts:?}").as_bytes()).update(images.agent);
        let (mkfs, snapshots) = (host::require_program("mke2fs")?, Arc::new(snapshots));
        Ok(Self { driver, jails, images, snapshots, mkfs, setting, spare_jail: Mutex::default() })
    }

    pub fn has_spare_jail(&self) -> bool {
        self.spare_jail.lock().is_some()
    }

    /// A jail fits any VM, so one made ahead also speeds up a kind of VM that has no pool.
    pub async fn make_spare_jail(&self) -> Result<()> {
        let jail = self.new_jail().await?;
        *self.spare_jail.lock() = Some(jail);
        Ok(())
    }

    pub fn drop_spare_jail(&self) {
        self.spare_jail.lock().take();
    }

    async fn new_jail(&self) -> Result<Jail> {
        let jail = self.jails.make().await?;
        while_alive(&jail, STEP_LIMIT, self.driver.get_ahead(&jail)).await?;
        Ok(jail)
    }

    async fn jail(&self) -> Result<Jail> {
        let spare = self.spare_jail.lock().take();
        match spare.filter(Jail::is_alive) {
            Some(jail) => Ok(jail),
            None => self.new_jail().await,
        }
    }

    fn limits(&self, spec: &Spec) -> Limits {
        let memory_mib = self.driver.memory_limit_mib(spec);
        Limits { cpus: spec.cpus, memory_mib, largest_file_mib: spec.disk_mib.max(memory_mib) }
    }

    pub async fn stage(&self, spec: &Spec) -> Result<Staged> {
        let snapshot = self.snapshot(spec).await?;
        self.furnish(self.jail().await?, spec, snapshot).await
    }

    /// Like [`Self::stage`], in a jail that the caller has made and has had the driver get ahead in.
    pub async fn stage_in(&self, jail: Jail, spec: &Spec) -> Result<Staged> {
        self.furnish(jail, spec, self.snapshot(spec).await?).await
    }

    async fn furnish(&self, jail: Jail, spec: &Spec, snapshot: Snapshot) -> Result<Staged> {
        let (path, baked) = (jail.private_path(file::DISK), snapshot.disk.try_clone()?);
        let disk = blocking(move || {
            let disk = snapshot::create_for_vmm(&path)?;
            sparse::copy(&baked, &disk)?;
            // A host that filled up later would look to the guest like a fault of its own disk.
            rustix::fs::fallocate(&disk, FallocateFlags::empty(), 0, disk.metadata()?.len())?;
            Ok(disk)
        });
        let disk = disk.await.context("can't make the VM's disk")?;
        let files = [
            (file::TEMPLATE, &self.images.template(&spec.template)?.file, Access::Read),
            (file::MEMORY, &snapshot.memory, Access::Read),
            (file::STATE, &snapshot.state, Access::Read),
            (file::DISK, &disk, Access::Write),
        ];
        jail.furnish(&files, self.limits(spec)).await?;
        Ok(Staged { jail, snapshot })
    }

    pub async fn launch(&self, spec: &Spec, Staged { jail, snapshot }: Staged) -> Result<Vm> {
        let wire = jail.listen().await.context("can't open the VM's network")?;
        let launched = while_alive(&jail, STEP_LIMIT, async {
            self.driver.restore(&jail, spec, &snapshot).await?;
            let agent = Agent::connect(&*self.driver, &jail).await?;
            agent.prepare(&format!("vm-{}", jail.name()), spec.profile()).await?;
            Ok(agent)
        });
        let launched = launched.await.context("can't restore a VM");
        // A snapshot has no checksum, so one that does not start is taken for damaged.
        if launched.is_err() && (jail.is_alive() || !jail.ended().await.came_from_outside()) {
            let key = snapshot.key.clone();
            drop(snapshot);
            let _in_use = self.snapshots.discard(&key);
        }
        Ok(Vm { agent: launched?, wire, jail })
    }

    /// The first command after a restore is many times slower than the next, so it is one of ours.
    pub async fn rehearse(&self, vm: &Vm, has_time: impl Fn() -> bool) -> Result<()> {
        while_alive(&vm.jail, STEP_LIMIT, async {
            if has_time() {
                vm.agent.watch_ahead().await?;
            }
            for _ in (0..REHEARSALS).take_while(|_| has_time()) {
                vm.agent.keep_spare_line().await?;
                vm.agent.run_own(&["echo"]).await?;
            }
            vm.agent.keep_spare_line().await
        })
        .await
    }

    async fn snapshot(&self, spec: &Spec) -> Result<Snapshot> {
        let template = self.images.template(&spec.template)?;
        let parts = (&template.digest, spec.cpus, spec.memory_mib, spec.disk_mib);
        let key = self.setting.clone().update(format!("{parts:?}").as_bytes()).finalize().to_hex();
        loop {
            let draft = match self.snapshots.look_up(&key[..32]).await? {
                Lookup::Found(snapshot) => return Ok(snapshot),
                Lookup::Draft(draft) => draft,
            };
            let what = format!("a snapshot of {} with {}", spec.template, spec.resources());
            tracing::info!(target: crate::PROGRESS, "baking {what} (once)");
            let began = Instant::now();
            self.bake(spec, &template.file, &draft)
                .await
                .with_context(|| format!("can't bake {what}"))?;
            let snapshots = Arc::clone(&self.snapshots);
            blocking(move || snapshots.publish(draft)).await?;
            tracing::info!("baked {what} in {:.1?}", began.elapsed());
        }
    }

    async fn bake(&self, spec: &Spec, template: &File, draft: &Snapshot) -> Result<()> {
        self.format(&draft.disk, spec.disk_mib).await?;
        draft.memory.set_len(spec.memory_mib * MIB)?;
        let jail = self.jail().await?;
        let initramfs = snapshot::create_for_vmm(&jail.private_path(file::INITRAMFS))?;
        self.images.write_initramfs(&initramfs)?;
        let files = [
            (file::KERNEL, &self.images.kernel.file, Access::Read),
            (file::INITRAMFS, &initramfs, Access::Read),
            (file::TEMPLATE, template, Access::Read),
            (file::MEMORY, &draft.memory, Access::Write),
            (file::STATE, &draft.state, Access::Write),
            (file::DISK, &draft.disk, Access::Write),
        ];
        jail.furnish(&files, self.limits(spec)).await?;
        while_alive(&jail, BAKE_LIMIT, async {
            self.driver.boot(&jail, spec).await?;
            Agent::connect(&*self.driver, &jail).await?.settle().await?;
            // Time for the agent to see the hang-up, so that each clone need not.
            sleep(Duration::from_millis(300)).await;
            self.driver.save(&jail, draft).await
        })
        .await?;
        jail.destroy().await;
        Ok(())
    }

    /// With no journal and no spare superblocks, a new disk is a few blocks that are quick to copy.
    async fn format(&self, disk: &File, size_mib: u64) -> Result<()> {
        disk.set_len(size_mib * MIB)?;
        let output = tokio::process::Command::new(&self.mkfs)
            .args(["-q", "-t", "ext4", "-b", "4096", "-i", "8192", "-m", "0"])
            .args(["-O", "^has_journal,^resize_inode,sparse_super2"])
            .args(["-E", "nodiscard,num_backup_sb=0,lazy_itable_init=1", "/proc/self/fd/0"])
            .stdin(disk.try_clone()?)
            .output()
            .await?;
        ensure!(
            output.status.success(),
            "mke2fs failed: {}",
            String::from_utf8_lossy(&output.stderr)
        );
        Ok(())
    }
}

/// Does `work`, unless the jail's VMM dies or time runs out first.
pub async fn while_alive<T>(
    jail: &Jail,
    limit: Duration,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    let (ending, error) = tokio::select! {
        ending = jail.ended() => (Some(ending), anyhow!("the VMM ended")),
        done = timeout(limit, work) => match done {
            Ok(Ok(value)) => return Ok(value),
            // A broken socket is usually the first sign of a dying VMM, which knows more.
            Ok(Err(error)) => (timeout(Duration::from_secs(1), jail.ended()).await.ok(), error),
            Err(_) => (None, anyhow!("the VM did not answer within {limit:?}")),
        },
    };
    let Some(ending) = ending else { return Err(error) };
    if !ending.console.is_empty() {
        tracing::warn!("a VM failed to start, and its console ended with {:?}", ending.console);
    }
    Err(error.context(ending.to_string()))
}
