//! What starts, and in what order.

use super::super::moves::saved_on;
use super::super::sandboxes::brief;
use super::*;

fn order(rollout: Rollout) -> String {
    let steps =
        rollout.steps.iter().map(|step| format!("{}{}{}", step.wave, step.domain, step.worker));
    Vec::from_iter(steps).join(" ")
}

#[test]
fn waves_are_dealt_across_domains_behind_a_canary_that_serves() {
    let mut fleet = Fleet::upgradable(8);
    for (zone, number) in "aaaabbca".chars().zip(1..) {
        fleet.describe(number, |info| info.labels = vec!["zones=x".into(), format!("zone={zone}")]);
    }
    fleet.describe(8, |info| install(info, "h2"));
    let before = fleet.state.records.clone();
    let planned = fleet.state.dry_run(to("h2", 3)).unwrap();
    assert_eq!((planned.state(), &fleet.state.records), (Phase::Planned, &before));
    assert_eq!(order(planned), "0aw1 1bw5 1cw7 1aw2 2bw6 2aw3 2aw4");
    fleet.cordon(1, true);
    fleet.start(to("h2", 3)).unwrap();
    assert_eq!(order(fleet.shown()), "0bw5 1aw1 1cw7 1aw2 2bw6 2aw3 2aw4");
}

#[test]
fn a_percentage_is_rounded_down_to_at_least_one_worker() {
    let fleet = Fleet::upgradable(8);
    let most = [1, 49, 50, 100].map(|percent| {
        let max_unavailable = Some(MaxUnavailable::Percent(percent));
        fleet.state.dry_run(RolloutPlan { max_unavailable, ..to("k2", 0) }).unwrap().max_unavailable
    });
    assert_eq!(most, [1, 3, 4, 8]);
}

#[test]
fn a_start_is_refused_with_its_cause() {
    let mut fleet = Fleet::upgradable(3);
    fleet.revoke("k3");
    [2, 3].into_iter().for_each(|number| fleet.describe(number, |info| info.upgradable = vec![0]));
    for (plan, cause) in [
        (to("k9", 1), "mayfly kernel add"),
        (RolloutPlan { version: "v2".into(), ..to("k2", 1) }, "holds no guest kernel"),
        (to("k3", 1), "k3 has been revoked (CVE-1)"),
        (to("h2", 1), "host kernel of w2, w3; restart them on this release with --trust-apt"),
    ] {
        let refusal = fleet.start(plan).unwrap_err();
        assert!(refusal.contains(cause), "{refusal}");
    }
    fleet.start(to("k2", 1)).unwrap();
    assert!(fleet.start(to("k2", 1)).unwrap_err().contains("is under way"));
}

#[test]
fn a_repeated_start_starts_nothing_even_after_the_end() {
    let mut fleet = Fleet::rolling(1, "k2", 1);
    fleet.see_through();
    let id = fleet.shown().id;
    let again =
        |most| Op::StartRollout(StartRollout { id: id.clone(), plan: Some(to("k2", most)) });
    assert_eq!(fleet.try_op(again(1)), Ok(()));
    assert!(fleet.try_op(again(2)).unwrap_err().contains("idempotency key"));
    assert_eq!(fleet.state.records.rollouts.len(), 1);
    for kept in (2..=8).chain([8]) {
        fleet.start(to("k2", 1)).unwrap();
        fleet.assert_is(Phase::Done, "");
        assert_eq!(fleet.state.records.rollouts.len(), kept);
    }
    assert_eq!(fleet.state.rollout(&id).unwrap_err().code(), Code::NotFound);
}

#[test]
fn the_emulated_are_skipped_for_firecracker_and_so_is_one_that_changes_meanwhile() {
    let mut fleet = Fleet::upgradable(4);
    fleet.describe(1, |info| {
        (info.isolation, info.upgradable) = (Isolation::Emulated.into(), vec![])
    });
    fleet.start(to("v2", 2)).unwrap();
    fleet.describe(3, |info| info.upgradable.clear());
    fleet.describe(4, |info| install(info, "v2"));
    fleet.see_through();
    let stages = [1, 2, 3, 4].map(|number| fleet.stage(number));
    assert_eq!(stages, [Stage::Skipped, Stage::Done, Stage::Skipped, Stage::Skipped]);
}

#[test]
fn a_dry_run_counts_the_sandboxes_whose_machine_will_be_gone() {
    let mut fleet = Fleet::upgradable(1);
    fleet.store("p", 1);
    ["running", "paused"].iter().for_each(|id| fleet.submit(id, brief()));
    fleet.submit("task", task("a", 1));
    fleet.place();
    fleet.submit("queued", brief());
    fleet.tell("paused", Some(Ended { paused: saved_on("m", "k1"), ..Ended::default() }));
    let count =
        |fleet: &Fleet, version| fleet.state.dry_run(to(version, 1)).unwrap().sandboxes_to_reboot;
    assert_eq!(["k2", "h2", "v2"].map(|version| count(&fleet, version)), [0, 2, 2]);

    let mut fleet = Fleet::upgradable(2);
    fleet.describe(2, |info| install(info, "h2"));
    ["old", "new"].iter().for_each(|id| fleet.submit(id, brief()));
    assert_eq!(fleet.place(), "old@1 new@2");
    assert_eq!(count(&fleet, "h2"), 1);
}
