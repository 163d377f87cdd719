//! The options that say how a worker reaches the outside for its VMs.

use std::ffi::OsString;
use std::fs;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use mayfly_worker::EgressSettings;

pub const PROXY_VARIABLE: &str = "MAYFLY_UPSTREAM_PROXY";
const DNS_PORT: u16 = 53;

#[derive(Default, clap::Args)]
#[command(next_help_heading = "The VMs' way out")]
pub struct UpstreamOptions {
    /// The DNS server that answers allowed lookups [default: this host's]
    #[arg(long, value_name = "IP[:PORT]", value_parser = resolver)]
    resolver: Option<SocketAddr>,
    /// Dial out through this proxy, as http://[USER:PASS@]HOST:PORT
    // Text, because clap would print a password that failed to parse.
    #[arg(long, value_name = "URL", env = PROXY_VARIABLE, hide_env_values = true)]
    upstream_proxy: Option<String>,
    /// Leave it to the proxy to look names up
    #[arg(long)]
    proxy_resolves: bool,
    /// More authorities to trust for the servers that get secrets, in PEM
    #[arg(long, value_name = "FILE")]
    egress_ca: Option<PathBuf>,
}

fn resolver(text: &str) -> Result<SocketAddr> {
    let address = text.parse().or_else(|_| text.parse().map(|ip: IpAddr| (ip, DNS_PORT).into()));
    let address = address.ok().filter(|address: &SocketAddr| address.port() > 0);
    address.context("write an address, such as 192.0.2.1 or 192.0.2.1:53")
}

impl UpstreamOptions {
    pub fn proxy(&self) -> Option<&str> {
        self.upstream_proxy.as_deref().filter(|url| !url.is_empty())
    }

    pub fn settings(&self) -> Result<EgressSettings> {
        let proxy = self.proxy().map(str::parse).transpose();
        let proxy = proxy.map_err(|error| anyhow!("can't use --upstream-proxy: {error:#}"))?;
        ensure!(proxy.is_some() || !self.proxy_resolves, "--proxy-resolves needs --upstream-proxy");
        let read = |path: &PathBuf| {
            fs::read(path).with_context(|| format!("can't read --egress-ca, {}", path.display()))
        };
        Ok(EgressSettings {
            resolver: self.resolver,
            proxy,
            proxy_resolves: self.proxy_resolves,
            authorities: self.egress_ca.as_ref().map(read).transpose()?.unwrap_or_default(),
        })
    }

    /// For a worker of a local fleet: all but the proxy, which may hold a password.
    pub fn args(&self) -> Vec<OsString> {
        let mut args = Vec::new();
        args.extend(self.resolver.map(|resolver| format!("--resolver={resolver}").into()));
        args.extend(self.proxy_resolves.then(|| "--proxy-resolves".into()));
        args.extend(self.egress_ca.iter().flat_map(|path| ["--egress-ca".into(), path.into()]));
        args
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_resolver_is_an_address_with_or_without_a_port() {
        for (text, port) in
            [("192.0.2.1", 53), ("192.0.2.1:5353", 5353), ("::1", 53), ("[::1]:54", 54)]
        {
            assert_eq!(resolver(text).unwrap().port(), port);
        }
        assert!(resolver("dns.test").is_err() && resolver("192.0.2.1:0").is_err());
    }
}
