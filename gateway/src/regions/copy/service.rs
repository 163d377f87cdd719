//! What other regions ask of this one.

use std::time::Duration;

use bytes::Bytes;
use futures_util::stream::BoxStream;
use mayfly_proto::net::MAX_FLEET_MESSAGE;
use mayfly_proto::public::Scope;
use mayfly_proto::regions::copying_server::{Copying, CopyingServer};
use mayfly_proto::regions::write_request::Write;
use mayfly_proto::regions::{BlobOf, FollowRequest, Page, WriteRequest};
use mayfly_proto::types::{BlobPiece, Empty, Template};
use mayfly_scheduler::format::{Copies, Cursor};
use mayfly_scheduler::state::{LEDGER, State};
use tokio::time::timeout;
use tonic::{Request, Response, Status};

use super::{copies_in, page_of};
use crate::Gateway;
use crate::auth::Caller;
use crate::regions::Peer;

pub const POLL: Duration = Duration::from_secs(5);

type Answer<T> = Result<Response<T>, Status>;

pub struct Copier(Gateway);

pub fn service(gateway: Gateway) -> CopyingServer<Copier> {
    CopyingServer::new(Copier(gateway)).max_decoding_message_size(MAX_FLEET_MESSAGE)
}

impl Copier {
    /// Looks again whenever a shared item changes.
    async fn until<T>(&self, look: impl Fn(&State) -> Option<T>) -> Result<T, Status> {
        let mut watch = self.0.scheduler.watch(LEDGER);
        loop {
            if let Some(found) = look(&self.0.scheduler.state()) {
                return Ok(found);
            }
            watch.changed().await?;
        }
    }

    fn page(&self, copies: &Copies, held_keys: &[Bytes]) -> Response<Page> {
        Response::new(Page { keys: self.0.scheduler.keys_beyond(held_keys), ..page_of(copies) })
    }

    async fn carry_out(&self, from: &str, caller: &Caller, write: Write) -> Result<(), Status> {
        let gateway = &self.0;
        let digests = match &write {
            Write::PutTemplate(put) => put.template.iter().flat_map(Template::blobs).collect(),
            Write::AddPackage(new) => new.bundle.iter().flat_map(|one| &one.blobs).collect(),
            _ => Vec::new(),
        };
        let lacked = gateway.lacked_blobs(&caller.tenant, digests);
        gateway.fetch_blobs(from, &caller.key, &caller.tenant, lacked).await?;
        match write {
            Write::Change(change) => gateway.administer(caller, change).await,
            Write::SetSecret(request) => gateway.set_secret(caller, request).await,
            Write::PutTemplate(request) => gateway.put_template(caller, request).await.map(drop),
            Write::DeleteTemplate(name) => gateway.delete_template(caller, name).await,
            Write::AddPackage(package) => gateway.add_package(caller, package).await,
            Write::RemovePackage(version) => gateway.remove_package(caller, version).await,
        }
    }
}

#[tonic::async_trait]
impl Copying for Copier {
    type ReadBlobStream = BoxStream<'static, Result<BlobPiece, Status>>;

    async fn follow(&self, request: Request<FollowRequest>) -> Answer<Page> {
        Peer::of(&request)?;
        let request = request.into_inner();
        let after = Cursor { epoch: request.epoch, serial: request.serial };
        let lane = request.lane.try_into().map_err(|_| Status::unimplemented("no such lane"))?;
        let copies = timeout(POLL, self.until(|state| state.offer(lane, after))).await;
        Ok(self.page(&copies.unwrap_or_else(|_| Ok(Copies::default()))?, &request.held_keys))
    }

    async fn r#await(&self, request: Request<Page>) -> Answer<Empty> {
        Peer::of(&request)?;
        let Copies { items, .. } = copies_in(request.get_ref())?;
        let has_all = |state: &State| !items.iter().any(|shared| state.is_news(shared));
        self.until(|state| has_all(state).then_some(Response::new(Empty {}))).await
    }

    async fn write(&self, request: Request<WriteRequest>) -> Answer<Page> {
        let from = Peer::of(&request)?.to_owned();
        let WriteRequest { key, known, held_keys, write, item } = request.into_inner();
        let write = write.ok_or(Status::unimplemented("upgrade the home region to do this"))?;
        if !self.0.scheduler.state().is_home() {
            return Err(Status::failed_precondition("this region is not the home"));
        }
        let scope = match write {
            Write::Change(_) | Write::AddPackage(_) | Write::RemovePackage(_) => Scope::Admin,
            Write::SetSecret(_) | Write::PutTemplate(_) | Write::DeleteTemplate(_) => Scope::Run,
        };
        let (caller, item) = (self.0.reader_by(&key, scope).await?, item.parse()?);
        self.0.take_in(&from, known.unwrap_or_default()).await?;
        self.carry_out(&from, &caller, write).await?;
        let copies = self.0.scheduler.state().offer_item(&item);
        Ok(self.page(&copies, &held_keys))
    }

    async fn read_blob(&self, request: Request<BlobOf>) -> Answer<Self::ReadBlobStream> {
        Peer::of(&request)?;
        let BlobOf { tenant, digest } = request.get_ref();
        self.0.scheduler.get_blob(tenant, digest).await.map(Response::new)
    }
}
