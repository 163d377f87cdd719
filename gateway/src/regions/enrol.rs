//! What a scheduler does about regions each time it starts. Any of it may have been done before.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use mayfly_proto::fleet::Token;
use mayfly_proto::id::RegionName;
use mayfly_proto::membership::Transport;
use mayfly_proto::regions::JoinRequest;
use mayfly_proto::regions::admission_client::AdmissionClient;
use mayfly_scheduler::Scheduler;
use mayfly_scheduler::format::RegionAddress;
use mayfly_scheduler::format::region_change::Change;
use tokio::time::sleep;
use tonic::Status;

use super::Link;
use super::greeting::op;
use super::neighbour::patiently;
use crate::calls::may_be_the_link;

const RETRY_PAUSE: Duration = Duration::from_millis(100);
const JOIN_PATIENCE: Duration = Duration::from_secs(30);

/// Checks the region's name, and logs this scheduler's address if it has changed.
pub(super) async fn advertise(
    scheduler: &Scheduler,
    name: Option<RegionName>,
    address: String,
) -> Result<()> {
    let own = scheduler.member().credentials();
    let known = || scheduler.state().records.schedulers.get(&own.name).cloned();
    // A scheduler that has just joined has no state until it has caught up.
    while known().is_none() {
        sleep(RETRY_PAUSE).await;
    }
    let region = scheduler.state().region().to_owned();
    ensure!(
        name.is_none_or(|name| name.as_str() == region),
        "this region is called {region}, and a region can't be renamed; change or drop --region"
    );
    while scheduler.barrier().await.is_err() {
        sleep(RETRY_PAUSE).await;
    }
    let change =
        RegionAddress { scheduler: own.name.clone(), address, authority: own.authority.clone() };
    while known().is_some_and(|known| known.region_address != change.address)
        && scheduler.propose("", op(Change::Advertise(change.clone()))).await.is_err()
    {
        sleep(RETRY_PAUSE).await;
    }
    Ok(())
}

/// Has the home list this region. One that it has listed before needs no token for that.
pub(super) async fn join(scheduler: &Scheduler, token: Option<&str>) -> Result<()> {
    let token = token.map(Token::from_text).transpose()?.filter(Token::founds_region);
    let (own, home, is_admitted) = {
        let state = scheduler.state();
        if state.is_home() {
            ensure!(token.is_none(), "a further region is founded in an empty folder");
            return Ok(());
        }
        let own = state.records.regions.get(state.region()).cloned();
        (own, state.listed_region(state.home())?.clone(), state.is_admitted())
    };
    if is_admitted && token.is_none() {
        return Ok(());
    }
    let (secret, addresses) = match token {
        Some(token) => {
            ensure!(
                token.authority == home.authority,
                "the token is from another home than the one that this region was founded for"
            );
            (token.secret, token.addresses)
        }
        None => (String::new(), home.addresses),
    };
    let region = Some(own.context("a region's first scheduler needs --region-listen")?);
    let (transport, request) = (Transport::new(&home.authority)?, JoinRequest { secret, region });
    let asking = async move {
        let began = Instant::now();
        for address in addresses.iter().cycle() {
            let Err(refusal) = ask(&transport, &home.name, address, request.clone()).await else {
                break;
            };
            ensure!(
                may_be_the_link(&refusal) && began.elapsed() < JOIN_PATIENCE,
                "can't join the home through {address}: {}",
                refusal.message()
            );
            sleep(RETRY_PAUSE).await;
        }
        Ok(())
    };
    if !is_admitted {
        return asking.await;
    }
    // The home may have been restored from a backup that lacks this region. A member must start
    // whether or not the home is there.
    tokio::spawn(async { asking.await.inspect_err(|error| tracing::warn!("{error:#}")) });
    Ok(())
}

async fn ask(
    transport: &Transport,
    home: &str,
    address: &str,
    request: JoinRequest,
) -> Result<(), Status> {
    let asked = patiently(async {
        let link = Link::over(transport.connect(address).await?, &home.into(), address).await?;
        Ok(AdmissionClient::new(link).join(request).await)
    });
    asked.await.map_err(|error| Status::unavailable(format!("{error:#}")))?.map(drop)
}
