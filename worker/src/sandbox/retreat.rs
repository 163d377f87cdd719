//! How a sandbox leaves when its owner has not asked it to: for a rollout, or a revocation's deadline.
//!
//! ```text
//! the deadline nears ─► a task ends
//!                    └► a sandbox: freeze, for a while at most ─► stop the VM ─► save, until that works
//! ```

use std::time::Duration;

use anyhow::Result;
use mayfly_proto::types::{Exit, Outcome, Revocation};
use mayfly_proto::unix_time;
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tonic::Status;

use super::journal::Record;
use super::life::{Machine, Surroundings};
use super::saving::FREEZE_LIMIT;
use super::{Sandbox, tenure};
use crate::agent::Agent;
use crate::factory::while_alive;
use crate::jail::Jail;
use crate::saved::Packed;
use crate::upgrade::Platform;

/// For a VM to be killed or stopped.
const LAST_MOMENT: Duration = Duration::from_secs(1);
/// For a guest to freeze its processes and flush its disk. It has this long even if the deadline is
/// nearer, or its latest files would be lost.
const FLUSH_LIMIT: Duration = Duration::from_secs(30);
/// For an agent to answer, in a VM that has probably been stopped already.
const KNOCK_LIMIT: Duration = Duration::from_secs(5);
pub(super) const SAVE_RETRY: Duration = Duration::from_secs(5);

impl Sandbox {
    fn can_be_saved(&self) -> bool {
        !self.is_task() && !self.has_old_agent
    }

    /// Whether it is to pause as soon as it can, so that it goes on elsewhere.
    pub fn set_vacating(&self, is_told: bool) {
        let must = is_told && self.can_be_saved();
        self.state
            .send_if_modified(|state| std::mem::replace(&mut state.must_vacate, must) != must);
    }

    pub(super) async fn is_told_to_vacate(&self) {
        drop(self.state.subscribe().wait_for(|state| state.must_vacate).await);
    }

    /// The caller is to try again, and will then find it on another worker.
    pub(super) fn refuse_if_moving(&self) -> Result<(), Status> {
        let state = self.state.borrow();
        if state.is_moving && state.ended.as_ref().is_none_or(|ended| ended.vacated) {
            let id = &self.attempt.sandbox_id;
            return Err(Status::unavailable(format!("{id} is moving to another worker")));
        }
        Ok(())
    }

    /// Once this has succeeded, the VM may go.
    pub(super) async fn store_pause(&self, packed: Result<Packed>) -> Result<()> {
        let paused = Some(packed?.store(&self.schedulers).await?);
        let vacated = self.state.borrow().is_moving;
        self.journal.append(&Record { paused: paused.clone(), vacated, ..Record::default() })?;
        self.state.send_modify(|state| state.paused = paused);
        Ok(())
    }

    pub(super) async fn nears_deadline(&self, around: &Surroundings) -> Revocation {
        let notice = LAST_MOMENT + if self.can_be_saved() { FREEZE_LIMIT } else { Duration::ZERO };
        Platform::nears_deadline(
            around.platform.subscribe(),
            &self.kernel,
            &self.vmm_version,
            notice,
        )
        .await
    }

    /// Takes the VM at whatever step it was interrupted, and never lets its processes go on.
    pub(super) async fn retreat(
        &self,
        revocation: &Revocation,
        Machine { jail, agent, .. }: &mut Machine,
        around: &Surroundings,
    ) -> Exit {
        if let Some(jail) = jail.as_ref().filter(|_| self.can_be_saved()) {
            let saved = async {
                // A VMM that is busy with an earlier save does not answer, and is stopped already.
                if let Err(error) = self.stop_for_good(jail, agent.take(), revocation, around).await
                {
                    anyhow::ensure!(jail.is_alive(), error);
                }
                while let Err(error) = self.store_pause(self.pack(jail, agent, around).await).await
                {
                    anyhow::ensure!(jail.is_alive(), error);
                    tracing::warn!(id = self.attempt.sandbox_id, "can't save yet: {error:#}");
                    sleep(SAVE_RETRY).await;
                }
                Ok(())
            };
            match saved.await {
                Ok(()) => return tenure::paused(),
                Err(error) => {
                    tracing::error!(id = self.attempt.sandbox_id, "can't save: {error:#}")
                }
            }
        }
        let _only_costs_a_repeat =
            self.journal.append(&Record { revoked: true, ..Record::default() });
        self.state.send_modify(|state| state.is_revoked = true);
        Exit::because(Outcome::Cancelled, revocation.explanation())
    }

    /// A guest that does not flush in time is stopped all the same, and loses what it had not written.
    async fn stop_for_good(
        &self,
        jail: &Jail,
        mut agent: Option<Agent>,
        revocation: &Revocation,
        around: &Surroundings,
    ) -> Result<()> {
        let left = Duration::from_millis(revocation.deadline_unix_ms)
            .saturating_sub(unix_time() + LAST_MOMENT);
        let (driver, end) = (&*around.pool.factory.driver, Instant::now() + FLUSH_LIMIT.max(left));
        let patience = if self.state.borrow().is_stopped { KNOCK_LIMIT } else { FLUSH_LIMIT };
        self.state.send_modify(|state| {
            (state.remote, state.saving) = (None, None);
            (state.is_pausing, state.is_moving) = (true, true);
        });
        let freeze = async {
            let agent = match &mut agent {
                Some(agent) => agent,
                none => none.insert(timeout(patience, Agent::connect(driver, jail)).await??),
            };
            agent.freeze().await
        };
        if !matches!(timeout_at(end, freeze).await, Ok(Ok(()))) {
            tracing::warn!(
                id = self.attempt.sandbox_id,
                "the guest did not confirm that it has flushed"
            );
        }
        while_alive(jail, FLUSH_LIMIT, driver.pause(jail, agent)).await
    }
}
