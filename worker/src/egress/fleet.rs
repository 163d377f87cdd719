//! The addresses of the fleet's nodes and of the upstream proxy, which are closed to VMs.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use mayfly_proto::durable;
use tokio::net::lookup_host;
use tokio::sync::watch;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

const REFRESH: Duration = Duration::from_secs(60);
const RETRY: Duration = Duration::from_secs(2);

type Hosts = Arc<Vec<String>>;

pub struct Fleet {
    /// So that they stay closed through a restart with no scheduler.
    file: PathBuf,
    hosts: watch::Sender<Hosts>,
    /// With the list that they are for.
    addresses: watch::Receiver<(Option<Hosts>, HashSet<IpAddr>)>,
    _resolving: AbortOnDropHandle<()>,
}

impl Fleet {
    pub fn new(file: PathBuf, proxy: Option<String>) -> Self {
        let stored = fs::read_to_string(&file).unwrap_or_default();
        let (hosts, mut wanted) =
            watch::channel(Arc::new(Vec::from_iter(stored.lines().map(String::from))));
        let (found, addresses) = watch::channel(Default::default());
        let resolving = tokio::spawn(async move {
            // A name keeps its last addresses while it does not resolve.
            let mut known = HashMap::<String, Vec<IpAddr>>::new();
            loop {
                let list = Arc::clone(&wanted.borrow_and_update());
                let answers = join_all(list.iter().chain(&proxy).map(resolve)).await;
                let pause =
                    if answers.iter().all(|(_, found)| found.is_some()) { REFRESH } else { RETRY };
                let latest = answers.into_iter().filter_map(|(host, found)| {
                    Some((host.clone(), found.or_else(|| known.remove(host))?))
                });
                known = latest.collect();
                found.send_replace((
                    Some(Arc::clone(&list)),
                    known.values().flatten().copied().collect(),
                ));
                drop(timeout(pause, wanted.changed()).await);
            }
        });
        Self { file, hosts, addresses, _resolving: AbortOnDropHandle::new(resolving) }
    }

    pub fn set(&self, hosts: Vec<String>) {
        if **self.hosts.borrow() != hosts {
            if let Err(error) = durable::replace(&self.file, hosts.join("\n")) {
                tracing::error!("{error:#}");
            }
            self.hosts.send_replace(hosts.into());
        }
    }

    /// Waits until the latest list has been looked up.
    pub async fn has(&self, address: IpAddr) -> bool {
        let is_latest = |list: &Arc<_>| Arc::ptr_eq(list, &self.hosts.borrow());
        let mut addresses = self.addresses.clone();
        addresses
            .wait_for(|(list, _)| list.as_ref().is_some_and(is_latest))
            .await
            .map_or(true, |found| found.1.contains(&address))
    }
}

/// As the worker itself would look the host up.
async fn resolve(host: &String) -> (&String, Option<Vec<IpAddr>>) {
    let found = lookup_host((host.trim_matches(['[', ']']), 0)).await;
    let found = found
        .inspect_err(|error| tracing::warn!("can't look up {host:?}, to close it to VMs: {error}"));
    (host, found.ok().map(|found| found.map(|address| address.ip()).collect()))
}
