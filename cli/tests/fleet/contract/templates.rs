//! A template from an image of this machine's own programs.

use std::fs;
use std::path::PathBuf;

use serde_json::json;

use crate::harness::{Fleet, Footprint, Layer, eventually, row, saved_image};

#[test]
fn an_image_runs_with_its_settings_and_with_its_start_command_under_way() {
    let (fleet, folder) = (Fleet::shared(), tempfile::tempdir().unwrap());
    let layer = Layer::of_programs(&["/bin/sh", "/bin/sleep", "/usr/bin/id"]).folder("srv");
    let config = json!({"Env": ["GREETING=hello"], "User": "1234:5678", "WorkingDir": "/srv"});
    fs::write(folder.path().join("tiny.tar"), saved_image(config, &[&layer.finish()])).unwrap();
    let build = || {
        let build = fleet.mayfly("template build tiny --image tiny.tar").in_folder(&folder);
        build
            .args(["--start", "echo $$ >pid; exec sleep 1d", "--ready", "[ -s pid ]"])
            .finish()
            .expect(0)
    };
    assert_eq!(build().text(), "tiny\n");
    assert_eq!(build().stderr, "");

    let script = "read pid <pid; kill -0 $pid && echo $GREETING $(id -u):$(id -g) $(pwd -P)";
    assert_eq!(
        fleet.mayfly("run --template tiny -- sh -c").args([script]).ok(),
        "hello 1234:5678 /srv\n"
    );
    row(&fleet.list("template"), json!({"name": "tiny"}));
    fleet.mayfly("template delete tiny").ok();
    fleet.mayfly("run --template tiny -- id").refused("no template");
}

/// The start command leaves a line each time, and refuses a third.
fn build_server(fleet: &Fleet, name: &str) {
    let folder = tempfile::tempdir().unwrap();
    let layer = Layer::of_programs(&["/bin/sh", "/bin/bash", "/bin/sleep", "/bin/cat"]).finish();
    fs::write(folder.path().join("image.tar"), saved_image(json!({}), &[&layer])).unwrap();
    let start = "n=; read n <starts; echo x$n >starts; [ x$n != xxx ] || exit 1
        echo $$ >/dev/shm/pid; exec sleep 1d";
    let build = fleet.mayfly(&format!("template build {name} --image image.tar"));
    build.in_folder(&folder).args(["--start", start, "--ready", "[ -s /dev/shm/pid ]"]).ok();
}

#[test]
fn a_saved_disk_boots_with_every_file_and_with_its_start_command_run_again() {
    let fleet = Fleet::exclusive();
    build_server(&fleet, "rebooted");
    let original = fleet.sandbox("--template rebooted");
    original.exec("", "echo snapshot >note").ok();
    let snapshot = original.call("snapshot", "").word();
    original.kill().ok();
    let copy = fleet.sandbox(&format!("--from {snapshot}"));
    // Its file is still open, and has never been synced.
    let writer =
        copy.exec("--detach", "exec 3>>note; echo open >&3; echo written; sleep 1d").word();
    copy.wait_for_log(&writer, "written\n");
    let reboot = || {
        copy.call("pause", "").ok();
        copy.call("resume", "--reboot").ok();
        copy.exec("", "cat note starts; read pid </dev/shm/pid && kill -0 $pid && echo up; :").ok()
    };
    assert_eq!(reboot(), "snapshot\nopen\nxx\nup\n");
    assert_eq!(reboot(), "snapshot\nopen\nxxx\n");
    copy.kill().ok();
    fleet.mayfly(&format!("snapshot delete {snapshot}")).ok();
    fleet.mayfly("template delete rebooted").ok();
}

#[test]
fn a_start_command_has_a_tenth_of_a_cpu_until_its_vm_has_an_owner() {
    let fleet = Fleet::exclusive();
    build_server(&fleet, "pooled");
    let footprint = Footprint::of(&fleet);
    let throttled = || {
        let is_throttled = |cgroup: &PathBuf| {
            let quota = |name| fs::read_to_string(cgroup.join(name)).unwrap_or_default();
            (quota("cpu.max") + &quota("cpu.cfs_quota_us")).split_whitespace().next()
                == Some("10000")
        };
        let members = |cgroup: PathBuf| fs::read_to_string(cgroup.join("cgroup.procs")).ok();
        String::from_iter(footprint.cgroups().into_iter().filter(is_throttled).filter_map(members))
    };
    fleet.mayfly("run --template pooled -- cat starts").ok();
    eventually("one is pooled", || fleet.warm_vms(|pool| pool["template"] == "pooled") > 0);
    let before = throttled();
    let sandbox = fleet.sandbox("--template pooled");
    let vmm = footprint.vmm(&sandbox.id).to_string();
    assert!(before.lines().any(|pid| pid == vmm), "{vmm} was not among {before:?}");
    assert!(throttled().lines().all(|pid| pid != vmm));
    sandbox.kill().ok();
    fleet.mayfly("template delete pooled").ok();
}
