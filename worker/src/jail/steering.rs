//! Leads every TCP connection in a network namespace, whatever its address and port, to one listener.
//!
//! It is a BPF `sk_lookup` program, which needs no netfilter and no kernel module.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

const MAP_CREATE: i32 = 0;
const MAP_UPDATE: i32 = 2;
const PROGRAM_LOAD: i32 = 5;
const LINK_CREATE: i32 = 28;
const SOCKET_MAP: u32 = 15;
const LOOKUP_PROGRAM: u32 = 30;
const LOOKUP_HOOK: u32 = 36;

/// In force for as long as it is held.
pub struct Steering {
    /// Holds the listener, until that is closed.
    map: OwnedFd,
    _link: OwnedFd,
}

impl Steering {
    /// To the caller's namespace.
    pub fn attach() -> io::Result<Self> {
        let map = create(MAP_CREATE, &[pair(SOCKET_MAP, 4), pair(8, 1)])?;
        let code = program(map.as_raw_fd());
        let mut load = [0; 9];
        load[..3].copy_from_slice(&[
            pair(LOOKUP_PROGRAM, STEPS),
            code.as_ptr() as u64,
            c"".as_ptr() as u64,
        ]);
        load[8] = pair(0, LOOKUP_HOOK);
        let (program, namespace) = (create(PROGRAM_LOAD, &load)?, File::open("/proc/self/ns/net")?);
        let link = create(
            LINK_CREATE,
            &[pair(number(&program), number(&namespace)), pair(LOOKUP_HOOK, 0)],
        )?;
        Ok(Self { map, _link: link })
    }

    pub fn lead_to(&self, listener: BorrowedFd) -> io::Result<()> {
        let (key, value) = (0u32, u64::from(number(&listener)));
        bpf(MAP_UPDATE, &[number(&self.map).into(), &raw const key as u64, &raw const value as u64])
            .map(drop)
    }
}

const STEPS: u32 = 17;

fn program(map: i32) -> [u64; STEPS as usize] {
    let step = |code: u8, to: u8, from: u8, offset: i16, value: i32| {
        let [low, high] = offset.to_le_bytes();
        pair(u32::from_le_bytes([code, to | from << 4, low, high]), value.cast_unsigned())
    };
    let (copy, set) =
        (|to, from| step(0xbf, to, from, 0, 0), |to, value| step(0xb7, to, 0, 0, value));
    let call = |helper| step(0x85, 0, 0, 0, helper);
    [
        copy(6, 1),
        // listener = map_lookup_elem(map, &0)
        step(0x62, 10, 0, -4, 0),
        copy(2, 10),
        step(0x07, 2, 0, 0, -4),
        step(0x18, 1, 1, 0, map),
        0,
        call(1),
        // if listener { sk_assign(context, listener, 0); sk_release(listener) }
        step(0x15, 0, 0, 7, 0),
        copy(1, 6),
        copy(2, 0),
        copy(6, 0),
        set(3, 0),
        call(124),
        copy(1, 6),
        call(86),
        // return SK_PASS
        set(0, 1),
        step(0x95, 0, 0, 0, 0),
    ]
}

fn pair(first: u32, second: u32) -> u64 {
    u64::from(first) | u64::from(second) << 32
}

fn number(fd: &impl AsRawFd) -> u32 {
    fd.as_raw_fd().cast_unsigned()
}

fn create(command: i32, attributes: &[u64]) -> io::Result<OwnedFd> {
    // SAFETY: each of these commands returns a new descriptor.
    bpf(command, attributes).map(|fd| unsafe { OwnedFd::from_raw_fd(fd) })
}

fn bpf(command: i32, attributes: &[u64]) -> io::Result<i32> {
    // SAFETY: these commands only read the attributes and what they point to, which outlives the call.
    let status = unsafe {
        libc::syscall(libc::SYS_bpf, command, attributes.as_ptr(), size_of_val(attributes))
    };
    i32::try_from(status).ok().filter(|&status| status >= 0).ok_or_else(io::Error::last_os_error)
}
