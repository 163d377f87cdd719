//! A worker's connection to a leader.

use std::collections::{BTreeMap, VecDeque};

use mayfly_proto::fleet::{Orders, Report};
use mayfly_proto::tls::Caller;
use tokio::sync::mpsc;

use super::World;
use super::node::Node;
use super::software::Stack;

pub struct Link {
    node: u64,
    boot: u64,
    pub term: u64,
    /// Once the leader has the first report: the worker's number, and the session's.
    session: Option<(u32, u64)>,
    sender: Option<mpsc::Sender<Orders>>,
    pub orders: mpsc::Receiver<Orders>,
    /// Each direction is in order, with the time at which its next message arrives.
    pub reports: VecDeque<(u64, Report)>,
    pub listens_at: u64,
    has_hosts: bool,
    has_software: bool,
}

impl Link {
    pub fn new((term, node, boot): (u64, u64, u64), hello: (u64, Report)) -> Self {
        let (sender, orders) = mpsc::channel(64);
        Self {
            node,
            boot,
            term,
            session: None,
            sender: Some(sender),
            orders,
            reports: [hello].into(),
            listens_at: 0,
            has_hosts: false,
            has_software: false,
        }
    }

    /// For orders that the worker has yet to obey.
    pub fn check(&mut self, orders: &Orders, stack: &Stack) {
        self.has_hosts |= orders.hosts.is_some();
        let policies = orders.assign.iter().map(|one| &one.policy);
        let mut policies = policies.chain(orders.police.iter().map(|one| &one.policy)).flatten();
        assert!(
            self.has_hosts || policies.all(|policy| policy.egress.is_none()),
            "egress came before the fleet's hosts"
        );
        // A session's first orders may repeat what was placed before a revocation.
        let is_first = !self.has_software;
        self.has_software |= orders.software.is_some();
        for assignment in &orders.assign {
            assert!(self.has_software, "work came before the revocations");
            assert!(!stack.is_changing_host(), "work came to a host that is being changed");
            let revocation = stack.revocation(&assignment.kernel).filter(|_| !is_first);
            assert_eq!(revocation, None, "work was placed on a revoked version");
        }
    }

    /// For one that the worker has dropped. Says whether reports are still on their way.
    pub fn linger(
        &mut self,
        caller: &Caller,
        world: &World,
        nodes: &mut BTreeMap<u64, Node>,
    ) -> bool {
        let is_open = self.carry(caller, world, nodes) && !self.reports.is_empty();
        let replica = nodes
            .get_mut(&self.node)
            .filter(|node| !is_open && node.boot == self.boot)
            .and_then(|node| node.replica.as_mut());
        if let Some((replica, (worker, session))) = replica.zip(self.session) {
            replica.lead(|leader, _| leader.disconnect(worker, session));
        }
        is_open
    }

    /// Delivers the reports that are due, and says whether the connection still stands.
    pub fn carry(
        &mut self,
        caller: &Caller,
        world: &World,
        nodes: &mut BTreeMap<u64, Node>,
    ) -> bool {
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
