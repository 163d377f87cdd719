//! Random writes, revocations, copies and restores, against a model that knows who had seen what.

use std::collections::BTreeSet;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::*;
use crate::format::Cursor;

#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
enum Subject {
    Grant,
    Secret,
    Key,
}

/// Each revocation by its step.
type Revocations = BTreeSet<(Subject, u64)>;

/// All that it offers, less what is each region's own.
fn shared(fleet: &Fleet) -> BTreeMap<String, crate::format::Shared> {
    let pages = [Lane::Light, Lane::Heavy].map(|lane| fleet.state.offer(lane, Cursor::default()));
    let mut items = BTreeMap::new();
    for mut one in pages.into_iter().flatten().flat_map(|page| page.items) {
        one.mark.iter_mut().for_each(|mark| mark.serial = 0);
        if let Some(crate::format::shared::Value::Secret(sealed)) = &mut one.value {
            sealed.secret.iter_mut().for_each(|secret| secret.version = 0);
        }
        items.insert(one.item.clone(), one);
    }
    items
}

fn run(seed: u64) {
    let (mut rng, mut all) = (StdRng::seed_from_u64(seed), regions());
    all[0].add_key(KEY).unwrap();
    settle(&mut all);
    let mut known: [Revocations; 3] = Default::default();
    // For the last write: its step, and the revocations that the home knew.
    let mut written = BTreeMap::<Subject, (u64, Revocations)>::new();
    let mut backup = (all[0].backup(), Revocations::new());
    for step in 1..rng.random_range(5..60) {
        let at = rng.random_range(..3usize);
        let (name, mut write) = (format!("t{}", step % 3), None);
        match rng.random_range(..14u8) {
            0 => {
                all[0].grant_egress(&[&format!("{step}.test")]);
                write = Some(Subject::Grant);
            }
            1 => write = all[0].set_secret("token").map(|_| Some(Subject::Secret)).unwrap(),
            2 => {
                all[at].ungrant_egress(&step.to_string());
                known[at].insert((Subject::Grant, step));
            }
            3 => {
                all[at].delete_secret("token");
                known[at].insert((Subject::Secret, step));
            }
            4 => {
                all[at].administer(Kind::RevokeKey(KEY.into())).unwrap();
                known[at].insert((Subject::Key, step));
                all[0].add_key(KEY).unwrap();
            }
            5 => all[at].revoke_version(&step.to_string(), rng.random_range(..3u64)),
            6 => {
                all[0].store(&step.to_string(), 1);
                all[0].put(&name, &[&step.to_string()], false).unwrap();
                all[0].set_tenant("a", rng.random_range(1..9), Quota::default());
            }
            7 => all[0].delete(&name),
            8 => backup = (all[0].backup(), known[0].clone()),
            9 if seed.is_multiple_of(2) => {
                settle(&mut all);
                let everything = Revocations::from_iter(known.iter().flatten().copied());
                all[0].restore(backup.0.clone(), step.to_string());
                all[0].time.unix_ms = step * 16;
                known = [backup.1.clone(), everything.clone(), everything];
            }
            _ => {
                let to = (at + rng.random_range(1..3)) % 3;
                copy(&mut all, at, to, Lane::Light);
                if rng.random() {
                    copy(&mut all, at, to, Lane::Heavy);
                }
                let told = known[at].clone();
                known[to].extend(told);
            }
        }
        written.extend(write.map(|subject| (subject, (step, known[0].clone()))));
    }

    settle(&mut all);
    let surviving = |subject| {
        let (step, seen) = written.get(&subject)?;
        let mut revocations = known.iter().flatten().filter(|one| one.0 == subject);
        revocations.all(|one| seen.contains(one)).then_some(step)
    };
    for fleet in &all {
        let (records, tenant) = (&fleet.state.records, &fleet.state.records.tenants["a"]);
        assert_eq!(shared(fleet), shared(&all[0]), "seed {seed}");
        let ceiling = tenant.grant(Privilege::Egress, 0).map(|grant| grant.allow[0].clone());
        let expected = surviving(Subject::Grant).map(|step| format!("{step}.test"));
        assert_eq!(ceiling, expected, "seed {seed}");
        assert_eq!(tenant.secrets.is_empty(), surviving(Subject::Secret).is_none(), "seed {seed}");
        let is_revoked = known.iter().flatten().any(|one| one.0 == Subject::Key);
        assert_eq!(records.keys[KEY].revoked, is_revoked, "seed {seed}");
        assert!(tenant.templates.keys().eq(all[0].state.records.tenants["a"].templates.keys()));
        assert_eq!(fleet.state.index, Index::of(records), "seed {seed}");
        recount::assert_holders_add_up(records);
    }
}

#[test]
fn any_order_converges_and_revocations_win() {
    (0..400).for_each(run);
}
