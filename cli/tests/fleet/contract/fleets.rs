//! A fleet as a whole: its nodes, its pool, and other fleets beside it.

use crate::harness::{Fleet, eventually, isolation, mayfly};

#[test]
fn the_nodes_are_listed_with_their_load() {
    let fleet = Fleet::exclusive();
    assert!(fleet.list("node").iter().any(|node| node["state"] == "leader"));
    let worker = fleet.worker();
    assert_eq!((&worker["state"], &worker["isolation"]), (&"ready".into(), &isolation().into()));
    assert!(fleet.mayfly("node list").ok().contains(worker["name"].as_str().unwrap()));

    let sandbox = fleet.sandbox("");
    eventually("the sandbox is counted", || fleet.worker()["sandboxes"] == 1);
    drop(sandbox);
    eventually("its room is free again", || fleet.worker()["used"]["memory_mib"] == 0);
}

#[test]
fn the_pool_refills_itself() {
    let fleet = Fleet::exclusive();
    // More warm starts than the pool holds. What is listed may lag, so some may be cold.
    let mut warm_starts = 0;
    eventually("five tasks have started warm", || {
        fleet.wait_until_warm();
        warm_starts +=
            u32::from(fleet.run("--json", "true").finish().expect(0).json()["warm"] == true);
        warm_starts == 5
    });
}

#[test]
fn two_fleets_on_one_host_leave_each_other_alone() {
    let ours = Fleet::exclusive();
    let sandbox = ours.sandbox("");
    sandbox.exec("", "echo ours >note").ok();

    let theirs = Fleet::start();
    assert!(theirs.list("sandbox").is_empty());
    ours.mayfly("sandbox list").env("MAYFLY_URL", theirs.url()).finish().expect(1).says("key");
    // A worker sweeps up when it starts and when it stops.
    theirs.crash("worker-1");
    assert_eq!(theirs.run("", "echo theirs").ok(), "theirs\n");
    theirs.terminate();

    assert_eq!(sandbox.exec("", "cat note").ok(), "ours\n");
    ours.run("", "true").ok();
}

#[test]
fn with_no_url_a_task_runs_on_a_fleet_of_its_own() {
    let end = mayfly("run --json").script("python3 -c 'print(6*7)'; exit 3").finish();
    let result = end.expect(3).json();
    assert_eq!(result["stdout"], "42\n");
    // It picks Firecracker wherever KVM works, whichever driver is under test.
    assert!(result["isolation"] == isolation() || result["isolation"] == "firecracker");
}
