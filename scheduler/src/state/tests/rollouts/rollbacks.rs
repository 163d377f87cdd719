//! Going back, and versions that must not be gone back to.

use super::*;

#[test]
fn a_failure_sends_each_touched_host_back_to_its_own_version_within_the_budget() {
    let mut fleet = Fleet::upgradable(6);
    fleet.describe(1, |info| install(info, "h0"));
    fleet.start(RolloutPlan { check: texts(&["true"]), ..to("h2", 2) }).unwrap();
    assert_eq!(fleet.state.records.workers[&1].wanted[0].check, ["true"]);
    fleet.obey(&[1]);
    fleet.soak();
    let superseded =
        Upgraded { serial: fleet.state.records.workers[&3].wanted[0].serial, failure: "".into() };
    fleet.answer(2, "h2", "the check failed");
    fleet.assert_is(Phase::RollingBack, "w2 failed the gate: the check failed");
    let late = Refresh { worker: "w3".into(), info: None, upgraded: vec![superseded] };
    fleet.try_op(Op::Refresh(late)).unwrap();
    assert_eq!((fleet.asked(), fleet.out()), ("w2:h1 w3:h1".into(), vec![2, 3]));
    assert!(fleet.state.records.workers[&2].wanted[0].check.is_empty());
    fleet.obey(&[3]);
    assert_eq!(fleet.asked(), "w1:h0 w2:h1");
    fleet.obey(&[1, 2]);
    fleet.assert_is(Phase::RolledBack, "the check failed");
    assert_eq!([2, 4].map(|number| fleet.stage(number)), [Stage::RolledBack, Stage::Waiting]);
    assert_eq!((fleet.out(), fleet.current(Part::HostKernel)), (vec![], ""));
}

#[test]
fn success_on_the_wrong_version_is_a_failure() {
    let mut fleet = Fleet::rolling(2, "h2", 1);
    fleet.answer(1, "h1", "");
    fleet.assert_is(Phase::RollingBack, "it runs h1, and not h2");
    assert_eq!(fleet.out(), [1]);
}

#[test]
fn only_the_latest_is_rolled_back_once_done_and_that_restores_the_current_version() {
    let mut fleet = Fleet::rolling(2, "v2", 1);
    fleet.see_through();
    let first = SteerRolloutRequest { id: fleet.shown().id, action: Action::RollBack.into() };
    for version in ["k2", "k3"] {
        fleet.start(to(version, 1)).unwrap();
        fleet.see_through();
    }
    assert!(fleet.try_op(Op::SteerRollout(first)).unwrap_err().contains("not the latest"));
    (0..2).for_each(|_| fleet.steer(Action::RollBack).unwrap());
    assert_eq!((&*fleet.asked(), fleet.current(Part::GuestKernel)), ("w1:k2", "k2"));
    fleet.steer(Action::Pause).unwrap();
    fleet.obey(&[1]);
    assert_eq!(fleet.asked(), "");
    fleet.steer(Action::Resume).unwrap();
    fleet.obey(&[2]);
    fleet.assert_is(Phase::RolledBack, "an operator asked");
}

#[test]
fn a_host_that_can_not_go_back_halts_it_and_a_lost_one_is_waited_for() {
    let mut fleet = Fleet::rolling(4, "h2", 2);
    fleet.see_through();
    fleet.lose(4);
    fleet.steer(Action::RollBack).unwrap();
    fleet.answer(1, "h2", "h1 is gone");
    fleet.assert_is(Phase::Halted, "w1 could not go back: h1 is gone");
    assert_eq!((fleet.asked(), fleet.out()), ("".into(), vec![1, 4]));
    fleet.steer(Action::Resume).unwrap();
    fleet.obey(&[1, 2, 3]);
    fleet.assert_is(Phase::RollingBack, "waiting for w4 (lost)");
    fleet.bring_back(4);
    fleet.obey(&[4]);
    fleet.assert_is(Phase::RolledBack, "");
}

#[test]
fn revoking_the_target_rolls_it_back_in_the_same_entry_even_if_it_is_paused() {
    for (version, asked) in [("k2", ""), ("h2", "w2:h1")] {
        let mut fleet = Fleet::past_canary(3, version, 1);
        fleet.steer(Action::Pause).unwrap();
        fleet.revoke_as(version, &[Part::Firecracker], 0);
        fleet.assert_is(Phase::Paused, "");
        fleet.revoke_as(version, &[], 0);
        fleet.assert_is(Phase::RollingBack, "has been revoked (CVE-1)");
        assert_eq!(fleet.asked(), asked);
        fleet.see_through();
        assert_eq!(fleet.stage(1), Stage::RolledBack);
    }
}

#[test]
fn those_that_came_from_a_revoked_version_stay() {
    let mut fleet = Fleet::upgradable(2);
    fleet.describe(2, |info| install(info, "h0"));
    fleet.start(to("h2", 1)).unwrap();
    fleet.see_through();
    fleet.revoke("h1");
    fleet.steer(Action::RollBack).unwrap();
    assert_eq!(fleet.asked(), "w2:h0");
    fleet.obey(&[2]);
    fleet.assert_is(Phase::RolledBack, "w1 can't go back, as h1 has been revoked");
}

#[test]
fn with_nowhere_to_go_back_to_it_halts_or_stays_done() {
    for (version, old) in [("k2", "k1"), ("h2", "h1")] {
        let mut fleet = Fleet::past_canary(3, version, 1);
        fleet.revoke(old);
        fleet.answer(2, old, "no luck");
        fleet
            .assert_is(Phase::Halted, &format!("no luck; w1, w2 can't go back, as {old} has been"));
        assert_eq!(fleet.asked(), "");
        fleet.steer(Action::Cancel).unwrap();
        fleet.start(to(version, 1)).unwrap();
        fleet.see_through();
        assert!(fleet.steer(Action::RollBack).unwrap_err().contains("has been revoked"));
        fleet.assert_is(Phase::Done, "");
        assert_eq!(fleet.current(part_of(version)), version);
    }
}

#[test]
fn a_revocation_stops_those_that_are_on_their_way_back() {
    for (version, old, asked) in [("k2", "k1", ""), ("h2", "h1", "w1:h2")] {
        let mut fleet = Fleet::rolling(2, version, 1);
        fleet.see_through();
        fleet.steer(Action::RollBack).unwrap();
        fleet.revoke(old);
        assert_eq!(fleet.asked(), asked);
        if !asked.is_empty() {
            assert_eq!(fleet.out(), [1]);
            fleet.obey(&[1]);
        }
        fleet.assert_is(Phase::Halted, "can't go back");
        assert!(fleet.out().is_empty());
    }
}
