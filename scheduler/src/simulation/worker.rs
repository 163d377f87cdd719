//! A worker that keeps the protocol's rules, and whose tasks print their own first argument.

use std::collections::{BTreeMap, VecDeque};

use mayfly_proto::fleet::assignment::Work;
use mayfly_proto::fleet::{Assignment, Attempt, Ended, Hello, Orders, Report};
use mayfly_proto::tls::Caller;
use mayfly_proto::types::{Exit, Isolation, Outcome, Outputs, Payload, Resources, WorkerInfo};
use rand::RngExt;
use tokio::sync::mpsc;

use super::node::Node;
use super::sleepers::{self, SLEEPER};
use super::witness::Witness;
use super::{Sabotage, World};

const HEARTBEAT_MS: u64 = 300;

#[derive(Default)]
struct Held {
    share: Resources,
    ends_at: u64,
    output: String,
    is_sandbox: bool,
    /// Only a VM with egress has anything to tell.
    witness: Option<Witness>,
    ended: Option<Ended>,
}

struct Link {
    node: u64,
    boot: u64,
    term: u64,
    /// Once the leader has the first report: the worker's number, and the session's.
    session: Option<(u32, u64)>,
    sender: Option<mpsc::Sender<Orders>>,
    orders: mpsc::Receiver<Orders>,
    /// Each direction is in order, with the time at which its next message arrives.
    reports: VecDeque<(u64, Report)>,
    listens_at: u64,
    has_hosts: bool,
}

pub struct Worker {
    pub caller: Caller,
    capacity: Resources,
    machine: String,
    incarnation: u64,
    held: BTreeMap<(String, u32), Held>,
    news: Report,
    link: Option<Link>,
    /// Connections that it has dropped, whose last reports are still on their way.
    old_links: Vec<Link>,
    reported_at: u64,
    pub away_until: u64,
}

impl Worker {
    pub fn new(number: u8, world: &mut World) -> Self {
        Self {
            caller: Caller {
                name: format!("worker-{number}").parse().unwrap(),
                public_key: vec![number].into(),
            },
            capacity: Resources {
                cpus: world.rng.random_range(2..8),
                memory_mib: 1 << 20,
                disk_mib: 1 << 20,
            },
            machine: format!("machine-{}", number % 2),
            incarnation: 0,
            held: BTreeMap::new(),
            news: Report::default(),
            link: None,
            old_links: Vec::new(),
            reported_at: 0,
            away_until: 0,
        }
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

    pub fn run(&mut self, world: &mut World, nodes: &mut BTreeMap<u64, Node>) {
        for (key @ (sandbox_id, number), held) in &mut self.held {
            if held.ends_at > world.now || held.ended.is_some() {
                continue;
            }
            let attempt = Attempt { sandbox_id: sandbox_id.clone(), number: *number };
            let has_told =
                |witness: &mut Witness| witness.testify(&self.caller, &attempt, world, nodes);
            if held.witness.as_mut().is_none_or(has_told) {
                let exit = if world.misfortune() {
                    Exit::because(Outcome::InfraError, "")
                } else {
                    Exit::with_code(0)
                };
                let mut ended = held.end(attempt, exit);
                if sandbox_id.starts_with(SLEEPER)
                    && world.is_faulty()
                    && world.rng.random_bool(0.8)
                {
                    ended.paused = Some(sleepers::saved(&self.machine, key));
                    held.ended = Some(ended.clone());
                }
                self.news.ended.push(ended);
            }
        }
        self.old_links.retain_mut(|link| {
            let is_open = link.carry(&self.caller, world, nodes) && !link.reports.is_empty();
            let replica = nodes
                .get_mut(&link.node)
                .filter(|node| !is_open && node.boot == link.boot)
                .and_then(|node| node.replica.as_mut());
            if let Some((replica, (worker, session))) = replica.zip(link.session) {
                replica.lead(|leader, _| leader.disconnect(worker, session));
            }
            is_open
        });
        if self.away_until > world.now {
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
            let ((sender, orders), reports) =
                (mpsc::channel(64), [(world.now + world.delay(), self.hello())].into());
            self.link = Some(Link {
                node,
                boot,
                term,
                session: None,
                sender: Some(sender),
                orders,
                reports,
                listens_at: 0,
                has_hosts: false,
            });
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
            link.has_hosts |= orders.hosts.is_some();
            let policies = orders.assign.iter().map(|one| &one.policy);
            let mut policies =
                policies.chain(orders.police.iter().map(|one| &one.policy)).flatten();
            assert!(
                link.has_hosts || policies.all(|policy| policy.egress.is_none()),
                "egress came before the fleet's hosts"
            );
            self.obey(orders, world);
        } else if link.orders.is_closed() && link.orders.is_empty() {
            self.hang_up();
        }
    }

    fn hello(&mut self) -> Report {
        self.news = Report::default();
        let info = WorkerInfo {
            capacity: Some(self.capacity),
            largest: Some(self.capacity),
            isolation: Isolation::Firecracker.into(),
            templates: vec!["base".into()],
            machine: self.machine.clone(),
            has_egress: true,
            ..WorkerInfo::default()
        };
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
            ..Report::default()
        }
    }

    fn obey(&mut self, orders: Orders, world: &mut World) {
        for attempt in orders.forget {
            if self
                .held
                .remove(&(attempt.sandbox_id, attempt.number))
                .is_some_and(|held| held.ended.is_none())
            {
                world.ledger.milestones.insert("a stale attempt");
            }
        }
        for Assignment { attempt, spec, work, policy, template, saved, .. } in orders.assign {
            assert_eq!(template.is_none(), spec.as_ref().unwrap().template == "base");
            let (attempt, share) = (attempt.unwrap(), spec.unwrap().resources());
            let key = (attempt.sandbox_id.clone(), attempt.number);
            if self.held.contains_key(&key) {
                continue;
            }
            let running = self.held.values().filter(|held| held.ended.is_none());
            if !share.fits_in(running.fold(self.capacity, |room, held| room.less(held.share)))
                || world.misfortune()
            {
                self.news.declined.push(attempt);
                continue;
            }
            assert!(saved.iter().all(|saved| saved.machine == self.machine));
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
            let longest = if world.rng.random_bool(0.1) { 3000 } else { 150 };
            self.held.insert(
                key,
                Held {
                    share,
                    ends_at: world.now + world.rng.random_range(0..longest),
                    output,
                    is_sandbox,
                    witness: policy.and_then(|policy| policy.egress).map(|_| Witness::default()),
                    ended: None,
                },
            );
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

impl Link {
    /// Delivers the reports that are due, and says whether the connection still stands.
    fn carry(&mut self, caller: &Caller, world: &World, nodes: &mut BTreeMap<u64, Node>) -> bool {
        let Some(node) = nodes
            .get_mut(&self.node)
            .filter(|node| node.boot == self.boot && node.replica.is_some())
        else {
            return false;
        };
        let Some(replica) = node.awake(world.now) else { return true };
        while let Some((_, report)) =
            self.reports.pop_front_if(|(arrival, _)| *arrival <= world.now)
        {
            match (self.session, self.sender.take()) {
                (Some((worker, session)), _) => {
                    replica.lead(|leader, state| leader.report(state, worker, session, report));
                }
                (None, Some(sender)) => {
                    self.session = replica
                        .lead(|leader, state| leader.connect(state, caller, report, sender).ok())
                        .flatten();
                }
                (None, None) => return false,
            }
        }
        true
    }
}
