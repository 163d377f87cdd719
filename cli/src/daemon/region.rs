//! A scheduler's options about regions.

use std::net::SocketAddr;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use mayfly_gateway::RegionConfig;
use mayfly_proto::fleet::Token;
use mayfly_proto::id::RegionName;

use crate::backup;

/// In the scheduler's folder: the address that it last listened on for other regions.
pub const REGION_ADDRESS_FILE: &str = "region-address";

#[derive(clap::Args)]
pub struct RegionOptions {
    /// Names the region that this scheduler founds; its ids end in the name
    #[arg(long, value_name = "NAME")]
    region: Option<RegionName>,
    /// Where it serves other regions, usually on port 7073 [default: nowhere]
    #[arg(long, value_name = "IP:PORT")]
    region_listen: Option<SocketAddr>,
    /// Where other regions reach it, if not at --region-listen, as through a load balancer
    #[arg(long, value_name = "HOST:PORT", requires = "region_listen", value_parser = backup::address)]
    region_advertise: Option<String>,
}

impl RegionOptions {
    pub fn open(self, dir: &Path, token: Option<String>) -> Result<RegionConfig> {
        let parsed = token.as_deref().map(Token::from_text).transpose()?.unwrap_or_default();
        let Some(address) = self.region_listen else {
            ensure!(!parsed.founds_region(), "a region's first scheduler needs --region-listen");
            return Ok(RegionConfig { name: self.region, listener: None, token });
        };
        let listener = super::scheduler::listen(dir, REGION_ADDRESS_FILE, address)?;
        let bound = listener.local_addr()?;
        let address = self
            .region_advertise
            .or_else(|| (!bound.ip().is_unspecified()).then(|| bound.to_string()));
        let address =
            address.context("say with --region-advertise where other regions reach this one")?;
        Ok(RegionConfig { name: self.region, listener: Some((listener, address)), token })
    }
}
