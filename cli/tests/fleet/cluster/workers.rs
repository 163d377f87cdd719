//! Workers that are lost, cordoned, drained and picked by label.

use rustix::process::Signal;
use serde_json::json;

use crate::harness::{Cluster, Fleet, by_id, eventually, scripts};

#[test]
fn a_lost_workers_tasks_are_retried_unless_they_have_printed() {
    let mut cluster = Cluster::start(1, "--worker-grace 3s");
    cluster.add_worker("w1", 3, "");
    let mut loud = cluster.mayfly("run").script("echo once; sleep 600").spawn();
    loud.wait_for("once\n");
    let mut silent = cluster.mayfly("run --json").script("sleep 2; echo late").spawn();
    let id = cluster.submit("", scripts(1, "sleep 2; echo late"));
    eventually("all three are placed", || cluster.listed("w1")["sandboxes"] == 3);
    cluster.node("w1").stop(Signal::KILL);
    cluster.add_worker("w2", 3, "");

    assert_eq!(loud.finish().expect(125).mentions("infra_error").text(), "once\n");
    for result in [&silent.finish().expect(0).json(), &by_id(&cluster.results(&id))["1"]] {
        assert_eq!(
            json!([result["attempts"], result["worker"], result["stdout"]]),
            json!([2, "w2", "late\n"])
        );
    }
    assert_eq!(cluster.listed("w1")["state"], "lost");
}

#[test]
fn a_task_that_the_fleet_keeps_failing_ends_as_infra_error() {
    let mut cluster = Cluster::with_slots(1);
    let mut run = cluster.mayfly("batch run -").given(scripts(1, "sleep 600")).spawn();
    for [name, next] in [["w1", "w2"], ["w2", "w3"], ["w3", "w4"]] {
        eventually("it is placed", || cluster.listed(name)["sandboxes"] == 1);
        cluster.add_worker(next, 1, "");
        cluster.mayfly(&format!("node remove {name}")).ok();
    }
    let results = by_id(&run.finish().expect(1).mentions("the fleet failed 1").text());
    assert_eq!(
        json!([results["1"]["outcome"], results["1"]["attempts"]]),
        json!(["infra_error", 3])
    );
}

#[test]
fn labels_and_cordons_steer_work() {
    let mut cluster = Cluster::with_slots(1);
    cluster.add_worker("w2", 1, "--label zone=b");
    assert_eq!(cluster.listed("w2")["labels"], json!(["zone=b"]));
    cluster.mayfly("run --label zone=c true").refused("no worker has the labels zone=c");
    cluster.mayfly("node cordon w9").refused("there is no worker");

    cluster.mayfly("node cordon w2").ok();
    assert_eq!(cluster.listed("w2")["state"], "cordoned");
    let id = cluster.submit("--label zone=b", scripts(1, "true"));
    assert_eq!(cluster.mayfly("run --json true").finish().expect(0).json()["worker"], "w1");
    assert_eq!(json!([cluster.status(&id)["running"], cluster.status(&id)["done"]]), json!([0, 0]));
    cluster.mayfly("node uncordon w2").ok();
    assert_eq!(by_id(&cluster.results(&id))["1"]["worker"], "w2");
}

#[test]
fn a_drain_waits_for_work_and_cancels_it_at_the_deadline() {
    let cluster = Cluster::with_slots(2);
    let [mut short, mut long] =
        [(); 2].map(|()| cluster.mayfly("run").script("echo up; read").with_stdin().spawn());
    short.wait_for("up");
    long.wait_for("up");
    let mut patient = cluster.mayfly("node drain w1").spawn();
    cluster.await_state("w1", "cordoned");
    short.send("\n");
    short.finish().expect(0);

    cluster.mayfly("node drain w1 --deadline 300ms").finish().expect(0).says("deadline has passed");
    assert_eq!(cluster.listed("w1")["sandboxes"], 0);
    long.finish().expect(130).says("w1 was drained");
    patient.finish().expect(0);
}

#[test]
fn an_emulated_kernel_avoids_the_instruction_at_which_qemu_corrupts_the_flags() {
    let features = Fleet::shared().run("", "grep -ow 'cx8\\|cx16' /proc/cpuinfo").ok();
    assert_eq!(features, "cx8\n");
}
