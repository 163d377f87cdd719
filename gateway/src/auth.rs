//! Who is calling, and whether their key allows it.

use futures_util::stream::{BoxStream, Stream, StreamExt};
use mayfly_proto::id::{self, key_id};
use mayfly_proto::limits::{MAX_TASK_ID_BYTES, require};
use mayfly_proto::public::Scope;
use mayfly_proto::unix_ms;
use mayfly_scheduler::state::State;
use mayfly_telemetry::trace::Traceparent;
use tonic::Status;
use tonic::metadata::MetadataMap;

use crate::Gateway;

#[derive(Clone)]
pub struct Caller {
    /// Empty for a visitor to a public port.
    pub key: String,
    pub tenant: String,
    pub scope: Scope,
    pub traceparent: Traceparent,
}

impl Caller {
    /// For one that has shown a token or has come to a public port, and so has no key to identify.
    pub fn visitor(key: &str, tenant: &str) -> Self {
        let (key, tenant) = (key.into(), tenant.into());
        Self { key, tenant, scope: Scope::Run, traceparent: Traceparent::default() }
    }

    /// The holder of a token that was issued to `key`, for as long as that key is good.
    pub fn on_behalf_of(state: &State, key: &str) -> Result<Self, Status> {
        Ok(Self::visitor(key, &state.live_key(key, unix_ms())?.tenant))
    }

    fn traced_from(self, metadata: &MetadataMap) -> Self {
        Self { traceparent: Traceparent::read(|name| metadata.get(name)?.to_str().ok()), ..self }
    }

    pub fn reaches(&self, tenant: &str) -> bool {
        self.scope == Scope::Admin || self.tenant == tenant
    }
}

fn presented_digest(metadata: &MetadataMap) -> Result<String, Status> {
    let header = metadata.get("authorization").and_then(|header| header.to_str().ok());
    let key =
        header.and_then(|header| header.strip_prefix("Bearer ")).filter(|key| !key.is_empty());
    key.map(id::digest).ok_or(Status::unauthenticated("the request has no API key"))
}

pub fn identify(state: &State, digest: &str, needed: Scope) -> Result<Caller, Status> {
    let known = state.records.keys.get(key_id(digest)).is_some_and(|key| key.digest == digest);
    let key = state.live_key(if known { key_id(digest) } else { "" }, unix_ms())?;
    if key.scope() < needed {
        let (has, needed) = (key.scope().name(), needed.name());
        return Err(Status::permission_denied(format!(
            "that takes a key with the `{needed}` scope, and this one has `{has}`"
        )));
    }
    let (tenant, traceparent) = (key.tenant.clone(), Traceparent::default());
    Ok(Caller { key: key_id(digest).into(), tenant, scope: key.scope(), traceparent })
}

impl Gateway {
    /// For a call that goes through the log, where its key is checked again.
    pub async fn writer(&self, metadata: &MetadataMap, needed: Scope) -> Result<Caller, Status> {
        Ok(self.writer_by(&presented_digest(metadata)?, needed).await?.traced_from(metadata))
    }

    pub async fn writer_by(&self, digest: &str, needed: Scope) -> Result<Caller, Status> {
        self.scheduler.check(|state| identify(state, digest, needed)).await
    }

    /// For any other call. All that it then reads is up to date, as is the check of its key.
    pub async fn reader(&self, metadata: &MetadataMap, needed: Scope) -> Result<Caller, Status> {
        Ok(self.reader_by(&presented_digest(metadata)?, needed).await?.traced_from(metadata))
    }

    pub async fn reader_by(&self, digest: &str, needed: Scope) -> Result<Caller, Status> {
        self.scheduler.barrier().await?;
        identify(&self.scheduler.state(), digest, needed)
    }

    /// Ends a long call whose key has been revoked meanwhile.
    pub fn still_allowed(&self, caller: &Caller) -> Result<(), Status> {
        if caller.key.is_empty() {
            return Ok(());
        }
        self.scheduler.state().live_key(&caller.key, unix_ms()).map(drop)
    }

    pub fn while_allowed<T>(
        &self,
        caller: Caller,
        items: impl Stream<Item = Result<T, Status>> + Send + 'static,
    ) -> BoxStream<'static, Result<T, Status>> {
        let gateway = self.clone();
        items.map(move |item| gateway.still_allowed(&caller).and(item)).boxed()
    }

    /// The id of what a request creates. With no idempotency key, it is a new one.
    pub fn id_for(
        &self,
        kind: char,
        caller: &Caller,
        idempotency_key: &str,
    ) -> Result<String, Status> {
        require(idempotency_key.len() <= MAX_TASK_ID_BYTES, || {
            format!("an idempotency key has at most {MAX_TASK_ID_BYTES} bytes")
        })?;
        let fresh = idempotency_key.is_empty().then(id::new_idempotency_key);
        Ok(self.scheduler.derive_id(
            kind,
            &caller.tenant,
            fresh.as_deref().unwrap_or(idempotency_key),
        ))
    }
}
