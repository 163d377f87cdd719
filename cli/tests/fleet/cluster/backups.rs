//! Backups, and the way back from a lost quorum.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use rustix::process::Signal;

use crate::harness::{Call, Cluster, by_id, scripts};

fn scheduler(cluster: &Cluster, words: &str) -> Call {
    cluster.mayfly(&format!("scheduler {words}")).in_folder(cluster.path(""))
}

#[test]
fn a_backup_holds_keys_results_blobs_and_waiting_tasks() {
    let mut cluster = Cluster::with_slots(1);
    let key = cluster.tenant("lab", "").key;
    let lab = cluster.with_key(key.clone());
    let done = lab.submit("", scripts(1, "seq 20000"));
    let printed = lab.results(&done);
    cluster.mayfly("node cordon w1").ok();
    let waiting = lab.submit("", scripts(1, "echo later"));
    scheduler(&cluster, "backup backup").ok();
    assert_eq!(fs::metadata(cluster.path("backup")).unwrap().permissions().mode() & 0o777, 0o600);
    cluster.mayfly("tenant create too-late").ok();

    cluster.node("s1").stop(Signal::KILL);
    cluster.restore("s1");
    cluster.mayfly("node uncordon w1").ok();
    let lab = cluster.with_key(key);
    assert_eq!(lab.results(&done), printed);
    assert_eq!(by_id(&lab.results(&waiting))["1"]["stdout"], "later\n");
    assert_eq!(cluster.list("tenant list").len(), 2);
}

#[test]
fn a_sandbox_survives_the_way_back_from_a_lost_quorum() {
    let mut cluster = Cluster::start(3, "");
    cluster.add_worker("w1", 2, "");
    let sandbox = cluster.through(&["s3"]).mayfly("sandbox create").word();
    let exec = |cluster: &Cluster, script| {
        cluster.mayfly(&format!("sandbox exec {sandbox}")).script(script).ok()
    };
    exec(&cluster, "echo kept >note");
    for lost in ["s1", "s2"] {
        cluster.node(lost).stop(Signal::KILL);
    }
    scheduler(&cluster, "backup backup --dir s3").refused("stop it first");
    cluster.node("s3").stop(Signal::TERM);
    scheduler(&cluster, "backup backup --dir s3").finish().expect(0).says("ends at entry");
    cluster.restore("s3");

    cluster.await_state("w1", "ready");
    assert_eq!(exec(&cluster, "cat note"), "kept\n");
    cluster.add_scheduler("s4");
    assert_eq!(cluster.through(&["s4"]).mayfly("run echo fresh").ok(), "fresh\n");
}

#[test]
fn a_worker_follows_a_restore_to_another_address_with_a_new_token() {
    let mut cluster = Cluster::with_slots(1);
    let sandbox = cluster.mayfly("sandbox create").word();
    scheduler(&cluster, "backup backup").ok();
    // Its only use is to find a free port.
    cluster.scheduler("elsewhere", "");
    cluster.bring_up("elsewhere");
    for name in ["s1", "elsewhere", "w1"] {
        cluster.node(name).stop(Signal::TERM);
    }
    cluster.restore("elsewhere");

    let join = cluster.join("worker");
    let words = &mut cluster.node("w1").words;
    words.replace_range(words.find("--join").unwrap().., &join);
    cluster.bring_up("w1");
    cluster.await_state("w1", "ready");
    assert_eq!(cluster.mayfly(&format!("sandbox exec {sandbox} echo alive")).ok(), "alive\n");
}

#[test]
fn a_bad_backup_or_a_used_folder_is_refused_and_nothing_is_overwritten() {
    let cluster = Cluster::start(1, "");
    scheduler(&cluster, "backup backup").ok();
    let whole = fs::read(cluster.path("backup")).unwrap();
    scheduler(&cluster, "backup backup").env("MAYFLY_API_KEY", "wrong").refused("API key");
    assert_eq!(fs::read(cluster.path("backup")).unwrap(), whole);

    fs::write(cluster.path("cut"), &whole[..whole.len() - 1]).unwrap();
    scheduler(&cluster, "restore cut --dir new").refused("can't read the backup");
    scheduler(&cluster, "restore s1.log --dir new").refused("not a Mayfly backup");
    scheduler(&cluster, "restore backup --dir new").ok();
    scheduler(&cluster, "restore backup --dir new").refused("is not empty");
}
