//! Rollouts on two emulated KVM hosts, with Firecracker, apt, GRUB and real reboots.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use mayfly_worker::host::{find_program, firecracker_version};
use serde_json::Value;

use crate::harness::metal::{Metal, OUTSIDE, PATIENCE};
use crate::harness::{
    Call, Cluster, Finished, Sandbox, User, as_root, column, debian_kernels, enter_loopback,
    folder_on_disk, repeat_during, skip, tool, within,
};

const PUBLISH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../ops/tests/publish");
const BETWEEN_TASKS: Duration = Duration::from_secs(3);

#[test]
#[ignore = "slow: two emulated hosts install a kernel and reboot"]
fn hosts_change_their_kernel_and_firecracker_and_no_task_fails() {
    if find_program("firecracker").is_none() || find_program("jailer").is_none() {
        return skip("the test of hosts' reboots: put firecracker and jailer on PATH");
    }
    as_root(|| {
        // GRUB would choose the newer by itself, so going to the older is the harder way.
        let [(old, old_package), (new, package)] = debian_kernels();
        let folder = folder_on_disk();
        let mut hosts = [1, 2].map(|number| Metal::install(folder.path(), number, &old_package));
        enter_loopback();
        hosts.iter_mut().for_each(Metal::power_on);
        let mirror = folder.path().join("mirror");
        tool(Command::new(PUBLISH).arg(&mirror));
        let mut server = Command::new("setpriv");
        server.args(["--pdeathsig", "KILL", "python3", "-m", "http.server", "80"]);
        let requests = folder.path().join("requests");
        server.current_dir(&mirror).stdout(Stdio::null());
        let mut server = server.stderr(fs::File::create(&requests).unwrap()).spawn().unwrap();

        let fleet = Cluster::start(1, &format!("--fleet-listen {OUTSIDE}:0"));
        let key = tool(Command::new("base64").arg("-w0").arg(mirror.join("key.gpg")));
        for host in &mut hosts {
            host.run(&format!(
                "base64 -d <<<{key} >/etc/apt/trusted.gpg.d/mirror.gpg; touch /etc/digests
                echo 'deb http://{OUTSIDE} test main' >/etc/apt/sources.list"
            ));
            let trust = "--trust-apt --trust-digests /etc/digests";
            host.start_worker(&format!("{} {trust} --pool 1", fleet.join("worker")));
        }
        within(PATIENCE, "both have a warm VM", || {
            workers(&fleet).iter().filter(|worker| worker["pools"][0]["ready"] == 1).count() == 2
        });
        assert_eq!(column(&workers(&fleet), "host_kernel"), [old.as_str(); 2]);
        let id = patiently(fleet.mayfly("sandbox create --lifetime 3h")).expect(0).text();
        let sandbox = Sandbox::of(&fleet, id.trim());
        patiently(sandbox.exec("", "seq 100000 >kept")).expect(0);
        let keeps_its_files = || {
            patiently(sandbox.exec("", "seq 100000 | cmp - kept")).expect(0);
            assert_ne!(sandbox.listed()["rebooted"].as_str().unwrap_or_default(), "");
        };

        let release = folder.path().join("release");
        let version = another_firecracker(&release);
        under_load(&fleet, || {
            assert_eq!(fleet.mayfly("kernel add").args(package.to_str()).word(), new);
            let refused = roll(&fleet, &format!("--host-kernel {new}"), "rolled_back");
            assert!(refused["reason"].as_str().unwrap().contains("does not trust"), "{refused:#}");
            for host in &mut hosts {
                assert_eq!(host.run("ls /boot/vmlinuz-*"), format!("/boot/vmlinuz-{old}\n"));
            }

            tool(Command::new(PUBLISH).arg(&mirror).arg(&package));
            roll(&fleet, &format!("--host-kernel {new}"), "done");
            assert_eq!(column(&workers(&fleet), "host_kernel"), [new.as_str(); 2]);
            // What is installed is the file that was checked, and not the mirror's.
            let requests = fs::read_to_string(&requests).unwrap();
            assert!(requests.contains("InRelease") && !requests.contains(".deb"), "{requests}");
            hosts.iter_mut().for_each(|host| booted_once_then_confirmed(host, &old, &new));
            keeps_its_files();

            fleet.mayfly("kernel add --firecracker").args(release.to_str()).ok();
            let stored = fleet.list("kernel list");
            let sum = &stored.iter().find(|row| row["version"] == version).unwrap()["sha256"];
            for host in &mut hosts {
                host.run(&format!("echo {sum} >>/etc/digests"));
            }
            roll(&fleet, &format!("--firecracker {version}"), "done");
            keeps_its_files();
            hosts.iter_mut().for_each(|host| await_firecracker(host, &version));
        });

        // The swap lasts through a restart, as does the sandbox. It is then undone with no package.
        hosts[0].run("systemctl restart worker");
        within(PATIENCE, "it is back", || {
            hosts[0].run("grep -c 'rollout has put' /root/log") == "2\n"
        });
        await_firecracker(&mut hosts[0], &version);
        let undone = patiently(fleet.mayfly("rollout rollback --watch --json")).expect(0).json();
        for (host, from) in
            hosts.iter_mut().zip(column(undone["workers"].as_array().unwrap(), "from"))
        {
            await_firecracker(host, &from);
        }
        keeps_its_files();
        server.kill().and_then(|()| server.wait()).unwrap();
    });
}

fn workers(fleet: &User) -> Vec<Value> {
    fleet.list("node list").into_iter().filter(|node| node["role"] == "worker").collect()
}

fn patiently(call: Call) -> Finished {
    let mut process = call.spawn();
    within(PATIENCE, "the binary exits", || process.has_ended());
    process.finish()
}

#[track_caller]
fn roll(fleet: &User, options: &str, state: &str) -> Value {
    let words = format!("rollout start {options} --soak 5s --upgrade-timeout 25m --watch --json");
    let end = patiently(fleet.mayfly(&words));
    eprintln!("{}", end.stderr);
    let rollout = end.json();
    assert_eq!(rollout["state"], state, "{rollout:#}");
    rollout
}

/// One task after another for as long as `work` takes. Each must succeed at its first attempt.
fn under_load(fleet: &User, work: impl FnOnce()) {
    let mut slowest = Duration::ZERO;
    let run = || {
        let began = Instant::now();
        let result = patiently(fleet.mayfly("run --json -- echo hello")).expect(0).json();
        slowest = slowest.max(began.elapsed());
        result
    };
    let results = repeat_during(BETWEEN_TASKS, run, work);
    eprintln!("{} tasks ran, and the slowest took {slowest:.1?}", results.len());
    let seen = |field| Vec::from_iter(BTreeSet::from_iter(column(&results, field)));
    assert_eq!(seen("stdout"), ["hello\n"]);
    assert_eq!(seen("attempts"), ["1"]);
    assert_eq!(seen("isolation"), ["firecracker"]);
    assert_eq!(seen("worker"), ["h1", "h2"]);
}

/// At the new kernel's first boot, a power cycle would have brought back the old one.
fn booted_once_then_confirmed(host: &mut Metal, old: &str, new: &str) {
    let printed = host.run("cat /root/boots; echo $(uname -r) $(grub-editenv - list | sort)");
    let [first, second, now] = Vec::from_iter(printed.lines())[..] else { panic!("{printed}") };
    assert_eq!(first, old);
    assert!(second.starts_with(&format!("{new} next_entry= saved_entry=")), "{second}");
    assert!(second.contains(&format!(">gnulinux-{old}-")), "{second}");
    assert!(now.starts_with(&format!("{new} saved_entry=")), "{now}");
    assert!(now.contains(&format!(">gnulinux-{new}-")), "{now}");
}

/// Asks the programs themselves that the jailer has given to the host's VMs.
#[track_caller]
fn await_firecracker(host: &mut Metal, version: &str) {
    let script = "for process in $(grep -lsx firecracker /proc/[0-9]*/comm); do
        ${process%comm}exe --version 2>/dev/null | sed -n 1p; done | sort -u";
    within(PATIENCE, "a VM runs", || {
        let running = host.run(script);
        assert!(running.is_empty() || running == format!("Firecracker {version}\n"), "{running}");
        !running.is_empty()
    });
}

/// Copies the Firecracker on PATH and its jailer, with one digit of their version changed.
fn another_firecracker(folder: &Path) -> String {
    let named = firecracker_version(&find_program("firecracker").unwrap()).unwrap();
    let old = named.strip_prefix("Firecracker v").unwrap();
    let (release, patch) = old.rsplit_once('.').unwrap();
    let new = format!("{release}.{}{}", if patch.starts_with('9') { 8 } else { 9 }, &patch[1..]);
    fs::create_dir(folder).unwrap();
    for name in ["firecracker", "jailer"] {
        let mut program = fs::read(find_program(name).unwrap()).unwrap();
        for at in 0..program.len() {
            if program[at..].starts_with(old.as_bytes()) {
                program[at..][..new.len()].copy_from_slice(new.as_bytes());
            }
        }
        fs::write(folder.join(name), program).unwrap();
        fs::set_permissions(folder.join(name), PermissionsExt::from_mode(0o755)).unwrap();
    }
    format!("v{new}")
}
