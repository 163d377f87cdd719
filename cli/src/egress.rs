//! The options that say what a VM may reach.

use anyhow::{Result, ensure};
use clap::value_parser;
use mayfly_proto::id::SecretName;
use mayfly_proto::types::Egress;

use crate::units;

#[derive(clap::Args)]
#[command(next_help_heading = "The network")]
pub struct EgressOptions {
    /// Let it reach a NAME, *.NAME, address or CIDR, with any :PORT, or a preset such as @pypi
    #[arg(long, value_name = "RULE", value_delimiter = ',')]
    allow: Vec<String>,
    /// Add this secret to requests to its hosts, outside the VM
    #[arg(long = "secret", value_name = "NAME", value_delimiter = ',')]
    secrets: Vec<SecretName>,
    /// The most that it sends and receives in a second [default: no limit]
    #[arg(long, value_name = "SIZE", value_parser = units::bytes_a_second)]
    bandwidth: Option<u64>,
    /// The most that it sends and receives in all [default: 64G]
    #[arg(long, value_name = "SIZE", value_parser = units::bytes)]
    max_egress: Option<u64>,
    /// The most connections in all [default: 100000]
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    max_connections: Option<u64>,
    /// The most DNS lookups in all [default: 100000]
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    max_lookups: Option<u64>,
    /// Let the fleet run it again after a failure of its own, whatever it has done outside
    #[arg(long)]
    repeatable: bool,
}

impl EgressOptions {
    /// Just what was written, unchecked.
    pub fn written(&self) -> Egress {
        Egress {
            allow: self.allow.clone(),
            secrets: self.secrets.iter().map(ToString::to_string).collect(),
            bytes_per_second: self.bandwidth.unwrap_or_default(),
            max_bytes: self.max_egress.unwrap_or_default(),
            max_connections: self.max_connections.unwrap_or_default(),
            max_lookups: self.max_lookups.unwrap_or_default(),
            repeatable: self.repeatable,
        }
    }

    pub fn policy(&self) -> Result<Option<Egress>> {
        let written = self.written();
        check_has_effect(&written, "--allow")?;
        Ok(written.resolved()?)
    }
}

/// Whoever gives a secret or a limit expects a network. `allow` is how they would write a rule.
pub fn check_has_effect(egress: &Egress, allow: &str) -> Result<()> {
    if !egress.allow.is_empty() {
        return Ok(());
    }
    ensure!(
        egress.secrets.is_empty(),
        "a secret allows nothing by itself; name its hosts with {allow}"
    );
    let Egress { bytes_per_second, max_bytes, max_connections, max_lookups, .. } = *egress;
    ensure!(
        [bytes_per_second, max_bytes, max_connections, max_lookups] == [0; 4],
        "there is a limit on the network, but nothing may be reached; name the hosts with {allow}"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[derive(Parser)]
    struct Flags {
        #[command(flatten)]
        egress: EgressOptions,
    }

    fn policy(flags: &str) -> Result<Option<Egress>> {
        Flags::try_parse_from(format!("mayfly {flags}").split_whitespace())?.egress.policy()
    }

    #[test]
    fn rules_come_in_flags_or_between_commas() {
        let egress = policy("--allow B.test:443,a.test --allow 192.0.2.0/24 --bandwidth 2M/s");
        let egress = egress.unwrap().unwrap();
        assert_eq!(egress.allow, ["192.0.2.0/24", "a.test", "b.test:443"]);
        assert_eq!(egress.bytes_per_second, 2 << 20);
        assert_eq!(policy("").unwrap(), None);
    }

    #[test]
    fn a_secret_or_a_limit_needs_a_rule() {
        for flags in [
            "--secret api",
            "--bandwidth 1M",
            "--max-egress 1M",
            "--max-connections 1",
            "--max-lookups 1",
        ] {
            assert!(policy(flags).unwrap_err().to_string().contains("--allow"), "{flags}");
        }
    }
}
