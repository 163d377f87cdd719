//! A fleet on loopback. Its nodes join in the same way as any other's.

mod regions;

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use mayfly_client::{Client, Config};
use mayfly_proto::egress::EVERYWHERE;
use mayfly_proto::id::RegionName;
use mayfly_proto::membership::IDENTITY_FILE;
use mayfly_proto::public::change::{Change, SetGrant};
use mayfly_proto::public::{Grant, Privilege};
use mayfly_proto::types::Role;
use mayfly_proto::{durable, unix_ms};
use mayfly_scheduler::state::DEFAULT_TENANT;
use tokio::task::JoinSet;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

pub use self::regions::region_dir;
use super::node::Node;
use crate::daemon::scheduler::PUBLIC_ADDRESS_FILE;
use crate::daemon::upstream::UpstreamOptions;
use crate::tenant;

const GRANT_MS: u64 = 365 * 86_400_000;
const KEY_FILE: &str = "admin.key";
const ANY_PORT: &str = "127.0.0.1:0";

pub struct Shape {
    pub schedulers: usize,
    pub workers: usize,
    pub pool: usize,
    pub cpus: Option<u32>,
    pub memory_mib: Option<u64>,
    pub emulate: bool,
    pub worker_grace: Option<String>,
    pub blob_store: Option<String>,
    pub upstream: UpstreamOptions,
}

/// Dropping it cuts the nodes' lifelines, after which they clean up by themselves.
pub struct Fleet {
    dir: PathBuf,
    /// The one that is being started, if the fleet has regions.
    region: Option<RegionName>,
    schedulers: Group,
    workers: Group,
}

#[derive(Default)]
struct Group {
    nodes: JoinSet<Result<()>>,
    stop: CancellationToken,
}

impl Group {
    fn start(&mut self, node: Node) {
        self.nodes.spawn(node.supervise(self.stop.clone()));
    }

    async fn stop(&mut self) {
        self.stop.cancel();
        while self.nodes.join_next().await.is_some() {}
    }
}

/// A ceiling that the user has set since the last run stays.
async fn grant_all(client: &Client) -> Result<()> {
    let tenants = client.list_tenants().await?.into_iter();
    let mut grants =
        tenants.filter(|tenant| tenant.name == DEFAULT_TENANT).flat_map(|tenant| tenant.grants);
    let has_ceiling = grants.any(|grant| tenant::is_live(&grant) && !grant.allow.is_empty());
    let egress = (!has_ceiling).then(|| (Privilege::Egress, vec![EVERYWHERE.into()]));
    for (privilege, allow) in
        [(Privilege::Root, vec![]), (Privilege::Emulated, vec![])].into_iter().chain(egress)
    {
        let grant = Some(Grant {
            privilege: privilege.into(),
            reason: "a local fleet for development".into(),
            expires_unix_ms: unix_ms() + GRANT_MS,
            allow,
            ..Grant::default()
        });
        client
            .administer(Change::SetGrant(SetGrant { tenant: DEFAULT_TENANT.into(), grant }))
            .await?;
    }
    Ok(())
}

impl Fleet {
    pub fn new(dir: &Path) -> Result<Self> {
        durable::make_private_folder(dir)?;
        Ok(Self {
            dir: dir.canonicalize()?,
            region: None,
            schedulers: Group::default(),
            workers: Group::default(),
        })
    }

    fn node_dir(&self, role: Role, number: usize) -> PathBuf {
        let parent = self.region.as_ref().map(|region| region_dir(&self.dir, region));
        parent.as_ref().unwrap_or(&self.dir).join(format!("{}-{number}", role.name()))
    }

    fn start_node(&mut self, role: Role, number: usize, shape: &Shape, token: Option<&String>) {
        let mut args = vec!["--listen".into(), ANY_PORT.into()];
        let dir = self.node_dir(role, number);
        // A worker comes to own its folder, so this process, which may be root, writes nothing there.
        let data = if role == Role::Worker { dir.join("data") } else { dir.clone() };
        let group = match role {
            Role::Scheduler => {
                args.push(format!("--fleet-listen={ANY_PORT}"));
                if let Some(region) = &self.region {
                    args.extend([
                        format!("--region={region}"),
                        format!("--region-listen={ANY_PORT}"),
                    ]);
                }
                args.extend(
                    shape.worker_grace.iter().map(|grace| format!("--worker-grace={grace}")),
                );
                args.extend(shape.blob_store.iter().map(|url| format!("--blob-store={url}")));
                &mut self.schedulers
            }
            Role::Worker => {
                args.push(format!("--pool={}", shape.pool));
                args.extend(shape.cpus.map(|cpus| format!("--cpus={cpus}")));
                args.extend(shape.memory_mib.map(|memory| format!("--memory={memory}M")));
                args.extend(shape.emulate.then(|| "--emulate".into()));
                &mut self.workers
            }
        };
        let upstream = (role == Role::Worker).then_some(&shape.upstream);
        group.start(Node {
            role: role.name(),
            name: format!("{}-{number}", role.name()),
            dir,
            data,
            args: args
                .into_iter()
                .map(Into::into)
                .chain(upstream.into_iter().flat_map(UpstreamOptions::args))
                .collect(),
            proxy: upstream.and_then(UpstreamOptions::proxy).map(Into::into),
            token: token.cloned(),
        });
    }

    /// Returns once every node is ready. A folder from an earlier run keeps its schedulers.
    pub async fn start(&mut self, shape: &Shape) -> Result<Config> {
        self.start_one(shape, None).await
    }

    async fn start_one(&mut self, shape: &Shape, home: Option<&Config>) -> Result<Config> {
        let has_joined =
            |number: &usize| self.node_dir(Role::Scheduler, *number).join(IDENTITY_FILE).exists();
        let known = (1..).take_while(has_joined).count().max(1);
        let is_further =
            has_joined(&1) && !self.node_dir(Role::Scheduler, 1).join(KEY_FILE).exists();
        ensure!(
            home.is_some() || !is_further,
            "name the home first, as when these regions were founded"
        );
        let charter = match home {
            Some(home) => self.charter(home).await?,
            None => None,
        };
        (1..=known)
            .for_each(|number| self.start_node(Role::Scheduler, number, shape, charter.as_ref()));
        let key = match home {
            Some(home) => home.key.clone(),
            None => self.await_file(1, KEY_FILE).await?,
        };
        let client = Client::new(&self.config(known, &key).await?)?;
        if home.is_some() {
            self.wait_until(async || Ok(client.list_tenants().await.is_ok())).await?;
        }

        if known < shape.schedulers {
            let token =
                self.unless_a_node_fails(client.create_join_token(Role::Scheduler, None)).await??;
            (known + 1..=shape.schedulers)
                .for_each(|number| self.start_node(Role::Scheduler, number, shape, Some(&token)));
        }
        let token =
            self.unless_a_node_fails(client.create_join_token(Role::Worker, None)).await??;
        (1..=shape.workers)
            .for_each(|number| self.start_node(Role::Worker, number, shape, Some(&token)));
        if home.is_none() {
            grant_all(&client).await?;
        }

        let schedulers = known.max(shape.schedulers);
        let is_settled = |state: &str| {
            matches!(state, "leader" | "follower" | "ready" | "cordoned" | "quarantined")
        };
        let all_ready = async || {
            let nodes = client.list_nodes().await?;
            Ok(nodes.iter().filter(|node| is_settled(&node.state)).count()
                >= schedulers + shape.workers)
        };
        self.wait_until(all_ready).await?;
        self.config(schedulers, &key).await
    }

    async fn wait_until(&mut self, holds: impl AsyncFn() -> Result<bool>) -> Result<()> {
        let held = async {
            while !holds().await? {
                sleep(Duration::from_millis(10)).await;
            }
            Ok(())
        };
        self.unless_a_node_fails(held).await?
    }

    async fn config(&mut self, schedulers: usize, key: &str) -> Result<Config> {
        let mut urls = Vec::new();
        for number in 1..=schedulers {
            urls.push(format!("http://{}", self.await_file(number, PUBLIC_ADDRESS_FILE).await?));
        }
        Ok(Config::new(urls.join(","), key))
    }

    async fn await_file(&mut self, scheduler: usize, name: &str) -> Result<String> {
        let path = self.node_dir(Role::Scheduler, scheduler).join(name);
        let written = async {
            loop {
                match fs::read_to_string(&path) {
                    Ok(text) => return text.trim().into(),
                    Err(_) => sleep(Duration::from_millis(2)).await,
                }
            }
        };
        self.unless_a_node_fails(written).await
    }

    pub async fn unless_a_node_fails<T>(&mut self, work: impl Future<Output = T>) -> Result<T> {
        let failure = tokio::select! {
            done = work => return Ok(done),
            Some(ended) = self.schedulers.nodes.join_next() => ended?,
            Some(ended) = self.workers.nodes.join_next() => ended?,
        };
        Err(failure.err().context("a node has stopped")?)
    }

    pub async fn stop(&mut self) {
        self.workers.stop().await;
        self.schedulers.stop().await;
    }
}
