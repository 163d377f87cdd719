//! Three schedulers and two real workers, each on a host of its own, and servers for their VMs to call.

use std::fs;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use mayfly_client::{Client, Config};
use mayfly_proto::types::Role;
use mayfly_worker::jail::HELPER_COMMAND;

use crate::cluster::{Cluster, REPLICAS, until};
use crate::dev::Driver;
use crate::egress::Servers;
use crate::network::Host;
use crate::pools::until_warm;
use crate::process::{self, Process};

pub const WORKERS: usize = 2;
pub const WORKER_GRACE: Duration = Duration::from_secs(15);
/// It is a worker's pool as well, which so is the same size whenever the worker is idle.
pub const VMS_PER_WORKER: u32 = 4;
/// Small enough to fill up, so that eviction is part of the soak.
pub const CACHE_MIB: u32 = 1024;

pub struct Fleet {
    pub cluster: Cluster,
    pub client: Client,
    /// `None` while one is down.
    pub workers: [Option<Process>; WORKERS],
    pub worker_hosts: Vec<Host>,
    driver: Driver,
}

impl Fleet {
    pub async fn start(driver: Driver) -> Result<Self> {
        let mut hosts =
            (0..).take(REPLICAS + WORKERS).map(Host::new).collect::<Result<Vec<_>>>()?;
        let worker_hosts = hosts.split_off(REPLICAS);
        // They are in this process, which a worker reaches even while it is partitioned.
        Servers::start(worker_hosts[0].gateway().parse()?)?;
        let mut cluster = Cluster::start_apart(hosts, WORKER_GRACE).await?;
        cluster.keep_folder(true);
        let client = cluster.client(0..REPLICAS)?;
        let mut fleet = Self { cluster, client, workers: Default::default(), worker_hosts, driver };
        for privilege in ["emulated", "egress"] {
            let grant = format!("tenant grant default {privilege} --reason soak --expires 7days");
            process::mayfly(&fleet.config(), &grant)?;
        }
        let token = fleet.client.create_join_token(Role::Worker, None).await?;
        (0..WORKERS).try_for_each(|worker| fleet.start_worker(worker, Some(&token)))?;
        Ok(fleet)
    }

    pub fn config(&self) -> Config {
        self.cluster.config(0..REPLICAS)
    }

    pub fn start_worker(&mut self, worker: usize, token: Option<&str>) -> Result<()> {
        let host = &self.worker_hosts[worker];
        let mut command = self.cluster.daemon(Role::Worker, worker, Some(host), token)?;
        command.args(self.driver.option()).args([
            format!("--listen={}:7072", host.address()),
            format!("--resolver={}", self.worker_hosts[0].gateway()),
            format!("--pool={VMS_PER_WORKER}"),
            format!("--cpu-overcommit={VMS_PER_WORKER}"),
            format!("--cache-size={CACHE_MIB}M"),
            "--cpus=1".into(),
        ]);
        // After the terminal's Ctrl-C it would leave its VMs running. After its lifeline it does not.
        self.workers[worker] = Some(Process::spawn(command.process_group(0))?);
        Ok(())
    }

    pub async fn until_whole(&self) -> Result<()> {
        self.cluster.until_whole().await?;
        self.cluster.until_ready(WORKERS).await
    }

    pub async fn until_quiet(&self) -> Result<()> {
        self.until_whole().await?;
        until("no work is left", async || Ok(self.client.list_sandboxes().await?.is_empty()))
            .await?;
        until_warm(&self.client, VMS_PER_WORKER * u32::try_from(WORKERS)?).await
    }

    /// Their names and pids, with each worker's root helper.
    pub fn daemons(&self) -> Result<Vec<(String, u32)>> {
        let mut all = Vec::new();
        for (role, processes) in
            [(Role::Scheduler, &*self.cluster.replicas), (Role::Worker, &self.workers)]
        {
            for (number, process) in processes.iter().enumerate() {
                let pid = process.as_ref().context("a daemon is down")?.pid();
                all.push((Cluster::name_of(role, number), pid));
            }
        }
        let is_helper = |pid: &u32| {
            fs::read_to_string(format!("/proc/{pid}/cmdline"))
                .is_ok_and(|words| words.contains(HELPER_COMMAND))
        };
        for (number, host) in self.worker_hosts.iter().enumerate() {
            let pid = host.processes()?.into_iter().find(is_helper);
            all.push((format!("helper-{number}"), pid.context("a worker has no helper")?));
        }
        Ok(all)
    }

    /// The folders of the workers' jails. Their cgroups are named after them.
    pub fn homes(&self) -> Result<Vec<PathBuf>> {
        let link = |worker| self.cluster.folder().join(Cluster::name_of(Role::Worker, worker));
        (0..WORKERS).map(|worker| Ok(fs::read_link(link(worker).join("jails"))?)).collect()
    }

    /// Only a worker can remove its jails, so one that is down is started for that.
    pub fn stop_workers(&mut self) {
        for worker in 0..WORKERS {
            if !self.workers[worker].as_mut().is_some_and(Process::is_running) {
                drop(self.start_worker(worker, None));
            }
            self.workers[worker].take().iter_mut().for_each(Process::wind_up);
        }
    }
}
