//! A sandbox's time in its VM: running commands, and stopping now and then to be saved.

use std::convert::Infallible;
use std::future::pending;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use mayfly_proto::types::{Exit, Outcome};
use tokio::time::{Instant, sleep_until};

use super::Sandbox;
use super::collect::Courier;
use super::life::{Life, Machine, Surroundings, fault};
use super::relay::{self, Job};
use super::retreat::SAVE_RETRY;
use super::saving::SaveRequest;
use super::transcript::Fatal;
use crate::agent::Agent;
use crate::jail::Jail;
use crate::pool::Ticket;

/// For a sandbox that can't pause at the end of its lifetime, before it is ended after all.
const PAUSE_TRIES: usize = 10;
const PAUSE_RETRY: Duration = Duration::from_secs(30);

pub fn paused() -> Exit {
    Exit::because(Outcome::Cancelled, "the sandbox was paused")
}

impl Life {
    /// Fills `vm`, unless that has its jail already, and runs commands in it until it must end.
    pub(super) async fn occupy(
        &mut self,
        ticket: Option<Ticket>,
        vm: &mut Machine,
        courier: &Courier<'_>,
        around: &Surroundings,
    ) -> Result<Infallible, Exit> {
        let sandbox = Arc::clone(&self.sandbox);
        let staged = match &sandbox.inputs {
            Some(inputs) => Some(courier.fetch(inputs).await.map_err(fault)?),
            None => None,
        };
        let jail = match &mut vm.jail {
            Some(jail) => {
                vm.agent = Some(sandbox.adopt(jail, around).await?);
                jail
            }
            none => {
                let (jail, agent) = sandbox.obtain(ticket, around).await?;
                vm.agent = Some(agent);
                none.insert(jail)
            }
        };
        vm.span = sandbox.span("guest", SystemTime::now()).map(Box::new);
        if !sandbox.is_task() {
            around.news.post(|report| report.ready.push(sandbox.attempt.clone()));
        }
        let feed = async {
            if let Some((staged, main)) = staged.zip(sandbox.main()) {
                staged.feed(&main).await.map_err(fault)?;
            }
            pending().await
        };
        tokio::select! {
            biased;
            ended = self.serve(jail, &mut vm.agent, around) => ended,
            ended = feed => ended,
        }
    }

    async fn serve(
        &mut self,
        jail: &Jail,
        connection: &mut Option<Agent>,
        around: &Surroundings,
    ) -> Result<Infallible, Exit> {
        let (sandbox, mut jobs) = (Arc::clone(&self.sandbox), Vec::new());
        let (mut failed_pauses, mut next_try) = (0, Instant::now());
        let mut next_move = next_try;
        for save in 0.. {
            let agent = match &mut *connection {
                Some(agent) => agent,
                none => none.insert(sandbox.reconnect(jail, around).await?),
            };
            sandbox.state.send_modify(|state| {
                (state.remote, state.saving) = (Some(agent.remote()), None);
                (state.is_pausing, state.is_moving) = (false, false);
            });
            let mut is_moving = false;
            let request = tokio::select! {
                biased;
                request = self.run_commands(jail, agent, &mut jobs) => Some(request?),
                () = async { sleep_until(next_try).await; sandbox.expires(true).await }, if !sandbox.is_task() => None,
                () = async { sandbox.is_told_to_vacate().await; sleep_until(next_move).await }, if !sandbox.is_task() => {
                    is_moving = true;
                    None
                }
            };
            let is_pausing = matches!(request, Some(SaveRequest::Pause(_)) | None);
            sandbox.state.send_modify(|state| {
                (state.remote, state.saving, state.is_pausing) = (None, Some(save), is_pausing);
                state.is_moving = is_moving;
            });
            // Input that was on its way is lost, and its senders must start over.
            jobs.iter()
                .for_each(|job| job.spool.progress.send_modify(|progress| progress.breaks += 1));
            let reply = match request {
                Some(SaveRequest::Snapshot(reply)) => {
                    drop(reply.send(sandbox.pack(jail, connection, around).await));
                    continue;
                }
                Some(SaveRequest::Fork(reply)) => {
                    drop(reply.send(sandbox.pack_for_copies(jail, connection, around).await));
                    continue;
                }
                Some(SaveRequest::Pause(reply)) => Some(reply),
                None => None,
            };
            let packed = sandbox.pack(jail, connection, around).await;
            match (sandbox.store_pause(packed).await, reply) {
                (Ok(()), _) => return Err(paused()),
                (Err(error), Some(reply)) => drop(reply.send(error)),
                (Err(error), None) if is_moving => {
                    tracing::warn!(id = sandbox.attempt.sandbox_id, "can't move yet: {error:#}");
                    next_move = Instant::now() + SAVE_RETRY;
                }
                (Err(error), None) if failed_pauses + 1 == PAUSE_TRIES => {
                    return Err(Exit::because(
                        Outcome::Timeout,
                        format!(
                            "the sandbox reached the end of its lifetime, and can't pause: {error:#}"
                        ),
                    ));
                }
                (Err(error), None) => {
                    tracing::warn!(id = sandbox.attempt.sandbox_id, "can't pause yet: {error:#}");
                    (failed_pauses, next_try) = (failed_pauses + 1, Instant::now() + PAUSE_RETRY);
                }
            }
        }
        unreachable!("there is always another save")
    }

    /// Takes up those of `jobs` that have not ended, and adds each new one.
    async fn run_commands(
        &mut self,
        jail: &Jail,
        agent: &Agent,
        jobs: &mut Vec<Arc<Job>>,
    ) -> Result<SaveRequest, Exit> {
        let (sandbox, is_running) =
            (&self.sandbox, |job: &Arc<Job>| job.spool.progress.borrow().exit.is_none());
        jobs.retain(is_running);
        let mut running =
            FuturesUnordered::from_iter(jobs.iter().map(|job| sandbox.run(agent, Arc::clone(job))));
        let mut alerts = std::pin::pin!(sandbox.hear_alerts(agent));
        loop {
            tokio::select! {
                biased;
                Some(end) = running.next() => if let Err(exit) = end {
                    sandbox.gate.settle().await;
                    return Err(exit);
                },
                Some(job) = self.jobs.recv() => {
                    let job = Arc::new(job);
                    jobs.retain(is_running);
                    jobs.push(Arc::clone(&job));
                    running.push(sandbox.run(agent, job));
                }
                ending = jail.ended() => return Err(sandbox.judge(&ending)),
                never = &mut alerts => match never {},
                Some(request) = self.saves.recv() => return Ok(request),
            }
        }
    }
}

impl Sandbox {
    /// Fails with the sandbox's end, if this command brings it about.
    async fn run(&self, agent: &Agent, job: Arc<Job>) -> Result<(), Exit> {
        let (began, spool) = (self.witness.now(), Arc::clone(&job.spool));
        let started = SystemTime::now();
        let ended = relay::run(self, agent, &job).await;
        // Its input has nowhere to go now.
        job.inputs.lock().await.close();
        let (exit, release) =
            match ended.and_then(|(exit, release)| Ok((self.review(exit, began)?, release))) {
                Ok((exit, _)) | Err(Fatal(exit)) if self.is_task() => return Err(exit),
                Ok(ended) => ended,
                Err(Fatal(exit)) => {
                    self.retire(spool, exit.clone());
                    return Err(exit);
                }
            };
        if let Some(span) = self.span("command", started) {
            span.with_ending((&exit).into()).end();
        }
        let recorded = self.note_exit(&spool, &exit, false);
        self.retire(spool, exit);
        if recorded.is_ok() {
            release.send().await;
        }
        let _the_next_command_will_tell = agent.keep_spare_line().await;
        Ok(())
    }
}
