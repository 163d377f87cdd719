//! Limits hold, and what runs into them harms nothing else.

use crate::harness::{Fleet, SMALL};

#[test]
fn a_vm_has_the_cpus_and_memory_that_were_asked_for() {
    let fleet = Fleet::shared();
    for (size, cpus, memory_mib) in [("", 1, 512), (SMALL, 2, 256)] {
        let printed = fleet.run(size, "nproc; grep MemTotal /proc/meminfo").ok();
        let numbers: Vec<u64> = printed.split_whitespace().flat_map(str::parse).collect();
        assert_eq!(numbers[0], cpus);
        // The kernel keeps a share for itself.
        assert!((memory_mib * 6 / 10..=memory_mib).contains(&(numbers[1] / 1024)), "{printed}");
    }
}

#[test]
fn the_disk_holds_more_than_the_memory_could() {
    let script =
        "fallocate -l 600M /task/big && fallocate -l 600M /tmp/big && du -cm /task/big /tmp/big";
    let printed = Fleet::shared().run("", script).ok();
    let total = printed.lines().last().unwrap().split('\t').next().unwrap();
    assert!(total.parse::<u32>().unwrap() >= 1200, "{printed}");
}

#[test]
fn a_full_disk_is_an_error_inside_the_task() {
    let end = Fleet::shared().run(SMALL, "head -c 65M /dev/zero >big").finish().expect(1);
    assert!(end.stderr.contains("No space left on device"), "{}", end.stderr);
}

#[test]
fn a_sandbox_answers_after_a_command_used_all_of_its_memory() {
    let fleet = Fleet::shared();
    let sandbox = fleet.sandbox(SMALL);
    sandbox.exec("", "tail /dev/zero").finish().expect(137).says("oom");
    assert_eq!(sandbox.exec("", "echo alive").ok(), "alive\n");
}

#[test]
fn a_sandbox_answers_while_a_command_uses_all_of_its_cpu() {
    let fleet = Fleet::shared();
    let sandbox = fleet.sandbox("");
    let script = "for _ in {1..8}; do while :; do :; done & done; echo busy; wait";
    let mut spinner = sandbox.exec("", script).spawn();
    spinner.wait_for("busy");
    assert_eq!(sandbox.exec("", "echo alive").ok(), "alive\n");
}

#[test]
fn forks_past_the_process_limit_fail() {
    let script = "exec python3 -c '
import os, signal
for children in range(50):
    try:
        os.fork() or signal.pause()
    except BlockingIOError:
        break
print(children)'";
    assert_eq!(Fleet::shared().run("--max-processes 10", script).ok(), "9\n");
}

#[test]
fn a_fork_bomb_times_out_while_its_neighbour_answers() {
    let fleet = Fleet::exclusive();
    let neighbour = fleet.sandbox("");
    let script = "exec 2>/dev/null; f() { f | f & }; f; echo lit; exec sleep 600";
    let mut bomb = fleet.run("--max-processes 100 --timeout 15s", script).spawn();
    bomb.wait_for("lit");
    assert_eq!(neighbour.exec("", "echo alive").ok(), "alive\n");
    bomb.finish().expect(124).says("timeout");
}

#[test]
fn endless_output_is_truncated_and_times_out_while_its_neighbour_answers() {
    let fleet = Fleet::exclusive();
    let neighbour = fleet.sandbox("");
    let mut flood = fleet.run("--max-output 256K --timeout 15s", "yes").spawn();
    flood.wait_for("y\n");
    assert_eq!(neighbour.exec("", "echo alive").ok(), "alive\n");
    let end = flood.finish().expect(124);
    assert_eq!(end.stdout.len(), 256 << 10);
    assert!(end.stderr.contains("truncated") && end.stderr.contains("timeout"), "{}", end.stderr);
}

#[test]
fn a_task_goes_on_past_its_output_limit() {
    let end = Fleet::shared().run("--json --max-output 4", "seq 100000; echo end >&2").finish();
    let result = end.expect(0).says("truncated").json();
    assert_eq!((&result["stdout"], &result["stderr"]), (&"1\n2\n".into(), &"end\n".into()));
    assert_eq!(result["truncated"], true);
}
