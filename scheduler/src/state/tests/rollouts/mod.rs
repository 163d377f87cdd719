//! Rollouts, with the test playing the leader's clock and the workers.

mod budget;
mod gate;
mod guests;
mod plans;
mod rollbacks;

use mayfly_proto::fleet::Upgraded;
use mayfly_proto::public::change::Cordon;
use mayfly_proto::public::rollout::State as Phase;
use mayfly_proto::public::rollout_plan::MaxUnavailable;
use mayfly_proto::public::rollout_step::State as Stage;
use mayfly_proto::public::steer_rollout_request::Action;
use mayfly_proto::public::{Rollout, RolloutPlan, SteerRolloutRequest};
use mayfly_proto::software::PARTS;
use mayfly_proto::types::package::Format;
use mayfly_proto::types::{Package, Part};

use super::*;
use crate::format::{Advance, Refresh, StartRollout, StoredPackage};

const SOAK_US: u64 = 1_000_000;

/// The letter tells the part: `k` for the guest kernel, `h` for the host's, and `v` for Firecracker.
fn part_of(version: &str) -> Part {
    PARTS["khv".find(&version[..1]).unwrap()]
}

fn to(version: &str, most: u32) -> RolloutPlan {
    RolloutPlan {
        part: part_of(version).into(),
        version: version.into(),
        max_unavailable: Some(MaxUnavailable::Workers(most)),
        spread_by: "zone".into(),
        soak_ms: Some(SOAK_US / 1000),
        upgrade_ms: Some(5000),
        tolerance: Some(10),
        ..RolloutPlan::default()
    }
}

fn install(info: &mut WorkerInfo, version: &str) {
    match part_of(version) {
        Part::GuestKernel => info.kernel = version.into(),
        Part::HostKernel => (info.host_kernel, info.machine) = (version.into(), version.into()),
        Part::Firecracker => info.vmm_version = format!("Firecracker {version}"),
    }
}

impl Fleet {
    /// They run `k1`, `h1` and `v1`, and the store has the next versions.
    fn upgradable(workers: usize) -> Self {
        let mut fleet = Self::on_kernel("k1", &vec![8; workers]);
        for number in (1..).take(workers) {
            fleet.describe(number, |info| info.upgradable = PARTS.map(i32::from).into());
        }
        for version in ["k2", "k3", "h2", "h3", "v2"] {
            let format = if version == "v2" { Format::Firecracker } else { Format::Deb }.into();
            let package = Some(Package { version: version.into(), format, ..Package::default() });
            fleet.apply(Op::AddPackage(StoredPackage { tenant: "a".into(), package })).unwrap();
        }
        fleet
    }

    /// Its canary has been asked.
    fn rolling(workers: usize, version: &str, most: u32) -> Self {
        let mut fleet = Self::upgradable(workers);
        fleet.start(to(version, most)).unwrap();
        fleet
    }

    /// Its canary has passed and soaked, and the first wave has begun.
    fn past_canary(workers: usize, version: &str, most: u32) -> Self {
        let mut fleet = Self::rolling(workers, version, most);
        fleet.obey(&[1]);
        fleet.soak();
        fleet
    }

    fn try_op(&mut self, op: Op) -> Result<(), String> {
        self.apply(op).map_err(|refusal| refusal.message().to_owned())?;
        self.look();
        Ok(())
    }

    fn start(&mut self, plan: RolloutPlan) -> Result<(), String> {
        let id = format!("r{}", self.state.next_number());
        self.try_op(Op::StartRollout(StartRollout { id, plan: Some(plan) }))
    }

    fn steer(&mut self, action: Action) -> Result<(), String> {
        let request = SteerRolloutRequest { id: self.shown().id, action: action.into() };
        self.try_op(Op::SteerRollout(request))
    }

    /// The leader would log nothing more after it.
    fn advance(&mut self, advance: Advance) {
        self.apply(Op::Advance(advance.clone())).unwrap();
        assert!(!self.state.would_advance(&advance, self.time.uptime_us));
    }

    fn look(&mut self) {
        self.advance(Advance::default());
    }

    fn soak(&mut self) {
        self.time.uptime_us += SOAK_US;
        self.look();
    }

    fn run_out_of_time(&mut self, worker: u32) {
        let steps = self.state.rollout("").unwrap().deadlines();
        let overdue = steps.filter(|(step, _)| step.worker == worker).map(|(step, _)| step.serial);
        self.advance(Advance { overdue: overdue.collect(), absent: Vec::new() });
    }

    /// The worker answers what is wanted of it, and then runs `version`.
    fn answer(&mut self, number: u32, version: &str, failure: &str) {
        let mut worker = self.state.records.workers[&number].clone();
        install(worker.info.as_mut().unwrap(), version);
        let upgraded = vec![Upgraded { serial: worker.wanted[0].serial, failure: failure.into() }];
        let refresh = Refresh { worker: worker.name, info: worker.info, upgraded };
        self.try_op(Op::Refresh(refresh)).unwrap();
    }

    fn obey(&mut self, workers: &[u32]) {
        for number in workers {
            let version = self.state.records.workers[number].wanted[0].version.clone();
            self.answer(*number, &version, "");
        }
    }

    /// Every worker does as it is asked, until the rollout has ended.
    fn see_through(&mut self) {
        for _ in 0..20 {
            let asked = self.state.records.workers.iter();
            let asked = asked.filter(|(_, worker)| !worker.wanted.is_empty() && !worker.lost);
            self.obey(&Vec::from_iter(asked.map(|(&number, _)| number)));
            self.soak();
        }
        assert!(self.state.records.rollout_under_way().is_none(), "{}", self.shown().reason);
    }

    fn lose(&mut self, number: u32) {
        self.try_op(Op::Lose(format!("w{number}"))).unwrap();
    }

    fn bring_back(&mut self, number: u32) {
        self.describe(number, |_| {});
        self.look();
    }

    fn change(&mut self, change: Kind) {
        self.try_op(Op::Administer(Change { change: Some(change) })).unwrap();
    }

    fn cordon(&mut self, number: u32, cordoned: bool) {
        self.change(Kind::Cordon(Cordon { worker: format!("w{number}"), cordoned }));
    }

    fn revoke(&mut self, version: &str) {
        self.revoke_as(version, &[], 0);
        self.look();
    }

    fn shown(&self) -> Rollout {
        self.state.rollout("").unwrap().view()
    }

    /// `WORKER:VERSION` for all that is wanted.
    fn asked(&self) -> String {
        let asked = self.state.records.workers.values().flat_map(|worker| {
            worker.wanted.iter().map(|wanted| format!("{}:{}", worker.name, wanted.version))
        });
        Vec::from_iter(asked).join(" ")
    }

    /// The workers that take no work.
    fn out(&self) -> Vec<u32> {
        let numbers = self.state.records.workers.keys().copied();
        numbers.filter(|&number| self.state.room_on(number).is_none()).collect()
    }

    fn stage(&self, number: u32) -> Stage {
        let name = format!("w{number}");
        self.shown().steps.iter().find(|step| step.worker == name).unwrap().state()
    }

    fn current(&self, part: Part) -> &str {
        self.state.records.current.get(&part.into()).map_or("", String::as_str)
    }

    #[track_caller]
    fn assert_is(&self, phase: Phase, reason: &str) {
        let shown = self.shown();
        assert_eq!(shown.state(), phase, "{}", shown.reason);
        assert!(shown.reason.contains(reason), "{}", shown.reason);
    }
}

#[test]
fn a_canary_and_then_each_wave_soaks_before_the_next_and_all_is_audited() {
    for (version, out) in [("k2", vec![]), ("h2", vec![2, 3]), ("v2", vec![2, 3])] {
        let mut fleet = Fleet::rolling(4, version, 2);
        assert_eq!(fleet.asked(), format!("w1:{version}"));
        fleet.obey(&[1]);
        fleet.time.uptime_us += SOAK_US - 1;
        fleet.look();
        fleet.assert_is(Phase::Running, "the canary is soaking");
        fleet.soak();
        assert_eq!((fleet.asked(), fleet.out()), (format!("w2:{version} w3:{version}"), out));
        fleet.obey(&[2]);
        fleet.soak();
        fleet.assert_is(Phase::Running, "waiting for w3 (upgrading)");
        fleet.obey(&[3]);
        fleet.soak();
        fleet.obey(&[4]);
        fleet.assert_is(Phase::Running, "wave 2 is soaking");
        assert_eq!(fleet.current(part_of(version)), "");
        fleet.soak();
        fleet.assert_is(Phase::Done, "");
        assert_eq!((fleet.current(part_of(version)), fleet.out()), (version, vec![]));

        let records = fleet.audit().into_iter().filter(|record| record.id == fleet.shown().id);
        let said = records.map(|record| record.action.replace("rollout-", "") + &record.worker);
        assert_eq!(
            Vec::from_iter(said).join(" ").replace("upgrade-worker", "+"),
            "start-rollout takew1 +w1 wave takew2 takew3 +w2 +w3 wave takew4 +w4 done"
        );
    }
}

#[test]
fn a_pause_lets_those_that_have_begun_finish_and_steering_can_be_repeated() {
    let mut fleet = Fleet::rolling(3, "h2", 1);
    (0..2).for_each(|_| fleet.steer(Action::Pause).unwrap());
    fleet.obey(&[1]);
    (0..2).for_each(|_| fleet.soak());
    fleet.assert_is(Phase::Paused, "");
    assert_eq!((fleet.asked(), fleet.out()), ("".into(), vec![]));
    (0..2).for_each(|_| fleet.steer(Action::Resume).unwrap());
    fleet.see_through();
    assert_eq!(fleet.steer(Action::Resume), Ok(()));
    assert!(fleet.steer(Action::Pause).unwrap_err().contains("has ended"));
    assert!(fleet.steer(Action::Cancel).unwrap_err().contains("has ended"));
    let pauses = fleet.audit().into_iter().filter(|record| record.action == "pause-rollout");
    assert_eq!(Vec::from_iter(pauses.map(|one| one.refusal.is_empty())), [true, true, false]);
}

#[test]
fn a_restore_from_a_backup_halts_it() {
    let mut fleet = Fleet::rolling(2, "h2", 1);
    let (_, effects) = fleet.state.refound(Member::default());
    fleet.carry_out(effects);
    fleet.assert_is(Phase::Halted, "restored from a backup");
}

#[test]
fn a_restore_sends_no_worker_back_to_the_backups_guest_kernel() {
    let mut fleet = Fleet::rolling(2, "k2", 1);
    fleet.see_through();
    let (_, effects) = fleet.state.refound(Member::default());
    fleet.carry_out(effects);
    fleet.describe(1, |info| install(info, "k3"));
    assert_eq!((fleet.asked(), fleet.current(Part::GuestKernel)), ("".into(), ""));
}

#[test]
fn a_host_that_joined_meanwhile_is_named_at_the_end() {
    let mut fleet = Fleet::upgradable(3);
    fleet.describe(3, |info| install(info, "h2"));
    fleet.start(to("h2", 1)).unwrap();
    fleet.describe(3, |info| install(info, "h1"));
    fleet.see_through();
    fleet.assert_is(Phase::Done, "another rollout is needed for w3 (h1)");
}
