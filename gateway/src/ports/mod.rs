//! Sandboxes' ports: TCP through the API, and HTTP by the name `PORT-ID.DOMAIN` or E2B's headers.
//!
//! ```text
//! take our credentials out ─► grant a pass ─► a kept tunnel, or a new one ─► confine the answer
//! ```

mod access;
mod additions;
mod address;
mod credentials;
pub mod hops;
mod refusal;
mod tunnel;
mod upstream;

use hyper::body::Body as _;
use hyper::header::{ALT_SVC, HeaderValue, LOCATION, SET_COOKIE, TRANSFER_ENCODING, VARY};
use hyper::upgrade::{self, OnUpgrade};
use hyper::{Method, Request, Response, StatusCode, Version};
use hyper_util::rt::TokioIo;
use mayfly_proto::flow::MAX_CHUNK;
use mayfly_proto::unix_ms;
use tokio::io::copy_bidirectional_with_sizes;
use tonic::Status;
use tonic::body::Body;

use crate::listener::plain;
use crate::regions::route::Arrival;
use crate::{Gateway, e2b};
use access::Pass;
pub use access::Token;
pub use address::{Address, with_own_port};
pub use credentials::Credentials;
use upstream::Upstream;

pub struct Ports {
    gateway: Gateway,
    upstream: Upstream,
}

impl Ports {
    pub fn new(gateway: Gateway) -> Self {
        Self { upstream: Upstream::new(gateway.clone()), gateway }
    }

    pub async fn serve(
        &self,
        address: Address,
        request: Request<Body>,
        arrival: &Arrival,
    ) -> Response<Body> {
        let is_from_e2b = credentials::are_e2b(request.headers());
        let mut response = self.answer(&address, request, arrival).await.unwrap_or_else(|status| {
            refusal::explain(&self.gateway.scheduler.state(), &address, is_from_e2b, &status)
        });
        if is_from_e2b {
            // A cache must not take a guest's page for the API's own, whose URL it may share.
            response.headers_mut().append(VARY, HeaderValue::from_static(e2b::ID_HEADER));
            response.headers_mut().append(VARY, HeaderValue::from_static(e2b::PORT_HEADER));
        }
        response
    }

    async fn answer(
        &self,
        address: &Address,
        mut request: Request<Body>,
        &Arrival { peer, scheme, .. }: &Arrival,
    ) -> Result<Response<Body>, Status> {
        let &Address { ref id, port, ref host } = address;
        let target = request.uri().path_and_query().filter(|_| request.method() != Method::CONNECT);
        let mut target =
            target.ok_or(Status::invalid_argument("the request has no path"))?.to_string();
        let origin = format!("{scheme}://{host}");
        let shown = Credentials::take(request.headers_mut(), &mut target, &origin);
        self.gateway.scheduler.barrier().await?;
        let (pass, cookie, additions) = {
            let (state, id) = (self.gateway.scheduler.state(), id.as_str());
            let is_good = |token: &&String| {
                Token::check(&state.records.secret, id, port, token, unix_ms()).is_some()
            };
            let cookie = shown.query.as_ref().filter(is_good);
            let pass = Pass::grant(&state, id, port, &target, &shown);
            let single = state.records.singles.get(id);
            (
                pass.ok_or(Status::unauthenticated(""))?,
                cookie.map(|token| credentials::cookie(token, scheme == "https")),
                single.map(|one| additions::headers(one, address, &target)).unwrap_or_default(),
            )
        };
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
            hops::forward(request.headers_mut(), scheme, host, peer);
            request.headers_mut().extend(additions);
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
        mut request: Request<Body>,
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
        let mut response = self.upstream.send(pass, target, request).await?;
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

pub async fn join(caller: OnUpgrade, guest: OnUpgrade) {
    if let Ok((caller, guest)) = tokio::try_join!(caller, guest) {
        let (mut caller, mut guest) = (TokioIo::new(caller), TokioIo::new(guest));
        drop(copy_bidirectional_with_sizes(&mut caller, &mut guest, MAX_CHUNK, MAX_CHUNK).await);
    }
}
