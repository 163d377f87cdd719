//! What a member region may ask of this one, beside copies and the public API.

use std::time::Duration;

use mayfly_proto::id::RegionName;
use mayfly_proto::limits::{Invalid, MAX_NAME_BYTES, require};
use mayfly_proto::membership::Transport;
use mayfly_proto::regions::neighbour_server::Neighbour;
use mayfly_proto::regions::{Directory, Errand, Greeting, Outcome, Region};
use mayfly_scheduler::Scheduler;
use mayfly_scheduler::format::command::Op;
use mayfly_scheduler::format::region_change::Change;
use mayfly_scheduler::format::{RegionChange, RegionNews};
use tokio::time::timeout;
use tonic::{Request, Response, Status};

use super::Peer;
use crate::Gateway;

/// A greeting must be answered even with no quorum. The next one brings the same news.
const LEARNING_LIMIT: Duration = Duration::from_secs(1);
/// One for each scheduler.
const MAX_ADDRESSES: usize = 9;

pub(super) fn op(change: Change) -> Op {
    Op::ChangeRegions(RegionChange { change: Some(change) })
}

pub(super) fn check(region: &Region) -> Result<(), Invalid> {
    region.name.parse::<RegionName>()?;
    let is_plain = |address: &String| {
        address.len() <= MAX_NAME_BYTES && address.bytes().all(|byte| byte.is_ascii_graphic())
    };
    require(
        region.addresses.len() <= MAX_ADDRESSES && region.addresses.iter().all(is_plain),
        || format!("a region has at most {MAX_ADDRESSES} addresses, each as HOST:PORT"),
    )?;
    require(Transport::new(&region.authority).is_ok(), || "the region's CA is damaged".into())
}

pub(super) async fn learn(scheduler: &Scheduler, from: &str, told: &Directory) {
    let directory = scheduler.state().news_of_regions(from, told);
    if directory.as_ref().is_some_and(|news| news.regions.iter().all(|one| check(one).is_ok())) {
        let news = op(Change::Learn(RegionNews { from: from.into(), directory }));
        drop(timeout(LEARNING_LIMIT, scheduler.propose("", news)).await);
    }
}

#[tonic::async_trait]
impl Neighbour for Gateway {
    async fn greet(&self, request: Request<Directory>) -> Result<Response<Greeting>, Status> {
        learn(&self.scheduler, Peer::of(&request)?, request.get_ref()).await;
        let directory = Some(self.scheduler.state().directory());
        Ok(Response::new(Greeting { directory, load: Some(self.regions.own_load()) }))
    }

    async fn visit(&self, request: Request<Errand>) -> Result<Response<Outcome>, Status> {
        if Peer::of(&request)? != self.scheduler.state().home() {
            return Err(Status::permission_denied("only the home leads a rollout across regions"));
        }
        self.run_errand(request.into_inner()).await.map(Response::new)
    }
}
