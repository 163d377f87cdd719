//! Nodes die, and the work on them goes on.

use std::time::{Duration, Instant};

use rustix::process::Signal;

use crate::harness::{Fleet, Footprint, Process, eventually, is_alive};

fn numbers(range: std::ops::RangeInclusive<usize>) -> String {
    range.map(|number| format!("{number}\n")).collect()
}

fn wait_for_more_lines(task: &mut Process) {
    task.wait_for(&format!("\n{}\n", task.stdout().lines().count() + 10));
}

fn streams_survive_a_crash_of(node: &str) {
    let fleet = Fleet::exclusive();
    let script = "(until [ -e stop ]; do echo $((++n)); sleep 0.02; done; echo end $n) &
        cat >&2; touch stop; wait";
    let mut task = fleet.run("", script).with_stdin().spawn();
    wait_for_more_lines(&mut task);
    task.send(numbers(1..=50_000));
    fleet.crash(node);
    task.send(numbers(50_001..=100_000));
    wait_for_more_lines(&mut task);
    task.close_stdin();

    let end = task.finish().expect(0);
    let last = end.text().lines().count() - 1;
    assert_eq!(end.text(), format!("{}end {last}\n", numbers(1..=last)));
    assert!(end.stderr == numbers(1..=100_000), "stdin was not echoed exactly");
}

fn a_sandbox_survives_a_crash_of(node: &str) {
    let fleet = Fleet::exclusive();
    let sandbox = fleet.sandbox("");
    sandbox.exec("", "echo kept >note; sleep 600 & echo $! >pid").ok();
    fleet.crash(node);
    assert_eq!(sandbox.exec("", "kill -0 $(<pid) && cat note").ok(), "kept\n");
    assert!(fleet.list("sandbox").iter().any(|listed| listed["id"] == sandbox.id));
    sandbox.kill().ok();
    assert_eq!(fleet.run("", "echo new").ok(), "new\n");
}

#[test]
fn no_byte_is_lost_or_doubled_when_the_worker_is_killed() {
    streams_survive_a_crash_of("worker-1");
}

#[test]
fn no_byte_is_lost_or_doubled_when_the_scheduler_is_killed() {
    streams_survive_a_crash_of("scheduler-1");
}

#[test]
fn a_sandbox_lives_on_when_the_worker_is_killed() {
    a_sandbox_survives_a_crash_of("worker-1");
}

#[test]
fn a_sandbox_lives_on_when_the_scheduler_is_killed() {
    a_sandbox_survives_a_crash_of("scheduler-1");
}

/// Jails, cgroups, processes and mounts. Demand may grow the pool, so its VMs are left out.
fn census(fleet: &Fleet, host: &Footprint) -> [usize; 4] {
    let warm = usize::try_from(fleet.warm_vms(|_| true)).unwrap();
    // Each has a keeper and a VMM.
    let processes = host.processes().len().saturating_sub(2 * warm);
    let [jails, cgroups] =
        [host.jails().len(), host.cgroup_count()].map(|count| count.saturating_sub(warm));
    [jails, cgroups, processes, host.mount_count()]
}

fn census_at_rest(fleet: &Fleet, host: &Footprint) -> [usize; 4] {
    fleet.wait_until_warm();
    let (mut counts, mut since) = (census(fleet, host), Instant::now());
    eventually("the worker is at rest", || {
        let now = census(fleet, host);
        if now != counts {
            (counts, since) = (now, Instant::now());
        }
        since.elapsed() > Duration::from_secs(3)
    });
    counts
}

#[test]
fn churn_and_crashes_leave_nothing_on_the_host() {
    let _quiet = Fleet::exclusive();
    let fleet = Fleet::start();
    let host = Footprint::of(&fleet);
    let before = census_at_rest(&fleet, &host);

    for _ in 0..2 {
        let mut tasks = [(); 3].map(|()| fleet.run("", "echo started; sleep 1").spawn());
        tasks[0].wait_for("started");
        fleet.crash("worker-1");
        for task in &mut tasks {
            task.finish().expect(0);
        }
        fleet.run("--timeout 100ms", "sleep 600").finish().expect(124);
        drop(fleet.sandbox(""));
    }
    eventually(&format!("the host holds no more than {before:?}"), || {
        census(&fleet, &host).iter().zip(before).all(|(&now, before)| now <= before)
    });

    let _live = fleet.sandbox("");
    let mut processes = host.processes();
    assert!(!processes.is_empty() && !host.jails().is_empty());
    processes.extend(["scheduler-1", "worker-1"].map(|node| fleet.pid(node).unwrap()));
    fleet.terminate();
    assert_eq!((host.jails(), host.cgroups(), host.mount_count()), (vec![], vec![], 0));
    assert_eq!(processes.into_iter().find(|&pid| is_alive(pid)), None);
}

#[test]
fn waiting_for_input_through_an_outage_uses_none_of_the_time_limit() {
    let fleet = Fleet::exclusive();
    let mut task = fleet.run("--timeout 10s", "echo started; cat").with_stdin().spawn();
    task.wait_for("started");
    // With its caller frozen too, nobody comes back to the command for longer than its limit.
    task.signal(Signal::STOP);
    fleet.crash("scheduler-1");
    std::thread::sleep(Duration::from_secs(11));
    task.signal(Signal::CONT);
    task.send("data");
    task.close_stdin();
    assert_eq!(task.finish().expect(0).text(), "started\ndata");
}

#[test]
fn a_cancel_that_is_cut_off_by_a_restart_spares_the_sandbox() {
    let fleet = Fleet::exclusive();
    let sandbox = fleet.sandbox("");
    let mut command = sandbox.exec("", "echo started; sleep 600").spawn();
    command.wait_for("started");
    let host = Footprint::of(&fleet);
    host.signal_vmms("STOP");
    command.signal(Signal::INT);
    std::thread::sleep(Duration::from_secs(1));
    fleet.crash("worker-1");
    host.signal_vmms("CONT");
    command.finish().expect(130);
    sandbox.wait_until("! pgrep -x sleep >/dev/null");
}
