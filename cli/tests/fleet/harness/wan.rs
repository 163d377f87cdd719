//! Network namespaces whose only way out is a TUN device. This process carries the packets between
//! them, late or not at all, so it needs no queueing discipline from the kernel.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use super::internet::Namespace;

/// Each way.
pub const DELAY: Duration = Duration::from_millis(20);
const MTU: usize = 16_000;

pub struct Wan {
    pub sites: Vec<Arc<Namespace>>,
    /// From one site to another.
    pub cuts: Arc<Mutex<HashSet<(usize, usize)>>>,
}

/// Any host number of a site leads to it.
pub fn address(site: usize, host: usize) -> String {
    format!("10.77.{site}.{host}")
}

fn open_tun() -> File {
    let tun = File::options().read(true).write(true).open("/dev/net/tun").unwrap();
    // SAFETY: all zeros are a valid `ifreq`.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    request.ifr_name[..3].copy_from_slice(&b"wan".map(|byte| byte.try_into().unwrap()));
    request.ifr_ifru.ifru_flags = (libc::IFF_TUN | libc::IFF_NO_PI).try_into().unwrap();
    // SAFETY: the request is of the type that this call takes, and outlives it.
    let status = unsafe { libc::ioctl(tun.as_raw_fd(), libc::TUNSETIFF, &raw mut request) };
    assert_eq!(status, 0, "{}", io::Error::last_os_error());
    tun
}

impl Wan {
    pub fn new(count: usize) -> Self {
        let sites = Vec::from_iter((0..count).map(|_| Arc::new(Namespace::new())));
        let tuns = Arc::new(Vec::from_iter(sites.iter().map(|site| site.visit(open_tun))));
        let wan = Self { sites, cuts: Arc::default() };
        for (from, site) in wan.sites.iter().enumerate() {
            let own = address(from, 1);
            site.ip(&format!(
                "link set lo up
                 link set wan mtu {MTU} up
                 address add {own}/16 dev wan
                 route add local {}/24 dev lo",
                address(from, 0)
            ));
            site.assert_sealed();
            let (sent, in_flight) = mpsc::channel();
            let (source, sinks, cuts) = (tuns.clone(), tuns.clone(), wan.cuts.clone());
            thread::spawn(move || {
                let mut packet = [0; MTU];
                while let Ok(length) = (&source[from]).read(&mut packet) {
                    sent.send((Instant::now() + DELAY, packet[..length].to_vec())).unwrap();
                }
            });
            thread::spawn(move || {
                for (due, packet) in in_flight {
                    thread::sleep(due.saturating_duration_since(Instant::now()));
                    let (is_ipv4, to) = (packet[0] >> 4 == 4, usize::from(packet[18]));
                    if is_ipv4 && to < sinks.len() && !cuts.lock().unwrap().contains(&(from, to)) {
                        let _ = (&sinks[to]).write(&packet);
                    }
                }
            });
        }
        wan
    }

    /// Has a loopback address of this thread's namespace lead to the same address in a site.
    pub fn expose(&self, site: usize, address: &str) {
        let (listener, address) = (TcpListener::bind(address).unwrap(), address.to_owned());
        let site = self.sites[site].clone();
        thread::spawn(move || {
            site.enter();
            for near in listener.incoming().flatten() {
                if let Ok(far) = TcpStream::connect(&address) {
                    pour(&near, &far);
                    pour(&far, &near);
                }
            }
        });
    }
}

fn pour(from: &TcpStream, to: &TcpStream) {
    let [mut from, mut to] = [from, to].map(|stream| stream.try_clone().unwrap());
    to.set_nodelay(true).unwrap();
    thread::spawn(move || {
        let how = io::copy(&mut from, &mut to).map_or(Shutdown::Both, |_| Shutdown::Write);
        let _ = to.shutdown(how);
    });
}

impl Drop for Wan {
    fn drop(&mut self) {
        // Reads then fail, which ends the threads.
        self.sites.iter().for_each(|site| drop(site.ip("link delete wan")));
    }
}
