//! The defaults and limits of a rollout's plan.

use mayfly_proto::limits::{Invalid, MAX_NAME_BYTES, require};
use mayfly_proto::public::RolloutPlan;
use mayfly_proto::public::rollout_plan::MaxUnavailable;
use mayfly_proto::software::check_version;
use mayfly_proto::types::{Command, Part};

const DEFAULT_PERCENT: u32 = 10;
const DEFAULT_SPREAD: &str = "zone";
const DEFAULT_SOAK_MS: u64 = 30_000;
const DEFAULT_DRAIN_MS: u64 = 900_000;
const DEFAULT_UPGRADE_MS: u64 = 900_000;
const DEFAULT_TOLERANCE: u32 = 10;
const LONGEST_DAYS: u64 = 7;
/// The state holds a copy for each worker that is being upgraded.
const MAX_CHECK_BYTES: usize = 4096;

pub fn resolved(mut plan: RolloutPlan) -> Result<RolloutPlan, Invalid> {
    require(Part::try_from(plan.part).is_ok(), || {
        "a rollout changes the guest kernel, the host kernel or Firecracker".into()
    })?;
    check_version(&plan.version)?;
    let is_sound =
        match plan.max_unavailable.get_or_insert(MaxUnavailable::Percent(DEFAULT_PERCENT)) {
            MaxUnavailable::Workers(count) => *count > 0,
            MaxUnavailable::Percent(percent) => (1..=100).contains(percent),
        };
    require(is_sound, || {
        "the most that may be unavailable is at least 1 worker, or 1% to 100%".into()
    })?;
    if plan.spread_by.is_empty() {
        DEFAULT_SPREAD.clone_into(&mut plan.spread_by);
    }
    let is_key = plan.spread_by.len() < MAX_NAME_BYTES
        && plan.spread_by.bytes().all(|byte| byte.is_ascii_graphic() && byte != b'=');
    require(is_key, || {
        format!("{:.64?} is not a label's key, as `zone` is of `zone=a`", plan.spread_by)
    })?;
    for (what, ms, default, least_s) in [
        ("a soak", &mut plan.soak_ms, DEFAULT_SOAK_MS, 0),
        ("a drain", &mut plan.drain_ms, DEFAULT_DRAIN_MS, 0),
        ("an upgrade's timeout", &mut plan.upgrade_ms, DEFAULT_UPGRADE_MS, 1),
    ] {
        let range = least_s * 1000..=LONGEST_DAYS * 86_400_000;
        require(range.contains(ms.get_or_insert(default)), || {
            format!("{what} is from {least_s} s to {LONGEST_DAYS} days")
        })?;
    }
    require(*plan.tolerance.get_or_insert(DEFAULT_TOLERANCE) <= 1000, || {
        "the tolerance is from 0% to 100%".into()
    })?;
    if !plan.check.is_empty() {
        let bytes: usize = plan.check.iter().map(|argument| argument.len() + 1).sum();
        require(bytes <= MAX_CHECK_BYTES, || {
            format!("a check has at most {MAX_CHECK_BYTES} bytes")
        })?;
        Command { argv: plan.check.clone(), ..Command::default() }.resolved()?;
    }
    Ok(plan)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn plan() -> RolloutPlan {
        RolloutPlan { version: "6.12.1-cloud-amd64".into(), ..RolloutPlan::default() }
    }

    #[test]
    fn what_is_missing_takes_its_default_and_a_zero_is_kept() {
        let filled = RolloutPlan {
            max_unavailable: Some(MaxUnavailable::Percent(10)),
            spread_by: "zone".into(),
            soak_ms: Some(30_000),
            drain_ms: Some(900_000),
            upgrade_ms: Some(900_000),
            tolerance: Some(10),
            ..plan()
        };
        assert_eq!(resolved(plan()).unwrap(), filled);
        let hasty =
            RolloutPlan { soak_ms: Some(0), drain_ms: Some(0), tolerance: Some(0), ..filled };
        assert_eq!(resolved(hasty.clone()).unwrap(), hasty);
    }

    #[test]
    fn a_plan_past_its_limits_is_refused() {
        let most = |most| RolloutPlan { max_unavailable: Some(most), ..plan() };
        for (plan, complaint) in [
            (RolloutPlan { part: 3, ..plan() }, "a rollout changes"),
            (RolloutPlan { version: "../x".into(), ..plan() }, "not a version"),
            (most(MaxUnavailable::Workers(0)), "at least 1 worker"),
            (most(MaxUnavailable::Percent(0)), "1% to 100%"),
            (most(MaxUnavailable::Percent(101)), "1% to 100%"),
            (RolloutPlan { spread_by: "zone=a".into(), ..plan() }, "label's key"),
            (RolloutPlan { soak_ms: Some(u64::MAX), ..plan() }, "a soak is"),
            (RolloutPlan { drain_ms: Some(u64::MAX), ..plan() }, "a drain is"),
            (RolloutPlan { upgrade_ms: Some(999), ..plan() }, "timeout is from 1 s"),
            (RolloutPlan { tolerance: Some(1001), ..plan() }, "tolerance"),
            (RolloutPlan { check: vec![String::new()], ..plan() }, "empty"),
            (RolloutPlan { check: vec!["x".repeat(4096)], ..plan() }, "4096 bytes"),
        ] {
            let refusal = resolved(plan).unwrap_err().0;
            assert!(refusal.contains(complaint), "{refusal}");
        }
    }
}
