//! Network namespaces with no route out, so that no node or peer can reach past its test.

use std::ffi::OsStr;
use std::io::Read;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, ensure};

use crate::measure::Measure;

const INSIDE: &str = "MAYFLY_LOADTEST_ISOLATED";

/// Runs `suite` in a copy of this program that has only loopback. `args` must lead the copy here.
pub fn isolated(
    args: &[impl AsRef<OsStr>],
    suite: impl FnOnce() -> Result<Vec<Measure>>,
) -> Result<Vec<Measure>> {
    if std::env::var_os(INSIDE).is_some() {
        ip(None, "link set lo up")?;
        mayfly_proto::net::allow_many_files()?;
        return suite();
    }
    let mut copy = Command::new("unshare");
    copy.args((!rustix::process::geteuid().is_root()).then_some("--map-root-user")).arg("--net");
    copy.arg(std::env::current_exe()?)
        .args(args)
        .arg("--json")
        .env(INSIDE, "1")
        .stderr(Stdio::inherit());
    let output = copy.output().context("can't run unshare")?;
    ensure!(output.status.success(), "the suite has failed");
    Ok(serde_json::from_slice(&output.stdout)?)
}

fn ip(host: Option<&Host>, words: &str) -> Result<()> {
    let program = mayfly_worker::host::find_program("ip")
        .context("ip is not installed; run ops/setup --test")?;
    let status = Host::command(host, program).args(words.split(' ')).status()?;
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
        ensure!(std::env::var_os(INSIDE).is_some(), "this would change the machine's own network");
        std::fs::write("/proc/sys/net/ipv4/ip_forward", "1")?;
        let mut holder = Command::new("unshare");
        holder
            .args(["--net", "sh", "-c", "echo; exec cat"])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        let mut host = Self { number, holder: holder.spawn()? };
        host.holder.stdout.as_mut().context("it is piped")?.read_exact(&mut [0])?;
        ip(
            None,
            &format!("link add host{number} type veth peer name eth0 netns {}", host.holder.id()),
        )?;
        ip(None, &format!("address add 192.0.2.{}/30 dev host{number}", 4 * number + 1))?;
        ip(None, &format!("link set host{number} up"))?;
        ip(Some(&host), &format!("address add {}/30 dev eth0", host.address()))?;
        ip(Some(&host), "link set lo up")?;
        ip(Some(&host), "link set eth0 up")?;
        ip(Some(&host), &format!("route add default via 192.0.2.{}", 4 * number + 1))?;
        Ok(host)
    }

    pub fn address(&self) -> String {
        format!("192.0.2.{}", 4 * self.number + 2)
    }

    /// With no host, the program runs here.
    pub fn command(host: Option<&Self>, program: impl AsRef<OsStr>) -> Command {
        let Some(host) = host else { return Command::new(program) };
        let mut command = Command::new("nsenter");
        command.args(["--net", "--target", &host.holder.id().to_string()]).arg(program);
        command
    }

    /// Silently drops all that it sends to other hosts or they to it. This process still reaches it.
    pub fn set_partitioned(&self, partitioned: bool) -> Result<()> {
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
