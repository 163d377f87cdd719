//! A batch's life, from its first task to the end of its retention.

use rustix::process::Signal;
use serde_json::json;

use crate::harness::{Cluster, by_id, eventually, lines, scripts};

#[test]
fn an_interrupted_batch_is_continued_and_a_finished_one_is_run_afresh() {
    let (cluster, file) =
        (Cluster::with_slots(1), scripts(3, "sleep 0.3; cat /proc/sys/kernel/random/uuid"));
    let run = || cluster.mayfly("batch run -").given(&file);
    let mut first = run().spawn();
    first.wait_for("\n");
    first.signal(Signal::INT);
    let early = first.finish().expect(130).mentions("mayfly batch cancel b").text();

    let whole =
        run().finish().expect(0).mentions("continuing the batch").mentions("3 exited").text();
    assert!(whole.starts_with(&early) && by_id(&whole).len() == 3);
    assert_eq!(cluster.list("batch status").len(), 1);
    assert_ne!(by_id(&run().ok())["1"]["stdout"], by_id(&whole)["1"]["stdout"]);
}

#[test]
fn a_tasks_own_failure_is_a_result_and_a_key_runs_a_batch_once() {
    let file = lines([
        json!({"command": ["false"]}),
        json!({"command": ["sleep", "60"], "timeout": "100ms"}),
    ]);
    let cluster = Cluster::with_slots(2);
    let run = |file: &str| cluster.mayfly("batch run --idempotency-key k -").given(file);
    let printed = run(&file).ok();
    assert_eq!(cluster.list("batch status")[0]["outcomes"], json!({"failed": 1, "timeout": 1}));
    assert!(by_id(&printed).values().all(|result| result["attempts"] == 1));
    assert_eq!(run(&file).ok(), printed);
    run(&scripts(1, "true")).refused("idempotency key");
}

#[test]
fn cancelling_gives_every_task_its_result() {
    let cluster = Cluster::with_slots(1);
    let mut run = cluster.mayfly("batch run -").given(scripts(5, "sleep 600")).spawn();
    eventually("a task runs", || cluster.listed("w1")["sandboxes"] == 1);
    let id = cluster.list("batch status")[0]["id"].as_str().unwrap().to_owned();
    cluster.mayfly(&format!("batch cancel {id}")).ok();
    let results = by_id(&run.finish().expect(1).mentions("was cancelled").text());
    assert!(results.len() == 5 && results.values().all(|result| result["outcome"] == "cancelled"));
    assert_eq!(cluster.status(&id)["state"], "cancelled");
    assert_eq!(cluster.listed("w1")["sandboxes"], 0);
}

#[test]
fn results_outlive_their_worker_until_the_retention_ends() {
    let mut cluster = Cluster::start(1, "--retention 6s");
    cluster.add_worker("w1", 1, "");
    let id = cluster.submit("", scripts(1, "seq 20000"));
    let printed = cluster.results(&id);
    assert!(printed.contains(r"\n20000\n"));
    cluster.node("w1").stop(Signal::KILL);
    cluster.mayfly("node remove w1").ok();
    assert_eq!(cluster.results(&id), printed);
    eventually("the batch expires", || cluster.list("batch status").is_empty());
    cluster.mayfly(&format!("batch results {id}")).refused("there is no batch");
}

#[test]
fn ten_times_the_capacity_all_finishes_and_no_worker_is_overfilled() {
    let mut cluster = Cluster::with_slots(1);
    cluster.add_worker("w2", 1, "");
    let id = cluster.submit("", scripts(10, "echo done"));
    let mut singles = [(); 10].map(|()| cluster.mayfly("run echo done").spawn());
    let mut fullest = 0;
    eventually("all of them end", || {
        let used =
            cluster.list("node list").into_iter().filter_map(|node| node["used"]["cpus"].as_u64());
        fullest = used.fold(fullest, u64::max);
        cluster.list("tenant usage")[0]["ended"] == 20
    });
    assert_eq!(fullest, 1);
    assert!(singles.iter_mut().all(|single| single.finish().expect(0).text() == "done\n"));
    let results = by_id(&cluster.results(&id));
    assert!(results.len() == 10 && results.values().all(|result| result["stdout"] == "done\n"));
}

#[test]
fn the_same_file_under_two_keys_is_two_batches_and_each_can_be_deleted_once_it_has_ended() {
    let cluster = Cluster::with_slots(1);
    cluster.mayfly("node cordon w1").ok();
    let submit = |key| cluster.submit(&format!("--idempotency-key {key}"), scripts(1, "true"));
    let (one, other) = (submit("one"), submit("other"));
    assert!(one != other && one == submit("one"));
    cluster.mayfly(&format!("batch delete {one}")).refused("cancel it first");
    cluster.mayfly(&format!("batch cancel {one}")).ok();
    cluster.mayfly(&format!("batch delete {one}")).ok();
    assert_eq!(
        Vec::from_iter(cluster.list("batch status").iter().map(|batch| batch["id"].clone())),
        [other]
    );
}
