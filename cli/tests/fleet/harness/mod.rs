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

use std::io::{self, Write};
use std::path::Path;
use std::process::Command;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use serde_json::Value;
use tempfile::TempDir;

pub use batch::{by_id, lines, scripts};
pub use call::{Call, Finished, Process, binary, mayfly};
pub use clients::{clients_cache, installed, node_for, path_with_binary};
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

/// Repeats `step` on another thread, each time after `pause`, for as long as `work` takes.
pub fn repeat_during<T: Send>(
    pause: Duration,
    mut step: impl FnMut() -> T + Send,
    work: impl FnOnce(),
) -> Vec<T> {
    let (working, done) = mpsc::channel::<()>();
    let repeat = move || {
        let mut results = Vec::new();
        while done.recv_timeout(pause) == Err(RecvTimeoutError::Timeout) {
            results.push(step());
        }
        results
    };
    thread::scope(|scope| {
        // Moved here, so that a panic in `work` drops it before the scope waits.
        let (repeating, working) = (scope.spawn(repeat), working);
        work();
        drop(working);
        repeating.join().unwrap()
    })
}

pub fn skip(what_and_why: &str) {
    // Through the descriptor, since the test runner hides what a passing test prints.
    io::stderr().write_all(format!("SKIPPED {what_and_why}\n").as_bytes()).unwrap();
}

/// Not under /tmp, which is often held in memory.
pub fn folder_on_disk() -> TempDir {
    TempDir::with_prefix_in("mayfly-test-", "/var/tmp").unwrap()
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

/// Has OpenSSL make a key and a server's certificate in `folder`. `options` name both, and their files.
#[track_caller]
pub fn make_certificate(folder: impl AsRef<Path>, options: &str) {
    let words = format!(
        "req -x509 -days 2 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 \
         -addext basicConstraints=CA:FALSE {options}"
    );
    tool(Command::new("openssl").args(words.split_whitespace()).current_dir(folder));
}

fn last_lines(log: &str, count: usize) -> String {
    let lines = Vec::from_iter(log.lines());
    lines[lines.len().saturating_sub(count)..].join("\n")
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
