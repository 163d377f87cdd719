//! The worker as the scheduler sees it: the attempts that it holds, and the orders that it obeys.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use mayfly_proto::fleet::{Assignment, Attempt, Hello, Orders, Police, Report};
use mayfly_proto::id::SandboxId;
use mayfly_proto::types::{Exit, Outcome, Reaction};
use tokio::sync::watch;

use crate::folder::Folder;
use crate::host;
use crate::link::{News, Subordinate};
use crate::pool::Lease;
use crate::sandbox::journal::{Journal, Record};
use crate::sandbox::life::{Life, Source, Surroundings};
use crate::sandbox::{Sandbox, now_us, tenure};
use crate::upgrade::Upgrader;

/// A gateway may ask for an attempt a moment before the order for it arrives.
const ASSIGNMENT_PATIENCE: Duration = Duration::from_secs(2);

pub struct Node {
    pub upgrader: Upgrader,
    incarnation: String,
    pub around: Surroundings,
    records: Folder,
    pub sandboxes: watch::Sender<HashMap<Attempt, Arc<Sandbox>>>,
}

impl Node {
    /// Takes back the VMs that an earlier run left, and removes every other jail.
    pub fn recover(upgrader: Upgrader, around: Surroundings, records: Folder) -> Result<Arc<Self>> {
        let incarnation = incarnation(&records)?;
        let node = Arc::new(Self {
            upgrader,
            incarnation,
            around,
            records,
            sandboxes: Default::default(),
        });
        let (pool, jails) = (&node.around.pool, &node.around.pool.factory.jails);
        let mut unclaimed: HashSet<_> = jails.folder.names()?.into_iter().collect();
        for name in node.records.names()?.into_iter().filter(|name| name != INCARNATION_FILE) {
            let folder = node.records.join(name);
            let record = Journal::recover(&folder).unwrap_or_default();
            let (jail, ended) = (record.jail.clone(), record.ended.is_some());
            let Some(life) =
                Sandbox::from_record(Journal::new(folder.clone()), record, &node.around)
            else {
                fs::remove_dir_all(folder)?;
                continue;
            };
            let spec = life.sandbox.spec();
            let start = (!ended).then(|| {
                let lease = pool.lease(spec);
                let source = match life
                    .sandbox
                    .main()
                    .and_then(|main| main.progress.borrow().exit.clone())
                    .or_else(|| {
                        life.sandbox.state.borrow().paused.as_ref().map(|_| tenure::paused())
                    }) {
                    Some(exit) => Source::Spent(exit),
                    None if jail.is_empty() => Source::New(life.sandbox.ticket(&node.around)),
                    None => {
                        unclaimed.remove(&jail);
                        Source::Jail(jails.claim(jail))
                    }
                };
                (lease, source)
            });
            node.hold(life, start);
        }
        unclaimed.into_iter().for_each(|name| drop(jails.claim(name)));
        Ok(node)
    }

    fn hold(self: &Arc<Self>, mut life: Life, start: Option<(Lease, Source)>) {
        let (node, attempt) = (Arc::clone(self), life.sandbox.attempt.clone());
        self.sandboxes
            .send_modify(|all| drop(all.insert(attempt.clone(), Arc::clone(&life.sandbox))));
        tokio::spawn(async move {
            if let Some((lease, source)) = start {
                life.live(lease, source, &node.around).await;
            }
            life.linger().await;
            node.sandboxes.send_modify(|all| drop(all.remove(&attempt)));
        });
    }

    fn accept(self: &Arc<Self>, attempt: &Attempt, assignment: Assignment) -> Result<()> {
        let id: SandboxId = attempt.sandbox_id.parse()?;
        let spec = assignment.spec.as_ref().context("it has no spec")?.machine();
        let pool = &self.around.pool;
        anyhow::ensure!(pool.has_room(&spec), "it does not fit");
        let kernel = self.kernel_for(&assignment)?;
        let journal = Journal::new(self.records.join(format!("{id}.{}", attempt.number)));
        let record = Record {
            assignment: Some(assignment),
            accepted_unix_us: now_us(),
            kernel,
            vmm_version: self.around.pool.factory.driver.version(),
            ..Record::default()
        };
        journal.create(&record).inspect_err(|_| drop(fs::remove_dir_all(&journal.folder)))?;
        let life = Sandbox::from_record(journal, record, &self.around).context("it has no work")?;
        let start = (pool.lease(&spec), Source::New(life.sandbox.ticket(&self.around)));
        self.hold(life, Some(start));
        Ok(())
    }

    /// Fails if the VM can't have the kernel that the audit log names, or may not start on it.
    fn kernel_for(&self, assignment: &Assignment) -> Result<String> {
        let in_memory = assignment.saved.as_ref().filter(|_| !assignment.reboots);
        let kernel = match in_memory.filter(|saved| !saved.kernel.is_empty()) {
            Some(saved) => saved.kernel.clone(),
            None if assignment.kernel.is_empty() => self.around.pool.serving().version.clone(),
            None => self.around.kernels.find(&assignment.kernel)?.version.clone(),
        };
        match self.around.platform.borrow().revocation(&kernel) {
            Some(revocation) => anyhow::bail!(revocation.explanation()),
            None => Ok(kernel),
        }
    }

    fn get(&self, attempt: &Attempt) -> Option<Arc<Sandbox>> {
        self.sandboxes.borrow().get(attempt).cloned()
    }

    pub async fn find(&self, attempt: &Attempt) -> Option<Arc<Sandbox>> {
        let mut sandboxes = self.sandboxes.subscribe();
        let arrival = async { drop(sandboxes.wait_for(|all| all.contains_key(attempt)).await) };
        drop(tokio::time::timeout(ASSIGNMENT_PATIENCE, arrival).await);
        self.get(attempt)
    }

    pub fn halt_all(&self, exit: &Exit, reaction: Reaction) {
        self.sandboxes.borrow().values().for_each(|sandbox| sandbox.halt(exit.clone(), reaction));
    }
}

impl Subordinate for Node {
    fn news(&self) -> &News {
        &self.around.news
    }

    fn hello(&self) -> Report {
        let mut report = Report { pools: Some(self.around.pool.report()), ..Report::default() };
        let mut held = Vec::new();
        for (attempt, sandbox) in &*self.sandboxes.borrow() {
            let state = sandbox.state.borrow();
            match &state.ended {
                _ if state.forgotten => continue,
                Some(ended) => report.ended.push(ended.clone()),
                None if state.has_vm && !sandbox.is_task() => report.ready.push(attempt.clone()),
                None => {}
            }
            held.push(attempt.clone());
        }
        // Before the info, which changes first.
        report.upgraded = self.upgrader.answers();
        report.hello = Some(Hello {
            info: Some(self.around.platform.borrow().info.clone()),
            incarnation: self.incarnation.clone(),
            held,
        });
        report
    }

    fn obey(self: &Arc<Self>, orders: Orders) {
        if let Some(software) = orders.software {
            self.upgrader.obey(software, &self.around);
            self.sandboxes.borrow().values().for_each(|sandbox| sandbox.set_vacating(false));
        }
        if let Some(fleet) = orders.hosts {
            self.around.uplink.fleet.set(fleet.hosts);
        }
        orders
            .forget
            .iter()
            .filter_map(|attempt| self.get(attempt))
            .for_each(|sandbox| sandbox.forget());
        for assignment in orders.assign {
            let attempt = assignment.attempt.clone().unwrap_or_default();
            if self.get(&attempt).is_none()
                && let Err(error) = self.accept(&attempt, assignment)
            {
                tracing::warn!(id = attempt.sandbox_id, "declined: {error:#}");
                self.around.news.post(|report| report.declined.push(attempt));
            }
        }
        for stop in orders.stop {
            if let Some(sandbox) = stop.attempt.and_then(|attempt| self.get(&attempt)) {
                let reaction =
                    if stop.quarantine { Reaction::Quarantine } else { Reaction::Record };
                sandbox.halt(Exit::because(Outcome::Cancelled, stop.reason), reaction);
            }
        }
        for Police { attempt, policy } in orders.police {
            if let Some(sandbox) = attempt.and_then(|attempt| self.get(&attempt)) {
                sandbox.police(policy.unwrap_or_default());
            }
        }
        orders
            .vacate
            .iter()
            .filter_map(|attempt| self.get(attempt))
            .for_each(|sandbox| sandbox.set_vacating(true));
    }
}

const INCARNATION_FILE: &str = "incarnation";

/// Lasts as long as the records can be trusted to be complete: until a reboot, or their deletion.
fn incarnation(records: &Folder) -> Result<String> {
    let boot = host::boot_id()?;
    let path = records.join(INCARNATION_FILE);
    let known = fs::read_to_string(&path).unwrap_or_default();
    if known.starts_with(&boot) {
        return Ok(known);
    }
    // Unsynced output may be cut short, so no result from before a reboot is worth reporting.
    for name in records.names()?.into_iter().filter(|name| name != INCARNATION_FILE) {
        fs::remove_dir_all(records.join(name))?;
    }
    let fresh = format!("{boot}-{}", mayfly_proto::id::random_text(8));
    fs::write(path, &fresh)?;
    Ok(fresh)
}
