//! The names that a guest has been given addresses for.

use std::collections::{HashMap, VecDeque};
use std::net::Ipv4Addr;

use ipnet::Ipv4Net;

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

    pub fn stand_in_for(&mut self, name: &str) -> Ipv4Addr {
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
