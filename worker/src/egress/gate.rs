//! One VM's way out: its policy, and all that it has used and has open.

use std::collections::HashMap;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use mayfly_proto::fleet::Policy;
use mayfly_proto::types::Sighting;
use mayfly_proto::types::sighting::Kind;
use parking_lot::Mutex;
use rcgen::KeyPair;
use tokio::net::TcpStream;
use tokio::sync::{Semaphore, oneshot, watch};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::meter::{Counter, Meter};
use super::names::Names;
use super::policy::Enforced;
use super::tls::Authority;
use super::uplink::Uplink;
use super::vault::Vault;
use crate::link::Schedulers;
use crate::witness::Witness;

pub(super) const MAX_OPEN_CONNECTIONS: usize = 1024;
/// How long what a task has sent may still leave after its end, and how long that may stand still.
const SETTLING_LIMIT: Duration = Duration::from_secs(5);
const SETTLING_STEP: Duration = Duration::from_millis(100);

pub struct Gate {
    pub(super) uplink: Arc<Uplink>,
    pub(super) witness: Arc<Witness>,
    pub(super) vault: Vault,
    pub(super) authority: OnceLock<Authority>,
    pub(super) policy: watch::Sender<Arc<Enforced>>,
    pub(super) names: Mutex<Names>,
    pub(super) meter: Meter,
    pub(super) bytes_out: Counter,
    /// How many connections may have more to send out.
    pub(super) sending: watch::Sender<usize>,
    /// Has a clone for each connection that holds bytes that have yet to go out.
    pub(super) backlog: Arc<()>,
    /// The task has ended by itself, so what it has sent in full may still be delivered.
    pub(super) has_settled: AtomicBool,
    pub(super) closed: CancellationToken,
    /// Connections whose SYN has been seen, by the guest's port and their destination.
    pub(super) opening: Mutex<HashMap<(u16, SocketAddrV4), oneshot::Sender<TcpStream>>>,
    pub(super) connections: Arc<Semaphore>,
    pub(super) tasks: TaskTracker,
}

impl Gate {
    pub fn new(
        uplink: Arc<Uplink>,
        witness: Arc<Witness>,
        schedulers: Schedulers,
        policy: Policy,
    ) -> Arc<Self> {
        witness.react_with(policy.reactions.unwrap_or_default());
        Arc::new(Self {
            uplink,
            witness,
            vault: Vault::new(schedulers),
            authority: OnceLock::new(),
            policy: watch::Sender::new(Arc::new(Enforced::new(policy))),
            names: Mutex::default(),
            meter: Meter::default(),
            bytes_out: Counter::default(),
            sending: watch::Sender::new(0),
            backlog: Arc::default(),
            has_settled: AtomicBool::new(false),
            closed: CancellationToken::new(),
            opening: Mutex::default(),
            connections: Arc::new(Semaphore::new(MAX_OPEN_CONNECTIONS)),
            tasks: TaskTracker::new(),
        })
    }

    /// Takes account of something that an earlier run of the worker let through.
    pub fn recall(&self, sighting: &Sighting) {
        match sighting.kind() {
            _ if sighting.denied => {}
            Kind::Lookup => {
                self.meter.lookups.add(1);
                self.learn(sighting);
            }
            Kind::Connection => drop(self.meter.connections.add(1)),
            Kind::Transfer => drop(self.meter.bytes.add(sighting.bytes_out + sighting.bytes_in)),
            _ => {}
        }
    }

    pub(super) fn policy(&self) -> Arc<Enforced> {
        Arc::clone(&self.policy.borrow())
    }

    pub fn enforces(&self, policy: &Policy) -> bool {
        self.policy.borrow().given == *policy
    }

    /// Connections that it does not allow are cut.
    pub fn enforce(&self, policy: Policy) {
        self.witness.react_with(policy.reactions.unwrap_or_default());
        self.policy.send_replace(Arc::new(Enforced::new(policy)));
    }

    pub fn watch_policy(&self) -> watch::Receiver<Arc<Enforced>> {
        self.policy.subscribe()
    }

    /// What the guest may have cached, in the form that [`Self::learn`] takes.
    pub fn lookups(&self) -> Vec<Sighting> {
        let lookup = |(address, name): (Ipv4Addr, &String)| Sighting {
            target: name.clone(),
            addresses: vec![address.to_string()],
            ..Sighting::default()
        };
        self.names.lock().all().map(lookup).collect()
    }

    pub fn learn(&self, lookup: &Sighting) {
        let addresses = lookup.addresses.iter().filter_map(|address| address.parse().ok());
        addresses.for_each(|address| self.names.lock().learn(&lookup.target, address));
    }

    pub async fn reaches_version(&self, version: u32) {
        drop(self.policy.subscribe().wait_for(|policy| policy.given.version >= version).await);
    }

    pub fn has_egress(&self) -> bool {
        self.policy.borrow().given.egress.is_some()
    }

    /// Empty if it has no secrets. `record` is given the authority's key, if that is new.
    pub fn authority(&self, record: impl FnOnce(Vec<u8>)) -> String {
        if self.authority.get().is_none()
            && !self.policy.borrow().given.secrets.is_empty()
            && let Ok(key) = KeyPair::generate()
        {
            let key = key.serialize_der();
            self.keep_authority(&key);
            record(key);
        }
        let authority =
            self.authority.get().filter(|_| !self.policy.borrow().given.secrets.is_empty());
        authority.map(|authority| authority.certificate.clone()).unwrap_or_default()
    }

    /// From an earlier run of the worker, or from before the VM was saved.
    pub fn keep_authority(&self, key: &[u8]) {
        if !key.is_empty()
            && let Ok(Ok(authority)) = KeyPair::try_from(key).map(Authority::new)
        {
            self.authority.get_or_init(|| authority);
        }
    }

    /// A program may end as soon as its last write returns, as it could on any other host.
    pub async fn settle(&self) {
        let mut sending = self.sending.subscribe();
        let drained = async {
            let mut before = None;
            while (before.replace(self.bytes_out.get()) != Some(self.bytes_out.get())
                || Arc::strong_count(&self.backlog) > 1)
                && timeout(SETTLING_STEP, sending.wait_for(|&count| count == 0)).await.is_err()
            {
            }
        };
        if *self.sending.borrow() > 0 {
            drop(timeout(SETTLING_LIMIT, drained).await);
        }
        self.has_settled.store(true, Relaxed);
    }

    /// Cuts every connection, and returns once each has been recorded.
    pub async fn close(&self) {
        self.closed.cancel();
        self.tasks.close();
        self.tasks.wait().await;
    }
}
