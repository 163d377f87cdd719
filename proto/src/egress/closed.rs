//! Addresses that no VM reaches unless its tenant is granted a range inside theirs.

use std::net::Ipv4Addr;

use ipnet::Ipv4Net;

const fn range([a, b, c, d]: [u8; 4], prefix: u8) -> Ipv4Net {
    Ipv4Net::new_assert(Ipv4Addr::new(a, b, c, d), prefix)
}

/// The documentation ranges are left out, so that tests can use them as public.
const CLOSED: [Ipv4Net; 17] = [
    range([0, 0, 0, 0], 8),
    range([10, 0, 0, 0], 8),
    range([100, 64, 0, 0], 10),
    range([127, 0, 0, 0], 8),
    range([169, 254, 0, 0], 16),
    range([172, 16, 0, 0], 12),
    range([192, 0, 0, 0], 24),
    range([192, 88, 99, 0], 24),
    range([192, 168, 0, 0], 16),
    range([198, 18, 0, 0], 15),
    range([224, 0, 0, 0], 4),
    range([240, 0, 0, 0], 4),
    // Clouds' metadata and credential services, which a grant of the range around them leaves closed.
    range([100, 100, 100, 200], 32),
    range([168, 63, 129, 16], 32),
    range([169, 254, 169, 254], 32),
    range([169, 254, 170, 2], 32),
    range([169, 254, 170, 23], 32),
];

/// The narrowest that holds all of `addresses`. A worker adds its own and the fleet's.
pub fn closed_range(addresses: Ipv4Net) -> Option<Ipv4Net> {
    CLOSED.into_iter().filter(|closed| closed.contains(&addresses)).max_by_key(Ipv4Net::prefix_len)
}
