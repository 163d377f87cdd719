//! Lost replies, partitions and lost quorums.

use std::process::Stdio;
use std::thread::{sleep, spawn};
use std::time::{Duration, Instant};

use rustix::process::Signal;
use serde_json::json;

use super::{ALL, await_free, python, region_of_run};
use crate::harness::{Regions, Relay, Sandbox, User, column, curl, eventually, scripts};

/// The region that has admitted the request is cut off by the time of the retry, which reaches a
/// gateway with room. One client names no region, and the other may spill.
pub fn a_lost_reply_starts_nothing_elsewhere(regions: &Regions) {
    const CHOICE_OF_EU: &[u8] = b"\0\0\0\0\x04\x0a\x02eu";
    let (eu, ap) = (regions.at("eu"), regions.at("ap"));
    await_free(regions, "eu", 2);
    let relays =
        ["in-rust", "in-python"].map(|word| Relay::losing_replies(&eu.urls, CHOICE_OF_EU, word));
    let [first, second] = relays
        .each_ref()
        .map(|relay| User { urls: format!("{},{}", relay.url, ap.urls), ..ap.clone() });
    regions.cut("eu", "ap");
    regions.await_seen("ap", "eu", "unreachable");

    let started = |region| {
        let agents = column(&regions.at(region).list("audit --kind started"), "agent");
        agents.iter().filter(|agent| agent.starts_with("in-")).count()
    };
    let in_python = python(&second, "*", "in-python").stdout(Stdio::piped()).spawn().unwrap();
    let mut in_rust = first.mayfly("run --json --agent in-rust echo in-rust").spawn();
    eventually("both have been admitted", || started("eu") == 2);
    assert!(relays.iter().all(Relay::is_losing_replies) && !in_rust.has_ended());
    drop(relays);
    sleep(Duration::from_secs(2));
    assert!(!in_rust.has_ended());

    regions.heal();
    let result = in_rust.finish().expect(0).json();
    assert_eq!([&result["region"], &result["stdout"]], ["eu", "in-rust\n"]);
    assert_eq!(in_python.wait_with_output().unwrap().stdout, b"eu in-python\n");
    assert_eq!(ALL.map(started), [0, 2, 0]);
}

pub fn both_sides_of_a_partition_serve_on(regions: &Regions) {
    let (home, eu) = (regions.at("home"), regions.at("eu"));
    await_free(regions, "eu", 2);
    let sandbox = home.sandbox("--region eu");
    let from_ap = Sandbox::of(&regions.at("ap"), &sandbox.id);
    let mut stream = from_ap.exec("", "cat").with_stdin().spawn();
    stream.send("before\n");
    stream.wait_for("before");
    let file = scripts(1, "sleep 600");
    let submit = |options: &str| {
        let call = home.mayfly(&format!("batch submit {options} -")).given(&file);
        call.env("MAYFLY_CACHE", regions.path("cache"))
    };
    let batch = submit("--region eu,ap").word();

    let User { urls, key } = home.clone();
    let body = json!({"templateID": "base", "metadata": {"mayfly_region": "eu"}});
    await_free(regions, "eu", 0);
    let create = spawn(move || curl(&format!("{urls}/sandboxes -H X-API-Key:{key} -d {body}")));
    let waiting = || eu.list("sandbox list --tag mayfly_region=eu");
    eventually("E2B's create waits for room", || !waiting().is_empty());
    let unclaimed = Sandbox::of(&eu, &column(&waiting(), "id")[0]);

    regions.isolate("eu");
    let link_breaks = Instant::now() + Duration::from_secs(12);
    stream.send("during\n");
    regions.await_seen("home", "eu", "unreachable");
    let pinned = home.mayfly("run --region eu true").spawn();
    let by_id = sandbox.exec("", "true").spawn();
    let mut repeated = submit("--region eu,ap").spawn();
    for mut refused in [pinned, by_id] {
        refused.finish().expect(125).says("the region eu can't be reached");
    }
    repeated.finish().expect(1).says("this batch was started in the region eu");

    let lost = create.join().unwrap().expect(503);
    assert!(lost.body.contains("may have arrived") && lost.head.contains("should-retry: false"));
    drop(unclaimed);
    sleep(link_breaks.saturating_duration_since(Instant::now()));
    regions.heal();
    stream.send("after\n");
    stream.close_stdin();
    assert_eq!(stream.finish().expect(0).text(), "before\nduring\nafter\n");

    regions.isolate("eu");
    regions.await_seen("home", "eu", "unreachable");
    eu.mayfly(&format!("batch cancel {batch}")).ok();
    assert_eq!(region_of_run(&eu, ""), "eu");
    assert_eq!(region_of_run(&home, "--region eu,ap"), "ap");
    regions.heal();
}

pub fn a_gateway_with_no_leader_sends_work_on(regions: &mut Regions) {
    let ap = regions.at("ap");
    let second = regions.add_scheduler("ap");
    regions.node(&second).stop(Signal::KILL);
    regions.await_seen("home", "ap", "leaderless");
    assert_ne!(region_of_run(&ap, "--spill"), "ap");
    let User { urls, key } = ap;
    let create =
        format!("{urls}/sandboxes -H X-API-Key:{key} -d {}", json!({"templateID": "base"}));
    assert!(curl(&create).expect(503).head.contains("should-retry: false"));
    regions.bring_up(&second);
}
