//! Reading the rest of a request that was answered early, as when an upload is refused.
//!
//! Dropping it would reset the stream or the connection, and some clients, curl among them, then
//! report the reset in place of the answer.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::Request;
use hyper::body::{Body as HttpBody, Frame, SizeHint};
use hyper::header::EXPECT;
use tokio::time::timeout;
use tonic::Status;
use tonic::body::Body;

const LIMIT: Duration = Duration::from_secs(5);

pub fn lingering(request: Request<Body>) -> Request<Body> {
    // Reading would invite a body that the caller is holding back.
    if request.headers().contains_key(EXPECT) {
        return request;
    }
    request.map(|body| Body::new(Lingering(body)))
}

struct Lingering(Body);

impl HttpBody for Lingering {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        Pin::new(&mut self.0).poll_frame(context)
    }

    fn is_end_stream(&self) -> bool {
        self.0.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.0.size_hint()
    }
}

impl Drop for Lingering {
    fn drop(&mut self) {
        let mut rest = std::mem::take(&mut self.0);
        if !rest.is_end_stream() {
            tokio::spawn(timeout(
                LIMIT,
                async move { while let Some(Ok(_)) = rest.frame().await {} },
            ));
        }
    }
}
