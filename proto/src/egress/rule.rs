//! One rule of a policy: hosts, and ports on them.

use std::fmt;
use std::net::Ipv4Addr;
use std::ops::RangeInclusive;
use std::str::FromStr;

use ipnet::Ipv4Net;

use super::closed_range;
use crate::limits::Invalid;

/// Every public address, and so every name.
pub const EVERYWHERE: &str = "0.0.0.0/0";
pub(super) const LOOKUPS: &str = "@lookups";
const ALL_PORTS: RangeInclusive<u16> = 1..=u16::MAX;

#[derive(Clone, Debug, PartialEq)]
pub struct Rule {
    pub(super) hosts: Hosts,
    pub(super) ports: RangeInclusive<u16>,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Hosts {
    Name(String),
    /// Every name that ends in this, which starts with a dot.
    Below(String),
    Range(Ipv4Net),
    /// Any name may be looked up, and leads only to addresses that other rules allow.
    Lookups,
}

/// The one spelling of a host's name, if this is one. An address is not.
pub fn host_name(text: &str) -> Option<String> {
    let name = text.strip_suffix('.').unwrap_or(text);
    let is_label = |label: &str| {
        (1..=63).contains(&label.len())
            && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
    };
    let ends_in_a_number = name.rsplit('.').next()?.bytes().all(|byte| byte.is_ascii_digit());
    (name.len() <= 253 && name.split('.').all(is_label) && !ends_in_a_number)
        .then(|| name.to_ascii_lowercase())
}

impl Rule {
    pub(super) fn is_everywhere(&self) -> bool {
        matches!(self.hosts, Hosts::Range(range) if range.prefix_len() == 0)
    }

    pub(super) fn is_by_name(&self) -> bool {
        matches!(self.hosts, Hosts::Name(_) | Hosts::Below(_))
    }

    pub(super) fn is_for_lookups(&self) -> bool {
        self.hosts == Hosts::Lookups
    }

    pub(super) fn has_port(&self, port: Option<u16>) -> bool {
        port.is_none_or(|port| self.ports.contains(&port))
    }

    pub(super) fn names(&self, name: &str) -> bool {
        match &self.hosts {
            Hosts::Name(own) => own == name,
            Hosts::Below(ending) => name.ends_with(ending),
            Hosts::Range(_) | Hosts::Lookups => false,
        }
    }

    /// A range that reaches past a closed one was not meant to open it.
    pub(super) fn holds(&self, addresses: Ipv4Net, closed: Option<Ipv4Net>) -> bool {
        matches!(self.hosts, Hosts::Range(own) if own.contains(&addresses) && closed.is_none_or(|closed| closed.contains(&own)))
    }

    fn has_hosts_of(&self, inner: &Self) -> bool {
        match &inner.hosts {
            Hosts::Name(name) | Hosts::Below(name) => self.is_everywhere() || self.names(name),
            Hosts::Range(range) => self.holds(*range, closed_range(*range)),
            Hosts::Lookups => self.is_everywhere() || self.is_for_lookups(),
        }
    }

    pub(super) fn covers(&self, inner: &Self) -> bool {
        self.has_hosts_of(inner)
            && self.ports.contains(inner.ports.start())
            && self.ports.contains(inner.ports.end())
    }

    pub(super) fn overlaps(&self, other: &Self) -> bool {
        let share_a_port =
            self.ports.start() <= other.ports.end() && other.ports.start() <= self.ports.end();
        let may_lead_to = |one: &Self, other: &Self| {
            one.has_hosts_of(other) || one.is_for_lookups() && other.is_by_name()
        };
        share_a_port && (may_lead_to(self, other) || may_lead_to(other, self))
    }
}

impl FromStr for Rule {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let parse = || {
            if text.contains("://") {
                return Err("write HOST or HOST:PORT, with no scheme or path".into());
            }
            if text.matches(':').count() > 1 {
                return Err("VMs have no IPv6, and a rule has one port or one LOW-HIGH".into());
            }
            let (hosts, ports) =
                text.split_once(':').map_or((text, None), |(hosts, ports)| (hosts, Some(ports)));
            let ports = ports
                .map_or(Some(ALL_PORTS), parse_ports)
                .ok_or("a port is from 1 to 65535, or LOW-HIGH")?;
            Ok(Self { hosts: parse_hosts(hosts)?, ports })
        };
        parse().map_err(|why: String| Invalid(format!("{text:.300?} is not an egress rule: {why}")))
    }
}

fn parse_ports(text: &str) -> Option<RangeInclusive<u16>> {
    let (low, high) = text.split_once('-').unwrap_or((text, text));
    Some(low.parse().ok()?..=high.parse().ok()?)
        .filter(|ports| !ports.is_empty() && !ports.contains(&0))
}

fn parse_hosts(text: &str) -> Result<Hosts, String> {
    if text == LOOKUPS {
        return Ok(Hosts::Lookups);
    }
    let text = if text == "*" { EVERYWHERE } else { text };
    let (address, prefix) = text.split_once('/').unwrap_or((text, "32"));
    if let Ok(address) = address.parse::<Ipv4Addr>() {
        let range = prefix.parse().ok().and_then(|prefix| Ipv4Net::new(address, prefix).ok());
        let range = range.ok_or("a CIDR ends in /0 to /32")?;
        return match range.trunc() {
            whole if whole == range => Ok(Hosts::Range(range)),
            whole => Err(format!("write {address} for the one host, or {whole} for the range")),
        };
    }
    let hosts = match text.strip_prefix("*.") {
        Some(parent) => host_name(parent).map(|parent| Hosts::Below(format!(".{parent}"))),
        None => host_name(text).map(Hosts::Name),
    };
    let advice = match text {
        _ if !text.is_ascii() => "write an international name in its xn-- form",
        _ if text.contains('/') => "a rule has no path",
        _ => "write a name, *.NAME, an IPv4 address, a CIDR or @PRESET",
    };
    hosts.ok_or_else(|| advice.into())
}

impl fmt::Display for Rule {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.hosts {
            Hosts::Name(name) => write!(out, "{name}"),
            Hosts::Below(ending) => write!(out, "*{ending}"),
            Hosts::Range(range) if range.prefix_len() == 32 => write!(out, "{}", range.addr()),
            Hosts::Range(range) => write!(out, "{range}"),
            Hosts::Lookups => write!(out, "{LOOKUPS}"),
        }?;
        match (self.ports.start(), self.ports.end()) {
            _ if self.ports == ALL_PORTS => Ok(()),
            (low, high) if low == high => write!(out, ":{low}"),
            (low, high) => write!(out, ":{low}-{high}"),
        }
    }
}
