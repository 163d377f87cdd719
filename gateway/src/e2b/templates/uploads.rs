//! The archives that steps copy from. An SDK names each by a hash of its own, and sends it with no key.

use std::sync::Arc;
use std::time::Duration;

use axum::Extension;
use axum::body::Body;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use bytes::{Bytes, BytesMut};
use futures_util::{StreamExt, stream};
use mayfly_proto::id::digest;
use mayfly_proto::limits::{Invalid, MAX_BLOB_PIECE, require};
use mayfly_proto::types::{BlobPiece, Bundle};
use mayfly_proto::unix_ms;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::timeout;
use tonic::Status;

use super::name::Name;
use super::{Room, Runner};
use crate::Gateway;
use crate::auth::Caller;
use crate::e2b::Origin;
use crate::e2b::error::Error;
use crate::e2b::wire::{Json, Query};
use crate::ports::Token;
use crate::regions::route::REGION_PARAMETER;

const MAX_UPLOAD_BYTES: usize = 1 << 30;
/// An upload holds one in memory.
const PART_BYTES: usize = 4 << 20;
/// For each part, so that a trickle does not keep its turn.
const PART_LIMIT: Duration = Duration::from_secs(120);
const LINK_MS: u64 = 3_600_000;
/// No sandbox has it, so an upload's token opens none.
const NO_PORT: u16 = 0;

pub fn key(hash: &str) -> Result<String, Invalid> {
    let is_plain = hash.bytes().all(|byte| byte.is_ascii_alphanumeric());
    require(is_plain && (1..=64).contains(&hash.len()), || {
        format!("{hash:.80?} is not a hash of files")
    })?;
    Ok(format!("e2b files {hash}"))
}

pub async fn link(
    State(gateway): State<Gateway>,
    Path((name, hash)): Path<(String, String)>,
    Extension(Origin(origin)): Extension<Origin>,
    Runner(caller): Runner,
) -> Result<(StatusCode, Json<Value>), Error> {
    let (id, key) = (name.parse::<Name>()?.id(), key(&hash)?);
    let present = !gateway.recall_layers(&caller, vec![key.clone()]).await?.is_empty();
    let secret = gateway.scheduler.state().records.secret.clone();
    let token = Token::issue(&secret, &key, NO_PORT, &caller.key, unix_ms() + LINK_MS);
    let region = gateway.scheduler.state().region().to_owned();
    let url =
        format!("{origin}/templates/{id}/files/{hash}?{REGION_PARAMETER}={region}&token={token}");
    Ok((StatusCode::CREATED, Json(json!({"present": present, "url": url}))))
}

#[derive(Deserialize)]
pub struct Signed {
    #[serde(default)]
    token: String,
}

pub async fn receive(
    State(gateway): State<Gateway>,
    Path((_, hash)): Path<(String, String)>,
    Query(Signed { token }): Query<Signed>,
    Extension(room): Extension<Arc<Room>>,
    body: Body,
) -> Result<(), Error> {
    let key = key(&hash)?;
    let signer = gateway.scheduler.check(|state| {
        let signer = Token::check(&state.records.secret, &key, NO_PORT, &token, unix_ms());
        let signer = signer.ok_or_else(|| {
            Status::unauthenticated("the upload's URL has expired, or is not for these files")
        })?;
        Caller::on_behalf_of(state, signer)
    });
    let caller = signer.await?;
    check_size(hyper::body::Body::size_hint(&body).lower().try_into().unwrap_or(usize::MAX))?;
    let place = room.uploads.join(&caller.tenant)?;
    let _turn = place.turn().await;

    let (mut chunks, mut bundle, mut size) = (body.into_data_stream().fuse(), Bundle::default(), 0);
    loop {
        let mut part = BytesMut::new();
        let fill = async {
            while part.len() < PART_BYTES
                && let Some(chunk) = chunks.next().await
            {
                part.extend_from_slice(
                    &chunk.map_err(|_| Invalid("the upload was cut short".into()))?,
                );
            }
            Ok::<_, Invalid>(())
        };
        let too_slow = |_| Error::new(StatusCode::REQUEST_TIMEOUT, "the upload has stalled");
        timeout(PART_LIMIT, fill).await.map_err(too_slow)??;
        if part.is_empty() {
            return Ok(gateway.keep_bundle(&caller, &key, bundle).await?);
        }
        size += part.len();
        check_size(size)?;
        bundle.blobs.push(gateway.store_part(&caller, part.freeze()).await?);
    }
}

fn check_size(size: usize) -> Result<(), Error> {
    require(size <= MAX_UPLOAD_BYTES, || {
        format!("the files of one COPY take at most {MAX_UPLOAD_BYTES} bytes, as they are sent")
    })
    .map_err(|Invalid(why)| Error::new(StatusCode::PAYLOAD_TOO_LARGE, why))
}

impl Gateway {
    /// Returns its digest.
    pub(super) async fn store_part(&self, caller: &Caller, data: Bytes) -> Result<String, Status> {
        let digest = digest(&data);
        let piece = |part| Ok(BlobPiece { digest: digest.clone(), data: data.slice_ref(part) });
        let pieces = stream::iter(Vec::from_iter(data.chunks(MAX_BLOB_PIECE).map(piece)));
        self.scheduler.put_blob(&caller.key, &caller.tenant, pieces).await?;
        Ok(digest)
    }

    /// A cache that is full drops a layer in silence, which would not do for these.
    pub(super) async fn keep_bundle(
        &self,
        caller: &Caller,
        key: &str,
        bundle: Bundle,
    ) -> Result<(), Status> {
        self.remember_layers(caller, [(key.into(), bundle)].into()).await?;
        let is_kept = self.scheduler.check(|state| {
            let cache = &state.records.tenants[&caller.tenant].layers;
            let full = || Status::failed_precondition("the tenant's storage is full");
            cache.contains_key(key).then_some(()).ok_or_else(full)
        });
        is_kept.await
    }
}
