//! Puts a host's secrets into a request, and takes them out of its response.

use std::sync::Arc;

use futures_util::stream;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::header::{self, HeaderName, HeaderValue};
use hyper::{Request, Response, StatusCode};
use mayfly_proto::egress::Rules;
use mayfly_proto::types::sighting::Kind;
use mayfly_proto::types::{Sighting, Tripwire};
use tonic::Code;

use super::{Body, Mediator, Refusal};
use crate::egress::blank::Blanker;
use crate::egress::vault::Opened;

/// With these a server would echo a secret in pieces, or read another method or path than was checked.
const REMOVED: [&str; 8] = [
    "if-range",
    "range",
    "te",
    "x-http-method",
    "x-http-method-override",
    "x-method-override",
    "x-original-url",
    "x-rewrite-url",
];

/// All that are bound to one host. A server may echo one in answer to a request that did not carry it.
pub struct Secrets(Vec<Arc<Opened>>);

impl Secrets {
    pub async fn open(mediator: &Mediator, name: &str) -> Result<Option<Self>, Refusal> {
        let (gate, port, mut all) = (&mediator.flow.gate, mediator.flow.port, Vec::new());
        let policy = gate.policy();
        for secret in policy.secrets_for(name, port) {
            match gate.vault.open(secret, name, &gate.witness).await {
                Ok(opened) => all.extend(
                    Rules::of(&opened.secret.hosts).has_name(name, Some(port)).then_some(opened),
                ),
                // It has just been deleted or bound elsewhere, and the policy is about to follow.
                Err(status) if status.code() == Code::NotFound => {}
                Err(status) => {
                    let reason =
                        format!("the secret {} can't be opened: {}", secret.name, status.message());
                    gate.witness.blame_fleet(&reason);
                    return Err(Refusal::bad_gateway(reason));
                }
            }
        }
        Ok((!all.is_empty()).then_some(Self(all)))
    }

    pub fn add_to(&self, request: &mut Request<Incoming>, mediator: &Mediator) {
        let (method, uri, headers) =
            (request.method().clone(), request.uri().clone(), request.headers_mut());
        REMOVED.iter().for_each(|name| drop(headers.remove(*name)));
        headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        let applies = |opened: &&Arc<Opened>| {
            mediator.tls.is_some() && opened.secret.applies_to(method.as_str(), uri.path())
        };
        for Opened { secret, credential, .. } in self.0.iter().filter(applies).map(Arc::as_ref) {
            let mut recorded = mediator.recorded.lock();
            let sighting = || Sighting {
                target: format!(
                    "{}:{}",
                    mediator.tls.as_deref().unwrap_or_default(),
                    mediator.flow.port
                ),
                detail: secret.name.clone(),
                ..mediator.flow.sighting(Kind::Secret)
            };
            if !recorded.contains(&secret.name) && mediator.flow.gate.witness.note(sighting()) {
                recorded.push(secret.name.clone());
            }
            if let (Ok(name), true) =
                (secret.header.parse::<HeaderName>(), recorded.contains(&secret.name))
            {
                headers.insert(name, credential.clone());
            }
        }
    }

    pub fn take_out_of(
        &self,
        response: Response<Incoming>,
        mediator: &Mediator,
    ) -> Result<Response<Body>, Refusal> {
        let (head, body) = response.into_parts();
        let is_only = |name, coding: &str| {
            head.headers
                .get_all(name)
                .iter()
                .all(|value: &HeaderValue| value.as_bytes().eq_ignore_ascii_case(coding.as_bytes()))
        };
        if !is_only(header::CONTENT_ENCODING, "identity")
            || !is_only(header::TRANSFER_ENCODING, "chunked")
        {
            let reason = "the server compressed a response, which could hide a secret".into();
            return Err(mediator.deny(StatusCode::BAD_GATEWAY, Tripwire::None, reason));
        }
        let spellings = || self.0.iter().flat_map(|opened| &opened.spellings);
        let blanker = Blanker::new(spellings());
        let is_in = |name: &HeaderName| {
            spellings().any(|spelling| {
                name.as_str().contains(&String::from_utf8_lossy(spelling).to_lowercase())
            })
        };
        // A new response, so that the server's reason phrase stays behind too.
        let mut response = Response::builder().status(head.status);
        for (name, value) in
            head.headers.iter().filter(|(name, _)| **name != header::ACCEPT_RANGES && !is_in(name))
        {
            response = response.header(name, blanker.blank(value.as_bytes()));
        }
        // Trailers are dropped.
        let frames = stream::try_unfold(Some((body, blanker)), async |state| {
            let Some((mut body, mut blanker)) = state else { return Ok(None) };
            Ok(Some(
                match body.frame().await.transpose()?.and_then(|frame| frame.into_data().ok()) {
                    Some(data) => (Frame::data(blanker.push(&data).into()), Some((body, blanker))),
                    None => (Frame::data(blanker.finish().into()), None),
                },
            ))
        });
        response.body(StreamBody::new(frames).boxed_unsync()).map_err(Refusal::bad_gateway)
    }
}
