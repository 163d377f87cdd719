//! E2B's lists of what to allow and deny, as one list of what to allow.
//!
//! ```text
//! allowOut + (the tenant's default - denyOut)
//! ```

use std::net::IpAddr;

use ipnet::{IpNet, Ipv4Net};
use mayfly_proto::egress::{Rules, canonical};
use mayfly_proto::limits::{Invalid, MAX_RULES, require};
use mayfly_proto::public::Grant;

/// E2B takes a CIDR that has bits set past its prefix.
fn range(text: &str) -> Option<IpNet> {
    let range = text.parse().ok().or_else(|| text.parse::<IpAddr>().ok().map(IpNet::from));
    range.as_ref().map(IpNet::trunc)
}

/// A VM has no IPv6, so all of that is denied already.
fn denied_ranges(deny: &[String]) -> Result<Vec<Ipv4Net>, Invalid> {
    require(deny.len() <= MAX_RULES, || format!("`denyOut` has at most {MAX_RULES} entries"))?;
    let parse = |text: &String| match range(text.trim()) {
        Some(IpNet::V4(range)) => Some(Ok(range)),
        Some(IpNet::V6(_)) => None,
        None => {
            Some(Err(Invalid(format!("`denyOut` takes addresses and CIDRs, not {text:.300?}"))))
        }
    };
    deny.iter().filter_map(parse).collect()
}

pub fn rules(grant: &Grant, allow: &[String], deny: &[String]) -> Result<Vec<String>, Invalid> {
    let left =
        Rules::of(&grant.default_allow).without(&denied_ranges(deny)?, &Rules::of(&grant.allow));
    let left = left.map_err(|Invalid(why)| {
        Invalid(format!(
            "can't take `denyOut` out of the tenant's default egress: {why}; deny 0.0.0.0/0, and \
             name in `allowOut` what the sandbox needs"
        ))
    })?;
    let spell = |text: &String| range(text).map_or(text.clone(), |range| range.to_string());
    canonical(&Vec::from_iter(allow.iter().map(spell).chain(left)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn effective(default: &str, allow: &str, deny: &str) -> Result<String, String> {
        let texts = |list: &str| Vec::from_iter(list.split_whitespace().map(String::from));
        let grant =
            Grant { allow: texts("0.0.0.0/0"), default_allow: texts(default), ..Grant::default() };
        rules(&grant, &texts(allow), &texts(deny)).map(|all| all.join(" ")).map_err(|flaw| flaw.0)
    }

    #[test]
    fn what_is_allowed_wins_and_the_rest_of_the_default_stays() {
        assert_eq!(effective("", "", "").unwrap(), "");
        assert_eq!(effective("a.test", "b.test", "::/0").unwrap(), "a.test b.test");
        assert_eq!(effective("a.test", "*.b.test", "0.0.0.0/0").unwrap(), "*.b.test");
        assert_eq!(
            effective("203.0.113.0/24", "203.0.113.9/30", "203.0.113.1/25").unwrap(),
            "203.0.113.128/25 203.0.113.8/30"
        );
    }

    #[test]
    fn what_cant_be_honoured_is_refused() {
        assert!(effective("", "", "a.test").unwrap_err().contains("not \"a.test\""));
        assert!(effective("a.test", "", "203.0.113.1").unwrap_err().contains("a.test is allowed"));
        assert!(effective("", "::1", "").unwrap_err().contains("no IPv6"));
        let scattered = String::from_iter((1..=20).map(|first| format!("{first}.1.1.1 ")));
        assert!(effective("0.0.0.0/0", "", &scattered).unwrap_err().contains("256 rules"));
    }
}
