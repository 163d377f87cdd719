//! What a command means for the other regions.

use mayfly_proto::id::key_id;
use mayfly_proto::public::Grant;
use mayfly_proto::public::change::{Change as Kind, SetTenant};
use tonic::Status;

use super::Item;
use crate::format::command::Op;
use crate::format::mark::Withdrawal;
use crate::state::{Effects, Reply, State};

pub enum Edit {
    Write,
    Delete,
    /// Any region may. For a grant, it holds what takes the grant's place.
    Revoke(Option<Grant>),
}

impl Edit {
    pub fn needs_home(&self) -> bool {
        !matches!(self, Self::Revoke(_))
    }
}

fn only_sets_quota(change: &SetTenant) -> bool {
    let reactions = change.reactions.unwrap_or_default();
    change.weight == 0 && change.residency.is_none() && reactions == Default::default()
}

impl State {
    /// `None` for a command that concerns this region alone.
    pub fn edit(&self, op: &Op, unix_ms: u64) -> Option<(Item, Edit)> {
        if self.records.ledger.is_none() && !self.has_regions() {
            return None;
        }
        let tenants = &self.records.tenants;
        Some(match op {
            Op::Administer(change) => match change.change.as_ref()? {
                Kind::SetTenant(set) => {
                    let is_own = only_sets_quota(set) && tenants.contains_key(&set.name);
                    if is_own && !self.is_home() {
                        return None;
                    }
                    (Item::Tenant(set.name.clone()), Edit::Write)
                }
                Kind::SetGrant(set) => {
                    let grant = set.grant.as_ref()?;
                    let ends = grant.expires_unix_ms <= unix_ms;
                    let edit = if ends { Edit::Revoke(Some(grant.clone())) } else { Edit::Write };
                    (Item::Grant(set.tenant.clone(), grant.privilege()), edit)
                }
                Kind::AddKey(key) => (Item::Key(key_id(&key.digest).into()), Edit::Write),
                Kind::RevokeKey(id) => (Item::Key(id.clone()), Edit::Revoke(None)),
                _ => return None,
            },
            Op::SetSecret(set) => {
                let secret = set.sealed.as_ref()?.secret.as_ref().filter(|one| !one.temporary)?;
                (Item::Secret(set.tenant.clone(), secret.name.clone()), Edit::Write)
            }
            Op::DeleteSecret(secret) => {
                let known = tenants.get(&secret.tenant)?.secrets.get(&secret.name);
                if known.is_some_and(|sealed| sealed.rules().temporary) {
                    return None;
                }
                (Item::Secret(secret.tenant.clone(), secret.name.clone()), Edit::Revoke(None))
            }
            Op::PutTemplate(put) => {
                let request = put.request.as_ref().filter(|request| !request.temporary)?;
                (Item::Template(put.tenant.clone(), request.name.clone()), Edit::Write)
            }
            Op::DeleteTemplate(named) => {
                // A name that a further region lacks may be on its way there.
                let known = tenants.get(&named.tenant)?.templates.get(&named.name);
                if known.map_or(self.is_home(), |alias| alias.temporary) {
                    return None;
                }
                (Item::Template(named.tenant.clone(), named.name.clone()), Edit::Delete)
            }
            Op::AddPackage(stored) => {
                (Item::Package(stored.package.as_ref()?.version.clone()), Edit::Write)
            }
            Op::RemovePackage(version) => (Item::Package(version.clone()), Edit::Delete),
            Op::Revoke(request) => {
                (Item::Version(request.revocation.as_ref()?.version.clone()), Edit::Revoke(None))
            }
            _ => return None,
        })
    }

    /// Carries out a command, and marks what it did to a shared item.
    pub(in crate::state) fn execute_and_mark(
        &mut self,
        op: Option<Op>,
        key: String,
        effects: &mut Effects,
    ) -> Reply {
        let Some((item, edit)) = op.as_ref().and_then(|op| self.edit(op, self.time().unix_ms))
        else {
            return self.execute(op, key, effects);
        };
        if edit.needs_home() && !self.is_home() {
            let refusal = format!("only the home region, {}, can change {item}", self.home());
            return Err(Status::failed_precondition(refusal));
        }
        if let Item::Secret(tenant, _) = &item
            && self.records.ledger.is_some()
            && self.records.mark(&item.to_string()).is_none()
        {
            self.admit(tenant, 0)?;
        }
        let reply = self.execute(op, key.clone(), effects)?;
        // The clock only puts a restored home's write after those that its backup lacked.
        self.enter(&item, edit, key, self.time().unix_ms, effects);
        Ok(reply)
    }

    pub(super) fn enter(
        &mut self,
        item: &Item,
        edit: Edit,
        by: String,
        least_version: u64,
        effects: &mut Effects,
    ) {
        let Some(epoch) = self.records.ledger.as_ref().map(|ledger| ledger.epoch) else { return };
        let mut mark = self.records.mark(&item.to_string()).cloned().unwrap_or_default();
        match edit {
            // A repeated request must not outrank the key's revocation.
            Edit::Write if matches!(item, Item::Key(_)) && mark.serial != 0 => return,
            Edit::Write => mark.record_write(epoch, least_version, false),
            Edit::Delete => mark.record_write(epoch, least_version, true),
            Edit::Revoke(left) => {
                *mark.revoked.entry(epoch).or_default() += 1;
                mark.withdrawal = left.map(|grant| Withdrawal {
                    rank: mark.revoked.values().sum(),
                    // By another region's clock, its expiry might lie ahead.
                    grant: Some(Grant { expires_unix_ms: 0, granted_by: by.clone(), ..grant }),
                });
            }
        }
        mark.by = by;
        self.set_mark(item, mark, effects);
    }
}
