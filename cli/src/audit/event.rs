//! A record as flat events, one for each task that it names.

use mayfly_proto::id::key_id;
use mayfly_proto::public::audit_record::Kind;
use mayfly_proto::public::change::Change;
use mayfly_proto::public::{AuditRecord, AuditTask, Quota};
use mayfly_proto::types::sighting::Kind as Seen;
use mayfly_proto::types::{Reaction, Secret, Sighting, Spec};
use serde::{Serialize, Serializer};
use serde_json::Value;

use crate::units::{show_exact_time, show_time_if_set};

/// Only the fields that apply, in the order in which they are printed.
#[derive(Default)]
pub struct Event(pub Vec<(&'static str, Value)>);

impl Serialize for Event {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(key, value)| (key, value)))
    }
}

fn nonzero(number: impl Into<u64>) -> Option<u64> {
    Some(number.into()).filter(|&number| number > 0)
}

fn nonempty(list: &[String]) -> Option<&[String]> {
    Some(list).filter(|list| !list.is_empty())
}

impl Event {
    pub fn all_in(record: &AuditRecord) -> impl Iterator<Item = Self> {
        let tasks = record.tasks.iter().map(Some).chain(record.tasks.is_empty().then_some(None));
        tasks.map(|task| Self::new(record, task))
    }

    fn new(record: &AuditRecord, task: Option<&AuditTask>) -> Self {
        let mut event = Self::default();
        event.put("time", show_exact_time(record.unix_ms));
        event.put("kind", record.kind_name());
        event.put("tenant", &*record.tenant);
        event.put("key", &*record.key);
        event.put("agent", record.spec.as_ref().map(|spec| &*spec.agent));
        event.put("id", task.map_or_else(|| record.id.clone(), |task| task.id_in(&record.id)));
        event.put("worker", &*record.worker);
        event.put("kernel", &*record.kernel);
        event.put("host_kernel", &*record.host_kernel);
        event.put("isolation", record.isolation().name());
        event.put("action", &*record.action);
        if matches!(record.kind(), Kind::Started | Kind::Policy) {
            record.spec.iter().for_each(|spec| event.add_spec(spec));
        }
        event.put("template_digest", record.spec.as_ref().map(|spec| &*spec.template_digest));
        task.iter().for_each(|task| event.add_task(task, record.kind()));
        record.sighting.iter().for_each(|sighting| event.add_sighting(sighting));
        record.secret.iter().for_each(|secret| event.add_secret(secret));
        let change = record.change.iter().flat_map(|change| &change.change);
        change.for_each(|change| event.add_change(change));
        // For a change, it only repeats a part.
        event.put(
            "detail",
            record.change.is_none().then_some(&*record.detail).filter(|_| record.secret.is_none()),
        );
        event.put("evidence", record.evidence.as_ref().map(|evidence| &*evidence.digest));
        event.put("copied_from", &*record.copied_from);
        event.put("refusal", &*record.refusal);
        event
    }

    /// A null or an empty string does not apply. Of two values for a key, the later counts.
    fn put(&mut self, key: &'static str, value: impl Into<Value>) {
        let value = value.into();
        if value.is_null() || value == "" {
            return;
        }
        match self.0.iter_mut().find(|(known, _)| *known == key) {
            Some((_, earlier)) => *earlier = value,
            None => self.0.push((key, value)),
        }
    }

    fn add_spec(&mut self, spec: &Spec) {
        self.put("template", &*spec.template);
        self.put("profile", spec.profile().name());
        let egress = spec.egress.clone().unwrap_or_default();
        self.put("allow", egress.allow);
        self.put("secrets", egress.secrets);
        self.put("bandwidth", nonzero(egress.bytes_per_second));
        self.put("max_egress", nonzero(egress.max_bytes));
        self.put("max_connections", nonzero(egress.max_connections));
        self.put("max_lookups", nonzero(egress.max_lookups));
        self.put("repeatable", egress.repeatable.then_some(true));
    }

    fn add_task(&mut self, task: &AuditTask, kind: Kind) {
        self.put("name", serde_json::to_value(crate::batch::decode_id(&task.name)).ok());
        self.put("attempt", nonzero(task.attempt));
        self.put("argv", nonempty(&task.argv));
        self.put("digest", hex::encode(&task.digest));
        self.put("outcome", (kind == Kind::Ended).then(|| task.outcome().name()));
        self.put("exit_code", task.exit_code);
    }

    fn add_sighting(&mut self, sighting: &Sighting) {
        let (kind, tripwire) = (sighting.kind(), sighting.tripwire());
        self.put("key", &*sighting.key);
        self.put("argv", nonempty(&sighting.argv));
        self.put("target", &*sighting.target);
        self.put("addresses", nonempty(&sighting.addresses));
        if sighting.denied || matches!(kind, Seen::Lookup | Seen::Connection) {
            self.put("denied", sighting.denied);
        }
        self.put("detail", &*sighting.detail);
        if let Some(name) = tripwire.name() {
            self.put("tripwire", name);
            self.put("severity", tripwire.severity().name());
            self.put("reaction", sighting.reaction().name());
        }
        self.put("count", sighting.count.max(1));
        if kind == Seen::Transfer {
            self.put("bytes_out", sighting.bytes_out);
            self.put("bytes_in", sighting.bytes_in);
        }
    }

    fn add_secret(&mut self, secret: &Secret) {
        self.put("target", &*secret.name);
        self.put("hosts", nonempty(&secret.hosts));
        self.put("header", &*secret.header);
        self.put("methods", nonempty(&secret.methods));
        self.put("paths", nonempty(&secret.paths));
        self.put("identity", secret.identity.then_some(true));
    }

    fn add_change(&mut self, change: &Change) {
        match change {
            Change::SetTenant(set) => {
                self.put("target", &*set.name);
                self.put("weight", nonzero(set.weight));
                let Quota { vms, cpus, memory_mib, queued, storage_mib } =
                    set.quota.unwrap_or_default();
                let names = ["vms", "cpus", "memory_mib", "queued", "storage_mib"];
                for (name, limit) in
                    names.into_iter().zip([vms, cpus, memory_mib, queued, storage_mib])
                {
                    match limit {
                        crate::tenant::LIFTED => self.put(name, "none"),
                        limit => self.put(name, nonzero(limit)),
                    }
                }
                if let Some(rule) = &set.residency {
                    let regions = rule.regions.join(",");
                    self.put("residency", if regions.is_empty() { "any" } else { &regions });
                }
                let chosen = set.reactions.unwrap_or_default();
                for (name, reaction) in
                    [("on_low", chosen.low), ("on_medium", chosen.medium), ("on_high", chosen.high)]
                {
                    self.put(
                        name,
                        reaction.and_then(|code| code.try_into().ok()).map(Reaction::name),
                    );
                }
            }
            Change::SetGrant(set) => {
                let grant = set.grant.clone().unwrap_or_default();
                self.put("target", &*set.tenant);
                self.put("privilege", grant.privilege().name());
                self.put("allow", nonempty(&grant.allow));
                self.put("expires", show_time_if_set(grant.expires_unix_ms));
                self.put("withdrawn", (grant.expires_unix_ms == 0).then_some(true));
                self.put("reason", grant.reason);
                self.put("controls", grant.controls);
            }
            Change::AddKey(key) => {
                self.put("target", key_id(&key.digest));
                self.put("scope", key.scope().name());
                self.put("label", &*key.label);
                self.put("owner", &*key.owner);
                self.put("expires", show_time_if_set(key.expires_unix_ms));
            }
            Change::Cordon(cordon) => {
                self.put("target", &*cordon.worker);
                self.put("cordoned", cordon.cordoned);
            }
            Change::QuarantineNode(request) => {
                self.put("target", &*request.id);
                self.put("reason", &*request.reason);
            }
            Change::RevokeKey(name) | Change::Evict(name) | Change::RemoveNode(name) => {
                self.put("target", &**name);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use mayfly_proto::types::{Outcome, Tripwire};
    use serde_json::json;

    use super::*;

    fn events(record: AuditRecord) -> Value {
        serde_json::to_value(Vec::from_iter(Event::all_in(&AuditRecord { unix_ms: 1, ..record })))
            .unwrap()
    }

    #[test]
    fn each_task_of_a_shared_record_is_an_event_with_only_what_applies() {
        let task = |index, outcome: Outcome, exit_code| AuditTask {
            index: Some(index),
            outcome: outcome.into(),
            exit_code,
            ..AuditTask::default()
        };
        let record = AuditRecord {
            kind: Kind::Ended.into(),
            id: "b".into(),
            spec: Some(Spec::default()),
            tasks: vec![task(0, Outcome::Exited, Some(0)), task(7, Outcome::Oom, None)],
            ..AuditRecord::default()
        };
        let time = "1970-01-01T00:00:00.001Z";
        assert_eq!(
            events(record),
            json!([
                {"time": time, "kind": "ended", "id": "b-0", "outcome": "exited", "exit_code": 0},
                {"time": time, "kind": "ended", "id": "b-7", "outcome": "oom"},
            ])
        );
    }

    #[test]
    fn only_a_tripwire_has_a_severity() {
        let connection = |denied, tripwire: Tripwire| {
            let kind = Seen::Connection.into();
            let sighting =
                Some(Sighting { kind, denied, tripwire: tripwire.into(), ..Sighting::default() });
            events(AuditRecord { kind: Kind::Sighting.into(), sighting, ..AuditRecord::default() })
                [0]
            .take()
        };
        let (allowed, denied) =
            (connection(false, Tripwire::None), connection(true, Tripwire::ClosedAddress));
        assert_eq!((&allowed["denied"], allowed.get("severity")), (&json!(false), None));
        assert_eq!((&denied["denied"], &denied["severity"]), (&json!(true), &json!("high")));
    }
}
