//! How much a tenant gets, and whose work goes first.

use serde_json::json;

use crate::harness::{Cluster, by_id, eventually, lines, scripts};

#[test]
fn work_past_a_quota_waits_until_the_quota_is_lifted() {
    let cluster = Cluster::with_slots(3);
    for (name, limit) in [("vms", "1"), ("cpus", "1"), ("memory", "600M")] {
        let tenant = cluster.tenant(name, &format!("--{name} {limit}"));
        let id = tenant.submit("", scripts(2, "sleep 600"));
        // Once later work has come and gone, the second task has had its chance.
        cluster.mayfly("run true").ok();
        assert_eq!(tenant.status(&id)["running"], 1, "{name}");
        cluster.mayfly(&format!("tenant update {name} --{name} none")).ok();
        eventually("both run", || tenant.status(&id)["running"] == 2);
        tenant.mayfly(&format!("batch cancel {id}")).ok();
    }
    cluster.tenant("tiny", "--memory 256M").mayfly("run true").refused("whole quota");
}

#[test]
fn a_full_queue_or_store_refuses_more() {
    let cluster = Cluster::with_slots(1);
    cluster.mayfly("node cordon w1").ok();
    let lab = cluster.tenant("lab", "--queued 3 --storage 1M");
    let submit = |file: String| lab.mayfly("batch submit -").given(file);
    submit(scripts(4, "true")).refused("quota of 3 queued");
    let id = submit(scripts(3, "true")).word();
    lab.mayfly("run true").refused("quota of 3 queued");
    lab.mayfly(&format!("batch cancel {id}")).ok();
    eventually("the queue is empty", || lab.list("tenant list")[0]["in_use"]["queued"] == 0);

    let large = || lines([json!({"command": ["true"], "stdin": "x".repeat(3 << 20)})]);
    submit(large()).refused("quota of 1 MiB of storage");
    cluster.mayfly("tenant update lab --storage none").ok();
    submit(large()).ok();
}

#[test]
fn a_higher_priority_goes_first() {
    let cluster = Cluster::with_slots(1);
    cluster.mayfly("node cordon w1").ok();
    let usual = cluster.submit("", scripts(1, "sleep 600"));
    let high = cluster.submit("--priority 5", scripts(1, "true"));
    let mut singles = ["run --priority 1 true", "sandbox create --priority 2 --lifetime 1s"]
        .map(|words| cluster.mayfly(words).spawn());
    eventually("all four wait", || cluster.list("sandbox list").len() == 2);
    cluster.mayfly("node uncordon w1").ok();
    // The oldest would hold the only slot for good.
    cluster.results(&high);
    singles.iter_mut().for_each(|single| drop(single.finish().expect(0)));
    eventually("the oldest starts last", || cluster.status(&usual)["running"] == 1);
}

#[test]
fn a_big_batch_delays_another_tenant_only_until_the_next_free_slot() {
    let cluster = Cluster::with_slots(1);
    let (big, small) = (cluster.tenant("big", ""), cluster.tenant("small", ""));
    let flood = big.submit("--priority 100", scripts(20_000, "sleep 1"));
    eventually("the flood is under way", || big.status(&flood)["done"] != 0);
    let single = small.submit("", scripts(1, "sleep 1"));
    let done = || big.status(&flood)["done"].as_u64().unwrap();
    let before = done();
    assert_eq!(by_id(&small.results(&single))["1"]["exit_code"], 0);
    assert!(done() <= before + 1);
}
