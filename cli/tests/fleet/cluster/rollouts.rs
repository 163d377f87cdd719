//! Guest kernels, rolled out and revoked. They are two real ones from Debian.

use std::fs;
use std::process::Command;
use std::time::Duration;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::{Cluster, User, column, debian_kernels, eventually, repeat_during, row, tool};

/// Runs one task after another until `work` returns. All must succeed at the first attempt. Returns
/// the kernels that they saw.
fn under_load(user: User, work: impl FnOnce()) -> Vec<String> {
    let run = || {
        let result = user.mayfly("run --json uname -r").finish().expect(0).json();
        let kernel = result["stdout"].as_str().unwrap().trim_end();
        assert_eq!(json!([result["kernel"], result["attempts"]]), json!([kernel, 1]), "{result}");
        kernel.to_owned()
    };
    let first = run();
    let meanwhile = repeat_during(Duration::ZERO, run, work);
    [vec![first], meanwhile, vec![run()]].concat()
}

fn states(rollout: &Value) -> Vec<String> {
    column(rollout["workers"].as_array().unwrap(), "state")
}

fn await_steps(user: &User, wanted: &[&str]) {
    for (place, state) in wanted.iter().enumerate() {
        eventually(&format!("worker {place} is {state}"), || {
            states(&user.rollout())[place] == *state
        });
    }
}

fn guest_kernel(user: &User, version: &str) -> Value {
    row(&user.list("kernel list"), json!({"part": "guest-kernel", "version": version})).clone()
}

#[test]
fn a_rollout_outlives_its_leader_and_fails_no_task() {
    let [(old, _), (new, package)] = debian_kernels();
    let mut cluster = Cluster::start(3, "");
    cluster.add_worker("w1", 2, "--label zone=a");
    cluster.add_worker("w2", 2, "--label zone=b");
    cluster.grant("default", "root");
    fs::write(cluster.path("Dockerfile"), "FROM base\n").unwrap();
    fs::create_dir(cluster.path("context")).unwrap();
    cluster
        .mayfly("template build early --dockerfile Dockerfile --context context")
        .in_folder(cluster.path(""))
        .ok();

    for _ in 0..2 {
        assert_eq!(cluster.mayfly("kernel add").args(package.to_str()).word(), new);
    }
    let digest = tool(Command::new("sha256sum").arg(&package));
    assert_eq!(guest_kernel(&cluster, &new)["sha256"], digest[..64]);
    let start = format!("rollout start --guest-kernel {new} --soak 2s --json");
    let plan = cluster.mayfly(&format!("{start} --dry-run")).finish().expect(0).json();
    assert_eq!(column(plan["workers"].as_array().unwrap(), "wave"), ["0", "1"]);
    cluster.mayfly("rollout status").refused("no rollout");

    let kernels = under_load(User::clone(&cluster), || {
        cluster.mayfly(&start).ok();
        let mut watch = cluster.mayfly("rollout status --watch").spawn();
        await_steps(&cluster, &["done"]);
        let leader = cluster.leader();
        cluster.node(&leader).stop(Signal::KILL);
        await_steps(&cluster, &["done", "done"]);
        watch.finish().expect(0).mentions("done, with 2 of 2 workers upgraded");
    });
    assert_eq!([kernels.first(), kernels.last()], [Some(&old), Some(&new)]);
    assert_eq!(cluster.mayfly("run --template early uname -r").word(), new);
    let listed = guest_kernel(&cluster, &new);
    assert_eq!(json!([listed["state"], listed["workers"]]), json!(["current", ["w1", "w2"]]));
    cluster.mayfly(&format!("kernel remove {new}")).refused(&new);

    cluster.node("w1").stop(Signal::KILL);
    cluster.bring_up("w1");
    assert_eq!(cluster.mayfly("run --label zone=a uname -r").word(), new);
    cluster.add_worker("late", 1, "");
    eventually("a new worker catches up", || cluster.listed("late")["kernel"] == new);

    let totals = cluster.list(&format!("audit --kernel {new} --totals")).remove(0);
    let on_new = kernels.iter().filter(|&kernel| *kernel == new).count() + 2;
    assert_eq!(json!([totals["started"], totals["ended"]]), json!([on_new, on_new]));
}

#[test]
fn a_kernel_that_fails_its_gate_stops_at_the_canary() {
    let [(old, _), (new, package)] = debian_kernels();
    let mut cluster = Cluster::with_slots(2);
    cluster.add_worker("w2", 2, "");
    let unpacked = cluster.path("unpacked");
    tool(Command::new("dpkg-deb").arg("--extract").args([&package, &unpacked]));
    let image = unpacked.join(format!("boot/vmlinuz-{new}"));
    let mut damaged = fs::read(&image).unwrap();
    damaged[1 << 20..2 << 20].fill(0);
    fs::write(&image, damaged).unwrap();
    let add = format!("kernel add --image boot/vmlinuz-{new} --modules .");
    assert_eq!(cluster.mayfly(&add).in_folder(&unpacked).word(), new);

    let roll_back = |check: &str, reason: &str| {
        cluster.mayfly(&format!("rollout start --guest-kernel {new} --check")).args([check]).ok();
        eventually("it ends", || cluster.rollout()["ended"].is_string());
        let rollout = cluster.mayfly("rollout status --watch --json").finish().expect(1).json();
        assert_eq!(rollout["state"], "rolled_back");
        assert!(rollout["reason"].as_str().unwrap().contains(reason), "{rollout}");
        assert_eq!(states(&rollout)[1], "waiting");
    };
    let kernels = under_load(User::clone(&cluster), || {
        roll_back("true", "w1");
        let add_whole = || cluster.mayfly("kernel add").args(package.to_str());
        add_whole().refused("another");
        cluster.mayfly(&format!("kernel remove {new}")).ok();
        add_whole().ok();
        roll_back("echo not this one; exit 3", "not this one");
    });
    assert!(kernels.iter().all(|kernel| *kernel == old), "{kernels:?}");
    assert_eq!(guest_kernel(&cluster, &old)["workers"], json!(["w1", "w2"]));
}

#[test]
fn a_revoked_kernel_runs_nothing_past_its_deadline_and_no_file_is_lost() {
    let [(old, _), (new, package)] = debian_kernels();
    let cluster = Cluster::with_slots(6);
    let [live, paused] = [(); 2].map(|()| cluster.sandbox(""));
    for sandbox in [&live, &paused] {
        sandbox.exec("", "echo kept | tee note >/tmp/note; sleep 600 & echo $! >pid").ok();
    }
    let snapshot = paused.call("snapshot", "").word();
    paused.call("pause", "").ok();
    let mut task = cluster.mayfly("run").script("echo up; sleep 600").spawn();
    task.wait_for("up");

    cluster.mayfly("kernel add").args(package.to_str()).ok();
    let start = format!("rollout start --guest-kernel {new} --soak 0s --watch");
    cluster.mayfly(&start).ok();
    cluster.mayfly("rollout rollback --watch").ok();
    assert_eq!(cluster.mayfly("run uname -r").word(), old);
    cluster.mayfly(&start).ok();
    assert_eq!(live.exec("", "kill -0 $(<pid) && uname -r").word(), old);
    let listed = guest_kernel(&cluster, &old);
    assert_eq!(
        json!([listed["state"], listed["running"], listed["saved"]]),
        json!(["in use", 2, 2])
    );

    let revoke = |deadline| {
        cluster
            .mayfly(&format!("kernel revoke {old} --reason CVE-2030-1 --deadline {deadline}"))
            .ok()
    };
    revoke("1h");
    paused.call("resume", "").finish().expect(0).says("CVE-2030-1");
    let copy = cluster
        .mayfly(&format!("sandbox create --from {snapshot}"))
        .finish()
        .expect(0)
        .says("booted afresh");
    assert_eq!(live.exec("", "uname -r").word(), old);
    assert!(!task.has_ended());

    revoke("3s");
    task.finish().expect(130).says("CVE-2030-1");
    for id in [&paused.id, copy.text().trim_end(), &live.id] {
        let look = cluster
            .mayfly(&format!("sandbox exec {id}"))
            .script("uname -r; cat note /tmp/note; ! pgrep sleep");
        assert_eq!(look.ok(), format!("{new}\nkept\nkept\n"));
    }
    assert!(live.listed()["rebooted"].as_str().unwrap().contains("CVE-2030-1"));
    assert_eq!(guest_kernel(&cluster, &old)["running"], 0);
    let totals = cluster.list(&format!("audit --kernel {old} --totals")).remove(0);
    assert_eq!(json!([totals["started"], totals["ended"]]), json!([4, 4]));

    cluster.mayfly("rollout rollback --watch").refused("revoked");
    cluster.mayfly(&format!("rollout start --guest-kernel {old}")).refused("revoked");
    assert_eq!(cluster.mayfly("run uname -r").word(), new);
}

#[test]
fn what_can_not_be_rolled_out_is_refused_with_its_cause() {
    let [(old, _), (new, package)] = debian_kernels();
    let cluster = Cluster::with_slots(1);
    cluster.mayfly(&format!("rollout start --guest-kernel {new}")).refused("mayfly kernel add");
    cluster.mayfly("kernel revoke 1.2.3 --reason typo").refused("1.2.3");
    let lab = cluster.tenant("lab", "");
    lab.mayfly("kernel add").args(package.to_str()).refused("admin");
    cluster.mayfly("kernel add").args(package.to_str()).ok();
    for words in [
        format!("rollout start --guest-kernel {new}"),
        format!("kernel revoke {old} --reason mine"),
        "kernel list".into(),
    ] {
        lab.mayfly(&words).refused("admin");
    }
    cluster.mayfly(&format!("rollout start --host-kernel {new} --dry-run")).refused("--trust");
    cluster.mayfly(&format!("rollout start --firecracker {new}")).refused(&new);

    let revoke = format!("kernel revoke {old} --reason CVE-2030-2 --only guest");
    cluster.mayfly(&revoke).finish().expect(0).mentions("the guest kernel of w1");
    cluster.mayfly("run true").refused("CVE-2030-2");
    cluster.mayfly(&format!("rollout start --guest-kernel {new} --soak 0s")).ok();
    assert_eq!(cluster.mayfly("run uname -r").word(), new);
    let actions = column(&cluster.list("audit --kind admin"), "action");
    for action in ["add-package", "revoke", "start-rollout"] {
        assert!(actions.iter().any(|known| known == action), "{actions:?}");
    }
}
