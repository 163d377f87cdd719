//! The audit log's `admin` records. Their actions' names are stored, so they never change.

use mayfly_proto::id::key_id;
use mayfly_proto::public::audit_record::Kind as RecordKind;
use mayfly_proto::public::change::Change as Kind;
use mayfly_proto::public::{AuditRecord, Change, RevokeRequest, UpdateSandboxRequest};
use mayfly_proto::types::{Package, Revocation, Spec};

use super::State;
use super::audit::WithTask;
use crate::format::command::Op;

pub(super) fn deed(action: &str, tenant: &str, detail: &str) -> AuditRecord {
    AuditRecord {
        kind: RecordKind::Admin.into(),
        action: action.into(),
        tenant: tenant.into(),
        detail: detail.into(),
        ..AuditRecord::default()
    }
}

/// A search for a kernel finds it.
pub(super) fn on_version(action: &str, version: &str, detail: &str) -> AuditRecord {
    AuditRecord { kernel: version.into(), ..deed(action, "", detail) }
}

/// Tags may hold anything, so they are only counted.
fn describe(update: &UpdateSandboxRequest) -> String {
    let changes = [
        (update.lifetime_ms != 0).then(|| format!("lifetime: {} ms", update.lifetime_ms)),
        update.pause_at_end.map(|pauses| format!("pause at end: {pauses}")),
        update.public_ports.as_ref().map(|public| format!("public ports: {:?}", public.ports)),
        update.resumes_afresh.map(|afresh| format!("resumes afresh: {afresh}")),
        (!update.tags.is_empty()).then(|| format!("tags changed: {}", update.tags.len())),
    ];
    Vec::from_iter(changes.into_iter().flatten()).join("; ")
}

impl State {
    /// The record of a command that is about to be carried out, if it gets one.
    pub(super) fn deed(&self, op: &Op, key: &str) -> Option<AuditRecord> {
        let on_batch = |action, id: &String, detail| {
            let batch = &self.records.batches[self.index.batch_numbers.get(id)?];
            Some(AuditRecord { id: id.clone(), ..deed(action, &batch.tenant, detail) })
        };
        let mut record = match op {
            Op::Administer(change) => self.change_deed(change)?,
            Op::AddJoinToken(token) => deed("create-join-token", "", token.role().name()),
            Op::Join(request) => {
                let token = self.records.join_tokens.get(&request.secret);
                return Some(AuditRecord {
                    key: token.map(|token| token.key.clone()).unwrap_or_default(),
                    worker: request.name.clone(),
                    ..deed("join", "", request.role().name())
                });
            }
            Op::Stop(stop) => self.job_deed("stop", &stop.id, &stop.reason)?,
            Op::Quarantine(stop) => self.job_deed("quarantine", &stop.id, &stop.reason)?,
            Op::CancelBatch(stop) => on_batch("cancel-batch", &stop.id, &stop.reason)?,
            Op::DeleteBatch(id) => on_batch("delete-batch", id, "")?,
            Op::DeleteEvidence(id) => {
                let kept = self.records.evidence.get(id)?;
                let (worker, evidence) = (kept.worker.clone(), kept.evidence.clone());
                AuditRecord { worker, evidence, ..deed("delete-evidence", &kept.tenant, "") }
                    .with_task(id, 0)
            }
            Op::SetSecret(set) => {
                let secret = set.sealed.as_ref()?.secret.clone()?;
                let record = deed("set-secret", &set.tenant, &secret.name);
                AuditRecord { secret: Some(secret), ..record }
            }
            Op::DeleteSecret(secret) => deed("delete-secret", &secret.tenant, &secret.name),
            Op::Note(note) if note.id.is_empty() => deed(&note.action, &note.tenant, &note.detail),
            Op::Note(note) => deed(&note.action, &note.tenant, &note.detail).with_task(&note.id, 0),
            Op::PutTemplate(put) => {
                let name = &put.request.as_ref()?.name;
                let (template, template_digest) = (name.clone(), put.digest.clone());
                let spec = Some(Spec { template, template_digest, ..Spec::default() });
                AuditRecord { spec, ..deed("put-template", &put.tenant, name) }
            }
            Op::DeleteTemplate(one) => deed("delete-template", &one.tenant, &one.name),
            Op::Update(update) => self.job_deed("update", &update.id, &describe(update))?,
            Op::Resume(resume) => {
                let single = self.records.singles.get(&resume.id);
                let is_woken = key.is_empty() && single.is_some_and(|one| one.settings.is_some());
                let why = if is_woken { "woken by a request to a public port" } else { "" };
                self.job_deed("resume", &resume.id, why)?
            }
            Op::GiveUpResuming(stop) => self.job_deed("stay-paused", &stop.id, &stop.reason)?,
            Op::TakeSnapshot(take) => {
                deed("snapshot", &take.tenant, &take.id).with_task(&take.source.as_ref()?.id, 0)
            }
            Op::DeleteSnapshot(one) => deed("delete-snapshot", &one.tenant, &one.name),
            Op::AddPackage(stored) => {
                let Package { version, sha256, .. } = stored.package.as_ref()?;
                on_version("add-package", version, &format!("{version}, with SHA-256 {sha256}"))
            }
            Op::RemovePackage(version) => on_version("remove-package", version, version),
            Op::Revoke(RevokeRequest { revocation, deadline_ms }) => {
                let revocation @ Revocation { version, reason, .. } = revocation.as_ref()?;
                let parts = String::from_iter(
                    revocation.parts().map(|part| format!(", as {}", part.name())),
                );
                let detail = format!("{version}{parts}, within {deadline_ms} ms: {reason}");
                on_version("revoke", version, &detail)
            }
            Op::StartRollout(start) => Self::start_deed(start),
            Op::SteerRollout(steer) => Self::steer_deed(steer),
            Op::ChangeRegions(change) => return self.region_deed(change, key),
            Op::ChangeTour(change) => Self::tour_deed(change)?,
            Op::Upgrade(format) => deed("upgrade", "", &format!("format {format}")),
            _ => return None,
        };
        record.key = key.into();
        Some(record)
    }

    fn job_deed(&self, action: &str, id: &str, reason: &str) -> Option<AuditRecord> {
        let job = self.records.job(&self.job_id(id)?)?;
        let record = AuditRecord {
            action: action.into(),
            detail: reason.into(),
            ..self.record_of(RecordKind::Admin, &job)
        };
        Some(record.with_task(id, job.latest.number))
    }

    pub(super) fn change_deed(&self, change: &Change) -> Option<AuditRecord> {
        let on_node = |action, name: &String, detail| AuditRecord {
            worker: name.clone(),
            ..deed(action, "", detail)
        };
        let record = match change.change.as_ref()? {
            Kind::SetTenant(tenant) => deed("set-tenant", &tenant.name, &tenant.name),
            Kind::SetGrant(set) => {
                deed("set-grant", &set.tenant, set.grant.as_ref()?.privilege().name())
            }
            Kind::AddKey(key) => deed("add-key", &key.tenant, key_id(&key.digest)),
            Kind::RevokeKey(id) => {
                deed("revoke-key", self.records.keys.get(id).map_or("", |key| &key.tenant), id)
            }
            Kind::Cordon(cordon) if cordon.cordoned => on_node("cordon", &cordon.worker, ""),
            Kind::Cordon(cordon) => on_node("uncordon", &cordon.worker, ""),
            Kind::Evict(name) => on_node("evict", name, ""),
            Kind::RemoveNode(name) => on_node("remove-node", name, ""),
            Kind::QuarantineNode(node) => on_node("quarantine-node", &node.id, &node.reason),
        };
        Some(AuditRecord { change: Some(change.clone()), ..record })
    }
}
