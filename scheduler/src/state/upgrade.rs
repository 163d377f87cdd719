//! The step from an older format to this one. It is an entry in the log, so that every replica takes
//! it at the same place, and replays all that came before by the old rules.
//!
//! It is the first command that a leader of this release logs, and an older leader drops the fields
//! that it does not know. So no new field of a worker's report ever comes before it.

use mayfly_proto::public::Change;
use mayfly_proto::public::change::Change as Kind;
use mayfly_proto::types::{Reactions, Spec};
use tonic::Status;

use super::{Host, State};
use crate::format::command::Op;
use crate::format::{Single, VERSION};

impl Op {
    /// A leader of any older format would log something else in its place.
    pub(crate) fn format(&self) -> u32 {
        match self {
            Self::AddPackage(_)
            | Self::RemovePackage(_)
            | Self::Revoke(_)
            | Self::MeetDeadlines(_)
            | Self::StartRollout(_)
            | Self::SteerRollout(_)
            | Self::Advance(_)
            | Self::OpenLedger(_)
            | Self::Absorb(_)
            | Self::ChangeRegions(_)
            | Self::ChangeTour(_)
            | Self::Refresh(_) => 3,
            op if op.is_beyond_format_2() => 3,
            op if op.is_beyond_format_1() => 2,
            _ => 1,
        }
    }

    fn is_beyond_format_2(&self) -> bool {
        match self {
            Self::Submit(submit) => {
                submit.single.iter().any(|one| one.settings.is_some() || one.reboots)
            }
            Self::Update(update) => update.resumes_afresh.is_some(),
            Self::Note(note) => !note.detail.is_empty(),
            Self::TakeSnapshot(take) => take.keepsakes.is_some(),
            Self::SetSecret(set) => {
                set.sealed.iter().flat_map(|sealed| &sealed.secret).any(|secret| secret.temporary)
            }
            Self::Administer(Change { change: Some(Kind::SetTenant(change)) }) => {
                change.residency.is_some()
            }
            Self::Administer(Change { change: Some(Kind::SetGrant(change)) }) => {
                change.grant.iter().any(|grant| !grant.default_allow.is_empty())
            }
            _ => false,
        }
    }

    fn is_beyond_format_1(&self) -> bool {
        let is_new = |spec: &Spec| {
            spec.egress.is_some() || !spec.agent.is_empty() || !spec.template_digest.is_empty()
        };
        let asks_more = |one: &Single| {
            one.spec.iter().any(is_new) || !one.tags.is_empty() || one.host() != Host::Any
        };
        match self {
            Self::Submit(submit) => submit.single.iter().any(|one| asks_more(one)),
            Self::AddTasks(add) => add.needs_current,
            Self::StoreBlob(piece) => piece.in_bucket,
            Self::CreateBatch(batch) => batch.shapes.iter().any(is_new),
            Self::Administer(change) => match &change.change {
                Some(Kind::SetTenant(tenant)) => {
                    tenant.reactions.unwrap_or_default() != Reactions::default()
                }
                Some(Kind::SetGrant(change)) => change
                    .grant
                    .iter()
                    .any(|grant| !grant.allow.is_empty() || !grant.controls.is_empty()),
                Some(Kind::AddKey(key)) => !key.owner.is_empty(),
                change => matches!(change, Some(Kind::QuarantineNode(_))),
            },
            op => matches!(
                op,
                Self::SetEgress(_)
                    | Self::Quarantine(_)
                    | Self::DeleteEvidence(_)
                    | Self::SetSecret(_)
                    | Self::DeleteSecret(_)
                    | Self::Testify(_)
                    | Self::Note(_)
                    | Self::PutTemplate(_)
                    | Self::DeleteTemplate(_)
                    | Self::Remember(_)
                    | Self::Update(_)
                    | Self::Resume(_)
                    | Self::GiveUpResuming(_)
                    | Self::TakeSnapshot(_)
                    | Self::DeleteSnapshot(_)
            ),
        }
    }
}

impl State {
    /// From format 1, which had no audit log, egress, templates or saved VMs.
    pub fn is_upgraded(&self) -> bool {
        self.records.format >= 2
    }

    pub fn has_rollouts(&self) -> bool {
        self.records.format >= 3
    }

    pub fn require_format(&self, format: u32) -> Result<(), Status> {
        (self.records.format.max(1) >= format).then_some(()).ok_or_else(|| {
            Status::unavailable(
                "the leading scheduler runs a release that can't do this; finish upgrading the schedulers",
            )
        })
    }

    pub(super) fn upgrade(&mut self, format: u32) {
        assert!(format <= VERSION, "the log goes on in format {format}; upgrade this scheduler");
        self.records.format = self.records.format.max(format);
    }

    /// Format 1 did not keep the key behind a job.
    pub(super) fn key_to_keep(&self, key: String) -> String {
        if self.is_upgraded() { key } else { String::new() }
    }
}
