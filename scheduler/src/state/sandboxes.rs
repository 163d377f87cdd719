//! What only a sandbox does: it is changed, pauses and resumes.
//!
//! ```text
//! running ─► paused ─► resuming: waiting, and then placed ─► ready, after which there is no way back
//!              ▲           │ it fails, or the fleet gives up on it
//!              └───────────┘
//! ```

use std::collections::BTreeMap;

use mayfly_proto::limits::{Invalid, require};
use mayfly_proto::public::settings::Exposure;
use mayfly_proto::public::{ResumeRequest, Settings, UpdateSandboxRequest};
use mayfly_proto::types::Saved;
use tonic::Status;

use super::{Effects, Host, JobId, Order, Reply, State};
use crate::format::{Single, Stop, Try};

const MAX_TAGS: usize = 32;
const MAX_TAG_BYTES: usize = 1024;

/// An empty value removes its tag.
pub fn lay_tags(
    mut tags: BTreeMap<String, String>,
    changes: BTreeMap<String, String>,
) -> Result<BTreeMap<String, String>, Invalid> {
    let all_fit = changes
        .iter()
        .all(|(name, value)| !name.is_empty() && name.len() + value.len() <= MAX_TAG_BYTES);
    let is_short = changes.len() <= 2 * MAX_TAGS;
    tags.extend(changes);
    tags.retain(|_, value| !value.is_empty());
    require(all_fit && is_short && tags.len() <= MAX_TAGS, || {
        format!(
            "a sandbox has at most {MAX_TAGS} tags, each with a name and of at most {MAX_TAG_BYTES} bytes"
        )
    })?;
    Ok(tags)
}

impl Single {
    pub(super) fn worker(&self) -> u32 {
        self.latest.as_ref().map_or(0, |latest| latest.worker)
    }

    pub fn exposure(&self) -> Exposure {
        self.settings.as_ref().map_or(Exposure::Private, Settings::exposure)
    }

    /// Of one that is paused.
    pub fn will_boot_afresh(&self) -> bool {
        self.resumes_afresh.unwrap_or(self.settings.iter().any(|settings| settings.resumes_afresh))
    }
}

impl State {
    pub(super) fn live_sandbox(&self, id: &str) -> Result<&Single, Status> {
        match self.records.singles.get(id) {
            None => Err(Status::failed_precondition(format!("{id} has ended"))),
            Some(single) if single.command.is_some() => Err(Status::failed_precondition(format!(
                "{id} is a task, and only a sandbox can be changed"
            ))),
            Some(single) => Ok(single),
        }
    }

    /// Tells its worker, and answers with the new policy's version.
    pub(super) fn replace_sandbox(
        &mut self,
        id: &str,
        mut new: Single,
        effects: &mut Effects,
    ) -> Reply {
        let old = &self.records.singles[id];
        if old.is_waiting() {
            self.index.accounts[&new.tenant].check_lanes(&new)?;
            self.index.dequeue(old);
            self.index.enqueue(id, &new);
        } else if old.worker() != 0 {
            effects.orders.push((old.worker(), Order::Police(JobId::Single(id.into()))));
        }
        new.policy_version += 1;
        let version = new.policy_version.to_string();
        self.records.singles.insert(id.into(), new.into());
        effects.touched.push(id.into());
        Ok(version)
    }

    /// Answers with the version that its worker must reach, which is zero if only the tags or ports
    /// have changed.
    pub(super) fn update(&mut self, update: UpdateSandboxRequest, effects: &mut Effects) -> Reply {
        let UpdateSandboxRequest {
            id,
            lifetime_ms,
            tags,
            pause_at_end,
            public_ports,
            resumes_afresh,
        } = update;
        let mut new = self.live_sandbox(&id)?.clone();
        let concerns_worker = lifetime_ms != 0 || pause_at_end.is_some();
        new.tags = lay_tags(new.tags, tags)?;
        new.pause_at_end = pause_at_end.unwrap_or(new.pause_at_end);
        if let Some(public) = public_ports {
            new.public_ports = public.ports;
            if new.exposure() == Exposure::Open {
                new.settings.get_or_insert_default().set_exposure(Exposure::Guarded);
            }
        }
        new.resumes_afresh = resumes_afresh.or(new.resumes_afresh);
        if lifetime_ms != 0 {
            (new.lifetime_ms, new.ends_unix_ms) = (lifetime_ms, self.time().unix_ms + lifetime_ms);
            new.is_renewed = true;
        }
        let host = if lifetime_ms == 0 { new.host() } else { Host::Current };
        if self.records.info(new.worker()).is_some_and(|info| !host.admits(info)) {
            return Err(Status::failed_precondition(format!(
                "{id} is on a worker whose release can't do that; make a new sandbox"
            )));
        }
        let version = self.replace_sandbox(&id, new, effects)?;
        Ok(if concerns_worker { version } else { "0".into() })
    }

    /// Its blobs must have been checked.
    pub(super) fn pause(&mut self, id: String, saved: Saved, on: String, effects: &mut Effects) {
        let (tenant, machine) = (self.records.singles[&id].tenant.clone(), saved.machine.clone());
        let digest = self.keep_saved(&tenant, saved);
        let single = self.records.singles.get_mut(&id).expect("it was found above");
        (single.machine, single.saved_on, single.is_copy) = (machine, on, false);
        single.resumes_afresh = None;
        let earlier = std::mem::replace(&mut single.saved, digest);
        self.release_manifest(&earlier);
        self.park(id, String::new(), effects);
    }

    /// For one that is on no worker and in no queue.
    pub(super) fn park(&mut self, id: String, setback: String, effects: &mut Effects) {
        let single = self.records.singles.get_mut(&id).expect("only a live sandbox is parked");
        if !setback.is_empty() {
            single.rebooted.clear();
        }
        (single.paused, single.is_resuming, single.setback) = (true, false, setback);
        (single.reboots, single.is_moved) = (false, false);
        // The number stays, so that the next attempt fences off the last.
        single.latest = single.latest.take().map(|Try { number, count, .. }| Try {
            number,
            count,
            ..Try::default()
        });
        effects.touched.push(id);
    }

    pub(super) fn resume(
        &mut self,
        ResumeRequest { id, lifetime_ms, reboot }: ResumeRequest,
        effects: &mut Effects,
    ) -> Result<(), Status> {
        let single = self.live_sandbox(&id)?;
        if !single.paused {
            return Ok(());
        }
        let (tenant, reboot) = (single.tenant.clone(), reboot || single.will_boot_afresh());
        self.index.accounts[&tenant].check_lanes(&Single { reboots: reboot, ..single.clone() })?;
        self.check_residency(&tenant)?;
        self.admit(&tenant, 1)?;
        let single = self.wake(&id);
        single.reboots = reboot;
        if lifetime_ms != 0 {
            single.lifetime_ms = lifetime_ms;
        }
        self.requeue_single(id, effects);
        Ok(())
    }

    /// Begins the resume of a paused sandbox, which must then be queued.
    pub(super) fn wake(&mut self, id: &str) -> &mut Single {
        let (order, now_us) = (self.next_number(), self.time().uptime_us);
        let single = self.records.singles.get_mut(id).expect("only a live sandbox is woken");
        (single.paused, single.is_resuming, single.order) = (false, true, order);
        (single.resumed_us, single.setback, single.rebooted) =
            (now_us, String::new(), String::new());
        single.latest.get_or_insert_default().count = 0;
        single
    }

    pub(super) fn give_up_resuming(&mut self, Stop { id, reason }: Stop, effects: &mut Effects) {
        let single = self.records.singles.get(&id);
        if let Some(single) = single.filter(|single| single.is_resuming && single.is_waiting()) {
            self.index.dequeue(single);
            self.park(id, reason, effects);
        }
    }
}
