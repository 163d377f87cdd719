//! Inviting, admitting, listing and removing regions.

use std::sync::atomic::Ordering;

use futures_util::future::join_all;
use mayfly_proto::fleet::Token;
use mayfly_proto::id::{self, RegionName};
use mayfly_proto::limits::JOIN_TOKEN_MS;
use mayfly_proto::public::mayfly_client::MayflyClient;
use mayfly_proto::public::{JoinToken, RegionInfo, RegionRequest, RegionTokenRequest, Scope};
use mayfly_proto::regions::admission_server::Admission;
use mayfly_proto::regions::{JoinRequest, Load};
use mayfly_proto::types::Empty;
use mayfly_proto::{saturate, unix_ms};
use mayfly_scheduler::format::RegionToken;
use mayfly_scheduler::format::region_change::Change;
use tonic::metadata::MetadataMap;
use tonic::{Request, Response, Status};

use super::greeting::{check, op};
use super::{Link, Presence};
use crate::Gateway;
use crate::admin::check_token_secret;
use crate::auth::Caller;

impl Gateway {
    /// The home's public API, with this call's key. `None` at the home.
    pub async fn home_for(
        &self,
        metadata: &MetadataMap,
    ) -> Result<Option<MayflyClient<Link>>, Status> {
        self.holder_for("", metadata).await
    }

    /// The same for the region that an id is from.
    pub async fn holder_for(
        &self,
        id: &str,
        metadata: &MetadataMap,
    ) -> Result<Option<MayflyClient<Link>>, Status> {
        let holder = id::region_of(id).unwrap_or(self.scheduler.state().home()).to_owned();
        if holder == self.scheduler.state().region() {
            return Ok(None);
        }
        Ok(Some(self.regions.link(&holder).await?.for_caller(metadata)))
    }

    pub async fn create_region_token(
        &self,
        caller: &Caller,
        request: Request<RegionTokenRequest>,
    ) -> Result<Response<JoinToken>, Status> {
        if !self.regions.is_advertised.load(Ordering::Acquire) {
            return Err(Status::unavailable("this scheduler is still starting"));
        }
        if let Some(mut home) = self.home_for(request.metadata()).await? {
            return home.create_region_token(request.into_inner()).await;
        }
        let RegionTokenRequest { name: region, secret, lifetime_ms } = request.into_inner();
        region.parse::<RegionName>()?;
        check_token_secret(&secret)?;
        let token = RegionToken {
            digest: id::digest(&secret),
            region: region.clone(),
            expires_unix_ms: unix_ms() + JOIN_TOKEN_MS.resolve(lifetime_ms)?,
            key: caller.key.clone(),
        };
        self.scheduler.propose(&caller.key, op(Change::AddToken(token))).await?;
        let state = self.scheduler.state();
        let home = state.listed_region(state.home())?.clone();
        let (authority, addresses) = (home.authority, home.addresses);
        let token = Token { authority, addresses, secret, region, home: home.name }.to_text();
        Ok(Response::new(JoinToken { token }))
    }

    /// Returns once the regions that can be reached have been told.
    pub async fn remove_region(
        &self,
        caller: &Caller,
        request: Request<RegionRequest>,
    ) -> Result<Response<Empty>, Status> {
        let name = request.get_ref().name.parse::<RegionName>()?.to_string();
        if !self.scheduler.state().is_home() && name == self.scheduler.state().region() {
            // The answer could not come back.
            return Err(Status::failed_precondition(format!(
                "{name} can't remove itself; ask at another region's URL"
            )));
        }
        if let Some(mut home) = self.home_for(request.metadata()).await? {
            return home.remove_region(request.into_inner()).await;
        }
        self.scheduler.propose(&caller.key, op(Change::Remove(name))).await?;
        let others = self.regions.review();
        let told = others.iter().map(async |other| other.greet(&other.link().await?).await);
        let _the_rest_hear_when_they_are_back = join_all(told).await;
        Ok(Response::new(Empty {}))
    }

    pub fn list_regions(&self, caller: &Caller) -> Vec<RegionInfo> {
        let names = self.scheduler.state().region_names();
        let describe = |name: String| {
            let Presence { reachable, load, round_trip, trouble } = self.regions.presence(&name);
            let Load { has_leader, workers, free, queued, .. } = load;
            let state = self.scheduler.state();
            let listed = state.records.regions.get(&name);
            let for_all = RegionInfo {
                is_home: name == state.home(),
                is_local: name == state.region(),
                reachable,
                has_leader,
                round_trip_us: saturate(round_trip.as_micros()),
                name,
                ..RegionInfo::default()
            };
            if caller.scope != Scope::Admin {
                return for_all;
            }
            let addresses = listed.map(|listed| listed.addresses.clone()).unwrap_or_default();
            RegionInfo { addresses, trouble, workers, free, queued, ..for_all }
        };
        names.into_iter().map(describe).collect()
    }
}

#[tonic::async_trait]
impl Admission for Gateway {
    async fn join(&self, request: Request<JoinRequest>) -> Result<Response<Empty>, Status> {
        let JoinRequest { secret, region } = request.into_inner();
        let (secret, region) = (id::digest(secret), region.unwrap_or_default());
        check(&region)?;
        // Anyone can call this, so nothing is logged for a caller who has no token.
        let is_new = self.scheduler.check(|state| match state.is_member(&region) {
            true => Ok(false),
            false => state.region_token(&secret, unix_ms()).map(|_| true),
        });
        if is_new.await? {
            let request = JoinRequest { secret, region: Some(region) };
            self.scheduler.propose("", op(Change::Admit(request))).await?;
        }
        Ok(Response::new(Empty {}))
    }
}
