//! What follows from the records, kept up to date so that nothing has to scan them.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};

use mayfly_proto::limits::MIB;
use mayfly_proto::public::Quota;
use mayfly_proto::types::{Resources, Spec};
use prost::Message;

use super::Host;
use super::jobs::{Job, JobId};
use super::ledger::Changes;
use crate::format::{Alias, CachedLayer, Records, Single, Snapshot};

/// Hash maps here are only looked up, so their order never reaches the state.
#[derive(Debug, Default, PartialEq)]
pub struct Index {
    pub worker_numbers: HashMap<String, u32>,
    pub batch_numbers: HashMap<String, u64>,
    /// By worker number.
    pub loads: Vec<Load>,
    pub accounts: BTreeMap<String, Account>,
    /// Cancelled batches in which tasks still wait for their result.
    pub cancelling: BTreeSet<u64>,
    /// Moving sandboxes that wait for a worker, by age. They are in no lane, and count as VMs.
    pub moves: BTreeMap<u64, String>,
    pub changes: Changes,
}

#[derive(Debug, Default, PartialEq)]
pub struct Load {
    pub used: Resources,
    /// The part that is not sure to come free soon.
    pub used_by_sandboxes: Resources,
    pub jobs: BTreeSet<JobId>,
}

/// Priority, then age.
pub type Rank = (Reverse<i32>, u64);

#[derive(Debug, Default, PartialEq)]
pub struct Account {
    pub vms: u64,
    pub used: Resources,
    pub queued: u64,
    /// Of singles, which wait in memory.
    pub queued_bytes: usize,
    pub stored_bytes: u64,
    /// Waiting singles, by kind, so that one that can't be placed hides no other kind.
    pub lanes: BTreeMap<Vec<u8>, BTreeMap<Rank, String>>,
    pub unfinished_batches: BTreeSet<u64>,
}

impl Account {
    pub fn in_use(&self) -> Quota {
        let Self { vms, queued, used: Resources { cpus, memory_mib, .. }, .. } = *self;
        Quota {
            vms,
            cpus: cpus.into(),
            memory_mib,
            queued,
            storage_mib: self.stored_bytes.div_ceil(MIB),
        }
    }
}

impl Index {
    pub fn of(records: &Records) -> Self {
        let mut index = Self::default();
        for (name, tenant) in &records.tenants {
            let overheads = (tenant.templates.values().map(Alias::overhead))
                .chain(tenant.layers.values().map(CachedLayer::overhead))
                .chain(tenant.snapshots.values().map(Snapshot::overhead));
            let account = Account { stored_bytes: overheads.sum(), ..Account::default() };
            index.accounts.insert(name.clone(), account);
        }
        index.add_marks(records);
        for manifest in records.manifests.values() {
            index.account(&manifest.tenant).stored_bytes += manifest.overhead();
        }
        for (&number, worker) in &records.workers {
            index.add_worker(&worker.name, number);
        }
        for file in records.files.values().filter(|file| !file.tenant.is_empty()) {
            index.account(&file.tenant).stored_bytes += file.length + file.overhead;
        }
        let audit = records.audit.iter().flat_map(|segment| &segment.charges);
        for (tenant, bytes) in
            records.history.iter().flat_map(|segment| &segment.charges).chain(audit)
        {
            index.account(tenant).stored_bytes += bytes;
        }
        let mut placed = Vec::new();
        for (id, single) in &records.singles {
            if single.is_waiting() {
                index.enqueue(id, single);
            }
            placed.push(JobId::Single(id.clone()));
        }
        for (&number, batch) in &records.batches {
            index.batch_numbers.insert(batch.id.clone(), number);
            index.account(&batch.tenant).queued += u64::from(batch.waiting());
            if !batch.is_finished() {
                index.account(&batch.tenant).unfinished_batches.insert(number);
            }
            if batch.cancel.is_some() && batch.waiting() > 0 {
                index.cancelling.insert(number);
            }
            placed.extend(batch.running.keys().map(|&task| JobId::Batched(number, task)));
        }
        for id in placed {
            if let Some(job) = records.placed(&id) {
                index.occupy(id, &job);
            }
        }
        index
    }

    pub fn account(&mut self, tenant: &str) -> &mut Account {
        self.accounts.get_mut(tenant).expect("tenants are never removed")
    }

    pub fn add_worker(&mut self, name: &str, number: u32) {
        self.worker_numbers.insert(name.into(), number);
        self.loads.resize_with(self.loads.len().max(number as usize + 1), Load::default);
    }

    pub fn remove_worker(&mut self, name: &str) {
        self.worker_numbers.remove(name);
        self.loads
            .truncate(self.worker_numbers.values().max().map_or(0, |&last| last as usize + 1));
    }

    pub fn enqueue(&mut self, id: &str, single: &Single) {
        let account = self.account(&single.tenant);
        if single.is_moving() {
            account.vms += 1;
            account.used += single.spec().resources();
            return drop(self.moves.insert(single.order, id.into()));
        }
        account.queued += 1;
        account.queued_bytes += single.request_bytes();
        account.lanes.entry(single.kind()).or_default().insert(single.rank(), id.into());
    }

    pub fn dequeue(&mut self, single: &Single) {
        let (account, kind) = (self.account(&single.tenant), single.kind());
        if single.is_moving() {
            account.vms -= 1;
            account.used -= single.spec().resources();
            return drop(self.moves.remove(&single.order));
        }
        account.queued -= 1;
        account.queued_bytes -= single.request_bytes();
        let lane = account.lanes.get_mut(&kind).expect("a waiting single has a lane");
        lane.remove(&single.rank());
        if lane.is_empty() {
            account.lanes.remove(&kind);
        }
    }

    pub fn occupy(&mut self, id: JobId, job: &Job) {
        let (share, account) = (job.spec.resources(), self.account(job.tenant));
        account.vms += 1;
        account.used += share;
        let load = &mut self.loads[job.latest.worker as usize];
        load.used += share;
        if job.is_sandbox {
            load.used_by_sandboxes += share;
        }
        load.jobs.insert(id);
    }

    pub fn vacate(&mut self, id: &JobId, job: &Job) {
        let (share, account) = (job.spec.resources(), self.account(job.tenant));
        account.vms -= 1;
        account.used -= share;
        let load = &mut self.loads[job.latest.worker as usize];
        load.used -= share;
        if job.is_sandbox {
            load.used_by_sandboxes -= share;
        }
        load.jobs.remove(id);
    }
}

impl Single {
    pub fn spec(&self) -> &Spec {
        self.spec.as_ref().expect("admission requires a spec")
    }

    /// All that bears on where and whether it can start. Which template it has does not.
    pub(crate) fn kind(&self) -> Vec<u8> {
        let mut kind = match self.spec() {
            spec if spec.agent.is_empty() && spec.template_digest.is_empty() => {
                spec.encode_to_vec()
            }
            spec => {
                let is_base = spec.template_digest.is_empty();
                let template = if is_base { spec.template.clone() } else { String::new() };
                let (agent, template_digest) = Default::default();
                Spec { template, template_digest, agent, ..spec.clone() }.encode_to_vec()
            }
        };
        // No field's tag starts with a zero.
        match self.host() {
            Host::Any => {}
            Host::Current => kind.push(0),
            Host::ForE2b => kind.extend([0, 0]),
            Host::Like { machine, for_e2b } => {
                kind.extend([0].into_iter().chain(machine.bytes()).chain(for_e2b.then_some(0)))
            }
        }
        kind
    }

    /// When it last asked for a VM.
    pub(super) fn queued_us(&self) -> u64 {
        self.admitted.unwrap_or_default().uptime_us.max(self.resumed_us)
    }

    pub(crate) fn rank(&self) -> Rank {
        (Reverse(self.priority), self.order)
    }

    /// The rest of the spec is small, and counting it would refuse what format 1 admitted.
    pub(crate) fn request_bytes(&self) -> usize {
        self.command.as_ref().map_or(0, Message::encoded_len)
            + self.inputs.as_ref().map_or(0, Message::encoded_len)
            + self.spec().egress.as_ref().map_or(0, Message::encoded_len)
            + self.spec().agent.len()
            + self.settings.as_ref().map_or(0, Message::encoded_len)
            + self.tags.iter().map(|(name, value)| name.len() + value.len()).sum::<usize>()
    }
}
