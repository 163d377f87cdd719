//! The guest's resolver, and the names that it has given addresses for.

use std::collections::{HashMap, VecDeque};
use std::net::Ipv4Addr;

use hickory_resolver::proto::op::{Message, MessageType, OpCode, Query, ResponseCode};
use hickory_resolver::proto::rr::{RData, Record, RecordType};
use ipnet::Ipv4Net;
use mayfly_proto::egress::{NOT_ALLOWED, host_name};
use mayfly_proto::types::sighting::Kind;
use mayfly_proto::types::{Sighting, Tripwire};

use super::gate::{CLOSED, Gate, NOT_GRANTED};

/// With the longest name, this many still fit in a packet of 512 bytes.
const MAX_ANSWERS: usize = 12;
const TTL_SECONDS: u32 = 30;
const MAX_ADDRESSES: usize = 8192;
const MAX_NAMES_PER_ADDRESS: usize = 32;
/// Given out for names that the upstream proxy resolves.
pub const STAND_INS: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(198, 18, 0, 0), 15);

/// An address stays known past its TTL, as programs cache for longer than they should.
#[derive(Default)]
pub struct Names {
    /// The latest is first.
    by_address: HashMap<Ipv4Addr, Vec<String>>,
    oldest_first: VecDeque<Ipv4Addr>,
}

impl Names {
    pub fn at(&self, address: Ipv4Addr) -> &[String] {
        self.by_address.get(&address).map_or(&[], Vec::as_slice)
    }

    /// The oldest first.
    pub fn all(&self) -> impl Iterator<Item = (Ipv4Addr, &String)> {
        self.oldest_first
            .iter()
            .flat_map(|&address| self.at(address).iter().rev().map(move |name| (address, name)))
    }

    pub fn learn(&mut self, name: &str, address: Ipv4Addr) {
        let names = self.by_address.entry(address).or_default();
        if names.is_empty() {
            self.oldest_first.push_back(address);
        }
        names.retain(|known| known != name);
        names.insert(0, name.into());
        names.truncate(MAX_NAMES_PER_ADDRESS);
        if self.oldest_first.len() > MAX_ADDRESSES {
            self.oldest_first.pop_front().and_then(|oldest| self.by_address.remove(&oldest));
        }
    }

    fn stand_in_for(&mut self, name: &str) -> Ipv4Addr {
        let start = u32::from_le_bytes(
            *blake3::hash(name.as_bytes()).as_bytes().first_chunk().expect("32 bytes"),
        );
        let mut candidates = (0..).map(|step| {
            STAND_INS.network() | Ipv4Addr::from(start.wrapping_add(step)) & STAND_INS.hostmask()
        });
        let address = candidates
            .find(|&address| self.at(address).iter().all(|known| known == name))
            .expect("most are free");
        self.learn(name, address);
        address
    }
}

impl Gate {
    /// `None` for what is no query.
    pub(super) async fn answer(&self, packet: &[u8]) -> Option<Vec<u8>> {
        let Message { metadata: asked, queries, .. } = Message::from_vec(packet).ok()?;
        let [query] = <[Query; 1]>::try_from(queries).ok().filter(|_| {
            (asked.message_type, asked.op_code) == (MessageType::Query, OpCode::Query)
        })?;
        let mut reply = Message::response(asked.id, OpCode::Query);
        (reply.metadata.recursion_desired, reply.metadata.recursion_available) =
            (asked.recursion_desired, true);
        match self.look_up(&query.name.to_ascii(), query.query_type).await {
            Ok(addresses) => {
                let record = |address: Ipv4Addr| {
                    Record::from_rdata(query.name.clone(), TTL_SECONDS, RData::A(address.into()))
                };
                reply.add_answers(addresses.into_iter().map(record));
            }
            Err(code) => reply.metadata.response_code = code,
        }
        reply.add_query(query).to_vec().ok()
    }

    /// Nothing of the guest's packet goes upstream: only an allowed name, in lowercase.
    async fn look_up(&self, asked: &str, kind: RecordType) -> Result<Vec<Ipv4Addr>, ResponseCode> {
        let (policy, name) = (self.policy(), host_name(asked));
        let shown = name.as_deref().unwrap_or(asked);
        let deny = |tripwire, reason: &str| {
            self.witness.deny(Kind::Lookup, shown, None, tripwire, reason);
            Err(ResponseCode::NXDomain)
        };
        // Many programs ask for their peer's name, and do well without it.
        if kind == RecordType::PTR && shown.ends_with(".arpa") {
            return Err(ResponseCode::NXDomain);
        }
        let Some(name) = name.as_deref().filter(|name| policy.reach().may_look_up(name)) else {
            let was_asked_for = name.as_deref().is_some_and(|name| policy.asked_for(name));
            return deny(Tripwire::Outbound, if was_asked_for { NOT_GRANTED } else { NOT_ALLOWED });
        };
        if kind != RecordType::A {
            return Ok(Vec::new());
        }
        let most = policy.limit(|egress| egress.max_lookups);
        if !self.meter.lookups.take(1, most) {
            return deny(Tripwire::None, &format!("the VM has used its {most} lookups"));
        }
        let mut sighting =
            Sighting { kind: Kind::Lookup.into(), target: name.into(), ..Sighting::default() };
        let found = if self.uplink.proxy_resolves {
            Ok(Vec::new())
        } else {
            self.uplink.resolve(name).await
        };
        let found = found.map_err(|error| {
            (sighting.denied, sighting.detail) =
                (true, format!("the resolver failed: {error:.200}"))
        });
        let mut open = Vec::from_iter(
            self.uplink.proxy_resolves.then(|| self.names.lock().stand_in_for(name)),
        );
        for &address in found.iter().flatten().take(MAX_ANSWERS) {
            if policy.reach().by_name(name, self.uplink.destination(address, None).await) {
                self.names.lock().learn(name, address);
                open.push(address);
            }
        }
        // The guest is not told which address that was.
        if open.is_empty() && found.as_ref().is_ok_and(|found| !found.is_empty()) {
            return deny(Tripwire::ClosedAddress, CLOSED);
        }
        sighting.addresses = open.iter().map(ToString::to_string).collect();
        self.witness.note(sighting);
        match found {
            Err(()) => Err(ResponseCode::ServFail),
            Ok(_) if open.is_empty() => Err(ResponseCode::NXDomain),
            Ok(_) => Ok(open),
        }
    }
}
