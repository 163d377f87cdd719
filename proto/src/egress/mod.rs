//! Egress policies: how they are written, and what they match.

mod closed;
mod presets;
mod rule;
mod secret;
mod subtract;
#[cfg(test)]
mod tests;

use std::net::Ipv4Addr;

use ipnet::Ipv4Net;

pub use self::closed::closed_range;
pub use self::presets::PRESETS;
pub use self::rule::{EVERYWHERE, Rule, host_name};
use crate::id::SecretName;
use crate::limits::{
    CONNECTIONS, EGRESS_BYTES, EGRESS_BYTES_PER_SECOND, Invalid, LOOKUPS, MAX_RULES,
    MAX_SECRETS_PER_VM, require,
};
use crate::types::Egress;

/// The reason in a denial that another rule would put right.
pub const NOT_ALLOWED: &str = "the policy does not allow it";

/// Spells out presets, and gives each rule its one spelling, in order.
pub fn canonical(texts: &[String]) -> Result<Vec<String>, Invalid> {
    let too_many = || format!("there may be {MAX_RULES} rules; use `*.NAME` or a CIDR");
    require(texts.len() <= MAX_RULES, too_many)?;
    let mut rules = Vec::new();
    for text in texts {
        for one in presets::expand(text.trim())? {
            rules.push(one.parse::<Rule>()?.to_string());
        }
    }
    rules.sort();
    rules.dedup();
    require(rules.len() <= MAX_RULES, too_many)?;
    Ok(rules)
}

impl Egress {
    /// Fills in the defaults and checks the limits. One that allows nothing is no policy.
    pub fn resolved(mut self) -> Result<Option<Self>, Invalid> {
        self.allow = canonical(&self.allow)?;
        require(self.secrets.len() <= MAX_SECRETS_PER_VM, || {
            format!("a VM has at most {MAX_SECRETS_PER_VM} secrets")
        })?;
        self.secrets.iter().try_for_each(|name| name.parse::<SecretName>().map(drop))?;
        self.secrets.sort();
        self.secrets.dedup();
        require(self.secrets.is_empty() || !self.allow.is_empty(), || {
            "a secret allows nothing by itself; allow its hosts too".into()
        })?;
        self.bytes_per_second = EGRESS_BYTES_PER_SECOND.resolve(self.bytes_per_second)?;
        self.max_bytes = EGRESS_BYTES.resolve(self.max_bytes)?;
        self.max_connections = CONNECTIONS.resolve(self.max_connections)?;
        self.max_lookups = LOOKUPS.resolve(self.max_lookups)?;
        Ok((!self.allow.is_empty()).then_some(self))
    }
}

/// Where a connection would lead.
#[derive(Clone, Copy, Debug)]
pub struct Destination {
    pub address: Ipv4Addr,
    /// A lookup has none, and matches a rule for any.
    pub port: Option<u16>,
    /// The narrowest closed range that holds the address.
    pub closed: Option<Ipv4Net>,
}

#[derive(Debug, Default)]
pub struct Rules(Vec<Rule>);

impl Rules {
    /// A rule that this release can't read matches nothing.
    pub fn of(canonical: &[String]) -> Self {
        Self(canonical.iter().filter_map(|text| text.parse().ok()).collect())
    }

    pub fn covers(&self, inner: &Rule) -> bool {
        self.0.iter().any(|rule| rule.covers(inner))
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self.0.iter().any(|rule| other.0.iter().any(|theirs| rule.overlaps(theirs)))
    }

    /// The first of these that is not inside the ceiling.
    pub fn beyond(&self, ceiling: &Self) -> Option<&Rule> {
        self.0.iter().find(|rule| !ceiling.covers(rule))
    }

    /// `name` is as [`host_name`] gives it.
    pub fn has_name(&self, name: &str, port: Option<u16>) -> bool {
        self.0.iter().any(|rule| rule.has_port(port) && (rule.is_everywhere() || rule.names(name)))
    }

    fn may_look_up(&self, name: &str) -> bool {
        self.has_name(name, None) || self.0.iter().any(Rule::is_for_lookups)
    }

    fn has_address(&self, to: Destination) -> bool {
        self.0.iter().any(|rule| rule.has_port(to.port) && rule.holds(to.address.into(), to.closed))
    }
}

/// What one VM may reach: all that both its own rules and its tenant's ceiling allow.
#[derive(Debug, Default)]
pub struct Reach {
    pub own: Rules,
    pub ceiling: Rules,
}

impl Reach {
    pub fn may_look_up(&self, name: &str) -> bool {
        self.own.may_look_up(name) && self.ceiling.may_look_up(name)
    }

    /// Whether the destination is open under any name, or none.
    pub fn by_address(&self, to: Destination) -> bool {
        self.own.has_address(to) && self.ceiling.has_address(to)
    }

    /// Whether it is open under a name that has resolved to it.
    pub fn by_name(&self, name: &str, to: Destination) -> bool {
        if to.closed.is_none() {
            // An address that stands in for a name says nothing of where the name leads.
            let is_real = || closed_range(to.address.into()).is_none();
            return self.own.has_name(name, to.port) && self.ceiling.has_name(name, to.port)
                || self.own.0.iter().any(Rule::is_for_lookups) && is_real() && self.by_address(to);
        }
        // Anyone can point a name at a closed address, so "everywhere" does not count as asking for it.
        let is_asked_for = self.own.0.iter().any(|rule| rule.has_port(to.port) && rule.names(name));
        is_asked_for && self.ceiling.has_name(name, to.port) && self.ceiling.has_address(to)
    }
}
