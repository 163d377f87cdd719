//! Packages, revocations, and the kernel that each try had.

use mayfly_proto::fleet::Wanted;
use mayfly_proto::public::{AuditQuery, RevokeRequest, RolloutPlan, rollout};
use mayfly_proto::types::{Empty, Package, Part, Revocation};

use super::templates::bundle;
use super::*;
use crate::format::{Placement, Rollout, StoredPackage};
use crate::state::versions::compare;

impl Fleet {
    /// Its workers' host kernel is `h1`, and their Firecracker `v1`.
    pub fn on_kernel(kernel: &str, workers: &[u32]) -> Self {
        let mut fleet = Self::new(workers);
        for (_, number) in workers.iter().zip(1..) {
            fleet.describe(number, |info| {
                (info.kernel, info.host_kernel) = (kernel.into(), "h1".into());
                info.vmm_version = "Firecracker v1".into();
            });
        }
        fleet
    }

    pub fn revoke_as(&mut self, version: &str, parts: &[Part], deadline_ms: u64) {
        let (version, reason) = (version.into(), "CVE-1".into());
        let parts = parts.iter().map(|&part| part.into()).collect();
        let revocation = Some(Revocation { version, parts, reason, deadline_unix_ms: 0 });
        self.apply(Op::Revoke(RevokeRequest { revocation, deadline_ms })).unwrap();
    }

    /// The file is one blob, whose name is also its SHA-256.
    fn add_deb(&mut self, version: &str, blob: &str) -> Result<(), Code> {
        let (version, sha256, bundle) = (version.into(), blob.into(), Some(bundle(blob)));
        let package = Some(Package { version, sha256, bundle, ..Package::default() });
        let added = self.apply(Op::AddPackage(StoredPackage { tenant: "a".into(), package }));
        added.map(drop).map_err(|refusal| refusal.code())
    }

    fn why_refused(&self) -> String {
        let runnable = self.state.check_runnable("a", &spec(1), Host::Any, 0);
        runnable.err().map(|refusal| refusal.message().into()).unwrap_or_default()
    }

    /// `KIND TASKS KERNEL HOST_KERNEL` for each start and end that a search for the kernel finds.
    fn uses_of(&self, kernel: &str) -> Vec<String> {
        let kinds = texts(&["started", "ended"]);
        let query = AuditQuery { kernel: kernel.into(), kinds, ..AuditQuery::default() };
        let found = self.audit().into_iter().filter_map(|record| query.select(record));
        let say = |one: AuditRecord| {
            format!("{} {} {} {}", one.kind_name(), one.tasks.len(), one.kernel, one.host_kernel)
        };
        found.map(say).collect()
    }
}

fn cut_short(id: &str, number: u32) -> Ended {
    let exit = Some(Exit::because(Outcome::Cancelled, "revoked"));
    Ended { attempt: attempt(id, number), exit, revoked: true, ..Ended::default() }
}

fn streamed() -> Single {
    Single { inputs: None, ..task("a", 1) }
}

#[test]
fn a_version_stands_for_one_file_which_is_held_until_nothing_needs_it() {
    let mut fleet = Fleet::on_kernel("k1", &[1, 1]);
    assert_eq!(fleet.add_deb("k2", "x"), Err(Code::NotFound));
    ["x", "y"].iter().for_each(|blob| fleet.store(blob, 1));
    let added = ["x", "x", "y"].map(|blob| fleet.add_deb("k2", blob));
    assert_eq!(added, [Ok(()), Ok(()), Err(Code::AlreadyExists)]);
    assert_eq!(fleet.blobs_at(1000), "x");

    let remove = |fleet: &mut Fleet| {
        let removed = fleet.apply(Op::RemovePackage("k2".into()));
        removed.unwrap_or_else(|refusal| refusal.message().into())
    };
    let wanted = Wanted { version: "k2".into(), ..Wanted::default() };
    fleet.state.records.workers.get_mut(&2).unwrap().wanted.push(wanted);
    let reads = [(2, "x"), (2, "y"), (1, "x")];
    let owners = reads.map(|(worker, blob)| fleet.state.owner_of_wanted_blob(worker, blob).ok());
    assert_eq!(owners, [Some("a"), None, None]);
    assert!(remove(&mut fleet).contains("a rollout needs it"));
    fleet.state.records.workers.get_mut(&2).unwrap().wanted.clear();
    fleet.describe(2, |info| info.host_kernel = "k2".into());
    assert!(remove(&mut fleet).contains("w2 runs it"));
    fleet.administer(Kind::RemoveNode("w2".into())).unwrap();
    fleet.state.records.current.insert(Part::HostKernel.into(), "k2".into());
    assert!(remove(&mut fleet).contains("current host kernel"));
    fleet.state.records.current.clear();
    assert_eq!([remove(&mut fleet), remove(&mut fleet), fleet.blobs_at(1001)], ["", "", ""]);
}

#[test]
fn versions_are_ordered_as_debian_orders_them() {
    let ascending = [
        "6.1.0-9-amd64",
        "6.1.0-10-amd64",
        "6.12~rc1",
        "6.12",
        "6.12-1",
        "6.12a",
        "6.12+deb12",
        "6.12.9+deb13-cloud-amd64",
        "6.12.121+deb12-cloud-amd64",
        "6.12.122+deb12-cloud-amd64",
        "6.12.100000000000000000000000",
        "v1.9.0",
        "v1.18.0",
    ];
    for (place, one) in ascending.iter().enumerate() {
        for (other_place, other) in ascending.iter().enumerate() {
            assert_eq!(compare(one, other), place.cmp(&other_place), "{one} and {other}");
        }
    }
    assert!(compare("6.01-0", "6.1").is_eq());
}

#[test]
fn the_list_says_what_runs_where_and_what_is_behind() {
    let mut fleet = Fleet::with_running(&[8, 1]);
    fleet.save_s(false);
    fleet.describe(1, |info| info.kernel = "k9".into());
    fleet.submit("x", task("a", 2));
    assert_eq!(fleet.place(), "x@1");
    fleet.describe(1, |info| info.kernel = "k10".into());
    fleet.add_deb("k11", "p").unwrap();
    fleet.revoke_as("k0", &[], 0);
    let list = |fleet: &Fleet| {
        Vec::from_iter(fleet.state.version_views().into_iter().map(|one| {
            let flags = [
                (one.package.is_some(), " stored"),
                (one.current, " current"),
                (one.behind, " behind"),
                (one.revocation.is_some(), " revoked"),
            ];
            let flags =
                String::from_iter(flags.into_iter().filter(|flag| flag.0).map(|flag| flag.1));
            format!(
                "{} [{}] {}/{}{flags}",
                one.version,
                one.workers.join(" "),
                one.running,
                one.saved
            )
        }))
    };
    let guests = [
        "k11 [] 0/0 stored",
        "k10 [w1] 0/0",
        "k9 [] 1/0 behind",
        "k1 [w2] 0/1 behind",
        "k0 [] 0/0 behind revoked",
    ];
    let hosts = ["k11 [] 0/0 stored", "k0 [] 0/0 revoked", "h1 [w1 w2] 1/0", "v1 [w1 w2] 1/0"];
    assert_eq!(list(&fleet), [&guests[..], &hosts].concat());
    fleet.state.records.current.insert(Part::GuestKernel.into(), "k11".into());
    assert_eq!(list(&fleet)[..2], ["k11 [] 0/0 stored current", "k10 [w1] 0/0 behind"]);
}

#[test]
fn each_part_has_its_own_deadline_which_only_comes_forward() {
    let mut fleet = Fleet::new(&[]);
    fleet.time.unix_ms = 100;
    let mut repeat = |part, deadline_ms| {
        fleet.revoke_as("k1", &[part], deadline_ms);
        let deadline =
            |part| fleet.state.records.revocation(part, "k1").map(|one| one.deadline_unix_ms);
        [Part::HostKernel, Part::GuestKernel].map(deadline)
    };
    assert_eq!(repeat(Part::HostKernel, 50), [Some(150), None]);
    assert_eq!(repeat(Part::GuestKernel, 90), [Some(150), Some(190)]);
    assert_eq!(repeat(Part::HostKernel, 70), [Some(150), Some(190)]);
    assert_eq!(repeat(Part::GuestKernel, 10), [Some(150), Some(110)]);
    let record = fleet.audit().pop().unwrap();
    assert_eq!(
        [record.action, record.detail],
        ["revoke", "k1, as guest kernel, within 10 ms: CVE-1"]
    );
}

#[test]
fn nothing_starts_on_a_revoked_version_of_any_part() {
    for (version, flag) in
        [("k1", "--guest-kernel"), ("h1", "--host-kernel"), ("v1", "--firecracker")]
    {
        let mut fleet = Fleet::on_kernel("k1", &[8, 1]);
        fleet.submit("x", task("a", 1));
        fleet.add_batch(vec![spec(1)], &[0]);
        fleet.revoke_as(version, &[], 1000);
        assert_eq!(fleet.place(), "");
        let refusal = fleet.why_refused();
        assert!(refusal.contains("CVE-1") && refusal.contains(flag), "{refusal}");

        // As if the leader had chosen it in the entry that revokes.
        let placements = vec![Placement { worker: 1, single: "x".into(), ..Placement::default() }];
        fleet.state.apply(Entry { time: Some(fleet.time), commands: Vec::new(), placements });
        fleet.describe(2, |info| {
            (info.kernel, info.host_kernel) = ("k2".into(), "h2".into());
            info.vmm_version = "Firecracker v2".into();
        });
        assert_eq!([fleet.why_refused(), fleet.place()], ["", "x@2"]);
    }
}

#[test]
fn work_waits_for_a_rollout_that_replaces_what_is_revoked() {
    let mut fleet = Fleet::on_kernel("k1", &[1]);
    fleet.revoke_as("k1", &[Part::HostKernel], 0);
    assert_eq!(fleet.why_refused(), "");
    fleet.revoke_as("h1", &[], 0);
    let mut waits = |part: Part, state: rollout::State, retreat: Option<String>| {
        let plan =
            Some(RolloutPlan { part: part.into(), version: "new".into(), ..Default::default() });
        let rollout = Rollout { plan, state: state.into(), retreat, ..Rollout::default() };
        fleet.state.records.rollouts = vec![rollout];
        fleet.why_refused().is_empty()
    };
    assert!(waits(Part::HostKernel, rollout::State::Running, None));
    assert!(waits(Part::HostKernel, rollout::State::RollingBack, Some("why".into())));
    assert!(!waits(Part::HostKernel, rollout::State::Halted, Some("why".into())));
    assert!(!waits(Part::HostKernel, rollout::State::Cancelled, None));
    assert!(!waits(Part::GuestKernel, rollout::State::Running, None));
}

#[test]
fn of_what_a_deadline_cuts_short_only_the_repeatable_runs_again() {
    let mut fleet = Fleet::on_kernel("k1", &[8]);
    fleet.submit("again", task("a", 1));
    fleet.submit("seen", streamed());
    fleet.submit("unstarted", streamed());
    fleet.submit("killed", task("a", 1));
    fleet.add_batch(vec![spec(1)], &[0]);
    fleet.place();
    fleet.kill("killed");
    let unstarted = Ended { nothing_ran: true, ..cut_short("unstarted", 1) };
    let ended = ["again", "seen", "killed", "batch-0"].map(|id| cut_short(id, 1));
    fleet.hear(1, [&ended[..], &[unstarted]].concat());
    assert_eq!(fleet.place(), "again@1 unstarted@1 @1");
    assert_eq!(fleet.state.records.tenants["a"].usage.unwrap().ended, 2);
    assert!(!fleet.is_live("seen"));
    for number in 2..=3 {
        fleet.hear(1, vec![cut_short("batch-0", number)]);
        fleet.place();
    }
    let batch = fleet.state.batch("a", "batch").unwrap();
    assert_eq!(batch.outcomes, [("cancelled".into(), 1)].into());
}

#[test]
fn the_scheduler_meets_the_deadline_for_workers_of_an_older_release() {
    let mut fleet = Fleet::on_kernel("k1", &[2, 1]);
    fleet.describe(1, |info| info.host_kernel.clear());
    fleet.submit("again", task("a", 1));
    fleet.submit("current", streamed());
    fleet.submit("seen", streamed());
    assert_eq!(fleet.place(), "again@1 current@2 seen@1");
    fleet.revoke_as("k1", &[], 1000);
    assert_eq!([999, 1000].map(|now| fleet.state.has_missed_deadlines(now)), [false, true]);
    fleet.time.unix_ms = 1000;
    fleet.apply(Op::MeetDeadlines(Empty {})).unwrap();
    assert!(matches!(fleet.orders[..], [(1, Order::Forget(_)), (1, Order::Stop(_))]));
    let singles = &fleet.state.records.singles;
    assert!(singles["again"].is_waiting() && !fleet.state.has_missed_deadlines(1000));
    assert!(singles["seen"].latest.as_ref().unwrap().stop().contains("CVE-1"));
}

#[test]
fn the_audit_log_has_the_kernel_that_each_try_was_placed_on() {
    let mut fleet = Fleet::on_kernel("k1", &[1]);
    fleet.add_batch(vec![spec(1)], &[0, 0, 0]);
    for kernel in ["k2", "k3"] {
        fleet.place();
        fleet.describe(1, |info| {
            info.kernel = kernel.into();
            info.capacity.as_mut().unwrap().cpus += 1;
        });
    }
    fleet.place();
    let (exit, outputs) = (Some(Exit::with_code(0)), Some(Outputs::default()));
    let ended = Ended { exit, outputs, ..Ended::default() };
    let end = |index| Ended { attempt: attempt(&format!("batch-{index}"), 1), ..ended.clone() };
    fleet.hear(1, (0..3).map(end).collect());
    for kernel in ["k1", "k2", "k3"] {
        let expected = ["started", "ended"].map(|kind| format!("{kind} 1 {kernel} h1"));
        assert_eq!(fleet.uses_of(kernel), expected);
    }
    assert!(fleet.uses_of("h1").is_empty());
    let on_host = AuditQuery { host_kernel: "h1".into(), ..AuditQuery::default() };
    let found = fleet.audit().into_iter().filter_map(|record| on_host.select(record));
    assert_eq!(found.map(|record| record.tasks.len()).sum::<usize>(), 6);
}

#[test]
fn a_resume_uses_its_memory_s_kernel_and_the_kill_of_a_paused_sandbox_uses_none() {
    let mut fleet = Fleet::with_running(&[1]);
    fleet.save_s(false);
    fleet.describe(1, |info| (info.kernel, info.host_kernel) = ("k2".into(), "h2".into()));
    fleet.resume();
    fleet.save_s(false);
    fleet.kill("s");
    let expected = ["started 1 k1 h1", "ended 1 k1 h1", "started 1 k1 h2", "ended 1 k1 h2"];
    assert_eq!(fleet.uses_of("k1"), expected);
}
