//! The one tokio task that owns a sandbox's VM.

use std::future::pending;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use mayfly_proto::fleet::Ended;
use mayfly_proto::limits::MAX_INLINE_BYTES;
use mayfly_proto::membership::Member;
use mayfly_proto::saturate;
use mayfly_proto::types::{Exit, Outcome, Outputs};
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};

use super::collect::Courier;
use super::journal::Record;
use super::relay::{self, Job};
use super::transcript::Fatal;
use super::{Sandbox, now_us};
use crate::agent::Agent;
use crate::egress::Uplink;
use crate::evidence::Locker;
use crate::factory::Vm;
use crate::host;
use crate::jail::{Claim, Jail};
use crate::link::News;
use crate::pool::{Lease, Pool, Ticket};

/// How long output waits for its caller once the sandbox has ended.
const OUTPUT_RETENTION: Duration = Duration::from_secs(3600);
const SHORTEST_RETENTION: Duration = Duration::from_secs(30);
const ADOPTION_LIMIT: Duration = Duration::from_secs(120);

/// Where a sandbox's VM comes from.
pub enum Source {
    Pool(Ticket),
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
}

pub struct Life {
    pub sandbox: Arc<Sandbox>,
    pub(super) jobs: mpsc::Receiver<Job>,
}

fn fault(error: impl Into<anyhow::Error>) -> Exit {
    Exit::because(Outcome::InfraError, format!("{:#}", error.into()))
}

/// A sandbox's VM in parts, since one that is taken back has a jail before it has an agent.
#[derive(Default)]
struct Machine {
    jail: Option<Jail>,
    agent: Option<Agent>,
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
                    None
                }
                Err(ending) => Some(Err(sandbox.judge(&ending))),
            },
            Source::Pool(ticket) => Some(Ok(ticket)),
            Source::Spent(exit) => Some(Err(exit)),
        };
        let mut exit = tokio::select! {
            biased;
            exit = sandbox.stopped() => exit,
            Err(exit) = async { self.occupy(source.transpose()?, &mut vm, &courier, around).await } => exit,
            never = sandbox.witness.keep_testifying(&sandbox.schedulers) => match never {},
        };
        sandbox.gate.close().await;
        sandbox.conclude(&mut exit, vm.jail.as_ref(), around).await;
        if exit.run_us == 0 && vm.jail.is_some() {
            exit.run_us = saturate(began.elapsed().as_micros());
        }
        self.jobs.close();
        while self.jobs.try_recv().is_ok() {}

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
        sandbox.end(exit, outputs, &around.news);
    }

    /// Fills `vm`, and runs commands in it until it must end. With no ticket, it has its jail.
    async fn occupy(
        &mut self,
        ticket: Option<Ticket>,
        vm: &mut Machine,
        courier: &Courier<'_>,
        around: &Surroundings,
    ) -> Result<std::convert::Infallible, Exit> {
        let sandbox = &self.sandbox;
        let staged = match &sandbox.inputs {
            Some(inputs) => Some(courier.fetch(inputs).await.map_err(fault)?),
            None => None,
        };
        let (jail, agent) = sandbox.obtain(ticket, vm, &around.pool).await?;
        let mut alerts = std::pin::pin!(sandbox.hear_alerts(agent));
        if !sandbox.is_task() {
            around.news.post(|report| report.ready.push(sandbox.attempt.clone()));
        }
        let mut feed = std::pin::pin!(async {
            if let Some((staged, main)) = staged.zip(sandbox.main()) {
                staged.feed(&main).await?;
            }
            pending::<anyhow::Result<()>>().await
        });
        let mut running = FuturesUnordered::new();
        loop {
            tokio::select! {
                biased;
                Some(end) = running.next() => if let Err(exit) = end {
                    sandbox.gate.settle().await;
                    return Err(exit);
                },
                Some(job) = self.jobs.recv() => running.push(sandbox.run(agent, job)),
                ending = jail.ended() => return Err(sandbox.judge(&ending)),
                never = &mut alerts => match never {},
                Err(error) = &mut feed => return Err(fault(error)),
            }
        }
    }

    /// Waits until nobody can need the sandbox's record or output, and deletes them.
    pub async fn linger(self) {
        let sandbox = self.sandbox;
        sandbox.forgotten().await;
        let scheduler_has_all =
            sandbox.state.borrow().ended.as_ref().is_some_and(|ended| ended.outputs.is_some());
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
            tracing::error!("can't delete the output of {}: {error}", sandbox.attempt.sandbox_id);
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
        let age = Duration::from_micros(now_us().saturating_sub(self.accepted_unix_us));
        tokio::select! {
            exit = stop => exit.unwrap_or_default(),
            () = sleep(self.lifetime.unwrap_or_default().saturating_sub(age)), if !self.is_task() => {
                Exit::because(Outcome::Timeout, "the sandbox reached the end of its lifetime")
            }
        }
    }

    async fn obtain<'a>(
        &self,
        ticket: Option<Ticket>,
        vm: &'a mut Machine,
        pool: &Pool,
    ) -> Result<(&'a Jail, &'a Agent), Exit> {
        if let Some(ticket) = ticket {
            let warm = matches!(ticket, Ticket::Warm(_));
            let Vm { jail, agent, wire } = ticket.redeem().await.map_err(fault)?;
            let record = Record { jail: jail.name().into(), warm, ..Record::default() };
            self.journal.append(&record).map_err(fault)?;
            self.state.send_modify(|state| (state.has_vm, state.warm) = (true, warm));
            self.gate.open(wire);
            return Ok((vm.jail.insert(jail), vm.agent.insert(agent)));
        }
        let jail = vm.jail.as_ref().expect("with no ticket, there is a jail");
        match jail.listen().await {
            Ok(wire) => self.gate.open(wire),
            Err(error) if self.gate.has_egress() && jail.is_alive() => return Err(fault(error)),
            // A release that gave VMs no network made this jail, or its VMM has just died.
            Err(_) => {}
        }
        tokio::select! {
            ending = jail.ended() => Err(self.judge(&ending)),
            connected = timeout(ADOPTION_LIMIT, Agent::connect(&*pool.factory.driver, jail)) => match connected {
                Ok(Ok(agent)) => Ok((jail, vm.agent.insert(agent))),
                _ => Err(Exit::because(Outcome::Crashed, "the guest's agent went silent")),
            },
        }
    }

    /// Fails with the sandbox's end, if this command brings it about.
    async fn run(&self, agent: &Agent, job: Job) -> Result<(), Exit> {
        let began = self.witness.now();
        let spool = Arc::clone(&job.spool);
        let (exit, release) = match relay::run(self, agent, job)
            .await
            .and_then(|(exit, release)| Ok((self.review(exit, began)?, release)))
        {
            Ok((exit, _)) | Err(Fatal(exit)) if self.is_task() => return Err(exit),
            Ok(ended) => ended,
            Err(Fatal(exit)) => {
                self.retire(spool, exit.clone());
                return Err(exit);
            }
        };
        let recorded = self.note_exit(&spool, &exit, false);
        self.retire(spool, exit);
        if recorded.is_ok() {
            release.send().await;
        }
        let _the_next_command_will_tell = agent.keep_spare_line().await;
        Ok(())
    }

    /// Otherwise a restart between the VM's death and the report would pass for a fault of the host.
    fn note_main_exit(&self, exit: &Exit) {
        if let Some(main) = self.main() {
            let _the_end_is_recorded_again = self.note_exit(&main, exit, false);
        }
    }

    fn end(&self, exit: Exit, outputs: Option<Outputs>, news: &News) {
        let (warm, nothing_ran) = (self.state.borrow().warm, !self.state.borrow().has_vm);
        let ended = Ended {
            attempt: Some(self.attempt.clone()),
            start_us: self.main().map_or(0, |main| main.progress.borrow().start_us),
            exit: Some(exit.clone()),
            warm,
            nothing_ran,
            outputs,
            evidence: self.state.borrow().evidence.clone(),
        };
        if let Err(error) =
            self.journal.append(&Record { ended: Some(ended.clone()), ..Record::default() })
        {
            tracing::error!("can't record the end of {}: {error}", self.attempt.sandbox_id);
        }
        let commands = self.commands.lock();
        self.state.send_modify(|state| state.ended = Some(ended.clone()));
        news.post(|report| report.ended.push(ended));
        for spool in commands.by_id.values() {
            spool.progress.send_modify(|progress| {
                progress.exit.get_or_insert_with(|| self.cut_short(&exit));
            });
        }
    }
}
