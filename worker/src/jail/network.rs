//! A jail's network: a tap for the VMM, and sockets on which the worker hears all that the guest sends.
//!
//! ```text
//! guest's SYN ─► the listener's filter drops it
//!      └─ a copy ─► worker ─► denied: a reset
//!                      └─► allowed: the same SYN again, marked ─► the listener accepts
//! ```
//!
//! Every address is local to the namespace, and it has no other link, so no packet can leave it. With
//! no worker there is no listener either, and the kernel resets each connection at once.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use anyhow::{Context, Result};
use libc::{
    BPF_ABS, BPF_B, BPF_IND, BPF_JEQ, BPF_JMP, BPF_JSET, BPF_LD, BPF_LDX, BPF_MSH, BPF_RET, BPF_W,
};
use mayfly_proto::wire::{GATEWAY, GATEWAY_MAC, LOOPBACK, Routing, TAP};
use socket2::{Domain, Protocol, SockFilter, Socket, Type};

use super::steering::Steering;

/// No packet from the guest can have a mark.
const JUDGED: u32 = 1;
const BACKLOG: i32 = 1024;
const SETTINGS: [(&str, &str); 6] = [
    ("ipv6/conf/default/disable_ipv6", "1"),
    // Or every address would seem to answer a ping.
    ("ipv4/icmp_echo_ignore_all", "1"),
    // Or a refusal would turn into a timeout.
    ("ipv4/icmp_ratemask", "0"),
    // A cookie would open a connection with no SYN to judge.
    ("ipv4/tcp_syncookies", "0"),
    // The link is short, and these bound the host memory that a guest can pin.
    ("ipv4/tcp_rmem", "4096 131072 2097152"),
    ("ipv4/tcp_wmem", "4096 65536 2097152"),
];

pub struct Network {
    steering: Steering,
}

impl Network {
    /// Sets up the namespace that the caller has just made. `uid` may open the tap.
    pub fn set_up(uid: u32) -> Result<Self> {
        for (name, value) in SETTINGS {
            match fs::write(format!("/proc/sys/net/{name}"), value) {
                // The host has no IPv6.
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                written => written.with_context(|| format!("can't set {name}"))?,
            }
        }
        let tap = open_tap().context("can't make a tap")?;
        for (request, value) in [(libc::TUNSETOWNER, uid), (libc::TUNSETPERSIST, 1)] {
            // SAFETY: both requests take a number.
            check(unsafe { libc::ioctl(tap.as_raw_fd(), request, libc::c_ulong::from(value)) })?;
        }
        let mut routing = Routing::open()?;
        let tap = routing.index_of(TAP)?;
        routing.raise(LOOPBACK, None)?;
        routing.raise(tap, Some(&GATEWAY_MAC))?;
        routing.assign(tap, GATEWAY)?;
        routing.claim_all_addresses()?;
        Ok(Self { steering: Steering::attach().context("can't attach a BPF sk_lookup program")? })
    }

    /// The listener, the resolver's socket, and raw sockets for TCP, UDP and ICMP. None is kept here.
    pub fn open_sockets(&self) -> Result<Vec<OwnedFd>> {
        let open =
            |kind: Type, protocol| Socket::new(Domain::IPV4, kind.nonblocking(), Some(protocol));
        let listener = open(Type::STREAM, Protocol::TCP)?;
        listener.attach_filter(&all_but_unjudged_syns())?;
        listener.set_tcp_nodelay(true)?;
        listener.bind(&SocketAddrV4::new(Ipv4Addr::UNSPECIFIED, 0).into())?;
        listener.listen(BACKLOG)?;
        self.steering.lead_to(listener.as_fd())?;
        let resolver = open(Type::DGRAM, Protocol::UDP)?;
        resolver.set_reuse_address(true)?;
        resolver.bind(&SocketAddrV4::new(GATEWAY, 53).into())?;
        let syns = open(Type::RAW, Protocol::TCP)?;
        syns.attach_filter(&only_unjudged_syns())?;
        syns.set_header_included_v4(true)?;
        syns.set_mark(JUDGED)?;
        // A SYN that is dropped here costs the guest a second.
        rustix::net::sockopt::set_socket_recv_buffer_size_force(&syns, 1 << 20)?;
        let sockets = [
            listener,
            resolver,
            syns,
            open(Type::RAW, Protocol::UDP)?,
            open(Type::RAW, Protocol::ICMPV4)?,
        ];
        Ok(sockets.map(Into::into).into())
    }
}

/// Makes the tap if there is none.
pub fn open_tap() -> io::Result<File> {
    let tap = File::options().read(true).write(true).open("/dev/net/tun")?;
    let ifr_name =
        std::array::from_fn(|place| TAP.as_bytes().get(place).map_or(0, |byte| byte.cast_signed()));
    let flags = (libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR)
        .try_into()
        .map_err(io::Error::other)?;
    let mut request =
        libc::ifreq { ifr_name, ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_flags: flags } };
    // SAFETY: this request reads and writes one `ifreq`, which outlives the call.
    check(unsafe { libc::ioctl(tap.as_raw_fd(), libc::TUNSETIFF, &mut request) })?;
    Ok(tap)
}

fn check(status: i32) -> io::Result<()> {
    if status < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

const TCP_FLAGS: u32 = 13;
const SYN: u32 = 2;
const MARK: u32 = (libc::SKF_AD_OFF + libc::SKF_AD_MARK).cast_unsigned();

/// A jump skips `if_so` or `if_not` steps.
fn step(code: u32, value: u32, if_so: u8, if_not: u8) -> SockFilter {
    SockFilter::new(code.try_into().expect("a code has 16 bits"), if_so, if_not, value)
}

/// Follows the loading of a packet's TCP flags. Each verdict is how many bytes to keep.
fn sort(unjudged_syn: u32, other: u32) -> [SockFilter; 5] {
    [
        step(BPF_JMP | BPF_JSET, SYN, 0, 3),
        step(BPF_LD | BPF_W | BPF_ABS, MARK, 0, 0),
        step(BPF_JMP | BPF_JEQ, JUDGED, 1, 0),
        step(BPF_RET, unjudged_syn, 0, 0),
        step(BPF_RET, other, 0, 0),
    ]
}

/// A TCP socket's filter starts at the TCP header.
fn all_but_unjudged_syns() -> Vec<SockFilter> {
    [step(BPF_LD | BPF_B | BPF_ABS, TCP_FLAGS, 0, 0)].into_iter().chain(sort(0, u32::MAX)).collect()
}

/// A raw socket's starts at the IP header.
fn only_unjudged_syns() -> Vec<SockFilter> {
    let load =
        [step(BPF_LDX | BPF_B | BPF_MSH, 0, 0, 0), step(BPF_LD | BPF_B | BPF_IND, TCP_FLAGS, 0, 0)];
    load.into_iter().chain(sort(u32::MAX, 0)).collect()
}
