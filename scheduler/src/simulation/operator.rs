//! An operator who rolls out good versions and bad ones, steers, revokes and cordons.
//!
//! Once the faults stop, the operator does only what a halt asks for, and then rolls out a good version
//! of each part that has been meddled with. That must reach every worker.

use std::collections::BTreeSet;

use mayfly_proto::public::change::{Change as Kind, Cordon};
use mayfly_proto::public::rollout::State as Phase;
use mayfly_proto::public::rollout_plan::MaxUnavailable;
use mayfly_proto::public::rollout_step::State as Stage;
use mayfly_proto::public::steer_rollout_request::Action;
use mayfly_proto::public::{RevokeRequest, RolloutPlan, SteerRolloutRequest};
use mayfly_proto::software::PARTS;
use mayfly_proto::types::package::Format;
use mayfly_proto::types::{Package, Part, Revocation};
use rand::RngExt;
use rand::seq::{IndexedRandom, IteratorRandom};

use super::World;
use super::clients::administer;
use super::software::{FATAL, FLAKY, GOOD, SICK, UNBOOTABLE};
use super::worker::Worker;
use crate::format::command::Op;
use crate::format::{Rollout, StartRollout, StoredPackage};
use crate::state::State;

/// In a large fleet, one worker in this many is dead from the start, and as many are cordoned.
const STANDING_ONE_IN: usize = 50;

pub struct Operator {
    max_unavailable: MaxUnavailable,
    count: u32,
    /// Parts whose version may differ between workers, or be bad or revoked.
    unsettled: BTreeSet<Part>,
    /// Those since the faults stopped, for the latest rollout.
    resumes: u32,
    pub is_done: bool,
}

fn steer(rollout: &Rollout, action: Action) -> Vec<Op> {
    vec![Op::SteerRollout(SteerRolloutRequest { id: rollout.id.clone(), action: action.into() })]
}

fn cordon(worker: &Worker, cordoned: bool, world: &mut World) -> Op {
    world.ledger.outages.standing.remove(worker.name());
    administer(Kind::Cordon(Cordon { worker: worker.name().into(), cordoned }))
}

/// Some hosts are mended and the rest removed. The first always stays, so that work can finish.
fn bury(workers: &mut [Worker], state: &State, world: &mut World) -> Vec<Op> {
    let mut removals = Vec::new();
    for (place, worker) in workers.iter_mut().enumerate().filter(|(_, worker)| worker.is_dead) {
        if !worker.is_removed && (place == 0 || world.rng.random()) {
            world.ledger.outages.standing.remove(worker.name());
            worker.is_dead = false;
        } else if state.worker_named(worker.name()).is_some() {
            world.ledger.outages.forget(worker.name());
            worker.is_removed = true;
            removals.push(administer(Kind::RemoveNode(worker.name().into())));
        }
    }
    removals
}

/// What a rollout that has ended says of each worker is so.
fn check_steps(rollout: &Rollout, workers: &[Worker]) {
    for step in rollout.steps.iter().filter(|step| step.worker != 0) {
        let worker = workers.iter().find(|worker| worker.name() == step.name).unwrap();
        let running = worker.stack.info.version_of(rollout.part());
        match (rollout.state(), step.state()) {
            (Phase::Done, Stage::Done) => assert_eq!(running, rollout.target()),
            (Phase::RolledBack, Stage::RolledBack) => assert_ne!(running, rollout.target()),
            (Phase::Done | Phase::RolledBack, stage) => {
                assert!(!matches!(stage, Stage::Draining | Stage::Upgrading), "{step:?}")
            }
            _ => {}
        }
    }
}

impl Operator {
    pub fn new(world: &mut World) -> Self {
        let (fleet, percent) =
            (u32::from(world.fleet), [20, 50, 100][world.rng.random_range(..3usize)]);
        let (max_unavailable, most) = match world.rng.random_range(0..4) {
            _ if world.is_large() => (MaxUnavailable::Workers(150), 150),
            0 => (MaxUnavailable::Percent(percent), fleet * percent / 100),
            count => (MaxUnavailable::Workers(count), count),
        };
        world.ledger.outages.allowed = most.max(1) as usize;
        Self { max_unavailable, count: 0, unsettled: BTreeSet::new(), resumes: 0, is_done: false }
    }

    /// What to ask for next, once all before it has been answered.
    pub fn act(&mut self, state: &State, workers: &mut [Worker], world: &mut World) -> Vec<Op> {
        match self.count {
            _ if !world.is_faulty() => self.settle(state, workers, world),
            0 if world.is_large() => self.prepare(state, workers, world),
            _ => self.meddle(state, workers, world),
        }
    }

    /// Uses up part of the budget, and then changes the host kernel.
    fn prepare(&mut self, state: &State, workers: &mut [Worker], world: &mut World) -> Vec<Op> {
        let known = |worker: &Worker| state.worker_named(worker.name()).unwrap();
        let (mut ops, mut standing) = (Vec::new(), BTreeSet::new());
        for few in workers.chunks_mut(STANDING_ONE_IN) {
            let [.., dead, cordoned] = few else { continue };
            if known(dead).info.is_some() && known(cordoned).info.is_some() {
                dead.die(world);
                ops.extend((!known(cordoned).cordoned).then(|| cordon(cordoned, true, world)));
                standing.extend(known(dead).lost.then(|| dead.name().to_owned()));
                standing.insert(cordoned.name().into());
            }
        }
        if standing.len() == 2 * workers.len() / STANDING_ONE_IN {
            world.ledger.outages.standing = standing;
            ops.extend(self.start(Part::HostKernel, FATAL, world));
        }
        ops
    }

    fn start(&mut self, part: Part, kind: &str, world: &mut World) -> Vec<Op> {
        (self.count, self.resumes) = (self.count + 1, 0);
        self.unsettled.insert(part);
        let version = format!("{kind}-{}", self.count);
        let format =
            if part == Part::Firecracker { Format::Firecracker } else { Format::Deb }.into();
        let package = Some(Package { version: version.clone(), format, ..Package::default() });
        let longest_soak = if kind == FLAKY { 3000 } else { 300 };
        let plan = RolloutPlan {
            part: part.into(),
            version: version.clone(),
            max_unavailable: Some(self.max_unavailable),
            spread_by: "zone".into(),
            soak_ms: Some(world.rng.random_range(0..longest_soak)),
            drain_ms: Some(world.rng.random_range(0..1500)),
            upgrade_ms: Some(world.rng.random_range(1500..4000)),
            tolerance: Some(if world.is_large() { 200 } else { 10 }),
            check: Vec::new(),
        };
        vec![
            Op::AddPackage(StoredPackage { tenant: "one".into(), package }),
            Op::StartRollout(StartRollout { id: version, plan: Some(plan) }),
        ]
    }

    fn meddle(&mut self, state: &State, workers: &mut [Worker], world: &mut World) -> Vec<Op> {
        let (part, worker) =
            (*PARTS.choose(&mut world.rng).unwrap(), workers.choose(&mut world.rng).unwrap());
        // A large fleet's rollout takes longer, and must get somewhere.
        let rarity = if world.is_large() { 300 } else { 100 };
        let (luck, latest) = (world.rng.random_range(0..rarity), state.records.rollouts.last());
        match (luck, latest.map(|rollout| (rollout, rollout.state()))) {
            (0, Some((rollout, _))) => self.revoke(rollout.part(), rollout.target(), world),
            (1, _) => self.revoke(part, worker.stack.info.version_of(part), world),
            (2, Some((rollout, _))) => steer(rollout, Action::Cancel),
            (3..5, Some((rollout, _))) | (5..20, Some((rollout, Phase::Done))) => {
                steer(rollout, Action::RollBack)
            }
            (5..8, Some((rollout, _))) => steer(rollout, Action::Pause),
            (8..13, _) if !worker.is_dead && worker.stack.is_settled() => {
                vec![cordon(worker, luck < 10, world)]
            }
            (13..16, _) => bury(workers, state, world),
            (_, Some((rollout, Phase::Paused | Phase::Halted))) if luck % 2 == 0 => {
                steer(rollout, Action::Resume)
            }
            _ if state.records.rollout_under_way().is_some() => Vec::new(),
            _ => {
                let kinds = [GOOD, GOOD, UNBOOTABLE, SICK, FLAKY, FLAKY, FATAL, FATAL];
                let kind = kinds.choose(&mut world.rng).unwrap();
                self.start(part, kind, world)
            }
        }
    }

    fn revoke(&mut self, part: Part, version: &str, world: &mut World) -> Vec<Op> {
        self.unsettled.insert(part);
        let revocation = Some(Revocation { version: version.into(), ..Revocation::default() });
        let deadline_ms = if world.rng.random() { 0 } else { 300 };
        vec![Op::Revoke(RevokeRequest { revocation, deadline_ms })]
    }

    fn settle(&mut self, state: &State, workers: &mut [Worker], world: &mut World) -> Vec<Op> {
        let mut ops = bury(workers, state, world);
        let latest = state.records.rollouts.last();
        // Hosts that have failed may have used up the budget of a rollback.
        let goes_back = latest.is_some_and(|one| one.state() == Phase::RollingBack);
        for worker in workers.iter().filter(|worker| !worker.is_dead) {
            let Some(known) = state.worker_named(worker.name()) else { continue };
            let is_stranded = goes_back && known.upgrading && known.wanted.is_empty();
            if (known.cordoned || is_stranded && world.rng.random_bool(0.2))
                && worker.stack.is_settled()
            {
                ops.push(cordon(worker, false, world));
            }
        }
        let mut living = workers.iter().filter(|worker| !worker.is_dead);
        match latest.map(|rollout| (rollout, rollout.state())) {
            _ if !ops.is_empty() => return ops,
            Some((rollout, Phase::Halted)) if rollout.retreat.is_some() && self.resumes > 2 => {
                return steer(rollout, Action::Cancel);
            }
            Some((rollout, Phase::Paused | Phase::Halted)) => {
                self.resumes += 1;
                return steer(rollout, Action::Resume);
            }
            Some((_, Phase::Running | Phase::RollingBack)) => return ops,
            _ if !living
                .clone()
                .all(|worker| worker.stack.is_settled() && worker.is_heard(state)) =>
            {
                return ops;
            }
            Some((rollout, phase)) => {
                check_steps(rollout, workers);
                let (part, target) = (rollout.part(), rollout.target());
                if phase == Phase::Done
                    && target.starts_with(GOOD)
                    && state.records.revocation(part, target).is_none()
                    && living.all(|worker| worker.stack.info.version_of(part) == target)
                {
                    self.unsettled.remove(&part);
                }
            }
            None => {}
        }
        if state.records.workers.values().any(|worker| worker.cordoned) {
            return ops;
        }
        let Some(&part) = self.unsettled.iter().choose(&mut world.rng) else {
            let mut known = state.records.workers.values();
            assert!(known.all(|worker| !worker.upgrading), "a worker is left out of service");
            self.is_done = true;
            return ops;
        };
        self.start(part, GOOD, world)
    }
}
