//! What each VM may reach, and telling its worker when that changes.

use mayfly_proto::egress::Rules;
use mayfly_proto::fleet::Policy;
use mayfly_proto::public::Privilege;
use mayfly_proto::types::{Egress, Spec};
use tonic::Status;

use super::jobs::Job;
use super::{Effects, JobId, Order, Reply, State};
use crate::format::{Records, SetEgress, Single, Tenant};

impl Tenant {
    /// Why the tenant may not ask for this, if it may not.
    pub fn egress_objection(&self, egress: &Egress, unix_ms: u64) -> Option<String> {
        const REMEDY: &str =
            "an admin sets the ceiling with `mayfly tenant grant TENANT egress --allow RULE`";
        let Some(grant) = self.grant(Privilege::Egress, unix_ms) else {
            return Some(format!("the tenant has no `egress` grant, or it has expired; {REMEDY}"));
        };
        let asked = Rules::of(&egress.allow);
        if let Some(rule) = asked.beyond(&Rules::of(&grant.allow)) {
            return Some(format!(
                "{rule} is beyond the ceiling of the tenant's `egress` grant; {REMEDY}"
            ));
        }
        egress.secrets.iter().find_map(|name| {
            let Some(sealed) = self.secrets.get(name) else {
                return Some(format!(
                    "the tenant has no secret {name}; `mayfly secret set` makes one"
                ));
            };
            let hosts = &sealed.rules().hosts;
            (!asked.overlaps(&Rules::of(hosts))).then(|| {
                format!("the secret {name} is for {}; allow one of those too", hosts.join(", "))
            })
        })
    }
}

impl Records {
    /// `None` if it is all defaults.
    pub(crate) fn policy(&self, job: &Job) -> Option<Policy> {
        let tenant = &self.tenants[job.tenant];
        let offline = Policy {
            version: job.policy_version,
            reactions: tenant.reactions,
            ends_unix_ms: job.single.filter(|one| one.is_renewed).map_or(0, |one| one.ends_unix_ms),
            pause_at_end: job.single.is_some_and(|single| single.pause_at_end),
            ..Policy::default()
        };
        let Some(egress) = &job.spec.egress else {
            return (offline != Policy::default()).then_some(offline);
        };
        let grant = tenant.grant(Privilege::Egress, self.time.unwrap_or_default().unix_ms);
        let secrets = egress.secrets.iter().filter_map(|name| tenant.secrets.get(name));
        Some(Policy {
            egress: Some(egress.clone()),
            ceiling: grant.map(|grant| grant.allow.clone()).unwrap_or_default(),
            ceiling_expires_unix_ms: grant.map_or(0, |grant| grant.expires_unix_ms),
            secrets: secrets.map(|sealed| sealed.rules().clone()).collect(),
            ..offline
        })
    }

    pub(super) fn has_egress_on(&self, worker: u32) -> bool {
        self.info(worker).is_some_and(|info| info.has_egress)
    }
}

impl State {
    /// Has the policies of a tenant's placed jobs sent again.
    pub(super) fn police(
        &self,
        tenant: &str,
        is_affected: impl Fn(&Spec) -> bool,
        effects: &mut Effects,
    ) {
        if self.index.accounts[tenant].vms == 0 {
            return;
        }
        for id in self.index.loads.iter().flat_map(|load| &load.jobs) {
            let job = self.records.placed(id).expect("a load lists only placed jobs");
            if job.tenant == tenant && is_affected(job.spec) {
                effects.orders.push((job.latest.worker, Order::Police(id.clone())));
            }
        }
    }

    /// Answers with the new policy's version.
    pub(super) fn set_egress(
        &mut self,
        SetEgress { id, egress }: SetEgress,
        key: String,
        effects: &mut Effects,
    ) -> Reply {
        let old = self.live_sandbox(&id)?;
        if old.worker() != 0 && !self.records.has_egress_on(old.worker()) {
            return Err(Status::failed_precondition(format!(
                "{id} is on a worker whose release gives VMs no network; make a new sandbox"
            )));
        }
        let (tenant, spec) = (old.tenant.clone(), Spec { egress, ..old.spec().clone() });
        let new = Single { spec: Some(spec.clone()), ..old.clone() };
        let version = self.replace_sandbox(&id, new, effects)?;
        self.records.track_agent(&tenant, &key, &spec);
        self.audit_policy(&JobId::Single(id), key, effects);
        Ok(version)
    }
}
