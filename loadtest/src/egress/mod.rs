//! What the egress proxy costs, against a direct link.
//!
//! An emulated guest would be the bottleneck, so a namespace with the guest's address stands in for it.
//!
//! ```text
//! stand-in ── veth ── a sandbox's jail ── worker ──┐
//!                                  direct client ──┴── veth ── servers
//! ```

mod start;
mod traffic;

use std::fs;
use std::net::Ipv4Addr;
use std::time::Duration;

use anyhow::{Context, Result};
use mayfly_proto::limits::MIB;
use mayfly_proto::wire::GATEWAY;

use self::traffic::{Caller, Route};
pub use self::traffic::{DOMAIN, Servers};
use crate::dev::{Dev, Driver};
use crate::measure::Measure;
use crate::network::Host;
use crate::samples::Samples;

const ROUTES: [Route; 4] = [
    Route { name: "address", port: 8080 },
    Route { name: "http", port: 80 },
    Route { name: "tls", port: 443 },
    Route { name: SECRET, port: 443 },
];
const SECRET: &str = "secret";
const LEAST_SHARE: f64 = 0.6;
const MOST_ADDED_US: f64 = 300.0;

#[derive(clap::Args)]
pub struct Args {
    /// The size of each transfer, in MiB
    #[arg(long, default_value_t = 256, value_parser = clap::value_parser!(u64).range(1..=1024))]
    mib: u64,
    /// Transfers of each kind
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u16).range(1..=7))]
    rounds: u16,
    /// Connections of each kind, and lookups
    #[arg(long, default_value_t = 1000, value_parser = clap::value_parser!(u16).range(1..=10_000))]
    samples: u16,
    /// Starts with a policy, and starts without
    #[arg(long, default_value_t = 100, value_parser = clap::value_parser!(u16).range(1..))]
    starts: u16,
    #[command(flatten)]
    driver: Driver,
}

pub fn run(args: &Args) -> Result<Vec<Measure>> {
    let (far, dir) = (Host::new(1)?, crate::scratch()?);
    let address: Ipv4Addr = far.address().parse()?;
    let servers = far.visit(|| Servers::start(address))?;
    let authority = dir.path().join("ca.pem");
    fs::write(&authority, &servers.authority)?;
    let options = [format!("--resolver={address}"), format!("--egress-ca={}", authority.display())];
    let dev = Dev::start(args.driver, &options.each_ref().map(String::as_str))?;
    let allow = [format!("{address}:8080"), format!("*.{DOMAIN}:80"), format!("*.{DOMAIN}:443")];
    let mut measures = vec![crate::block_on(start::overhead(&dev, &allow, args.starts))?];

    dev.mayfly(&format!("secret set token --host {SECRET}.{DOMAIN} --from-env MAYFLY_URL"))?;
    let id = dev.mayfly(&format!("sandbox create --secret token --allow {}", allow.join(",")))?;
    let trusted =
        dev.mayfly(&format!("sandbox exec {id} cat /etc/ssl/certs/ca-certificates.crt"))?;
    let stand_in = Host::as_guest_of(dev.jail_process(&id)?)?;
    let roots = format!("{}{trusted}", servers.authority);
    let (direct, proxied) = (Caller::new(&roots, address)?, Caller::new(&roots, GATEWAY)?);
    // The two take turns, so that the machine's moods touch both alike.
    let medians_us = |count: u16, sample: &(dyn Fn(&Caller, u16) -> Result<Duration> + Sync)| {
        let mut samples: [Samples; 2] = Default::default();
        let numbers = Vec::from_iter(0..count);
        for turn in numbers.chunks(numbers.len().div_ceil(10)) {
            let take = |caller| {
                turn.iter().map(|&number| sample(caller, number)).collect::<Result<Vec<_>>>()
            };
            samples[0].extend(stand_in.visit(|| take(&proxied))?);
            samples[1].extend(take(&direct)?);
        }
        anyhow::Ok(samples.map(|samples| samples.percentile_ms(50.0) * 1000.0))
    };

    for route in &ROUTES {
        let name = route.name;
        stand_in.visit(|| proxied.look_up(name)).context("the stand-in can't look names up")?;
        let bytes = args.mib * MIB;
        for (direction, up, down) in [("download", 0, bytes), ("upload", bytes, 0)] {
            let [value, baseline] =
                medians_us(args.rounds, &|caller, _| caller.exchange(address, route, up, down))?
                    .map(|took_us| args.mib as f64 * 1e6 / took_us);
            let measure = Measure::new(format!("egress/{name}/{direction}_mib_per_s"), value);
            measures.push(measure.against(baseline).at_least(baseline * LEAST_SHARE));
        }
        let [value, baseline] =
            medians_us(args.samples, &|caller, _| caller.exchange(address, route, 0, 1))?;
        let measure = Measure::new(format!("egress/{name}/connect-to-first-byte/p50_us"), value);
        measures.push(measure.against(baseline).at_most(baseline + MOST_ADDED_US));
    }
    // Each name is new, so that no cache answers.
    let [value, baseline] =
        medians_us(args.samples, &|caller, number| caller.look_up(&format!("n{number}")))?;
    measures.push(Measure::new("egress/lookup/p50_us", value).against(baseline));
    Ok(measures)
}
