//! Joining, leaving, and the certificates in between.

use std::thread::sleep;
use std::time::Duration;

use rustix::process::Signal;

use crate::harness::Cluster;

#[test]
fn every_scheduler_can_be_replaced_while_the_fleet_serves() {
    let mut cluster = Cluster::start(3, "");
    cluster.add_worker("w1", 1, "");
    let sandbox = cluster.mayfly("sandbox create").word();
    // The first is the leader, the second is dead, and the third is whatever it has become.
    for [old, new] in [["s1", "s4"], ["s2", "s5"], ["s3", "s6"]] {
        cluster.add_scheduler(new);
        if old == "s2" {
            cluster.node(old).stop(Signal::KILL);
        }
        cluster.mayfly(&format!("node remove {old}")).ok();
        assert!(cluster.listed(old).is_null());
        if old == "s2" {
            cluster.node(old).start();
        }
        cluster.node(old).fails_with("removed");
    }
    assert_eq!(cluster.mayfly(&format!("sandbox exec {sandbox} echo alive")).ok(), "alive\n");
}

#[test]
fn neither_an_unknown_node_nor_the_last_scheduler_can_be_removed() {
    let cluster = Cluster::start(1, "");
    cluster.mayfly("node remove s9").refused("there is no node s9");
    cluster.mayfly("node remove s1").refused("the last scheduler");
}

#[test]
fn a_token_admits_only_its_role_in_its_time_under_a_free_name() {
    let mut cluster = Cluster::start(1, "");
    let expired = format!("--join {}", cluster.mayfly("node token --lifetime 1ms").word());
    for (name, join, cause) in [
        ("late", expired, "has expired"),
        ("miscast", cluster.join("worker"), "is for a worker"),
        ("garbled", "--join mfjoin_x".into(), "not a whole join token"),
    ] {
        let node = cluster.scheduler(name, &join);
        node.start();
        node.fails_with(cause);
    }
    let (join, dir) = (cluster.join("scheduler"), cluster.path("twin"));
    let twin = cluster.scheduler("s1", &join);
    twin.dir = dir;
    twin.start();
    twin.fails_with("has a node called s1");
    assert_eq!(cluster.list("node list").len(), 1);
}

#[test]
fn certificates_renew_themselves_until_the_node_is_removed() {
    let mut cluster = Cluster::start(3, "--certificate-lifetime 6s");
    cluster.add_worker("w1", 1, "");
    sleep(Duration::from_secs(7));
    // Connections outlive certificates, so only new ones show the renewal.
    for name in ["s1", "w1"] {
        cluster.node(name).stop(Signal::TERM);
        cluster.bring_up(name);
    }
    assert_eq!(cluster.through(&["s1"]).mayfly("run echo renewed").ok(), "renewed\n");

    cluster.mayfly("node remove w1").ok();
    cluster.node("w1").fails_with("removed");
    cluster.node("w1").start();
    cluster.node("w1").fails_with("removed");
    assert!(cluster.listed("w1").is_null());
}
