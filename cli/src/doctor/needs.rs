//! What Mayfly needs in order to run a VM at all.

use mayfly_worker::host::JAIL_ROOT;

use super::finding::{Check, Finding};
use super::host::Host;

const GIB: u64 = 1 << 30;
/// Ten VMs with the default disk, each of which is allocated in full.
const ROOMY: u64 = 20 * GIB;
/// The first with BPF's `sk_lookup`, by which a worker takes in its VMs' connections.
const OLDEST_KERNEL: (u32, u32) = (5, 9);

pub fn check(host: &Host) -> Vec<Finding> {
    // Usable KVM rules emulation out, so exactly one VMM is needed.
    let vmm = match host.kvm_problem {
        None => vec![firecracker(host), program(host, "jailer")],
        Some(_) => vec![program(host, "qemu-system-x86_64")],
    };
    let mut findings = vec![kvm(host)];
    findings.extend(vmm);
    findings.extend([
        program(host, "mkfs.ext4"),
        privilege(host),
        controllers(host),
        network(host),
        jail_disk(host),
        jail_space(host),
    ]);
    findings
}

fn kvm(host: &Host) -> Finding {
    let check = Check("kvm");
    match &host.kvm_problem {
        None => check.ok("usable"),
        Some(problem) => check.warn(
            format!("{problem}; VMs can only be emulated, which is slow and no security boundary"),
            "use bare metal or nested virtualization, turn on VT-x or AMD-V in the firmware, \
             and load kvm_intel or kvm_amd",
        ),
    }
}

fn program(host: &Host, name: &'static str) -> Finding {
    match host.programs.get(name) {
        Some(path) => Check(name).ok(path.display().to_string()),
        None => Check(name).fail("not installed", "run `mayfly setup`"),
    }
}

fn firecracker(host: &Host) -> Finding {
    let check = Check("firecracker");
    match &host.firecracker {
        None => program(host, check.0),
        Some(Ok(version)) => check.ok(version),
        Some(Err(problem)) => check.fail(
            problem,
            "take this firecracker and its jailer off PATH, then run `mayfly setup`",
        ),
    }
}

fn privilege(host: &Host) -> Finding {
    let check = Check("root");
    if host.is_root {
        check.ok("running as root")
    } else if host.programs.contains_key("sudo") {
        // Asking sudo would prompt, or leave a failed attempt in the host's log.
        check.unknown(
            "jails are made through sudo, which is installed",
            "confirm with `sudo -v` that this user may use it",
        )
    } else {
        check.fail(
            "making jails takes root, and sudo is not installed",
            "run as root, or install sudo and join its group",
        )
    }
}

fn controllers(host: &Host) -> Finding {
    let check = Check("controllers");
    let mut missing = vec!["cpu", "memory", "pids"];
    missing.retain(|name| host.cgroup_mount(name).is_none());
    if missing.is_empty() {
        return check.ok("cgroups can limit cpu, memory and pids");
    }
    check.fail(
        format!("cgroups cannot limit {}", missing.join(", ")),
        "mount cgroup2 on /sys/fs/cgroup, and boot without cgroup_disable=; \
         in a container, have these controllers delegated to it",
    )
}

fn network(host: &Host) -> Finding {
    let check = Check("network");
    if host.kernel().is_some_and(|version| version < OLDEST_KERNEL) {
        let (major, minor) = OLDEST_KERNEL;
        return check.fail(
            format!("a kernel before {major}.{minor} can't hand a VM's connections to the worker"),
            "boot your distribution's latest kernel",
        );
    }
    if !host.list("/dev/net").iter().any(|name| name == "tun") {
        return check.fail(
            "there is no /dev/net/tun, so VMs can't be given their network device",
            "run `modprobe tun`; in a container, pass the device in",
        );
    }
    check.ok("/dev/net/tun is there")
}

fn jail_disk(host: &Host) -> Finding {
    let check = Check("jail-disk");
    let fix = format!("mount a local ext4 or XFS disk on {JAIL_ROOT}, with rw,dev,exec");
    // Of two mounts on one point the later hides the earlier, and `max_by_key` picks the last.
    let mounts = host.mounts().into_iter().filter(|mount| host.jail_root.starts_with(&mount.point));
    let Some(mount) = mounts.max_by_key(|mount| mount.point.components().count()) else {
        return check.unknown(format!("no listed mount holds {JAIL_ROOT}"), fix);
    };
    let place = format!("{JAIL_ROOT} is on {} ({})", mount.point.display(), mount.kind);
    if let Some(option) = ["ro", "nodev", "noexec"].into_iter().find(|option| mount.has(option)) {
        return check.fail(format!("{place}, which is mounted {option}"), fix);
    }
    match mount.kind.as_str() {
        "tmpfs" | "ramfs" | "rootfs" => {
            check.warn(format!("{place}, so the VMs' disks use up memory"), fix)
        }
        "nfs" | "nfs4" | "cifs" | "9p" | "virtiofs" | "overlay" => {
            check.warn(format!("{place}, which is not a plain local disk"), fix)
        }
        _ => check.ok(place),
    }
}

fn jail_space(host: &Host) -> Finding {
    let check = Check("jail-space");
    let fix = format!("give {JAIL_ROOT} 2 GiB for each VM, pooled ones included");
    let Some(free) = host.jail_free_bytes else {
        return check.unknown(format!("cannot measure {JAIL_ROOT}"), fix);
    };
    let detail = format!("{} GiB free", free / GIB);
    if free < ROOMY { check.warn(detail, fix) } else { check.ok(detail) }
}

#[cfg(test)]
mod tests {
    use super::super::finding::Status::{Fail, Unknown, Warn};
    use super::super::host::RELEASE;
    use super::super::host::made_up::{CGROUP2, DISK, MOUNTS, expect};
    use super::*;

    fn without(host: &mut Host, program: &str) {
        host.programs.remove(program);
    }

    #[test]
    fn kvm_needs_firecracker_and_not_qemu() {
        expect(|host| without(host, "qemu-system-x86_64"), &[]);
        expect(|host| without(host, "jailer"), &[("jailer", Fail)]);
        expect(|host| host.firecracker = Some(Err("too old".into())), &[("firecracker", Fail)]);
    }

    #[test]
    fn emulation_needs_qemu_and_not_firecracker() {
        let emulating_without = |program| {
            move |host: &mut Host| {
                host.kvm_problem = Some("no /dev/kvm".into());
                without(host, program);
            }
        };
        expect(emulating_without("jailer"), &[("kvm", Warn)]);
        let qemu = "qemu-system-x86_64";
        expect(emulating_without(qemu), &[("kvm", Warn), (qemu, Fail)]);
    }

    #[test]
    fn only_an_ordinary_user_needs_sudo() {
        expect(|host| without(host, "sudo"), &[]);
        expect(|host| host.is_root = false, &[("root", Unknown)]);
        let neither = |host: &mut Host| {
            host.is_root = false;
            without(host, "sudo");
        };
        expect(neither, &[("root", Fail)]);
    }

    #[test]
    fn a_missing_controller_is_named() {
        let findings = expect(
            |host| host.write("/sys/fs/cgroup/cgroup.controllers", "cpuset memory pids"),
            &[("controllers", Fail)],
        );
        assert_eq!(findings[0].detail, "cgroups cannot limit cpu");
    }

    #[test]
    fn the_innermost_and_latest_mount_holds_the_jails() {
        let mount = |more: &'static str| {
            move |host: &mut Host| host.write(MOUNTS, &[DISK, CGROUP2, more].concat())
        };
        expect(mount("3 1 8:2 / /var rw,nodev - xfs /dev/b rw"), &[("jail-disk", Fail)]);
        expect(mount("3 1 0:9 / /var/lib/mayfly rw - tmpfs none rw"), &[("jail-disk", Warn)]);
        expect(mount("3 1 8:2 / /var/lib/may rw,noexec - xfs /dev/b rw"), &[]);
        expect(mount("3 1 8:2 / /var ro - xfs /dev/b ro\n4 3 8:3 / /var rw - xfs /dev/c rw"), &[]);
    }

    #[test]
    fn a_network_needs_tun_and_sk_lookup() {
        let kernel = |release| move |host: &mut Host| host.write(RELEASE, release);
        expect(|host| host.remove("/dev/net"), &[("network", Fail)]);
        expect(kernel("5.8.18"), &[("network", Fail), ("kernel", Warn)]);
        expect(kernel("5.9.0"), &[("kernel", Warn)]);
    }

    #[test]
    fn a_small_disk_is_only_a_warning() {
        expect(|host| host.jail_free_bytes = Some(GIB), &[("jail-space", Warn)]);
    }
}
