//! Looking at files, and making, moving and removing them.

use std::collections::BTreeMap;

use jiff::Timestamp;
use mayfly_proto::guest::FileEntry;
use mayfly_proto::guest::file_entry::Kind;
use mayfly_proto::guest::file_report::Report;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tonic::Status;

use super::connect::{Answer, Refusal, Unary};
use super::listing::Listing;
use super::operation::{Operation, garbled};
use super::visit::Visit;
use crate::e2b::wire::Json;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct PathRequest {
    path: String,
    /// Only for a listing.
    depth: u32,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct MoveRequest {
    source: String,
    destination: String,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Entry {
    pub name: String,
    #[serde(rename = "type")]
    kind: &'static str,
    pub path: String,
    size: String,
    mode: u32,
    permissions: String,
    owner: String,
    group: String,
    modified_time: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    symlink_target: Option<String>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    metadata: BTreeMap<String, String>,
}

impl From<FileEntry> for Entry {
    fn from(entry: FileEntry) -> Self {
        let (kind, letter) = match entry.kind() {
            Kind::File => ("FILE_TYPE_FILE", '-'),
            Kind::Folder => ("FILE_TYPE_DIRECTORY", 'd'),
            Kind::BrokenLink => ("FILE_TYPE_SYMLINK", 'L'),
            Kind::Other => ("FILE_TYPE_UNSPECIFIED", '?'),
        };
        let letter = if entry.link_target.is_some() { 'L' } else { letter };
        let rights = "rwxrwxrwx".chars().zip((0..9).rev());
        let rights =
            rights.map(|(right, bit)| if entry.mode >> bit & 1 == 1 { right } else { '-' });
        // A time before the year 1 would make the SDKs refuse the whole answer.
        let modified =
            Timestamp::new(entry.modified_unix_s.max(0), entry.modified_ns.try_into().unwrap_or(0));
        Self {
            name: entry.path.rsplit('/').find(|step| !step.is_empty()).unwrap_or("/").into(),
            kind,
            size: entry.size.to_string(),
            mode: entry.mode & 0o777,
            permissions: [letter].into_iter().chain(rights).collect(),
            path: entry.path,
            owner: entry.owner,
            group: entry.group,
            modified_time: modified.unwrap_or_default().to_string(),
            symlink_target: entry.link_target,
            metadata: entry.metadata,
        }
    }
}

impl TryFrom<Option<Report>> for Entry {
    type Error = Status;

    fn try_from(report: Option<Report>) -> Result<Self, Status> {
        if let Some(Report::Entry(entry)) = report { Ok(entry.into()) } else { Err(garbled()) }
    }
}

/// An empty path stands for the default folder, which nobody means to move, remove or write over.
pub fn named(path: &str) -> Result<&str, Status> {
    if path.is_empty() { Err(Status::invalid_argument("the path is empty")) } else { Ok(path) }
}

async fn with_entry(visit: &Visit, words: &[&str]) -> Answer {
    let entry = Entry::try_from(Operation::start(visit, words).await?.finish().await?)?;
    Ok(Json(json!({"entry": entry})))
}

pub async fn stat(visit: Visit, Unary(request): Unary<PathRequest>) -> Answer {
    with_entry(&visit, &["stat", &request.path]).await
}

pub async fn make_dir(visit: Visit, Unary(request): Unary<PathRequest>) -> Answer {
    with_entry(&visit, &["mkdir", &request.path]).await
}

pub async fn rename(visit: Visit, Unary(request): Unary<MoveRequest>) -> Answer {
    with_entry(&visit, &["move", named(&request.source)?, named(&request.destination)?]).await
}

pub async fn remove(visit: Visit, Unary(request): Unary<PathRequest>) -> Answer {
    Operation::start(&visit, &["remove", named(&request.path)?]).await?.finish().await?;
    Ok(Json(json!({})))
}

pub async fn list(
    visit: Visit,
    Unary(PathRequest { path, depth }): Unary<PathRequest>,
) -> Result<Listing, Refusal> {
    let mut lister = Operation::start(&visit, &["list", &path, &depth.max(1).to_string()]).await?;
    let mut entries = Listing::of("entries");
    while let report @ Some(_) = lister.next_report().await? {
        entries.push(&Entry::try_from(report)?)?;
    }
    Ok(entries)
}
