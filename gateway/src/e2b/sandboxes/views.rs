//! Sandboxes as E2B's API shows them. The Python SDK needs every field that is not optional here.

use std::collections::BTreeMap;

use mayfly_proto::public::settings::Exposure;
use mayfly_proto::public::{Sandbox, Scope};
use mayfly_scheduler::format::Single;
use serde::Serialize;
use serde_json::{Value, json};

use super::{Call, On};
use crate::e2b::auth::Token;
use crate::e2b::guest;
use crate::e2b::wire::{Json, show_time};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Identity {
    #[serde(rename = "sandboxID")]
    id: String,
    #[serde(rename = "templateID")]
    template: String,
    alias: String,
    /// No SDK uses it, and all require it.
    #[serde(rename = "clientID")]
    client: &'static str,
    envd_version: &'static str,
}

impl Identity {
    fn new(id: String, template: String) -> Self {
        let (client, envd_version) = ("mayfly", guest::VERSION);
        Self { id, alias: template.clone(), template, client, envd_version }
    }
}

/// How to reach a sandbox, for a caller who may run code in it.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Access {
    #[serde(flatten)]
    identity: Identity,
    domain: String,
    envd_access_token: String,
    traffic_access_token: String,
}

impl Call {
    fn token(&self, kind: Token, id: &str) -> String {
        kind.issue(&self.gateway.scheduler.state().records.secret, id, &self.caller.key)
    }
}

impl Access {
    pub fn new(call: &Call, Sandbox { id, spec, .. }: Sandbox) -> Self {
        Self {
            domain: call.domain(),
            envd_access_token: call.token(Token::Access, &id),
            traffic_access_token: call.token(Token::Traffic, &id),
            identity: Identity::new(id, spec.unwrap_or_default().template),
        }
    }
}

/// E2B has no state between the two. A sandbox that only moves to another worker is running.
pub fn state_of(single: &Single) -> &'static str {
    if single.paused || single.is_resuming && !single.is_moving() { "paused" } else { "running" }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Listed {
    #[serde(flatten)]
    identity: Identity,
    state: &'static str,
    started_at: String,
    end_at: String,
    cpu_count: u32,
    #[serde(rename = "memoryMB")]
    memory_mib: u64,
    #[serde(rename = "diskSizeMB")]
    disk_mib: u64,
    metadata: BTreeMap<String, String>,
    /// These two are null, since a paused sandbox is kept until it is killed.
    paused_retention_seconds: (),
    expires_at: (),
}

impl Listed {
    pub fn new(id: &str, single: &Single) -> Self {
        let (spec, started_ms) = (single.spec(), single.admitted.unwrap_or_default().unix_ms);
        Self {
            identity: Identity::new(id.into(), spec.template.clone()),
            state: state_of(single),
            started_at: show_time(started_ms),
            end_at: show_time(single.ends_unix_ms.max(started_ms)),
            cpu_count: spec.cpus,
            memory_mib: spec.memory_mib,
            disk_mib: spec.disk_mib,
            metadata: single.tags.clone(),
            paused_retention_seconds: (),
            expires_at: (),
        }
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Detail {
    #[serde(flatten)]
    listed: Listed,
    domain: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    envd_access_token: Option<String>,
    allow_internet_access: bool,
    network: Value,
    lifecycle: Value,
    #[serde(skip_serializing_if = "Option::is_none")]
    pause_mode: Option<&'static str>,
}

pub async fn info(On { call, id, single }: On) -> Json<Detail> {
    let wakes = single.settings.iter().any(|settings| settings.wakes_on_use);
    let on_timeout = if single.pause_at_end { "pause" } else { "kill" };
    let pause_mode = if single.will_boot_afresh() { "filesystem" } else { "full" };
    Json(Detail {
        listed: Listed::new(&id, &single),
        domain: call.domain(),
        envd_access_token: (call.caller.scope >= Scope::Run)
            .then(|| call.token(Token::Access, &id)),
        allow_internet_access: single.spec().egress.is_some(),
        network: network(&call, &single),
        lifecycle: json!({"autoResume": wakes, "onTimeout": on_timeout}),
        pause_mode: single.paused.then_some(pause_mode),
    })
}

/// The policy in force, and not the words that asked for it. Of `rules`, only the hosts are shown.
fn network(call: &Call, single: &Single) -> Value {
    let egress = single.spec().egress.clone().unwrap_or_default();
    let state = call.gateway.scheduler.state();
    let known = &state.records.tenants[&single.tenant].secrets;
    let secrets = egress.secrets.iter().filter_map(|name| known.get(name)?.secret.as_ref());
    let rules = secrets.flat_map(|secret| &secret.hosts).map(|host| (host, [json!({})]));
    let mut network = json!({
        "allowOut": egress.allow,
        "denyOut": [mayfly_proto::egress::EVERYWHERE],
        "rules": BTreeMap::from_iter(rules),
        "allowPublicTraffic": single.exposure() == Exposure::Open,
    });
    if let Some(settings) = single.settings.as_ref().filter(|own| !own.host_mask.is_empty()) {
        network["maskRequestHost"] = settings.host_mask.as_str().into();
    }
    network
}
