//! How a sandbox comes by its VM: from the pool, from a saved one, or from the worker's last run.

use std::fs::File;
use std::io::BufReader;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use mayfly_proto::types::{Exit, Outcome, Saved};
use tokio::time::timeout;

use super::Sandbox;
use super::journal::Record;
use super::life::{Surroundings, fault};
use crate::agent::Agent;
use crate::factory::Vm;
use crate::image::Root;
use crate::jail::{Jail, Share};
use crate::metrics::{Supply, count_vm};
use crate::pool::Ticket;
use crate::saved::unpack;
use crate::snapshot::Snapshot;

const RECONNECTION_LIMIT: Duration = Duration::from_secs(120);

impl Sandbox {
    /// With no ticket, something must be fetched first.
    pub(super) async fn obtain(
        &self,
        ticket: Option<Ticket>,
        around: &Surroundings,
    ) -> Result<(Jail, Agent), Exit> {
        let began = SystemTime::now();
        let obtained = async {
            let ticket = match (ticket, &self.saved) {
                (Some(ticket), _) => ticket,
                (None, Some(saved)) => return self.restore(saved, around).await,
                (None, None) => {
                    let (root, is_in_demand) = self.root(around).await?;
                    around.pool.take(
                        &self.spec,
                        around.kernels.find(&self.kernel)?,
                        root,
                        is_in_demand,
                    )
                }
            };
            let warm = matches!(ticket, Ticket::Warm(_));
            let vm = ticket.redeem().await?;
            if self.template.as_ref().is_some_and(|template| !template.start.is_empty()) {
                vm.jail.give(self.spec.cpus, Share::Full).await?;
            }
            Ok((vm, Record { warm, ..Record::default() }))
        };
        let (Vm { jail, agent, wire }, mut record) = obtained.await.map_err(fault)?;
        self.note_supply(record.warm, began);
        record.jail = jail.name().into();
        record.finds_processes |= self.saved.is_none() || self.reboots;
        self.journal.append(&record).map_err(fault)?;
        self.state.send_modify(|state| (state.has_vm, state.warm) = (true, record.warm));
        self.take_up(record);
        self.gate.open(wire);
        Ok((jail, agent))
    }

    fn note_supply(&self, is_warm: bool, began: SystemTime) {
        let supply = match self.saved {
            Some(_) => Supply::Restore,
            None if is_warm => Supply::Hit,
            None => Supply::Miss,
        };
        count_vm(supply, began.elapsed().unwrap_or_default());
        if let Some(span) = self.span("pool", began) {
            span.with("mayfly.pool", supply.name()).end();
        }
    }

    async fn root(&self, around: &Surroundings) -> Result<(Arc<Root>, bool)> {
        let Some(template) = self.template.clone() else {
            return Ok((around.pool.factory.images.built_in(&self.spec.template)?, true));
        };
        let (root, was_cached) =
            Root::of(template, &self.spec.template_digest, &around.depot.cache, &self.schedulers)
                .await?;
        Ok((Arc::new(root), was_cached))
    }

    async fn restore(&self, saved: &Saved, around: &Surroundings) -> Result<(Vm, Record)> {
        let (factory, depot) = (&around.pool.factory, &around.depot);
        ensure!(
            self.reboots || saved.machine == factory.machine(),
            "it was saved on another kind of host"
        );
        let root = async {
            let (own, _) = self.root(around).await?;
            if own.digest == saved.root_digest || self.reboots && saved.root.is_none() {
                return Ok(own);
            }
            let bundle =
                saved.root.as_ref().context("this release lays its template out differently")?;
            let file = depot.root_of(bundle, &self.schedulers).await?;
            Ok(Arc::new(Root { file, digest: saved.root_digest.clone(), template: None }))
        };
        if let Some(number) = saved.kept_as() {
            ensure!(
                !self.reboots,
                "its kernel was revoked before the copy had started; fork it again"
            );
            let kept = depot.kept(number)?;
            let commands = self.unpack_commands(BufReader::new(File::open(&kept.commands)?));
            let (root, record) = tokio::try_join!(root, commands)?;
            let vm = factory.restore(&self.spec, &root, kept.snapshot()?, true).await?;
            depot.count_copy(number);
            return Ok((vm, Record { unstored: Some(kept.unstored.clone()), ..record }));
        }
        let commands = async {
            let mut parts = depot.cache.fetch(saved.commands.as_slice(), &self.schedulers).await?;
            self.unpack_commands(unpack(parts.pop().context("it has no commands")?)?).await
        };
        if self.reboots {
            let (root, mut record) = tokio::try_join!(root, commands)?;
            for command in record.commands.values_mut() {
                command.exit.get_or_insert_with(|| {
                    Exit::because(Outcome::Cancelled, "the sandbox was rebooted")
                });
            }
            let kernel = around.kernels.find(&self.kernel)?;
            let bake = async |draft: &Snapshot| {
                factory.bake(&self.spec, &root, &kernel, draft, Share::Full).await
            };
            let snapshot = depot.reboot(saved, &self.spec, &self.schedulers, bake).await?;
            return Ok((factory.restore(&self.spec, &root, snapshot, true).await?, record));
        }
        let (root, snapshot, record) = tokio::try_join!(
            root,
            depot.snapshot_of(saved, &self.spec, &self.schedulers),
            commands
        )?;
        Ok((factory.restore(&self.spec, &root, snapshot, self.is_copy).await?, record))
    }

    pub(super) async fn adopt(&self, jail: &Jail, around: &Surroundings) -> Result<Agent, Exit> {
        match jail.listen().await {
            Ok(wire) => self.gate.open(wire),
            Err(error) if self.gate.has_egress() && jail.is_alive() => return Err(fault(error)),
            // A release that gave VMs no network made this jail, or its VMM has just died.
            Err(_) => {}
        }
        self.reconnect(jail, around).await
    }

    /// Also sets a VM going that was stopped to be saved.
    pub(super) async fn reconnect(
        &self,
        jail: &Jail,
        around: &Surroundings,
    ) -> Result<Agent, Exit> {
        let (driver, is_stopped) = (&*around.pool.factory.driver, self.state.borrow().is_stopped);
        let connect = async {
            if is_stopped {
                driver.resume(jail).await?;
            }
            let agent = Agent::connect(driver, jail).await?;
            if is_stopped {
                self.thaw(&agent).await?;
            }
            anyhow::Ok(agent)
        };
        tokio::select! {
            ending = jail.ended() => Err(self.judge(&ending)),
            connected = timeout(RECONNECTION_LIMIT, connect) => match connected {
                Ok(Ok(agent)) => Ok(agent),
                _ => Err(Exit::because(Outcome::Crashed, "the guest's agent went silent")),
            },
        }
    }
}
