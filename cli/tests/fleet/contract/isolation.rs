//! What a VM may do, and what it shares with others: nothing.

use std::time::{Duration, UNIX_EPOCH};

use crate::harness::Fleet;

#[test]
fn the_default_profile_has_no_privileges() {
    let status = Fleet::shared().run("", "cat /proc/self/status").ok();
    let field = |name: &str| {
        let value = status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
        value.unwrap().trim()
    };
    assert!(field("Uid").split('\t').chain(field("Gid").split('\t')).all(|id| id != "0"));
    for set in ["CapInh", "CapPrm", "CapEff", "CapBnd", "CapAmb"] {
        assert_eq!(field(set), "0000000000000000", "{set}");
    }
    assert_eq!((field("NoNewPrivs"), field("Seccomp")), ("1", "2"));
}

#[test]
fn the_default_profile_cannot_become_root() {
    let fleet = Fleet::shared();
    assert_eq!(fleet.run("", "sudo -n id -u").finish().expect(1).text(), "");
    let stderr = fleet.run("", "unshare --map-root-user true").finish().expect(1).stderr;
    assert!(stderr.contains("Operation not permitted"), "{stderr}");
}

#[test]
fn the_default_profile_writes_only_to_its_own_folders() {
    let fleet = Fleet::shared();
    fleet.run("", "touch /task/a /tmp/a ~/a").ok();
    let stderr = fleet.run("", "touch /a /etc/a /var/tmp/a").finish().expect(1).stderr;
    assert_eq!(stderr.matches("Read-only file system").count(), 3, "{stderr}");
}

#[test]
fn the_root_profile_is_root_with_a_writable_system() {
    let script = "set -e; id -u; touch /usr/bin/a; mount -t tmpfs none /mnt";
    assert_eq!(Fleet::shared().run("--profile root", script).ok(), "0\n");
}

#[test]
fn the_only_network_interfaces_are_loopback_and_the_link_to_the_worker() {
    let fleet = Fleet::shared();
    for profile in ["--profile strict", "--profile root"] {
        assert_eq!(fleet.run(profile, "ls /sys/class/net").ok(), "eth0\nlo\n");
    }
}

#[test]
fn each_vm_has_its_own_randomness_boot_id_and_hostname() {
    let fleet = Fleet::shared();
    let script = "od -An -N16 -tx1 /dev/urandom; cat /proc/sys/kernel/random/boot_id; uname -n
        python3 -c 'import random; print(random.random())'";
    let [first, second] = [(); 2].map(|()| fleet.sandbox("").exec("", script).ok());
    assert_eq!(first.lines().count(), 4);
    for (first, second) in first.lines().zip(second.lines()) {
        assert_ne!(first, second);
    }
}

#[test]
fn nothing_that_a_task_writes_reaches_the_next() {
    let fleet = Fleet::shared();
    let marks = "/task/mark /tmp/mark /etc/mark /dev/shm/mark";
    fleet.run("--profile root", &format!("touch {marks} && sync")).ok();
    let script = format!("for mark in {marks}; do [ ! -e $mark ] || echo $mark; done");
    assert_eq!(fleet.run("--profile root", &script).ok(), "");
}

#[test]
fn the_clock_is_right_after_a_wait_in_the_pool() {
    let fleet = Fleet::exclusive();
    fleet.wait_until_warm();
    std::thread::sleep(Duration::from_secs(3));
    let mut task = fleet.run("", "echo ready; read; echo $EPOCHREALTIME").with_stdin().spawn();
    task.wait_for("ready\n");
    let now = || UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
    let before = now();
    task.send("\n");
    let printed = task.finish().expect(0).text();
    let guest: f64 = printed.lines().last().unwrap().parse().unwrap();
    assert!((before - 1.0..now() + 1.0).contains(&guest), "{guest} in the VM, {before} here");
}
