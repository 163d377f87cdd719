//! HTTP/2 settings for every hop between hosts.

use std::io;
use std::net::{SocketAddr, UdpSocket};
use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::net::{TcpListener, TcpSocket};
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Endpoint, Error, Server};

/// A report after an outage, or a Raft entry that holds one.
pub const MAX_FLEET_MESSAGE: usize = 64 << 20;

pub const HANDSHAKE_LIMIT: Duration = Duration::from_secs(10);

pub const PING_INTERVAL: Duration = Duration::from_secs(5);
pub const PING_TIMEOUT: Duration = Duration::from_secs(20);
pub const STREAM_WINDOW: u32 = 1 << 20;
/// Room for a batch of chunks. Each frame is a write and a wakeup, and HTTP/2's own limit is 16 KiB.
pub const MAX_FRAME: u32 = 320 << 10;
/// The largest that HTTP/2 allows, so that stalled streams can't hold up the others.
pub const CONNECTION_WINDOW: u32 = (1 << 31) - 1;

pub fn endpoint(url: String) -> Result<Endpoint, Error> {
    Ok(Endpoint::from_shared(url)?
        .connect_timeout(Duration::from_secs(5))
        .http2_keep_alive_interval(PING_INTERVAL)
        .keep_alive_timeout(PING_TIMEOUT)
        .max_frame_size(MAX_FRAME)
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW))
}

pub fn server() -> Server {
    Server::builder()
        .http2_keepalive_interval(Some(PING_INTERVAL))
        .http2_keepalive_timeout(Some(PING_TIMEOUT))
        .max_frame_size(MAX_FRAME)
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
}

/// Connections with Nagle's algorithm off, which would add 40 ms to small messages.
pub fn incoming(listener: impl Into<TcpIncoming>) -> TcpIncoming {
    listener.into().with_nodelay(Some(true))
}

/// The address at which `peer` can reach a listener, which may be bound to every interface.
pub fn reachable_address(mut bound: SocketAddr, peer: Option<&str>) -> io::Result<String> {
    if bound.ip().is_unspecified() {
        let peer =
            peer.ok_or(io::Error::other("say with --advertise where other nodes reach this one"))?;
        // This asks the routing table, and sends nothing.
        let probe = UdpSocket::bind((bound.ip(), 0))?;
        probe.connect(peer)?;
        bound.set_ip(probe.local_addr()?.ip());
    }
    Ok(bound.to_string())
}

/// With room for a whole fleet to connect at once.
pub fn listen(address: SocketAddr) -> anyhow::Result<TcpListener> {
    let listen = || {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.listen(4096)
    };
    anyhow::Context::with_context(listen(), || format!("can't listen on {address}"))
}

/// The usual soft limit is too low for a daemon's connections.
pub fn allow_many_files() -> io::Result<()> {
    let maximum = getrlimit(Resource::Nofile).maximum;
    Ok(setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?)
}
