//! Answers a guest's DNS queries.

use std::net::Ipv4Addr;

use hickory_resolver::proto::op::{Message, MessageType, OpCode, Query, ResponseCode};
use hickory_resolver::proto::rr::{RData, Record, RecordType};
use mayfly_proto::egress::{NOT_ALLOWED, host_name};
use mayfly_proto::types::sighting::Kind;
use mayfly_proto::types::{Sighting, Tripwire};

use super::admission::CLOSED;
use super::gate::Gate;

const NOT_GRANTED: &str = "the tenant's egress grant no longer covers it";
/// With the longest name, this many still fit in a packet of 512 bytes.
const MAX_ANSWERS: usize = 12;
const TTL_SECONDS: u32 = 30;

/// All that is kept of a guest's packet.
struct Question {
    id: u16,
    recursion_desired: bool,
    query: Query,
}

impl Question {
    fn read(packet: &[u8]) -> Option<Self> {
        let Message { metadata: asked, queries, .. } = Message::from_vec(packet).ok()?;
        let [query] = <[Query; 1]>::try_from(queries).ok()?;
        let is_query = (asked.message_type, asked.op_code) == (MessageType::Query, OpCode::Query);
        is_query.then_some(Self { id: asked.id, recursion_desired: asked.recursion_desired, query })
    }

    fn reply(self, found: Result<Vec<Ipv4Addr>, ResponseCode>) -> Option<Vec<u8>> {
        let Self { id, recursion_desired, query } = self;
        let mut reply = Message::response(id, OpCode::Query);
        (reply.metadata.recursion_desired, reply.metadata.recursion_available) =
            (recursion_desired, true);
        match found {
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
}

impl Gate {
    /// `None` for what is no query.
    pub(super) async fn answer(&self, packet: &[u8]) -> Option<Vec<u8>> {
        let question = Question::read(packet)?;
        let found = self.look_up(&question.query.name.to_ascii(), question.query.query_type).await;
        question.reply(found)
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

#[cfg(test)]
mod tests {
    use super::*;

    /// With an EDNS record, as most resolvers send.
    fn query(labels: &[&str]) -> Vec<u8> {
        let mut packet = b"\x12\x34\x01\0\0\x01\0\0\0\0\0\x01".to_vec();
        for label in labels {
            packet.push(label.len().try_into().unwrap());
            packet.extend(label.bytes());
        }
        packet.extend(b"\0\0\x01\0\x01");
        packet.extend(b"\0\0\x29\x04\xd0\0\0\0\0\0\0");
        packet
    }

    #[test]
    fn a_mangled_query_is_judged_by_its_own_labels_and_its_reply_fits_a_packet() {
        let (long, last) = ("a".repeat(63), "b".repeat(61));
        let samples = [
            query(&["Api", "example", "com"]),
            query(&["evil.example", "com"]),
            query(&[&long, &long, &long, &last]),
        ];
        assert!(samples.iter().all(|packet| Question::read(packet).is_some()));
        mayfly_fuzz::fuzz(10_000, &samples, |packet| {
            let Some(question) = Question::read(packet) else { return };
            let name = &question.query.name;
            let Some(host) = host_name(&name.to_ascii()) else { return };
            let labels = name.iter().map(<[u8]>::to_ascii_lowercase);
            assert!(labels.eq(host.split('.').map(Vec::from)));
            let reply = question.reply(Ok(vec![Ipv4Addr::BROADCAST; MAX_ANSWERS])).unwrap();
            assert!(reply.len() <= 512 && reply[..2] == packet[..2]);
        });
    }
}
