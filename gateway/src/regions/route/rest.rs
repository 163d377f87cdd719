//! Which region a request to a port, or to one of E2B's APIs, is for.

use std::collections::BTreeMap;

use axum::extract::{FromRequest, Query};
use axum::http::{Method, Uri};
use axum::response::IntoResponse;
use bytes::Bytes;
use http_body_util::Full;
use hyper::Request;
use mayfly_proto::limits::Invalid;
use mayfly_proto::public::{ChoiceRequest, Scope, Wish};
use mayfly_proto::wish::{REGION_HEADER, UNSENT_HEADER};
use mayfly_scheduler::state::State;
use percent_encoding::percent_decode_str;
use tonic::Status;
use tonic::body::Body;

use super::{
    Arrival, Bearing, Steered, not_beside_snapshot, owner, pin, require_member, usual_region,
};
use crate::Gateway;
use crate::auth::Caller;
use crate::e2b::auth::api_key;
use crate::e2b::error::Error;
use crate::e2b::{Basis, GUEST_PORT, OnceOnly, Outline, snapshot_id};
use crate::linger::lingering;
use crate::listener::plain;
use crate::ports::Address;

/// In the metadata of E2B's create, and in the URL of an upload, which comes with no key.
pub const REGION_PARAMETER: &str = "mayfly_region";

/// What a path of E2B's API is about.
#[derive(Debug, PartialEq)]
enum Subject {
    Create,
    Id(String),
    /// Of a template or a snapshot.
    Deletion(String),
    Upload,
    Other(Bearing),
}

fn subject(method: &Method, path: &str) -> Subject {
    let path = ["/v2", "/v3"].iter().find_map(|version| path.strip_prefix(version)).unwrap_or(path);
    let decoded = |word| percent_decode_str(word).decode_utf8_lossy();
    match Vec::from_iter(path.split('/').skip(1).take(4))[..] {
        ["sandboxes"] if method == Method::POST => Subject::Create,
        ["sandboxes", id, ..] if id != "metrics" => Subject::Id(decoded(id).into()),
        ["templates", _, "files", _] if method == Method::PUT => Subject::Upload,
        ["templates", name] if method == Method::DELETE && name != "tags" => {
            Subject::Deletion(decoded(name).into())
        }
        ["templates", ..] if method != Method::GET => Subject::Other(Bearing::Stores),
        ["templates", _, "files", _] => Subject::Other(Bearing::Stores),
        ["sandboxes" | "snapshots" | "templates", ..] => Subject::Other(Bearing::Follows),
        _ => Subject::Other(Bearing::None),
    }
}

fn parameter(uri: &Uri, name: &str) -> Option<String> {
    Query::<BTreeMap<String, String>>::try_from_uri(uri).ok()?.remove(name)
}

fn wish_in(metadata: &BTreeMap<String, String>) -> Result<Option<Wish>, Invalid> {
    let wish = metadata.get(REGION_PARAMETER).map(|text| text.parse()).transpose();
    wish.map_err(|flaw| Invalid(format!("can't use the metadata `{REGION_PARAMETER}`: {flaw}")))
}

/// A fleet with one region steers nothing, and must still not ignore a wish for another.
pub fn require_wished(state: &State, metadata: &BTreeMap<String, String>) -> Result<(), Status> {
    let regions = wish_in(metadata)?.unwrap_or_default().regions;
    regions.iter().try_for_each(|region| require_member(state, region))
}

impl Gateway {
    pub(super) async fn steer_rest(
        &self,
        request: Request<Body>,
        arrival: &Arrival,
        address: Option<&Address>,
    ) -> Steered {
        let steered = match address {
            // Only the sandbox's own region can check its tokens. Nothing is held meanwhile.
            Some(address) => {
                let region = owner(&self.scheduler.state(), address.id.as_str());
                self.send_to(&region, lingering(request), arrival).await.map_err(Error::from)
            }
            None => self.steer_api(lingering(request), arrival).await,
        };
        steered.unwrap_or_else(|error| {
            Steered::Break(match address {
                Some(address) if address.port != GUEST_PORT => plain(error.status, &error.message),
                _ => error.into_response().map(Body::new),
            })
        })
    }

    async fn steer_api(&self, request: Request<Body>, arrival: &Arrival) -> Result<Steered, Error> {
        let (subject, headers) =
            (subject(request.method(), request.uri().path()), request.headers());
        if subject == Subject::Upload
            && let Some(region) = parameter(request.uri(), REGION_PARAMETER)
        {
            require_member(&self.scheduler.state(), &region)?;
            return Ok(self.send_to(&region, request, arrival).await?);
        }
        let is_unpinned =
            subject == Subject::Other(Bearing::None) && !headers.contains_key(REGION_HEADER);
        if is_unpinned || api_key(headers).is_err() {
            return Ok(Steered::Continue(request));
        }
        let caller = self.e2b_writer(headers, Scope::Read).await?;
        let pinned = pin(&self.scheduler.state(), headers)?;
        let region = match subject {
            Subject::Create => return self.steer_create(&caller, pinned, request, arrival).await,
            Subject::Id(id) => owner(&self.scheduler.state(), &id),
            Subject::Deletion(name) => {
                let state = self.scheduler.state();
                match snapshot_id(&state, &caller, &name) {
                    Some(id) => owner(&state, id),
                    None => usual_region(&state, &caller.tenant, pinned, Bearing::Follows)?,
                }
            }
            Subject::Upload => return Ok(Steered::Continue(request)),
            Subject::Other(bearing) => match parameter(request.uri(), "sandboxID") {
                Some(id) => owner(&self.scheduler.state(), &id),
                None => usual_region(&self.scheduler.state(), &caller.tenant, pinned, bearing)?,
            },
        };
        Ok(self.send_to(&region, request, arrival).await?)
    }

    /// The request is sent to one region, once. Whatever comes of that is its answer.
    async fn steer_create(
        &self,
        caller: &Caller,
        pinned: Option<String>,
        request: Request<Body>,
        arrival: &Arrival,
    ) -> Result<Steered, Error> {
        let (head, body) = request.into_parts();
        let body = Bytes::from_request(Request::new(axum::body::Body::new(body)), &()).await?;
        let outline = Outline::of(self, caller, &head.headers, &body);
        let in_header = || pinned.map(|region| Wish { regions: vec![region], spill: false });
        let wish = wish_in(&outline.metadata)?.or_else(in_header).unwrap_or_default();
        let region = match outline.basis {
            Basis::Snapshot(id) => {
                let region = owner(&self.scheduler.state(), &id);
                if !wish.allows(&region) {
                    return Err(not_beside_snapshot(&region).into());
                }
                region
            }
            Basis::Template(spec) => {
                let request = ChoiceRequest {
                    wish: Some(wish),
                    shapes: vec![*spec],
                    lasting_key: outline.has_key,
                    ..ChoiceRequest::default()
                };
                self.choose_region(caller, &Default::default(), request).await?
            }
        };
        let mut request = Request::from_parts(head, Body::new(Full::new(body)));
        // A repeat that has a key goes to the same region.
        if outline.has_key {
            return Ok(self.send_to(&region, request, arrival).await?);
        }
        request.extensions_mut().insert(OnceOnly);
        let answer = match self.send_to(&region, request, arrival).await {
            Ok(Steered::Break(answer)) => answer,
            Err(status) if !status.metadata().contains_key(UNSENT_HEADER) => {
                Error::from(status).into_response().map(Body::new)
            }
            here_or_unsent => return Ok(here_or_unsent?),
        };
        Ok(Steered::Break(OnceOnly.mark(answer)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_says_what_decides_its_region() {
        for (method, path, expected) in [
            (Method::POST, "/v2/sandboxes", Subject::Create),
            (Method::GET, "/v2/sandboxes", Subject::Other(Bearing::Follows)),
            (Method::POST, "/v2/sandboxes/s1-eu/connect", Subject::Id("s1-eu".into())),
            (Method::DELETE, "/templates/v1-eu%3Aa", Subject::Deletion("v1-eu:a".into())),
            (Method::PUT, "/templates/a/files/0f", Subject::Upload),
            (Method::GET, "/readyz", Subject::Other(Bearing::None)),
        ] {
            assert_eq!(subject(&method, path), expected, "{path}");
        }
    }
}
