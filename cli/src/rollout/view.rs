//! A rollout, for people and as JSON.

use anyhow::Result;
use mayfly_proto::public::rollout::{State, Tally};
use mayfly_proto::public::{Rollout, RolloutStep, rollout_step};
use serde::Serialize;

use crate::kernel::part_name;
use crate::listing::{Row, print_table};
use crate::terminal::{self, escape};
use crate::units::show_time_if_set;

#[derive(Serialize)]
pub struct RolloutView {
    id: String,
    part: &'static str,
    version: String,
    state: &'static str,
    reason: String,
    max_unavailable: u32,
    spread_by: String,
    soak_ms: u64,
    drain_ms: u64,
    upgrade_timeout_ms: u64,
    sandboxes_to_reboot: u32,
    before: TallyView,
    after: TallyView,
    started: Option<String>,
    ended: Option<String>,
    workers: Vec<StepRow>,
    /// Of a rollout across regions, in order.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    regions: Vec<RegionView>,
    #[serde(skip)]
    drains: bool,
}

#[derive(Serialize)]
struct RegionView {
    region: String,
    #[serde(flatten)]
    rollout: RolloutView,
}

#[derive(Serialize)]
struct TallyView {
    ended: u64,
    crashed: u64,
    infra_errors: u64,
}

#[derive(Serialize)]
pub struct StepRow {
    worker: String,
    domain: String,
    wave: u32,
    from: String,
    state: &'static str,
    reason: String,
}

impl From<&Rollout> for RolloutView {
    fn from(rollout: &Rollout) -> Self {
        let plan = rollout.plan.clone().unwrap_or_default();
        let tally = |tally: Option<Tally>| {
            let Tally { ended, crashed, infra_errors } = tally.unwrap_or_default();
            TallyView { ended, crashed, infra_errors }
        };
        let regions = rollout.regions.iter().filter_map(|part| {
            Some(RegionView { region: part.region.clone(), rollout: part.rollout.as_ref()?.into() })
        });
        Self {
            regions: regions.collect(),
            id: rollout.id.clone(),
            part: part_name(plan.part()),
            drains: plan.part().needs_drain(),
            state: match rollout.state() {
                State::Planned => "planned",
                State::Running => "running",
                State::Paused => "paused",
                State::Halted => "halted",
                State::Done => "done",
                State::RollingBack => "rolling_back",
                State::RolledBack => "rolled_back",
                State::Cancelled => "cancelled",
            },
            reason: rollout.reason.clone(),
            max_unavailable: rollout.max_unavailable,
            soak_ms: plan.soak_ms(),
            drain_ms: plan.drain_ms(),
            upgrade_timeout_ms: plan.upgrade_ms(),
            version: plan.version,
            spread_by: plan.spread_by,
            sandboxes_to_reboot: rollout.sandboxes_to_reboot,
            before: tally(rollout.before),
            after: tally(rollout.after),
            started: show_time_if_set(rollout.started_unix_ms),
            ended: show_time_if_set(rollout.ended_unix_ms),
            workers: rollout.steps.iter().map(StepRow::from).collect(),
        }
    }
}

impl RolloutView {
    pub fn progress(&self) -> String {
        if !self.regions.is_empty() {
            let done = self.regions.iter().filter(|part| part.rollout.state == "done").count();
            let counts =
                format!("{}, with {done} of {} regions done", self.state, self.regions.len());
            return with_reason(counts, &self.reason);
        }
        let done = self.workers.iter().filter(|step| step.state == "done").count();
        let counts =
            format!("{}, with {done} of {} workers upgraded", self.state, self.workers.len());
        with_reason(counts, &self.reason)
    }

    pub fn print(&self, json: bool) -> Result<()> {
        if json {
            return terminal::print_line(serde_json::to_string_pretty(self)?);
        }
        if self.regions.is_empty() {
            return self.print_workers();
        }
        let heading = format!("{} {} {}, region by region", self.id, self.part, self.version);
        terminal::print_line(format!(
            "{}\n{}",
            escape(heading.trim_start()),
            escape(&self.progress())
        ))?;
        for RegionView { region, rollout } in &self.regions {
            if rollout.workers.is_empty() {
                let state = with_reason(rollout.state.into(), &rollout.reason);
                terminal::print_line(format!("\n{}", escape(&format!("{region}: {state}"))))?;
            } else {
                terminal::print_line(format!("\n{}:", escape(region)))?;
                rollout.print_workers()?;
            }
        }
        Ok(())
    }

    fn print_workers(&self) -> Result<()> {
        let Self { id, part, version, max_unavailable, sandboxes_to_reboot, before, after, .. } =
            self;
        let mut lines = vec![
            format!("{id} {part} {version}, {max_unavailable} at a time").trim_start().into(),
            self.progress(),
        ];
        if self.drains {
            lines.push(format!(
                "Sandboxes that must boot afresh, keeping only their files: {sandboxes_to_reboot}"
            ));
        }
        for (name, TallyView { ended, crashed, infra_errors }) in [("old", before), ("new", after)]
        {
            if self.started.is_some() {
                lines.push(format!("On the {name} version: {ended} ended, {crashed} crashed, {infra_errors} infra_error"));
            }
        }
        terminal::print_line(String::from_iter(lines.iter().map(|line| escape(line) + "\n")))?;
        print_table(&self.workers)
    }
}

fn with_reason(text: String, reason: &str) -> String {
    if reason.is_empty() { text } else { format!("{text}: {reason}") }
}

impl From<&RolloutStep> for StepRow {
    fn from(step: &RolloutStep) -> Self {
        use rollout_step::State;
        let state = match step.state() {
            State::Waiting => "waiting",
            State::Draining => "draining",
            State::Upgrading => "upgrading",
            State::Done => "done",
            State::Failed => "failed",
            State::Skipped => "skipped",
            State::RolledBack => "rolled_back",
        };
        let RolloutStep { worker, domain, wave, from, reason, .. } = step.clone();
        Self { worker, domain, wave, from, state, reason }
    }
}

impl StepRow {
    pub fn news(&self) -> String {
        with_reason(format!("{} {}", self.worker, self.state), &self.reason)
    }
}

impl Row for StepRow {
    const HEADINGS: &[&str] = &["WAVE", "WORKER", "DOMAIN", "FROM", "STATE", "REASON"];

    fn cells(&self) -> Vec<String> {
        let wave = if self.wave == 0 { "canary".into() } else { self.wave.to_string() };
        vec![
            wave,
            self.worker.clone(),
            self.domain.clone(),
            self.from.clone(),
            self.state.into(),
            self.reason.clone(),
        ]
    }
}
