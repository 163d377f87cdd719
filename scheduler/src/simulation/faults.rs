//! What goes wrong.

use std::collections::BTreeMap;

use rand::RngExt;
use rand::seq::IteratorRandom;

use super::World;
use super::node::Node;
use super::worker::Worker;

const YEAR_MS: u64 = 365 * 86_400_000;

pub fn inject(world: &mut World, nodes: &mut BTreeMap<u64, Node>, workers: &mut [Worker]) {
    if !world.is_faulty() {
        return world.cuts.clear();
    }
    if !world.rng.random_bool(0.012) {
        return;
    }
    let longest = if world.rng.random_bool(0.3) { 3000 } else { 300 };
    let until = world.now + world.rng.random_range(0..longest);
    let ids: Vec<_> = nodes.keys().copied().collect();
    // Faults of the leader are the interesting ones.
    let leader =
        nodes.values().find(|node| node.wire.0.borrow().leading.is_some()).map(|node| node.id);
    let victim = leader
        .filter(|_| world.rng.random())
        .unwrap_or(*ids.iter().choose(&mut world.rng).unwrap());
    // In a large fleet, a rack at a time.
    let rack =
        workers.chunks_mut(1 + usize::from(world.fleet) / 100).choose(&mut world.rng).unwrap();
    let node = nodes.get_mut(&victim).unwrap();
    match world.rng.random_range(0..14) {
        0 | 1 => {
            node.crash(world);
            node.idle_until = until;
        }
        2 => nodes.values_mut().for_each(|node| node.crash(world)),
        3 => node.idle_until = node.idle_until.max(until),
        4 => node.clock_error_ms = world.rng.random_range(0..YEAR_MS),
        5 => drop(node.awake(world.now).map(|replica| replica.hand_over())),
        6 => {
            world.cuts = ids.iter().flat_map(|&other| [(victim, other), (other, victim)]).collect()
        }
        7 => {
            let pairs = ids.iter().flat_map(|&from| ids.iter().map(move |&to| (from, to)));
            world.cuts = pairs.filter(|_| world.rng.random_bool(0.3)).collect();
        }
        8 | 9 => world.cuts.clear(),
        fault => {
            for worker in rack {
                match fault {
                    10 | 12 => worker.hang_up(),
                    11 => {}
                    _ => worker.reboot(world),
                }
                if fault != 10 {
                    worker.away_until = until;
                }
            }
        }
    }
}
