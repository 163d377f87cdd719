//! Three scheduler processes with synced logs, and processes of simulated workers.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use mayfly_client::{Client, Config};
use mayfly_proto::types::Role;
use tempfile::TempDir;
use tokio::time::sleep;

use crate::network::Host;
use crate::process::{Process, memory_mib, names_in};

pub const REPLICAS: usize = 3;

pub struct Cluster {
    /// `None` while one is down.
    pub replicas: Vec<Option<Process>>,
    /// Empty if all share loopback.
    pub hosts: Vec<Host>,
    /// For every scheduler.
    options: Vec<String>,
    key: String,
    dir: TempDir,
}

impl Cluster {
    /// On loopback.
    pub async fn start() -> Result<Self> {
        Self::found(Vec::new(), Vec::new(), crate::scratch()?).await
    }

    /// Each on one of these hosts.
    pub async fn start_apart(hosts: Vec<Host>, worker_grace: Duration) -> Result<Self> {
        let (dir, addresses) = (crate::scratch()?, Vec::from_iter(hosts.iter().map(Host::address)));
        let own = rcgen::generate_simple_self_signed(addresses)?;
        fs::write(dir.path().join("cert.pem"), own.cert.pem())?;
        fs::write(dir.path().join("key.pem"), own.signing_key.serialize_pem())?;
        let grace = format!("--worker-grace={}ms", worker_grace.as_millis());
        let options = vec!["--tls-cert=cert.pem".into(), "--tls-key=key.pem".into(), grace];
        Self::found(hosts, options, dir).await
    }

    async fn found(hosts: Vec<Host>, options: Vec<String>, dir: TempDir) -> Result<Self> {
        let replicas = (0..REPLICAS).map(|_| None).collect();
        let mut cluster = Self { replicas, hosts, options, key: String::new(), dir };
        cluster.start_replica(0, None)?;
        let key_file = cluster.folder().join(Self::name_of(Role::Scheduler, 0)).join("admin.key");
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

    /// It holds each daemon's folder and log, under that daemon's name.
    pub fn folder(&self) -> &Path {
        self.dir.path()
    }

    /// Whether it outlives this.
    pub fn keep_folder(&mut self, keep: bool) {
        self.dir.disable_cleanup(keep);
    }

    pub fn name_of(role: Role, number: usize) -> String {
        format!("{}-{number}", role.name())
    }

    /// What starts a daemon, less the options of its role.
    pub fn daemon(
        &self,
        role: Role,
        number: usize,
        host: Option<&Host>,
        token: Option<&str>,
    ) -> Result<Command> {
        let name = Self::name_of(role, number);
        let log = self.folder().join(format!("{name}.log"));
        let log = File::options().create(true).append(true).open(log)?;
        let mut command = Host::command(host, crate::mayfly()?);
        command.args([role.name(), "--lifeline", "--name", &name, "--dir"]);
        command.arg(self.folder().join(&name)).current_dir(self.folder());
        command.stdout(log.try_clone()?).stderr(log);
        command.envs(token.map(|token| ("MAYFLY_JOIN_TOKEN", token)));
        Ok(command)
    }

    pub fn start_replica(&mut self, replica: usize, token: Option<&str>) -> Result<()> {
        let mut command = self.daemon(Role::Scheduler, replica, self.hosts.get(replica), token)?;
        command.args(&self.options).args(["--listen", &self.address(replica, 7000)]);
        command.args(["--fleet-listen", &self.address(replica, 7100)]);
        self.replicas[replica] = Some(Process::spawn(&mut command)?);
        Ok(())
    }

    pub async fn kill_for(&mut self, replica: usize, length: Duration) -> Result<()> {
        self.replicas[replica] = None;
        sleep(length).await;
        self.start_replica(replica, None)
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
        let authority = (!self.hosts.is_empty()).then(|| self.folder().join("cert.pem"));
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

    pub async fn until_ready(&self, workers: usize) -> Result<()> {
        until("the workers are ready", async || Ok(self.count(&["ready"]).await? >= workers)).await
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
        self.until_ready(wanted).await?;
        Ok(process)
    }

    pub async fn memory_at_rest_mib(&self) -> Result<f64> {
        sleep(Duration::from_secs(3)).await;
        self.memory_mib("VmRSS")
    }

    /// How many times a replica has become the leader.
    pub fn elections(&self) -> Result<usize> {
        self.count_in_logs("leading in term")
    }

    pub fn count_in_logs(&self, words: &str) -> Result<usize> {
        let logs = names_in(self.folder())?.into_iter().filter(|name| name.ends_with(".log"));
        logs.map(|log| Ok(fs::read_to_string(self.folder().join(log))?.matches(words).count()))
            .sum()
    }

    /// The largest among the replicas.
    pub fn memory_mib(&self, field: &str) -> Result<f64> {
        self.replicas
            .iter()
            .flatten()
            .try_fold(0.0, |most, replica| Ok(memory_mib(replica.pid(), field)?.max(most)))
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
