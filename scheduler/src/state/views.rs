//! Questions about the state, answered in the public API's terms.

use mayfly_proto::fleet::{Pools, Presence};
use mayfly_proto::public::{self, Node, Quota, Sandbox, SandboxState, Settings};
use mayfly_proto::types::Role;
use tonic::Status;

use super::jobs::Job;
use super::{Account, JobId, State};
use crate::format::{Batch, Finished, Single};

impl State {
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
            None if job.single.is_some_and(Single::is_moving) => SandboxState::Starting,
            None => SandboxState::Queued,
            Some(_) if job.latest.ready || !job.is_sandbox => SandboxState::Running,
            Some(_) => SandboxState::Starting,
        };
        let created = match id {
            JobId::Single(id) => self.records.singles[id].admitted,
            JobId::Batched(number, _) => self.records.batches[number].created,
        };
        let view = Sandbox {
            id: self.records.attempt(id, job.latest).sandbox_id,
            state: state.into(),
            spec: Some(job.spec.clone()),
            task: !job.is_sandbox,
            worker: worker.map(|worker| worker.name.clone()).unwrap_or_default(),
            isolation: worker
                .and_then(|worker| worker.info.as_ref())
                .map_or(0, |info| info.isolation),
            created_unix_ms: created.unwrap_or_default().unix_ms,
            tenant: job.tenant.into(),
            // Evidence keeps this view, and format 2 had no such field.
            kernel: if self.has_rollouts() { self.records.kernel_of(job) } else { "" }.into(),
            ..Sandbox::default()
        };
        let Some(single) = job.single else { return view };
        Sandbox {
            state: if single.paused { SandboxState::Paused } else { state }.into(),
            tags: single.tags.clone(),
            ends_unix_ms: if worker.is_some() || single.is_moving() {
                single.ends_unix_ms
            } else {
                0
            },
            rebooted: if single.is_waiting() { "" } else { &single.rebooted }.into(),
            pause_at_end: single.pause_at_end,
            public_ports: single.public_ports.clone(),
            settings: single.settings.as_ref().map(|settings| Settings {
                env: Default::default(),
                host_mask: settings.host_mask.clone(),
                ..*settings
            }),
            saved_bytes: job.saved.filter(|_| single.paused).map_or(0, |saved| saved.new_bytes),
            ..view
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
            residency: tenant.residency.clone(),
        }
    }

    /// For callers that ask too often to copy all of the tenant's record.
    pub fn in_use(&self, tenant: &str) -> Quota {
        self.index.accounts.get(tenant).map(Account::in_use).unwrap_or_default()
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
                _ if worker.upgrading => "upgrading",
                _ if worker.lost => "lost",
                None => "unreachable",
                Some(Pools { draining: true, .. }) => "draining",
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
    fn from(Finished { tenant, spec, task, created_unix_ms, result, tags, .. }: Finished) -> Self {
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
            tenant,
            tags,
            kernel: result.kernel,
            ..Self::default()
        }
    }
}
