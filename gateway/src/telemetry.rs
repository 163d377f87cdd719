//! The gateway's part of a task's trace, and its metrics.

use std::convert::Infallible;
use std::sync::LazyLock;
use std::time::SystemTime;

use hyper::{Request, Response};
use mayfly_telemetry::metrics::{self, Counter, KeyValue, gauges, open_counter};
use mayfly_telemetry::trace::{self, Trace};
use tokio::runtime::Handle;
use tonic::Code;

use crate::Gateway;
use crate::auth::Caller;

static CALLS: LazyLock<Counter<u64>> =
    LazyLock::new(|| open_counter("mayfly.api.calls", "Calls that this gateway has answered"));

pub fn watch_regions(gateway: Gateway) {
    let runtime = Handle::current();
    gauges(
        "mayfly.region.reachable",
        "Whether this scheduler reaches a region",
        "peer",
        move || {
            // Asking after a new region starts its link, and an exporter's thread is in no runtime.
            let _runtime = runtime.enter();
            let names = gateway.scheduler.state().region_names();
            let series = |name: String| {
                let is_reachable = gateway.regions.presence(&name).reachable;
                (name, is_reachable.into())
            };
            Some(names.into_iter().map(series).collect())
        },
    );
}

fn count(api: &'static str, method: String, code: String) {
    let labels =
        [KeyValue::new("api", api), KeyValue::new("method", method), KeyValue::new("code", code)];
    CALLS.add(1, &labels);
}

/// A stream that fails after it has begun counts as `Ok`.
pub async fn count_grpc<In, Out, F>(
    request: Request<In>,
    serve: impl FnOnce(Request<In>) -> F,
) -> Result<Response<Out>, Infallible>
where
    F: Future<Output = Result<Response<Out>, Infallible>>,
{
    let uri = metrics::are_enabled().then(|| request.uri().clone());
    let Ok(response) = serve(request).await;
    if let Some(uri) = uri {
        let status = response.headers().get("grpc-status");
        let code = status.map_or(Code::Ok, |status| Code::from_bytes(status.as_bytes()));
        // Any path that is not the contract's gets this code, so callers can't invent labels.
        let method = uri.path().rsplit('/').next().filter(|_| code != Code::Unimplemented);
        count("grpc", method.unwrap_or("unknown").into(), format!("{code:?}"));
    }
    Ok(response)
}

/// E2B's paths hold ids, so its calls are told apart only by their status.
pub fn count_e2b<Out>(response: &Response<Out>) {
    if metrics::are_enabled() {
        count("e2b", "any".into(), response.status().as_str().into());
    }
}

/// A request for new tasks or sandboxes. It holds no times if there is no collector.
pub struct Admission(Option<SystemTime>);

impl Admission {
    pub fn begin() -> Self {
        Self(trace::is_enabled().then(SystemTime::now))
    }

    /// Waits for `commit`, which is what admits the jobs. One that is refused has no trace.
    pub async fn commit<T, E, F: Future<Output = Result<T, E>>>(
        self,
        caller: &Caller,
        ids: impl IntoIterator<Item = impl AsRef<str>>,
        commit: impl FnOnce() -> F,
    ) -> Result<T, E> {
        let times = self.0.map(|began| (began, SystemTime::now()));
        let answer = commit().await?;
        if let Some((began, proposed)) = times {
            let now = SystemTime::now();
            for id in ids {
                let Some(trace) = Trace::of(id.as_ref()) else { continue };
                let span = trace.under_root("gateway", began).serving(&caller.traceparent);
                span.child("commit", proposed).end_at(now);
                span.with("mayfly.id", id.as_ref().to_owned()).end_at(now);
            }
        }
        Ok(answer)
    }
}
