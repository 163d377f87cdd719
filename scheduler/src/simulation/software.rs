//! What a worker really runs, and how it changes that. A version's name tells how it behaves.

use std::collections::{BTreeMap, BTreeSet};

use mayfly_proto::fleet::{Software, Upgraded, Wanted};
use mayfly_proto::types::{Part, Revocation, WorkerInfo};
use rand::RngExt;

use super::World;

pub const GOOD: &str = "good";
/// The worker stays on what it had.
pub const UNBOOTABLE: &str = "unbootable";
/// It boots, and fails the gate's task.
pub const SICK: &str = "sick";
/// It passes that, and crashes users' tasks.
pub const FLAKY: &str = "flaky";
/// Now and then a host does not return from it.
pub const FATAL: &str = "fatal";

/// One try at a `Wanted`.
struct Trial {
    wanted: Wanted,
    is_installed: bool,
    /// The end of the stage that it is in.
    until: u64,
}

/// All of it lasts through a reboot.
pub struct Stack {
    pub info: WorkerInfo,
    cpu_model: u16,
    told: Software,
    answers: BTreeMap<u64, String>,
    trial: Option<Trial>,
}

pub enum Event {
    Answer(Upgraded),
    Reboot { until: u64 },
    Death,
}

/// An observer who sees the hosts themselves, and nothing of the scheduler's state.
#[derive(Default)]
pub struct Outages {
    /// The most that the operator allows.
    pub allowed: usize,
    /// From the start of an install until its answer.
    upgrading: BTreeSet<String>,
    /// Dead or cordoned since before the first rollout.
    pub standing: BTreeSet<String>,
    /// The most that were out while the faults lasted.
    pub peak: usize,
}

impl Outages {
    fn begin(&mut self, worker: &str, is_faulty: bool) {
        self.upgrading.insert(worker.into());
        let out = match self.standing.contains(worker) {
            true => self.upgrading.len(),
            false => self.upgrading.union(&self.standing).count(),
        };
        assert!(
            out <= self.allowed,
            "{out} workers are out of service, and {} may be",
            self.allowed
        );
        if is_faulty {
            self.peak = self.peak.max(out);
        }
    }

    pub fn forget(&mut self, worker: &str) {
        self.upgrading.remove(worker);
        self.standing.remove(worker);
    }
}

impl Stack {
    pub fn new(info: WorkerInfo, cpu_model: u16) -> Self {
        let (told, answers) = Default::default();
        let mut stack = Self { info, cpu_model, told, answers, trial: None };
        stack.switch(Part::GuestKernel, "first-guest");
        stack.switch(Part::HostKernel, "first-host");
        stack.switch(Part::Firecracker, "first-vmm");
        stack
    }

    fn switch(&mut self, part: Part, version: &str) {
        let info = &mut self.info;
        match part {
            Part::GuestKernel => info.kernel = version.into(),
            Part::HostKernel => info.host_kernel = version.into(),
            Part::Firecracker => info.vmm_version = format!("Firecracker {version}"),
        }
        info.machine = format!("{} {} {}", self.cpu_model, info.host_kernel, info.vmm_version);
    }

    pub fn hear(&mut self, software: Software) {
        for wanted in &software.wanted {
            let mut revoked = software.revocations.iter();
            assert!(
                !revoked.any(|one| one.covers(wanted.part(), &wanted.version)),
                "{} is revoked, and wanted",
                wanted.version
            );
        }
        self.trial.take_if(|Trial { wanted, .. }| {
            !wanted.part().needs_drain()
                && software.wanted.iter().all(|one| one.serial != wanted.serial)
        });
        self.told = software;
    }

    /// For a new session.
    pub fn answers(&self) -> Vec<Upgraded> {
        let answer = |&Wanted { serial, .. }| {
            Some(Upgraded { serial, failure: self.answers.get(&serial)?.clone() })
        };
        self.told.wanted.iter().filter_map(answer).collect()
    }

    pub fn is_changing_host(&self) -> bool {
        self.trial.as_ref().is_some_and(|trial| trial.wanted.part().needs_drain())
    }

    pub fn is_settled(&self) -> bool {
        self.trial.is_none() && self.told.wanted.is_empty()
    }

    /// The first deadline of those that cover a VM of this guest kernel.
    pub fn revocation(&self, kernel: &str) -> Option<&Revocation> {
        let covering = self.told.revocations.iter().filter(|one| one.covers_vm(kernel, &self.info));
        covering.min_by_key(|revocation| revocation.deadline_unix_ms)
    }

    pub fn crashes(&self, kernel: &str) -> bool {
        [kernel, &self.info.host_kernel, &self.info.vmm_version]
            .iter()
            .any(|one| one.contains(FLAKY))
    }

    pub fn run(&mut self, name: &str, has_vms: bool, world: &mut World) -> Option<Event> {
        let Some(trial) = &mut self.trial else {
            let wanted =
                self.told.wanted.iter().find(|one| !self.answers.contains_key(&one.serial))?;
            if wanted.part().needs_drain() {
                assert!(!has_vms, "{name} is to change its host under running VMs");
                let is_faulty = world.is_faulty();
                world.ledger.outages.begin(name, is_faulty);
            }
            let until = world.now + world.rng.random_range(0..300);
            self.trial = Some(Trial { wanted: wanted.clone(), is_installed: false, until });
            return None;
        };
        if trial.until > world.now {
            return None;
        }
        let (wanted, part) = (trial.wanted.clone(), trial.wanted.part());
        let is = |kind| wanted.version.starts_with(kind);
        if !std::mem::replace(&mut trial.is_installed, true)
            && part.needs_drain()
            && self.info.version_of(part) != wanted.version
        {
            // Some reboots take longer than the leader's patience with a silent worker.
            let longest = if world.is_faulty() && world.rng.random_bool(0.3) { 2500 } else { 300 };
            let until = world.now + world.rng.random_range(0..longest);
            trial.until = until + world.rng.random_range(0..200);
            if !is(UNBOOTABLE) {
                self.switch(part, &wanted.version);
            }
            let mortality = (1.0 / f64::from(world.fleet)).max(0.01);
            return match part {
                Part::Firecracker => None,
                _ if is(FATAL) && world.is_faulty() && world.rng.random_bool(mortality) => {
                    world.ledger.milestones.insert("a host that never returns");
                    Some(Event::Death)
                }
                _ => Some(Event::Reboot { until }),
            };
        }
        let has_failed = is(UNBOOTABLE) || is(SICK);
        if part.needs_drain() {
            world.ledger.outages.upgrading.remove(name);
        } else if !has_failed {
            self.switch(part, &wanted.version);
        }
        let failure = if has_failed { "no VM starts" } else { "" }.to_owned();
        self.answers.insert(wanted.serial, failure.clone());
        self.trial = None;
        Some(Event::Answer(Upgraded { serial: wanted.serial, failure }))
    }
}
