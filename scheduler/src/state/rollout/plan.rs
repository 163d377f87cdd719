//! Which workers a rollout takes, and in what order.

use std::collections::{BTreeMap, BTreeSet};

use mayfly_proto::limits::MAX_NAME_BYTES;
use mayfly_proto::public::RolloutPlan;
use mayfly_proto::public::rollout_plan::MaxUnavailable;
use mayfly_proto::types::{Isolation, Part};
use tonic::Status;

use super::{Phase, Stage, keep_latest, name_some};
use crate::format::{Rollout, StartRollout, Step, Worker};
use crate::state::{Effects, State, reused_key};

impl Worker {
    fn domain(&self, key: &str) -> &str {
        let mut labels = self.info.iter().flat_map(|info| &info.labels);
        let value = labels.find_map(|label| label.strip_prefix(key)?.strip_prefix('='));
        value.map_or("", |value| &value[..value.floor_char_boundary(MAX_NAME_BYTES)])
    }

    /// Why no rollout of this part concerns it, if none does.
    fn exemption(&self, part: Part) -> Option<&'static str> {
        let is_emulated = self.info.as_ref()?.isolation() != Isolation::Firecracker;
        match part {
            _ if self.quarantined => Some("it is in quarantine"),
            Part::Firecracker if is_emulated => Some("it is emulated, and has no Firecracker"),
            _ => None,
        }
    }
}

fn unable(part: Part, workers: String) -> Status {
    let remedy = match part {
        Part::GuestKernel => "upgrade Mayfly there",
        Part::HostKernel => "restart them on this release with --trust-apt or --trust-digests FILE",
        Part::Firecracker => "restart them on this release with --trust-digests FILE",
    };
    Status::failed_precondition(format!(
        "a rollout can't change the {} of {workers}; {remedy}, or remove them from the fleet",
        part.name()
    ))
}

/// Deals the steps round-robin across their domains.
fn deal(steps: Vec<Step>) -> Vec<Step> {
    let mut dealt = BTreeMap::<String, u32>::new();
    let mut by_round = BTreeMap::new();
    for step in steps {
        let round = dealt.entry(step.domain.clone()).or_default();
        *round += 1;
        by_round.insert((*round, step.domain.clone()), step);
    }
    by_round.into_values().collect()
}

impl State {
    fn check_plan(&self, plan: &RolloutPlan) -> Result<(), Status> {
        match self.records.rollout_under_way() {
            Some(other) => Err(Status::failed_precondition(format!(
                "a rollout to {} is under way ({}); let it finish, or run `mayfly rollout cancel`",
                other.target(),
                other.id
            ))),
            None => self.check_package(plan),
        }
    }

    pub fn check_package(&self, plan: &RolloutPlan) -> Result<(), Status> {
        let (part, version) = (plan.part(), &plan.version);
        let refusal = if let Some(revocation) = self.records.revocation(part, version) {
            format!("{}; roll out another version", revocation.explanation())
        } else {
            match self.records.package(version) {
                Some(package) if package.provides(part) => return Ok(()),
                Some(_) => format!("the package of {version} holds no {}", part.name()),
                None => {
                    format!(
                        "the fleet has no package of {version}; add it with `mayfly kernel add`"
                    )
                }
            }
        };
        Err(Status::failed_precondition(refusal))
    }

    /// What would start now. The plan must have its defaults.
    pub(super) fn draft(&self, plan: RolloutPlan) -> Result<Rollout, Status> {
        self.check_plan(&plan)?;
        let (part, workers) = (plan.part(), &self.records.workers);
        let known = workers.iter().filter(|(_, worker)| worker.info.is_some());
        let fleet = known.clone().filter(|(_, worker)| !worker.quarantined).count();
        let max_unavailable = match plan.max_unavailable {
            Some(MaxUnavailable::Workers(count)) => count,
            Some(MaxUnavailable::Percent(percent)) => {
                u32::try_from(fleet * percent as usize / 100).unwrap_or(u32::MAX)
            }
            None => 0,
        };
        let max_unavailable = max_unavailable.max(1);
        // An earlier rollout may have left a worker out of service.
        let is_stranded = |worker: &Worker| part.needs_drain() && worker.upgrading;
        let (mut steps, mut exempt) = (Vec::new(), Vec::new());
        for (&number, worker) in known {
            let mut step = Step {
                worker: number,
                name: worker.name.clone(),
                domain: worker.domain(&plan.spread_by).into(),
                from: worker.version_of(part).into(),
                ..Step::default()
            };
            if let Some(reason) = worker.exemption(part) {
                (step.state, step.reason) = (Stage::Skipped.into(), reason.into());
                exempt.push(step);
            } else if step.from != plan.version || is_stranded(worker) {
                steps.push(step);
            }
        }
        let mut lacking =
            steps.iter().filter(|step| !workers[&step.worker].can_change(part)).peekable();
        if lacking.peek().is_some() {
            return Err(unable(part, name_some(lacking, |step| step.name.clone())));
        }

        let mut steps = deal(steps);
        // The stranded use up the budget until they are taken. Failing them, the canary should serve.
        steps.sort_by_key(|step| !is_stranded(&workers[&step.worker]));
        let is_fit = |worker: &Worker| is_stranded(worker) && !worker.lost || worker.is_serving();
        if let Some(canary) = steps.iter().position(|step| is_fit(&workers[&step.worker])) {
            steps[..=canary].rotate_right(1);
        }
        steps
            .iter_mut()
            .zip(0u32..)
            .for_each(|(step, at)| step.wave = at.div_ceil(max_unavailable));
        let (wave, sandboxes_to_reboot) =
            (steps.last().map_or(0, |last| last.wave), self.count_reboots(part, &steps));
        steps.extend(exempt.into_iter().map(|step| Step { wave, ..step }));
        Ok(Rollout {
            steps,
            max_unavailable,
            sandboxes_to_reboot,
            before: self.records.recent_attempts,
            earlier: self.records.current.get(&plan.part).cloned(),
            plan: Some(plan),
            ..Rollout::default()
        })
    }

    /// The sandboxes whose machine no worker will have once these have changed.
    fn count_reboots(&self, part: Part, steps: &[Step]) -> u32 {
        if !part.needs_drain() || steps.is_empty() {
            return 0;
        }
        let changing = BTreeSet::from_iter(steps.iter().map(|step| step.worker));
        let staying = (self.records.workers.iter())
            .filter(|(number, worker)| !changing.contains(number) && !worker.lost);
        let machines: BTreeSet<_> =
            staying.filter_map(|(_, worker)| Some(&worker.info.as_ref()?.machine)).collect();
        let sandboxes = self.records.singles.values().filter(|single| single.command.is_none());
        let needed = sandboxes.map(|sandbox| {
            self.records.info(sandbox.worker()).map_or(&sandbox.machine, |info| &info.machine)
        });
        let unfit = needed.filter(|machine| !machine.is_empty() && !machines.contains(machine));
        unfit.count().try_into().unwrap_or(u32::MAX)
    }

    pub(in crate::state) fn start_rollout(
        &mut self,
        StartRollout { id, plan }: StartRollout,
        effects: &mut Effects,
    ) -> Result<(), Status> {
        if let Some(known) = self.records.rollouts.iter().find(|known| known.id == id) {
            return if known.plan == plan { Ok(()) } else { Err(reused_key()) };
        }
        if self.records.called_off.contains(&id) {
            return Err(Status::failed_precondition(format!("rollout {id} was called off")));
        }
        let (state, started_unix_ms) = (Phase::Running.into(), self.time().unix_ms);
        let rollout =
            Rollout { id, state, started_unix_ms, ..self.draft(plan.unwrap_or_default())? };
        for (step, place) in rollout.steps.iter().zip(0..) {
            self.worker_at(step.worker).step = place;
        }
        if rollout.part() == Part::GuestKernel {
            // Catching up with the last kernel would only get in the way.
            for number in Vec::from_iter(self.records.workers.keys().copied()) {
                self.withdraw(number, Part::GuestKernel, effects);
            }
        }
        keep_latest(&mut self.records.rollouts, rollout);
        Ok(())
    }
}
