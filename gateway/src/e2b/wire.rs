//! Bodies, queries and times, as E2B's REST API has them. A refusal is in the form that its SDKs read.

use axum::extract::{FromRequest, FromRequestParts, Request};
use axum::http::Uri;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use jiff::Timestamp;
use mayfly_proto::limits::Invalid;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::error::Error;

/// A request's body has at most 2 MiB, which is axum's limit. An empty one stands for `{}`.
pub struct Json<T>(pub T);

impl<T: DeserializeOwned, S: Send + Sync> FromRequest<S> for Json<T> {
    type Rejection = Error;

    async fn from_request(request: Request, state: &S) -> Result<Self, Error> {
        let body = Bytes::from_request(request, state).await?;
        let text = if body.is_empty() { b"{}" } else { &body[..] };
        let parsed =
            serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_slice(text));
        Ok(Self(parsed.map_err(|flaw| {
            Invalid(format!("can't use the request's body: {:.500}", flaw.to_string()))
        })?))
    }
}

impl<T: Serialize> IntoResponse for Json<T> {
    fn into_response(self) -> Response {
        axum::Json(self.0).into_response()
    }
}

pub fn query<T: DeserializeOwned>(uri: &Uri) -> Result<T, Invalid> {
    let parsed = axum::extract::Query::try_from_uri(uri).map(|query| query.0);
    parsed.map_err(|flaw| Invalid(format!("{:.500}", flaw.body_text())))
}

pub struct Query<T>(pub T);

impl<T: DeserializeOwned, S: Sync> FromRequestParts<S> for Query<T> {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Error> {
        Ok(Self(query(&parts.uri)?))
    }
}

/// With the header that leads to the next, if there is one.
pub type Page<V> = (Option<[(&'static str, String); 1]>, Json<Vec<V>>);

pub fn page<V>(items: Vec<V>, next_token: Option<String>) -> Page<V> {
    (next_token.map(|token| [("x-next-token", token)]), Json(items))
}

pub fn show_time(unix_ms: u64) -> String {
    let time = i64::try_from(unix_ms).ok().and_then(|ms| Timestamp::from_millisecond(ms).ok());
    format!("{:.3}", time.unwrap_or(Timestamp::MAX))
}
