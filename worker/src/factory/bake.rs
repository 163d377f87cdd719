//! Boots a guest, runs its template's start command, and makes the snapshot that clones come from.

use std::fs::File;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use mayfly_proto::limits::MIB;
use mayfly_proto::types::{Spec, Template};
use tokio::time::{sleep, timeout};

use super::{Factory, STEP_LIMIT, blame_guest, hang, rehearse_once, while_alive};
use crate::agent::{Agent, Finished};
use crate::blocking;
use crate::image::{Kernel, Root};
use crate::jail::{Access, Jail, Share};
use crate::snapshot::{self, Lookup, Snapshot};
use crate::vmm::file;

const BOOT_LIMIT: Duration = Duration::from_secs(600);
const READY_PAUSE: Duration = Duration::from_millis(50);

impl Factory {
    /// Bakes it, if the cache lacks it.
    pub(crate) async fn snapshot(
        &self,
        spec: &Spec,
        root: &Root,
        kernel: &Kernel,
        share: Share,
    ) -> Result<Snapshot> {
        // Until it is prepared, a guest is the same for both profiles.
        let parts = (&root.digest, spec.resources(), root.has_start().then_some(spec.profile));
        let parts = (self.machine(), &kernel.image.digest, parts);
        let key = self.setting.clone().update(format!("{parts:?}").as_bytes()).finalize().to_hex();
        loop {
            let draft = match self.snapshots.look_up(&key[..32]).await? {
                Lookup::Found(snapshot) => return Ok(snapshot),
                Lookup::Draft(draft) => draft,
            };
            let what = format!("a snapshot of {} with {}", spec.template, spec.resources());
            tracing::info!(target: crate::PROGRESS, "baking {what} (once)");
            let began = Instant::now();
            let bake = async {
                self.format(&draft.disk, spec.disk_mib).await?;
                self.bake(spec, root, kernel, &draft, share).await
            };
            bake.await.with_context(|| format!("can't bake {what}"))?;
            let snapshots = Arc::clone(&self.snapshots);
            blocking(move || snapshots.publish(draft)).await?;
            tracing::info!("baked {what} in {:.1?}", began.elapsed());
        }
    }

    /// Boots the draft's disk, and fills in the rest of it.
    pub async fn bake(
        &self,
        spec: &Spec,
        root: &Root,
        kernel: &Kernel,
        draft: &Snapshot,
        share: Share,
    ) -> Result<()> {
        draft.memory.set_len(spec.memory_mib * MIB)?;
        let jail = self.jail().await?;
        let initramfs = snapshot::create_for_vmm(&jail.private_path(file::INITRAMFS))?;
        kernel.write_initramfs(&initramfs, self.images.agent)?;
        let files = [
            (file::KERNEL, &kernel.image.file, Access::Read),
            (file::INITRAMFS, &initramfs, Access::Read),
            (file::TEMPLATE, &root.file, Access::Read),
            (file::MEMORY, &draft.memory, Access::Write),
            (file::STATE, &draft.state, Access::Write),
            (file::DISK, &draft.disk, Access::Write),
        ];
        jail.furnish(&files, Some(self.limits(spec, share))).await?;
        while_alive(&jail, STEP_LIMIT, self.driver.boot(&jail, spec)).await?;
        let is_saved_disk = draft.baked.is_none();
        let warming = Duration::from_millis(
            root.template.as_ref().map_or(0, |template| template.ready_timeout_ms),
        );
        let warmed = async {
            let agent = self.await_agent(&jail, spec, share).await?;
            while_alive(&jail, BOOT_LIMIT + warming, async move {
                if let Some(template) = root.template.as_ref().filter(|_| root.has_start()) {
                    agent.prepare("vm", spec.profile(), root.config()).await?;
                    match warm_up(&agent, template).await {
                        // It may trip over what it left the first time, and the files must stay in reach.
                        Err(error) if is_saved_disk => tracing::warn!("after a reboot, {error:#}"),
                        warmed => warmed?,
                    }
                } else if !is_saved_disk {
                    // What it reads and sets up is then shared, where each clone would have a copy.
                    rehearse_once(&agent, root).await?;
                }
                agent.freeze().await
            })
            .await
        };
        blame_guest(root.template.is_some() || is_saved_disk, &jail, warmed.await).await?;
        // A guest that is starved from here on would miss the hang-up, and every clone would start late.
        jail.give(spec.cpus, Share::Full).await?;
        // Time for the agent to see the hang-up, so that each clone need not.
        sleep(Duration::from_millis(300)).await;
        while_alive(&jail, BOOT_LIMIT, async {
            self.driver.pause(&jail, None).await?;
            self.driver.save(&jail, file::MEMORY, file::STATE).await
        })
        .await?;
        jail.destroy().await;
        Ok(())
    }

    /// A bake in the background is of a kernel that has yet to prove itself.
    async fn await_agent(&self, jail: &Jail, spec: &Spec, share: Share) -> Result<Agent> {
        let booted = while_alive(jail, BOOT_LIMIT, Agent::connect(&*self.driver, jail));
        if share != Share::Background {
            return booted.await;
        }
        let error = tokio::select! {
            booted = booted => match booted {
                Ok(agent) => return Ok(agent),
                Err(error) => error,
            },
            error = hang::runs_out_of_time(jail, spec.cpus) => error,
        };
        Err(hang::with_last_words(jail, error).await)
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

async fn warm_up(
    agent: &Agent,
    Template { start, ready, ready_timeout_ms, .. }: &Template,
) -> Result<()> {
    let mut last_check = None::<Finished>;
    let starting = async {
        let finished = agent.run_to_end(Agent::own_command(start)?).await?;
        ensure!(finished.has_succeeded(), "the start command {finished}");
        if !ready.is_empty() {
            std::future::pending::<()>().await;
        }
        Ok(())
    };
    let checking = async {
        while !last_check
            .insert(agent.run_to_end(Agent::own_command(ready)?).await?)
            .has_succeeded()
        {
            sleep(READY_PAUSE).await;
        }
        Ok(())
    };
    let (limit, either) = (Duration::from_millis(*ready_timeout_ms), async {
        tokio::select! {
            biased;
            ended = starting => ended,
            checked = checking, if !ready.is_empty() => checked,
        }
    });
    match (timeout(limit, either).await, last_check) {
        (Ok(warmed), _) => warmed,
        (_, Some(check)) => bail!("it was not ready after {limit:?}; the last check {check}"),
        _ if ready.is_empty() => {
            bail!("the start command still ran after {limit:?}; one that stays needs a ready check")
        }
        _ => bail!("the ready check still ran after {limit:?}"),
    }
}
