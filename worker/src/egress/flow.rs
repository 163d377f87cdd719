//! One connection that has been allowed, from its dial to its record.

use std::io;
use std::net::SocketAddrV4;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use mayfly_proto::egress::{Destination, host_name};
use mayfly_proto::types::sighting::Kind;
use mayfly_proto::types::{Sighting, Tripwire};
use parking_lot::Mutex;
use socket2::SockRef;
use tokio::net::TcpStream;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::timeout;

use super::gate::Gate;
use super::meter::{Counter, Pace};
use super::proxy::DialFailure;
use super::{mediator, relay, screen};

/// So that a long connection's bytes are on record before it ends, should the worker die.
const RECORD_INTERVAL: Duration = Duration::from_secs(10);

/// The host's memory is not the VM's to fill, so the nth open connection gets an nth of this.
const BUFFER_BYTES: usize = 4 << 20;
const SMALLEST_BUFFER: usize = 8 << 10;

#[derive(Clone, Copy, PartialEq)]
pub enum Direction {
    Out,
    In,
}

pub struct Flow {
    pub gate: Arc<Gate>,
    to: Destination,
    pub port: u16,
    /// Then it may carry any name.
    pub by_address: bool,
    /// An allowed name that resolved to its address.
    pub name: Option<String>,
    is_stand_in: bool,
    /// The names that it has been seen to carry.
    carried: Mutex<Vec<String>>,
    /// By direction.
    bytes: [Counter; 2],
    has_sent_all: AtomicBool,
    is_complete: AtomicBool,
    /// For each of the places in which its bytes wait.
    pub buffer_bytes: usize,
    _turn: OwnedSemaphorePermit,
}

impl Flow {
    pub fn new(
        gate: &Arc<Gate>,
        to: Destination,
        by_address: bool,
        name: Option<String>,
        is_stand_in: bool,
        (turn, open): (OwnedSemaphorePermit, usize),
    ) -> Arc<Self> {
        gate.sending.send_modify(|count| *count += 1);
        Arc::new(Self {
            gate: Arc::clone(gate),
            to,
            port: to.port.unwrap_or_default(),
            by_address,
            name,
            is_stand_in,
            carried: Mutex::default(),
            bytes: Default::default(),
            has_sent_all: AtomicBool::new(false),
            is_complete: AtomicBool::new(false),
            buffer_bytes: (BUFFER_BYTES / open.max(1)).max(SMALLEST_BUFFER),
            _turn: turn,
        })
    }

    /// It goes by a name only if it is held to one. The last that it carried is the likeliest.
    pub fn sighting(&self, kind: Kind) -> Sighting {
        let address = self.to.address.to_string();
        let target = format!(
            "{}:{}",
            self.carried
                .lock()
                .last()
                .or(self.name.as_ref().filter(|_| !self.by_address))
                .unwrap_or(&address),
            self.port
        );
        Sighting { kind: kind.into(), target, addresses: vec![address], ..Sighting::default() }
    }

    pub fn deny(&self, tripwire: Tripwire, reason: &str) -> io::Error {
        self.gate.witness.deny(
            Kind::Connection,
            &self.sighting(Kind::Connection).target,
            Some(self.to.address),
            tripwire,
            reason,
        );
        io::Error::other(reason)
    }

    pub async fn dial(&self) -> io::Result<TcpStream> {
        let name = self.name.as_deref().filter(|_| self.is_stand_in);
        match self.gate.uplink.dial(SocketAddrV4::new(self.to.address, self.port), name).await {
            Ok(stream) => self.fit(&stream).map(|()| stream),
            Err(DialFailure::Other(error)) => Err(error),
            Err(failure) => {
                if let DialFailure::ProxyDown(_) = failure {
                    self.gate.witness.blame_fleet(&failure.to_string());
                }
                Err(self.deny(Tripwire::None, &failure.to_string()))
            }
        }
    }

    /// The first few connections keep the kernel's own tuning, which a distant server needs.
    fn fit(&self, socket: &TcpStream) -> io::Result<()> {
        if self.buffer_bytes < relay::MAX_STEP {
            SockRef::from(socket).set_recv_buffer_size(self.buffer_bytes)?;
            SockRef::from(socket).set_send_buffer_size(self.buffer_bytes)?;
        }
        Ok(())
    }

    /// It counts, and is recorded, like any other connection.
    pub async fn dial_again(&self) -> io::Result<TcpStream> {
        self.gate.count_connection().map_err(|reason| self.deny(Tripwire::None, &reason))?;
        if !self.gate.witness.note(self.sighting(Kind::Connection)) {
            return Err(io::Error::other("the worker can't record a connection"));
        }
        self.dial().await
    }

    /// `open` gives the guest's socket and the server's. Nothing is dialled that is not on record.
    pub async fn live(
        self: &Arc<Self>,
        open: impl Future<Output = io::Result<(TcpStream, TcpStream)>>,
    ) {
        let mut recorded = [0; 2];
        if self.gate.witness.note(self.sighting(Kind::Connection)) {
            let ending = tokio::select! {
                biased;
                () = self.gate.closed.cancelled() => Ok(()),
                error = self.oversee(&mut recorded) => Err(error),
                carried = async { self.carry(open.await?).await } => carried,
            };
            self.record_transfer(
                &mut recorded,
                ending.err().map(|error| format!("{:.200}", error.to_string())).unwrap_or_default(),
            );
        }
        self.note_sent_all();
    }

    async fn carry(self: &Arc<Self>, (guest, upstream): (TcpStream, TcpStream)) -> io::Result<()> {
        let has_secret = self
            .gate
            .names
            .lock()
            .at(self.to.address)
            .iter()
            .any(|name| self.has_secrets_for(name));
        self.fit(&guest)?;
        let handover = {
            let _parting = Parting(self, &guest, &upstream);
            let outward = async {
                let handover = if self.by_address && !has_secret {
                    None
                } else {
                    screen::screen(self, &guest, &upstream).await?
                };
                if handover.is_none() {
                    relay::to_the_end(self, Direction::Out, &guest, &upstream).await?;
                    self.note_sent_all();
                }
                io::Result::Ok(handover)
            };
            let (mut outward, mut inward) = (
                std::pin::pin!(outward),
                std::pin::pin!(relay::to_the_end(self, Direction::In, &upstream, &guest)),
            );
            tokio::select! {
                handover = &mut outward => match handover? {
                    Some(handover) => handover,
                    None => return inward.await.inspect(|()| self.is_complete.store(true, Relaxed)),
                },
                ended = &mut inward => {
                    ended?;
                    return outward.await.map(|_| self.is_complete.store(true, Relaxed));
                }
            }
        };
        mediator::mediate(self, guest, handover.is_upstream_fresh.then_some(upstream), handover)
            .await
    }

    /// Returns once the policy no longer allows the connection.
    async fn oversee(&self, recorded: &mut [u64; 2]) -> io::Error {
        let mut changes = self.gate.policy.subscribe();
        loop {
            let policy = Arc::clone(&changes.borrow_and_update());
            let (reach, carried) = (policy.reach(), self.carried.lock().clone());
            let mut names = carried.iter().chain(self.name.iter().filter(|_| carried.is_empty()));
            // One that was let through by its address has not been screened.
            let holds = !self.is_stand_in && reach.by_address(self.to)
                || !self.by_address && names.all(|name| reach.by_name(name, self.to));
            if !holds {
                return self.deny(Tripwire::None, "the policy no longer allows it");
            }
            let wait = policy.time_left().unwrap_or_default().min(RECORD_INTERVAL);
            let is_due = timeout(wait, changes.changed()).await.is_err();
            if is_due && self.bytes.each_ref().map(Counter::get) != *recorded {
                self.record_transfer(recorded, String::new());
            }
        }
    }

    fn record_transfer(&self, recorded: &mut [u64; 2], detail: String) {
        let [out_before, in_before] =
            std::mem::replace(recorded, self.bytes.each_ref().map(Counter::get));
        let (bytes_out, bytes_in) = (recorded[0] - out_before, recorded[1] - in_before);
        self.gate.witness.note(Sighting {
            bytes_out,
            bytes_in,
            detail,
            ..self.sighting(Kind::Transfer)
        });
    }

    fn note_sent_all(&self) {
        if !self.has_sent_all.swap(true, Relaxed) {
            self.gate.sending.send_modify(|count| *count -= 1);
        }
    }

    pub fn has_secrets_for(&self, name: &str) -> bool {
        self.gate.policy().secrets_for(name, self.port).next().is_some()
    }

    /// The name that a handshake or a request gives, if the connection may carry it.
    pub fn carries(&self, host: &str) -> Option<String> {
        let Some(name) = host_name(host) else { return self.by_address.then(|| host.into()) };
        let is_known = || self.gate.names.lock().at(self.to.address).contains(&name);
        let mut carried = self.carried.lock();
        if !carried.contains(&name) && !self.by_address {
            (is_known() && self.gate.policy().reach().by_name(&name, self.to))
                .then(|| carried.push(name.clone()))?;
        }
        Some(name)
    }

    /// The most bytes to move in one step. It is never zero, so that going past the limit is seen.
    pub fn step(&self) -> usize {
        let policy = self.gate.policy();
        let left =
            policy.limit(|egress| egress.max_bytes).saturating_sub(self.gate.meter.bytes.get());
        left.min(Pace::step(policy.limit(|egress| egress.bytes_per_second)))
            .try_into()
            .unwrap_or(usize::MAX)
            .clamp(1, relay::MAX_STEP.min(self.buffer_bytes))
    }

    /// Comes before the bytes are passed on.
    pub fn spend(&self, direction: Direction, count: usize) -> io::Result<()> {
        let (policy, count) = (self.gate.policy(), count as u64);
        let most = policy.limit(|egress| egress.max_bytes);
        if !self.gate.meter.bytes.take(count, most) {
            return Err(
                self.deny(Tripwire::None, &format!("the VM has used its {most} bytes of egress"))
            );
        }
        self.bytes[direction as usize].add(count);
        if direction == Direction::Out {
            self.gate.bytes_out.add(count);
        }
        self.gate.meter.bandwidth.spend(count, policy.limit(|egress| egress.bytes_per_second));
        Ok(())
    }
}

/// Lets the guest's and the server's sockets deliver what they hold, unless the connection was cut.
struct Parting<'a>(&'a Flow, &'a TcpStream, &'a TcpStream);

impl Drop for Parting<'_> {
    fn drop(&mut self) {
        let Self(flow, guest, upstream) = *self;
        if flow.is_complete.load(Relaxed)
            || flow.has_sent_all.load(Relaxed) && flow.gate.has_settled.load(Relaxed)
        {
            let _already_gone = [guest, upstream].map(relay::make_gentle);
        }
    }
}
