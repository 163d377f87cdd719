use mayfly_proto::regions::Directory;

use super::*;
use crate::format::RegionNews;

fn region(name: &str, authority: &'static str, version: u64) -> Region {
    let addresses = vec![format!("{name}:{version}")];
    Region { name: name.into(), authority: authority.into(), addresses, version }
}

/// `eu`, whose home is `us`.
fn further() -> State {
    let mut state = State::default();
    let (region, home) = ("eu".into(), "us".into());
    state.found_further_region(Token { region, home, authority: "us".into(), ..Token::default() });
    state
}

fn tell(state: &mut State, from: &str, regions: &[Region], removed: &[&str]) {
    let removed = removed.iter().map(mayfly_proto::id::digest).collect();
    let directory = Some(Directory { regions: regions.into(), removed });
    state.learn_of_regions(&RegionNews { from: from.into(), directory }, &mut Effects::default());
}

#[test]
fn a_region_other_than_the_home_speaks_only_of_its_own_addresses() {
    let mut state = further();
    tell(&mut state, "us", &[region("ap", "ap", 1)], &[]);
    let claims = [region("ap", "ap", 2), region("us", "us", 9), region("sa", "sa", 1)];
    tell(&mut state, "ap", &claims, &["us"]);
    tell(&mut state, "ap", &[region("ap", "other", 3)], &[]);
    tell(&mut state, "us", &[region("ap", "ap", 1)], &[]);
    assert_eq!(state.region_names(), ["us", "ap", "eu"]);
    assert_eq!(state.records.regions["ap"], claims[0]);
    assert_eq!(state.records.regions["us"].version, 0);
}

#[test]
fn late_news_does_not_bring_back_a_removed_region() {
    let (mut state, old, new) = (further(), [region("ap", "old", 5)], [region("ap", "new", 1)]);
    tell(&mut state, "us", &old, &[]);
    tell(&mut state, "us", &new, &["old"]);
    tell(&mut state, "us", &old, &[]);
    assert_eq!(state.records.regions["ap"], new[0]);
    tell(&mut state, "us", &[], &["old", "new"]);
    tell(&mut state, "us", &new, &["old"]);
    assert_eq!(state.region_names(), ["us", "eu"]);
}

#[test]
fn only_a_region_that_was_given_a_name_ends_its_ids_with_it() {
    assert_eq!(further().qualify("s1".into()), "s1-eu");
    let unnamed = State::default();
    assert_eq!((unnamed.qualify("s1".into()), unnamed.home()), ("s1".into(), "home"));
}
