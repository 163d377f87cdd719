//! One task's timeline, a stretch of the audit log at a time.

use futures_util::TryStreamExt;
use mayfly_proto::id::SandboxId;
use mayfly_proto::public::AuditQuery;
use serde_json::json;

use super::{Answer, Dashboard, Parameters, rows};
use crate::auth::Caller;

/// Of about a MiB each. Before them, a reader passes over what its segment has ahead of the cursor.
const PAGES_PER_CALL: usize = 32;
/// Of the first events, and as many of the last.
const KEPT: usize = 250;

impl Dashboard {
    pub(super) async fn events(&self, caller: &Caller, asked: &Parameters) -> Answer {
        let (id, mut cursor) = (asked.id.parse::<SandboxId>()?.to_string(), asked.start()?);
        let query = AuditQuery { id, cursor, since_unix_ms: asked.since, ..AuditQuery::default() };
        let mut pages = self.gateway.read_audit(caller.clone(), query)?;
        let (mut records, mut dropped, mut read, mut done) = (Vec::new(), 0, 0, false);
        while read < PAGES_PER_CALL
            && let Some(page) = pages.try_next().await?
        {
            read += usize::from(page.cursor > cursor);
            (cursor, done) = (page.cursor, page.done);
            records.extend(page.records);
            if records.len() > 2 * KEPT {
                dropped += records.drain(KEPT..records.len() - KEPT).count();
            }
        }
        let events = Vec::from_iter(records.iter().map(rows::event));
        Ok(json!({"events": events, "cursor": cursor, "done": done, "dropped": dropped}))
    }
}
