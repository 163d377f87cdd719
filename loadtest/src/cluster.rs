//! Three scheduler processes with synced logs, and processes of simulated workers.

use std::fs::{self, File};
use std::io::Write;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use mayfly_client::{Client, Config};
use mayfly_proto::types::Role;
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;
use tokio::time::sleep;

use crate::network::Host;

pub const REPLICAS: usize = 3;

/// Killed on drop.
pub struct Process(Child);

impl Process {
    pub fn spawn(command: &mut Command) -> Result<Self> {
        let child = command.stdin(Stdio::piped()).spawn();
        Ok(Self(child.with_context(|| format!("can't start {}", command.get_program().display()))?))
    }

    pub fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill_process(Pid::from_child(&self.0), signal)?)
    }

    pub fn tell(&self, line: &str) -> Result<()> {
        Ok(writeln!(self.0.stdin.as_ref().context("it is piped")?, "{line}")?)
    }

    /// A line of its status, such as `VmRSS`.
    pub fn memory_mib(&self, field: &str) -> Result<f64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.0.id()))?;
        let kib = status.lines().find_map(|line| {
            line.strip_prefix(field)?.split_whitespace().nth(1)?.parse::<f64>().ok()
        });
        Ok(kib.context("the process has ended")? / 1024.0)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        drop(self.0.kill());
        drop(self.0.wait());
    }
}

pub struct Cluster {
    /// `None` while one is down.
    pub replicas: Vec<Option<Process>>,
    /// Empty if all share loopback.
    pub hosts: Vec<Host>,
    key: String,
    dir: TempDir,
}

impl Cluster {
    pub async fn start(hosts: Vec<Host>) -> Result<Self> {
        let replicas = (0..REPLICAS).map(|_| None).collect();
        let mut cluster = Self { replicas, hosts, key: String::new(), dir: crate::scratch()? };
        if !cluster.hosts.is_empty() {
            let own = rcgen::generate_simple_self_signed(Vec::from_iter(
                cluster.hosts.iter().map(Host::address),
            ))?;
            fs::write(cluster.dir.path().join("cert.pem"), own.cert.pem())?;
            fs::write(cluster.dir.path().join("key.pem"), own.signing_key.serialize_pem())?;
        }
        cluster.start_replica(0, None)?;
        let key_file = cluster.dir.path().join("0/admin.key");
        until("the fleet is founded", async || Ok(key_file.exists())).await?;
        cluster.key = fs::read_to_string(key_file)?.trim().into();
        let token = cluster.client([0])?.create_join_token(Role::Scheduler, None).await?;
        (1..REPLICAS).try_for_each(|replica| cluster.start_replica(replica, Some(&token)))?;
        cluster.until_whole().await?;
        Ok(cluster)
    }

    fn address(&self, replica: usize, first_port: usize) -> String {
        format!(
            "{}:{}",
            self.hosts.get(replica).map_or("127.0.0.1".into(), Host::address),
            first_port + replica
        )
    }

    pub fn start_replica(&mut self, replica: usize, token: Option<&str>) -> Result<()> {
        let log = File::options()
            .create(true)
            .append(true)
            .open(self.dir.path().join(format!("{replica}.log")))?;
        let mut command = Host::command(self.hosts.get(replica), crate::mayfly()?);
        command
            .current_dir(&self.dir)
            .stderr(log)
            .envs(token.map(|token| ("MAYFLY_JOIN_TOKEN", token)));
        command.args([
            "scheduler",
            "--lifeline",
            "--dir",
            &replica.to_string(),
            "--name",
            &format!("scheduler-{replica}"),
        ]);
        command.args([
            "--listen",
            &self.address(replica, 7000),
            "--fleet-listen",
            &self.address(replica, 7100),
        ]);
        if !self.hosts.is_empty() {
            command.args([
                "--tls-cert",
                "cert.pem",
                "--tls-key",
                "key.pem",
                "--worker-grace",
                "4s",
            ]);
        }
        self.replicas[replica] = Some(Process::spawn(&mut command)?);
        Ok(())
    }

    /// It tries the replicas in this order.
    pub fn client(&self, replicas: impl IntoIterator<Item = usize>) -> Result<Client> {
        Ok(Client::new(&self.config(replicas))?)
    }

    pub fn config(&self, replicas: impl IntoIterator<Item = usize>) -> Config {
        let scheme = if self.hosts.is_empty() { "http" } else { "https" };
        let urls: Vec<_> = replicas
            .into_iter()
            .map(|replica| format!("{scheme}://{}", self.address(replica, 7000)))
            .collect();
        let authority = Some(self.dir.path().join("cert.pem"));
        Config { authority, ..Config::new(urls.join(","), &self.key) }
    }

    async fn count(&self, states: &[&str]) -> Result<usize> {
        let nodes = self.client(0..REPLICAS)?.list_nodes().await?;
        Ok(nodes.iter().filter(|node| states.contains(&&*node.state)).count())
    }

    pub async fn until_whole(&self) -> Result<()> {
        until("every replica votes", async || {
            Ok(self.count(&["leader", "follower"]).await? == REPLICAS)
        })
        .await
    }

    pub async fn leader(&self) -> Result<usize> {
        let nodes = self.client(0..REPLICAS)?.list_nodes().await?;
        nodes.iter().position(|node| node.state == "leader").context("there is no leader")
    }

    /// Returns once they are all ready.
    pub async fn add_workers(
        &self,
        host: Option<&Host>,
        name: &str,
        count: usize,
        task_ms: u64,
    ) -> Result<Process> {
        let token = self.client(0..REPLICAS)?.create_join_token(Role::Worker, None).await?;
        let wanted = self.count(&["ready"]).await? + count;
        let mut command = Host::command(host, std::env::current_exe()?);
        command.args(["workers", &token, name, &count.to_string(), &task_ms.to_string()]);
        let process = Process::spawn(&mut command)?;
        until("the workers are ready", async || Ok(self.count(&["ready"]).await? >= wanted))
            .await?;
        Ok(process)
    }

    pub async fn memory_at_rest_mib(&self) -> Result<f64> {
        sleep(Duration::from_secs(3)).await;
        self.memory_mib("VmRSS")
    }

    /// How many times a replica has become the leader, by their logs.
    pub fn elections(&self) -> Result<usize> {
        let count = |replica| {
            let log = fs::read_to_string(self.dir.path().join(format!("{replica}.log")))?;
            Ok(log.matches("leading in term").count())
        };
        (0..REPLICAS).map(count).sum()
    }

    /// The largest among the replicas.
    pub fn memory_mib(&self, field: &str) -> Result<f64> {
        self.replicas
            .iter()
            .flatten()
            .try_fold(0.0, |most, replica| Ok(replica.memory_mib(field)?.max(most)))
    }
}

pub async fn until(what: &str, mut holds: impl AsyncFnMut() -> Result<bool>) -> Result<()> {
    let began = Instant::now();
    while !holds().await? {
        ensure!(began.elapsed() < Duration::from_secs(120), "gave up waiting until {what}");
        sleep(Duration::from_millis(100)).await;
    }
    Ok(())
}
