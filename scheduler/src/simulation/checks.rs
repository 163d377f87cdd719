//! The promises.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use mayfly_proto::limits::MAX_ATTEMPTS;
use mayfly_proto::public::TaskResult;
use mayfly_proto::types::Outcome;
use prost::Message;

use super::audit;
use super::clients::QUOTA_VMS;
use super::node::Node;
use super::sleepers::{Diary, SLEEPER};
use super::software::Outages;
use crate::format::Finished;
use crate::format::command::Op;
use crate::frame;
use crate::state::{Index, State, recount};

/// What an observer outside the fleet has seen.
#[derive(Default)]
pub struct Ledger {
    /// A digest of the state after each entry.
    pub states: BTreeMap<u64, [u8; 32]>,
    /// Things that a good set of runs makes happen.
    pub milestones: BTreeSet<&'static str>,
    pub sleepers: Diary,
    pub outages: Outages,
    /// What a bad version has crashed.
    pub crashed: BTreeSet<String>,
    /// The last entry that was checked, and the workers that rollouts had taken by then.
    taken: (u64, BTreeSet<u32>),
    acknowledged: BTreeSet<String>,
    /// Refused, though an earlier try of the same request may yet get through.
    doubtful: BTreeSet<String>,
    runs: BTreeMap<String, u32>,
    archive: Option<blake3::Hash>,
}

impl Ledger {
    pub fn note_answer(&mut self, op: &Op, is_refused: bool) {
        match op {
            Op::Submit(submit) => {
                let ids = if is_refused { &mut self.doubtful } else { &mut self.acknowledged };
                ids.extend(submit.siblings.iter().chain([&submit.id]).cloned());
            }
            Op::AddTasks(add) => {
                let indexes = (add.first..).take(add.run.as_ref().unwrap().shapes.len());
                self.acknowledged.extend(indexes.map(|index| format!("{}/{index}", add.batch)));
            }
            _ => {}
        }
    }

    pub fn note_run(&mut self, id: &str) {
        let runs = self.runs.entry(id.into()).or_default();
        *runs += 1;
        let only_once =
            ["talkative", "sandbox", "online", SLEEPER].iter().any(|kind| id.contains(kind));
        let most = if only_once { 1 } else { MAX_ATTEMPTS };
        assert!(*runs <= most, "{id} has run {runs} times");
        if *runs > 1 {
            self.milestones.insert("a retry");
        }
    }

    pub fn check_state(&mut self, index: u64, state: &State) {
        let digest = *blake3::hash(&state.records.encode_to_vec()).as_bytes();
        if let Some(known) = self.states.insert(index, digest) {
            return assert!(known == digest, "replicas differ after entry {index}");
        }
        assert_eq!(
            state.index,
            Index::of(&state.records),
            "the index has drifted from the records"
        );
        recount::assert_holders_add_up(&state.records);
        // A replica that lags may stop at an entry that the others passed in one step.
        if self.states.keys().next_back() == Some(&index) {
            self.sleepers.check_state(state, &mut self.milestones);
            self.check_budget(index, state);
        }
        for (&number, worker) in &state.records.workers {
            let capacity = worker.info.as_ref().and_then(|info| info.capacity).unwrap_or_default();
            assert!(
                state.index.loads[number as usize].used.fits_in(capacity),
                "{} is over its capacity",
                worker.name
            );
        }
        assert!(
            state.index.accounts.get("two").is_none_or(|account| account.vms <= QUOTA_VMS),
            "a tenant is over its quota"
        );
        if !state.records.revoked_schedulers.is_empty() {
            self.milestones.insert("a member left");
        }
    }

    /// By the state's own flags. These cover what [`Outages`] can't see: drains, and recent losses.
    fn check_budget(&mut self, index: u64, state: &State) {
        let workers = &state.records.workers;
        let taken =
            workers.iter().filter(|(_, worker)| worker.upgrading).map(|(&number, _)| number);
        let (last, before) = std::mem::replace(&mut self.taken, (index, taken.collect()));
        let known = workers.values().filter(|one| one.info.is_some());
        let out = known.clone().filter(|one| one.upgrading || one.cordoned || one.lost).count();
        let took_serving = self.taken.1.difference(&before).any(|number| !workers[number].cordoned);
        let allowed = self.outages.allowed;
        assert!(self.taken.1.len() <= allowed, "rollouts have taken {:?}", self.taken.1);
        if took_serving && index == last + 1 {
            assert!(out <= allowed, "a rollout has left {out} workers out, and {allowed} may be");
            assert!(out < known.count().max(2), "a rollout has taken the last worker");
        }
    }

    /// Each acknowledged task has exactly one result, which is its own, and is the same everywhere.
    pub fn check_results(&mut self, node: &Node) {
        let (state, machine) = (node.replica.as_ref().unwrap().state.read(), node.wire.0.borrow());
        let mut hasher = blake3::Hasher::new();
        let mut payloads = |file: u64| {
            let bytes = Bytes::from(machine.archive.get(&file).cloned().unwrap_or_default());
            assert_eq!(
                bytes.len() as u64,
                state.file_length(file),
                "an archive file has the wrong length"
            );
            hasher.update(&bytes);
            frame::split_all(bytes).unwrap()
        };
        let mut results = Vec::new();
        for segment in &state.records.history {
            let finished = payloads(segment.file)
                .into_iter()
                .map(|payload| Finished::decode(payload).unwrap())
                .inspect(|one| self.sleepers.check_end(one));
            results.extend(finished.map(|one| (one.result.unwrap(), one.outputs)));
        }
        for batch in state.records.batches.values() {
            let finished = payloads(batch.results_file)
                .into_iter()
                .flat_map(|payload| frame::messages::<TaskResult>(payload).unwrap());
            results.extend(finished.map(|one| (one.result.unwrap(), one.outputs)));
        }
        let blocks = state.records.audit.iter().flat_map(|segment| payloads(segment.file));
        let records = audit::follow_chain(&state, blocks);
        if records.iter().any(|record| record.sighting.is_some() && record.tenant.is_empty()) {
            self.milestones.insert("late testimony");
        }
        self.milestones.extend(records.iter().filter_map(audit::turn_of_rollout));
        audit::check_complete(&records, (&self.acknowledged, &self.doubtful), &self.runs);
        assert!(
            *self.archive.get_or_insert(hasher.finalize()) == hasher.finalize(),
            "replicas hold different results or audit logs"
        );

        let mut ids = BTreeSet::new();
        for (result, outputs) in results {
            match result.exit.unwrap().outcome() {
                Outcome::Exited => assert_eq!(outputs.unwrap().stdout.unwrap().data, result.id),
                Outcome::InfraError => drop(self.milestones.insert("an infra_error")),
                Outcome::Crashed => assert!(self.crashed.contains(&result.id.replace('/', "-"))),
                Outcome::Timeout => assert!(self.sleepers.moved.contains(&result.id)),
                outcome => assert_eq!(outcome, Outcome::Cancelled),
            }
            assert!(
                result.attempts <= MAX_ATTEMPTS && ids.insert(result.id.clone()),
                "{} has two results",
                result.id
            );
        }
        ids.retain(|id| !self.doubtful.contains(id));
        assert_eq!(ids, self.acknowledged, "the results are not those of the acknowledged tasks");
    }
}
