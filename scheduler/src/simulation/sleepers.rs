//! Sandboxes that pause, and that callers then resume, fork or kill.

use std::collections::{BTreeMap, BTreeSet};

use mayfly_proto::public::{PutTemplateRequest, ResumeRequest};
use mayfly_proto::types::{Bundle, Outcome, Saved, Spec, Template};
use rand::RngExt;
use rand::seq::IteratorRandom;

use super::World;
use crate::format::command::Op;
use crate::format::{Finished, Named, PutTemplate, Single, Source, Stop, StoreBlob, Submit};
use crate::state::{State, short_hash};

/// How their ids start.
pub const SLEEPER: &str = "sleeper";
pub const KILLED: &str = "the caller has no more use for it";
/// Only a clock that jumps gets there.
pub const LIFETIME_MS: u64 = 3_600_000;
const BLOB: &str = "blob";

fn bundles() -> Vec<Bundle> {
    vec![Bundle { blobs: vec![BLOB.into()], ..Bundle::default() }]
}

/// No two attempts save the same.
pub fn saved(machine: &str, kernel: &str, (id, number): &(String, u32)) -> Saved {
    let root_digest = format!("{id}/{number}");
    let (machine, kernel) = (machine.into(), kernel.into());
    Saved { machine, kernel, root_digest, memory: bundles(), ..Saved::default() }
}

/// What every template and saved VM is made of.
pub fn store_blob(tenant: &str) -> Op {
    let (upload, digest) = (short_hash(tenant), BLOB.into());
    Op::StoreBlob(StoreBlob { tenant: tenant.into(), upload, digest, ..StoreBlob::default() })
}

/// Starts one from a template of its own, and then deletes that.
pub fn create(count: u32, tenant: String, spec: Spec) -> [Op; 3] {
    let id = format!("{SLEEPER}{count}");
    let template = Some(Template { layers: bundles(), ..Template::default() });
    let request = Some(PutTemplateRequest { name: id.clone(), template, ..Default::default() });
    let spec = Some(Spec { template: id.clone(), template_digest: id.clone(), ..spec });
    let single = Some(Box::new(Single {
        tenant: tenant.clone(),
        spec,
        lifetime_ms: LIFETIME_MS,
        ..Single::default()
    }));
    [
        Op::PutTemplate(PutTemplate { tenant: tenant.clone(), digest: id.clone(), request }),
        Op::Submit(Submit { id: id.clone(), single, ..Submit::default() }),
        Op::DeleteTemplate(Named { tenant, name: id }),
    ]
}

/// Once the faults are over it only resumes, so that all of them end.
pub fn disturb(count: u32, state: &State, world: &mut World) -> Option<Op> {
    let paused = state.records.singles.iter().filter(|(_, single)| single.paused);
    let (id, original) = paused.choose(&mut world.rng)?;
    Some(match world.is_faulty().then(|| world.rng.random_range(0..10)) {
        Some(0) => Op::Stop(Stop { id: id.clone(), reason: KILLED.into() }),
        Some(1) => {
            let Single { tenant, spec, machine, saved, saved_on: worker, .. } = *original.clone();
            let saved = state.records.saved(&saved).cloned();
            Op::Submit(Submit {
                id: format!("{SLEEPER}{count}a"),
                siblings: vec![format!("{SLEEPER}{count}b")],
                single: Some(Box::new(Single {
                    tenant,
                    spec,
                    machine,
                    lifetime_ms: LIFETIME_MS,
                    ..Single::default()
                })),
                source: Some(Source { id: id.clone(), saved, worker }),
                checked_through: 0,
            })
        }
        _ => Op::Resume(ResumeRequest { id: id.clone(), ..ResumeRequest::default() }),
    })
}

/// What has been seen of them.
#[derive(Default)]
pub struct Diary {
    paused: BTreeSet<String>,
    /// Those that a worker has sent away.
    pub moved: BTreeSet<String>,
    started: BTreeSet<(String, u32)>,
    /// By id and saved VM: the attempt that callers could reach.
    woken: BTreeMap<(String, String), u32>,
}

impl Diary {
    pub fn note_start(&mut self, attempt: &(String, u32)) {
        assert!(self.started.insert(attempt.clone()), "{attempt:?} has run twice");
    }

    pub fn check_state(&mut self, state: &State, milestones: &mut BTreeSet<&'static str>) {
        for (id, single) in state.records.singles.iter().filter(|(_, one)| !one.saved.is_empty()) {
            let latest = single.latest.clone().unwrap_or_default();
            let life = (id.clone(), single.saved.clone());
            if let Some(&number) = self.woken.get(&life) {
                assert!(latest.ready && latest.number == number, "{id} has been rolled back");
            } else if latest.ready {
                self.woken.insert(life, latest.number);
                let kind = if single.is_moved { "a move" } else { "a resume" };
                milestones.insert(if single.is_copy { "a copy" } else { kind });
            }
            if single.is_moving() {
                self.paused.insert(id.clone());
            }
            if single.paused {
                self.paused.insert(id.clone());
                milestones.extend((!single.setback.is_empty()).then_some("a failed resume"));
            }
        }
    }

    pub fn check_end(&self, Finished { result, attempt, .. }: &Finished) {
        let result = result.as_ref().unwrap();
        let is_accounted_for = !self.paused.contains(&result.id)
            || self.started.contains(&(result.id.clone(), *attempt))
            || result
                .exit
                .iter()
                .any(|exit| exit.reason == KILLED || exit.outcome() == Outcome::Timeout);
        assert!(is_accounted_for, "{} was paused, and has been lost", result.id);
    }
}
