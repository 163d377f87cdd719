//! `mayfly snapshot`: saved sandboxes, from which new ones can start.

use std::process::ExitCode;

use anyhow::Result;
use clap::builder::NonEmptyStringValueParser;
use mayfly_proto::public::Snapshot;
use serde::Serialize;

use crate::listing::{Listing, Row};
use crate::sandbox::SpecRow;
use crate::{connect, units};

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum Action {
    /// List the snapshots that `mayfly sandbox snapshot` has made
    List(Listing),
    /// Delete a snapshot; sandboxes that came from it go on
    Delete {
        #[arg(value_parser = NonEmptyStringValueParser::new())]
        id: String,
    },
}

pub async fn run(action: Action) -> Result<ExitCode> {
    let client = connect::client()?;
    match action {
        Action::List(listing) => {
            let snapshots = client.list_snapshots().await?;
            listing.print(&Vec::from_iter(snapshots.into_iter().map(SnapshotRow::from)))?;
        }
        Action::Delete { id } => client.delete_snapshot(&id).await?,
    }
    Ok(ExitCode::SUCCESS)
}

#[derive(Serialize)]
struct SnapshotRow {
    id: String,
    name: String,
    sandbox: String,
    #[serde(flatten)]
    spec: SpecRow,
    created: String,
    saved_bytes: u64,
    kernel: String,
}

impl From<Snapshot> for SnapshotRow {
    fn from(snapshot: Snapshot) -> Self {
        Self {
            id: snapshot.id,
            name: snapshot.name,
            sandbox: snapshot.sandbox_id,
            spec: snapshot.spec.unwrap_or_default().into(),
            created: units::show_time(snapshot.created_unix_ms),
            saved_bytes: snapshot.new_bytes,
            kernel: snapshot.kernel,
        }
    }
}

impl Row for SnapshotRow {
    const HEADINGS: &[&str] = &["ID", "SANDBOX", "TEMPLATE", "MEMORY", "SAVED", "CREATED"];

    fn cells(&self) -> Vec<String> {
        vec![
            self.id.clone(),
            self.sandbox.clone(),
            self.spec.template.clone(),
            units::show_mebibytes(self.spec.memory_mib),
            units::show_bytes(self.saved_bytes),
            self.created.clone(),
        ]
    }
}
