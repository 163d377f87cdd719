//! The evidence of attempts. The arithmetic is tested beside it.

use super::*;

impl Fleet {
    /// Runs sandboxes on one worker, of which the first `bad` end as `outcome`.
    fn sample(&mut self, number: u32, outcome: Outcome, bad: u32, all: u32) {
        for index in 0..all {
            let id = self.start_on(number);
            let outcome = if index < bad { outcome } else { Outcome::Exited };
            self.report(number, &id, Exit::because(outcome, ""), Outputs::default());
        }
    }

    fn start_on(&mut self, worker: u32) -> String {
        let single = format!("s{}", self.state.next_number());
        self.submit(&single, sandbox(spec(1)));
        let placements =
            vec![format::Placement { worker, single: single.clone(), batch: 0, index: 0 }];
        let effects =
            self.state.apply(Entry { time: Some(self.time), commands: vec![], placements });
        self.carry_out(effects);
        single
    }
}

#[test]
fn clear_evidence_rolls_back_at_once_and_a_handful_does_not() {
    for (version, outcome) in [("k2", Outcome::Crashed), ("h2", Outcome::InfraError)] {
        let mut fleet = Fleet::rolling(2, version, 1);
        fleet.obey(&[1]);
        fleet.sample(2, outcome, 0, 50);
        fleet.sample(1, Outcome::Oom, 9, 9);
        fleet.sample(1, outcome, 7, 7);
        fleet.look();
        fleet.assert_is(Phase::Running, "soaking");
        fleet.sample(1, outcome, 1, 1);
        fleet.look();
        fleet.assert_is(Phase::RollingBack, &format!("8 of 17 attempts on {version} crashed"));
    }
}

#[test]
fn weaker_evidence_counts_after_a_soak_and_the_last_one_too() {
    let mut fleet = Fleet::past_canary(2, "k2", 1);
    fleet.sample(2, Outcome::Crashed, 0, 100);
    fleet.obey(&[2]);
    fleet.sample(2, Outcome::Crashed, 15, 100);
    fleet.look();
    fleet.assert_is(Phase::Running, "soaking");
    fleet.soak();
    fleet.assert_is(Phase::RollingBack, "15 of 100 attempts");
}

#[test]
fn a_lone_worker_is_compared_with_its_own_past() {
    for (bad_before, phase) in [(0, Phase::RollingBack), (40, Phase::Done)] {
        let mut fleet = Fleet::upgradable(1);
        fleet.sample(1, Outcome::Crashed, bad_before, 100);
        fleet.start(to("h2", 1)).unwrap();
        fleet.obey(&[1]);
        fleet.sample(1, Outcome::Crashed, 40, 100);
        fleet.soak();
        fleet.assert_is(phase, "");
    }
}

#[test]
fn the_distant_past_fades() {
    let mut fleet = Fleet::upgradable(1);
    fleet.sample(1, Outcome::Crashed, 1000, 4000);
    let before = fleet.state.dry_run(to("k2", 1)).unwrap().before.unwrap();
    assert_eq!((before.crashed, before.ended), (125, 1000));
}

#[test]
fn an_attempt_counts_for_the_kernel_that_it_had_and_not_at_all_if_it_was_declined() {
    let mut fleet = Fleet::rolling(2, "k2", 1);
    let old = fleet.start_on(1);
    fleet.obey(&[1]);
    fleet.report(1, &old, Exit::because(Outcome::Crashed, ""), Outputs::default());
    let declined = attempt(&fleet.start_on(1), 1).into_iter().collect();
    fleet.apply(Op::Hear(Hear { worker: 1, declined, ..Hear::default() })).unwrap();
    let Rollout { before, after, .. } = fleet.shown();
    assert_eq!((before.unwrap().crashed, after.unwrap().ended), (1, 0));
}

#[test]
fn an_older_format_counts_nothing() {
    let mut fleet = Fleet::new(&[1]);
    fleet.state.records.format = 2;
    fleet.sample(1, Outcome::Crashed, 1, 1);
    assert_eq!(fleet.state.records.recent_attempts, None);
}

#[test]
fn what_an_operator_ends_counts_against_no_version() {
    for end in [Kind::Evict, Kind::RemoveNode] {
        let mut fleet = Fleet::upgradable(1);
        fleet.submit("t", task("a", 1));
        fleet.place();
        let change = end("w1".into());
        fleet.cordon(1, matches!(change, Kind::Evict(_)));
        fleet.change(change);
        assert_eq!(fleet.state.records.singles["t"].latest.as_ref().unwrap().worker, 0);
        assert_eq!(fleet.state.records.recent_attempts, None);
    }
}
