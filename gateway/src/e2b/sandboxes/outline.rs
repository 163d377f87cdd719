//! As much of a request for a sandbox as decides its region. That region judges the whole of it.

use std::collections::BTreeMap;

use axum::http::HeaderMap;
use mayfly_proto::limits::DEFAULT_TEMPLATE;
use mayfly_proto::types::Spec;
use serde::Deserialize;

use super::idempotency_key;
use super::snapshots::snapshot_id;
use crate::Gateway;
use crate::auth::Caller;
use crate::e2b::templates;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Fields {
    #[serde(rename = "templateID")]
    template: String,
    cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    memory_mib: Option<u64>,
    metadata: Option<BTreeMap<String, String>>,
}

pub enum Basis {
    Template(Box<Spec>),
    Snapshot(String),
}

pub struct Outline {
    pub basis: Basis,
    pub metadata: BTreeMap<String, String>,
    pub has_key: bool,
}

impl Outline {
    pub fn of(gateway: &Gateway, caller: &Caller, headers: &HeaderMap, body: &[u8]) -> Self {
        let fields: Fields = serde_json::from_slice(body).unwrap_or_default();
        let snapshot = snapshot_id(&gateway.scheduler.state(), caller, &fields.template);
        let basis = match snapshot {
            Some(id) => Basis::Snapshot(id.into()),
            None => {
                let template =
                    templates::resolve(&gateway.scheduler.state(), caller, &fields.template);
                let template = template.unwrap_or(DEFAULT_TEMPLATE.into());
                let shape = templates::shape_of(gateway, caller, &template);
                let spec = templates::sandbox_spec(shape, fields.cpu_count, fields.memory_mib);
                Basis::Template(spec.into())
            }
        };
        let has_key = idempotency_key(headers).is_some();
        Self { basis, metadata: fields.metadata.unwrap_or_default(), has_key }
    }
}
