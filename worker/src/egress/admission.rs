//! The loops that hear a VM, and the verdict on each connection that it tries to open.

use std::collections::hash_map::Entry;
use std::net::{SocketAddr, SocketAddrV4};
use std::sync::Arc;
use std::time::Duration;

use mayfly_proto::egress::{Destination, NOT_ALLOWED};
use mayfly_proto::types::Tripwire;
use mayfly_proto::types::sighting::Kind;
use mayfly_proto::wire::GUEST;
use tokio::sync::{Semaphore, oneshot};
use tokio::time::{sleep, timeout};

use super::flow::Flow;
use super::gate::{Gate, MAX_OPEN_CONNECTIONS};
use super::names::STAND_INS;
use super::relay;
use super::wire::{Overture, Syn, Wire};

pub const CLOSED: &str = "it leads to a private, link-local or fleet address";

const MAX_OPEN_LOOKUPS: usize = 64;
/// Of SYNs, queries and refused packets together. It bounds the worker's CPU that a guest can take.
const PACKETS_PER_SECOND: u64 = 20_000;
const HANDSHAKE_LIMIT: Duration = Duration::from_secs(30);

impl Gate {
    pub fn open(self: &Arc<Self>, wire: Wire) {
        let (gate, wire) = (Arc::clone(self), Arc::new(wire));
        self.spawn(async move {
            tokio::join!(gate.hear_packets(&wire), gate.hear_queries(&wire), gate.accept(&wire));
        });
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

    fn allowed_name(&self, to: Destination) -> Option<String> {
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
