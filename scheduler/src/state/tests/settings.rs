//! A sandbox's settings, named snapshots and temporary secrets.

use mayfly_proto::limits::MAX_ATTEMPTS;
use mayfly_proto::public::settings::Exposure;
use mayfly_proto::public::update_sandbox_request::Ports;
use mayfly_proto::public::{Settings, UpdateSandboxRequest};
use mayfly_proto::types::Secret;

use super::sandboxes::{brief, failure, saved};
use super::*;
use crate::format::{Keepsakes, SealedSecret, SetEgress, SetSecret, Source, TakeSnapshot};

fn with(settings: Settings) -> Single {
    Single { settings: Some(settings), ..brief() }
}

fn open() -> Single {
    with(Settings { exposure: Exposure::Open.into(), ..Settings::default() })
}

fn secret(name: &str, temporary: bool) -> Op {
    let secret = Some(Secret {
        name: name.into(),
        hosts: texts(&["api.test"]),
        temporary,
        ..Secret::default()
    });
    let sealed = Some(SealedSecret { secret, ..SealedSecret::default() });
    Op::SetSecret(SetSecret { tenant: "a".into(), sealed })
}

fn named_snapshot(blob: &str) -> Op {
    Op::TakeSnapshot(TakeSnapshot {
        tenant: "a".into(),
        id: "n".into(),
        spec: Some(spec(1)),
        source: Some(Source { id: "s".into(), saved: saved(blob), worker: "w1".into() }),
        keepsakes: Some(Keepsakes { name: "name".into(), ..Keepsakes::default() }),
    })
}

impl Fleet {
    fn update_s(&mut self, change: UpdateSandboxRequest) {
        self.apply(Op::Update(UpdateSandboxRequest { id: "s".into(), ..change })).unwrap();
    }

    fn pause_s(&mut self) {
        self.store("p", 1);
        self.tell("s", Some(Ended { paused: saved("p"), ..Ended::default() }));
    }

    fn secrets_after(&mut self, seconds: u64) -> String {
        self.time.unix_ms += seconds * 1000;
        self.sweep_at(0);
        Vec::from_iter(self.state.records.tenants["a"].secrets.keys().cloned()).join(" ")
    }
}

#[test]
fn variables_are_in_no_view_and_no_record() {
    let mut fleet = Fleet::new(&[1]);
    let env = [("NAME".into(), "hidden".into())].into();
    fleet.submit("s", with(Settings { env, wakes_on_use: true, ..Settings::default() }));
    fleet.place();
    let shown = fleet.state.sandbox_view("s").unwrap().settings;
    assert_eq!(shown, Some(Settings { wakes_on_use: true, ..Settings::default() }));
    fleet.finish(1, "s");
    let stored = Vec::from_iter(fleet.archive.values().flatten().copied());
    assert!(!stored.is_empty() && !String::from_utf8_lossy(&stored).contains("hidden"));
}

#[test]
fn naming_the_public_ports_closes_the_others() {
    let mut fleet = Fleet::new(&[1]);
    fleet.submit("s", open());
    fleet.update_s(UpdateSandboxRequest { lifetime_ms: 1, ..Default::default() });
    assert_eq!(fleet.state.records.singles["s"].exposure(), Exposure::Open);
    fleet.update_s(UpdateSandboxRequest {
        public_ports: Some(Ports::default()),
        ..Default::default()
    });
    assert_eq!(fleet.state.records.singles["s"].exposure(), Exposure::Guarded);
}

#[test]
fn e2bs_sandboxes_go_only_to_workers_that_serve_its_guest_api() {
    let mut fleet = Fleet::new(&[8, 1]);
    let refusal = fleet.state.check_runnable("a", &spec(1), open().host(), 0).unwrap_err();
    assert!(refusal.message().contains("upgrade them"), "{refusal}");
    fleet.describe(2, |info| info.finds_processes = true);
    ["s", "t"].iter().for_each(|id| fleet.submit(id, open()));
    assert_eq!(fleet.place(), "s@2");

    // The older worker has the same machine, and the only room.
    fleet.pause_s();
    assert_eq!(fleet.place(), "t@2");
    assert_eq!(fleet.resume(), "");
    fleet.apply(Op::GiveUpResuming(Stop { id: "s".into(), reason: String::new() })).unwrap();
    fleet.update_s(UpdateSandboxRequest { resumes_afresh: Some(true), ..Default::default() });
    assert_eq!(fleet.resume(), "");
    fleet.finish(2, "t");
    assert_eq!(fleet.place(), "s@2");
}

#[test]
fn the_audit_log_says_that_ports_are_open_and_that_a_visitor_woke_the_sandbox() {
    let mut fleet = Fleet::new(&[1]);
    fleet.describe(1, |info| info.finds_processes = true);
    let mut single = open();
    single.settings.get_or_insert_default().wakes_on_use = true;
    fleet.submit("s", single);
    fleet.place();
    fleet.pause_s();
    fleet.resume();
    let details = Vec::from_iter(fleet.audit().into_iter().map(|record| record.detail));
    for detail in ["its ports are open; it wakes on use", "woken by a request to a public port"] {
        assert!(details.iter().any(|one| one == detail), "{details:?}");
    }
}

#[test]
fn temporary_secrets_leave_room_for_the_others() {
    let mut fleet = Fleet::new(&[1]);
    for number in 0..=secrets::MAX_SECRETS {
        fleet.apply(secret(&format!("t{number}"), true)).unwrap();
        let is_kept = fleet.apply(secret(&format!("k{number}"), false)).is_ok();
        assert_eq!(is_kept, number < secrets::MAX_SECRETS);
    }
}

#[test]
fn the_choice_to_keep_memory_holds_for_one_pause() {
    let mut fleet = Fleet::new(&[1]);
    let has_rebooted = |fleet: &Fleet| !fleet.state.records.singles["s"].rebooted.is_empty();
    fleet.submit("s", with(Settings { resumes_afresh: true, ..Settings::default() }));
    fleet.place();
    fleet.pause_s();
    fleet.update_s(UpdateSandboxRequest { resumes_afresh: Some(false), ..Default::default() });
    fleet.resume();
    for _ in 0..MAX_ATTEMPTS {
        fleet.tell("s", Some(failure()));
        fleet.place();
    }
    fleet.assert_paused("no disk");
    assert_eq!((&*fleet.resume(), has_rebooted(&fleet)), ("s@1", false));
    fleet.tell("s", None);
    fleet.pause_s();
    assert_eq!((&*fleet.resume(), has_rebooted(&fleet)), ("s@1", true));
}

#[test]
fn a_named_snapshot_is_replaced_only_by_a_whole_one() {
    let mut fleet = Fleet::new(&[1]);
    ["p", "q"].iter().for_each(|blob| fleet.store(blob, 1));
    fleet.apply(named_snapshot("p")).unwrap();
    fleet.apply(named_snapshot("q")).unwrap();
    fleet.apply(named_snapshot("missing")).unwrap_err();
    assert_eq!(fleet.blobs_at(2), "q");
    recount::assert_holders_add_up(&fleet.state.records);
}

#[test]
fn a_temporary_secret_lasts_while_a_sandbox_names_it() {
    let mut fleet = Fleet::new(&[1]);
    fleet.grant_egress(&["api.test"]);
    for (name, temporary) in [("kept", false), ("named", true), ("unused", true)] {
        fleet.apply(secret(name, temporary)).unwrap();
    }
    let mut spec = reaching(&["api.test"]);
    spec.egress.as_mut().unwrap().secrets.push("named".into());
    fleet.submit("s", Single { spec: Some(spec), ..brief() });
    fleet.place();
    fleet.pause_s();
    assert_eq!(fleet.secrets_after(59), "kept named unused");

    fleet.apply(secret("unused", true)).unwrap();
    assert_eq!(fleet.state.records.tenants["a"].secrets["unused"].rules().version, 1);
    assert_eq!(fleet.secrets_after(59), "kept named unused");
    assert_eq!(fleet.secrets_after(2), "kept named");
    fleet.apply(Op::SetEgress(SetEgress { id: "s".into(), egress: None })).unwrap();
    assert_eq!(fleet.secrets_after(0), "kept");
    let deletions = fleet.audit().into_iter().filter(|record| record.action == "delete-secret");
    assert_eq!(Vec::from_iter(deletions.map(|record| record.detail)), ["unused", "named"]);
}

#[test]
fn a_tenant_is_at_its_quota_only_for_what_could_fit_later() {
    let mut fleet = Fleet::new(&[8]);
    fleet.set_tenant("a", 1, Quota { cpus: 2, ..Quota::default() });
    fleet.submit("s", brief());
    fleet.place();
    assert_eq!(
        [1, 2, 3].map(|cpus| fleet.state.is_at_quota("a", &spec(cpus))),
        [false, true, false]
    );
}

#[test]
fn what_an_older_leader_would_drop_waits_for_this_format() {
    let submit =
        |single| Op::Submit(Submit { single: Some(Box::new(single)), ..Submit::default() });
    assert_eq!([submit(brief()).format(), secret("a", false).format()], [1, 2]);
    let grant = Some(Grant { default_allow: texts(&["a.test"]), ..Grant::default() });
    let change = Some(Kind::SetGrant(SetGrant { tenant: "a".into(), grant }));
    for op in [
        submit(open()),
        secret("a", true),
        named_snapshot("p"),
        Op::Administer(Change { change }),
        Op::Update(UpdateSandboxRequest { resumes_afresh: Some(false), ..Default::default() }),
    ] {
        assert_eq!(op.format(), 3, "{op:?}");
    }
}
