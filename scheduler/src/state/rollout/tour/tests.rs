use mayfly_proto::public::RolloutPlan;

use super::*;

fn apply(state: &mut State, change: Change) -> Result<(), Status> {
    state.change_tour(TourChange { change: Some(change) }, &mut Effects::default())
}

fn started() -> State {
    let legs = ["a", "b", "c"].map(|region| Leg { region: region.into(), ..Leg::default() }).into();
    let (mut state, plan) = (State::default(), Some(RolloutPlan::default()));
    apply(&mut state, Change::Start(Tour { id: "t".into(), plan, legs, ..Tour::default() }))
        .unwrap();
    state
}

fn news(state: &State, place: usize, phase: Phase) -> Change {
    let Tour { id, turns, legs, .. } = &state.records.tours[0];
    let after = Some(Leg { state: phase.into(), order: None, ..legs[place].clone() });
    let before = Some(legs[place].clone());
    Change::Hear(LegNews { tour: id.clone(), turns: *turns, before, after })
}

fn hear(state: &mut State, place: usize, phase: Phase) {
    apply(state, news(state, place, phase)).unwrap();
}

fn steer(state: &mut State, action: Action) {
    apply(state, Change::Steer(SteerRolloutRequest { id: "t".into(), action: action.into() }))
        .unwrap();
}

/// The phase, and the regions whose errands are of this kind.
fn due(state: &State, is_wanted: fn(&Errand) -> bool) -> (Phase, String) {
    let tour = &state.records.tours[0];
    let legs = tour.legs.iter().filter(|leg| tour.errand(leg).as_ref().is_some_and(is_wanted));
    (tour.phase(), legs.map(|leg| &*leg.region).collect())
}

fn starting(state: &State) -> (Phase, String) {
    due(state, |errand| errand.plan.is_some())
}

#[test]
fn only_a_leg_that_is_done_lets_the_next_start() {
    for phase in [Phase::Running, Phase::Halted, Phase::RolledBack, Phase::Cancelled] {
        let mut state = started();
        assert_eq!(starting(&state), (Phase::Running, "a".into()));
        hear(&mut state, 0, Phase::Done);
        assert_eq!(starting(&state), (Phase::Running, "b".into()));
        hear(&mut state, 1, phase);
        assert_eq!(starting(&state), (phase, String::new()));
    }
}

#[test]
fn a_pause_holds_between_legs_and_news_from_before_it_is_ignored() {
    let mut state = started();
    let stale = news(&state, 0, Phase::Running);
    steer(&mut state, Action::Pause);
    apply(&mut state, stale).unwrap();
    assert_eq!(due(&state, |errand| errand.order.is_some()), (Phase::Paused, "a".into()));
    hear(&mut state, 0, Phase::Done);
    assert_eq!(starting(&state), (Phase::Paused, String::new()));
    steer(&mut state, Action::Resume);
    assert_eq!(starting(&state), (Phase::Running, "b".into()));
}

#[test]
fn a_rollback_takes_the_legs_in_reverse() {
    let mut state = started();
    hear(&mut state, 0, Phase::Done);
    hear(&mut state, 1, Phase::Running);
    steer(&mut state, Action::RollBack);
    for (place, region) in [(1, "b"), (0, "a")] {
        let ordered = due(&state, |errand| errand.order == Some(Action::RollBack.into()));
        assert_eq!(ordered, (Phase::RollingBack, region.into()));
        hear(&mut state, place, Phase::RolledBack);
    }
    assert_eq!(due(&state, |_| true), (Phase::RolledBack, String::new()));
}

#[test]
fn a_start_that_arrives_after_its_cancel_is_refused() {
    let mut state = State::default();
    apply(&mut state, Change::CallOff("r".into())).unwrap();
    let late = StartRollout { id: "r".into(), plan: None };
    let refusal = state.start_rollout(late, &mut Effects::default()).unwrap_err();
    assert!(refusal.message().contains("called off"), "{refusal}");
}
