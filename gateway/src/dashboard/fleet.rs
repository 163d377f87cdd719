//! Tenants, nodes, regions and rollouts.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use mayfly_proto::public::rollout::Tally;
use mayfly_proto::public::{Node, Quota, RegionInfo, RegionRollout, Rollout, RolloutStep};
use mayfly_proto::types::{Resources, WorkerInfo};
use prost::Message;
use serde_json::{Value, json};
use tonic::Code;
use tonic::metadata::MetadataMap;

use super::rows::{self, merged, state_name};
use super::{Answer, Dashboard, PAGE, Parameters};
use crate::auth::Caller;

fn quota(Quota { vms, cpus, memory_mib, queued, storage_mib }: Quota) -> Value {
    json!({
        "vms": vms, "cpus": cpus, "memory_mib": memory_mib, "queued": queued, "storage_mib": storage_mib,
    })
}

fn load(used: Resources, capacity: Resources) -> Value {
    json!({"cpus": [used.cpus, capacity.cpus], "memory_mib": [used.memory_mib, capacity.memory_mib]})
}

fn counted<T: Ord>(names: impl Iterator<Item = T>) -> BTreeMap<T, usize> {
    let mut counts = BTreeMap::new();
    names.for_each(|name| *counts.entry(name).or_default() += 1);
    counts
}

fn warm(node: &Node) -> u64 {
    node.pools.iter().map(|pool| u64::from(pool.ready)).sum()
}

fn node(node: &Node) -> Value {
    let worker = |info: &WorkerInfo| {
        let facts = json!({
            "vms": node.sandboxes,
            "warm": warm(node),
            "isolation": info.isolation().name(),
            "kernel": info.kernel,
            "labels": info.labels,
        });
        merged(facts, load(node.used.unwrap_or_default(), info.capacity.unwrap_or_default()))
    };
    let Node { name, role, state, address, .. } = node;
    let worker = node.worker.as_ref().map(worker);
    json!({"name": name, "role": role, "state": state, "address": address, "worker": worker})
}

/// Each kind of VM once, those with the most warm VMs first.
fn pools(nodes: &[Node]) -> Vec<Value> {
    let mut kinds = BTreeMap::new();
    for pool in nodes.iter().flat_map(|node| &node.pools) {
        let Some(spec) = &pool.spec else { continue };
        let (_, ready, workers) = kinds.entry(spec.encode_to_vec()).or_insert((spec, 0, 0));
        (*ready, *workers) = (*ready + u64::from(pool.ready), *workers + 1);
    }
    let mut kinds = Vec::from_iter(kinds.into_values());
    kinds.sort_by_key(|&(_, ready, _)| Reverse(ready));
    let row = |&(spec, ready, workers)| json!({"shape": rows::shape(spec), "ready": ready, "workers": workers});
    kinds.iter().take(PAGE).map(row).collect()
}

fn region(region: RegionInfo) -> Value {
    let free = region.free.unwrap_or_default();
    json!({
        "name": region.name,
        "state": region.state_name(),
        "is_home": region.is_home,
        "is_local": region.is_local,
        "trouble": region.trouble,
        "round_trip_ms": rows::millis(region.round_trip_us),
        "workers": region.workers,
        "free_cpus": free.cpus,
        "free_memory_mib": free.memory_mib,
        "queued": region.queued,
    })
}

/// Less its steps.
fn rollout(rollout: &Rollout) -> Value {
    let tally = |tally: Option<Tally>| {
        let Tally { ended, crashed, infra_errors } = tally.unwrap_or_default();
        json!({"ended": ended, "crashed": crashed, "infra_errors": infra_errors})
    };
    let plan = rollout.plan.clone().unwrap_or_default();
    json!({
        "id": rollout.id,
        "part": plan.part().name(),
        "version": plan.version,
        "state": state_name(rollout.state().as_str_name()),
        "reason": rollout.reason,
        "max_unavailable": rollout.max_unavailable,
        "started_unix_ms": rollout.started_unix_ms,
        "ended_unix_ms": rollout.ended_unix_ms,
        "before": tally(rollout.before),
        "after": tally(rollout.after),
        "workers": rollout.steps.len(),
        "states": counted(rollout.steps.iter().map(|step| state_name(step.state().as_str_name()))),
    })
}

fn step(step: &RolloutStep) -> Value {
    let RolloutStep { worker, domain, wave, from, reason, .. } = step;
    let state = state_name(step.state().as_str_name());
    json!({
        "worker": worker, "domain": domain, "wave": wave, "from": from, "state": state, "reason": reason,
    })
}

impl Dashboard {
    pub(super) fn session(&self, caller: &Caller) -> Value {
        let state = self.gateway.scheduler.state();
        json!({
            "key": caller.key,
            "tenant": caller.tenant,
            "scope": caller.scope.name(),
            "region": state.region(),
            "home": state.home(),
            "regions": state.region_names(),
        })
    }

    pub(super) fn overview(&self, caller: &Caller) -> Value {
        let mut tenants = {
            let state = self.gateway.scheduler.state();
            let visible = state.records.tenants.iter().filter(|(name, _)| caller.reaches(name));
            Vec::from_iter(visible.map(|(name, tenant)| {
                let ended = tenant.usage.unwrap_or_default().ended;
                (name.clone(), state.in_use(name), tenant.quota.unwrap_or_default(), ended)
            }))
        };
        tenants.sort_by_key(|&(_, in_use, _, ended)| Reverse((in_use.vms, in_use.queued, ended)));
        let more_tenants = tenants.len().saturating_sub(PAGE);
        let row = |(name, in_use, limits, ended)| json!({"name": name, "in_use": quota(in_use), "quota": quota(limits), "ended": ended});
        let tenants = Vec::from_iter(tenants.into_iter().take(PAGE).map(row));
        json!({"points": self.series.points(caller), "tenants": tenants, "more_tenants": more_tenants})
    }

    pub(super) async fn nodes(&self, asked: &Parameters) -> Answer {
        let presence = self.gateway.scheduler.survey().await?;
        let all = self.gateway.scheduler.state().node_views(presence);
        let workers = || all.iter().filter_map(|node| Some((node, node.worker.as_ref()?)));
        let (mut used, mut capacity) = (Resources::default(), Resources::default());
        for (node, info) in
            workers().filter(|(node, _)| !matches!(&*node.state, "lost" | "quarantined"))
        {
            used += node.used.unwrap_or_default();
            capacity += info.capacity.unwrap_or_default();
        }
        let page = json!({
            "nodes": Vec::from_iter(all.iter().skip(asked.start()?).take(PAGE).map(node)),
            "total": all.len(),
            "page": PAGE,
            "states": counted(workers().map(|(node, _)| &node.state)),
            "warm": all.iter().map(warm).sum::<u64>(),
            "pools": pools(&all),
        });
        Ok(merged(page, load(used, capacity)))
    }

    pub(super) fn regions(&self, caller: &Caller) -> Value {
        json!({"regions": Vec::from_iter(self.gateway.list_regions(caller).into_iter().map(region))})
    }

    pub(super) fn rollouts(&self, asked: &Parameters) -> Answer {
        let all = {
            let state = self.gateway.scheduler.state();
            Vec::from_iter(state.records.rollouts.iter().rev().map(|one| one.view()))
        };
        if all.is_empty() && asked.id.is_empty() {
            return Ok(json!({"rollout": null, "all": [], "page": PAGE}));
        }
        let shown = self.gateway.rollout(&asked.id)?;
        let steps = Vec::from_iter(shown.steps.iter().skip(asked.start()?).take(PAGE).map(step));
        let shown = merged(rollout(&shown), json!({"steps": steps}));
        Ok(json!({"rollout": shown, "all": Vec::from_iter(all.iter().map(rollout)), "page": PAGE}))
    }

    /// A rollout across regions. With no id, the latest rollout, if it is one.
    pub(super) async fn tour(&self, metadata: &MetadataMap, asked: &Parameters) -> Answer {
        let found = match self.gateway.get_rollout(metadata, &asked.id).await {
            Err(none) if none.code() == Code::NotFound && asked.id.is_empty() => Rollout::default(),
            found => found?,
        };
        let leg = |RegionRollout { region, rollout: own }: &RegionRollout| {
            merged(json!({"region": region}), own.as_ref().map(rollout).unwrap_or_default())
        };
        Ok(merged(rollout(&found), json!({"legs": Vec::from_iter(found.regions.iter().map(leg))})))
    }
}
