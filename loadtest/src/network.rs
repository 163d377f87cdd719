//! Network namespaces with no route out, so that no node or peer can reach past its test.

use std::ffi::OsStr;
use std::fs::File;
use std::io::Read;
use std::os::fd::AsFd;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use mayfly_proto::wire::{GATEWAY, GUEST};
use rustix::process::geteuid;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use crate::measure::Measure;
use crate::process::{namespace, processes};

const INSIDE: &str = "MAYFLY_LOADTEST_ISOLATED";

/// Runs `suite` in a copy of this program that has only loopback. `args` must lead the copy here.
pub fn isolated(
    args: &[impl AsRef<OsStr>],
    suite: impl FnOnce() -> Result<Vec<Measure>>,
) -> Result<Vec<Measure>> {
    let mut unshare = Command::new("unshare");
    unshare.args((!geteuid().is_root()).then_some("--map-root-user"));
    isolate(unshare, args, suite)
}

/// The same, as the machine's real root, which jails take.
pub fn isolated_with_vms(
    args: &[impl AsRef<OsStr>],
    suite: impl FnOnce() -> Result<Vec<Measure>>,
) -> Result<Vec<Measure>> {
    // Nothing can be fetched from inside.
    mayfly_worker::image::prepare()?;
    let mut unshare = Command::new("unshare");
    if !geteuid().is_root() {
        unshare = Command::new("sudo");
        unshare.arg(format!("--preserve-env=PATH,HOME,XDG_CACHE_HOME,{INSIDE}")).arg("unshare");
    }
    isolate(unshare, args, suite)
}

fn isolate(
    mut copy: Command,
    args: &[impl AsRef<OsStr>],
    suite: impl FnOnce() -> Result<Vec<Measure>>,
) -> Result<Vec<Measure>> {
    if is_isolated() {
        ip(None, "link set lo up")?;
        mayfly_proto::net::allow_many_files()?;
        return suite();
    }
    copy.arg("--net").env_remove("MAYFLY_UPSTREAM_PROXY");
    copy.arg(std::env::current_exe()?)
        .args(args)
        .arg("--json")
        .env(INSIDE, "1")
        .stderr(Stdio::inherit());
    let output = copy.output().context("can't run unshare")?;
    ensure!(output.status.success(), "the suite has failed");
    Ok(serde_json::from_slice(&output.stdout)?)
}

pub fn is_isolated() -> bool {
    std::env::var_os(INSIDE).is_some()
}

pub fn require_isolation() -> Result<()> {
    ensure!(is_isolated(), "this would use the machine's own network");
    Ok(())
}

/// In a process's namespace, or else here.
fn command(beside: Option<u32>, program: impl AsRef<OsStr>) -> Command {
    let Some(process) = beside else { return Command::new(program) };
    let mut command = Command::new("nsenter");
    command.args(["--net", "--target", &process.to_string()]).arg(program);
    command
}

fn ip(beside: Option<u32>, words: &str) -> Result<()> {
    let program = mayfly_worker::host::find_program("ip")
        .context("ip is not installed; run ops/setup --test")?;
    let status = command(beside, program).args(words.split(' ')).status()?;
    ensure!(status.success(), "`ip {words}` failed");
    Ok(())
}

/// A namespace of its own, which reaches the others through this process's.
pub struct Host {
    number: u8,
    holder: Child,
}

impl Host {
    pub fn new(number: u8) -> Result<Self> {
        let host = Self::linked_to(None, number)?;
        let gateway = host.gateway();
        std::fs::write("/proc/sys/net/ipv4/ip_forward", "1")?;
        ip(None, &format!("address add {gateway}/30 dev host{number}"))?;
        let address = host.address();
        host.configure(&address, &gateway)
    }

    /// One that takes the guest's place in the jail that a process is in.
    pub fn as_guest_of(jailed: u32) -> Result<Self> {
        let host = Self::linked_to(Some(jailed), 0)?;
        ip(Some(jailed), &format!("route add {GUEST}/32 dev host0"))?;
        host.configure(&GUEST.to_string(), &GATEWAY.to_string())
    }

    fn linked_to(peer: Option<u32>, number: u8) -> Result<Self> {
        require_isolation()?;
        let mut holder = Command::new("unshare");
        holder
            .args(["--net", "sh", "-c", "echo; exec cat"])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        let mut host = Self { number, holder: holder.spawn()? };
        host.holder.stdout.as_mut().context("it is piped")?.read_exact(&mut [0])?;
        ip(
            peer,
            &format!("link add host{number} type veth peer name eth0 netns {}", host.holder.id()),
        )?;
        ip(peer, &format!("link set host{number} up"))?;
        Ok(host)
    }

    fn configure(self, address: &str, gateway: &str) -> Result<Self> {
        let inside = Some(self.holder.id());
        ip(inside, &format!("address add {address}/30 dev eth0"))?;
        ip(inside, "link set lo up")?;
        ip(inside, "link set eth0 up")?;
        ip(inside, &format!("route add default via {gateway}"))?;
        Ok(self)
    }

    pub fn address(&self) -> String {
        format!("192.0.2.{}", 4 * self.number + 2)
    }

    /// This process's end of its link.
    pub fn gateway(&self) -> String {
        format!("192.0.2.{}", 4 * self.number + 1)
    }

    pub fn processes(&self) -> Result<Vec<u32>> {
        let own = namespace(self.holder.id(), "net");
        Ok(processes()?.into_iter().filter(|&pid| namespace(pid, "net") == own).collect())
    }

    /// With no host, the program runs here.
    pub fn command(host: Option<&Self>, program: impl AsRef<OsStr>) -> Command {
        command(host.map(|host| host.holder.id()), program)
    }

    /// Does some work on a thread in its namespace.
    pub fn visit<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        let namespace = File::open(format!("/proc/{}/ns/net", self.holder.id()))?;
        let visit = || {
            move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))?;
            work()
        };
        std::thread::scope(|scope| scope.spawn(visit).join().expect("it does not panic"))
    }

    /// Silently drops all that it sends to other hosts or they to it. This process still reaches it.
    pub async fn partition_for(&self, length: Duration) -> Result<()> {
        self.set_partitioned(true)?;
        tokio::time::sleep(length).await;
        self.set_partitioned(false)
    }

    fn set_partitioned(&self, partitioned: bool) -> Result<()> {
        let (verb, number) = (if partitioned { "add" } else { "delete" }, self.number);
        ip(None, &format!("rule {verb} priority 10 iif lo lookup main"))?;
        ip(None, &format!("rule {verb} priority 20 iif host{number} blackhole"))?;
        ip(None, &format!("rule {verb} priority 30 to {} blackhole", self.address()))
    }
}

impl Drop for Host {
    /// Waiting closes its stdin first.
    fn drop(&mut self) {
        drop(self.holder.wait());
    }
}
