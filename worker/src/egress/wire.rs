//! The sockets in a jail's namespace, and the few packets that the worker handles itself.

use std::io;
use std::net::{Ipv4Addr, SocketAddrV4, UdpSocket as StdUdpSocket};
use std::os::fd::OwnedFd;

use anyhow::Result;
use etherparse::icmpv4::DestUnreachableHeader;
use etherparse::{
    Icmpv4Type, LaxNetSlice, LaxSlicedPacket, PacketBuilder, TcpHeader, TransportSlice,
};
use mayfly_proto::wire::{GATEWAY, GUEST};
use tokio::net::{TcpListener, UdpSocket};

const TTL: u8 = 64;
/// Enough for any IP and TCP headers. The rest of a packet is dropped.
const HEADERS_BYTES: usize = 128;

pub struct Wire {
    pub(super) listener: TcpListener,
    pub(super) resolver: UdpSocket,
    /// These three are raw, and so carry whole IP packets.
    tcp: UdpSocket,
    udp: UdpSocket,
    icmp: UdpSocket,
}

/// What a guest tries to start.
pub enum Overture {
    Tcp(Syn),
    /// The kernel has already refused it.
    Udp(SocketAddrV4),
    Ping(Ipv4Addr),
}

pub struct Syn {
    pub to: SocketAddrV4,
    header: TcpHeader,
}

impl Syn {
    pub fn source_port(&self) -> u16 {
        self.header.source_port
    }
}

impl Wire {
    pub fn new([listener, resolver, tcp, udp, icmp]: [OwnedFd; 5]) -> Result<Self> {
        let datagrams = |fd| UdpSocket::from_std(StdUdpSocket::from(fd));
        Ok(Self {
            listener: TcpListener::from_std(listener.into())?,
            resolver: datagrams(resolver)?,
            tcp: datagrams(tcp)?,
            udp: datagrams(udp)?,
            icmp: datagrams(icmp)?,
        })
    }

    /// `None` for a packet that starts nothing. Safe to use in `select!`.
    pub(super) async fn next(&self) -> io::Result<Option<Overture>> {
        let receive = async |socket: &UdpSocket| {
            let mut packet = [0; HEADERS_BYTES];
            socket.recv(&mut packet).await.map(|count| packet[..count].to_vec())
        };
        let packet = tokio::select! {
            packet = receive(&self.tcp) => packet?,
            packet = receive(&self.udp) => packet?,
            packet = receive(&self.icmp) => packet?,
        };
        let overture = parse(&packet);
        if let Some(Overture::Ping(to)) = overture {
            let refusal =
                Icmpv4Type::DestinationUnreachable(DestUnreachableHeader::FilterProhibited);
            let mut reply = Vec::new();
            drop(
                PacketBuilder::ipv4(to.octets(), GUEST.octets(), TTL)
                    .icmpv4(refusal)
                    .write(&mut reply, &packet),
            );
            self.send(&reply, GUEST);
        }
        Ok(overture)
    }

    /// Has the listener take the connection. The packet is made anew, with no data or IP options.
    pub(super) fn admit(&self, Syn { to, header }: Syn) {
        let mut packet = Vec::new();
        drop(
            PacketBuilder::ipv4(GUEST.octets(), to.ip().octets(), TTL)
                .tcp_header(header)
                .write(&mut packet, &[]),
        );
        self.send(&packet, *to.ip());
    }

    pub(super) fn reset(&self, Syn { to, header }: &Syn) {
        let reset = PacketBuilder::ipv4(to.ip().octets(), GUEST.octets(), TTL).tcp(
            to.port(),
            header.source_port,
            0,
            0,
        );
        let mut packet = Vec::new();
        drop(reset.rst().ack(header.sequence_number.wrapping_add(1)).write(&mut packet, &[]));
        self.send(&packet, GUEST);
    }

    fn send(&self, packet: &[u8], to: Ipv4Addr) {
        let _the_guest_tries_again =
            socket2::SockRef::from(&self.tcp).send_to(packet, &SocketAddrV4::new(to, 0).into());
    }
}

fn parse(packet: &[u8]) -> Option<Overture> {
    let LaxSlicedPacket { net: Some(LaxNetSlice::Ipv4(ip)), transport, .. } =
        LaxSlicedPacket::from_ip(packet).ok()?
    else {
        return None;
    };
    let to = Some(ip.header().destination_addr()).filter(|_| ip.header().source_addr() == GUEST)?;
    match transport? {
        TransportSlice::Tcp(tcp) if tcp.syn() && !tcp.ack() && !tcp.rst() => {
            Some(Overture::Tcp(Syn {
                to: SocketAddrV4::new(to, tcp.destination_port()),
                header: tcp.to_header(),
            }))
        }
        TransportSlice::Udp(udp) if (to, udp.destination_port()) != (GATEWAY, 53) => {
            Some(Overture::Udp(SocketAddrV4::new(to, udp.destination_port())))
        }
        TransportSlice::Icmpv4(icmp) if matches!(icmp.icmp_type(), Icmpv4Type::EchoRequest(_)) => {
            Some(Overture::Ping(to))
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mangled_packet_starts_nothing_but_from_the_guest_and_to_where_it_says() {
        let ip = || PacketBuilder::ipv4(GUEST.octets(), [203, 0, 113, 9], TTL);
        let mut samples: [Vec<u8>; 3] = Default::default();
        ip().tcp(4000, 443, 1, 512).syn().write(&mut samples[0], b"early").unwrap();
        ip().udp(4000, 123).write(&mut samples[1], b"time").unwrap();
        ip().icmpv4_echo_request(1, 2).write(&mut samples[2], b"ping").unwrap();
        assert!(samples.iter().all(|packet| parse(packet).is_some()));
        mayfly_fuzz::fuzz(20_000, &samples, |packet| {
            let to = match parse(packet) {
                None => return,
                Some(Overture::Tcp(Syn { to, .. }) | Overture::Udp(to)) => *to.ip(),
                Some(Overture::Ping(to)) => to,
            };
            assert_eq!(packet[12..20], [GUEST.octets(), to.octets()].concat());
        });
    }
}
