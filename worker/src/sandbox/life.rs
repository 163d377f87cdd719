//! The one tokio task that owns a sandbox's VM.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use mayfly_proto::fleet::{Attempt, Ended, Policy};
use mayfly_proto::limits::{MAX_INLINE_BYTES, MAX_REASON_BYTES};
use mayfly_proto::membership::Member;
use mayfly_proto::types::{Exit, Outcome, Outputs};
use mayfly_proto::{saturate, unix_time};
use mayfly_telemetry::trace::Span;
use tokio::sync::{mpsc, watch};
use tokio::time::{sleep, timeout};

use super::Sandbox;
use super::collect::Courier;
use super::journal::Record;
use super::relay::Job;
use super::saving::SaveRequest;
use crate::agent::Agent;
use crate::egress::Uplink;
use crate::evidence::Locker;
use crate::host;
use crate::image::{Kernels, Unfit};
use crate::jail::{Claim, Jail};
use crate::link::News;
use crate::pool::{Lease, Pool, Ticket};
use crate::saved::Depot;
use crate::upgrade::Platform;

/// How long output waits for its caller once the sandbox has ended.
const OUTPUT_RETENTION: Duration = Duration::from_secs(3600);
const SHORTEST_RETENTION: Duration = Duration::from_secs(30);

/// Where a sandbox's VM comes from.
pub enum Source {
    /// With no ticket, something must be fetched first.
    New(Option<Ticket>),
    /// An earlier run of the worker left it running.
    Jail(Claim),
    /// An earlier run of the worker saw its command end, and had yet to hand in the outputs.
    Spent(Exit),
}

pub struct Surroundings {
    pub pool: Arc<Pool>,
    pub news: Arc<News>,
    pub member: Arc<Member>,
    pub uplink: Arc<Uplink>,
    pub locker: Arc<Locker>,
    pub depot: Arc<Depot>,
    pub kernels: Arc<Kernels>,
    pub platform: watch::Sender<Platform>,
}

pub struct Life {
    pub sandbox: Arc<Sandbox>,
    pub(super) jobs: mpsc::Receiver<Job>,
    pub(super) saves: mpsc::Receiver<SaveRequest>,
}

pub(super) fn fault(error: impl Into<anyhow::Error>) -> Exit {
    let error = error.into();
    Exit::because(
        if error.is::<Unfit>() { Outcome::Crashed } else { Outcome::InfraError },
        format!("{:.MAX_REASON_BYTES$}", format!("{error:#}")),
    )
}

/// A sandbox's VM in parts, since one that is taken back has a jail before it has an agent.
#[derive(Default)]
pub(super) struct Machine {
    pub jail: Option<Jail>,
    pub agent: Option<Agent>,
    /// Open from when it can run commands, if it is traced.
    pub span: Option<Box<Span>>,
}

impl Life {
    /// From a lease to a reported end.
    pub async fn live(&mut self, lease: Lease, source: Source, around: &Surroundings) {
        let sandbox = Arc::clone(&self.sandbox);
        let courier = Courier { schedulers: &sandbox.schedulers, scratch: &sandbox.journal.folder };
        let (began, mut vm) = (Instant::now(), Machine::default());
        // Before any stop is heeded, or a VM that is to be quarantined would be destroyed unseen.
        let source = match source {
            Source::Jail(claim) => match claim.open().await {
                Ok(jail) => {
                    vm.jail = Some(jail);
                    Ok(None)
                }
                Err(ending) => Err(sandbox.judge(&ending)),
            },
            Source::New(ticket) => Ok(ticket),
            Source::Spent(exit) => Err(exit),
        };
        let stay = async {
            let ticket = source?;
            let revocation = tokio::select! {
                // A VM that is taken back after its deadline must not be set going.
                biased;
                revocation = sandbox.nears_deadline(around) => revocation,
                ended = self.occupy(ticket, &mut vm, &courier, around) => return ended,
            };
            Err(sandbox.retreat(&revocation, &mut vm, around).await)
        };
        let mut exit = tokio::select! {
            biased;
            exit = sandbox.stopped() => exit,
            Err(exit) = stay => exit,
            never = sandbox.witness.keep_testifying(&sandbox.schedulers) => match never {},
        };
        if let Some(span) = vm.span.take() {
            span.with_ending((&exit).into()).end();
        }
        let teardown = sandbox.span("teardown", SystemTime::now()).map(Box::new);
        sandbox.state.send_modify(|state| state.remote = None);
        sandbox.gate.close().await;
        sandbox.conclude(&mut exit, vm.jail.as_ref(), around).await;
        if exit.run_us == 0 && vm.jail.is_some() {
            exit.run_us = saturate(began.elapsed().as_micros());
        }
        self.jobs.close();
        self.saves.close();
        while self.jobs.try_recv().is_ok() || self.saves.try_recv().is_ok() {}

        let small =
            sandbox.main().is_some_and(|main| main.stored_bytes() <= MAX_INLINE_BYTES as u64);
        // Whoever stops a VM is told so only once it is dead. A quick result need not wait for that.
        let quick = small && matches!(exit.outcome(), Outcome::Exited | Outcome::Signaled);
        if let Some(jail) = vm.jail.take_if(|_| !quick) {
            sandbox.note_main_exit(&exit);
            jail.destroy().await;
        }
        let mut outputs = None;
        if let Some(main) = sandbox.main().filter(|_| small || sandbox.inputs.is_some()) {
            tokio::select! {
                biased;
                handed_in = courier.hand_in(&main) => match handed_in {
                    Ok(all) => outputs = Some(Outputs { paths: sandbox.output_paths.clone(), ..all }),
                    Err(error) => exit = fault(error),
                },
                () = sandbox.forgotten() => {}
            }
        }
        drop(lease);
        sandbox.witness.testify(&sandbox.schedulers).await;
        let Attempt { sandbox_id: id, number: attempt } = &sandbox.attempt;
        tracing::debug!(id, attempt, outcome = exit.outcome().name(), "an attempt has ended");
        sandbox.end(exit, outputs, &around.news);
        if let Some(span) = teardown {
            if let Some(jail) = vm.jail {
                jail.destroy().await;
            }
            span.end();
        }
    }

    /// Waits until nobody can need the sandbox's record or output, and deletes them.
    pub async fn linger(self) {
        let sandbox = self.sandbox;
        sandbox.forgotten().await;
        let scheduler_has_all = sandbox
            .state
            .borrow()
            .ended
            .as_ref()
            .is_some_and(|ended| ended.outputs.is_some() || ended.paused.is_some());
        if !scheduler_has_all && sandbox.inputs.is_none() {
            let _only_costs_a_repeated_report =
                sandbox.journal.append(&Record { forgotten: true, ..Record::default() });
            let spools: Vec<_> = sandbox.commands.lock().by_id.values().cloned().collect();
            let all_taken = async {
                for spool in spools {
                    drop(spool.progress.subscribe().wait_for(|progress| progress.released).await);
                }
            };
            let room_is_needed = async {
                sleep(SHORTEST_RETENTION).await;
                while !host::is_short_of_disk(&sandbox.journal.folder) {
                    sleep(SHORTEST_RETENTION).await;
                }
            };
            tokio::select! {
                _ = timeout(OUTPUT_RETENTION, all_taken) => {}
                () = room_is_needed => {}
            }
        }
        if let Err(error) = tokio::fs::remove_dir_all(&sandbox.journal.folder).await {
            tracing::error!(id = sandbox.attempt.sandbox_id, "can't delete its output: {error}");
        }
    }
}

impl Sandbox {
    async fn forgotten(&self) {
        drop(self.state.subscribe().wait_for(|state| state.forgotten).await);
    }

    async fn stopped(&self) -> Exit {
        let mut halt = self.witness.halt.subscribe();
        let stop =
            async { halt.wait_for(Option::is_some).await.ok()?.clone().map(|halt| halt.exit) };
        let expiry = async {
            self.expires(false).await;
            // A save that was asked for in time is seen through.
            let under_way = self.state.borrow().saving;
            drop(
                self.state
                    .subscribe()
                    .wait_for(|state| under_way.is_none() || state.saving != under_way)
                    .await,
            );
        };
        tokio::select! {
            exit = stop => exit.unwrap_or_default(),
            () = expiry, if !self.is_task() => Exit::because(Outcome::Timeout, "the sandbox reached the end of its lifetime"),
        }
    }

    /// Returns at the end of its lifetime, if `into_pause` says what is to happen then.
    pub(super) async fn expires(&self, into_pause: bool) {
        let mut policies = self.gate.watch_policy();
        loop {
            let Policy { ends_unix_ms, pause_at_end, .. } = policies.borrow_and_update().given;
            let first_end =
                Duration::from_micros(self.accepted_unix_us) + self.lifetime.unwrap_or_default();
            let end =
                if ends_unix_ms == 0 { first_end } else { Duration::from_millis(ends_unix_ms) };
            tokio::select! {
                () = sleep(end.saturating_sub(unix_time())), if pause_at_end == into_pause => return,
                _ = policies.changed() => {}
            }
        }
    }

    /// Otherwise a restart between the VM's death and the report would pass for a fault of the host.
    fn note_main_exit(&self, exit: &Exit) {
        if let Some(main) = self.main() {
            let _the_end_is_recorded_again = self.note_exit(&main, exit, false);
        }
    }

    fn end(&self, exit: Exit, outputs: Option<Outputs>, news: &News) {
        let (warm, nothing_ran) = (self.state.borrow().warm, !self.state.borrow().has_vm);
        let paused = self.state.borrow().paused.clone();
        let ended = Ended {
            attempt: Some(self.attempt.clone()),
            start_us: self.main().map_or(0, |main| main.progress.borrow().start_us),
            exit: Some(exit.clone()),
            warm,
            nothing_ran,
            outputs,
            evidence: self.state.borrow().evidence.clone(),
            vacated: paused.is_some() && self.state.borrow().is_moving,
            revoked: self.state.borrow().is_revoked,
            paused,
        };
        if let Err(error) =
            self.journal.append(&Record { ended: Some(ended.clone()), ..Record::default() })
        {
            tracing::error!(id = self.attempt.sandbox_id, "can't record its end: {error}");
        }
        let commands = self.commands.lock();
        self.state.send_modify(|state| state.ended = Some(ended.clone()));
        let is_paused = ended.paused.is_some();
        news.post(|report| report.ended.push(ended));
        for spool in commands.by_id.values() {
            spool.progress.send_modify(|progress| {
                if is_paused {
                    progress.breaks += 1;
                } else {
                    progress.exit.get_or_insert_with(|| self.cut_short(&exit));
                }
            });
        }
    }
}
