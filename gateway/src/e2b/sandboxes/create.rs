//! Making sandboxes: from a template, from a snapshot, and by forking.

use std::collections::BTreeMap;

use axum::http::{HeaderMap, StatusCode};
use futures_util::future::try_join_all;
use mayfly_proto::id::new_idempotency_key;
use mayfly_proto::limits::{DEFAULT_TEMPLATE, require};
use mayfly_proto::public::{CreateSandboxRequest, ForkRequest, Sandbox, Settings};
use mayfly_proto::types::Spec;
use mayfly_scheduler::state::State;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use tonic::Status;

use super::network::Network;
use super::room::{Otherwise, require_quota};
use super::views::Access;
use super::{
    Call, DEFAULT_SECONDS, On, Write, idempotency_key, lifetime_ms, refuse_any, snapshots,
};
use crate::e2b::error::Error;
use crate::e2b::templates;
use crate::e2b::wire::Json;
use crate::regions::route::require_wished;

const INTERPRETER: &str = "code-interpreter-v1";

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct NewSandbox {
    #[serde(rename = "templateID")]
    template: String,
    timeout: Option<u32>,
    cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    memory_mib: Option<u64>,
    auto_pause: Option<bool>,
    auto_pause_memory: Option<bool>,
    auto_resume: Option<AutoResume>,
    /// The guest API takes a token whatever this says.
    #[serde(rename = "secure")]
    _secure: Option<bool>,
    #[serde(rename = "allow_internet_access")]
    allow_internet_access: Option<bool>,
    network: Option<Network>,
    metadata: Option<BTreeMap<String, String>>,
    env_vars: Option<BTreeMap<String, String>>,
    /// The SDKs themselves start `mcp-gateway` in the guest, and fail if the template lacks it.
    #[serde(rename = "mcp")]
    _mcp: Option<IgnoredAny>,
    iam: Option<IgnoredAny>,
    paused_retention_seconds: Option<IgnoredAny>,
    volume_mounts: Option<Vec<IgnoredAny>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct AutoResume {
    enabled: bool,
}

/// The caller's own key, or a new one.
fn key_and_fate(headers: &HeaderMap) -> (String, Otherwise) {
    match idempotency_key(headers) {
        Some(key) => (key, Otherwise::StayQueued),
        None => (new_idempotency_key(), Otherwise::End),
    }
}

/// What E2B's name stands for. A template goes before a snapshot.
enum Source {
    Template(String),
    Snapshot(String, Box<Spec>),
}

async fn source_of(Call { gateway, caller, .. }: &Call, name: &str) -> Result<Source, Error> {
    let find = |state: &State| {
        let own = &state.records.tenants[&caller.tenant];
        let exists = |name: &String| name == DEFAULT_TEMPLATE || own.templates.contains_key(name);
        let found =
            templates::resolve(state, caller, name).ok().filter(exists).map(Source::Template);
        let snapshot = || {
            let (id, kept) = snapshots::find(state, caller, name)?;
            Some(Source::Snapshot(id, kept.spec.clone()?.into()))
        };
        found.or_else(snapshot).ok_or_else(|| {
            let remedy = match name {
                INTERPRETER => "`mayfly e2b interpreter` builds it",
                _ => "`Template.build` or `mayfly template build` makes one",
            };
            Status::not_found(format!("the template {name:.200?} was not found; {remedy}"))
        })
    };
    Ok(gateway.scheduler.check(find).await?)
}

pub async fn create(
    Write(call): Write,
    headers: HeaderMap,
    Json(new): Json<NewSandbox>,
) -> Result<(StatusCode, Json<Access>), Error> {
    let Call { gateway, caller, .. } = &call;
    refuse_any([
        ("iam", new.iam.is_some()),
        ("pausedRetentionSeconds", new.paused_retention_seconds.is_some()),
        ("volumeMounts", new.volume_mounts.is_some_and(|mounts| !mounts.is_empty())),
    ])?;
    let tags = new.metadata.unwrap_or_default();
    require_wished(&gateway.scheduler.state(), &tags)?;
    let (inward, outward) = new.network.unwrap_or_default().split(new.allow_internet_access)?;
    let settings = Settings {
        env: new.env_vars.unwrap_or_default(),
        wakes_on_use: new.auto_resume.is_some_and(|auto| auto.enabled),
        resumes_afresh: new.auto_pause_memory == Some(false),
        ..inward
    };
    require(!(settings.wakes_on_use && settings.resumes_afresh), || {
        "`autoResume` needs the memory that `autoPauseMemory` leaves out".into()
    })?;

    let (mut spec, snapshot, size) = match source_of(&call, &new.template).await? {
        Source::Template(template) => {
            let shape = templates::shape_of(gateway, caller, &template);
            let spec = templates::sandbox_spec(shape, new.cpu_count, new.memory_mib);
            (spec.clone(), String::new(), spec.resolved()?)
        }
        Source::Snapshot(id, size) => {
            require_size(&size, new.cpu_count, new.memory_mib)?;
            (Spec::default(), id, *size)
        }
    };
    let (idempotency_key, otherwise) = key_and_fate(&headers);
    let id = gateway.id_for('s', caller, &idempotency_key)?;
    let has_room = |state: &State| match state.records.singles.contains_key(&id) {
        true => Ok(()),
        false => require_quota(state, caller, &size),
    };
    gateway.scheduler.check(has_room).await?;
    spec.egress = outward.policy(&call).await?;

    let request = CreateSandboxRequest {
        idempotency_key,
        spec: Some(spec),
        lifetime_ms: lifetime_ms(new.timeout.unwrap_or(DEFAULT_SECONDS)),
        tags,
        pause_at_end: new.auto_pause.unwrap_or_default(),
        snapshot,
        settings: Some(settings),
        ..CreateSandboxRequest::default()
    };
    let start = async {
        let sandbox = gateway.create_sandbox(caller, request).await?;
        gateway.teach_authority(caller, &sandbox).await.map(|()| sandbox)
    };
    let sandbox = call.unless_full(vec![id], otherwise, start).await?;
    Ok((StatusCode::CREATED, Json(Access::new(&call, sandbox))))
}

/// A saved VM goes on at the size that it had.
pub fn require_size(spec: &Spec, cpus: Option<u32>, memory_mib: Option<u64>) -> Result<(), Error> {
    if cpus.is_some_and(|cpus| cpus != spec.cpus)
        || memory_mib.is_some_and(|mib| mib != spec.memory_mib)
    {
        return Err(Error::unsupported("changing `cpuCount` or `memoryMB` of a saved sandbox"));
    }
    Ok(())
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Fork {
    timeout: Option<u32>,
    count: Option<u32>,
}

/// Either all of the copies start or none does, so no entry is an error.
#[derive(Serialize)]
pub struct Forked {
    sandbox: Access,
}

pub async fn fork(
    On { call, id, .. }: On,
    headers: HeaderMap,
    Json(Fork { timeout, count }): Json<Fork>,
) -> Result<(StatusCode, Json<Vec<Forked>>), Error> {
    require(count != Some(0), || "a fork's `count` is at least 1".into())?;
    let Call { gateway, caller, .. } = &call;
    let (idempotency_key, otherwise) = key_and_fate(&headers);
    let request = ForkRequest {
        id,
        idempotency_key,
        count: count.unwrap_or(1),
        lifetime_ms: lifetime_ms(timeout.unwrap_or(DEFAULT_SECONDS)),
        ..ForkRequest::default()
    };
    let start = async {
        let copies = gateway.fork_sandbox(caller, request.clone()).await?;
        try_join_all(copies.iter().map(|copy| gateway.teach_authority(caller, copy))).await?;
        Ok(copies)
    };
    let copies = call.unless_full(gateway.ids_of_fork(caller, &request)?, otherwise, start).await?;
    let forked = |copy: Sandbox| Forked { sandbox: Access::new(&call, copy) };
    Ok((StatusCode::CREATED, Json(copies.into_iter().map(forked).collect())))
}
