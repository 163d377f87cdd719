//! What regions share, with copies carried between their state machines by hand.

mod convergence;

use mayfly_proto::fleet::Token;
use mayfly_proto::public::change::Residency;
use mayfly_proto::public::{ResumeRequest, RevokeRequest, SecretRequest};
use mayfly_proto::regions::Region;
use mayfly_proto::types::Revocation;

use super::*;
use crate::format::{Copies, Lane};

const KEY: &str = "0123456789ab";

/// The home, `us`, with tenants `a` and `b`, and then `eu` and `ap`. All are up to date.
fn regions() -> [Fleet; 3] {
    let mut all = ["us", "eu", "ap"].map(|name| {
        let mut fleet = Fleet::new(&[1]);
        if name == "us" {
            fleet.state.name_region(name);
        } else {
            fleet.state.records.tenants.clear();
            fleet.state.records.keys.clear();
            fleet.state.index = Index::of(&fleet.state.records);
            let charter = Token { region: name.into(), home: "us".into(), ..Token::default() };
            fleet.state.found_further_region(charter);
        }
        let listed = ["us", "eu", "ap"].map(|name| (name.into(), Region::default()));
        fleet.state.records.regions = listed.into();
        fleet.open_ledger(short_hash(name), 2);
        fleet
    });
    settle(&mut all);
    all
}

/// Returns how many items were news.
fn copy(all: &mut [Fleet; 3], from: usize, to: usize, lane: Lane) -> usize {
    let [from, to] = all.get_disjoint_mut([from, to]).unwrap();
    let (name, mut news) = (from.state.region(), 0);
    while let Some(copies) = from.state.offer(lane, to.state.cursor(lane, name)) {
        for shared in &copies.items {
            news += usize::from(to.state.is_news(shared));
            shared.blobs().1.into_iter().for_each(|digest| to.store(digest, 1));
        }
        to.apply(Op::Absorb(Copies { from: name.into(), ..copies })).unwrap();
    }
    news
}

fn settle(all: &mut [Fleet; 3]) {
    for _round in 0..4 {
        let pairs = [(0, 1), (0, 2), (1, 0), (2, 0), (1, 2), (2, 1)];
        let light = pairs.map(|(from, to)| copy(all, from, to, Lane::Light));
        let heavy = pairs[..4].iter().map(|&(from, to)| copy(all, from, to, Lane::Heavy));
        if heavy.chain(light).sum::<usize>() == 0 {
            return;
        }
    }
    panic!("the regions keep telling each other news");
}

impl Fleet {
    /// Opening versions count the seconds that are left of a 32-bit clock, and must be below those
    /// of writes. The tests' writes are made near zero.
    fn open_ledger(&mut self, epoch: u64, seconds_left: u64) {
        self.time.unix_ms = (u64::from(u32::MAX) - seconds_left) * 1000;
        self.apply(Op::OpenLedger(epoch)).unwrap();
        self.time.unix_ms = 0;
    }

    fn add_key(&mut self, id: &str) -> Reply {
        self.administer(Kind::AddKey(Key {
            digest: id.into(),
            tenant: "a".into(),
            ..Key::default()
        }))
    }

    fn ungrant_egress(&mut self, reason: &str) {
        let grant = Grant {
            privilege: Privilege::Egress.into(),
            reason: reason.into(),
            ..Grant::default()
        };
        self.administer(Kind::SetGrant(SetGrant { tenant: "a".into(), grant: Some(grant) }))
            .unwrap();
    }

    fn has_egress(&self) -> bool {
        self.state.records.tenants["a"].may(Privilege::Egress, 0)
    }

    fn delete_secret(&mut self, name: &str) {
        let secret = SecretRequest { tenant: "a".into(), name: name.into() };
        self.apply(Op::DeleteSecret(secret)).unwrap();
    }

    fn revoke_version(&mut self, reason: &str, deadline_ms: u64) {
        let revocation =
            Some(Revocation { version: "6.1".into(), reason: reason.into(), ..Default::default() });
        self.apply(Op::Revoke(RevokeRequest { revocation, deadline_ms })).unwrap();
    }

    fn reside(&mut self, regions: &[&str]) -> Reply {
        let residency = Some(Residency { regions: texts(regions) });
        self.administer(Kind::SetTenant(SetTenant {
            name: "a".into(),
            residency,
            ..Default::default()
        }))
    }

    fn backup(&self) -> Bytes {
        self.state.records.encode_to_vec().into()
    }

    fn restore(&mut self, backup: Bytes, public_key: String) {
        self.state = State::load(backup).unwrap();
        self.state.refound(Member { public_key: public_key.into(), ..Member::default() });
    }
}

#[test]
fn a_revocation_voids_every_write_that_had_not_seen_it_and_no_other() {
    let mut all = regions();
    all[0].grant_egress(&["old.test"]);
    settle(&mut all);
    all[1].ungrant_egress("leak");
    all[1].delete_secret("token");
    all[0].time.unix_ms = 500;
    all[0].grant_egress(&["later.test"]);
    all[0].set_secret("token").unwrap();
    copy(&mut all, 1, 2, Lane::Light);
    assert!(!all[2].has_egress(), "it needs no home");
    settle(&mut all);
    for fleet in &all {
        let tenant = &fleet.state.records.tenants["a"];
        assert_eq!((&*tenant.grants[0].reason, tenant.secrets.len()), ("leak", 0));
        assert!(!fleet.has_egress());
    }

    all[0].time.unix_ms = 0;
    all[0].grant_egress(&["again.test"]);
    all[0].set_secret("token").unwrap();
    settle(&mut all);
    assert!(all.iter().all(|one| one.has_egress() && one.state.records.sealing_keys.len() == 1));
}

#[test]
fn a_copied_change_reaches_running_vms_and_the_audit_log() {
    let mut all = regions();
    all[0].grant_egress(&["api.test"]);
    settle(&mut all);
    all[1].submit("s", sandbox(reaching(&["api.test"])));
    assert_eq!(all[1].place(), "s@1");
    all[2].ungrant_egress("leak");
    copy(&mut all, 2, 1, Lane::Light);
    assert_eq!(all[1].policed(), ["s"]);
    assert!(all[1].policy("s").unwrap().ceiling.is_empty());
    let last = all[1].audit().pop().unwrap();
    assert_eq!((&*last.action, &*last.copied_from), ("set-grant", "ap"));
}

#[test]
fn a_restored_home_gets_back_what_its_backup_lacked_and_revives_no_key() {
    let mut all = regions();
    all[0].add_key(KEY).unwrap();
    settle(&mut all);
    let backup = all[0].backup();
    all[0].administer(Kind::RevokeKey(KEY.into())).unwrap();
    all[0].store("x", 1);
    all[0].put("lost", &["x"], false).unwrap();
    (2..9).for_each(|weight| all[0].set_tenant("a", weight, Quota::default()));
    settle(&mut all);

    all[0].restore(backup, "new".into());
    all[0].time.unix_ms = 100;
    all[0].add_key(KEY).unwrap();
    all[0].set_tenant("a", 77, Quota::default());
    settle(&mut all);
    for fleet in &all {
        assert!(fleet.state.records.keys[KEY].revoked);
        assert_eq!(fleet.state.records.tenants["a"].weight, 77);
        assert_eq!(fleet.pinned("lost").template_digest, "x");
    }
}

#[test]
fn a_home_restored_from_before_its_first_region_undoes_nothing() {
    let mut all = regions();
    all[0].reside(&["eu"]).unwrap();
    settle(&mut all);
    let records = &mut all[0].state.records;
    records.ledger = None;
    records.tenants.get_mut("a").unwrap().residency.clear();
    records.tenants.get_mut("b").unwrap().weight = 9;
    let backup = all[0].backup();
    all[0].restore(backup, "new".into());
    all[0].open_ledger(u64::MAX, 1);
    settle(&mut all);
    for fleet in &all {
        assert_eq!(fleet.state.residency("a"), ["eu"]);
        assert_eq!(fleet.state.records.tenants["b"].weight, 1);
    }
}

#[test]
fn only_the_home_writes_but_a_quota_and_a_temporary_template_are_local() {
    let mut all = regions();
    assert_eq!(all[1].add_key(KEY).unwrap_err().code(), Code::FailedPrecondition);
    assert_eq!(all[1].reside(&["eu"]).unwrap_err().code(), Code::FailedPrecondition);
    all[1].store("x", 1);
    assert_eq!(all[1].put("t", &["x"], false).unwrap_err().code(), Code::FailedPrecondition);
    let unseen = Op::DeleteTemplate(crate::format::Named { tenant: "a".into(), name: "t".into() });
    assert_eq!(all[1].apply(unseen).unwrap_err().code(), Code::FailedPrecondition);
    all[1].put("t", &["x"], true).unwrap();

    all[1].set_tenant("a", 0, Quota { vms: 7, ..Quota::default() });
    all[2].set_tenant("a", 0, Quota { cpus: u64::MAX, ..Quota::default() });
    all[0].set_tenant("a", 0, Quota { vms: 2, cpus: 3, ..Quota::default() });
    settle(&mut all);
    let quotas = all.each_ref().map(|fleet| fleet.state.records.tenants["a"].quota.unwrap());
    assert_eq!(quotas.map(|quota| (quota.vms, quota.cpus)), [(2, 3), (7, 3), (2, 0)]);
    assert!(all[0].state.records.tenants["a"].templates.is_empty());
}

#[test]
fn a_name_changes_only_once_its_blobs_are_there_and_a_page_holds_only_changes() {
    let mut all = regions();
    all[0].store("x", 1);
    (0..600).for_each(|number| drop(all[0].put(&format!("t{number}"), &["x"], false).unwrap()));
    let offer = |all: &[Fleet; 3], lane| all[0].state.offer(lane, all[1].state.cursor(lane, "us"));
    assert_eq!(offer(&all, Lane::Light), None);
    let early = Copies { from: "us".into(), ..offer(&all, Lane::Heavy).unwrap() };
    assert_eq!(all[1].apply(Op::Absorb(early)).unwrap_err().code(), Code::NotFound);
    assert!(all[1].state.records.tenants["a"].templates.is_empty());
    assert_eq!(copy(&mut all, 0, 1, Lane::Heavy), 600);

    assert_eq!(all[0].put("t7", &["x"], true).unwrap_err().code(), Code::AlreadyExists);
    all[0].delete("t7");
    let items = offer(&all, Lane::Heavy).unwrap().items;
    assert_eq!(Vec::from_iter(items.iter().map(|one| &one.item)), ["tenant/a", "template/a/t7"]);
    settle(&mut all);
    assert_eq!(all[2].state.records.tenants["a"].templates.len(), 599);
}

#[test]
fn a_region_that_the_residency_leaves_out_admits_nothing() {
    let mut all = regions();
    assert_eq!(all[0].reside(&["eu", "mars"]).unwrap_err().code(), Code::InvalidArgument);
    all[2].submit("paused", sandbox(spec(1)));
    all[2].state.records.singles.get_mut("paused").unwrap().paused = true;
    all[0].reside(&["eu", "us"]).unwrap();
    settle(&mut all);
    all[1].submit("t", task("a", 1));
    all[2].submit("other", task("b", 1));
    let batch = Batch { tenant: "a".into(), shapes: vec![spec(1)], tasks: 1, ..Batch::default() };
    for op in [
        Op::Submit(Submit {
            id: "t".into(),
            single: Some(task("a", 1).into()),
            ..Submit::default()
        }),
        Op::CreateBatch(batch),
        Op::Resume(ResumeRequest { id: "paused".into(), ..ResumeRequest::default() }),
    ] {
        let refusal = all[2].apply(op).unwrap_err();
        assert!(refusal.message().ends_with("in eu, us, and this is ap"), "{refusal}");
    }
    all[0].reside(&[]).unwrap();
    settle(&mut all);
    all[2].submit("t", task("a", 1));
}
