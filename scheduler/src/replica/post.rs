//! The leader's line to one worker.

use mayfly_proto::fleet::{Attempt, Orders};
use mayfly_proto::types::Pool;
use prost::Message;
use tokio::sync::mpsc;

/// Of assignments in one message, and as much again of policies.
const ORDERS_BYTES: usize = 8 << 20;

pub(super) struct Session {
    pub id: u64,
    sender: mpsc::Sender<Orders>,
    /// What the worker held when it connected. Until that is reconciled, it gets no orders.
    pub greeting: Option<Vec<Attempt>>,
    pub unsent: Orders,
    /// It has been sent the fleet's hosts, and must hear of every change to them.
    pub has_hosts: bool,
    pub pools: Vec<Pool>,
    pub draining: bool,
    pub rest: u64,
    pub rests_until: u64,
}

#[derive(Default)]
pub(super) struct Post {
    pub session: Option<Session>,
    /// `None` once the worker's loss has been proposed.
    pub heard_at: Option<u64>,
}

impl Session {
    pub fn new(id: u64, sender: mpsc::Sender<Orders>, greeting: Option<Vec<Attempt>>) -> Self {
        let (unsent, pools) = Default::default();
        Self {
            id,
            sender,
            greeting,
            unsent,
            has_hosts: false,
            pools,
            draining: false,
            rest: 0,
            rests_until: 0,
        }
    }
}

impl Post {
    /// A worker that does not keep up loses its session, and is reconciled in the next.
    pub fn flush(&mut self) {
        self.session.take_if(|Session { unsent, sender, .. }| {
            while *unsent != Orders::default() {
                let mut orders = std::mem::take(unsent);
                unsent.assign = overflow(&mut orders.assign);
                if unsent.assign.is_empty() {
                    unsent.police = overflow(&mut orders.police);
                } else {
                    // None may overtake the assignment that it is for.
                    unsent.vacate = std::mem::take(&mut orders.vacate);
                    unsent.stop = std::mem::take(&mut orders.stop);
                    unsent.police = std::mem::take(&mut orders.police);
                }
                if sender.try_send(orders).is_err() {
                    return true;
                }
            }
            false
        });
    }
}

/// Takes off those that must wait for another message.
fn overflow<T: Message>(orders: &mut Vec<T>) -> Vec<T> {
    let mut bytes = 0;
    let first = orders.iter().position(|order| {
        bytes += order.encoded_len();
        bytes > ORDERS_BYTES
    });
    first.map(|first| orders.split_off(first.max(1))).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use mayfly_proto::fleet::assignment::Work;
    use mayfly_proto::fleet::{Assignment, Hosts, Police, Stop};
    use mayfly_proto::limits::MAX_COMMAND_BYTES;
    use mayfly_proto::types::Command;

    use super::*;

    #[test]
    fn large_orders_are_split_and_nothing_overtakes_its_assignment() {
        let work =
            Some(Work::Task(Command { cwd: "x".repeat(MAX_COMMAND_BYTES), ..Command::default() }));
        let (sender, mut receiver) = mpsc::channel(8);
        let mut session = Session::new(0, sender, None);
        session.unsent = Orders {
            assign: vec![Assignment { work, ..Assignment::default() }; 10],
            stop: vec![Stop::default()],
            police: vec![Police::default()],
            vacate: vec![Attempt::default()],
            hosts: Some(Hosts::default()),
            ..Orders::default()
        };
        Post { session: Some(session), heard_at: None }.flush();
        let sent = std::iter::from_fn(|| receiver.try_recv().ok()).map(|orders| {
            let later = orders.stop.len() + orders.police.len() + orders.vacate.len();
            (orders.hosts.is_some(), orders.assign.len(), later)
        });
        assert_eq!(
            Vec::from_iter(sent),
            [(true, 3, 0), (false, 3, 0), (false, 3, 0), (false, 1, 3)]
        );
    }
}
