//! The options of `mayfly rollout start`.

use std::time::Duration;

use anyhow::{Context, Result};
use clap::builder::NonEmptyStringValueParser;
use mayfly_client::millis;
use mayfly_proto::public::RolloutPlan;
use mayfly_proto::public::rollout_plan::MaxUnavailable;
use mayfly_proto::types::Part;

use crate::kernel::version;
use crate::units;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("part").required(true))]
pub struct Plan {
    /// The kernel for VMs, as `uname -r` prints it; workers go on serving
    #[arg(long, group = "part", value_name = "VERSION", value_parser = version)]
    guest_kernel: Option<String>,
    /// The kernel for workers' hosts, which are drained and rebooted
    #[arg(long, group = "part", value_name = "VERSION", value_parser = version)]
    host_kernel: Option<String>,
    /// The release of Firecracker, such as v1.18.0; workers are drained
    #[arg(long, group = "part", value_name = "VERSION", value_parser = version)]
    firecracker: Option<String>,
    /// The size of a wave, and the most workers that may be out of service [default: 10%]
    #[arg(long, value_name = "N|N%", value_parser = max_unavailable)]
    max_unavailable: Option<MaxUnavailable>,
    /// The label that names a worker's failure domain [default: zone]
    #[arg(long, value_name = "KEY", value_parser = NonEmptyStringValueParser::new())]
    spread_by: Option<String>,
    /// How long the canary and each wave serve before the gate judges them [default: 30s]
    #[arg(long, value_name = "DURATION", value_parser = units::duration_or_zero)]
    soak: Option<Duration>,
    /// How long a worker's tasks have to finish, and its sandboxes to move [default: 15m]
    #[arg(long, value_name = "DURATION", value_parser = units::duration_or_zero, conflicts_with = "guest_kernel")]
    drain: Option<Duration>,
    /// How long a worker has to install, reboot, bake and pass the gate [default: 15m]
    #[arg(long, value_name = "DURATION", value_parser = units::duration)]
    upgrade_timeout: Option<Duration>,
    /// By how many points the share of crashes and infrastructure errors may rise [default: 1%]
    #[arg(long, value_name = "N%", value_parser = thousandths)]
    tolerance: Option<u32>,
    /// A shell command that must succeed in a VM on each upgraded worker, before any task runs there
    #[arg(long, value_name = "COMMAND", value_parser = NonEmptyStringValueParser::new())]
    check: Option<String>,
}

impl From<Plan> for RolloutPlan {
    fn from(plan: Plan) -> Self {
        let versions = [
            (Part::GuestKernel, plan.guest_kernel),
            (Part::HostKernel, plan.host_kernel),
            (Part::Firecracker, plan.firecracker),
        ];
        let chosen = versions.into_iter().find_map(|(part, version)| Some((part.into(), version?)));
        let (part, version) = chosen.expect("one part is required");
        let in_ms = |time: Option<Duration>| time.map(|_| millis(time));
        Self {
            part,
            version,
            max_unavailable: plan.max_unavailable,
            spread_by: plan.spread_by.unwrap_or_default(),
            soak_ms: in_ms(plan.soak),
            drain_ms: in_ms(plan.drain),
            upgrade_ms: in_ms(plan.upgrade_timeout),
            check: plan
                .check
                .into_iter()
                .flat_map(|check| ["sh".into(), "-c".into(), check])
                .collect(),
            tolerance: plan.tolerance,
        }
    }
}

fn max_unavailable(text: &str) -> Result<MaxUnavailable> {
    let number =
        |text: &str, most| text.trim().parse().ok().filter(|count| (1..=most).contains(count));
    let parsed = match text.strip_suffix('%') {
        Some(percent) => number(percent, 100).map(MaxUnavailable::Percent),
        None => number(text, u32::MAX).map(MaxUnavailable::Workers),
    };
    parsed.context("write a number of workers, such as 2, or a share from 1% to 100%")
}

/// It needs its sign, since 0.1 could mean a tenth or a thousandth.
fn thousandths(text: &str) -> Result<u32> {
    let parse = || {
        let percent = text.strip_suffix('%')?.trim();
        let (whole, tenths) = percent.split_once('.').unwrap_or((percent, "0"));
        format!("{whole}{tenths}")
            .parse()
            .ok()
            .filter(|&share| share <= 1000 && tenths.len() == 1 && !percent.is_empty())
    };
    parse().context("write a share from 0% to 100% with at most one decimal, such as 0.5%")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shares_need_their_sign() {
        assert_eq!(max_unavailable("3").unwrap(), MaxUnavailable::Workers(3));
        assert_eq!(max_unavailable("25%").unwrap(), MaxUnavailable::Percent(25));
        assert!(
            ["0", "0%", "101%", "0.5", "-1", ""]
                .into_iter()
                .all(|text| max_unavailable(text).is_err())
        );
        assert_eq!(
            ["0%", ".5%", "2.5 %", "100%"].map(|text| thousandths(text).unwrap()),
            [0, 5, 25, 1000]
        );
        assert!(
            ["0.1", "%", "0.05%", "1.%", "101%", "-1%"]
                .into_iter()
                .all(|text| thousandths(text).is_err())
        );
    }
}
