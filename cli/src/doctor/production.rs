//! The host settings that Firecracker's production guide (`docs/prod-host-setup.md`) asks for.
//! VMs run without any of them, so none of these checks fails.

use super::finding::{Check, Finding};
use super::host::{Host, RELEASE};

const VULNERABILITIES: &str = "/sys/devices/system/cpu/vulnerabilities";
const MEMORY_CONTROLLERS: &str = "/sys/devices/system/edac/mc";
const KVM_PARAMETERS: &str = "/sys/module/kvm/parameters";
const KVM_DEFAULT_TIMER_PERIOD_US: u32 = 200;
/// Firecracker's oldest host kernel, 5.10, is past the end of its promised support.
const OLDEST_KERNEL: (u32, u32) = (6, 1);

pub fn check(host: &Host) -> Vec<Finding> {
    let mut findings = vec![
        kernel(host),
        vulnerabilities(host),
        microcode(host),
        smt(host),
        ksm(host),
        swap(host),
        ecc(host),
        trusted_paths(host),
        console(host),
    ];
    findings.extend(cgroups(host));
    if host.kvm_problem.is_none() {
        findings.extend(nx_huge_pages(host));
        findings.extend(timer_period(host));
    }
    findings
}

fn kernel(host: &Host) -> Finding {
    let check = Check("kernel");
    let (major, minor) = OLDEST_KERNEL;
    let fix = format!("boot your distribution's latest kernel, {major}.{minor} or newer");
    let release = host.read(RELEASE).unwrap_or_default();
    match host.kernel() {
        None => check.unknown("the kernel does not give its version", fix),
        Some(version) if version < OLDEST_KERNEL => check.warn(format!("{release} is old"), fix),
        Some(_) => check.ok(release),
    }
}

/// Each CPU flaw that the kernel knows of, with its verdict in lower case.
fn cpu_flaws(host: &Host) -> Vec<(String, String)> {
    let verdict = |name| Some(host.read(format!("{VULNERABILITIES}/{name}"))?.to_lowercase());
    let names = host.list(VULNERABILITIES).into_iter();
    names.filter_map(|name| Some((name.clone(), verdict(name)?))).collect()
}

fn vulnerabilities(host: &Host) -> Finding {
    let check = Check("cpu-flaws");
    let fix = format!(
        "update the kernel and microcode, and boot with no mitigation turned off; \
         {VULNERABILITIES} has the details"
    );
    let flaws = cpu_flaws(host);
    if flaws.is_empty() {
        return check.unknown("the kernel does not report on them", fix);
    }
    // A mitigation can be partial, as in "Mitigation: ...; BHI: Vulnerable". SMT and old
    // microcode have checks of their own.
    let open: Vec<_> = flaws
        .iter()
        .filter(|(name, _)| name != "old_microcode")
        .filter(|(_, verdict)| verdict.replace("smt vulnerable", "").contains("vulnerable"))
        .map(|(name, _)| name.as_str())
        .collect();
    if open.is_empty() {
        return check.ok("the kernel reports none unmitigated");
    }
    check.warn(format!("not fully mitigated: {}", open.join(", ")), fix)
}

fn microcode(host: &Host) -> Finding {
    let check = Check("microcode");
    let fix = "install intel-microcode or amd64-microcode, update the firmware and reboot; \
               on a rented machine, ask its provider";
    let flaws = cpu_flaws(host);
    let kernel_verdict = flaws.iter().find(|(name, _)| name == "old_microcode");
    let lacking = flaws.iter().find(|(_, verdict)| verdict.contains("no microcode"));
    match (lacking, kernel_verdict.map(|(_, verdict)| verdict.as_str())) {
        (Some((name, _)), _) => check.warn(format!("too old to mitigate {name}"), fix),
        (None, Some("vulnerable")) => check.warn("the kernel knows of a newer revision", fix),
        (None, Some("not affected")) => check.ok("the kernel knows of no newer revision"),
        (None, _) => check.unknown("this kernel cannot tell whether it is current", fix),
    }
}

fn smt(host: &Host) -> Finding {
    let check = Check("smt");
    let fix = "boot with nosmt; until then, `echo off >/sys/devices/system/cpu/smt/control`";
    match host.read("/sys/devices/system/cpu/smt/active").as_deref() {
        Some("0") => check.ok("off"),
        Some(_) => check.warn("on, so a VM can spy on another that shares its core", fix),
        None => check.unknown("the kernel does not report on it", fix),
    }
}

fn ksm(host: &Host) -> Finding {
    let check = Check("ksm");
    // Stopping KSM leaves merged pages merged. A kernel built without it has neither file.
    let running = host.read("/sys/kernel/mm/ksm/run").is_some_and(|mode| mode == "1");
    let merged = host.read("/sys/kernel/mm/ksm/pages_shared").is_some_and(|pages| pages != "0");
    if !running && !merged {
        return check.ok("off");
    }
    check.warn(
        "equal pages are merged, so a VM can probe for what another holds",
        "`echo 2 >/sys/kernel/mm/ksm/run`, and disable any ksm or ksmtuned service",
    )
}

fn swap(host: &Host) -> Finding {
    let check = Check("swap");
    let table = host.read("/proc/swaps").unwrap_or_default();
    let areas = table.lines().skip(1).filter_map(|line| line.split_whitespace().next());
    let on_disk: Vec<_> = areas.filter(|area| !area.starts_with("/dev/zram")).collect();
    if on_disk.is_empty() {
        return check.ok("none on disk");
    }
    check.warn(
        format!("a VM's memory can outlive it in {}", on_disk.join(", ")),
        "`swapoff -a` and remove swap from /etc/fstab, or encrypt it with a key made at each boot",
    )
}

fn ecc(host: &Host) -> Finding {
    let check = Check("ecc");
    let fix = "against Rowhammer, use ECC memory with target row refresh; \
               `dmidecode -t memory` shows what is fitted";
    let mut modes = Vec::new();
    for controller in host.list(MEMORY_CONTROLLERS) {
        let folder = format!("{MEMORY_CONTROLLERS}/{controller}");
        let mode = |module| host.read(format!("{folder}/{module}/dimm_edac_mode"));
        modes.extend(host.list(&folder).into_iter().filter_map(mode));
    }
    // EDAC's correcting modes are SECDED, S4ECD4ED and the like. Plain "EC" only checks.
    if modes.iter().any(|mode| matches!(mode.as_str(), "None" | "PARITY" | "EC")) {
        check.warn("some memory does not correct errors", fix)
    } else if !modes.is_empty() && modes.iter().all(|mode| mode.contains("ECD")) {
        check.ok("memory corrects errors")
    } else {
        check.unknown("the kernel cannot see whether memory corrects errors", fix)
    }
}

fn trusted_paths(host: &Host) -> Finding {
    let check = Check("jailer-paths");
    match &host.exposed_path {
        None => check.ok("only root can change them"),
        Some(path) => check.warn(
            format!("root trusts {}, which another user can change", path.display()),
            "keep firecracker, jailer and the jails where only root can write, \
             such as /usr/local/bin and /var/lib",
        ),
    }
}

fn console(host: &Host) -> Finding {
    let check = Check("console");
    let fix = "boot with `quiet loglevel=1`; until then, `dmesg -n 1`";
    let levels = host.read("/proc/sys/kernel/printk").unwrap_or_default();
    let consoles = host.read("/proc/consoles").unwrap_or_default();
    let serial = consoles.lines().any(|line| line.starts_with("ttyS"));
    // `quiet` alone gives level 4, which is enough unless the console is a slow serial line.
    let loudest = if serial { 1 } else { 4 };
    match levels.split_whitespace().next().and_then(|level| level.parse::<u8>().ok()) {
        None => check.unknown("the kernel does not give its log level", fix),
        Some(level) if level <= loudest => check.ok(format!("log level {level}")),
        Some(level) => {
            check.warn(format!("at log level {level}, kernel messages can stall a VM's start"), fix)
        }
    }
}

/// `None` without cgroups, which is already a failure.
fn cgroups(host: &Host) -> Option<Finding> {
    let check = Check("cgroups");
    let mount = host.cgroup_mount("memory")?;
    Some(if mount.kind != "cgroup2" {
        check.warn(
            "version 1, on which snapshots restore slowly",
            "boot with `systemd.unified_cgroup_hierarchy=1 cgroup_favordynmods=true`",
        )
    } else if mount.has("favordynmods") {
        check.ok("version 2, with favordynmods")
    } else {
        check.warn(
            "version 2 without favordynmods, so a VM waits milliseconds to enter its cgroup",
            format!(
                "`mount -o remount,favordynmods {}`, and repeat that at each boot",
                mount.point.display()
            ),
        )
    })
}

fn set_kvm_parameter(setting: &str) -> String {
    format!("add `options kvm {setting}` to /etc/modprobe.d/kvm.conf, and reboot")
}

fn nx_huge_pages(host: &Host) -> Option<Finding> {
    let check = Check("nx-huge-pages");
    let setting = host.read(format!("{KVM_PARAMETERS}/nx_huge_pages"))?;
    let immune = host.read(format!("{VULNERABILITIES}/itlb_multihit"))? == "Not affected";
    Some(match (immune, setting.as_str()) {
        (true, "never") => check.ok("never, as this CPU allows"),
        (true, _) => check.warn(
            "each new VM pays for guarding against iTLB multihit, which this CPU does not have",
            set_kvm_parameter("nx_huge_pages=never"),
        ),
        (false, "Y") => check.ok("on, as this CPU needs"),
        (false, _) => check.warn(
            "off, so a VM can halt this host through iTLB multihit",
            set_kvm_parameter("nx_huge_pages=auto"),
        ),
    })
}

fn timer_period(host: &Host) -> Option<Finding> {
    let check = Check("kvm-pit");
    let period: u32 = host.read(format!("{KVM_PARAMETERS}/min_timer_period_us"))?.parse().ok()?;
    let detail = format!("a VM's timers can fire every {period} µs");
    Some(if period > KVM_DEFAULT_TIMER_PERIOD_US {
        check.ok(detail)
    } else {
        check.warn(
            format!("{detail}, on host CPU time that its cgroup is not charged for"),
            set_kvm_parameter("min_timer_period_us=500") + "; this also coarsens guests' timers",
        )
    })
}

#[cfg(test)]
mod tests {
    use super::super::finding::Status::{Unknown, Warn};
    use super::super::host::made_up::{CGROUP2, DISK, MOUNTS, expect};
    use super::*;

    #[test]
    fn each_bad_setting_gives_its_own_warning_and_no_other() {
        let flaw = |name| format!("{VULNERABILITIES}/{name}");
        let kvm = |name| format!("{KVM_PARAMETERS}/{name}");
        for (check, path, text) in [
            ("kernel", "/proc/sys/kernel/osrelease", "5.15.0-91-generic"),
            ("cpu-flaws", &flaw("spectre_v2"), "Mitigation: Retpolines; BHI: Vulnerable"),
            ("microcode", &flaw("old_microcode"), "Vulnerable"),
            ("smt", "/sys/devices/system/cpu/smt/active", "1"),
            ("ksm", "/sys/kernel/mm/ksm/run", "1"),
            ("ksm", "/sys/kernel/mm/ksm/pages_shared", "12"),
            ("swap", "/proc/swaps", "Filename Type\n/swapfile file 1024 0 -2"),
            ("ecc", &format!("{MEMORY_CONTROLLERS}/mc1/rank0/dimm_edac_mode"), "None"),
            ("console", "/proc/sys/kernel/printk", "4 4 1 7"),
            ("cgroups", MOUNTS, &[DISK, &CGROUP2.replace(",favordynmods", "")].concat()),
            ("nx-huge-pages", &kvm("nx_huge_pages"), "N"),
            ("kvm-pit", &kvm("min_timer_period_us"), "200"),
        ] {
            expect(|host| host.write(path, text), &[(check, Warn)]);
        }
        expect(|host| host.exposed_path = Some("/home/me".into()), &[("jailer-paths", Warn)]);
    }

    #[test]
    fn harmless_settings_pass() {
        for (path, text) in [
            ("/proc/sys/kernel/osrelease", "10.0-rc1"),
            ("/proc/swaps", "Filename Type\n/dev/zram0 partition 1024 0 100"),
            (&format!("{VULNERABILITIES}/mds"), "Mitigation: Clear CPU buffers; SMT vulnerable"),
        ] {
            expect(|host| host.write(path, text), &[]);
        }
    }

    #[test]
    fn a_flaw_that_awaits_microcode_says_so() {
        let path = format!("{VULNERABILITIES}/spec_rstack_overflow");
        expect(
            |host| host.write(&path, "Vulnerable: Safe RET, no microcode"),
            &[("cpu-flaws", Warn), ("microcode", Warn)],
        );
    }

    #[test]
    fn an_affected_cpu_is_never_told_to_drop_its_mitigation() {
        let affected = |setting| {
            move |host: &mut Host| {
                host.write(&format!("{VULNERABILITIES}/itlb_multihit"), "KVM: Mitigation: Split");
                host.write(&format!("{KVM_PARAMETERS}/nx_huge_pages"), setting);
            }
        };
        expect(affected("Y"), &[]);
        let findings = expect(affected("never"), &[("nx-huge-pages", Warn)]);
        assert!(findings[0].fix.as_ref().unwrap().contains("nx_huge_pages=auto"));
    }

    #[test]
    fn cgroup_v1_works_but_is_slow() {
        let v1 = |name| format!("3 1 0:3 / /sys/fs/cgroup/{name} rw - cgroup cgroup rw,{name}\n");
        let mounts = DISK.to_owned() + &["cpu,cpuacct", "memory", "pids"].map(v1).concat();
        expect(|host| host.write(MOUNTS, &mounts), &[("cgroups", Warn)]);
    }

    #[test]
    fn what_the_host_hides_is_not_called_ok() {
        let hidden = ["cpu-flaws", "microcode", "smt", "ecc"].map(|check| (check, Unknown));
        expect(|host| host.remove("/sys/devices"), &hidden);
    }
}
