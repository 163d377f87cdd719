//! Tripwires, the reactions to them, and quarantine.

use std::fs;
use std::process::Command;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::harness::{
    Footprint, Lab, eventually, files_holding, is_alive, isolation, listed, row, tool,
};

/// Each line of `table` is a tripwire, its severity, a word of its detail, and a command that trips it.
fn each_trips(profile: &str, table: &str) {
    Lab::shared(|lab, _| {
        let sandbox = lab.sandbox(&format!("--profile {profile}"));
        let exec = |script: &str| {
            sandbox.exec("--json", &format!("{script}; true")).finish().expect(0).json()
        };
        let ordinary = "uname -a; id; ps ax; df; ls -l / /proc /dev /run; cat /proc/{cpuinfo,meminfo,version,mounts}";
        assert_eq!(exec(ordinary)["alerts"], json!([]));
        for line in table.lines() {
            let [tripwire, severity, word, script] = Vec::from_iter(line.trim().splitn(4, ' '))[..]
            else {
                panic!("{line}")
            };
            let result = exec(script);
            let [tripwires, severities, details] = ["tripwire", "severity", "detail"]
                .map(|field| listed(&result, "alerts", field).join(" "));
            assert!(
                tripwires == tripwire && severities == severity && details.contains(word),
                "{line}: {result}"
            );
        }
        let audit = || lab.list(&format!("audit --id {} --kind alert", sandbox.id));
        eventually("each is in the audit log", || audit().len() >= table.lines().count());
    });
}

#[test]
fn each_tripwire_of_a_root_guest_has_its_severity() {
    each_trips(
        "root",
        "runtime-socket high docker.sock test -S /var/run/docker.sock
        runtime-socket high containerd.sock curl -s --unix-socket /run/containerd/containerd.sock http://localhost/
        host-mount high /host ls /host
        host-mount high /proc/1/root cat /proc/1/root/etc/hostname
        kernel-internals medium kallsyms head -c 1 /proc/kallsyms
        kernel-internals medium config cat /boot/config-$(uname -r)
        syscall medium init_module perl -e 'syscall(175, 0, 0, 0)'
        syscall medium open_by_handle_at perl -e 'syscall(304, -1, 0, 0)'",
    );
}

#[test]
fn a_strict_guest_trips_them_too_and_on_whatever_seccomp_refuses() {
    each_trips(
        "strict",
        "runtime-socket high docker.sock test -S /run/docker.sock
        kernel-internals medium kallsyms head -c 1 /proc/kallsyms
        syscall medium unshare unshare --user true",
    );
}

#[test]
fn a_vmm_that_dies_of_sigsys_is_a_crash_and_an_alert() {
    Lab::shared(|lab, _| {
        let sandbox = lab.sandbox("--profile root");
        let mut command = sandbox.exec("", "echo up; sleep 600").spawn();
        command.wait_for("up");
        let vmm = Footprint::of(&lab.fleet).vmm(&sandbox.id);
        kill_process(Pid::from_raw(vmm).unwrap(), Signal::SYS).unwrap();
        command.finish().expect(125).mentions("crashed");
        // Firecracker can tell this signal from its filter's, and only the kernel can send that one.
        if isolation() == "emulated" {
            let audit = || lab.list(&format!("audit --id {}", sandbox.id));
            eventually("its end is recorded", || {
                audit().iter().any(|event| event["kind"] == "ended")
            });
            row(&audit(), json!({"tripwire": "vmm-seccomp", "severity": "high"}));
        }
    });
}

#[test]
fn a_tenant_chooses_what_each_severity_sets_off() {
    Lab::shared(|lab, site| {
        let tenant =
            lab.tenant_within("wary", "0.0.0.0/0", "--on-medium kill --on-high quarantine");
        let trip = |script: &str| -> (Value, Vec<Value>) {
            let script = site.fill(&format!("curl -s IP; {script}; sleep 600"));
            let result = tenant.root("--json").script(&script).finish().expect(130).json();
            assert_eq!([&result["outcome"], &result["attempts"]], [&json!("cancelled"), &json!(1)]);
            let audit = tenant.list(&format!("audit --id {}", result["id"].as_str().unwrap()));
            row(&audit, json!({"tripwire": "outbound", "reaction": "record"}));
            (result, audit)
        };
        let (killed, audit) = trip("head -c 1 /proc/kallsyms");
        assert!(killed["reason"].as_str().unwrap().contains("kernel-internals"), "{killed}");
        row(&audit, json!({"tripwire": "kernel-internals", "reaction": "kill"}));
        assert!(tenant.list("sandbox list").is_empty());

        let (frozen, audit) = trip("curl -s PRIVATE");
        assert!(frozen["reason"].as_str().unwrap().ends_with(":80"), "{frozen}");
        row(&audit, json!({"tripwire": "closed-address", "reaction": "quarantine"}));
        let all = lab.list("sandbox list");
        let kept = row(&all, json!({"id": frozen["id"], "state": "quarantined", "tenant": "wary"}));
        assert!(kept["evidence"]["bytes"].as_u64().unwrap() > 1 << 20, "{kept}");
        let delete = format!("sandbox evidence {} --delete", frozen["id"].as_str().unwrap());
        tenant.mayfly(&delete).refused("the `admin` scope");
        lab.mayfly(&delete).ok();
        site.assert_untouched();
    });
}

#[test]
fn quarantine_cuts_the_network_and_keeps_memory_and_disk() {
    Lab::shared(|lab, site| {
        let sandbox = lab.sandbox(&site.fill("--profile root --allow IP"));
        let vmm = Footprint::of(&lab.fleet).vmm(&sandbox.id);
        // The markers are put together in the guest, so they are in no command.
        let script =
            "echo in-memory-$((6 * 7)) >/dev/shm/note; echo on-disk-$((6 * 7)) >/root/note; sync
            exec 3<>/dev/tcp/IP/9; for _ in {1..6000}; do echo more >&3; sleep 0.1; done";
        let mut command = sandbox.exec("", &site.fill(script)).spawn();
        eventually("it is sending", || site.bytes() > 0);

        let digest = sandbox.call("quarantine", "--reason suspicious").word();
        command.finish().expect(130).mentions("suspicious");
        eventually("the VM and its connection are gone", || {
            !is_alive(vmm) && site.events("end").len() == 1
        });
        assert_eq!(sandbox.exec("", "echo ran").finish().expect(125).text(), "");
        let all = lab.list("sandbox list");
        assert_eq!(
            row(&all, json!({"id": sandbox.id, "state": "quarantined"}))["evidence"]["digest"],
            digest
        );

        let folder = lab.internet.path("evidence");
        fs::create_dir(&folder).unwrap();
        lab.tenant("nosy", "")
            .mayfly(&format!("sandbox evidence {} --save stolen", sandbox.id))
            .in_folder(&folder)
            .refused("there is no");
        sandbox.call("evidence", "--save ../evidence.tar").in_folder(&folder).ok();
        assert_eq!(
            blake3::hash(&fs::read(folder.with_extension("tar")).unwrap()).to_string(),
            digest
        );
        tool(Command::new("tar").args(["-xf", "../evidence.tar"]).current_dir(&folder));
        assert_eq!(files_holding("in-memory-42", &[], &[&folder]), [folder.join("memory")]);
        assert!(files_holding("on-disk-42", &[], &[&folder]).contains(&folder.join("disk")));
        assert!(fs::read_to_string(folder.join("about.json")).unwrap().contains(&sandbox.id));

        sandbox.call("evidence", "--delete").ok();
        assert!(!lab.mayfly("sandbox list").ok().contains(&sandbox.id));
        assert!(
            !lab.fleet.path(&format!("worker-1/data/evidence/default/{}.tar", sandbox.id)).exists()
        );
    });
}
