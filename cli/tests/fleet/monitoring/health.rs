//! Readiness, logs, and collectors that fail.

use std::net::TcpListener;
use std::time::{Duration, Instant};

use rustix::process::Signal;
use serde_json::Value;

use super::{LISTEN, fetch, get, total};
use crate::harness::{Cluster, eventually, mayfly, scripts};

#[track_caller]
fn await_readiness(cluster: &mut Cluster, node: &str, status: u16, words: &str) {
    eventually(&format!("{node} says {words:?}"), || {
        let (answered, text) = get(cluster, node, "/readyz");
        answered == status && text.contains(words)
    });
}

#[test]
fn a_node_that_is_not_ready_says_why() {
    let mut cluster = Cluster::start(2, &format!("{LISTEN} --drain-delay 10min"));
    cluster.add_worker("w1", 1, &format!("{LISTEN} --log-format json"));
    let public = cluster.through(&["s1"]).urls;
    ["s1", "s2", "w1"].iter().for_each(|node| await_readiness(&mut cluster, node, 200, "ready"));
    assert_eq!(fetch(&format!("{public}/readyz"), &[]), (200, "ready\n".into()));
    assert_eq!(fetch(&format!("{public}/metrics"), &[]).0, 404);

    // No caller can make up a label.
    let grpc = ["--http2-prior-knowledge", "--header", "content-type: application/grpc", "-d", ""];
    fetch(&format!("{public}/mayfly.public.v1.Mayfly/Invented"), &grpc);
    let (_, metrics) = get(&mut cluster, "s1", "/metrics");
    assert!(metrics.contains(r#"method="unknown""#) && !metrics.contains("Invented"), "{metrics}");

    cluster.node("s2").stop(Signal::KILL);
    await_readiness(&mut cluster, "s1", 503, "it knows of no leader");
    await_readiness(&mut cluster, "w1", 503, "it has no session");
    assert_eq!(fetch(&format!("{public}/readyz"), &[]).0, 503);
    assert_eq!(fetch(&format!("{public}/healthz"), &[]).0, 200);
    assert_eq!(total(&mut cluster, &["s1", "w1"], "mayfly_ready"), 0.0);
    assert!(!get(&mut cluster, "s1", "/metrics").1.contains("mayfly_workers{"));

    cluster.bring_up("s2");
    ["s1", "s2", "w1"].iter().for_each(|node| await_readiness(&mut cluster, node, 200, "ready"));
    cluster.node("s2").signal(Signal::TERM);
    await_readiness(&mut cluster, "s2", 503, "it is draining");

    let log = cluster.node("w1").log();
    let lines =
        Vec::from_iter(log.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()));
    let is_whole =
        |line: &Value| ["timestamp", "level", "message"].iter().all(|f| line[f].is_string());
    assert!(lines.len() > 1 && lines.iter().all(is_whole), "{log}");
}

#[test]
fn a_collector_that_never_answers_holds_nothing_up() {
    // The kernel completes each handshake, and nobody ever reads.
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", silent.local_addr().unwrap());
    let options = format!("{LISTEN} --otlp-endpoint {url} --trace-ratio 1");
    let mut cluster = Cluster::start(1, &options);
    cluster.add_worker("w1", 1, &options);
    assert_eq!(cluster.mayfly("run").script("echo done").ok(), "done\n");
    cluster.mayfly("node cordon w1").ok();
    let restart = |cluster: &mut Cluster, patience_ms: &str| {
        cluster.node("s1").stop(Signal::KILL);
        cluster.node("s1").env = vec![
            ("OTEL_EXPORTER_OTLP_TIMEOUT", patience_ms.into()),
            ("OTEL_BSP_SCHEDULE_DELAY", "10".into()),
            ("OTEL_METRIC_EXPORT_INTERVAL", "100".into()),
        ];
        cluster.bring_up("s1");
    };
    // Each task makes three spans without running, and all of them are more than the queue holds.
    let flood = |cluster: &Cluster| {
        let batch = cluster.submit("", scripts(6000, "true"));
        cluster.mayfly(&format!("batch cancel {batch}")).ok();
        eventually("all are cancelled", || cluster.status(&batch)["done"] == 6000);
    };

    restart(&mut cluster, "100");
    flood(&cluster);
    eventually("exports fail again and again", || {
        let failures = |signal| format!(r#"mayfly_otlp_failures_total{{signal="{signal}"}}"#);
        ["traces", "metrics"].iter().all(|one| total(&mut cluster, &["s1"], &failures(one)) >= 3.0)
    });
    assert_eq!(cluster.node("s1").log().matches("OTLP collector").count(), 2);

    // An export now takes an hour, so whatever waited for one would never end.
    restart(&mut cluster, "3600000");
    flood(&cluster);
    let dropped = r#"otel_sdk_processor_span_processed_total{error_type="queue_full""#;
    assert!(total(&mut cluster, &["s1"], dropped) > 0.0);
    let began = Instant::now();
    cluster.node("s1").stop(Signal::TERM);
    assert!(began.elapsed() < Duration::from_secs(30));
}

#[test]
fn bad_monitoring_options_are_refused_by_name() {
    for (option, words) in [
        ("--otlp-endpoint localhost:4318", "http:// or https://"),
        ("--otlp-endpoint http://me:word@localhost", "OTEL_EXPORTER_OTLP_HEADERS"),
        ("--trace-ratio 2", "from 0 to 1"),
        ("--log-format xml", "text, json"),
    ] {
        let call = mayfly(&format!("scheduler --check --dir /nonexistent {option}"));
        call.finish().expect(2).mentions(words);
    }
}
