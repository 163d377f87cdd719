//! Who may read what of the audit log.

use futures_util::stream::BoxStream;
use mayfly_proto::audit::KINDS;
use mayfly_proto::limits::require;
use mayfly_proto::public::{AuditPage, AuditQuery, Scope};
use mayfly_scheduler::format::Note;
use mayfly_scheduler::format::command::Op;
use tonic::Status;

use crate::Gateway;
use crate::auth::Caller;

impl Gateway {
    pub fn read_audit(
        &self,
        caller: Caller,
        mut query: AuditQuery,
    ) -> Result<BoxStream<'static, Result<AuditPage, Status>>, Status> {
        for kind in &query.kinds {
            require(KINDS.contains(&kind.as_str()), || {
                format!("there is no kind {kind:.64?}; there are {}", KINDS.join(", "))
            })?;
        }
        if caller.scope != Scope::Admin {
            if !query.tenant.is_empty() && query.tenant != caller.tenant {
                return Err(Status::permission_denied(
                    "another tenant's events take a key with the `admin` scope",
                ));
            }
            query.tenant.clone_from(&caller.tenant);
        }
        Ok(self.while_allowed(caller, self.scheduler.read_audit(query)))
    }

    /// Records a read before any of it is sent. The caller has passed a barrier.
    pub async fn note(
        &self,
        caller: &Caller,
        action: &str,
        tenant: &str,
        id: &str,
    ) -> Result<(), Status> {
        // Halfway through an upgrade there is no audit log yet, and backups must still work.
        if !self.scheduler.state().is_upgraded() {
            return Ok(());
        }
        let note =
            Note { action: action.into(), tenant: tenant.into(), id: id.into(), ..Note::default() };
        self.scheduler.propose(&caller.key, Op::Note(note)).await.map(drop)
    }
}
