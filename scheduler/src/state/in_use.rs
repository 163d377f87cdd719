//! What a tenant holds, for callers that ask too often to copy all of its record.

use mayfly_proto::public::Quota;

use super::{Account, State};

impl State {
    pub fn in_use(&self, tenant: &str) -> Quota {
        self.index.accounts.get(tenant).map(Account::in_use).unwrap_or_default()
    }
}
