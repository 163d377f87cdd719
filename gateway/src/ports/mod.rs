//! Sandboxes' ports: TCP through the API, and HTTP by the name `PORT-ID.DOMAIN`.
//!
//! ```text
//! take our credentials out ─► grant a pass ─► a kept tunnel, or a new one ─► confine the answer
//! ```

mod access;
mod credentials;
mod hops;
mod tunnel;
mod upstream;

use std::net::IpAddr;

use hyper::body::{Body as _, Incoming};
use hyper::header::{
    ALT_SVC, HOST, HeaderValue, LOCATION, SET_COOKIE, TRANSFER_ENCODING, WWW_AUTHENTICATE,
};
use hyper::http::uri::Authority;
use hyper::upgrade::{self, OnUpgrade};
use hyper::{Method, Request, Response, StatusCode, Version};
use hyper_util::rt::TokioIo;
use mayfly_proto::flow::MAX_CHUNK;
use mayfly_proto::id::SandboxId;
use mayfly_proto::unix_ms;
use tokio::io::copy_bidirectional_with_sizes;
use tonic::body::Body;
use tonic::{Code, Status};

use crate::Gateway;
use crate::listener::plain;
use access::{Pass, Token};
use credentials::Credentials;
use upstream::Upstream;

pub struct Ports {
    gateway: Gateway,
    upstream: Upstream,
    is_tls: bool,
}

#[derive(Debug, PartialEq)]
pub struct Address {
    id: SandboxId,
    port: u16,
    /// With the gateway's own port, if the caller wrote that.
    host: String,
}

impl Address {
    fn parse(authority: &Authority, domain: &str) -> Option<Self> {
        let name = authority.host().to_ascii_lowercase();
        let (port, id) = name.strip_suffix(domain)?.strip_suffix('.')?.split_once('-')?;
        // One spelling for each port, since each name is an origin of its own.
        let port = port.parse().ok().filter(|_| !port.starts_with(['0', '+']))?;
        let host = authority.port_u16().map_or(name.clone(), |own| format!("{name}:{own}"));
        Some(Self { id: id.parse().ok()?, port, host })
    }
}

impl Ports {
    pub fn new(gateway: Gateway, is_tls: bool) -> Self {
        Self { upstream: Upstream::new(gateway.clone()), gateway, is_tls }
    }

    pub fn address_of(&self, request: &Request<Incoming>) -> Option<Address> {
        let in_header = || request.headers().get(HOST)?.as_bytes().try_into().ok();
        Address::parse(
            &request.uri().authority().cloned().or_else(in_header)?,
            &self.gateway.domain,
        )
    }

    pub async fn serve(
        &self,
        address: Address,
        request: Request<Incoming>,
        peer: IpAddr,
    ) -> Response<Body> {
        self.answer(address, request, peer).await.unwrap_or_else(|status| match status.code() {
            Code::NotFound | Code::Unauthenticated | Code::PermissionDenied => {
                let advice =
                    "there is no such port, or it takes a token; `mayfly sandbox url` prints one";
                let mut refusal = plain(StatusCode::UNAUTHORIZED, advice);
                refusal
                    .headers_mut()
                    .insert(WWW_AUTHENTICATE, HeaderValue::from_static("Mayfly-Token"));
                refusal
            }
            Code::InvalidArgument => plain(StatusCode::BAD_REQUEST, status.message()),
            Code::Unavailable | Code::ResourceExhausted => {
                plain(StatusCode::SERVICE_UNAVAILABLE, status.message())
            }
            _ => plain(StatusCode::BAD_GATEWAY, status.message()),
        })
    }

    async fn answer(
        &self,
        Address { id, port, host }: Address,
        mut request: Request<Incoming>,
        peer: IpAddr,
    ) -> Result<Response<Body>, Status> {
        let scheme = if self.is_tls { "https" } else { "http" };
        let target = request.uri().path_and_query().filter(|_| request.method() != Method::CONNECT);
        let mut target =
            target.ok_or(Status::invalid_argument("the request has no path"))?.to_string();
        let origin = format!("{scheme}://{host}");
        let shown = Credentials::take(request.headers_mut(), &mut target, &origin);
        self.gateway.scheduler.barrier().await?;
        let (pass, cookie) = {
            let (state, id) = (self.gateway.scheduler.state(), id.as_str());
            let is_good = |token: &&String| {
                Token::check(&state.records.secret, id, port, token, unix_ms()).is_some()
            };
            let cookie = shown.query.as_ref().filter(is_good);
            (
                Pass::grant(&state, id, port, &shown),
                cookie.map(|token| credentials::cookie(token, self.is_tls)),
            )
        };
        let pass = pass.ok_or(Status::unauthenticated(""))?;
        let opens_a_page = request.method() == Method::GET
            && request.headers().get("sec-fetch-dest").is_some_and(|kind| kind == "document");
        let mut response = if cookie.is_some() && opens_a_page {
            // Left in the address bar, the token could be read by the guest's scripts.
            let location = format!("{origin}{target}").try_into();
            let mut redirect = plain(StatusCode::SEE_OTHER, "the token is now in a cookie");
            redirect.headers_mut().extend(location.map(|location| (LOCATION, location)));
            redirect
        } else {
            let asked = hops::strip(request.headers_mut());
            hops::forward(request.headers_mut(), scheme, &host, peer);
            // HTTP/2 would carry requests that the gateway never sees.
            self.relay(&pass, &target, request, asked.filter(|protocol| protocol != "h2c")).await?
        };
        if let Some(cookie) = cookie {
            response.headers_mut().append(SET_COOKIE, cookie);
        }
        Ok(response)
    }

    async fn relay(
        &self,
        pass: &Pass,
        target: &str,
        mut request: Request<Incoming>,
        asked: Option<HeaderValue>,
    ) -> Result<Response<Body>, Status> {
        let caller = asked.map(|protocol| {
            hops::upgrade_to(request.headers_mut(), protocol);
            upgrade::on(&mut request)
        });
        if !request.body().is_end_stream() && request.body().size_hint().exact().is_none() {
            request.headers_mut().insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
        }
        *request.version_mut() = Version::HTTP_11;
        let mut response = self.upstream.send(pass, target, request.map(Body::new)).await?;
        let granted = hops::strip(response.headers_mut());
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            let (caller, protocol) = caller.zip(granted).ok_or_else(|| {
                Status::aborted(format!("port {} switched protocols unasked", pass.port))
            })?;
            hops::upgrade_to(response.headers_mut(), protocol);
            tokio::spawn(join(caller, upgrade::on(&mut response)));
        }
        credentials::confine_cookies(response.headers_mut());
        // Where the gateway is served is not for a guest to say.
        response.headers_mut().remove(ALT_SVC);
        *response.version_mut() = Version::HTTP_11;
        Ok(response.map(Body::new))
    }
}

async fn join(caller: OnUpgrade, guest: OnUpgrade) {
    if let Ok((caller, guest)) = tokio::try_join!(caller, guest) {
        let (mut caller, mut guest) = (TokioIo::new(caller), TokioIo::new(guest));
        drop(copy_bidirectional_with_sizes(&mut caller, &mut guest, MAX_CHUNK, MAX_CHUNK).await);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_port_and_an_id_under_the_domain_are_an_address() {
        let parse = |host| Address::parse(&Authority::from_static(host), "fleet.test");
        let host = "80-b1-2.fleet.test:7070".into();
        assert_eq!(
            parse("80-B1-2.Fleet.test:7070"),
            Some(Address { id: "b1-2".parse().unwrap(), port: 80, host })
        );
        for host in [
            "fleet.test",
            "api-1.fleet.test",
            "80-s1.a.fleet.test",
            "80-s1fleet.test",
            "080-s1.fleet.test",
            "65536-s1.fleet.test",
            "80-.fleet.test",
        ] {
            assert_eq!(parse(host), None, "{host}");
        }
    }
}
