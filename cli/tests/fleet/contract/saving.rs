//! Pauses, snapshots and forks.

use std::collections::BTreeSet;
use std::thread::sleep;
use std::time::Duration;

use mayfly_proto::unix_ms;
use serde_json::json;

use crate::harness::{Fleet, Footprint, Sandbox, column, eventually, is_alive, noise, row};

const COUNTER: &str = "while echo $((++n)); do sleep 0.1; done";

/// How far a command has counted, with no number lost or doubled.
#[track_caller]
fn count(sandbox: &Sandbox, command: &str) -> usize {
    let logs = sandbox.call("logs", command).ok();
    assert!(logs.lines().zip(1..).all(|(line, number)| line == number.to_string()), "{logs}");
    logs.lines().count()
}

#[track_caller]
fn counts_on(sandbox: &Sandbox, command: &str) {
    let before = count(sandbox, command);
    eventually("the count goes on", || count(sandbox, command) > before);
}

#[test]
fn writes_processes_and_the_clock_are_right_after_each_of_five_pauses() {
    let fleet = Fleet::shared();
    let sandbox = fleet.sandbox("");
    let counter = sandbox.exec("--detach", COUNTER).word();
    let identity = || sandbox.exec("", "cat /proc/sys/kernel/{random/boot_id,hostname}").ok();
    let first = identity();
    let mut follower = sandbox.call("logs", &format!("{counter} --follow")).spawn();
    follower.wait_for("1\n");
    for round in 1..=5 {
        sandbox.exec("", &format!("echo {round} | tee -a disk /dev/shm/memory")).ok();
        if round == 3 {
            sandbox.call("update", "--on-timeout pause --lifetime 1s").ok();
            eventually("it pauses", || sandbox.listed()["state"] == "paused");
            sleep(Duration::from_secs(3));
        }
        sandbox.call("pause", "").ok();
        sandbox.exec("", "true").refused("is paused");
        sandbox.call("resume", "--lifetime 1h").ok();
        let before = unix_ms();
        let clock: u64 = sandbox.exec("", "date +%s%3N").word().parse().unwrap();
        assert!((before - 1000..unix_ms() + 1000).contains(&clock), "{clock} at {before}");
        counts_on(&sandbox, &counter);
    }
    assert_eq!(sandbox.exec("", "cat disk /dev/shm/memory").ok(), "1\n2\n3\n4\n5\n".repeat(2));
    assert_eq!(identity(), first);
    sandbox.call("signal", &format!("{counter} KILL")).ok();
    assert_eq!(follower.finish().expect(0).text(), sandbox.call("logs", &counter).ok());

    let sleeper = sandbox.exec("--detach", "sleep 600").word();
    sandbox.call("pause", "").ok();
    sandbox.call("resume", "--reboot").ok();
    assert_ne!(identity(), first);
    sandbox.exec("", "echo 6 >>disk; [ ! -e /dev/shm/memory ]").ok();
    sandbox.call("logs", &format!("{sleeper} --follow")).ok();
    sandbox.call("pause", "").ok();
    sandbox.call("resume", "").ok();
    assert_eq!(sandbox.exec("", "cat disk").ok(), "1\n2\n3\n4\n5\n6\n");
}

/// What the VMM has of its own, since the snapshot that it maps is a file.
fn private_mib(vmm: i32) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{vmm}/status")).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
    line.trim().trim_end_matches(" kB").parse::<u64>().unwrap() >> 10
}

#[test]
fn the_host_gets_memory_back_and_a_pause_stores_only_what_was_dirtied() {
    let fleet = Fleet::exclusive();
    let sandbox = fleet.sandbox("");
    let vmm = Footprint::of(&fleet).vmm(&sandbox.id);
    sandbox.exec("", "head -c 96M /dev/zero >/dev/shm/freed").ok();
    let full = private_mib(vmm);
    sandbox.exec("", "rm /dev/shm/freed").ok();
    eventually("the host has it back", || private_mib(vmm) + 64 < full);

    let sum = "md5sum /dev/shm/kept";
    let kept = sandbox.exec("", &format!("head -c 16M /dev/urandom >/dev/shm/kept; {sum}")).ok();
    let saved_mib = || {
        sandbox.call("pause", "").ok();
        sandbox.listed()["saved_bytes"].as_u64().unwrap() >> 20
    };
    let first = saved_mib();
    assert!((16..24).contains(&first), "it stored {first} MiB");
    eventually("the VMM has gone", || !is_alive(vmm));
    assert_eq!(fleet.worker()["sandboxes"], 0);
    fleet.crash("worker-1");
    sandbox.call("resume", "").ok();
    assert_eq!(sandbox.exec("", sum).ok(), kept);
    let second = saved_mib();
    assert!(second < 8, "it stored {second} MiB");
    sandbox.kill().ok();
    sandbox.call("resume", "").refused("has ended");
}

#[test]
fn copies_share_their_past_and_nothing_else() {
    let fleet = Fleet::exclusive();
    let original = fleet.sandbox("--tag job=fork --public 80 --allow first.test");
    let counter = original.exec("--detach", &format!("echo past >note; {COUNTER}")).word();
    original.wait_for_log(&counter, "1\n");
    let mut all = original.fork("--count 2 --tag copy=yes --allow second.test");
    all.insert(0, original);
    let mut identities = BTreeSet::new();
    for (index, sandbox) in all.iter().enumerate() {
        let script = format!(
            "echo {index} >>note; head -c 16 /dev/urandom | base64; cat /proc/sys/kernel/{{random/boot_id,hostname}}"
        );
        identities.extend(sandbox.exec("", &script).ok().lines().map(String::from));
    }
    assert_eq!(identities.len(), 9, "{identities:?}");
    all[1].call("egress", "--none").ok();
    let settings = |sandbox: &Sandbox| {
        json!(["allow", "public_ports", "tags"].map(|field| sandbox.listed()[field].take()))
    };
    assert_eq!(settings(&all[0]), json!([["first.test"], [80], {"job": "fork"}]));
    assert_eq!(settings(&all[1]), json!([[], [], {"job": "fork", "copy": "yes"}]));
    assert_eq!(all[2].listed()["allow"], json!(["second.test"]));
    for (index, sandbox) in all.into_iter().enumerate() {
        counts_on(&sandbox, &counter);
        assert_eq!(sandbox.exec("", "cat note").ok(), format!("past\n{index}\n"));
    }
    assert!(fleet.list("snapshot").is_empty());
}

#[test]
fn a_fork_stores_nothing_and_a_copy_of_a_copy_stores_its_whole_past() {
    let fleet = Fleet::exclusive();
    let stored_mib = || fleet.list("tenant").remove(0)["in_use"]["storage_mib"].as_u64().unwrap();
    let sums = "md5sum /dev/shm/* *";
    let write = |sandbox: &Sandbox, name| {
        let script = format!("head -c 4M /dev/urandom | tee /dev/shm/{name} >{name}; {sums}");
        sandbox.exec("", &script).ok()
    };
    let original = fleet.sandbox("");
    // The first fork stores the template's snapshot.
    drop(original.fork(""));
    let before = stored_mib();
    write(&original, "first");
    let child = original.fork("").remove(0);
    write(&original, "later");
    drop(original);
    let written = write(&child, "second");
    let copies = child.fork("--count 2");
    drop(child);
    assert!(stored_mib() <= before + 1);

    // The worker forgets all but its journals, before the pauses and again after them.
    fleet.crash("worker-1");
    let stored = Vec::from_iter(copies.iter().map(|copy| {
        eventually("the worker is back", || copy.exec("", "true").finish().status == Some(0));
        copy.call("pause", "").ok();
        stored_mib() - before
    }));
    assert!(stored[0] >= 16 && stored[1] < stored[0] + 8, "they share nothing: {stored:?}");
    fleet.crash("worker-1");
    for copy in copies {
        copy.call("resume", "").ok();
        assert_eq!(copy.exec("", sums).ok(), written);
        copy.call("pause", "").ok();
        copy.call("resume", "--reboot").ok();
        assert!(written.ends_with(&copy.exec("", "md5sum first second").ok()));
    }
}

#[test]
fn a_command_streams_on_through_a_snapshot() {
    let fleet = Fleet::exclusive();
    let (sandbox, data) = (fleet.sandbox(""), noise(6 << 20));
    let mut cat = sandbox.exec("", "cat").with_stdin().spawn();
    let (mut pieces, mut snapshots) = (data.chunks(2 << 20), Vec::new());
    cat.send(pieces.next().unwrap());
    for piece in pieces {
        let mut snapshot = sandbox.call("snapshot", "").spawn();
        for part in piece.chunks(32 << 10) {
            cat.send(part);
            if !snapshot.has_ended() {
                sleep(Duration::from_millis(20));
            }
        }
        snapshots.push(snapshot.finish().expect(0).text().trim_end().to_owned());
    }
    cat.close_stdin();
    assert!(cat.finish().expect(0).stdout == data, "the stream has changed");
    let listed = fleet.list("snapshot");
    assert_eq!(column(&listed, "id"), snapshots);
    for id in snapshots {
        row(&listed, json!({"id": id, "sandbox": sandbox.id}));
        fleet.mayfly(&format!("snapshot delete {id}")).ok();
    }
}
