//! Taking ranges of addresses out of a policy, whose rules can only allow.

use ipnet::Ipv4Net;

use super::rule::Hosts;
use super::{Rule, Rules, closed_range};
use crate::limits::{Invalid, require};

impl Rule {
    /// Whether it is a range that opens any of these addresses.
    fn meets(&self, range: Ipv4Net) -> bool {
        matches!(self.hosts, Hosts::Range(own) if range.contains(&own))
            || self.holds(range, closed_range(range))
    }

    /// The halves that lie beside `hole`, at each step from the whole range down to it.
    fn around(self, hole: Ipv4Net) -> Vec<Self> {
        let (Hosts::Range(whole), true) = (&self.hosts, self.meets(hole)) else {
            return vec![self];
        };
        let beside = |prefix: u8| {
            let address = u32::from(hole.addr()) ^ 1 << (32 - prefix);
            Ipv4Net::new_assert(address.into(), prefix).trunc()
        };
        let halves = (whole.prefix_len() + 1..=hole.prefix_len()).map(beside);
        // A rule that lies inside a closed range would ask for that to be opened.
        let halves = halves.filter(|&half| closed_range(half) == closed_range(*whole));
        let lookups = self.is_everywhere().then_some(Hosts::Lookups);
        let hosts = halves.map(Hosts::Range).chain(lookups);
        hosts.map(|hosts| Self { hosts, ports: self.ports.clone() }).collect()
    }
}

impl Rules {
    /// Rules that reach what these do under `ceiling`, less `denied`, if any can say just that.
    pub fn without(self, denied: &[Ipv4Net], ceiling: &Self) -> Result<Vec<String>, Invalid> {
        if denied.iter().any(|range| range.prefix_len() == 0) {
            return Ok(Vec::new());
        }
        let mut rules = self.0;
        for &hole in denied {
            let is_reachable =
                closed_range(hole).is_none() || ceiling.0.iter().any(|rule| rule.meets(hole));
            if let Some(name) = rules.iter().find(|rule| is_reachable && rule.is_by_name()) {
                return Err(Invalid(format!("{name} is allowed, and may resolve into {hole}")));
            }
            rules = rules.into_iter().flat_map(|rule| rule.around(hole)).collect();
            require(rules.len() <= super::MAX_RULES, || {
                format!("what is left would take more than {} rules", super::MAX_RULES)
            })?;
        }
        Ok(rules.iter().map(Rule::to_string).collect())
    }
}
