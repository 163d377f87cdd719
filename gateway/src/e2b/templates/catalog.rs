//! What has been built: listings, tags and deletion. A build is known for as long as it has a tag.

use std::collections::BTreeMap;

use axum::extract::{Path, State};
use axum::http::StatusCode;
use mayfly_proto::limits::{DEFAULT_TEMPLATE, require};
use mayfly_proto::public::PutTemplateRequest;
use serde::Deserialize;
use serde_json::{Value, json};
use tonic::Status;

use super::family::{self, Tagged};
use super::name::{DEFAULT_TAG, Name};
use super::{Reader, Runner, shape_of};
use crate::Gateway;
use crate::auth::Caller;
use crate::e2b::error::Error;
use crate::e2b::wire::{Json, Page, Query, page, show_time};
use crate::e2b::{guest, sandboxes};

const PAGE_ITEMS: usize = 100;

/// The tag that a name has, or else all of its tags. There is at least one.
fn find(gateway: &Gateway, caller: &Caller, text: &str) -> Result<Vec<Tagged>, Error> {
    let name = text.parse()?;
    let mut tags = family::tags(&gateway.scheduler.state(), caller, &name);
    tags.retain(|tagged| name.written_tag().is_none_or(|tag| tag == tagged.name.tag()));
    if tags.is_empty() {
        return Err(Status::not_found(format!("there is no template {text:?}")).into());
    }
    Ok(tags)
}

fn build_view(gateway: &Gateway, caller: &Caller, Tagged { build, stored, .. }: &Tagged) -> Value {
    let spec = shape_of(gateway, caller, &stored.name).resolved().unwrap_or_default();
    let time = show_time(stored.created_unix_ms);
    json!({
        "buildID": build,
        "status": "ready",
        "cpuCount": spec.cpus,
        "memoryMB": spec.memory_mib,
        "diskSizeMB": spec.disk_mib,
        "envdVersion": guest::VERSION,
        "createdAt": time,
        "updatedAt": time,
        "finishedAt": time,
    })
}

/// Holds what either version of the API asks for.
fn family_view(gateway: &Gateway, caller: &Caller, tags: &[Tagged]) -> Value {
    let rank = |one: &&Tagged| (one.name.tag() == DEFAULT_TAG, one.stored.created_unix_ms);
    let shown = tags.iter().max_by_key(rank).expect("a family has a tag");
    let mut view = build_view(gateway, caller, shown);
    if shown.name.tag() == DEFAULT_TAG {
        view["defaultBuild"] = view.clone();
    }
    let more = [
        ("templateID", json!(shown.name.id())),
        ("names", json!([shown.name.family])),
        ("aliases", json!([shown.name.family])),
        ("public", json!(false)),
        ("isDefault", json!(false)),
        ("buildStatus", json!("ready")),
        ("buildCount", json!(by_build(tags).len())),
        // The fleet keeps none of these, and the SDKs insist on them.
        ("createdBy", Value::Null),
        ("lastSpawnedAt", Value::Null),
        ("spawnCount", json!(0)),
    ];
    more.into_iter().for_each(|(field, value)| view[field] = value);
    view
}

fn by_build(tags: &[Tagged]) -> BTreeMap<String, Vec<&Tagged>> {
    let mut builds = BTreeMap::<_, Vec<_>>::new();
    tags.iter().for_each(|one| builds.entry(one.build.to_string()).or_default().push(one));
    builds
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Listing {
    limit: Option<usize>,
    #[serde(default)]
    next_token: String,
    /// These two are for builds, with commas between their values.
    statuses: Option<String>,
    tags: Option<String>,
}

impl Listing {
    fn page<T>(&self, all: &BTreeMap<String, T>, view: impl Fn(&T) -> Value) -> Page<Value> {
        let (mut rest, most) =
            (all.range(self.next_token.clone()..), self.limit.unwrap_or(PAGE_ITEMS));
        let items = rest.by_ref().take(most.clamp(1, PAGE_ITEMS)).map(|(_, item)| view(item));
        let items = Vec::from_iter(items);
        page(items, rest.next().map(|(key, _)| key.clone()))
    }
}

pub async fn list(
    State(gateway): State<Gateway>,
    Query(listing): Query<Listing>,
    Reader(caller): Reader,
) -> Result<Page<Value>, Error> {
    let mut families = BTreeMap::<_, Vec<_>>::new();
    for tagged in gateway.list_templates(&caller).into_iter().map(Tagged::from) {
        families.entry(tagged.name.id()).or_default().push(tagged);
    }
    Ok(listing.page(&families, |tags| family_view(&gateway, &caller, tags)))
}

pub async fn describe(
    State(gateway): State<Gateway>,
    Path(name): Path<String>,
    Reader(caller): Reader,
) -> Result<Json<Value>, Error> {
    Ok(Json(family_view(&gateway, &caller, &find(&gateway, &caller, &name)?)))
}

pub async fn builds(
    State(gateway): State<Gateway>,
    Path(name): Path<String>,
    Query(listing): Query<Listing>,
    Reader(caller): Reader,
) -> Result<Page<Value>, Error> {
    let admits = |filter: &Option<String>, value: &str| {
        filter.as_ref().is_none_or(|all| all.split(',').any(|one| one.eq_ignore_ascii_case(value)))
    };
    let tags = find(&gateway, &caller, &name)?;
    let mut builds = by_build(&tags);
    builds.retain(|_, tags| {
        admits(&listing.statuses, "ready")
            && tags.iter().any(|one| admits(&listing.tags, one.name.tag()))
    });
    Ok(listing.page(&builds, |tags| {
        let mut view = build_view(&gateway, &caller, tags[0]);
        view["tags"] = tags.iter().map(|one| one.name.tag()).collect();
        view
    }))
}

pub async fn tags(
    State(gateway): State<Gateway>,
    Path(name): Path<String>,
    Reader(caller): Reader,
) -> Result<Json<Value>, Error> {
    let view = |Tagged { name, build, stored }| {
        let created = show_time(stored.created_unix_ms);
        json!({"tag": name.tag(), "buildID": build, "createdAt": created})
    };
    Ok(Json(find(&gateway, &caller, &name)?.into_iter().map(view).collect()))
}

/// A name exists only once a build of it has succeeded, as harnesses take it to be ready then.
pub async fn resolve(
    State(gateway): State<Gateway>,
    Path(name): Path<String>,
    Reader(caller): Reader,
) -> Result<Json<Value>, Error> {
    let id = match super::name_of(&name)? {
        builtin if builtin == DEFAULT_TEMPLATE => builtin,
        _ => find(&gateway, &caller, &name)?[0].name.id(),
    };
    Ok(Json(json!({"templateID": id, "public": false})))
}

/// To the SDKs, a snapshot is a template too.
pub async fn delete(
    State(gateway): State<Gateway>,
    Path(name): Path<String>,
    Runner(caller): Runner,
) -> Result<StatusCode, Error> {
    match find(&gateway, &caller, &name) {
        Ok(tags) => {
            let name: Name = name.parse()?;
            let mut recent = family::recent_builds(&gateway.scheduler.state(), &caller, &name);
            recent.retain(|_| name.written_tag().is_none());
            for Tagged { stored, .. } in recent.into_iter().chain(tags) {
                gateway.delete_template(&caller, stored.name).await?;
            }
        }
        Err(_) if sandboxes::delete_snapshot(&gateway, &caller, &name).await? => {}
        Err(missing) => return Err(missing),
    }
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tagging {
    #[serde(alias = "target")]
    name: String,
    tags: Vec<String>,
}

pub async fn tag(
    State(gateway): State<Gateway>,
    Runner(caller): Runner,
    Json(Tagging { name, tags }): Json<Tagging>,
) -> Result<(StatusCode, Json<Value>), Error> {
    require(!tags.is_empty(), || "give at least one tag".into())?;
    let stored = family::resolve(&gateway.scheduler.state(), &caller, &name)?;
    let target = Tagged::from(gateway.template(&caller, &stored)?);
    let names = target.name.with_tags(&tags)?;
    for name in &names {
        let (template, source) = (target.stored.template.clone(), name.source(&target.build));
        let name = name.stored().to_string();
        let request = PutTemplateRequest { name, template, temporary: false, source };
        gateway.put_template(&caller, request).await?;
    }
    let tags = Vec::from_iter(names.iter().map(Name::tag));
    Ok((StatusCode::CREATED, Json(json!({"tags": tags, "buildID": target.build}))))
}

pub async fn untag(
    State(gateway): State<Gateway>,
    Runner(caller): Runner,
    Json(Tagging { name, tags }): Json<Tagging>,
) -> Result<StatusCode, Error> {
    for name in find(&gateway, &caller, &name)?[0].name.with_tags(&tags)? {
        gateway.delete_template(&caller, name.stored().to_string()).await?;
    }
    Ok(StatusCode::NO_CONTENT)
}
