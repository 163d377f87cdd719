//! The jail around a VMM, as the host's kernel reports it.

use std::collections::BTreeSet;
use std::fs;
use std::io::Write;
use std::path::Path;

use crate::harness::{Footprint, Lab, isolation};

fn field(process: &Path, name: &str) -> String {
    let status = fs::read_to_string(process.join("status")).unwrap();
    status
        .lines()
        .find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))
        .unwrap()
        .trim()
        .into()
}

fn assert_unprivileged(process: &Path) {
    for ids in ["Uid", "Gid", "Groups"] {
        assert!(field(process, ids).split_whitespace().all(|id| id != "0"), "{ids} of {process:?}");
    }
    for set in ["CapInh", "CapPrm", "CapEff", "CapAmb"] {
        assert_eq!(field(process, set), "0000000000000000", "{set} of {process:?}");
    }
}

fn assert_filtered(vmm: &Path) {
    assert_eq!(field(vmm, "NoNewPrivs"), "1");
    if isolation() == "firecracker" && std::env::var_os("MAYFLY_UNOFFICIAL_FIRECRACKER").is_some() {
        // Unlike `eprintln!`, this is shown for a test that passes.
        let notice = b"WAIVED: the seccomp check, for an unofficial Firecracker\n";
        return std::io::stderr().write_all(notice).unwrap();
    }
    for thread in fs::read_dir(vmm.join("task")).unwrap() {
        // QEMU's I/O threads come and go, and KVM's own run no code of the VMM's.
        let status = fs::read_to_string(thread.unwrap().path().join("status")).unwrap_or_default();
        assert!(
            status.is_empty()
                || status.starts_with("Name:\tkvm-")
                || status.contains("Seccomp:\t2"),
            "{status}"
        );
    }
}

fn assert_confined(vmm: &Path) {
    let mounts = fs::read_to_string(vmm.join("mountinfo")).unwrap();
    let mut writable = Vec::new();
    for mount in mounts.lines() {
        let words = Vec::from_iter(mount.split(' '));
        let (place, options) = (words[4], words[5]);
        let is_for_qemu = isolation() == "emulated" && ["/usr", "/proc"].contains(&place);
        let is_a_file = vmm.join(format!("root{place}")).is_file();
        assert!(
            is_for_qemu || is_a_file || (place == "/" && mount.contains(" - tmpfs ")),
            "{mounts}"
        );
        assert!(options.contains("nosuid"), "{mounts}");
        writable.extend(options.starts_with("rw").then(|| place.rsplit('/').next().unwrap()));
    }
    assert_eq!(writable, ["", "disk"], "{mounts}");
    for host_folder in ["etc", "home", "root", "sys", "var"] {
        assert!(!vmm.join("root").join(host_folder).exists(), "{host_folder}");
    }

    let devices = fs::read_to_string(vmm.join("net/dev")).unwrap();
    let names = devices.lines().filter_map(|line| Some(line.split_once(':')?.0.trim()));
    // With their modules loaded, the kernel puts these in every namespace. They are down.
    let is_stub = |name: &&str| {
        ["sit", "tunl", "gre", "erspan", "ip6", "ip_vti"].iter().any(|stub| name.starts_with(stub))
    };
    assert_eq!(BTreeSet::from_iter(names.filter(|name| !is_stub(name))), ["lo", "tap0"].into());
}

#[test]
fn each_vmm_has_its_own_user_and_namespaces_and_no_privileges() {
    Lab::shared(|lab, site| {
        let sandboxes = [site.fill("--profile root --allow IP"), String::new()]
            .map(|options| lab.sandbox(&options));
        let host = Footprint::of(&lab.fleet);
        let pids = [
            host.vmm(&sandboxes[0].id),
            host.vmm(&sandboxes[1].id),
            lab.fleet.pid("worker-1").unwrap(),
        ];
        let all = pids.map(|pid| Path::new("/proc").join(pid.to_string()));
        all.iter().for_each(|process| assert_unprivileged(process));
        assert_eq!(BTreeSet::from_iter(all.iter().map(|process| field(process, "Uid"))).len(), 3);
        for kind in ["ipc", "mnt", "net", "pid", "uts"] {
            let namespaces =
                all.iter().map(|process| fs::read_link(process.join("ns").join(kind)).unwrap());
            assert_eq!(BTreeSet::from_iter(namespaces).len(), 3, "{kind}");
        }
        for vmm in &all[..2] {
            assert_filtered(vmm);
            assert_confined(vmm);
        }
    });
}
