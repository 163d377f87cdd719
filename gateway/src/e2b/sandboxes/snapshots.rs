//! Snapshots, which to E2B are templates: each goes by `NAME:TAG`, or with no name by `ID:default`.

use axum::http::{HeaderMap, StatusCode, Uri};
use mayfly_proto::limits::DEFAULT_TEMPLATE;
use mayfly_proto::public::SnapshotRequest;
use mayfly_scheduler::format::Snapshot;
use mayfly_scheduler::state::State;
use serde::{Deserialize, Serialize};

use super::paging::{Paging, no_such_filter};
use super::{Call, On, idempotency_key};
use crate::Gateway;
use crate::auth::Caller;
use crate::copies::id_of_snapshot;
use crate::e2b::error::Error;
use crate::e2b::templates::{self, DEFAULT_TAG};
use crate::e2b::wire::{Json, Page};

const ID_DIGITS: usize = 23;

/// A name and its tag, if it has one. It may start with the tenant's name and a slash.
fn split(caller: &Caller, text: &str) -> (String, Option<String>) {
    let text = text.to_ascii_lowercase();
    let own = text.strip_prefix(&format!("{}/", caller.tenant)).unwrap_or(&text);
    own.split_once(':').map_or((own.into(), None), |(name, tag)| (name.into(), Some(tag.into())))
}

fn full_name(caller: &Caller, text: &str) -> String {
    let (name, tag) = split(caller, text);
    format!("{name}:{}", tag.as_deref().unwrap_or(DEFAULT_TAG))
}

/// The id in `ID:default`, going by its form, since it may be another region's. A template goes first.
pub fn snapshot_id<'a>(state: &State, caller: &Caller, text: &'a str) -> Option<&'a str> {
    let id = text.strip_suffix(DEFAULT_TAG)?.strip_suffix(':')?;
    let digits = id.strip_prefix(['v', 'n'])?.split('-').next()?;
    let own = &state.records.tenants[&caller.tenant].templates;
    let is_template =
        templates::resolve(state, caller, text).is_ok_and(|name| own.contains_key(&name));
    (digits.len() == ID_DIGITS && !is_template).then_some(id)
}

/// With its id.
pub fn find<'a>(state: &'a State, caller: &Caller, text: &str) -> Option<(String, &'a Snapshot)> {
    let (tenant, name) = (&caller.tenant, full_name(caller, text));
    let by_id = name.strip_suffix(DEFAULT_TAG).and_then(|id| id.strip_suffix(':')).map(Into::into);
    let mut ids = by_id.into_iter().chain([id_of_snapshot(state, &name)]);
    ids.find_map(|id: String| state.snapshot(tenant, &id).ok().map(|snapshot| (id, snapshot)))
}

#[derive(Serialize)]
pub struct Info {
    #[serde(rename = "snapshotID")]
    id: String,
    names: Vec<String>,
}

impl Info {
    /// A name means something only in its own region, so with several the id stands for it.
    fn new(id: &str, name: &str, has_regions: bool) -> Self {
        // A name from the gRPC API need not be one that E2B's would find again.
        let is_ours = name.contains(':') && !name.contains(|c: char| c.is_ascii_uppercase());
        let id = if is_ours && !has_regions { name.into() } else { format!("{id}:{DEFAULT_TAG}") };
        Self { id, names: Vec::from_iter(is_ours.then(|| name.into())) }
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Take {
    name: Option<String>,
    memory: Option<bool>,
}

pub async fn take(
    On { call: Call { gateway, caller, .. }, id, .. }: On,
    headers: HeaderMap,
    Json(Take { name, memory }): Json<Take>,
) -> Result<(StatusCode, Json<Info>), Error> {
    let name = name.filter(|name| !name.is_empty()).map(|name| full_name(&caller, &name));
    if let Some(name) = &name {
        let template = templates::name_of(name)?;
        if template == DEFAULT_TEMPLATE || gateway.template(&caller, &template).is_ok() {
            let why = format!("a template has the name {name}; give the snapshot another");
            return Err(Error::new(StatusCode::CONFLICT, why));
        }
    }
    let (name, boots_afresh) = (name.unwrap_or_default(), memory == Some(false));
    let idempotency_key = idempotency_key(&headers).unwrap_or_default();
    let request = SnapshotRequest { id, idempotency_key, name, boots_afresh };
    let snapshot = gateway.snapshot_sandbox(&caller, request).await?;
    let has_regions = gateway.scheduler.state().has_regions();
    Ok((StatusCode::CREATED, Json(Info::new(&snapshot.id, &snapshot.name, has_regions))))
}

pub async fn list(Call { gateway, caller, .. }: Call, uri: Uri) -> Result<Page<Info>, Error> {
    let (paging, parameters) = Paging::take(&uri)?;
    let (mut sandbox, mut named) = (None, None);
    for (name, value) in parameters {
        match name.as_str() {
            "sandboxID" => sandbox = Some(value),
            "name" => named = Some(split(&caller, &value)),
            _ => return Err(no_such_filter(&name)),
        }
    }
    let is_wanted = |(id, snapshot): &(&String, &Snapshot)| {
        let (own, own_tag) = snapshot.name().split_once(':').unwrap_or((id, DEFAULT_TAG));
        sandbox.iter().all(|sandbox| *sandbox == snapshot.sandbox_id)
            && named.iter().all(|(name, tag)| name == own && tag.iter().all(|tag| tag == own_tag))
    };
    let state = gateway.scheduler.state();
    let found = state.records.tenants[&caller.tenant].snapshots.iter().filter(is_wanted);
    let placed = found.map(|(id, snapshot)| ((snapshot.created_unix_ms, id.as_str()), snapshot));
    Ok(paging.answer(placed, |id, snapshot| Info::new(id, snapshot.name(), state.has_regions())))
}

/// Says whether there was one.
pub async fn delete_snapshot(
    gateway: &Gateway,
    caller: &Caller,
    name: &str,
) -> Result<bool, Error> {
    let found = find(&gateway.scheduler.state(), caller, name).map(|(id, _)| id);
    let Some(id) = found else { return Ok(false) };
    gateway.delete_snapshot(caller, id).await?;
    Ok(true)
}
