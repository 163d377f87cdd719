//! Pulls an image on a tenant's word. It may connect only where a task of that tenant could.

use std::collections::HashSet;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use futures_util::future::BoxFuture;
use futures_util::{StreamExt, TryStreamExt, stream};
use mayfly_builder::{Delegated, Guard, Image, Login, Reference};
use mayfly_proto::egress::{Destination, Reach, Rules, closed_range, host_name};
use mayfly_proto::wire::Routing;
use mayfly_scheduler::format::Note;
use mayfly_scheduler::format::command::Op;
use parking_lot::Mutex;
use tokio::net::lookup_host;

use super::scratch::scratch;
use crate::Gateway;
use crate::auth::Caller;

/// Its layers pass through the scheduler's disk.
const MAX_PULL_BYTES: u64 = 16 << 30;
/// Each is a record in the audit log.
const MAX_HOSTS: usize = 64;
const LOOKUPS_AT_ONCE: usize = 16;

pub async fn pull(
    gateway: &Gateway,
    caller: &Caller,
    reference: &Reference,
    login: Option<Login>,
) -> Result<Image> {
    note(gateway, caller, "pull-image", reference.to_string()).await?;

    let hosts = gateway.scheduler.state().hosts().hosts;
    let lookups = stream::iter(hosts).map(|host| async move { resolve(&host).await });
    let nodes: Vec<_> = lookups.buffer_unordered(LOOKUPS_AT_ONCE).try_concat().await.map_err(|_| {
        anyhow!("the name of one of the fleet's nodes does not resolve, so its address can't be closed")
    })?;
    let (nodes, noted) = (nodes.into_iter().collect(), Mutex::default());
    let guard =
        Arc::new(Ceiling { gateway: gateway.clone(), caller: caller.clone(), nodes, noted });
    let image = Image::pull(reference, Delegated { guard, login }, scratch).await?;
    ensure!(
        image.size() <= MAX_PULL_BYTES,
        "a gateway pulls at most {MAX_PULL_BYTES} bytes; use `mayfly template build` for {reference}"
    );
    Ok(image)
}

async fn note(gateway: &Gateway, caller: &Caller, action: &str, detail: String) -> Result<()> {
    let (action, detail) = (action.into(), format!("{detail:.300}"));
    let note = Note { action, tenant: caller.tenant.clone(), detail, ..Note::default() };
    Ok(gateway.scheduler.propose(&caller.key, Op::Note(note)).await.map(drop)?)
}

/// Policies know only IPv4.
async fn resolve(host: &str) -> Result<Vec<Ipv4Addr>> {
    let found = lookup_host((host, 0)).await.with_context(|| format!("can't look up {host}"))?;
    let found = found.filter_map(|found| match found.ip() {
        IpAddr::V4(address) => Some(address),
        IpAddr::V6(_) => None,
    });
    Ok(found.collect())
}

struct Ceiling {
    gateway: Gateway,
    caller: Caller,
    nodes: HashSet<Ipv4Addr>,
    noted: Mutex<HashSet<(&'static str, String)>>,
}

impl Ceiling {
    /// What a task would have that asked for just this host. The grant is read anew each time.
    fn reach(&self, host: &str, port: u16) -> Result<Reach> {
        self.gateway.still_allowed(&self.caller)?;
        let ceiling = Rules::of(&self.gateway.egress_grant(&self.caller).allow);
        Ok(Reach { own: Rules::of(&[format!("{host}:{port}")]), ceiling })
    }

    fn destination(&self, address: Ipv4Addr, port: u16) -> Result<Destination> {
        let is_ours = self.nodes.contains(&address) || Routing::open()?.is_local(address)?;
        let closed = if is_ours { Some(address.into()) } else { closed_range(address.into()) };
        Ok(Destination { address, port: Some(port), closed })
    }

    async fn judge(&self, host: &str, port: u16) -> Result<Vec<Ipv4Addr>> {
        const REMEDY: &str = "an admin sets that with `mayfly tenant grant TENANT egress --allow`";
        let beyond = || {
            format!("{host}:{port} is beyond the ceiling of the tenant's `egress` grant; {REMEDY}")
        };
        let reach = self.reach(host, port)?;
        if let Ok(address) = host.parse() {
            ensure!(reach.by_address(self.destination(address, port)?), beyond());
            return Ok(vec![address]);
        }
        let name =
            host_name(host).with_context(|| format!("{host:.300} is no name or IPv4 address"))?;
        // A name that is not allowed is never looked up.
        ensure!(reach.ceiling.has_name(&name, Some(port)), beyond());
        let (found, mut open) = (resolve(&name).await?, Vec::new());
        ensure!(!found.is_empty(), "{name} has no IPv4 address");
        for address in found {
            open.extend(reach.by_name(&name, self.destination(address, port)?).then_some(address));
        }
        ensure!(
            !open.is_empty(),
            "{name} leads to a closed address, which the tenant's `egress` grant does not name; {REMEDY}"
        );
        Ok(open)
    }
}

impl Guard for Ceiling {
    fn admit<'a>(&'a self, host: &'a str, port: u16) -> BoxFuture<'a, Result<Vec<Ipv4Addr>>> {
        Box::pin(async move {
            let (verdict, target) = (self.judge(host, port).await, format!("{host:.253}:{port}"));
            let action = if verdict.is_ok() { "pull-from" } else { "pull-refused" };
            let is_new = {
                let mut noted = self.noted.lock();
                let is_new = noted.insert((action, target.clone()));
                ensure!(noted.len() <= MAX_HOSTS, "a pull uses at most {MAX_HOSTS} hosts");
                is_new
            };
            if is_new {
                note(&self.gateway, &self.caller, action, target).await?;
            }
            verdict
        })
    }
}
