//! What a worker could have read or altered, as the audit log tells it.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use mayfly_client::Client;
use mayfly_proto::id::NodeName;
use mayfly_proto::public::audit_record::Kind;
use mayfly_proto::public::{AuditQuery, AuditRecord};
use mayfly_proto::types::Outcome;
use serde::Serialize;

use crate::terminal::{self, escape};

const SHOWN_TASKS: usize = 20;

#[derive(Serialize)]
pub struct Exposure {
    node: String,
    tasks: Vec<String>,
    tenants: BTreeSet<String>,
    /// As `TENANT/NAME`.
    secrets: BTreeSet<String>,
}

/// By id: its tenant, and every secret that any of its policies has named.
#[derive(Default)]
struct Tasks(BTreeMap<String, (String, BTreeSet<String>)>);

impl Tasks {
    fn note(&mut self, record: &AuditRecord, since_unix_ms: u64) {
        // A worker that the fleet has lost may have gone on running it.
        let was_lost = record.tasks.iter().any(|task| task.outcome() == Outcome::InfraError);
        let ids = record.tasks.iter().map(|task| task.id_in(&record.id));
        for id in ids.chain(record.tasks.is_empty().then(|| record.id.clone())) {
            if record.kind() != Kind::Ended {
                let (_, secrets) =
                    self.0.entry(id).or_insert_with(|| (record.tenant.clone(), BTreeSet::new()));
                let egress = record.spec.iter().flat_map(|spec| &spec.egress);
                secrets.extend(egress.flat_map(|egress| egress.secrets.clone()));
            } else if record.unix_ms < since_unix_ms && !was_lost {
                self.0.remove(&id);
            }
        }
    }

    fn exposure(self, node: &str) -> Exposure {
        let (mut tasks, mut tenants, mut secrets) = (Vec::new(), BTreeSet::new(), BTreeSet::new());
        for (id, (tenant, names)) in self.0 {
            secrets.extend(names.iter().map(|name| format!("{tenant}/{name}")));
            tenants.insert(tenant);
            tasks.push(id);
        }
        Exposure { node: node.into(), tasks, tenants, secrets }
    }
}

impl Exposure {
    /// What started earlier and still ran at `since` counts too, so the log is read from its start.
    pub async fn of(client: &Client, node: &NodeName, since: Option<u64>) -> Result<Self> {
        let kinds = ["started", "policy"].into_iter().chain(since.map(|_| "ended"));
        let kinds = kinds.map(Into::into).collect();
        let query = AuditQuery { worker: node.to_string(), kinds, ..AuditQuery::default() };
        let (mut pages, mut tasks) = (client.read_audit(query), Tasks::default());
        while let Some(records) = pages.next().await? {
            records.iter().for_each(|record| tasks.note(record, since.unwrap_or_default()));
        }
        Ok(tasks.exposure(node.as_str()))
    }

    pub fn print(&self) -> Result<()> {
        let Self { node, tasks, tenants, secrets } = self;
        let mut lines =
            vec![format!("{node} is quarantined: it is shut out, and its certificate is revoked.")];
        let mut section = |heading: &str, count: usize, items: Vec<&String>| {
            lines.extend([String::new(), format!("{heading} exposed: {count}")]);
            lines.extend(items.iter().map(|item| format!("  {}", escape(item))));
            if count > items.len() {
                lines.push(format!("  and {} more, which --json lists", count - items.len()));
            }
        };
        section("Tenants", tenants.len(), tenants.iter().collect());
        section("Secrets", secrets.len(), secrets.iter().collect());
        section("Tasks and sandboxes", tasks.len(), tasks.iter().take(SHOWN_TASKS).collect());
        lines.push("\nNext:".into());
        if !secrets.is_empty() {
            lines.push("  Revoke each secret where it was issued, and store a new one with `mayfly secret set`.".into());
        }
        if !tasks.is_empty() {
            lines.push("  Run those tasks again: their results may be forged, and their inputs may have been read.".into());
        }
        lines.push(format!(
            "  See what was tried there with `mayfly audit --worker {node} --severity low`."
        ));
        lines.push(format!(
            "  Copy the host's disk, rebuild the host, and run `mayfly node remove {node}`."
        ));
        terminal::print_line(lines.join("\n"))
    }
}

#[cfg(test)]
mod tests {
    use mayfly_proto::types::{Egress, Spec};

    use super::*;

    #[test]
    fn all_that_had_not_ended_is_exposed_with_every_secret_that_it_ever_had() {
        let mut tasks = Tasks::default();
        for (unix_ms, kind, id, secret) in [
            (1, Kind::Started, "early", Some("gone")),
            (2, Kind::Started, "long", Some("first")),
            (3, Kind::Ended, "early", None),
            (4, Kind::Policy, "long", Some("second")),
            (6, Kind::Ended, "long", None),
            (7, Kind::Started, "late", None),
        ] {
            let egress =
                Egress { secrets: Vec::from_iter(secret.map(Into::into)), ..Egress::default() };
            let spec = Some(Spec { egress: Some(egress), ..Spec::default() });
            let (kind, id, tenant) = (kind.into(), id.into(), "lab".into());
            tasks.note(
                &AuditRecord { unix_ms, kind, id, tenant, spec, ..AuditRecord::default() },
                5,
            );
        }
        let exposure = tasks.exposure("w");
        assert_eq!(exposure.tasks, ["late", "long"]);
        assert_eq!(Vec::from_iter(exposure.secrets), ["lab/first", "lab/second"]);
    }
}
