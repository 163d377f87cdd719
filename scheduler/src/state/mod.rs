//! The replicated state machine. It does no I/O, and reads no clock or random source.
//!
//! [`Records`] is the state. [`Index`] is derived from it, for speed, and is rebuilt on loading.

mod agents;
mod audit;
mod batches;
mod blobs;
mod chain;
pub(crate) mod chronicle;
mod deeds;
mod ends;
mod files;
mod fitness;
mod index;
mod jobs;
mod layers;
mod ledger;
mod manifests;
mod moves;
mod nodes;
mod offers;
mod packages;
mod policy;
mod quarantine;
mod reboots;
mod recent;
#[cfg(test)]
pub(crate) mod recount;
mod regions;
mod residency;
mod revocations;
mod rollout;
mod sandboxes;
mod secrets;
mod singles;
mod snapshots;
mod starts;
mod templates;
mod tenants;
#[cfg(test)]
mod tests;
mod upgrade;
mod versions;
mod views;

use std::collections::BTreeMap;

use anyhow::Result;
use bytes::Bytes;
use mayfly_proto::fleet::{Attempt, Member};
use mayfly_proto::public::Key;
use prost::Message;
use tonic::Status;

pub use self::audit::describe_queued;
pub(crate) use self::blobs::{OBJECT_GRACE, no_such_blob};
pub(crate) use self::chain::Stretch;
pub use self::fitness::Host;
pub(crate) use self::index::{Account, Index};
pub(crate) use self::jobs::JobId;
pub use self::ledger::{Edit, Item, LEDGER};
pub use self::offers::Prospect;
pub use self::sandboxes::lay_tags;
pub use self::singles::{reused_key, short_hash};
pub use self::tenants::DEFAULT_TENANT;
use crate::format::command::Op;
use crate::format::{self, Command, Entry, JoinToken, Records, Scheduler, Time};

/// A command's answer: the id of what it made, if the caller could not know that.
pub type Reply = Result<String, Status>;

#[derive(Default)]
pub struct State {
    pub records: Records,
    pub(crate) index: Index,
    /// Set by a leader that traces. It bears on `Effects::chronicle`, and on nothing else.
    pub(crate) sampler: Option<chronicle::Sampler>,
}

/// What applying an entry asks of the world.
#[derive(Default)]
pub(crate) struct Effects {
    /// By archive file: an offset, and the frames that go there.
    pub writes: BTreeMap<u64, (u64, Vec<u8>)>,
    /// By worker. Only a leader acts on these.
    pub orders: Vec<(u32, Order)>,
    /// Singles and batches that have changed.
    pub touched: Vec<String>,
    /// With the origin and sequence of each command.
    pub replies: Vec<(u64, u64, Reply)>,
    pub roster_changed: bool,
    /// A worker has come, gone or changed its address.
    pub hosts_changed: bool,
    /// Every worker must be sent `Software` again.
    pub software_changed: bool,
    pub chronicle: chronicle::Chronicle,
    audit: audit::Draft,
    /// By batch: encoded results that have yet to be framed, and their count.
    results: BTreeMap<u64, (Vec<u8>, u32)>,
}

pub(crate) enum Order {
    Assign(JobId),
    Stop(JobId),
    Police(JobId),
    Forget(Attempt),
    /// What is wanted of the worker has changed, or it has been taken out of service.
    Software,
    Interrupted(Attempt),
    /// The worker's greeting in this session has been applied.
    Greeted {
        session: u64,
        doubtful: bool,
    },
    /// It has been lost, quarantined or removed.
    Dismiss,
}

impl State {
    /// A new fleet, with one tenant whose key may administer it.
    pub(crate) fn genesis(secret: Bytes, founder: Member, admin_key: Key) -> Self {
        let mut state = Self::without_tenants(secret, founder);
        state.found_tenant(admin_key);
        state
    }

    pub(crate) fn without_tenants(secret: Bytes, founder: Member) -> Self {
        let mut state = Self::default();
        (state.records.format, state.records.secret) = (format::VERSION, secret);
        state.records.counter = founder.raft_id;
        state.records.schedulers.insert(
            founder.name.clone(),
            Scheduler { member: Some(founder), ..Scheduler::default() },
        );
        state
    }

    pub(crate) fn load(encoded: Bytes) -> Result<Self> {
        let records = Records::decode(encoded)?;
        Ok(Self { index: Index::of(&records), records, sampler: None })
    }

    pub fn time(&self) -> Time {
        self.records.time.unwrap_or_default()
    }

    fn next_number(&mut self) -> u64 {
        self.records.counter += 1;
        self.records.counter
    }

    pub(crate) fn apply(&mut self, entry: Entry) -> Effects {
        let mut effects = Effects::default();
        effects.replies.reserve(entry.commands.len());
        self.records.time = entry.time;
        for Command { origin, sequence, key, op } in entry.commands {
            let allowed = if key.is_empty() {
                Ok(())
            } else {
                self.live_key(&key, self.time().unix_ms).map(drop)
            };
            let deed = op.as_ref().and_then(|op| self.deed(op, &key));
            let line = deed.map(|record| effects.audit.add(record));
            let reply = allowed.and_then(|()| self.execute_and_mark(op, key, &mut effects));
            if let (Some(line), Err(refusal)) = (line, &reply) {
                effects.audit.refuse(line, refusal.message());
            }
            if origin != 0 {
                effects.replies.push((origin, sequence, reply));
            }
        }
        for placement in entry.placements {
            self.place(placement, &mut effects);
        }
        self.go_on_cancelling(&mut effects);
        self.frame_results(&mut effects);
        self.write_audit(&mut effects);
        effects
    }

    fn execute(&mut self, op: Option<Op>, key: String, effects: &mut Effects) -> Reply {
        // Skipping it would part this replica from those that understand it.
        match op.expect("the log holds a command from a newer release; upgrade this scheduler") {
            Op::Submit(submit) => self.submit(submit, key, effects)?,
            Op::Stop(stop) => self.stop(JobId::Single(stop.id), &stop.reason, effects),
            Op::Decide(decide) => self.decide(decide, effects),
            Op::CreateBatch(batch) => return self.create_batch(batch, key),
            Op::AddTasks(tasks) => self.add_tasks(tasks, &key, effects)?,
            Op::CancelBatch(stop) => self.cancel_batch(&stop.id, &stop.reason, effects),
            Op::CloseBatch(id) => self.close_batch(&id),
            Op::DeleteBatch(id) => self.delete_batch(&id, effects)?,
            Op::StoreBlob(piece) => self.store_blob(piece, effects)?,
            Op::Greet(greeting) => self.greet(greeting, effects),
            Op::Hear(report) => self.hear(report, effects),
            Op::Lose(name) => self.lose(&name, "stopped answering", effects),
            Op::Administer(change) => self.administer(change, key, effects)?,
            Op::AddJoinToken(token) => drop(
                self.records.join_tokens.insert(token.digest.clone(), JoinToken { key, ..token }),
            ),
            Op::Join(request) => self.join(request, effects)?,
            Op::Sweep(sweep) => {
                let Time { unix_ms, uptime_us } = self.time();
                self.records.join_tokens.retain(|_, token| token.expires_unix_ms > unix_ms);
                self.expire_history(sweep.retention_us);
                self.expire_batches(uptime_us.saturating_sub(sweep.retention_us), effects);
                self.expire_templates();
                self.expire_secrets(effects);
                let short = self.tenants_short_of_storage();
                self.expire_blobs(sweep.retention_us, &short);
                self.expire_layers(sweep.retention_us, &short);
                self.expire_audit(sweep.audit_retention_us);
            }
            Op::Upgrade(format) => self.upgrade(format),
            Op::SetEgress(change) => return self.set_egress(change, key, effects),
            Op::Quarantine(stop) => self.quarantine(stop, effects),
            Op::DeleteEvidence(id) => drop(self.records.evidence.remove(&id)),
            Op::SetSecret(secret) => self.set_secret(secret, key, effects)?,
            Op::DeleteSecret(secret) => self.delete_secret(secret, effects)?,
            Op::Testify(testimony) => return self.testify(testimony, effects),
            Op::Note(_) => {}
            Op::PutTemplate(put) => self.put_template(put)?,
            Op::DeleteTemplate(named) => self.delete_template(named),
            Op::Remember(layers) => self.remember(layers)?,
            Op::Update(update) => return self.update(update, effects),
            Op::Resume(resume) => self.resume(resume, effects)?,
            Op::GiveUpResuming(stop) => self.give_up_resuming(stop, effects),
            Op::TakeSnapshot(snapshot) => self.take_snapshot(snapshot)?,
            Op::DeleteSnapshot(named) => self.delete_snapshot(named)?,
            Op::AddPackage(stored) => self.add_package(stored, effects)?,
            Op::RemovePackage(version) => self.remove_package(&version)?,
            Op::Revoke(request) => self.revoke(request, effects)?,
            Op::MeetDeadlines(_) => {
                self.stop_overdue(effects);
                self.end_expired_moves(effects);
            }
            Op::StartRollout(start) => self.start_rollout(start, effects)?,
            Op::SteerRollout(steer) => self.steer_rollout(&steer, effects)?,
            Op::Advance(advance) => self.advance(&advance, effects),
            Op::Refresh(refresh) => self.refresh(refresh, effects),
            Op::OpenLedger(epoch) => self.open_ledger(epoch, effects),
            Op::Absorb(copies) => self.absorb(copies, effects)?,
            Op::ChangeRegions(change) => self.change_regions(change, key, effects)?,
            Op::ChangeTour(change) => self.change_tour(change, effects)?,
        }
        Ok(String::new())
    }
}
