//! Taking hosts out of service, and hosts that don't come back.

use mayfly_proto::public::QuarantineRequest;

use super::super::moves::saved_on;
use super::super::sandboxes::brief;
use super::*;

#[test]
fn every_cause_of_absence_counts_and_is_named() {
    let mut fleet = Fleet::rolling(9, "h2", 4);
    fleet.lose(6);
    fleet.cordon(7, true);
    fleet
        .change(Kind::QuarantineNode(QuarantineRequest { id: "w8".into(), reason: String::new() }));
    fleet.obey(&[1]);
    fleet.time.uptime_us += SOAK_US;
    fleet.advance(Advance { absent: vec![9], overdue: Vec::new() });
    fleet.assert_is(
        Phase::Running,
        "waiting for w6 (lost), w7 (cordoned), w8 (quarantined), w9 (unreachable), as at most 4 may",
    );
    assert_eq!(fleet.asked(), "");
    fleet.look();
    assert_eq!(fleet.asked(), "w2:h2");
    fleet.assert_is(Phase::Running, "w8 (quarantined), w2 (upgrading)");
    fleet.cordon(7, false);
    assert_eq!(fleet.asked(), "w2:h2 w3:h2");
    fleet.obey(&[2]);
    assert_eq!(fleet.asked(), "w3:h2 w4:h2");
}

#[test]
fn a_cordoned_worker_is_taken_for_free_and_stays_cordoned() {
    let mut fleet = Fleet::rolling(3, "h2", 1);
    fleet.cordon(2, true);
    fleet.obey(&[1]);
    fleet.soak();
    fleet.cordon(2, false);
    assert_eq!((fleet.asked(), fleet.out()), ("w2:h2".into(), vec![2]));
    fleet.cordon(2, true);
    fleet.obey(&[2]);
    fleet.soak();
    fleet.assert_is(Phase::Running, "waiting for w2 (cordoned)");
}

#[test]
fn the_last_serving_worker_is_taken_only_if_it_is_the_only_one() {
    assert_eq!(Fleet::rolling(1, "h2", 5).asked(), "w1:h2");
    let mut fleet = Fleet::upgradable(2);
    fleet.lose(2);
    fleet.start(to("h2", 5)).unwrap();
    fleet.assert_is(Phase::Running, "waiting for w2 (lost), as the last worker");
    fleet.bring_back(2);
    assert_eq!(fleet.asked(), "w1:h2");
}

#[test]
fn a_host_is_asked_only_once_it_is_empty_and_is_evicted_at_the_deadline() {
    let mut fleet = Fleet::upgradable(2);
    fleet.store("p", 1);
    fleet.cordon(2, true);
    fleet.submit("s", brief());
    fleet.submit("repeatable", task("a", 1));
    fleet.submit("streamed", Single { inputs: None, ..task("a", 1) });
    fleet.place();
    fleet.cordon(2, false);
    fleet.start(to("h2", 1)).unwrap();
    assert!(matches!(fleet.orders[..], [(1, Order::Software)]));
    fleet.assert_is(Phase::Running, "waiting for w1 (draining)");
    let paused = saved_on("m", "k1");
    fleet.tell("s", Some(Ended { paused, vacated: true, ..Ended::default() }));
    assert_eq!(fleet.place(), "s@2");
    fleet.run_out_of_time(1);
    assert_eq!((fleet.place(), fleet.asked()), ("repeatable@2".into(), "".into()));
    assert_eq!(fleet.state.records.singles["repeatable"].latest.as_ref().unwrap().count, 1);
    fleet.report(1, "streamed", Exit::because(Outcome::Cancelled, ""), Outputs::default());
    fleet.advance(Advance { absent: vec![1], overdue: Vec::new() });
    assert_eq!(fleet.asked(), "");
    fleet.look();
    assert_eq!(fleet.asked(), "w1:h2");
    assert_eq!(fleet.shown().before.unwrap().ended, 0, "a drain has counted for the gate");
}

#[test]
fn a_worker_that_ignores_its_eviction_halts_it() {
    let mut fleet = Fleet::upgradable(2);
    fleet.submit("s", brief());
    fleet.place();
    fleet.start(to("h2", 1)).unwrap();
    (0..2).for_each(|_| fleet.run_out_of_time(1));
    fleet.assert_is(Phase::Halted, "w1 has not stopped its work");
    assert_eq!(fleet.state.records.singles["s"].latest.as_ref().unwrap().stop, None);
    assert_eq!((fleet.asked(), fleet.out()), ("".into(), vec![]));
}

/// `w2` has not come back, and `w3` has.
fn halted() -> Fleet {
    let mut fleet = Fleet::past_canary(5, "h2", 2);
    fleet.lose(2);
    fleet.obey(&[3]);
    fleet.assert_is(Phase::Running, "waiting for w2");
    fleet.run_out_of_time(2);
    fleet.soak();
    fleet.assert_is(Phase::Halted, "w2 did not come back within 5s");
    assert_eq!((fleet.asked(), fleet.stage(2)), ("w2:h2".into(), Stage::Failed));
    fleet
}

#[test]
fn a_silent_host_keeps_its_place_in_the_budget_until_it_is_removed() {
    let mut fleet = halted();
    fleet.bring_back(2);
    fleet.steer(Action::Resume).unwrap();
    fleet.soak();
    assert_eq!(fleet.out(), [2, 4]);
    fleet.change(Kind::RemoveNode("w2".into()));
    assert_eq!(fleet.out(), [4, 5]);
    fleet.see_through();
    fleet.assert_is(Phase::Done, "");
}

#[test]
fn a_host_that_comes_back_late_serves_again_and_the_rollout_waits_to_be_resumed() {
    let mut fleet = halted();
    fleet.bring_back(2);
    fleet.obey(&[2]);
    fleet.soak();
    fleet.assert_is(Phase::Halted, "w2 was late, but is back");
    assert_eq!((fleet.stage(2), fleet.out()), (Stage::Done, vec![]));
    fleet.steer(Action::Resume).unwrap();
    fleet.see_through();
    fleet.assert_is(Phase::Done, "");
}

#[test]
fn no_wave_begins_without_a_canary_that_lives() {
    let mut fleet = Fleet::rolling(8, "h2", 5);
    fleet.run_out_of_time(1);
    fleet.steer(Action::Resume).unwrap();
    assert_eq!(fleet.asked(), "w1:h2 w2:h2");
    fleet.obey(&[2]);
    fleet.lose(2);
    fleet.soak();
    assert_eq!(fleet.asked(), "w1:h2 w3:h2");
}

#[test]
fn a_lost_host_is_left_out_and_named() {
    let mut fleet = Fleet::rolling(4, "h2", 2);
    fleet.lose(3);
    fleet.see_through();
    fleet.assert_is(Phase::Done, "w3 did not get there");
    fleet.bring_back(3);
    assert_eq!((fleet.stage(3), fleet.asked()), (Stage::Skipped, "".into()));
}

#[test]
fn a_worker_that_gets_the_number_of_a_removed_one_has_no_step() {
    let mut fleet = Fleet::past_canary(3, "h2", 1);
    fleet.change(Kind::RemoveNode("w2".into()));
    fleet
        .apply(Op::AddJoinToken(JoinToken { expires_unix_ms: 1, ..JoinToken::default() }))
        .unwrap();
    fleet.apply(Op::Join(JoinRequest { name: "w2".into(), ..JoinRequest::default() })).unwrap();
    let info = fleet.state.records.workers[&3].info.clone();
    fleet.apply(Op::Greet(Greet { worker: "w2".into(), info, ..Greet::default() })).unwrap();
    fleet.see_through();
    let info = fleet.state.records.info(2).unwrap();
    assert_eq!((fleet.stage(2), &*info.host_kernel), (Stage::Skipped, "h1"));
}

#[test]
fn a_cancel_frees_the_draining_and_leaves_the_asked_out_until_they_answer() {
    let mut fleet = Fleet::upgradable(5);
    ["a", "b"].iter().for_each(|id| fleet.submit(id, task("a", 1)));
    assert_eq!(fleet.place(), "a@1 b@2");
    fleet.finish(1, "a");
    fleet.start(to("h2", 3)).unwrap();
    fleet.obey(&[1]);
    fleet.soak();
    assert_eq!(fleet.out(), [2, 3, 4]);
    (0..2).for_each(|_| fleet.steer(Action::Cancel).unwrap());
    assert_eq!(fleet.out(), [3, 4]);
    fleet.obey(&[3]);
    fleet.answer(4, "h2", "no VM starts");
    fleet.assert_is(Phase::Cancelled, "");
    assert_eq!(fleet.out(), [4]);

    fleet.start(to("h3", 1)).unwrap();
    assert_eq!(fleet.asked(), "w4:h3", "the one that is out must go first");
    fleet.steer(Action::Cancel).unwrap();
    fleet.answer(4, "h2", "no room");
    fleet.cordon(4, false);
    assert!(fleet.out().is_empty());
}
