//! What is special to guest kernels: they need no drain, and workers catch up by themselves.

use super::*;

#[test]
fn a_kernel_that_does_not_boot_stops_at_the_canary() {
    let mut fleet = Fleet::rolling(3, "k2", 2);
    fleet.answer(1, "k1", "it does not boot");
    fleet.assert_is(Phase::RolledBack, "w1 failed the gate: it does not boot");
    assert_eq!([1, 2].map(|number| fleet.stage(number)), [Stage::Failed, Stage::Waiting]);
    assert_eq!((&*fleet.asked(), fleet.current(Part::GuestKernel)), ("", ""));
}

#[test]
fn silence_fails_the_gate_and_a_late_switch_is_undone() {
    let mut fleet = Fleet::rolling(2, "k2", 1);
    fleet.run_out_of_time(1);
    fleet.assert_is(Phase::RolledBack, "w1 failed the gate: it did not answer within 5s");
    let mut info = fleet.state.records.info(1).cloned();
    install(info.as_mut().unwrap(), "k2");
    fleet.try_op(Op::Refresh(Refresh { worker: "w1".into(), info, upgraded: vec![] })).unwrap();
    assert_eq!(fleet.asked(), "w1:k1");
}

#[test]
fn workers_that_are_out_do_not_shrink_a_wave_and_a_lost_one_catches_up() {
    let mut fleet = Fleet::rolling(5, "k2", 2);
    [4, 5].into_iter().for_each(|number| fleet.cordon(number, true));
    fleet.obey(&[1]);
    fleet.soak();
    assert_eq!(fleet.asked(), "w2:k2 w3:k2");
    fleet.lose(2);
    fleet.see_through();
    fleet.assert_is(Phase::Done, "w2 did not get there");
    assert_eq!((fleet.stage(2), fleet.asked()), (Stage::Skipped, "".into()));
    fleet.bring_back(2);
    let serial = fleet.state.records.workers[&2].wanted[0].serial;
    fleet.bring_back(2);
    assert_eq!(fleet.state.records.workers[&2].wanted[0].serial, serial);
    fleet.answer(2, "k1", "the disk is full");
    assert_eq!(fleet.asked(), "", "it must not try in a loop");
    fleet.bring_back(2);
    assert_eq!(fleet.asked(), "w2:k2");
    fleet.revoke("k2");
    assert_eq!(fleet.asked(), "");
}

#[test]
fn a_lost_canary_is_replaced_by_one_worker() {
    let mut fleet = Fleet::rolling(5, "k2", 3);
    fleet.lose(1);
    fleet.bring_back(1);
    assert_eq!(fleet.asked(), "w2:k2");
    fleet.see_through();
    assert_eq!(fleet.stage(1), Stage::Done);
}

#[test]
fn one_that_joins_gets_the_current_kernel_with_its_package() {
    let mut fleet = Fleet::rolling(1, "k2", 1);
    let info = fleet.state.records.info(1).cloned();
    fleet.see_through();
    fleet.revoke("h3");
    fleet.apply(Op::Join(JoinRequest { name: "w2".into(), ..JoinRequest::default() })).unwrap();
    fleet.apply(Op::Greet(Greet { worker: "w2".into(), info, ..Greet::default() })).unwrap();
    let software = fleet.state.software_of(&fleet.state.records.workers[&2]);
    assert_eq!(software.wanted[0].package.as_ref().unwrap().version, "k2");
    assert_eq!(software.revocations[0].version, "h3");
}

#[test]
fn catching_up_does_not_undo_a_cancel() {
    let mut fleet = Fleet::rolling(2, "k2", 1);
    fleet.see_through();
    fleet.start(to("k3", 1)).unwrap();
    fleet.obey(&[1]);
    fleet.bring_back(1);
    fleet.soak();
    assert_eq!(fleet.asked(), "w2:k3");
    fleet.steer(Action::Cancel).unwrap();
    [1, 2].into_iter().for_each(|number| fleet.bring_back(number));
    assert_eq!(fleet.asked(), "");
    fleet.revoke("k3");
    assert_eq!(fleet.asked(), "w1:k2");
}

#[test]
fn one_that_is_lost_in_a_rollback_goes_back_when_it_returns() {
    let mut fleet = Fleet::past_canary(3, "k2", 1);
    fleet.lose(1);
    fleet.answer(2, "k1", "it does not boot");
    fleet.assert_is(Phase::RolledBack, "w1 did not get there");
    fleet.bring_back(1);
    assert_eq!(fleet.asked(), "w1:k1");
}

#[test]
fn one_that_can_not_go_back_holds_up_no_other() {
    let mut fleet = Fleet::rolling(2, "k2", 1);
    fleet.see_through();
    fleet.steer(Action::RollBack).unwrap();
    fleet.answer(1, "k2", "k1 is gone");
    fleet.obey(&[2]);
    fleet.assert_is(Phase::Halted, "w1 could not go back");
    fleet.steer(Action::Resume).unwrap();
    fleet.obey(&[1]);
    fleet.assert_is(Phase::RolledBack, "");
}
