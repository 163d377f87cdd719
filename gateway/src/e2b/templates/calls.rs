//! The three calls of a build: request, start and status.

use std::sync::Arc;

use axum::Extension;
use axum::extract::{Path, State};
use axum::http::{HeaderMap, StatusCode};
use mayfly_builder::{Login, Reference};
use mayfly_client::Client;
use mayfly_proto::limits::{DEFAULT_TEMPLATE, Invalid, require};
use mayfly_proto::types::{Profile, Spec};
use mayfly_scheduler::format::Single;
use serde::Deserialize;
use serde_json::{Value, json};
use tonic::Status;

use super::build::{Build, Source};
use super::journal::{self, Journal, Order, Page, Phase};
use super::name::{BuildId, DEFAULT_TAG, Name};
use super::shape::Shape;
use super::steps::{Instruction, Written};
use super::{Reader, Room, Runner};
use crate::auth::Caller;
use crate::e2b::auth::api_key;
use crate::e2b::error::Error;
use crate::e2b::wire::{Json, Query, show_time};
use crate::{Gateway, listener};

/// The first two are E2B's.
const DEFAULT_SHAPE: Shape = Shape { cpus: 2, memory_mib: 1024, disk_mib: 4096 };
const MAX_STEPS: usize = 512;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Request {
    name: Option<String>,
    alias: Option<String>,
    tags: Option<Vec<String>>,
    cpu_count: Option<u32>,
    max_cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    memory_mib: Option<u64>,
    #[serde(rename = "maxMemoryMB")]
    max_memory_mib: Option<u64>,
    min_free_disk_mb: Option<u64>,
}

impl Request {
    fn shape(&self) -> Result<Shape, Error> {
        let shape = Shape {
            cpus: self.cpu_count.unwrap_or(DEFAULT_SHAPE.cpus),
            memory_mib: self.memory_mib.unwrap_or(DEFAULT_SHAPE.memory_mib),
            disk_mib: self.min_free_disk_mb.unwrap_or_default().max(DEFAULT_SHAPE.disk_mib),
        };
        if self.max_cpu_count.is_some_and(|most| most != shape.cpus) {
            return Err(Error::unsupported("`maxCpuCount`: a VM keeps its size"));
        }
        if self.max_memory_mib.is_some_and(|most| most != shape.memory_mib) {
            return Err(Error::unsupported("`maxMemoryMB`: a VM keeps its size"));
        }
        shape.spec().resolved()?;
        Ok(shape)
    }
}

pub async fn request(
    State(gateway): State<Gateway>,
    Runner(caller): Runner,
    Json(request): Json<Request>,
) -> Result<(StatusCode, Json<Value>), Error> {
    let shape = request.shape()?;
    let name: Name = request.name.or(request.alias).unwrap_or_default().parse()?;
    let mut tags = Vec::from_iter(name.written_tag().map(String::from));
    tags.extend(request.tags.into_iter().flatten());
    if tags.is_empty() {
        tags.push(DEFAULT_TAG.into());
    }
    let (id, names) = (BuildId::random(), name.with_tags(&tags)?);
    let answer = json!({
        "templateID": name.id(),
        "buildID": id,
        "public": false,
        "names": [name.family],
        "aliases": [name.family],
        "tags": Vec::from_iter(names.iter().map(Name::tag)),
    });
    Journal::begin(gateway, caller, &id, Order { names, shape }, Phase::Waiting).await?;
    Ok((StatusCode::ACCEPTED, Json(answer)))
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Start {
    from_image: Option<String>,
    from_template: Option<String>,
    from_image_registry: Option<Registry>,
    force: Option<bool>,
    #[serde(default)]
    steps: Vec<Written>,
    start_cmd: Option<String>,
    ready_cmd: Option<String>,
}

#[derive(Deserialize)]
struct Registry {
    #[serde(rename = "type")]
    kind: String,
    username: Option<String>,
    password: Option<String>,
}

impl Registry {
    fn login(&self) -> Result<Login, Error> {
        match (&*self.kind, self.username.clone(), self.password.clone()) {
            ("registry", Some(user), Some(password)) => Ok(Login { user, password }),
            (kind, ..) => Err(Error::unsupported(format_args!(
                "a `fromImageRegistry` of the type {kind:.20?}; give `from_image` a username and a password"
            ))),
        }
    }
}

impl Start {
    fn source(&self, gateway: &Gateway, caller: &Caller) -> Result<Source, Error> {
        let login = self.from_image_registry.as_ref().map(Registry::login).transpose()?;
        match [&self.from_image, &self.from_template].map(given) {
            [Some(image), None] => {
                // Unlike the CLI's `--image`, this is never a path.
                let reference: Reference =
                    image.parse().map_err(|error| Invalid(format!("{error:#}")))?;
                let is_ours = image == DEFAULT_TEMPLATE
                    || reference.to_string() == "docker.io/e2bdev/base:latest";
                Ok(if is_ours { Source::Builtin } else { Source::Image(reference, login) })
            }
            [None, Some(name)] => {
                let name = super::resolve(&gateway.scheduler.state(), caller, &name)?;
                if name == DEFAULT_TEMPLATE {
                    return Ok(Source::Builtin);
                }
                let template = gateway.template(caller, &name)?.template;
                Ok(Source::Template(Arc::new(template.unwrap_or_default())))
            }
            _ => Err(Invalid("give one of `fromImage` and `fromTemplate`".into()).into()),
        }
    }
}

fn given(text: &Option<String>) -> Option<String> {
    text.clone().filter(|text| !text.is_empty())
}

async fn find(
    gateway: &Gateway,
    caller: &Caller,
    (name, id): &(String, String),
    offset: usize,
) -> Result<(BuildId, Page), Error> {
    let (name, id) = (name.parse::<Name>()?, id.parse()?);
    let page = journal::read(gateway, caller, &id, offset).await?;
    if page.order.names.first().is_none_or(|own| own.id() != name.id()) {
        return Err(Status::not_found(format!("{} has no build {id}", name.family)).into());
    }
    Ok((id, page))
}

pub async fn start(
    State(gateway): State<Gateway>,
    Path(path): Path<(String, String)>,
    Extension(room): Extension<Arc<Room>>,
    headers: HeaderMap,
    Runner(caller): Runner,
    Json(start): Json<Start>,
) -> Result<StatusCode, Error> {
    let _starting = room.starting.lock().await;
    let (id, Page { order, phase, .. }) = find(&gateway, &caller, &path, usize::MAX).await?;
    if phase != Phase::Waiting {
        return Err(Status::already_exists(format!("the build {id} can't start again")).into());
    }
    let source = start.source(&gateway, &caller)?;
    require(start.steps.len() <= MAX_STEPS, || format!("a build has at most {MAX_STEPS} steps"))?;
    let instructions: Vec<Instruction> =
        start.steps.into_iter().map(TryInto::try_into).collect::<Result<_, _>>()?;
    let keys = Vec::from_iter(instructions.iter().filter_map(Instruction::upload).cloned());
    let uploads = gateway.recall_layers(&caller, keys).await?;
    for (number, instruction) in (1..).zip(&instructions) {
        require(instruction.upload().is_none_or(|key| uploads.contains_key(key)), || {
            format!("the files of step {number} have not been uploaded")
        })?;
    }
    // Nothing is pulled for a tenant that could not run the steps.
    let egress = gateway.default_egress(&caller);
    let spec = Spec { profile: Profile::Root.into(), egress, ..order.shape.spec() }.resolved()?;
    let vm = Single { spec: Some(spec.clone()), ..Single::default() };
    gateway.scheduler.check_runnable(&caller.tenant, &spec, vm.host()).await?;
    let own = gateway.clone();
    let client = Client::piped(&api_key(&headers)?, move || listener::pipe(&own));
    let place = room.builds.join(&caller.tenant)?;
    let build = Build {
        client: client.map_err(|error| Invalid(error.to_string()))?,
        gateway: gateway.clone(),
        caller: caller.clone(),
        id: id.clone(),
        order: order.clone(),
        spec,
        source,
        instructions,
        uploads,
        start: given(&start.start_cmd),
        ready: given(&start.ready_cmd),
        no_cache: start.force.unwrap_or_default(),
        layer_checks: room.layer_checks.join(&caller.tenant)?.semaphores(),
    };
    let journal = Journal::begin(gateway, caller, &id, order, Phase::Building).await?;
    tokio::spawn(build.run(place, journal));
    Ok(StatusCode::ACCEPTED)
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Window {
    #[serde(default)]
    logs_offset: usize,
    limit: Option<usize>,
    /// The least. Every line is `info`.
    level: Option<String>,
}

pub async fn status(
    State(gateway): State<Gateway>,
    Path(path): Path<(String, String)>,
    Query(Window { logs_offset, limit, level }): Query<Window>,
    Reader(caller): Reader,
) -> Result<Json<Value>, Error> {
    let (id, Page { order, phase, mut lines, .. }) =
        find(&gateway, &caller, &path, logs_offset).await?;
    let wants_none = matches!(level.as_deref(), Some("warn" | "error"));
    lines.truncate(if wants_none { 0 } else { limit.unwrap_or(usize::MAX) });
    let entries = lines.iter().map(
        |line| json!({"timestamp": show_time(line.unix_ms), "level": "info", "message": line.text}),
    );
    let mut answer = json!({
        "templateID": order.names[0].id(),
        "buildID": id,
        "logs": Vec::from_iter(lines.iter().map(|line| &line.text)),
        "logEntries": Vec::from_iter(entries),
    });
    answer["status"] = json!(match phase {
        Phase::Waiting => "waiting",
        Phase::Building => "building",
        Phase::Ready => "ready",
        Phase::Failed(reason) => {
            answer["reason"] = json!(reason);
            "error"
        }
    });
    Ok(Json(answer))
}
