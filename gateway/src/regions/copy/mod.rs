//! Copying between regions. The rules are the state machine's; this moves the bytes.
//!
//! ```text
//! a write ─► any region ─ Write ─► the home ─ commit ─ Await ─► each region that answers
//! a revocation ─► any region ─ commit ─ Await ─► each region that answers
//! each leader ─ Follow ─► the other regions ─ ReadBlob ─ commit
//! ```
//!
//! `Follow` alone makes the regions alike. `Await` only holds a caller until it has done so.

mod follow;
mod intake;
mod service;
mod write;

use mayfly_proto::net::MAX_FLEET_MESSAGE;
use mayfly_proto::regions::Page;
use mayfly_proto::regions::copying_client::CopyingClient;
use mayfly_scheduler::format::Copies;
use prost::Message;
use tonic::Status;

pub use self::follow::follow;
pub use self::service::service;
use super::Link;
use crate::Gateway;

fn page_of(copies: &Copies) -> Page {
    Page { copies: copies.encode_to_vec().into(), keys: Vec::new() }
}

fn copies_in(page: &Page) -> Result<Copies, Status> {
    Copies::decode(page.copies.clone())
        .map_err(|error| Status::invalid_argument(format!("can't read the copies: {error}")))
}

impl Gateway {
    async fn copying(&self, region: &str) -> Result<CopyingClient<Link>, Status> {
        let client = CopyingClient::new(self.regions.link(region).await?);
        Ok(client.max_decoding_message_size(MAX_FLEET_MESSAGE))
    }
}
