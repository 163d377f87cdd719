//! A worker that keeps the protocol's rules, and whose tasks print their own first argument.

use std::collections::BTreeMap;

use mayfly_proto::fleet::assignment::Work;
use mayfly_proto::fleet::{Assignment, Attempt, Ended, Hello, Orders, Report};
use mayfly_proto::software::PARTS;
use mayfly_proto::tls::Caller;
use mayfly_proto::types::{Exit, Isolation, Outcome, Outputs, Payload, Resources, WorkerInfo};
use rand::RngExt;

use super::link::Link;
use super::node::Node;
use super::sleepers::{self, SLEEPER};
use super::software::{Event, Stack};
use super::witness::Witness;
use super::{Sabotage, World};
use crate::state::State;

const HEARTBEAT_MS: u64 = 300;

#[derive(Default)]
struct Held {
    share: Resources,
    ends_at: u64,
    output: String,
    is_sandbox: bool,
    kernel: String,
    /// It is to pause, and go on elsewhere.
    is_leaving: bool,
    /// Only a VM with egress has anything to tell.
    witness: Option<Witness>,
    ended: Option<Ended>,
}

pub struct Worker {
    pub caller: Caller,
    capacity: Resources,
    pub stack: Stack,
    incarnation: u64,
    held: BTreeMap<(String, u32), Held>,
    news: Report,
    link: Option<Link>,
    /// Connections that it has dropped, whose last reports are still on their way.
    old_links: Vec<Link>,
    reported_at: u64,
    pub away_until: u64,
    pub is_dead: bool,
    pub is_removed: bool,
}

impl Worker {
    pub fn new(number: u16, world: &mut World) -> Self {
        let cpus = world.rng.random_range(2..8);
        let capacity = Resources { cpus, memory_mib: 1 << 20, disk_mib: 1 << 20 };
        let info = WorkerInfo {
            capacity: Some(capacity),
            largest: Some(capacity),
            isolation: Isolation::Firecracker.into(),
            templates: vec!["base".into()],
            labels: vec![format!("zone={}", number % 3)],
            has_egress: true,
            upgradable: PARTS.map(i32::from).into(),
            ..WorkerInfo::default()
        };
        Self {
            caller: Caller {
                name: format!("worker-{number}").parse().unwrap(),
                public_key: number.to_le_bytes().to_vec().into(),
            },
            capacity,
            stack: Stack::new(info, number % 2),
            incarnation: 0,
            held: BTreeMap::new(),
            news: Report::default(),
            link: None,
            old_links: Vec::new(),
            reported_at: 0,
            away_until: 0,
            is_dead: false,
            is_removed: false,
        }
    }

    pub fn name(&self) -> &str {
        self.caller.name.as_str()
    }

    /// Whether the fleet knows it as it is.
    pub fn is_heard(&self, state: &State) -> bool {
        state.worker_named(self.name()).is_some_and(|known| {
            !known.lost && known.wanted.is_empty() && known.info.as_ref() == Some(&self.stack.info)
        })
    }

    pub fn is_empty(&self) -> bool {
        self.held.is_empty()
    }

    pub fn hang_up(&mut self) {
        self.old_links.extend(self.link.take());
    }

    pub fn reboot(&mut self, world: &World) {
        self.hang_up();
        self.held.clear();
        self.incarnation += u64::from(world.sabotage != Some(Sabotage::WorkersHideTheirReboots));
    }

    pub fn die(&mut self, world: &World) {
        self.reboot(world);
        self.is_dead = true;
    }

    fn run_vms(&mut self, world: &mut World, nodes: &mut BTreeMap<u64, Node>) {
        for (key @ (sandbox_id, number), held) in &mut self.held {
            let revocation = self.stack.revocation(&held.kernel);
            let is_overdue = revocation.is_some_and(|one| one.deadline_unix_ms <= world.now);
            let must_go = is_overdue || held.is_leaving;
            if held.ends_at > world.now && !must_go || held.ended.is_some() {
                continue;
            }
            let attempt = Attempt { sandbox_id: sandbox_id.clone(), number: *number };
            let has_told =
                |witness: &mut Witness| witness.testify(&self.caller, &attempt, world, nodes);
            if !held.witness.as_mut().is_none_or(has_told) {
                continue;
            }
            let (vacated, revoked) = (must_go && held.is_sandbox, is_overdue && !held.is_sandbox);
            let exit = if revoked {
                world.ledger.milestones.insert("a task ended by a revocation");
                Exit::because(Outcome::Cancelled, "revoked")
            } else if world.is_faulty() && self.stack.crashes(&held.kernel) {
                world.ledger.crashed.insert(sandbox_id.clone());
                Exit::because(Outcome::Crashed, "")
            } else if world.misfortune() {
                Exit::because(Outcome::InfraError, "")
            } else {
                Exit::with_code(0)
            };
            world.ledger.sleepers.moved.extend(vacated.then(|| sandbox_id.clone()));
            let pauses = vacated
                || sandbox_id.starts_with(SLEEPER)
                    && world.is_faulty()
                    && world.rng.random_bool(0.8);
            let paused =
                pauses.then(|| sleepers::saved(&self.stack.info.machine, &held.kernel, key));
            let ended = Ended { paused, vacated, revoked, ..held.end(attempt, exit) };
            self.news.ended.push(held.ended.insert(ended).clone());
        }
    }

    fn upgrade(&mut self, world: &mut World) {
        let has_vms = self.held.values().any(|held| held.ended.is_none());
        match self.stack.run(self.caller.name.as_str(), has_vms, world) {
            Some(Event::Answer(answer)) => {
                self.news.info = Some(self.stack.info.clone());
                self.news.upgraded.push(answer);
            }
            Some(Event::Reboot { until }) => {
                self.reboot(world);
                self.away_until = until;
            }
            Some(Event::Death) => self.die(world),
            None => {}
        }
    }

    pub fn run(&mut self, world: &mut World, nodes: &mut BTreeMap<u64, Node>) {
        self.run_vms(world, nodes);
        if !self.is_dead {
            self.upgrade(world);
        }
        self.old_links.retain_mut(|link| link.linger(&self.caller, world, nodes));
        if self.away_until > world.now || self.is_dead {
            return;
        }

        let leaders = nodes.values().filter(|node| node.idle_until <= world.now);
        let newest = leaders
            .filter_map(|node| Some((node.wire.0.borrow().leading?, node.id, node.boot)))
            .max();
        if let Some((term, node, boot)) =
            newest.filter(|&(term, ..)| self.link.as_ref().is_none_or(|link| link.term < term))
        {
            self.hang_up();
            self.link =
                Some(Link::new((term, node, boot), (world.now + world.delay(), self.hello())));
        }
        let Some(link) = &mut self.link else { return };
        if self.news != Report::default() || self.reported_at + HEARTBEAT_MS <= world.now {
            link.reports.push_back((world.now + world.delay(), std::mem::take(&mut self.news)));
            self.reported_at = world.now;
        }
        if !link.carry(&self.caller, world, nodes) {
            return self.hang_up();
        }
        if link.listens_at <= world.now && !link.orders.is_empty() {
            link.listens_at = world.now + world.delay();
            let orders = link.orders.try_recv().unwrap();
            link.check(&orders, &self.stack);
            self.obey(orders, world);
        } else if link.orders.is_closed() && link.orders.is_empty() {
            self.hang_up();
        }
    }

    fn hello(&mut self) -> Report {
        self.news = Report::default();
        let info = self.stack.info.clone();
        let held = self
            .held
            .keys()
            .map(|(id, number)| Attempt { sandbox_id: id.clone(), number: *number })
            .collect();
        let hello =
            Some(Hello { info: Some(info), incarnation: self.incarnation.to_string(), held });
        let live = self.held.iter().filter(|(_, held)| held.is_sandbox && held.ended.is_none());
        Report {
            hello,
            ready: live
                .map(|((id, number), _)| Attempt { sandbox_id: id.clone(), number: *number })
                .collect(),
            ended: self.held.values().filter_map(|held| held.ended.clone()).collect(),
            upgraded: self.stack.answers(),
            ..Report::default()
        }
    }

    fn obey(&mut self, orders: Orders, world: &mut World) {
        orders.software.into_iter().for_each(|software| self.stack.hear(software));
        for attempt in orders.forget {
            if self
                .held
                .remove(&(attempt.sandbox_id, attempt.number))
                .is_some_and(|held| held.ended.is_none())
            {
                world.ledger.milestones.insert("a stale attempt");
            }
        }
        for assignment in orders.assign {
            let Assignment {
                attempt, spec, work, policy, template, saved, reboots, kernel, ..
            } = assignment;
            assert_eq!(template.is_none(), spec.as_ref().unwrap().template == "base");
            let (attempt, share) = (attempt.unwrap(), spec.unwrap().resources());
            let key = (attempt.sandbox_id.clone(), attempt.number);
            if self.held.contains_key(&key) {
                continue;
            }
            let running = self.held.values().filter(|held| held.ended.is_none());
            if !share.fits_in(running.fold(self.capacity, |room, held| room.less(held.share)))
                || self.stack.revocation(&kernel).is_some()
                || world.misfortune()
            {
                self.news.declined.push(attempt);
                continue;
            }
            if let Some(saved) = saved.as_ref().filter(|_| !reboots) {
                assert_eq!((&saved.machine, &saved.kernel), (&self.stack.info.machine, &kernel));
            }
            world.ledger.milestones.extend(reboots.then_some("a boot from a saved disk"));
            match saved {
                Some(_) if world.misfortune() => {
                    let exit = Some(Exit::because(Outcome::InfraError, "it can't be restored"));
                    let ended = Ended {
                        attempt: Some(attempt),
                        exit,
                        nothing_ran: true,
                        ..Ended::default()
                    };
                    self.news.ended.push(ended.clone());
                    self.held.insert(key, Held { ended: Some(ended), ..Held::default() });
                    continue;
                }
                Some(_) => world.ledger.sleepers.note_start(&key),
                None => world.ledger.note_run(&attempt.sandbox_id),
            }
            let is_sandbox = matches!(work, Some(Work::SandboxLifetimeMs(_)));
            let output = match work.unwrap() {
                Work::Task(mut command) => command.argv.remove(0),
                Work::SandboxLifetimeMs(_) => {
                    self.news.ready.push(attempt.clone());
                    attempt.sandbox_id
                }
            };
            let is_long = world.rng.random_bool(if is_sandbox { 0.3 } else { 0.1 });
            let longest = if is_long { 3000 } else { 150 };
            self.held.insert(
                key,
                Held {
                    share,
                    ends_at: world.now + world.rng.random_range(0..longest),
                    output,
                    is_sandbox,
                    kernel,
                    is_leaving: false,
                    witness: policy.and_then(|policy| policy.egress).map(|_| Witness::default()),
                    ended: None,
                },
            );
        }
        for Attempt { sandbox_id, number } in orders.vacate {
            self.held.entry((sandbox_id, number)).and_modify(|held| held.is_leaving = true);
        }
        for stop in orders.stop {
            let attempt = stop.attempt.unwrap();
            if let Some(held) = self
                .held
                .get_mut(&(attempt.sandbox_id.clone(), attempt.number))
                .filter(|held| held.ended.is_none())
            {
                self.news
                    .ended
                    .push(held.end(attempt, Exit::because(Outcome::Cancelled, stop.reason)));
            }
        }
    }
}

impl Held {
    fn end(&mut self, attempt: Attempt, exit: Exit) -> Ended {
        let stdout = Some(Payload { data: self.output.clone().into(), blob: String::new() });
        let outputs = Some(Outputs { stdout, ..Outputs::default() });
        self.ended
            .insert(Ended { attempt: Some(attempt), exit: Some(exit), outputs, ..Ended::default() })
            .clone()
    }
}
