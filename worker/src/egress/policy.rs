//! A policy, parsed for use.

use std::sync::LazyLock;
use std::time::Duration;

use mayfly_proto::egress::{Reach, Rules};
use mayfly_proto::fleet::Policy;
use mayfly_proto::types::{Egress, Secret};
use mayfly_proto::unix_ms;

pub struct Enforced {
    pub given: Policy,
    reach: Reach,
    secret_hosts: Vec<Rules>,
}

impl Enforced {
    pub fn new(given: Policy) -> Self {
        let own = given.egress.as_ref().map(|egress| Rules::of(&egress.allow)).unwrap_or_default();
        let secret_hosts = given.secrets.iter().map(|secret| Rules::of(&secret.hosts)).collect();
        Self { reach: Reach { own, ceiling: Rules::of(&given.ceiling) }, secret_hosts, given }
    }

    /// `None` once the tenant's grant has ended.
    pub fn time_left(&self) -> Option<Duration> {
        self.given
            .ceiling_expires_unix_ms
            .checked_sub(unix_ms() + 1)
            .map(|ms| Duration::from_millis(ms + 1))
    }

    pub fn reach(&self) -> &Reach {
        static NOTHING: LazyLock<Reach> = LazyLock::new(Reach::default);
        self.time_left().map_or(&NOTHING, |_| &self.reach)
    }

    /// Whether only the tenant's grant stands in the way of something that the VM asked for.
    pub fn asked_for(&self, name: &str) -> bool {
        self.reach.own.has_name(name, None)
    }

    pub fn limit(&self, which: fn(&Egress) -> u64) -> u64 {
        self.given.egress.as_ref().map_or(0, which)
    }

    pub fn secrets_for(&self, name: &str, port: u16) -> impl Iterator<Item = &Secret> {
        let bound = self.given.secrets.iter().zip(&self.secret_hosts);
        bound.filter(move |(_, hosts)| hosts.has_name(name, Some(port))).map(|(secret, _)| secret)
    }
}
