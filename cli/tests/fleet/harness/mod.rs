//! Local fleets, and calls of the binary against them.

mod batch;
mod call;
mod clients;
mod cluster;
mod fleet;
mod host;
mod image;
mod internet;
mod kernels;
mod lab;
pub mod metal;
mod node;
mod probe;
mod regions;
mod relay;
mod terminal;
mod user;
mod wan;
mod web;

use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use serde_json::Value;

pub use batch::{by_id, lines, scripts};
pub use call::{Call, Finished, Process, binary, mayfly};
pub use clients::{clients_cache, installed, skip};
pub use cluster::Cluster;
pub use fleet::{Fleet, isolation};
pub use host::{Footprint, files_holding, is_alive};
pub use image::{Layer, saved_image, sha256};
pub use internet::{IPV6_HOST, Internet, METADATA, ROUTER, Site, WORKER, as_root, enter_loopback};
pub use kernels::debian_kernels;
pub use lab::Lab;
pub use node::Node;
pub use regions::Regions;
pub use relay::Relay;
pub use terminal::Terminal;
pub use user::{Sandbox, User};
pub use web::{Wire, curl};

/// The only size beside the default, since each size costs a snapshot.
pub const SMALL: &str = "--cpus 2 --memory 256M --disk 64M";

#[track_caller]
pub fn eventually(what: &str, holds: impl FnMut() -> bool) {
    // Long enough to bake a snapshot on a busy machine, which for Firecracker may be emulated too.
    within(Duration::from_secs(if isolation() == "emulated" { 90 } else { 400 }), what, holds);
}

#[track_caller]
pub fn within(deadline: Duration, what: &str, mut holds: impl FnMut() -> bool) {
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

/// Stdout, of another program than Mayfly, which must succeed.
#[track_caller]
pub fn tool(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let [stdout, stderr] =
        [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
    assert!(output.status.success(), "{command:?} failed:\n{stdout}\n{stderr}");
    stdout.into()
}

/// One field of each row, as text.
pub fn column<'a>(rows: impl IntoIterator<Item = &'a Value>, field: &str) -> Vec<String> {
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), Into::into);
    rows.into_iter().map(|row| text(&row[field])).collect()
}

/// The first row that has all the fields of `wanted`.
#[track_caller]
pub fn row(rows: &[Value], wanted: Value) -> &Value {
    let matches = |row: &&Value| {
        wanted.as_object().unwrap().iter().all(|(field, value)| row[field] == *value)
    };
    rows.iter().find(matches).unwrap_or_else(|| panic!("no {wanted} in {:#}", Value::from(rows)))
}

/// One field of each of a result's `denied` or `alerts`, in order and without repeats.
pub fn listed(result: &Value, list: &str, field: &str) -> Vec<String> {
    let mut found = column(result[list].as_array().expect("it is always there"), field);
    found.sort();
    found.dedup();
    found
}
