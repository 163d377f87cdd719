//! What signals do to the daemons: a fleet that is upgraded node by node, and the limits of a drain.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::process::Command;
use std::time::Duration;

use rustix::process::Signal;
use serde_json::Value;

use crate::harness::{
    Cluster, Process, User, binary, by_id, curl, eventually, repeat_during, scripts, tool,
};

/// It runs until it is sent a line.
fn waiting_task(user: &User, options: &str) -> Process {
    let call = user.mayfly(&format!("run --timeout 10m {options}"));
    let mut task = call.script("echo a; read line; echo b").with_stdin().spawn();
    task.wait_for("a\n");
    task
}

#[track_caller]
fn finish(mut task: Process) {
    task.send("\n");
    let task = task.finish().expect(0);
    assert_eq!((&*task.text(), &*task.stderr), ("a\nb\n", ""));
}

#[track_caller]
fn await_log(cluster: &mut Cluster, name: &str, words: &str) {
    eventually(&format!("{name} logs {words:?}"), || cluster.node(name).log().contains(words));
}

/// Batches, one after another for as long as `work` takes. Returns all their results.
fn under_batches(user: &User, work: impl FnOnce()) -> Vec<Value> {
    let run = || {
        let batch = by_id(&user.mayfly("batch run -").given(scripts(6, "sleep .2; echo x")).ok());
        assert_eq!(batch.len(), 6);
        batch.into_values()
    };
    repeat_during(Duration::ZERO, run, work).into_iter().flatten().collect()
}

#[test]
fn a_fleet_is_upgraded_node_by_node_and_no_task_is_lost_or_repeated() {
    let mut cluster = Cluster::start(3, "--drain-timeout 1s");
    cluster.add_worker("w1", 4, "--label w1 --drain-timeout 10m");
    cluster.add_worker("w2", 4, "--label w2 --drain-timeout 1s");
    let upgraded = cluster.path("mayfly");
    tool(Command::new("cp").arg(binary()).arg(&upgraded));
    let start_upgraded = |cluster: &mut Cluster, name: &str| {
        let node = cluster.node(name);
        assert_eq!(node.exit_code(), Some(0), "{}", node.log());
        node.program = upgraded.clone();
        cluster.bring_up(name);
    };
    let (mut schedulers, leader) = (["s1", "s2", "s3"], cluster.leader());
    schedulers.sort_by_key(|name| *name == leader);
    let user = User::clone(&cluster);
    let sandbox = user.sandbox("--label w1");
    sandbox.exec("", "sleep 600 >/dev/null 2>&1 & echo $! >sleeper").ok();
    let (short, long) = (waiting_task(&user, "--label w1"), waiting_task(&user, "--label w2"));

    let results = under_batches(&user, || {
        for name in schedulers {
            cluster.node(name).signal(Signal::TERM);
            start_upgraded(&mut cluster, name);
            eventually("it has caught up", || cluster.in_state("follower").len() == 2);
        }

        // This one waits for its task, and meanwhile is given none, though it has room.
        cluster.node("w1").signal(Signal::TERM);
        cluster.await_state("w1", "draining");
        let mut queued = user.mayfly("run --json --label w1 -- true").spawn();
        assert_eq!(user.mayfly("run --json -- true").finish().json()["worker"], "w2");
        assert!(cluster.node("w1").is_running() && !queued.has_ended());
        finish(short);
        start_upgraded(&mut cluster, "w1");
        assert_eq!(queued.finish().expect(0).json()["attempts"], 1);

        // This one's task outlasts the drain.
        cluster.node("w2").signal(Signal::TERM);
        await_log(&mut cluster, "w2", "tasks to the next start");
        start_upgraded(&mut cluster, "w2");
        finish(long);
    });

    let ran_once = |one: &Value| one["attempts"] == 1 && one["stdout"] == "x\n";
    assert!(!results.is_empty() && results.iter().all(ran_once), "{:#}", Value::from(results));
    sandbox.exec("", "kill -0 $(cat sleeper)").ok();
    assert_eq!(cluster.in_state("ready"), ["w1", "w2"]);
    let programs = schedulers.map(|name| format!("/proc/{}/exe", cluster.node(name).pid()));
    let inodes = BTreeSet::from_iter(programs.map(|program| fs::metadata(program).unwrap().ino()));
    assert_eq!(inodes, [fs::metadata(&upgraded).unwrap().ino()].into());
}

#[test]
fn a_drain_waits_for_a_call_but_not_after_a_second_signal() {
    let mut cluster = Cluster::start(1, "--drain-timeout 10m");
    cluster.add_worker("w1", 1, "--drain-timeout 10m");
    let task = waiting_task(&cluster, "");
    for name in ["w1", "s1"] {
        cluster.node(name).signal(Signal::TERM);
        await_log(&mut cluster, name, "draining");
        cluster.node(name).stop(Signal::TERM);
        assert!(!cluster.node(name).log().contains("drained"));
        cluster.bring_up(name);
    }
    finish(task);

    // Nobody starts the scheduler again, so only the call that was in flight can bring the result.
    let task = waiting_task(&cluster, "");
    cluster.node("s1").signal(Signal::TERM);
    eventually("it takes no new call", || cluster.mayfly("node list").finish().status != Some(0));
    finish(task);
    await_log(&mut cluster, "s1", "drained");
}

#[test]
fn a_scheduler_serves_on_while_a_load_balancer_notices_that_it_is_unready() {
    let mut cluster = Cluster::start(1, "--drain-delay 10m");
    let url = format!("{}/readyz", User::clone(&cluster).urls);
    let answers = |status: &str| curl(&url).head.split(' ').nth(1) == Some(status);
    eventually("it is ready", || answers("200"));
    cluster.node("s1").signal(Signal::TERM);
    eventually("it is unready", || answers("503"));
    cluster.mayfly("tenant create meanwhile").ok();
}
