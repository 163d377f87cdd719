//! One VM's way out: its policy, and the loops that hear it.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use mayfly_proto::egress::{Destination, NOT_ALLOWED};
use mayfly_proto::fleet::Policy;
use mayfly_proto::types::sighting::Kind;
use mayfly_proto::types::{Sighting, Tripwire};
use mayfly_proto::wire::GUEST;
use parking_lot::Mutex;
use rcgen::KeyPair;
use tokio::net::TcpStream;
use tokio::sync::{Semaphore, oneshot, watch};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::flow::Flow;
use super::meter::{Counter, Meter};
use super::names::{Names, STAND_INS};
use super::policy::Enforced;
use super::relay;
use super::tls::Authority;
use super::uplink::Uplink;
use super::vault::Vault;
use super::wire::{Overture, Syn, Wire};
use crate::link::Schedulers;
use crate::witness::Witness;

pub const NOT_GRANTED: &str = "the tenant's egress grant no longer covers it";
pub const CLOSED: &str = "it leads to a private, link-local or fleet address";

const MAX_OPEN_CONNECTIONS: usize = 1024;
const MAX_OPEN_LOOKUPS: usize = 64;
/// Of SYNs, queries and refused packets together. It bounds the worker's CPU that a guest can take.
const PACKETS_PER_SECOND: u64 = 20_000;
const HANDSHAKE_LIMIT: Duration = Duration::from_secs(30);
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
    opening: Mutex<HashMap<(u16, SocketAddrV4), oneshot::Sender<TcpStream>>>,
    connections: Arc<Semaphore>,
    tasks: TaskTracker,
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

    pub fn open(self: &Arc<Self>, wire: Wire) {
        let (gate, wire) = (Arc::clone(self), Arc::new(wire));
        self.spawn(async move {
            tokio::join!(gate.hear_packets(&wire), gate.hear_queries(&wire), gate.accept(&wire));
        });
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

    fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) {
        tokio::spawn(self.closed.clone().run_until_cancelled_owned(work));
    }

    async fn pace(&self) {
        self.meter.packets.spend(1, PACKETS_PER_SECOND);
        self.meter.packets.turn().await;
    }

    async fn hear_queries(self: &Arc<Self>, wire: &Arc<Wire>) {
        let (turns, mut packet) = (Arc::new(Semaphore::new(MAX_OPEN_LOOKUPS)), [0; 1232]);
        while let Ok(turn) = Arc::clone(&turns).acquire_owned().await {
            if let Ok((count, from)) = wire.resolver.recv_from(&mut packet).await {
                let (gate, wire, query) =
                    (Arc::clone(self), Arc::clone(wire), packet[..count].to_vec());
                self.spawn(async move {
                    if let Some(reply) = gate.answer(&query).await {
                        drop(wire.resolver.send_to(&reply, from).await);
                    }
                    drop(turn);
                });
            }
            self.pace().await;
        }
    }

    async fn hear_packets(self: &Arc<Self>, wire: &Arc<Wire>) {
        loop {
            match wire.next().await {
                Ok(Some(Overture::Tcp(syn))) => self.judge(syn, wire).await,
                Ok(Some(Overture::Udp(to))) => {
                    self.refuse("udp://", self.uplink.destination(*to.ip(), Some(to.port())).await)
                }
                Ok(Some(Overture::Ping(to))) => {
                    self.refuse("icmp://", self.uplink.destination(to, None).await)
                }
                Ok(None) | Err(_) => {}
            }
            self.pace().await;
        }
    }

    /// The name that the guest most likely meant, or else the address.
    fn show(&self, to: Destination) -> String {
        let host = self
            .names
            .lock()
            .at(to.address)
            .first()
            .cloned()
            .unwrap_or_else(|| to.address.to_string());
        to.port.map_or_else(|| host.clone(), |port| format!("{host}:{port}"))
    }

    fn refuse(&self, scheme: &str, to: Destination) {
        // Browsers try QUIC first, on a host that they may reach.
        let is_allowed_host =
            self.policy().reach().by_address(to) || self.allowed_name(to).is_some();
        let tripwire = if is_allowed_host { Tripwire::None } else { tripwire_of(to) };
        self.witness.deny(
            Kind::Connection,
            &format!("{scheme}{}", self.show(to)),
            Some(to.address),
            tripwire,
            "only TCP leaves a VM",
        );
    }

    pub(super) fn allowed_name(&self, to: Destination) -> Option<String> {
        let policy = self.policy();
        self.names
            .lock()
            .at(to.address)
            .iter()
            .find(|name| policy.reach().by_name(name, to))
            .cloned()
    }

    /// The guest's `connect` ends as the worker's own does, so the SYN waits for the dial.
    async fn judge(self: &Arc<Self>, syn: Syn, wire: &Arc<Wire>) {
        let key = (syn.source_port(), syn.to);
        if self.opening.lock().contains_key(&key) {
            return;
        }
        let flow = match self.permit(syn.to).await {
            Ok(flow) => flow,
            Err((to, tripwire, reason)) => {
                self.witness.deny(
                    Kind::Connection,
                    &self.show(to),
                    Some(to.address),
                    tripwire,
                    &reason,
                );
                return wire.reset(&syn);
            }
        };
        let (sender, accepted) = oneshot::channel();
        self.opening.lock().insert(key, sender);
        let (gate, wire) = (Arc::clone(self), Arc::clone(wire));
        self.tasks.spawn(async move {
            let mut syn = Some(syn);
            let open = async {
                let upstream = flow.dial().await?;
                syn.take().into_iter().for_each(|syn| wire.admit(syn));
                let guest =
                    timeout(HANDSHAKE_LIMIT, accepted).await?.map_err(std::io::Error::other)?;
                Ok((guest, upstream))
            };
            flow.live(open).await;
            // If it was accepted, the port may have been used again since.
            if let Entry::Occupied(entry) = gate.opening.lock().entry(key)
                && entry.get().is_closed()
            {
                entry.remove();
            }
            syn.inspect(|syn| wire.reset(syn));
        });
    }

    async fn permit(
        self: &Arc<Self>,
        address: SocketAddrV4,
    ) -> Result<Arc<Flow>, (Destination, Tripwire, String)> {
        let (mut to, policy) =
            (self.uplink.destination(*address.ip(), Some(address.port())).await, self.policy());
        let is_stand_in = self.uplink.proxy_resolves
            && STAND_INS.contains(&to.address)
            && !self.names.lock().at(to.address).is_empty();
        to.closed.take_if(|_| is_stand_in);
        let (by_address, name) =
            (!is_stand_in && policy.reach().by_address(to), self.allowed_name(to));
        if !by_address && name.is_none() {
            let is_known = !self.names.lock().at(to.address).is_empty();
            return Err(match to.closed {
                Some(_) if !is_known => (to, Tripwire::ClosedAddress, CLOSED.into()),
                _ => (to, Tripwire::Outbound, NOT_ALLOWED.into()),
            });
        }
        let crowded = || format!("a VM has at most {MAX_OPEN_CONNECTIONS} connections at once");
        let turn = Arc::clone(&self.connections)
            .try_acquire_owned()
            .map_err(|_| (to, Tripwire::None, crowded()))?;
        self.count_connection().map_err(|reason| (to, Tripwire::None, reason))?;
        let open = MAX_OPEN_CONNECTIONS - self.connections.available_permits();
        Ok(Flow::new(self, to, by_address, name, is_stand_in, (turn, open)))
    }

    pub(super) fn count_connection(&self) -> Result<(), String> {
        let most = self.policy().limit(|egress| egress.max_connections);
        self.meter
            .connections
            .take(1, most)
            .then_some(())
            .ok_or_else(|| format!("the VM has used its {most} connections"))
    }

    async fn accept(&self, wire: &Wire) {
        loop {
            let Ok((guest, from)) = wire.listener.accept().await else {
                // Out of descriptors, most likely.
                sleep(Duration::from_millis(50)).await;
                continue;
            };
            if let (Ok(()), Ok(SocketAddr::V4(to))) =
                (relay::make_abrupt(&guest), guest.local_addr())
                && from.ip() == GUEST
                && let Some(waiter) = self.opening.lock().remove(&(from.port(), to))
            {
                drop(waiter.send(guest));
            }
        }
    }
}

fn tripwire_of(to: Destination) -> Tripwire {
    // Broadcast and multicast reach nobody.
    let is_aimed = !to.address.is_multicast() && !to.address.is_broadcast();
    if to.closed.is_some() && is_aimed { Tripwire::ClosedAddress } else { Tripwire::Outbound }
}
