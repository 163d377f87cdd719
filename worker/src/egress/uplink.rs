//! The worker's own side of egress, which all of its VMs share: resolving, dialling, and what is closed.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV4};
use std::time::Duration;

use anyhow::{Result, ensure};
use hickory_resolver::config::{LookupIpStrategy, NameServerConfig, ResolverConfig};
use hickory_resolver::net::runtime::TokioRuntimeProvider;
use hickory_resolver::{TokioResolver, system_conf};
use mayfly_proto::egress::{Destination, closed_range};
use mayfly_proto::wire::Routing;
use parking_lot::Mutex;
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::fleet::Fleet;
use super::proxy::{DialFailure, Proxy};
use super::relay;
use super::tls::Tls;
use crate::folder::Folder;

const DIAL_LIMIT: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct EgressSettings {
    /// In place of the host's.
    pub resolver: Option<SocketAddr>,
    pub proxy: Option<Proxy>,
    /// The proxy is given names, and it must keep them from closed addresses itself.
    pub proxy_resolves: bool,
    /// In PEM, beside the system's, for checking the hosts that secrets go to.
    pub authorities: Vec<u8>,
}

pub struct Uplink {
    resolver: TokioResolver,
    proxy: Option<Proxy>,
    pub(super) proxy_resolves: bool,
    pub(super) tls: Tls,
    routing: Mutex<Routing>,
    pub fleet: Fleet,
}

impl Uplink {
    pub fn new(settings: EgressSettings, dir: &Folder) -> Result<Self> {
        let EgressSettings { resolver, proxy, proxy_resolves, authorities } = settings;
        ensure!(proxy.is_some() || !proxy_resolves, "--proxy-resolves needs --upstream-proxy");

        Ok(Self {
            resolver: new_resolver(resolver)?,
            fleet: Fleet::new(
                dir.join("fleet-hosts"),
                proxy.as_ref().map(|proxy| proxy.host.clone()),
            ),
            proxy,
            proxy_resolves,
            tls: Tls::new(&authorities)?,
            routing: Mutex::new(Routing::open()?),
        })
    }

    pub(super) async fn destination(&self, address: Ipv4Addr, port: Option<u16>) -> Destination {
        let is_ours = self.fleet.has(address.into()).await
            || self.routing.lock().is_local(address).unwrap_or(true);
        Destination {
            address,
            port,
            closed: if is_ours { Some(address.into()) } else { closed_range(address.into()) },
        }
    }

    /// Nothing, for a name that has no address.
    pub(super) async fn resolve(&self, name: &str) -> Result<Vec<Ipv4Addr>> {
        // The dot keeps the host's search domains out of it.
        match self.resolver.lookup_ip(format!("{name}.")).await {
            Ok(found) => Ok(found
                .iter()
                .filter_map(
                    |address| if let IpAddr::V4(address) = address { Some(address) } else { None },
                )
                .collect()),
            Err(error) if error.is_no_records_found() => Ok(Vec::new()),
            Err(error) => Err(error.into()),
        }
    }

    /// With a name, the proxy resolves that, and the address only stands in for it.
    pub(super) async fn dial(
        &self,
        to: SocketAddrV4,
        name: Option<&str>,
    ) -> Result<TcpStream, DialFailure> {
        let dial = async {
            let Some(proxy) = &self.proxy else { return Ok(TcpStream::connect(to).await?) };
            let target =
                name.map_or_else(|| to.to_string(), |name| format!("{name}:{}", to.port()));
            proxy.connect(&target).await
        };
        let stream = timeout(DIAL_LIMIT, dial).await.map_err(io::Error::from)??;
        stream.set_nodelay(true)?;
        relay::make_abrupt(&stream)?;
        Ok(stream)
    }
}

fn new_resolver(address: Option<SocketAddr>) -> Result<TokioResolver> {
    let only = |address: SocketAddr| {
        let mut server = NameServerConfig::udp_and_tcp(address.ip());
        server.connections.iter_mut().for_each(|connection| connection.port = address.port());
        (ResolverConfig::from_name_servers(vec![server]), Default::default())
    };
    // With no resolv.conf, the C library asks this host.
    let system = || {
        system_conf::read_system_conf().unwrap_or_else(|_| only((Ipv4Addr::LOCALHOST, 53).into()))
    };
    let (config, mut options) = address.map_or_else(system, only);
    options.ip_strategy = LookupIpStrategy::Ipv4Only;
    Ok(TokioResolver::builder_with_config(config, TokioRuntimeProvider::default())
        .with_options(options)
        .build()?)
}
