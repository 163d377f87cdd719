//! What ran, in a few lines, however long the log is.

use std::collections::BTreeMap;

use anyhow::Result;
use mayfly_proto::public::AuditRecord;
use mayfly_proto::public::audit_record::Kind;
use serde::Serialize;

use crate::listing::{Listing, Row};
use crate::units::show_exact_time;

/// By tenant.
#[derive(Default)]
pub struct Totals(BTreeMap<String, Total>);

/// It counts attempts, so a retry or a resume counts again.
#[derive(Default, Serialize)]
struct Total {
    tenant: String,
    started: usize,
    ended: usize,
    first_started: Option<String>,
    last_ended: Option<String>,
    last_id: Option<String>,
}

impl Totals {
    pub fn add(&mut self, record: &AuditRecord) {
        // What ends with no worker never ran.
        if !matches!(record.kind(), Kind::Started | Kind::Ended) || record.worker.is_empty() {
            return;
        }
        let total = self.0.entry(record.tenant.clone()).or_default();
        let time = show_exact_time(record.unix_ms);
        if record.kind() == Kind::Started {
            total.started += record.tasks.len();
            total.first_started.get_or_insert(time);
        } else {
            total.ended += record.tasks.len();
            total.last_ended = Some(time);
            total.last_id = record.tasks.last().map(|task| task.id_in(&record.id));
        }
    }

    /// The tenant whose work ended last comes last.
    pub fn print(self, listing: &Listing) -> Result<()> {
        let mut rows =
            Vec::from_iter(self.0.into_iter().map(|(tenant, total)| Total { tenant, ..total }));
        rows.sort_by_key(|total| total.last_ended.clone());
        listing.print(&rows)
    }
}

impl Row for Total {
    const HEADINGS: &[&str] =
        &["TENANT", "STARTED", "ENDED", "FIRST STARTED", "LAST ENDED", "LAST ID"];

    fn cells(&self) -> Vec<String> {
        let known = [&self.first_started, &self.last_ended, &self.last_id]
            .map(|cell| cell.clone().unwrap_or_default());
        [[self.tenant.clone(), self.started.to_string(), self.ended.to_string()], known].concat()
    }
}
