//! Sandboxes that move, and saved VMs that boot their disks.

use mayfly_proto::public::change::Cordon;
use mayfly_proto::public::{ResumeRequest, Sandbox, SandboxState, UpdateSandboxRequest};
use mayfly_proto::types::{Empty, Part, Saved};

use super::sandboxes::{brief, failure};
use super::templates::bundle;
use super::*;
use crate::format::Source;

pub fn saved_on(machine: &str, kernel: &str) -> Option<Saved> {
    let (machine, kernel, memory) = (machine.into(), kernel.into(), vec![bundle("p")]);
    Some(Saved { machine, kernel, memory, ..Saved::default() })
}

impl Fleet {
    /// `s` runs on `w1`, until the clock reads 1000.
    pub fn with_running(workers: &[u32]) -> Self {
        let mut fleet = Self::on_kernel("k1", workers);
        fleet.store("p", 1);
        fleet.submit("s", brief());
        assert_eq!(fleet.place(), "s@1");
        fleet.tell("s", None);
        fleet
    }

    pub fn save_s(&mut self, vacated: bool) {
        self.tell("s", Some(Ended { paused: saved_on("m", "k1"), vacated, ..Ended::default() }));
        assert_eq!(self.state.index, Index::of(&self.state.records));
    }

    fn set_cordon(&mut self, worker: &str, cordoned: bool) {
        self.administer(Kind::Cordon(Cordon { worker: worker.into(), cordoned })).unwrap();
    }

    fn vacate_w1(&mut self) {
        self.set_cordon("w1", true);
        self.save_s(true);
    }

    fn seen(&self, id: &str) -> Sandbox {
        let view = self.state.sandbox_view(id).unwrap();
        let single = &self.state.records.singles[id];
        assert!(single.worker() == 0 || single.boots_disk() != view.rebooted.is_empty());
        view
    }
}

#[test]
fn a_move_keeps_its_memory_and_its_end_and_is_never_seen_as_paused() {
    let mut fleet = Fleet::with_running(&[8, 8, 2]);
    fleet.set_machine(2, "other");
    fleet.describe(3, |info| info.kernel = "k2".into());
    fleet.time.unix_ms = 600;
    fleet.vacate_w1();
    let waiting = fleet.seen("s");
    assert_eq!((waiting.state(), waiting.ends_unix_ms), (SandboxState::Starting, 1000));
    assert_eq!(fleet.place(), "s@3");
    let job = fleet.state.records.job(&JobId::Single("s".into())).unwrap();
    assert_eq!(fleet.state.records.policy(&job).unwrap().ends_unix_ms, 1000);
    fleet.tell("s", None);
    let moved = fleet.seen("s");
    assert_eq!(moved.state(), SandboxState::Running);
    assert_eq!((&*moved.kernel, &*moved.rebooted, moved.ends_unix_ms), ("k1", "", 1000));

    fleet.save_s(false);
    fleet.resume();
    assert_eq!(fleet.seen("s").ends_unix_ms, 1600);
}

#[test]
fn a_move_keeps_its_quota_and_goes_before_all_new_work() {
    let mut fleet = Fleet::with_running(&[2, 1]);
    fleet.set_tenant("a", 1, Quota { vms: 1, storage_mib: 100, ..Quota::default() });
    fleet.submit("own", Single { priority: 9, ..task("a", 1) });
    fleet.vacate_w1();
    fleet.submit("other", task("b", 1));
    fleet.store("big", 100 << 20);
    assert_eq!(fleet.place(), "s@2");

    fleet.set_tenant("a", 1, Quota { storage_mib: 1000, ..Quota::default() });
    fleet.tell("s", Some(failure()));
    fleet.set_cordon("w1", false);
    fleet.set_machine(1, "other");
    fleet.pools.remove(&2);
    assert_eq!(fleet.place(), "other@1");
}

#[test]
fn smaller_jobs_do_not_keep_a_move_out() {
    let mut fleet = Fleet::on_kernel("k1", &[2, 2]);
    fleet.store("p", 1);
    fleet.submit("s", Single { spec: Some(spec(2)), ..brief() });
    fleet.submit("x", task("b", 1));
    assert_eq!(fleet.place(), "s@1 x@2");
    fleet.vacate_w1();
    fleet.submit("y", task("b", 1));
    assert_eq!(fleet.place(), "");
    fleet.finish(2, "x");
    assert_eq!(fleet.place(), "s@2");
}

#[test]
fn a_move_boots_its_disk_when_no_worker_in_service_has_its_machine() {
    let mut fleet = Fleet::with_running(&[8, 8, 2]);
    fleet.state.records.workers.get_mut(&2).unwrap().upgrading = true;
    fleet.set_machine(3, "other");
    fleet.describe(3, |info| info.kernel = "k2".into());
    fleet.vacate_w1();
    assert_eq!(fleet.place(), "s@3");
    let rebooted = fleet.seen("s");
    assert!(rebooted.kernel == "k2" && rebooted.rebooted.contains("host kernel"));
    let start = fleet.audit().pop().unwrap();
    assert_eq!((start.kernel, start.detail), (rebooted.kernel, rebooted.rebooted));
    let update =
        UpdateSandboxRequest { id: "s".into(), pause_at_end: Some(true), ..Default::default() };
    fleet.apply(Op::Update(update)).unwrap();
}

#[test]
fn a_move_that_fails_leaves_the_sandbox_paused_and_a_kill_wins_over_one() {
    let mut fleet = Fleet::with_running(&[2, 1]);
    fleet.vacate_w1();
    for _ in 0..3 {
        assert_eq!(fleet.place(), "s@2");
        fleet.tell("s", Some(failure()));
    }
    fleet.assert_paused("no disk");
    assert_eq!(fleet.state.index.accounts["a"].vms, 0);

    for is_early in [true, false] {
        let mut fleet = Fleet::with_running(&[1]);
        if is_early {
            fleet.kill("s");
        }
        fleet.vacate_w1();
        fleet.kill("s");
        assert!(!fleet.is_live("s"));
        assert_eq!(fleet.blobs_at(2), "");
    }
}

#[test]
fn a_move_outlives_a_drain_but_not_its_lifetime() {
    for pause_at_end in [false, true] {
        let mut fleet = Fleet::with_running(&[1]);
        fleet.state.records.singles.get_mut("s").unwrap().pause_at_end = pause_at_end;
        fleet.administer(Kind::Evict("w1".into())).unwrap();
        fleet.vacate_w1();
        assert_eq!([999, 1000].map(|now| fleet.state.has_missed_deadlines(now)), [false, true]);
        fleet.time.unix_ms = 1000;
        fleet.apply(Op::MeetDeadlines(Empty {})).unwrap();
        match pause_at_end {
            true => fleet.assert_paused(""),
            false => assert_eq!(fleet.audit().pop().unwrap().tasks[0].outcome(), Outcome::Timeout),
        }
        assert_eq!(fleet.state.index, Index::of(&fleet.state.records));
    }
}

#[test]
fn a_move_that_no_worker_may_take_is_paused_in_the_end() {
    let mut fleet = Fleet::with_running(&[1]);
    fleet.revoke_as("k1", &[], 0);
    fleet.save_s(true);
    assert_eq!(fleet.place(), "");
    fleet.sweep_at(2);
    let [give_up] = &fleet.state.give_up_on_stuck(HOUR_US)[..] else { panic!("it is stuck") };
    fleet.apply(give_up.clone()).unwrap();
    assert!(fleet.state.records.singles["s"].setback.contains("k1 has been revoked"));
}

#[test]
fn a_resume_waits_for_its_machine_while_any_worker_has_it() {
    let mut fleet = Fleet::with_running(&[8, 2]);
    fleet.set_machine(2, "other");
    fleet.save_s(false);
    fleet.set_cordon("w1", true);
    assert_eq!(fleet.resume(), "");
    fleet.apply(Op::Lose("w1".into())).unwrap();
    assert_eq!(fleet.place(), "s@2");
    assert!(fleet.seen("s").rebooted.contains("CPU model"));

    // Nothing of that try ran, so the memory is still good.
    fleet.tell("s", Some(failure()));
    fleet.set_cordon("w1", false);
    fleet.set_machine(1, "m");
    assert_eq!([fleet.place(), fleet.seen("s").rebooted], ["s@1", ""]);
}

#[test]
fn resumes_and_copies_never_wake_a_revoked_kernel() {
    let mut fleet = Fleet::with_running(&[8]);
    fleet.save_s(false);
    fleet.describe(1, |info| info.kernel = "k2".into());
    let copy = |fleet: &mut Fleet, id: &str| {
        let source =
            Some(Source { id: "s".into(), saved: saved_on("m", "k1"), worker: "w1".into() });
        let single = Some(Single { machine: "m".into(), ..brief() }.into());
        fleet
            .apply(Op::Submit(Submit { id: id.into(), single, source, ..Submit::default() }))
            .unwrap();
    };
    copy(&mut fleet, "early");
    assert_eq!([fleet.place(), fleet.seen("early").kernel], ["early@1", "k1"]);
    copy(&mut fleet, "waiting");
    fleet.revoke_as("k1", &[Part::GuestKernel], 1000);
    assert_eq!(fleet.resume(), "waiting@1 s@1");
    for view in ["waiting", "s"].map(|id| fleet.seen(id)) {
        assert_eq!(
            [view.kernel, view.rebooted],
            ["k2", "its guest kernel k1 has been revoked (CVE-1)"]
        );
    }
    fleet.tell("s", Some(Ended { paused: saved_on("m", "k2"), ..Ended::default() }));
    assert!(fleet.seen("s").rebooted.contains("CVE-1"));
    assert_eq!([fleet.resume(), fleet.seen("s").rebooted], ["s@1", ""]);
}

#[test]
fn memory_needs_no_guest_kernel_of_its_worker_but_does_need_a_sound_host() {
    let mut fleet = Fleet::with_running(&[8, 2]);
    fleet.save_s(false);
    fleet.describe(1, |info| info.kernel = "k2".into());
    fleet.describe(2, |info| (info.machine, info.host_kernel) = ("other".into(), "h2".into()));
    fleet.revoke_as("k2", &[], 0);
    assert_eq!([fleet.resume(), fleet.seen("s").rebooted], ["s@1", ""]);
    fleet.save_s(false);
    fleet.revoke_as("h1", &[], 0);
    assert_eq!(fleet.resume(), "s@2");
    assert!(fleet.seen("s").rebooted.contains("host kernel"));
}

#[test]
fn format_2_reboots_only_when_asked() {
    let mut fleet = Fleet::with_running(&[1]);
    fleet.save_s(false);
    fleet.set_machine(1, "other");
    fleet.state.records.format = 2;
    assert_eq!(fleet.resume(), "");
    fleet.apply(Op::Upgrade(3)).unwrap();
    assert_eq!(fleet.place(), "s@1");

    fleet.tell("s", Some(Ended { paused: saved_on("other", "k1"), ..Ended::default() }));
    fleet
        .apply(Op::Resume(ResumeRequest { id: "s".into(), reboot: true, lifetime_ms: 0 }))
        .unwrap();
    assert_eq!([fleet.place(), fleet.seen("s").rebooted], ["s@1", "its caller asked for that"]);
}
