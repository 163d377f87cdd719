//! Local fleets, and calls of the binary against them.

mod batch;
mod call;
mod cluster;
mod fleet;
mod host;
mod node;

use std::thread::sleep;
use std::time::{Duration, Instant};

pub use batch::{by_id, lines, scripts};
pub use call::{Call, Process, mayfly};
pub use cluster::{Cluster, User};
pub use fleet::{Fleet, isolation};
pub use host::{Footprint, is_alive};
pub use node::Node;

/// The only size beside the default, since each size costs a snapshot.
pub const SMALL: &str = "--cpus 2 --memory 256M --disk 64M";

#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    // Long enough to bake a snapshot on a busy machine, which for Firecracker may be emulated too.
    let deadline = Duration::from_secs(if isolation() == "emulated" { 90 } else { 400 });
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < deadline, "gave up waiting until {what}");
        sleep((start.elapsed() / 10).clamp(Duration::from_millis(5), Duration::from_millis(500)));
    }
}

/// Bytes of every value, in an order that shows a lost, doubled or swapped chunk.
pub fn noise(len: usize) -> Vec<u8> {
    let step = |state: &u64| Some(state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1));
    std::iter::successors(Some(1), step).map(|state| state.to_be_bytes()[0]).take(len).collect()
}
