//! Pausing, resuming and copying.

use mayfly_proto::public::{ResumeRequest, SandboxState, UpdateSandboxRequest};
use mayfly_proto::types::Saved;

use super::templates::bundle;
use super::*;
use crate::format::{Named, Source, TakeSnapshot};

pub fn brief() -> Single {
    Single { lifetime_ms: 1000, ..sandbox(spec(1)) }
}

pub fn saved(blob: &str) -> Option<Saved> {
    Some(Saved { machine: "m".into(), memory: vec![bundle(blob)], ..Saved::default() })
}

pub fn failure() -> Ended {
    let exit = Some(Exit::because(Outcome::InfraError, "no disk"));
    Ended { exit, nothing_ran: true, ..Ended::default() }
}

impl Fleet {
    /// `s` runs the template `t`, whose layer is `l`, and has paused on `w1` into the blob `p`.
    fn with_paused(workers: &[u32]) -> Self {
        let mut fleet = Self::new(workers);
        ["l", "p"].iter().for_each(|blob| fleet.store(blob, 1));
        fleet.put("t", &["l"], false).unwrap();
        fleet.submit("s", Single { spec: Some(fleet.pinned("t")), ..brief() });
        assert_eq!(fleet.place(), "s@1");
        fleet.tell("s", Some(Ended { paused: saved("p"), ..Ended::default() }));
        fleet
    }

    /// With no end, that it is ready.
    pub fn tell(&mut self, id: &str, ended: Option<Ended>) {
        let latest = self.state.records.singles[id].latest.clone().unwrap();
        let attempt = Attempt { sandbox_id: id.into(), number: latest.number };
        let mut hear = Hear { worker: latest.worker, ..Hear::default() };
        match ended {
            Some(ended) => hear.ended.push(Ended { attempt: Some(attempt), ..ended }),
            None => hear.ready.push(attempt),
        }
        self.apply(Op::Hear(hear)).unwrap();
    }

    pub fn resume(&mut self) -> String {
        self.apply(Op::Resume(ResumeRequest { id: "s".into(), ..ResumeRequest::default() }))
            .unwrap();
        self.place()
    }

    pub fn kill(&mut self, id: &str) {
        self.apply(Op::Stop(Stop { id: id.into(), reason: "killed".into() })).unwrap();
    }

    #[track_caller]
    pub fn assert_paused(&self, setback: &str) {
        assert_eq!(self.state.sandbox_view("s").unwrap().state(), SandboxState::Paused);
        assert_eq!(self.state.records.singles["s"].setback, setback);
    }
}

#[test]
fn a_paused_sandbox_outlives_its_template_and_holds_no_quota_but_waits_for_some() {
    let mut fleet = Fleet::with_paused(&[2, 8]);
    fleet.delete("t");
    assert_eq!(fleet.blobs_at(1000), "lp");
    fleet.set_tenant("a", 1, Quota { vms: 1, ..Quota::default() });
    fleet.submit("x", task("a", 1));
    assert_eq!([fleet.place(), fleet.resume()], ["x@1", ""]);
    fleet.finish(1, "x");
    assert_eq!(fleet.place(), "s@1");
    fleet.tell("s", None);
    assert_eq!(fleet.blobs_at(1002), "lp");
    fleet.store("q", 1);
    fleet.tell("s", Some(Ended { paused: saved("q"), ..Ended::default() }));
    assert_eq!(fleet.blobs_at(1004), "lq");
    fleet.kill("s");
    assert_eq!(fleet.blobs_at(1005), "");
}

#[test]
fn a_resume_prefers_its_worker_and_needs_its_machine() {
    let mut fleet = Fleet::with_paused(&[2, 8, 8]);
    fleet.submit("x", task("a", 1));
    assert_eq!([fleet.place(), fleet.resume()], ["x@1", "s@1"]);
    fleet.tell("s", Some(failure()));
    fleet.set_machine(1, "other");
    fleet.set_machine(2, "other");
    assert_eq!(fleet.place(), "s@3");
    fleet.tell("s", Some(failure()));
    // In later formats it would boot its disk.
    fleet.state.records.format = 2;
    fleet.set_machine(3, "other");
    fleet.submit("y", brief());
    assert_eq!(fleet.place(), "y@2");
    fleet.sweep_at(2);
    let [give_up] = &fleet.state.give_up_on_stuck(HOUR_US)[..] else { panic!("it is stuck") };
    fleet.apply(give_up.clone()).unwrap();
    assert!(fleet.state.records.singles["s"].paused);
    assert!(fleet.state.records.singles["s"].setback.contains("CPU model"));
}

#[test]
fn a_resume_that_fails_loses_nothing_but_one_that_was_ready_is_never_undone() {
    let mut fleet = Fleet::with_paused(&[1]);
    assert_eq!(fleet.resume(), "s@1");
    for next in ["s@1", "s@1", ""] {
        fleet.tell("s", Some(failure()));
        assert_eq!(fleet.place(), next);
    }
    fleet.assert_paused("no disk");

    fleet.resume();
    fleet.administer(Kind::Evict("w1".into())).unwrap();
    fleet.tell("s", Some(failure()));
    fleet.assert_paused("w1 was drained, and its deadline passed");

    let lose = |fleet: &mut Fleet| {
        fleet.apply(Op::Lose("w1".into())).unwrap();
        fleet.set_machine(1, "m");
    };
    fleet.resume();
    lose(&mut fleet);
    fleet.assert_paused("its worker, w1, stopped answering, and it may have run there for a while");

    fleet.resume();
    assert_eq!(fleet.state.records.singles["s"].latest.as_ref().unwrap().number, 7);
    fleet.tell("s", None);
    lose(&mut fleet);
    assert!(!fleet.is_live("s"));
}

#[test]
fn a_kill_or_a_missing_blob_wins_over_a_pause() {
    for (is_killed, blob) in [(true, "p"), (false, "missing")] {
        let mut fleet = Fleet::with_paused(&[1]);
        fleet.resume();
        fleet.tell("s", None);
        if is_killed {
            fleet.kill("s");
        }
        fleet.tell("s", Some(Ended { paused: saved(blob), ..Ended::default() }));
        assert!(!fleet.is_live("s"));
    }
}

#[test]
fn a_restore_leaves_a_waiting_resume_paused() {
    let mut fleet = Fleet::with_paused(&[1]);
    fleet.pools.clear();
    fleet.resume();
    fleet.state.refound(Member::default());
    fleet.assert_paused("the fleet was restored from a backup");
}

#[test]
fn a_renewal_reaches_the_worker_and_a_resume_starts_the_count_again() {
    let mut fleet = Fleet::with_paused(&[1]);
    fleet.resume();
    let ends = |fleet: &Fleet| {
        let job = fleet.state.records.job(&JobId::Single("s".into())).unwrap();
        let told = fleet.state.records.policy(&job).unwrap_or_default().ends_unix_ms;
        (told, fleet.state.sandbox_view("s").unwrap().ends_unix_ms)
    };
    assert_eq!(ends(&fleet), (0, 1000));
    fleet.time.unix_ms = 500;
    let update = UpdateSandboxRequest { id: "s".into(), lifetime_ms: 2000, ..Default::default() };
    assert_eq!(fleet.apply(Op::Update(update)).unwrap(), "1");
    assert_eq!(ends(&fleet), (2500, 2500));
    fleet.tell("s", Some(Ended { paused: saved("p"), ..Ended::default() }));
    fleet.time.unix_ms = 9000;
    fleet.resume();
    assert_eq!(ends(&fleet), (0, 11_000));
}

#[test]
fn copies_and_snapshots_each_hold_what_they_came_from() {
    let mut fleet = Fleet::with_paused(&[8]);
    let source = Some(Source { id: "s".into(), saved: saved("p"), worker: "w1".into() });
    let spec = Some(fleet.pinned("t"));
    let copy = Single { spec: spec.clone(), machine: "m".into(), ..brief() };
    let room =
        |fleet: &Fleet, count| fleet.state.check_room_for(&copy, copy.host(), count, 0).is_ok();
    assert_eq!([room(&fleet, 8), room(&fleet, 9)], [true, false]);
    let (id, single, siblings) = ("c1".into(), Some(copy.clone().into()), vec!["c2".into()]);
    let fork = Submit { id, single, source: source.clone(), siblings, checked_through: 0 };
    let take = TakeSnapshot { tenant: "a".into(), id: "v".into(), spec, source, keepsakes: None };
    for _ in 0..2 {
        fleet.apply(Op::Submit(fork.clone())).unwrap();
        fleet.apply(Op::TakeSnapshot(take.clone())).unwrap();
    }
    assert_eq!(fleet.place(), "c1@1 c2@1");
    fleet.set_tenant("a", 1, Quota { vms: 3, storage_mib: 100, ..Quota::default() });
    assert_eq!([room(&fleet, 1), room(&fleet, 2)], [true, false]);
    fleet.store("big", 100 << 20);
    let refusal = fleet.apply(Op::TakeSnapshot(TakeSnapshot { id: "v2".into(), ..take }));
    assert_eq!(refusal.unwrap_err().code(), Code::ResourceExhausted);

    fleet.delete("t");
    fleet.kill("s");
    ["c1", "c2"].iter().for_each(|id| fleet.finish(1, id));
    assert_eq!(fleet.blobs_at(2), "lp");
    fleet.apply(Op::DeleteSnapshot(Named { tenant: "a".into(), name: "v".into() })).unwrap();
    assert_eq!(fleet.blobs_at(3), "");
}

#[test]
fn copies_of_a_kept_vm_all_start_at_once_on_its_worker_or_are_not_admitted() {
    let mut fleet = Fleet::with_paused(&[3, 8]);
    let fork = |fleet: &mut Fleet, ids: &[&str]| {
        let saved = saved("p").map(|saved| Saved { state: Some(Default::default()), ..saved });
        let placed = fleet.place_with(&[&Submit {
            id: ids[0].into(),
            siblings: texts(&ids[1..]),
            single: Some(Single { machine: "m".into(), ..brief() }.into()),
            source: Some(Source { id: "s".into(), saved, worker: "w1".into() }),
            checked_through: 0,
        }]);
        assert_eq!(fleet.is_live(ids[0]), !placed.is_empty());
        placed
    };
    assert_eq!(fork(&mut fleet, &["a", "b", "c", "d"]), "");
    fleet.set_tenant("a", 1, Quota { vms: 2, ..Quota::default() });
    assert_eq!(fork(&mut fleet, &["a", "b", "c"]), "");
    assert_eq!(fork(&mut fleet, &["a", "b"]), "a@1 b@1");
    fleet.set_tenant("a", 1, Quota { cpus: 4, ..Quota::default() });
    fleet.submit("x", task("a", 3));
    assert_eq!(fork(&mut fleet, &["c"]), "", "it took the quota that `x` waits for");
    assert_eq!(fleet.state.records.singles["b"].worker(), 1);
}
