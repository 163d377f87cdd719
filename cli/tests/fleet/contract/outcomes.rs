//! Every way in which a task can end, as a status, a line on stderr and JSON.

use serde_json::json;

use crate::harness::{Fleet, Footprint, SMALL, isolation};

#[test]
fn the_exit_code_is_passed_on_in_silence() {
    let fleet = Fleet::shared();
    for code in [0, 1, 125, 255] {
        assert_eq!(fleet.run("", &format!("exit {code}")).finish().expect(code).stderr, "");
    }
}

#[test]
fn a_json_result_tells_the_whole_story() {
    let fleet = Fleet::shared();
    let end = fleet.run("--json", r"uname -r; printf 'a\xff' >&2; sleep 0.2; exit 3").finish();
    let result = end.expect(3).json();
    let expected = json!({
        "outcome": "exited", "exit_code": 3, "signal": null, "reason": null, "truncated": false,
        "stderr": "a\u{fffd}", "stderr_base64": "Yf8=", "attempts": 1, "isolation": isolation(),
        "worker": fleet.worker()["name"],
        "stdout": format!("{}\n", result["kernel"].as_str().unwrap()),
    });
    for (field, value) in expected.as_object().unwrap() {
        assert_eq!(result.get(field), Some(value), "{field}");
    }
    assert!(result.get("stdout_base64").is_none() && result["warm"].is_boolean());
    assert!(!result["id"].as_str().unwrap().is_empty());
    assert!(result["queue_ms"].is_f64() && result["start_ms"].is_f64());
    assert!(result["run_ms"].as_f64().unwrap() >= 200.0);
}

#[test]
fn a_program_that_cannot_run_exits_as_in_a_shell() {
    let fleet = Fleet::shared();
    fleet.mayfly("run -- no-such-program").finish().expect(127).says("no-such-program");
    fleet.mayfly("run -- /etc/passwd").finish().expect(126).says("/etc/passwd");
}

#[test]
fn a_signal_ends_as_signaled() {
    let end = Fleet::shared().run("--json", "kill -KILL $$").finish().expect(137);
    let result = end.json();
    assert_eq!((&result["outcome"], &result["signal"]), (&json!("signaled"), &json!(9)));
    assert!(result["exit_code"].is_null() && end.stderr.is_empty());
}

#[test]
fn running_too_long_ends_as_timeout() {
    let end = Fleet::shared().run("--json --timeout 1s", "trap '' TERM; sleep 600").finish();
    assert_eq!(end.expect(124).says("timeout").json()["outcome"], "timeout");
}

#[test]
fn using_all_memory_ends_as_oom() {
    let end = Fleet::shared().run(&format!("--json {SMALL}"), "tail /dev/zero; true").finish();
    assert_eq!(end.expect(137).says("oom").json()["outcome"], "oom");
}

#[test]
fn a_guest_kernel_panic_ends_as_crashed_and_earns_no_retry() {
    let fleet = Fleet::shared();
    let end = fleet.run("--json --profile root", "echo c >/proc/sysrq-trigger; sleep 600").finish();
    let result = end.expect(125).says("crashed").json();
    assert_eq!((&result["outcome"], &result["attempts"]), (&json!("crashed"), &json!(1)));
}

#[test]
fn killing_a_sandbox_cancels_its_command() {
    let fleet = Fleet::shared();
    let sandbox = fleet.sandbox("");
    let mut command = sandbox.exec("--json", "touch started; sleep 600").spawn();
    sandbox.wait_until("[ -e started ]");
    sandbox.kill().ok();
    assert_eq!(command.finish().expect(130).says("cancelled").json()["outcome"], "cancelled");
}

#[test]
fn a_vmm_killed_from_outside_is_the_fault_of_the_fleet() {
    let fleet = Fleet::exclusive();
    let mut task = fleet.run("", "echo started; sleep 600").spawn();
    task.wait_for("started");
    Footprint::of(&fleet).signal_vmms("KILL");
    assert_eq!(task.finish().expect(125).says("infra_error").text(), "started\n");
    // The warm VMs died too, and no task may be handed one of them.
    assert_eq!(fleet.run("", "echo next").ok(), "next\n");
}
