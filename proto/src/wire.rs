//! The link between a guest and its worker. Each has a namespace of its own, so all are alike, and a
//! snapshot fits any of them.

use std::io;
use std::net::Ipv4Addr;
use std::os::fd::OwnedFd;

use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

pub const GUEST: Ipv4Addr = Ipv4Addr::new(169, 254, 0, 2);
/// Also the guest's resolver.
pub const GATEWAY: Ipv4Addr = Ipv4Addr::new(169, 254, 0, 1);
pub const GUEST_MAC: &str = "06:00:a9:fe:00:02";
pub const GATEWAY_MAC: [u8; 6] = [6, 0, 0xa9, 0xfe, 0, 1];
pub const TAP: &str = "tap0";
pub const LOOPBACK: u32 = 1;
const PREFIX: u8 = 30;
const HEADER: usize = 16;

/// The interfaces and routes of the namespace in which it was opened. Interfaces go by index.
pub struct Routing(OwnedFd);

impl Routing {
    pub fn open() -> io::Result<Self> {
        Ok(Self(net::socket_with(
            AddressFamily::NETLINK,
            SocketType::RAW,
            SocketFlags::CLOEXEC,
            None,
        )?))
    }

    pub fn index_of(&self, interface: &str) -> io::Result<u32> {
        Ok(net::netdevice::name_to_index(&self.0, interface)?)
    }

    pub fn raise(&mut self, interface: u32, mac: Option<&[u8]>) -> io::Result<()> {
        let up = libc::IFF_UP.cast_unsigned();
        let link = [0, interface, up, up].map(u32::to_ne_bytes);
        self.change(
            libc::RTM_SETLINK,
            link.as_flattened(),
            mac.map(|mac| (libc::IFLA_ADDRESS, mac)).as_slice(),
        )
    }

    pub fn assign(&mut self, interface: u32, address: Ipv4Addr) -> io::Result<()> {
        let body = [[family(), PREFIX, 0, libc::RT_SCOPE_UNIVERSE], interface.to_ne_bytes()];
        self.change(libc::RTM_NEWADDR, body.as_flattened(), &[(libc::IFA_LOCAL, &address.octets())])
    }

    pub fn route_all_to_gateway(&mut self) -> io::Result<()> {
        let route = route(0, libc::RT_SCOPE_UNIVERSE, libc::RTN_UNICAST);
        self.change(libc::RTM_NEWROUTE, &route, &[(libc::RTA_GATEWAY, &GATEWAY.octets())])
    }

    /// Every address with no route of its own becomes this namespace's, so nothing is forwarded.
    pub fn claim_all_addresses(&mut self) -> io::Result<()> {
        let route = route(0, libc::RT_SCOPE_HOST, libc::RTN_LOCAL);
        self.change(libc::RTM_NEWROUTE, &route, &[(libc::RTA_OIF, &LOOPBACK.to_ne_bytes())])
    }

    /// Whether a packet for the address would be delivered to this host.
    pub fn is_local(&mut self, address: Ipv4Addr) -> io::Result<bool> {
        let question = route(32, 0, 0);
        match self.ask(libc::RTM_GETROUTE, 0, &question, &[(libc::RTA_DST, &address.octets())])? {
            Ok([.., kind]) => Ok(kind != libc::RTN_UNICAST),
            // There is no route, or one that refuses.
            Err(libc::ENETUNREACH | libc::EHOSTUNREACH | libc::EINVAL | libc::EACCES) => Ok(false),
            Err(errno) => Err(io::Error::from_raw_os_error(errno)),
        }
    }

    fn change(&mut self, kind: u16, body: &[u8], attributes: &[(u16, &[u8])]) -> io::Result<()> {
        match self.ask(kind, libc::NLM_F_ACK | libc::NLM_F_CREATE, body, attributes)? {
            Ok(_) | Err(0) => Ok(()),
            Err(errno) => Err(io::Error::from_raw_os_error(errno)),
        }
    }

    /// Returns the start of the answer's body, or the kernel's status.
    fn ask(
        &mut self,
        kind: u16,
        flags: i32,
        body: &[u8],
        attributes: &[(u16, &[u8])],
    ) -> io::Result<Result<[u8; 8], i32>> {
        let narrow = |number: usize| u16::try_from(number).expect("a message is small");
        let mut message = [&[0; HEADER], body].concat();
        for (kind, value) in attributes {
            message.extend([narrow(4 + value.len()), *kind].map(u16::to_ne_bytes).as_flattened());
            message.extend(*value);
            message.resize(message.len().next_multiple_of(4), 0);
        }
        let (length, flags) = (
            u32::from(narrow(message.len())),
            narrow((flags | libc::NLM_F_REQUEST).cast_unsigned() as usize),
        );
        message[..4].copy_from_slice(&length.to_ne_bytes());
        message[4..8].copy_from_slice([kind, flags].map(u16::to_ne_bytes).as_flattened());
        net::send(&self.0, &message, SendFlags::empty())?;
        let mut answer = [0; HEADER + 8];
        net::recv(&self.0, &mut answer, RecvFlags::empty())?;
        let body @ [a, b, c, d, ..] = *answer.last_chunk::<8>().expect("it has a body");
        let is_status = i32::from(u16::from_ne_bytes([answer[4], answer[5]])) == libc::NLMSG_ERROR;
        Ok(if is_status { Err(-i32::from_ne_bytes([a, b, c, d])) } else { Ok(body) })
    }
}

fn family() -> u8 {
    AddressFamily::INET.as_raw().try_into().expect("it is 2")
}

fn route(prefix: u8, scope: u8, kind: u8) -> [u8; 12] {
    [family(), prefix, 0, 0, libc::RT_TABLE_MAIN, libc::RTPROT_BOOT, scope, kind, 0, 0, 0, 0]
}
