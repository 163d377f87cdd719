//! Carries a request over the link and its answer back, holding neither.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use http_body_util::{BodyStream, StreamBody};
use hyper::body::{Body as _, Frame, Incoming};
use hyper::client::conn::http1;
use hyper::header::{HOST, HeaderMap, HeaderValue};
use hyper::http::uri::Authority;
use hyper::{Method, Request, Response, StatusCode, Uri, Version, upgrade};
use hyper_util::rt::TokioIo;
use mayfly_proto::wish::UNSENT_HEADER;
use tokio::time::{Instant, sleep};
use tonic::Status;
use tonic::body::Body;

use crate::Gateway;
use crate::listener::is_grpc;
use crate::ports::{hops, join};
use crate::regions::Peer;

/// The path of all that is forwarded. With a path of the caller's choosing, the link's certificate
/// would take it into the services that only regions may call.
const PATH: &str = "/forwarded";
/// `PEER DOMAIN URL`, as the first gateway saw them.
const ARRIVAL_HEADER: &str = "mayfly-arrival";
/// A connection of its own has no pings, so it is given up once its region has been away for this long.
const ABSENCE_LIMIT: Duration = Duration::from_secs(10);
const ABSENCE_CHECK: Duration = Duration::from_secs(1);

/// How a request came to the first gateway that it met.
pub struct Arrival {
    pub peer: IpAddr,
    pub scheme: &'static str,
    pub authority: Authority,
    pub domain: Arc<str>,
    pub is_forwarded: bool,
}

impl Arrival {
    /// Gives a forwarded request its own URL again.
    pub fn of(
        request: &mut Request<Body>,
        peer: IpAddr,
        scheme: &'static str,
        domain: &Arc<str>,
    ) -> Self {
        let is_forwarded = request.extensions().get::<Peer>().is_some();
        if is_forwarded && let Some(first) = Self::restore(request) {
            return first;
        }
        let in_header = || request.headers().get(HOST)?.as_bytes().try_into().ok();
        let authority = request.uri().authority().cloned().or_else(in_header);
        let authority = authority.unwrap_or(Authority::from_static("localhost"));
        Self { peer, scheme, authority, domain: Arc::clone(domain), is_forwarded }
    }

    fn restore(request: &mut Request<Body>) -> Option<Self> {
        let header = request.headers_mut().remove(ARRIVAL_HEADER)?;
        let mut words = str::from_utf8(header.as_bytes()).ok()?.splitn(3, ' ');
        let (peer, domain) = (words.next()?.parse().ok()?, words.next()?.into());
        let url: Uri = words.next()?.parse().ok()?;
        let scheme = if url.scheme_str()? == "https" { "https" } else { "http" };
        let authority = url.authority()?.clone();
        *request.uri_mut() = url;
        Some(Self { peer, scheme, authority, domain, is_forwarded: true })
    }

    fn wrap(&self, request: &mut Request<Body>) -> Result<(), Status> {
        let Self { peer, scheme, authority, domain, .. } = self;
        let target = request.uri().path_and_query().map(|target| target.as_str());
        let target = target.filter(|target| target.starts_with('/'));
        let header = target.filter(|_| request.method() != Method::CONNECT).and_then(|target| {
            HeaderValue::try_from(format!("{peer} {domain} {scheme}://{authority}{target}")).ok()
        });
        let header = header.ok_or_else(|| Status::invalid_argument("the request has no path"))?;
        request.headers_mut().insert(ARRIVAL_HEADER, header);
        request.headers_mut().remove(HOST);
        *request.uri_mut() = Uri::from_static(PATH);
        Ok(())
    }
}

/// Tells a client that this attempt has changed nothing.
pub fn unsent(mut status: Status) -> Status {
    status.metadata_mut().insert(UNSENT_HEADER, 1.into());
    status
}

fn cut(region: &str) -> Status {
    Status::unavailable(format!("the link to the region {region} broke"))
}

/// A gRPC caller resumes after UNAVAILABLE, which a reset stream would not give it.
fn ending_with_status(body: Incoming, region: String) -> Body {
    if body.is_end_stream() {
        return Body::empty();
    }
    Body::new(StreamBody::new(BodyStream::new(body).map(move |frame| {
        frame.or_else(|_| {
            let mut trailers = HeaderMap::new();
            cut(&region).add_header(&mut trailers).map(|()| Frame::trailers(trailers))
        })
    })))
}

impl Gateway {
    pub(super) async fn forward(
        &self,
        region: &str,
        mut request: Request<Body>,
        arrival: &Arrival,
    ) -> Result<Response<Body>, Status> {
        let is_grpc = is_grpc(request.headers());
        // This goes first, since a caller may name any header as its connection's own.
        let protocol = hops::strip(request.headers_mut()).filter(|protocol| protocol != "h2c");
        arrival.wrap(&mut request)?;
        if let Some(protocol) = protocol {
            return self.forward_upgrade(region, request, protocol).await;
        }
        let link = self.regions.link(region).await.map_err(unsent)?;
        *request.version_mut() = Version::HTTP_2;
        request.extensions_mut().clear();
        let mut response = link.send(request).await?;
        *response.version_mut() = Version::HTTP_11;
        Ok(response.map(|body| match is_grpc {
            true => ending_with_status(body, region.into()),
            false => Body::new(body),
        }))
    }

    /// A WebSocket takes over its connection, so it gets one to itself.
    async fn forward_upgrade(
        &self,
        region: &str,
        mut request: Request<Body>,
        protocol: HeaderValue,
    ) -> Result<Response<Body>, Status> {
        let socket = self.regions.dial(region).await.map_err(unsent)?;
        let handshake = http1::handshake(TokioIo::new(socket)).await;
        let (mut sender, connection) = handshake.map_err(|_| cut(region))?;
        tokio::spawn(self.clone().while_present(region.into(), connection.with_upgrades()));
        hops::upgrade_to(request.headers_mut(), protocol);
        let caller = upgrade::on(&mut request);
        let mut response = sender.send_request(request).await.map_err(|_| cut(region))?;
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            let both = join(caller, upgrade::on(&mut response));
            tokio::spawn(self.clone().while_present(region.into(), both));
        } else {
            hops::strip(response.headers_mut());
        }
        Ok(response.map(Body::new))
    }

    async fn while_present(self, region: String, work: impl Future) {
        let absence = async {
            let mut seen = Instant::now();
            while seen.elapsed() < ABSENCE_LIMIT {
                sleep(ABSENCE_CHECK).await;
                if self.regions.presence(&region).reachable {
                    seen = Instant::now();
                }
            }
        };
        tokio::select! {
            _ = work => {}
            () = absence => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_crosses_under_one_path_and_only_the_link_is_believed() {
        let (peer, domain) = ("192.0.2.1".parse().unwrap(), "fleet.test".into());
        let request = Request::get("/mayfly.regions.v1.Neighbour/Greet?a=b")
            .header(HOST, "80-s1-eu.fleet.test:7070")
            .header(ARRIVAL_HEADER, "192.0.2.9 other.test http://other.test/");
        let mut request = request.body(Body::empty()).unwrap();
        let first = Arrival::of(&mut request, peer, "https", &domain);
        assert_eq!((first.peer, first.is_forwarded), (peer, false));
        first.wrap(&mut request).unwrap();
        assert_eq!(request.uri(), PATH);

        let second = Arrival::restore(&mut request).unwrap();
        assert_eq!((second.peer, second.scheme, second.domain), (peer, "https", domain));
        let url = "https://80-s1-eu.fleet.test:7070/mayfly.regions.v1.Neighbour/Greet?a=b";
        assert_eq!((request.uri().to_string().as_str(), request.headers().len()), (url, 0));
    }
}
