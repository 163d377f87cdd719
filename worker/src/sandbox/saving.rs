//! Saves a sandbox, which then either goes on or pauses.
//!
//! ```text
//! drop the commands' streams ─► freeze ─► stop the VM ─► pack ─┬─► store ─► paused
//!  on any failure, or for a snapshot or a fork: go on ◄────────┘
//! ```

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use mayfly_proto::types::Saved;
use tokio::sync::oneshot;
use tokio::time::timeout;
use tonic::Status;

use super::Sandbox;
use super::journal::Record;
use super::life::Surroundings;
use crate::agent::Agent;
use crate::blocking;
use crate::image::Root;
use crate::jail::Jail;
use crate::saved::{Depot, Kept, Packed, Remains};
use crate::vmm::file;

/// Flushing the guest's disk takes most of it.
pub(super) const FREEZE_LIMIT: Duration = Duration::from_secs(120);

pub enum SaveRequest {
    /// The VM goes on while the caller stores it.
    Snapshot(oneshot::Sender<Result<Packed>>),
    /// The same, but only what it was restored from is to be stored.
    Fork(oneshot::Sender<Result<(Packed, Kept)>>),
    /// It is answered only if it fails.
    Pause(oneshot::Sender<anyhow::Error>),
}

impl Sandbox {
    /// Unless `copies` is zero, the depot keeps it for that many.
    pub async fn save(
        &self,
        pause: bool,
        copies: u32,
        depot: &Arc<Depot>,
    ) -> Result<Saved, Status> {
        if self.is_task() {
            return Err(Status::failed_precondition("only a sandbox can be saved"));
        }
        self.require_new_agent()?;
        let saved = async {
            if pause {
                let (reply, failure) = oneshot::channel();
                drop(self.saves.send(SaveRequest::Pause(reply)).await);
                failure.await.ok().map(Err)
            } else if copies > 0 {
                let (reply, forked) = oneshot::channel();
                drop(self.saves.send(SaveRequest::Fork(reply)).await);
                let forked = forked.await.ok()?;
                let keep = async {
                    let (origin, kept) = forked?;
                    Ok(depot.keep(origin.store(&self.schedulers).await?, kept, copies))
                };
                Some(keep.await)
            } else {
                let (reply, packed) = oneshot::channel();
                drop(self.saves.send(SaveRequest::Snapshot(reply)).await);
                let packed = packed.await.ok()?;
                Some(async { packed?.store(&self.schedulers).await }.await)
            }
        };
        if let Some(saved) = saved.await {
            return saved.map_err(|error| {
                Status::failed_precondition(format!(
                    "can't save {}: {error:#}",
                    self.attempt.sandbox_id
                ))
            });
        }
        let paused = self
            .state
            .subscribe()
            .wait_for(|state| state.ended.is_some())
            .await
            .ok()
            .and_then(|state| state.paused.clone());
        if pause {
            self.refuse_if_moving()?;
        }
        paused.ok_or_else(|| {
            Status::failed_precondition(format!("{} has ended", self.attempt.sandbox_id))
        })
    }

    pub(super) async fn pack(
        &self,
        jail: &Jail,
        agent: &mut Option<Agent>,
        around: &Surroundings,
    ) -> Result<Packed> {
        let (origin, remains) = self.stand_still(jail, agent, around).await?;
        let (depot, commands) = (Arc::clone(&around.depot), self.pack_commands()?);
        blocking(move || depot.pack(origin, remains, commands)).await
    }

    pub(super) async fn pack_for_copies(
        &self,
        jail: &Jail,
        agent: &mut Option<Agent>,
        around: &Surroundings,
    ) -> Result<(Packed, Kept)> {
        let (depot, old) = (Arc::clone(&around.depot), jail.shared(file::MEMORY).await?);
        let (memory, stopped) = tokio::join!(
            blocking(move || depot.draft_copy(&old)),
            self.stand_still(jail, agent, around)
        );
        let ((origin, remains), memory) = (stopped?, memory?);
        let (depot, commands) = (Arc::clone(&around.depot), self.pack_commands()?);
        blocking(move || depot.pack_for_copies(origin, remains, memory, commands)).await
    }

    /// Also returns what the VM was restored from. No command's stream may be open. Afterwards there
    /// is an agent only if the VM was never stopped.
    async fn stand_still(
        &self,
        jail: &Jail,
        agent: &mut Option<Agent>,
        around: &Surroundings,
    ) -> Result<(Saved, Remains)> {
        let factory = &around.pool.factory;
        let from =
            async |name| jail.shared(name).await.with_context(|| format!("its jail has no {name}"));
        let (memory, disk, root) =
            (from(file::MEMORY).await?, from(file::ORIGIN).await?, from(file::TEMPLATE).await?);
        let root = Some(root).filter(|_| self.template.is_none());
        let mut origin = Saved {
            machine: factory.machine(),
            kernel: self.kernel.clone(),
            ..self.saved.clone().unwrap_or_default()
        };
        if root.is_none() {
            origin.root_digest = Root::digest_for(&self.spec.template_digest);
        } else if self.saved.is_none() {
            // It may have been built again since the VM started.
            let inode = |file: &File| file.metadata().map(|meta| meta.ino()).ok();
            let base = factory
                .images
                .built_in(&self.spec.template)
                .ok()
                .filter(|base| inode(&base.file) == root.as_ref().and_then(inode));
            origin.root_digest = base.map(|base| base.digest.clone()).unwrap_or_default();
        }
        if self.saved.is_none() || self.reboots {
            (origin.memory, origin.disk) = Default::default();
            let bases = [&memory, &disk].into_iter().chain(&root).map(File::try_clone);
            around.depot.pack_bases(bases.collect::<Result<_, _>>()?).await?;
        }
        self.note_stopped(true)?;
        if let Some(live) = agent.as_ref()
            && let Err(error) = async { timeout(FREEZE_LIMIT, live.freeze()).await? }.await
        {
            let _its_commands_will_tell = timeout(FREEZE_LIMIT, self.thaw(live)).await;
            bail!("the guest did not stand still: {error:#}");
        }
        let (written, state) = factory.save(jail, &self.spec, agent.take()).await?;
        let remains = Remains {
            memory: (written, memory),
            disk: (File::open(jail.private_path(file::DISK))?, disk),
            state,
            root,
            unstored: self.journal.read()?.unstored.unwrap_or_default(),
        };
        Ok((origin, remains))
    }

    pub(super) async fn thaw(&self, agent: &Agent) -> Result<()> {
        agent
            .prepare(
                "",
                self.spec.profile(),
                self.template.as_ref().and_then(|template| template.config.clone()),
            )
            .await?;
        self.note_stopped(false)
    }

    fn note_stopped(&self, is_stopped: bool) -> Result<()> {
        self.journal.append(&Record { is_stopped: Some(is_stopped), ..Record::default() })?;
        self.state.send_modify(|state| state.is_stopped = is_stopped);
        Ok(())
    }
}
