//! Follows the command through the scheduler's stages, and decides what a broken link means.

use mayfly_proto::flow::PerStream;
use mayfly_proto::process::BEING_PAUSED;
use mayfly_proto::types::RunResult;
use mayfly_scheduler::format::command::Op;
use mayfly_scheduler::format::{Decide, Finished};
use tokio::time::{Instant, timeout};
use tonic::{Code, Status};

use super::ending::Ending;
use super::link::Relayed;
use super::{Conversation, EXEC_PATIENCE, REDIAL_PAUSE};
use crate::calls::{is_busy, is_paused, unreachable};
use crate::singles::{Stage, has_ended};
use crate::workers::Target;

enum Step {
    Look,
    /// If the sandbox has finished, its worker may still hold the output.
    Attend(Target, Option<Box<Finished>>),
    End(Ending),
}

impl Conversation {
    pub(super) async fn hold(mut self) -> Result<(), Status> {
        let mut step = Step::Look;
        loop {
            step = match step {
                Step::Look => self.look().await?,
                Step::Attend(target, finished) => self.attend(target, finished).await?,
                Step::End(ending) => return self.end(ending).await,
            };
        }
    }

    async fn look(&mut self) -> Result<Step, Status> {
        self.gateway.still_allowed(&self.caller)?;
        let drained = self.drained.as_ref().map(|&(number, _)| number);
        match self.gateway.stage(&self.caller, &self.command.sandbox_id).await? {
            Stage::Placed(target) if drained != Some(target.attempt.number) => {
                return Ok(Step::Attend(target, None));
            }
            Stage::Finished(finished, target) => return self.after_finish(finished, target),
            Stage::Paused if self.new_command.is_some() => {
                if !self.gateway.wake(&self.caller, &self.command.sandbox_id).await? {
                    return Err(is_paused(&self.command.sandbox_id));
                }
            }
            Stage::Waiting | Stage::Moving | Stage::Paused | Stage::Placed(_) => {
                self.unreachable_since = None;
                self.watch.changed().await?;
            }
            Stage::Interrupted(attempt) => {
                let retry = self.delivered == PerStream::default()
                    && !self.uplink.data_sent
                    && !self.may_have_read_input;
                let decide = Decide { attempt: Some(attempt), retry };
                self.gateway.scheduler.propose(&self.caller.key, Op::Decide(decide)).await?;
            }
        }
        Ok(Step::Look)
    }

    fn after_finish(
        &mut self,
        finished: Box<Finished>,
        target: Option<Target>,
    ) -> Result<Step, Status> {
        if self.new_command.is_some() {
            let exit = finished.result.unwrap_or_default().exit;
            return Err(has_ended(&self.command.sandbox_id, exit.as_ref()));
        }
        if self.is_task() && finished.outputs.is_some() {
            return Ok(Step::End(Ending::Stored(finished)));
        }
        Ok(match (self.drained.take(), target) {
            (Some((number, link)), _) if number == finished.attempt => {
                Step::End(Ending::Delivered(finished.result.unwrap_or_default().into(), link))
            }
            (_, Some(target)) => Step::Attend(target, Some(finished)),
            (_, None) => Step::End(Ending::WithoutOutput(finished)),
        })
    }

    async fn attend(
        &mut self,
        target: Target,
        finished: Option<Box<Finished>>,
    ) -> Result<Step, Status> {
        if self.uplink.data_sent {
            return Err(Status::unavailable("the connection to the worker broke"));
        }
        Ok(match self.relay(&target).await? {
            Relayed::Ended(_, link) if self.is_task() => {
                self.drained = Some((target.attempt.number, link));
                Step::Look
            }
            Relayed::Ended(result, link) => {
                let result = RunResult { worker: target.worker, attempts: 1, ..*result };
                Step::End(Ending::Delivered(result.into(), link))
            }
            Relayed::Overtaken => Step::Look,
            Relayed::Broken(status) => match (status.code(), finished) {
                (Code::DataLoss | Code::Aborted, Some(finished)) => {
                    Step::End(Ending::WithoutOutput(finished))
                }
                _ => {
                    self.tolerate(status, &target)?;
                    drop(timeout(REDIAL_PAUSE, self.watch.woken()).await);
                    Step::Look
                }
            },
        })
    }

    /// Fails unless the worker is worth dialling again.
    fn tolerate(&mut self, status: Status, target: &Target) -> Result<(), Status> {
        match status.code() {
            Code::DataLoss if !self.is_task() => return Err(status),
            Code::FailedPrecondition
                if self.wakes_on_use && status.message().ends_with(BEING_PAUSED) => {}
            Code::NotFound
            | Code::InvalidArgument
            | Code::FailedPrecondition
            | Code::ResourceExhausted => return Err(status),
            _ if is_busy(&status) => self.unreachable_since = None,
            _ if self.new_command.is_some()
                && self.unreachable_since.get_or_insert_with(Instant::now).elapsed()
                    >= EXEC_PATIENCE =>
            {
                return Err(unreachable(target));
            }
            _ => {}
        }
        Ok(())
    }
}
