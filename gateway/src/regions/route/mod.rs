//! Sends a request on to the region that it is for, and chooses regions for new work.
//!
//! ```text
//! the id that it names ─► its header `mayfly-region` ─► the tenant's residency ─► here
//! ```
//!
//! A request that has crossed the link is served where it arrives, and its key is checked there.

mod choice;
mod earlier;
mod forward;
mod grpc;
mod rest;

use std::ops::ControlFlow;

use hyper::{HeaderMap, Request, Response};
use mayfly_proto::wish::{REGION_HEADER, region_named_by};
use mayfly_scheduler::state::State;
use tonic::Status;
use tonic::body::Body;

pub use self::choice::Promises;
pub use self::forward::{Arrival, unsent};
pub use self::rest::{REGION_PARAMETER, require_wished};
use crate::Gateway;
use crate::listener::is_grpc;
use crate::ports::Address;

/// The request, to be served here, or else its answer.
pub type Steered = ControlFlow<Response<Body>, Request<Body>>;

/// What a request that names no id has to do with its tenant's residency.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Bearing {
    /// Nothing: it is about the region itself, or about what all regions share.
    None,
    /// It goes where the tenant's work and blobs go.
    Follows,
    /// The same, and it may go nowhere else.
    Stores,
    Starts,
}

impl Gateway {
    pub fn has_to_steer(&self, headers: &HeaderMap) -> bool {
        headers.contains_key(REGION_HEADER) || self.scheduler.state().has_regions()
    }

    pub async fn steer(
        &self,
        request: Request<Body>,
        arrival: &Arrival,
        address: Option<&Address>,
    ) -> Steered {
        match address {
            None if is_grpc(request.headers()) => {
                let steered = self.steer_grpc(request, arrival).await;
                steered.unwrap_or_else(|status| Steered::Break(status.into_http()))
            }
            _ => self.steer_rest(request, arrival, address).await,
        }
    }

    async fn send_to(
        &self,
        region: &str,
        request: Request<Body>,
        arrival: &Arrival,
    ) -> Result<Steered, Status> {
        if region == self.scheduler.state().region() {
            return Ok(Steered::Continue(request));
        }
        self.forward(region, request, arrival).await.map(Steered::Break)
    }
}

fn is_member(state: &State, region: &str) -> bool {
    region == state.region() || state.other_regions().any(|other| other == region)
}

fn require_member(state: &State, region: &str) -> Result<(), Status> {
    if is_member(state, region) {
        return Ok(());
    }
    let all = state.region_names().join(", ");
    Err(Status::invalid_argument(format!("there is no region {region:.40?}; the fleet has {all}")))
}

/// An id of no known region is left for this one to refuse, in the words that its call has for that.
fn owner(state: &State, id: &str) -> String {
    let named = region_named_by(id);
    if is_member(state, named) { named } else { state.region() }.into()
}

fn pin(state: &State, headers: &HeaderMap) -> Result<Option<String>, Status> {
    let Some(name) = headers.get(REGION_HEADER) else { return Ok(None) };
    let name = String::from_utf8_lossy(name.as_bytes());
    require_member(state, &name).map(|()| Some(name.into()))
}

/// The regions in which a tenant's work may be, the home first.
fn allowed(state: &State, tenant: &str) -> Vec<String> {
    let (mut regions, residency) = (state.region_names(), state.residency(tenant));
    regions.retain(|region| residency.is_empty() || residency.contains(region));
    regions
}

fn outside_residency(state: &State, tenant: &str) -> Status {
    let residency = state.residency(tenant).join(", ");
    Status::permission_denied(format!("the tenant's residency keeps its work in {residency}"))
}

/// For a request that names no id. It never depends on what is up, so a repeat goes the same way.
fn usual_region(
    state: &State,
    tenant: &str,
    pinned: Option<String>,
    bearing: Bearing,
) -> Result<String, Status> {
    let allowed = allowed(state, tenant);
    let asked = pinned.clone().unwrap_or_else(|| state.region().into());
    match (bearing, pinned) {
        _ if allowed.contains(&asked) => Ok(asked),
        (Bearing::None, _) | (Bearing::Follows, Some(_)) => Ok(asked),
        (_, None) => allowed.into_iter().next().ok_or_else(|| outside_residency(state, tenant)),
        (_, Some(_)) => Err(outside_residency(state, tenant)),
    }
}

/// A copy can start only beside its snapshot.
fn not_beside_snapshot(region: &str) -> Status {
    Status::failed_precondition(format!("the snapshot is in {region}, so its copies start there"))
}
