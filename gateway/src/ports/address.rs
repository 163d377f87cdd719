//! Which port of which sandbox a request is for.

use hyper::HeaderMap;
use hyper::http::uri::Authority;
use mayfly_proto::id::SandboxId;

use crate::e2b::{GUEST_PORT, ID_HEADER, PORT_HEADER};

#[derive(Debug, PartialEq)]
pub struct Address {
    pub id: SandboxId,
    pub port: u16,
    /// With the gateway's own port, if the caller wrote that.
    pub host: String,
}

/// One spelling for each port, since each name is an origin of its own.
fn parse_port(text: &str) -> Option<u16> {
    text.parse().ok().filter(|_| !text.starts_with(['0', '+']))
}

/// What follows `PORT-ID.` for a caller that has reached the gateway as `authority`.
pub fn with_own_port(domain: &str, authority: &Authority) -> String {
    authority.port_u16().map_or(domain.into(), |own| format!("{domain}:{own}"))
}

impl Address {
    /// The host goes first, so that a page can't send its origin's cookies to another sandbox.
    pub fn of(authority: &Authority, headers: &HeaderMap, domain: &str) -> Option<Self> {
        let (id, port) = Self::in_host(authority, domain).or_else(|| Self::in_headers(headers))?;
        Some(Self { host: format!("{port}-{id}.{}", with_own_port(domain, authority)), id, port })
    }

    fn in_host(authority: &Authority, domain: &str) -> Option<(SandboxId, u16)> {
        let name = authority.host().to_ascii_lowercase();
        let (port, id) = name.strip_suffix(domain)?.strip_suffix('.')?.split_once('-')?;
        id.parse().ok().zip(parse_port(port))
    }

    fn in_headers(headers: &HeaderMap) -> Option<(SandboxId, u16)> {
        let id = headers.get(ID_HEADER)?.to_str().ok()?.parse().ok()?;
        let port = headers.get(PORT_HEADER);
        Some((id, port.map_or(Some(GUEST_PORT), |port| parse_port(port.to_str().ok()?))?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn address(host: &'static str, headers: &[(&'static str, &str)]) -> Option<Address> {
        let line = |&(name, value): &(&str, &str)| (name.parse().unwrap(), value.parse().unwrap());
        let headers = headers.iter().map(line).collect();
        Address::of(&Authority::from_static(host), &headers, "fleet.test")
    }

    #[test]
    fn only_a_port_and_an_id_under_the_domain_are_an_address() {
        let host = "80-b1-2.fleet.test:7070".into();
        assert_eq!(
            address("80-B1-2.Fleet.test:7070", &[]),
            Some(Address { id: "b1-2".parse().unwrap(), port: 80, host })
        );
        for host in [
            "fleet.test",
            "api-1.fleet.test",
            "80-s1.a.fleet.test",
            "80-s1fleet.test",
            "080-s1.fleet.test",
            "65536-s1.fleet.test",
            "80-.fleet.test",
        ] {
            assert_eq!(address(host, &[]), None, "{host}");
        }
    }

    #[test]
    fn headers_count_only_where_the_host_names_no_port() {
        let headers = [(ID_HEADER, "s2"), (PORT_HEADER, "81")];
        assert_eq!(address("127.0.0.1:7070", &headers).unwrap().host, "81-s2.fleet.test:7070");
        assert_eq!(address("80-s1.fleet.test", &headers).unwrap().host, "80-s1.fleet.test");
        assert_eq!(address("api.fleet.test", &headers[..1]).unwrap().port, GUEST_PORT);
        assert_eq!(address("api.fleet.test", &[(ID_HEADER, "s2"), (PORT_HEADER, "0")]), None);
    }

    #[test]
    fn a_mangled_host_names_a_port_only_in_its_one_spelling() {
        let of = |authority: &Authority| Address::of(authority, &HeaderMap::new(), "fleet.test");
        mayfly_fuzz::fuzz(5000, &["80-s1.fleet.test", "49999-B1-2-eu.Fleet.test:7070"], |input| {
            let Ok(authority) = Authority::try_from(input) else { return };
            let Some(address) = of(&authority) else { return };
            let spelled = format!("{}-{}.fleet.test", address.port, address.id);
            assert_eq!(authority.host().to_ascii_lowercase(), spelled);
            assert_eq!(of(&address.host.parse().unwrap()), Some(address));
        });
    }
}
