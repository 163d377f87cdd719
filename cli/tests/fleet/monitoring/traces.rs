//! One fleet of three schedulers, as an OTLP collector and a scraper see it.

use mayfly_gateway::e2b_key;
use mayfly_proto::public::mayfly_client::MayflyClient;
use mayfly_proto::public::{NewTask, SubmitTaskRequest};
use mayfly_proto::types::Command;
use opentelemetry_proto::tonic::metrics::v1::metric::Data;
use opentelemetry_proto::tonic::metrics::v1::number_data_point::Value as Number;
use opentelemetry_proto::tonic::trace::v1::Span;
use opentelemetry_proto::tonic::trace::v1::status::StatusCode;
use rustix::process::Signal;
use serde_json::Value;

use super::collector::{Collector, attribute};
use super::{LISTEN, fetch, get, samples, total};
use crate::harness::{Cluster, Sandbox, User, eventually, scripts};

const SCHEDULERS: &[&str] = &["s1", "s2", "s3"];
const PRIVATE: &str = "tenants-own-words";
const CALLERS_SPAN: &str = "b7ad6b7169203331";
const OFTEN: [(&str, &str); 2] =
    [("OTEL_BSP_SCHEDULE_DELAY", "100"), ("OTEL_METRIC_EXPORT_INTERVAL", "500")];
const ONE_TRY: &str = "attempt attempt/guest attempt/pool attempt/teardown";
const ADMITTED: &str = "gateway gateway/commit placement";

/// Each span as its path below the root, in order. `None` until every parent has arrived.
fn shape(trace: &[(String, Span)]) -> Option<String> {
    fn path(trace: &[(String, Span)], span: &Span) -> Option<String> {
        let (_, parent) = trace.iter().find(|(_, one)| one.span_id == span.parent_span_id)?;
        Some(match parent.parent_span_id.is_empty() {
            true => span.name.clone(),
            false => format!("{}/{}", path(trace, parent)?, span.name),
        })
    }
    let name = |(_, span): &(String, Span)| match span.parent_span_id.is_empty() {
        true => Some(format!("<{}>", span.name)),
        false => path(trace, span),
    };
    let mut paths = trace.iter().map(name).collect::<Option<Vec<_>>>()?;
    paths.sort();
    Some(paths.join(" "))
}

/// One attribute of each span of a name, from the earliest on.
fn told(trace: &[(String, Span)], name: &str, key: &str) -> Vec<String> {
    let mut spans = Vec::from_iter(trace.iter().filter(|(_, span)| span.name == name));
    spans.sort_by_key(|(_, span)| span.start_time_unix_nano);
    let tell = |(node, span): &(String, Span)| match key {
        "node" => node.clone(),
        _ => attribute(&span.attributes, key),
    };
    spans.into_iter().map(tell).collect()
}

fn named<'a>(trace: &'a [(String, Span)], name: &str) -> &'a Span {
    &trace.iter().find(|(_, span)| span.name == name).unwrap().1
}

#[track_caller]
fn await_trace(collector: &Collector, id: &str, expected: &str) -> Vec<(String, Span)> {
    let count = expected.split(' ').count();
    eventually(&format!("{id} has all of {expected}"), || collector.trace(id).len() >= count);
    let trace = collector.trace(id);
    assert_eq!(shape(&trace).as_deref(), Some(expected), "{trace:#?}");
    trace
}

/// It is told of the collector only by the standard variables.
fn add_worker(cluster: &mut Cluster, name: &str, pool: &str, collector: &Collector) {
    let join = cluster.join("worker");
    let worker = cluster.worker(name, 2, &format!("{join} {LISTEN} --trace-ratio 1"));
    worker.words = worker.words.replace("--pool 0", pool);
    worker.env.extend(OFTEN.map(|(name, value)| (name, value.into())));
    worker.env.push(("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url.clone()));
    worker.env.push(("OTEL_EXPORTER_OTLP_HEADERS", "x-team=sandboxes".into()));
    cluster.bring_up(name);
    cluster.await_state(name, "ready");
}

fn submit_with_traceparent(user: &User) -> String {
    let command = Some(Command { argv: vec!["false".into()], ..Command::default() });
    let task = Some(NewTask { command, ..NewTask::default() });
    let mut request = tonic::Request::new(SubmitTaskRequest { task, inputs: None });
    let parent = format!("00-0af7651916cd43dd8448eb211c80319c-{CALLERS_SPAN}-01");
    request.metadata_mut().insert("traceparent", parent.parse().unwrap());
    request.metadata_mut().insert("authorization", format!("Bearer {}", user.key).parse().unwrap());
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let channel = mayfly_proto::net::endpoint(user.urls.clone()).unwrap().connect_lazy();
        MayflyClient::new(channel).submit_task(request).await.unwrap().into_inner().id
    })
}

fn create_as_e2b(user: &User) -> Sandbox {
    let key = format!("x-api-key: {}", e2b_key(&user.key));
    let options = ["--header", &key, "--json", r#"{"templateID": "base", "timeout": 600}"#];
    let (status, body) = fetch(&format!("{}/sandboxes", user.urls), &options);
    assert_eq!(status, 201, "{body}");
    Sandbox::of(user, serde_json::from_str::<Value>(&body).unwrap()["sandboxID"].as_str().unwrap())
}

#[test]
fn each_kind_of_work_leaves_one_whole_trace_and_is_counted_once() {
    let collector = Collector::start();
    let options = format!("{LISTEN} --otlp-endpoint {} --trace-ratio 1", collector.url);
    let mut cluster = Cluster::start(3, &options);
    add_worker(&mut cluster, "w1", "--pool 1", &collector);
    eventually("a VM is warm", || total(&mut cluster, &["w1"], "mayfly_pool_ready") == 1.0);
    let at_s2 = cluster.through(&["s2"]);

    let run = at_s2.mayfly(&format!("run --json --env NOTE={PRIVATE}"));
    let script = format!("echo {PRIVATE}; getent hosts {PRIVATE}.example; true");
    let result = run.script(&script).finish().expect(0).json();
    let streamed = result["id"].as_str().unwrap();
    let submitted = submit_with_traceparent(&at_s2);
    cluster.grant("default", "root");
    let sandbox = create_as_e2b(&at_s2);
    sandbox.exec("", "exit 3").finish().expect(3);
    sandbox.kill().ok();

    let batch = at_s2.submit("", scripts(1, "sleep 600"));
    let handed_out =
        |cluster: &mut Cluster, worker| total(cluster, &[worker], "mayfly_pool_requests");
    eventually("the batch's task has a VM", || handed_out(&mut cluster, "w1") == 4.0);
    add_worker(&mut cluster, "w2", "--pool 0", &collector);
    let task = format!("<task> {ONE_TRY} {ADMITTED}");
    let trace = await_trace(&collector, streamed, &task);
    let [gateway, commit, attempt, pool, guest, teardown] =
        ["gateway", "commit", "attempt", "pool", "guest", "teardown"]
            .map(|name| named(&trace, name));
    let times = [
        gateway.start_time_unix_nano,
        commit.start_time_unix_nano,
        pool.start_time_unix_nano,
        guest.start_time_unix_nano,
        teardown.start_time_unix_nano,
        attempt.end_time_unix_nano,
    ];
    assert!(times.is_sorted(), "{times:?}");
    assert!(guest.start_time_unix_nano < guest.end_time_unix_nano);
    assert_eq!(told(&trace, "gateway", "node"), ["s2"]);
    assert_eq!(told(&trace, "guest", "node"), ["w1"]);
    assert_eq!(told(&trace, "pool", "mayfly.pool"), ["hit"]);
    assert_eq!(told(&trace, "task", "mayfly.id"), [streamed]);

    let trace = await_trace(&collector, &submitted, &task);
    assert_eq!(hex::encode(&named(&trace, "gateway").links[0].span_id), CALLERS_SPAN);
    assert_eq!(told(&trace, "task", "process.exit.code"), ["1"]);
    let with_command = ONE_TRY.replace("attempt ", "attempt attempt/command ");
    let trace =
        await_trace(&collector, &sandbox.id, &format!("<sandbox> {with_command} {ADMITTED}"));
    assert_eq!(told(&trace, "command", "process.exit.code"), ["3"]);

    assert!(total(&mut cluster, &["w1"], "mayfly_egress_denied_total") > 0.0);

    // The collector has the numbers that a scrape gives.
    eventually("the collector has the worker's count", || {
        let metric = collector.metrics("w1").remove("mayfly.pool.requests");
        let Some(Data::Sum(sum)) = metric.and_then(|metric| metric.data) else { return false };
        let count = |value| if let Some(Number::AsInt(count)) = value { count } else { 0 };
        sum.data_points.iter().map(|point| count(point.value)).sum::<i64>() == 4
    });

    // Killed, the worker sends no more of the first attempt.
    let retried = format!("{batch}-0");
    eventually("its pool's span is in", || {
        told(&collector.trace(&retried), "pool", "node") == ["w1"]
    });
    cluster.node("w1").stop(Signal::KILL);
    cluster.mayfly("node remove w1").ok();
    eventually("it has a VM again", || handed_out(&mut cluster, "w2") == 1.0);
    cluster.mayfly(&format!("batch cancel {batch}")).ok();
    let twice = "attempt attempt attempt/guest attempt/pool attempt/pool attempt/teardown";
    let trace = await_trace(&collector, &retried, &format!("<task> {twice} {ADMITTED} placement"));
    assert_eq!(told(&trace, "attempt", "mayfly.outcome"), ["infra_error", "cancelled"]);
    assert_eq!(told(&trace, "attempt", "mayfly.worker"), ["w1", "w2"]);
    assert_eq!(told(&trace, "pool", "mayfly.pool")[1], "miss");
    let is_error = |span: &Span| span.status.as_ref().unwrap().code() == StatusCode::Error;
    assert_eq!(trace.iter().filter(|(_, span)| is_error(span)).count(), 1);

    for (series, expected) in [
        ("mayfly_tasks_total", 3.0),
        (r#"mayfly_tasks_total{outcome="failed"}"#, 1.0),
        ("mayfly_sandboxes_total", 1.0),
        ("mayfly_attempts_total", 5.0),
        ("mayfly_queue_wait_seconds_count", 4.0),
        (r#"mayfly_workers{state="ready"}"#, 1.0),
        (r#"mayfly_capacity_cpus{use="free"}"#, 2.0),
        (r#"mayfly_api_calls_total{api="e2b",code="201""#, 1.0),
    ] {
        eventually(series, || total(&mut cluster, SCHEDULERS, series) == expected);
    }

    // A restart replays the whole log, and must tell none of it again.
    let leader = cluster.leader();
    cluster.node(&leader).stop(Signal::TERM);
    cluster.node(&leader).env.extend(OFTEN.map(|(name, value)| (name, value.into())));
    cluster.bring_up(&leader);
    eventually("it has caught up", || get(&mut cluster, &leader, "/readyz").0 == 200);
    assert_eq!(total(&mut cluster, &[&leader], "mayfly_tasks_total"), 0.0);
    let last = submit_with_traceparent(&cluster.through(&[&leader]));
    await_trace(&collector, &last, &task);
    await_trace(&collector, streamed, &task);
    eventually("only the leader has the region's gauges", || {
        samples(&mut cluster, SCHEDULERS, "mayfly_queue_depth") == [0.0]
    });
    eventually("it pushes metrics", || collector.metrics(&leader).contains_key("mayfly.raft.term"));

    let exports = collector.exports();
    assert!(exports.iter().any(|export| export.head.contains("x-team: sandboxes")));
    for export in exports {
        let body = String::from_utf8_lossy(&export.body);
        assert!(!body.contains(PRIVATE) && !body.contains(&cluster.key), "{body}");
    }
}
