//! The port for other regions, and who may do what there.

use std::convert::Infallible;
use std::net::IpAddr;
use std::sync::Arc;

use anyhow::Result;
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use mayfly_proto::regions::admission_server::AdmissionServer;
use mayfly_proto::{net, socket};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;
use tonic::Status;
use tonic::body::Body;
use tonic::service::Routes;
use tower::ServiceExt;

use super::link::MAX_HEAD_BYTES;
use super::neighbour::Neighbour;
use crate::Gateway;
use crate::listener::{Front, http};

const OWN_SERVICES: &str = "/mayfly.regions.v1.";
const JOIN_PATH: &str = "/mayfly.regions.v1.Admission/Join";
const MAX_JOIN_BYTES: usize = 8 << 10;
/// More end the link, and one client that quits may leave many that have only just been sent.
const MAX_ABANDONED_CALLS: usize = 100_000;

/// An extension of every request that has come from another region, and of no other.
#[derive(Clone)]
pub struct Peer {
    pub region: Arc<str>,
}

impl Peer {
    pub fn of<T>(request: &tonic::Request<T>) -> Result<&str, Status> {
        request.extensions().get::<Self>().map(|peer| &*peer.region).ok_or_else(not_a_member)
    }
}

fn not_a_member() -> Status {
    Status::permission_denied("this port serves only the schedulers of member regions")
}

struct Port {
    gateway: Gateway,
    front: Arc<Front>,
    services: Routes,
}

pub(super) async fn serve(gateway: Gateway, front: Arc<Front>, listener: TcpListener) {
    let port = Arc::new(Port { services: super::services(&gateway), gateway, front });
    while let Some((socket, peer)) = port.gateway.closing.accept(&listener).await {
        tokio::spawn(Arc::clone(&port).talk(socket, peer));
    }
}

impl Port {
    async fn talk(self: Arc<Self>, socket: TcpStream, from: IpAddr) -> Result<()> {
        let members = self.gateway.regions.review();
        // This region's own is there only because a verifier needs at least one.
        let own = self.gateway.scheduler.member();
        let own_authority = own.credentials().authority;
        let authorities = members.iter().map(|member| &*member.authority).chain([&*own_authority]);
        let handshake = socket::accept(own.transport.trusting(authorities)?.acceptor(), socket);
        let stream = timeout(net::HANDSHAKE_LIMIT, handshake).await??;

        let shown = stream.get_ref().1.peer_certificates().and_then(<[_]>::first);
        let caller = members
            .into_iter()
            .find(|member| shown.is_some_and(|shown| member.transport.is_scheduler(shown)));
        let (port, member, mut http) = (Arc::clone(&self), caller.clone(), http());
        if caller.is_some() {
            // All of a region's callers share this one connection.
            http.http2()
                .max_concurrent_streams(u32::MAX)
                .max_header_list_size(MAX_HEAD_BYTES)
                .max_pending_accept_reset_streams(MAX_ABANDONED_CALLS);
        }
        let route =
            service_fn(move |request| Arc::clone(&port).route(request, member.clone(), from));
        let connection = http.serve_connection_with_upgrades(TokioIo::new(stream), route);
        let served = self.gateway.closing.serve(connection);
        match caller {
            Some(member) => drop(member.removed.run_until_cancelled(served).await),
            None => timeout(net::HANDSHAKE_LIMIT, served).await?,
        }
        Ok(())
    }

    async fn route(
        self: Arc<Self>,
        mut request: Request<Incoming>,
        caller: Option<Arc<Neighbour>>,
        from: IpAddr,
    ) -> Result<Response<Body>, Infallible> {
        if request.uri().path() == JOIN_PATH {
            let admission = AdmissionServer::new(self.gateway.clone());
            return admission.max_decoding_message_size(MAX_JOIN_BYTES).oneshot(request).await;
        }
        let Some(caller) = caller.filter(|caller| caller.is_member()) else {
            return Ok(not_a_member().into_http());
        };
        request.extensions_mut().insert(Peer { region: Arc::clone(&caller.name) });
        if request.uri().path().starts_with(OWN_SERVICES) {
            return self.services.clone().oneshot(request).await;
        }
        Arc::clone(&self.front).route(request, from).await
    }
}
