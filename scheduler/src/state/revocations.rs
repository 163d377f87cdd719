//! Versions that nothing may start on. Workers end what still runs on one at its deadline, and the
//! scheduler does that for those whose release does not know how.

use mayfly_proto::public::RevokeRequest;
use mayfly_proto::public::rollout::State as Phase;
use mayfly_proto::software::PARTS;
use mayfly_proto::types::{Part, Revocation, WorkerInfo};
use tonic::Status;

use super::{Effects, Host, JobId, State};
use crate::format::{Records, Revocations};

/// Every worker is sent them all.
const MAX_REVOCATIONS: usize = 1024;

impl Records {
    pub fn revocation(&self, part: Part, version: &str) -> Option<&Revocation> {
        self.revocations.get(version)?.by_part.iter().find(|one| one.covers(part, version))
    }

    pub(super) fn all_revocations(&self) -> impl Iterator<Item = &Revocation> {
        self.revocations.values().flat_map(|version| &version.by_part)
    }

    /// Whether workers are on their way to a version of this part that is not revoked.
    pub(super) fn is_replacing(&self, part: Part) -> bool {
        let is_sound = |version: &str| self.revocation(part, version).is_none();
        let rollout = self.rollout_under_way().filter(|rollout| rollout.part() == part);
        let catches_up = !part.needs_drain()
            && self.current.get(&part.into()).is_some_and(|version| is_sound(version));
        catches_up
            || rollout.is_some_and(|rollout| match rollout.retreat {
                None => is_sound(rollout.target()),
                Some(_) => rollout.state() == Phase::RollingBack,
            })
    }

    /// The revocations that keep a job off a worker. Saved memory brings its own guest kernel.
    pub(super) fn bars<'a>(
        &'a self,
        info: &'a WorkerInfo,
        host: Host,
    ) -> impl Iterator<Item = (Part, &'a Revocation)> + use<'a> {
        let boots = !matches!(host, Host::Like { .. });
        let parts = PARTS.into_iter().filter(move |&part| boots || part != Part::GuestKernel);
        parts.filter_map(|part| Some((part, self.revocation(part, info.version_of(part))?)))
    }
}

/// For work that only revoked versions could run.
pub(super) fn refusal(part: Part, revocation: &Revocation) -> String {
    let flag = part.name().to_lowercase().replace(' ', "-");
    format!(
        "no worker can run this, since {} {}; an admin replaces it with `mayfly rollout start --{flag} VERSION`",
        part.name(),
        revocation.explanation()
    )
}

impl State {
    pub(super) fn revoke(
        &mut self,
        RevokeRequest { revocation, deadline_ms }: RevokeRequest,
        effects: &mut Effects,
    ) -> Result<(), Status> {
        let Revocation { version, parts, reason, .. } = revocation.unwrap_or_default();
        let deadline_unix_ms = self.time().unix_ms.saturating_add(deadline_ms);
        let revocations = &mut self.records.revocations;
        if revocations.len() >= MAX_REVOCATIONS && !revocations.contains_key(&version) {
            return Err(Status::resource_exhausted(format!(
                "a fleet keeps at most {MAX_REVOCATIONS} revocations"
            )));
        }
        let known = &mut revocations.entry(version.clone()).or_default().by_part;
        for part in
            PARTS.map(i32::from).into_iter().filter(|part| parts.is_empty() || parts.contains(part))
        {
            match known.iter_mut().find(|one| one.parts == [part]) {
                Some(one) => one.deadline_unix_ms = one.deadline_unix_ms.min(deadline_unix_ms),
                None => known.push(Revocation {
                    version: version.clone(),
                    parts: vec![part],
                    reason: reason.clone(),
                    deadline_unix_ms,
                }),
            }
        }
        effects.software_changed = true;
        self.revoked(effects);
        Ok(())
    }

    /// For each part, the earlier deadline wins.
    pub(super) fn copy_revocations(
        &mut self,
        version: &str,
        theirs: Revocations,
        effects: &mut Effects,
    ) {
        let known = &mut self.records.revocations.entry(version.into()).or_default().by_part;
        let rank = |one: &Revocation| (one.deadline_unix_ms, one.reason.clone());
        for revocation in theirs.by_part {
            match known.iter_mut().find(|one| one.parts == revocation.parts) {
                Some(one) if rank(&revocation) < rank(one) => *one = revocation,
                Some(_) => {}
                None => known.push(revocation),
            }
        }
        self.revoked(effects);
    }

    /// Jobs that run on past a deadline, on workers whose release has no rollouts.
    fn overdue(&self, unix_ms: u64) -> Vec<(&JobId, &Revocation)> {
        let revocations = self.records.all_revocations();
        let due = Vec::from_iter(revocations.filter(|one| one.deadline_unix_ms <= unix_ms));
        let mut overdue = Vec::new();
        for (&number, worker) in self.records.workers.iter().take_while(|_| !due.is_empty()) {
            let Some(info) = worker.info.as_ref().filter(|info| info.host_kernel.is_empty()) else {
                continue;
            };
            overdue.extend(self.index.loads[number as usize].jobs.iter().filter_map(|id| {
                let job = self.records.placed(id).filter(|job| job.latest.stop.is_none())?;
                let kernel = self.records.kernel_of(&job);
                Some((id, *due.iter().find(|revocation| revocation.covers_vm(kernel, info))?))
            }));
        }
        overdue
    }

    /// Whether `Op::MeetDeadlines` would do anything.
    pub(crate) fn has_missed_deadlines(&self, unix_ms: u64) -> bool {
        !self.overdue(unix_ms).is_empty() || self.expired_moves(unix_ms).next().is_some()
    }

    pub(super) fn stop_overdue(&mut self, effects: &mut Effects) {
        let overdue = self.overdue(self.time().unix_ms).into_iter();
        for (id, reason) in Vec::from_iter(overdue.map(|(id, why)| (id.clone(), why.explanation())))
        {
            self.evict_job(id, &reason, effects);
        }
    }
}
