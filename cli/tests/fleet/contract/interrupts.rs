//! Stopping a command from the caller's side.

use std::io::Read;
use std::net::TcpListener;
use std::time::{Duration, Instant};

use rustix::process::Signal;

use crate::harness::{Fleet, eventually, mayfly};

const FORKS: &str = "setsid sleep 600 & (sleep 600 &); echo forked; sleep 600";

#[test]
fn each_stop_signal_cancels_the_task() {
    let fleet = Fleet::exclusive();
    for signal in [Signal::INT, Signal::TERM, Signal::HUP] {
        let task = fleet.run("", "echo started; sleep 600");
        let mut task = task.with_stdin().on_hangup(libc::SIG_DFL).spawn();
        task.wait_for("started");
        assert!(fleet.list("sandbox").iter().any(|listed| listed["kind"] == "task"));
        task.signal(signal);
        task.finish().expect(130);
        eventually("the task has ended", || fleet.list("sandbox").is_empty());
    }
}

#[test]
fn a_hangup_under_nohup_cancels_nothing() {
    let fleet = Fleet::shared();
    let task = fleet.run("", "echo started; read; echo done");
    let mut task = task.with_stdin().on_hangup(libc::SIG_IGN).spawn();
    task.wait_for("started");
    task.signal(Signal::HUP);
    task.send("\n");
    assert_eq!(task.finish().expect(0).text(), "started\ndone\n");
}

#[test]
fn a_cancelled_command_still_prints_its_json() {
    let fleet = Fleet::shared();
    let sandbox = fleet.sandbox("");
    let mut command = sandbox.exec("--json", "echo so far; touch started; sleep 600").spawn();
    sandbox.wait_until("[ -e started ]");
    command.signal(Signal::INT);
    let result = command.finish().expect(130).json();
    assert_eq!((&result["outcome"], &result["stdout"]), (&"cancelled".into(), &"so far\n".into()));
}

#[test]
fn a_signal_is_heard_while_stdout_is_blocked() {
    let fleet = Fleet::shared();
    let sandbox = fleet.sandbox("");
    let script = "head -c 500K /dev/zero; exec sleep 600";
    let (mut command, stdout) = sandbox.exec("", script).spawn_unread();
    sandbox.wait_until("pgrep -x sleep >/dev/null");
    eventually("output waits in the pipe", || rustix::io::ioctl_fionread(&stdout).unwrap() > 0);
    command.signal(Signal::INT);
    command.finish().expect(130);
    sandbox.wait_until("! pgrep -x sleep >/dev/null");
}

#[test]
fn a_closed_stdout_cancels_quietly() {
    let fleet = Fleet::shared();
    let sandbox = fleet.sandbox("");
    let (mut command, mut stdout) = sandbox.exec("", "yes").spawn_unread();
    stdout.read_exact(&mut [0; 2]).unwrap();
    drop(stdout);
    assert_eq!(command.finish().expect(141).stderr, "");
    sandbox.wait_until("! pgrep -x yes >/dev/null");
}

#[test]
fn children_die_with_a_cancelled_command() {
    let fleet = Fleet::shared();
    let sandbox = fleet.sandbox("");
    let mut command = sandbox.exec("", FORKS).spawn();
    sandbox.wait_until("[ $(pgrep -cx sleep) = 3 ]");
    command.signal(Signal::INT);
    command.finish().expect(130);
    sandbox.wait_until("! pgrep -x sleep >/dev/null");
}

#[test]
fn children_die_with_a_command_that_times_out() {
    let fleet = Fleet::shared();
    let sandbox = fleet.sandbox("");
    assert_eq!(sandbox.exec("--timeout 8s", FORKS).finish().expect(124).text(), "forked\n");
    sandbox.wait_until("! pgrep -x sleep >/dev/null");
}

#[test]
fn without_a_fleet_that_answers_a_second_signal_exits_at_once() {
    let mute = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", mute.local_addr().unwrap());
    let mut task =
        mayfly("run -- true").env("MAYFLY_URL", url).env("MAYFLY_API_KEY", "key").spawn();
    let _connection = mute.accept().unwrap();
    let start = Instant::now();
    for _ in 0..4 {
        task.signal(Signal::INT);
        std::thread::sleep(Duration::from_millis(300));
    }
    task.finish().expect(130);
    assert!(start.elapsed() < Duration::from_secs(20), "it waited for the fleet");
}
