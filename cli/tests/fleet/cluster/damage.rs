//! One replica's disk goes bad, and the others go on.

use std::fs;
use std::path::{Path, PathBuf};

use rustix::process::Signal;
use serde_json::json;

use crate::harness::{Cluster, eventually, lines, scripts};

fn largest_in(folder: PathBuf) -> PathBuf {
    let files = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    files.max_by_key(|file| file.metadata().unwrap().len()).unwrap()
}

/// In the middle of what has been written, since a log's file may be padded with zeroes.
fn flip_a_byte(file: &Path) {
    let mut bytes = fs::read(file).unwrap();
    let middle = bytes.iter().rposition(|&byte| byte != 0).unwrap() / 2;
    bytes[middle] ^= 0xff;
    fs::write(file, bytes).unwrap();
}

#[test]
fn a_damaged_log_stops_only_its_replica_which_can_be_replaced() {
    let mut cluster = Cluster::start(3, "");
    (0..5).for_each(|number| {
        drop(cluster.through(&["s3"]).mayfly(&format!("tenant create t{number}")).ok())
    });
    cluster.node("s3").stop(Signal::KILL);
    flip_a_byte(&largest_in(cluster.path("s3/raft")));
    cluster.node("s3").start();
    cluster.node("s3").fails_with("the log is damaged");
    cluster.node("s3").fails_with("mayfly node remove");

    cluster.mayfly("node remove s3").ok();
    cluster.add_scheduler("s4");
    assert_eq!(cluster.through(&["s4"]).list("tenant list").len(), 6);
}

#[test]
fn a_full_disk_stops_only_its_replica() {
    let mut cluster = Cluster::start(2, "");
    let join = cluster.join("scheduler");
    cluster.scheduler("s3", &join).disk = Some("16M");
    cluster.bring_up("s3");
    cluster.await_state("s3", "follower");
    cluster.add_worker("w1", 1, "");

    let file = lines([json!({"command": ["wc", "-c"], "stdin": "x".repeat(12 << 20)})]);
    let id = cluster.through(&["s3", "s1"]).submit("", file);
    cluster.node("s3").fails_with("No space left on device");
    assert!(cluster.results(&id).contains(&(12 << 20).to_string()));
}

#[test]
fn a_damaged_archive_file_is_repaired_from_a_peer() {
    let mut cluster = Cluster::start(3, "");
    cluster.add_worker("w1", 1, "");
    let (id, s3) = (cluster.submit("", scripts(1, "seq 50000")), cluster.through(&["s3"]));
    let printed = s3.results(&id);
    let file = largest_in(cluster.path("s3/archive"));
    let whole = fs::read(&file).unwrap();
    flip_a_byte(&file);

    assert_eq!(s3.results(&id), printed);
    eventually("it says so", || cluster.node("s3").log().contains("repaired archive/"));
    assert!(fs::read(&file).unwrap() == whole);
}
