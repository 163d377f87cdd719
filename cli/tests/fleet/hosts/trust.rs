//! What root lets a worker do to this machine, with a step that installs nothing.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, thread};

use mayfly_worker::Trust;
use mayfly_worker::jail::helper::Settings;
use mayfly_worker::jail::installer::Request;
use mayfly_worker::jail::{Jails, Program};

use crate::harness::{
    Cluster, as_root, binary, debian_kernels, eventually, folder_on_disk, sha256,
};

fn write(path: PathBuf, mode: u32, text: &str) -> PathBuf {
    fs::write(&path, text).unwrap();
    fs::set_permissions(&path, PermissionsExt::from_mode(mode)).unwrap();
    path
}

fn step(folder: &Path, script: &str) -> PathBuf {
    write(folder.join("step"), 0o755, &format!("#!/bin/sh\ncd ${{0%/*}}\n{script}\n"))
}

#[test]
fn the_helper_makes_jails_during_an_install() {
    as_root(|| {
        let folder = folder_on_disk();
        let path = |name| folder.path().join(name);
        let trust = Trust {
            digests: Some(write(path("digests"), 0o644, "")),
            kernel_step: Some(step(
                folder.path(),
                "touch busy; while [ -e busy ]; do sleep .1; done",
            )),
            ..Trust::default()
        };
        let (key, program) = (mayfly_proto::id::random_text(16), Program::Qemu("/bin/true".into()));
        let jails =
            Jails::start(&binary(), &Settings { key, worker_uid: 0, program, trust }).unwrap();
        let version = rustix::system::uname().release().to_string_lossy().into();
        let asker = Arc::clone(&jails);
        let install = thread::spawn(move || asker.ask_installer(&Request::Kernel { version }, &[]));
        eventually("the step runs", || path("busy").exists());

        tokio::runtime::Runtime::new().unwrap().block_on(async {
            jails.make().await.unwrap().destroy().await;
            assert!(!install.is_finished());
            fs::remove_file(path("busy")).unwrap();
            install.join().unwrap().unwrap();
            jails.dismantle().await.unwrap();
        });
    });
}

#[test]
fn a_worker_does_not_start_with_trust_that_others_could_change() {
    as_root(|| {
        let mut fleet = Cluster::start(1, "");
        let (open, step) = (write(fleet.path("open"), 0o777, ""), step(&fleet.path(""), "false"));
        let (open, step) = (open.display(), step.display());
        for (name, options, words) in [
            ("w1", format!("--trust-digests {open} --host-kernel-step {step}"), "use chmod"),
            ("w2", format!("--trust-apt --host-kernel-step {open}"), "use chmod"),
            ("w3", format!("--trust-digests {open}s --host-kernel-step {step}"), "No such file"),
        ] {
            let worker = fleet.worker(name, 1, &options);
            worker.start();
            worker.fails_with(words);
        }
    });
}

#[test]
fn a_step_that_fails_rolls_back_with_its_last_words() {
    as_root(|| {
        let [_, (version, package)] = debian_kernels();
        let mut fleet = Cluster::start(1, "");
        let digests = write(fleet.path("digests"), 0o644, &sha256(&fs::read(&package).unwrap()));
        let script = r#"[ $1 = confirm ] || { seq 9999; echo "no room for $2"; exit 1; }"#;
        let (digests, step) = (digests.display(), step(&fleet.path(""), script));
        let options = format!("--trust-digests {digests} --host-kernel-step {}", step.display());
        fleet.add_worker("w1", 1, &options);
        fleet.mayfly("kernel add").args(package.to_str()).ok();

        let start = fleet.mayfly(&format!("rollout start --host-kernel {version} --watch --json"));
        let rollout = start.finish().expect(1).json();
        assert_eq!(rollout["state"], "rolled_back");
        let reason = rollout["reason"].as_str().unwrap();
        assert!(
            reason.contains(&format!("no room for {version}")) && reason.len() < 1500,
            "{reason}"
        );
        fleet.await_state("w1", "ready");
    });
}
