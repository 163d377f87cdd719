//! Makes VMs: bakes a snapshot once, then restores clones of it.
//!
//! ```text
//! jail ─► stage (disk, files, limits) ─► launch (restore, connect, Prepare) ─► rehearse
//! ```

mod bake;
mod hang;

use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use mayfly_proto::limits::MIB;
use mayfly_proto::types::{Builtin, Command, Spec};
use parking_lot::Mutex;
use rustix::fs::FallocateFlags;
use tokio::time::timeout;

use crate::agent::Agent;
use crate::egress::Wire;
use crate::host::JAIL_ROOT;
use crate::image::{Images, Kernel, Root, Unfit};
use crate::jail::{Access, Jail, Jails, Limits, Share};
use crate::snapshot::{self, Snapshot, Store, sparse};
use crate::vmm::{Driver, file};
use crate::{blocking, host};

/// Raise this when a change to the machine or the disk makes snapshots wrong. Saved VMs are among them.
const RECIPE: u32 = 3;
/// Each touches fewer new pages than the last.
const REHEARSALS: usize = 5;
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
    is_new_machine: bool,
}

pub struct Factory {
    pub driver: Box<dyn Driver>,
    pub jails: Arc<Jails>,
    pub images: Images,
    fingerprint: String,
    snapshots: Arc<Store>,
    mkfs: PathBuf,
    /// The holes in a saved VM's memory stand for the pages that it has not written.
    has_exact_holes: bool,
    /// All that a snapshot depends on, apart from its spec, its kernel and the machine.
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
        setting.update(images.agent).update(crate::image::PICK_MODULES.as_bytes());
        let has_exact_holes = sparse::has_exact_holes(&jails.folder.path()).unwrap_or(false);
        let (mkfs, snapshots) = (host::require_program("mke2fs")?, Arc::new(snapshots));
        Ok(Self {
            has_exact_holes,
            driver,
            jails,
            images,
            fingerprint: host::fingerprint(),
            snapshots,
            mkfs,
            setting,
            spare_jail: Mutex::default(),
        })
    }

    /// Equal on workers that can restore each other's VMs. It changes with the VMM's version.
    pub fn machine(&self) -> String {
        let parts = (RECIPE, self.driver.version(), &self.fingerprint);
        mayfly_proto::id::digest(format!("{parts:?}"))[..32].into()
    }

    pub fn default_kind(&self) -> Result<(Spec, Arc<Root>)> {
        let spec = Spec::default().resolved()?;
        let root = self.images.built_in(&spec.template)?;
        Ok((spec, root))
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

    fn limits(&self, spec: &Spec, share: Share) -> Limits {
        let memory_mib = self.driver.memory_limit_mib(spec);
        Limits {
            cpus: spec.cpus,
            memory_mib,
            largest_file_mib: spec.disk_mib.max(memory_mib),
            share,
        }
    }

    pub async fn stage(&self, spec: &Spec, root: &Root, kernel: &Kernel) -> Result<Staged> {
        let snapshot = self.snapshot(spec, root, kernel, Share::Full).await?;
        self.furnish(self.jail().await?, spec, root, snapshot).await
    }

    /// Like [`Self::stage`], on the built-in kernel, in a jail that the driver has got ahead in.
    pub async fn stage_in(&self, jail: Jail, spec: &Spec, root: &Root) -> Result<Staged> {
        let snapshot = self.snapshot(spec, root, &self.images.kernel, Share::Full).await?;
        self.furnish(jail, spec, root, snapshot).await
    }

    /// A saved VM, as itself or as a copy.
    pub async fn restore(
        &self,
        spec: &Spec,
        root: &Root,
        saved: Snapshot,
        is_copy: bool,
    ) -> Result<Vm> {
        let staged = self.furnish(self.jail().await?, spec, root, saved).await?;
        self.launch(spec, root, Staged { is_new_machine: is_copy, ..staged }).await
    }

    async fn furnish(
        &self,
        jail: Jail,
        spec: &Spec,
        root: &Root,
        snapshot: Snapshot,
    ) -> Result<Staged> {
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
            (file::TEMPLATE, &root.file, Access::Read),
            (file::ORIGIN, &snapshot.disk, Access::Read),
            (file::MEMORY, &snapshot.memory, Access::Read),
            (file::STATE, &snapshot.state, Access::Read),
            (file::DISK, &disk, Access::Write),
        ];
        jail.furnish(&files, Some(self.limits(spec, Share::Full))).await?;
        Ok(Staged { jail, snapshot, is_new_machine: true })
    }

    pub async fn launch(
        &self,
        spec: &Spec,
        root: &Root,
        Staged { jail, snapshot, is_new_machine }: Staged,
    ) -> Result<Vm> {
        let wire = jail.listen().await.context("can't open the VM's network")?;
        let hostname = if is_new_machine { format!("vm-{}", jail.name()) } else { String::new() };
        let launched = async {
            while_alive(&jail, STEP_LIMIT, self.driver.restore(&jail, spec, &snapshot)).await?;
            let prepared = while_alive(&jail, STEP_LIMIT, async {
                let agent = Agent::connect(&*self.driver, &jail).await?;
                agent.prepare(&hostname, spec.profile(), root.config()).await?;
                Ok(agent)
            });
            blame_guest(root.template.is_some() || snapshot.baked.is_none(), &jail, prepared.await)
                .await
        };
        let launched = launched.await.context("can't restore a VM");
        // A snapshot has no checksum, so one that does not start is taken for damaged.
        if launched.is_err()
            && !was_ended_from_outside(&jail).await
            && let Some(key) = snapshot.baked.map(|baked| baked.key)
        {
            let _in_use = self.snapshots.discard(&key);
        }
        Ok(Vm { agent: launched?, wire, jail })
    }

    /// The first command after a restore is many times slower than the next, so it is one of ours.
    pub async fn rehearse(&self, vm: &Vm, root: &Root, has_time: impl Fn() -> bool) -> Result<()> {
        let rehearsed = while_alive(&vm.jail, STEP_LIMIT, async {
            if has_time() {
                vm.agent.watch_ahead().await?;
            }
            for _ in (0..REHEARSALS).take_while(|_| has_time()) {
                vm.agent.keep_spare_line().await?;
                rehearse_once(&vm.agent, root).await?;
            }
            vm.agent.keep_spare_line().await
        });
        blame_guest(root.has_start(), &vm.jail, rehearsed.await).await
    }

    /// Stops a VM. Returns the pages that it has written since it was restored, and the VMM's state.
    pub async fn save(
        &self,
        jail: &Jail,
        spec: &Spec,
        agent: Option<Agent>,
    ) -> Result<(File, File)> {
        ensure!(
            self.has_exact_holes,
            "{JAIL_ROOT} on its worker must be on a filesystem with 4 KiB holes, such as ext4 or XFS"
        );
        // The VMM keeps adding to the same files, so a save that fails later loses no page.
        for (name, length) in [(file::WRITTEN, spec.memory_mib * MIB), (file::NEW_STATE, 0)] {
            if jail.shared(name).await.is_err() {
                let file = snapshot::create_for_vmm(&jail.private_path(name))?;
                file.set_len(length)?;
                jail.furnish(&[(name, &file, Access::Write)], None).await?;
            }
        }
        let limit = STEP_LIMIT + Duration::from_millis(50 * spec.memory_mib);
        while_alive(jail, limit, async {
            self.driver.pause(jail, agent).await?;
            self.driver.save(jail, file::WRITTEN, file::NEW_STATE).await
        })
        .await?;
        Ok((
            File::open(jail.private_path(file::WRITTEN))?,
            File::open(jail.private_path(file::NEW_STATE))?,
        ))
    }
}

async fn rehearse_once(agent: &Agent, root: &Root) -> Result<()> {
    // Another image may have no `echo`, or one that does anything.
    let builtin = if root.template.is_some() { Builtin::Nothing } else { Builtin::None };
    let command = Command { builtin: builtin.into(), ..Agent::own_command(&["echo"])? };
    let finished = agent.run_to_end(command).await?;
    ensure!(finished.has_succeeded() || root.template.is_some(), "a rehearsal {finished}");
    Ok(())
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

async fn was_ended_from_outside(jail: &Jail) -> bool {
    !jail.is_alive() && jail.ended().await.came_from_outside()
}

/// Once a user's image or code is in a guest, nothing that goes wrong in there is the fleet's fault.
async fn blame_guest<T>(is_users: bool, jail: &Jail, outcome: Result<T>) -> Result<T> {
    match outcome {
        Err(error) if is_users && !was_ended_from_outside(jail).await => {
            Err(Unfit(format!("{error:#}")).into())
        }
        outcome => outcome,
    }
}
