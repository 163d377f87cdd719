//! A worker's testimony about one VM, which it repeats to any replica until it is answered.

use std::collections::BTreeMap;

use mayfly_proto::fleet::{Attempt, Testimony};
use mayfly_proto::tls::Caller;
use mayfly_proto::types::Sighting;
use rand::RngExt;
use rand::seq::IteratorRandom;
use tokio::sync::oneshot::{self, error::TryRecvError};

use super::World;
use super::clients::PATIENCE_MS;
use super::node::Node;
use crate::format::Testify;
use crate::format::command::Op;
use crate::state::Reply;

/// Of each VM that has egress. Their `bytes_out` numbers them.
pub const SIGHTINGS: u64 = 3;

#[derive(Default)]
pub struct Witness {
    heard: u64,
    /// With the time at which it is given up.
    call: Option<(u64, oneshot::Receiver<Reply>)>,
}

impl Witness {
    /// Says whether all has been heard.
    pub fn testify(
        &mut self,
        worker: &Caller,
        attempt: &Attempt,
        world: &mut World,
        nodes: &mut BTreeMap<u64, Node>,
    ) -> bool {
        if let Some((deadline, reply)) = &mut self.call {
            match reply.try_recv() {
                Err(TryRecvError::Empty) if world.now < *deadline => return false,
                Ok(Ok(end)) if !world.misfortune() => self.heard = end.parse().unwrap(),
                _ => {}
            }
            self.call = None;
        }
        if self.heard == SIGHTINGS {
            return true;
        }
        let (start, end) = (self.heard, world.rng.random_range(self.heard + 1..=SIGHTINGS));
        let sightings =
            (start..end).map(|bytes_out| Sighting { bytes_out, ..Sighting::default() }).collect();
        let testimony = Some(Testimony { attempt: Some(attempt.clone()), start, end, sightings });
        let (sender, reply) = oneshot::channel();
        if let Some(replica) = nodes.values_mut().choose(&mut world.rng).unwrap().awake(world.now) {
            let testify = Testify { worker: worker.name.to_string(), testimony };
            replica.propose(String::new(), Op::Testify(testify), sender);
        }
        self.call = Some((world.now + PATIENCE_MS, reply));
        false
    }
}
