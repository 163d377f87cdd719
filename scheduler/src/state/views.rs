//! Questions about the state, answered in the public API's terms.

use mayfly_proto::fleet::Presence;
use mayfly_proto::public::{self, Node, Privilege, Sandbox, SandboxState};
use mayfly_proto::types::{Isolation, Profile, Resources, Role, Spec, WorkerInfo};
use tonic::Status;

use super::jobs::Job;
use super::{JobId, State};
use crate::format::command::Op;
use crate::format::{Batch, Finished, Stop, Tenant};

/// Whether a worker could ever run this.
pub(crate) fn suits(info: &WorkerInfo, spec: &Spec, may_emulate: bool) -> bool {
    (may_emulate || info.isolation() == Isolation::Firecracker)
        && spec.resources().fits_in(largest(info))
        && (spec.egress.is_none() || info.has_egress)
        && info.templates.contains(&spec.template)
        && spec.labels.iter().all(|label| info.labels.contains(label))
}

fn largest(info: &WorkerInfo) -> Resources {
    let (one, all) = (info.largest.unwrap_or_default(), info.capacity.unwrap_or_default());
    one.less(one.less(all))
}

impl Tenant {
    /// Why no worker may run this for the tenant, if none may.
    pub(crate) fn objection(&self, spec: &Spec, unix_ms: u64) -> Option<String> {
        if spec.profile() == Profile::Root && !self.may(Privilege::Root, unix_ms) {
            return Some(
                "the root profile needs a grant; an admin gives one with `mayfly tenant grant`"
                    .into(),
            );
        }
        if !self.has_room(0, Resources::default(), spec) {
            let size = spec.resources();
            return Some(format!("a VM with {size} is more than the tenant's whole quota"));
        }
        self.egress_objection(spec.egress.as_ref()?, unix_ms)
    }
}

impl State {
    /// Refuses what could wait for ever. A worker that is away or cordoned may come back, so it counts.
    pub fn check_runnable(&self, tenant: &str, spec: &Spec, unix_ms: u64) -> Result<(), Status> {
        let tenant = &self.records.tenants[tenant];
        if let Some(objection) = tenant.objection(spec, unix_ms) {
            return Err(Status::permission_denied(objection));
        }
        let workers = || {
            self.records
                .workers
                .values()
                .filter(|worker| !worker.quarantined)
                .filter_map(|worker| worker.info.as_ref())
        };
        let may_emulate = tenant.may(Privilege::Emulated, unix_ms);
        if workers().any(|info| suits(info, spec, may_emulate)) {
            return Ok(());
        }
        let has_template = |info: &&WorkerInfo| info.templates.contains(&spec.template);
        let has_labels =
            |info: &&WorkerInfo| spec.labels.iter().all(|label| info.labels.contains(label));
        let biggest = workers()
            .filter(has_template)
            .filter(has_labels)
            .map(largest)
            .max_by_key(|size| (size.memory_mib, size.cpus));
        let offline = Spec { egress: None, ..spec.clone() };
        Err(Status::failed_precondition(match biggest {
            _ if workers().next().is_none() => {
                match self.records.workers.values().any(|worker| worker.quarantined) {
                    true => "the fleet's only workers are in quarantine; join another".into(),
                    false => "the fleet has no workers yet".into(),
                }
            }
            _ if !workers().any(|info| has_template(&info)) => {
                format!("there is no template {:?}", spec.template)
            }
            _ if workers().any(|info| suits(info, spec, true)) => {
                "only emulated workers could run this, and the tenant has no `emulated` grant"
                    .into()
            }
            _ if workers().any(|info| suits(info, &offline, true)) => {
                "the workers that could run this have a release with no egress; upgrade them".into()
            }
            None => format!("no worker has the labels {}", spec.labels.join(", ")),
            Some(biggest) => {
                format!("no worker can fit {}: the largest offers {biggest}", spec.resources())
            }
        }))
    }

    /// Why waiting work could not start even on an idle fleet.
    fn why_stuck(&self, tenant: &str, spec: &Spec) -> Option<String> {
        let storage = self.records.tenants[tenant].check_storage(&self.index.accounts[tenant]);
        storage
            .and_then(|()| self.check_runnable(tenant, spec, self.time().unix_ms))
            .err()
            .map(|status| status.message().into())
    }

    fn why_batch_is_stuck(&self, batch: &Batch) -> Option<String> {
        self.why_stuck(
            &batch.tenant,
            batch.spec(batch.queue().next().filter(|_| batch.cancel.is_none())?),
        )
    }

    /// Cancellations for what is stuck, and has not moved for `patience_us`.
    pub(crate) fn give_up_on_stuck(&self, patience_us: u64) -> Vec<Op> {
        let (mut ops, before_us) = (Vec::new(), self.time().uptime_us.saturating_sub(patience_us));
        for (tenant, account) in &self.index.accounts {
            for lane in account.lanes.values() {
                let is_old = |id: &&String| {
                    self.records.singles[*id].admitted.unwrap_or_default().uptime_us < before_us
                };
                let mut old = lane.values().filter(is_old).peekable();
                if let Some(reason) = old
                    .peek()
                    .and_then(|id| self.why_stuck(tenant, self.records.singles[*id].spec()))
                {
                    ops.extend(
                        old.map(|id| Op::Stop(Stop { id: id.clone(), reason: reason.clone() })),
                    );
                }
            }
            let batches =
                account.unfinished_batches.iter().map(|number| &self.records.batches[number]);
            for batch in
                batches.filter(|batch| batch.active_us < before_us && batch.running.is_empty())
            {
                ops.extend(
                    self.why_batch_is_stuck(batch)
                        .map(|reason| Op::CancelBatch(Stop { id: batch.id.clone(), reason })),
                );
            }
        }
        ops
    }

    /// A single that has not ended, or a batch's task that is placed.
    pub fn sandbox_view(&self, id: &str) -> Option<Sandbox> {
        let job_id = self.job_id(id)?;
        let job = self.records.job(&job_id)?;
        let is_single = matches!(job_id, JobId::Single(_));
        let view = (is_single || job.latest.worker != 0).then(|| self.job_view(&job_id, &job));
        view.filter(|view| view.id == id)
    }

    pub(super) fn job_view(&self, id: &JobId, job: &Job) -> Sandbox {
        let worker = self.records.workers.get(&job.latest.worker);
        let state = match worker {
            None => SandboxState::Queued,
            Some(_) if job.latest.ready || !job.is_sandbox => SandboxState::Running,
            Some(_) => SandboxState::Starting,
        };
        let created = match id {
            JobId::Single(id) => self.records.singles[id].admitted,
            JobId::Batched(number, _) => self.records.batches[number].created,
        };
        Sandbox {
            id: self.records.attempt(id, job.latest).sandbox_id,
            state: state.into(),
            spec: Some(job.spec.clone()),
            task: !job.is_sandbox,
            worker: worker.map(|worker| worker.name.clone()).unwrap_or_default(),
            isolation: worker
                .and_then(|worker| worker.info.as_ref())
                .map_or(0, |info| info.isolation),
            created_unix_ms: created.unwrap_or_default().unix_ms,
            exit: None,
            evidence: None,
            tenant: job.tenant.into(),
        }
    }

    /// Another tenant's batch is as absent as one that never was.
    pub fn batch(&self, tenant: &str, id: &str) -> Result<&Batch, Status> {
        let batch = self.index.batch_numbers.get(id).map(|number| &self.records.batches[number]);
        batch
            .filter(|batch| batch.tenant == tenant)
            .ok_or_else(|| Status::not_found(format!("there is no batch {id:.64?}")))
    }

    pub fn batch_view(&self, batch: &Batch, unix_ms: u64) -> public::Batch {
        let created = batch.created.unwrap_or_default();
        public::Batch {
            id: batch.id.clone(),
            tasks: if batch.cancel.is_some() { batch.received } else { batch.tasks },
            received: batch.received,
            running: batch.received - batch.done - batch.waiting(),
            done: batch.done,
            outcomes: batch.outcomes.clone(),
            cancelled: batch.cancel.is_some(),
            created_unix_ms: created.unix_ms,
            elapsed_ms: match batch.is_finished() {
                true => batch.active_us.saturating_sub(created.uptime_us) / 1000,
                false => unix_ms.saturating_sub(created.unix_ms),
            },
            priority: batch.priority,
            stuck: self.why_batch_is_stuck(batch).unwrap_or_default(),
        }
    }

    pub fn tenant_view(&self, name: &str) -> public::Tenant {
        let tenant = &self.records.tenants[name];
        public::Tenant {
            name: name.into(),
            weight: tenant.weight,
            quota: tenant.quota,
            in_use: Some(self.index.accounts[name].in_use()),
            grants: tenant.grants.clone(),
            keys: self.records.keys.values().filter(|key| key.tenant == name).cloned().collect(),
            usage: tenant.usage,
            secrets: tenant.secrets.values().map(|sealed| sealed.rules().clone()).collect(),
            reactions: tenant.reactions,
            agents: tenant.agents.values().cloned().collect(),
        }
    }

    pub fn node_views(&self, mut presence: Presence) -> Vec<Node> {
        let schedulers = self.records.schedulers.values().map(|scheduler| {
            let member = scheduler.member();
            let state =
                presence.schedulers.get(&member.raft_id).map_or("unreachable", String::as_str);
            Node {
                name: member.name.clone(),
                role: Role::Scheduler.name().into(),
                state: if scheduler.leaving { "leaving" } else { state }.into(),
                address: member.address.clone(),
                ..Node::default()
            }
        });
        let mut nodes: Vec<_> = schedulers.collect();
        for (&number, worker) in &self.records.workers {
            let (pools, load) =
                (presence.workers.remove(&worker.name), &self.index.loads[number as usize]);
            let state = match pools {
                _ if worker.quarantined => "quarantined",
                _ if worker.lost => "lost",
                None => "unreachable",
                Some(_) if worker.cordoned => "cordoned",
                Some(_) => "ready",
            };
            nodes.push(Node {
                name: worker.name.clone(),
                role: Role::Worker.name().into(),
                state: state.into(),
                address: worker.info.as_ref().map(|info| info.address.clone()).unwrap_or_default(),
                worker: worker.info.clone(),
                used: Some(load.used),
                sandboxes: load.jobs.len().try_into().unwrap_or(u32::MAX),
                pools: pools.unwrap_or_default().pools,
            });
        }
        nodes.sort_by(|one, other| (&one.role, &one.name).cmp(&(&other.role, &other.name)));
        nodes
    }
}

impl From<Finished> for Sandbox {
    fn from(Finished { tenant, spec, task, created_unix_ms, result, .. }: Finished) -> Self {
        let result = result.unwrap_or_default();
        let (id, worker, isolation, exit) =
            (result.id, result.worker, result.isolation, result.exit);
        Self {
            id,
            state: SandboxState::Ended.into(),
            spec,
            task,
            worker,
            isolation,
            created_unix_ms,
            exit,
            evidence: None,
            tenant,
        }
    }
}
