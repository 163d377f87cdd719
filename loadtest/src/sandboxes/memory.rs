//! What a pooled VM holds that no other process shares.
//!
//! That is Private_Dirty and Private_Clean of its VMM and its keeper. Of the snapshot's memory, only
//! the pages that it has copied count: the rest are the file's, even if no other VM has read them yet.
//!
//! It leaves out what no process maps: the host kernel's own tables, and the untouched part of the
//! jailer's copy of Firecracker.

use std::fs;

use anyhow::{Context, Result};

use crate::dev::Dev;
use crate::process::processes_in;

/// The largest in the pool, in MiB.
pub fn of_idle_vm(dev: &Dev) -> Result<f64> {
    let mut largest = None;
    for jail in dev.jails()? {
        let maps = processes_in(&jail)?.into_iter().map(|pid| format!("/proc/{pid}/smaps"));
        let maps = maps.map(fs::read_to_string).collect::<Result<String, _>>()?;
        largest = largest.max(private_kib(&maps));
    }
    Ok(largest.context("the pool is empty")? as f64 / 1024.0)
}

/// `None` for the spare jail, which has no VM yet.
fn private_kib(maps: &str) -> Option<u64> {
    let (mut is_snapshot, mut has_vm, mut total) = (false, false, 0);
    for line in maps.lines() {
        let mut words = line.split_whitespace();
        let name = words.next().and_then(|word| word.strip_suffix(':'));
        let kib = words.next().and_then(|kib| kib.parse().ok()).unwrap_or(0);
        match (name, is_snapshot) {
            (None, _) => {
                is_snapshot = line.ends_with("/memory") || line.contains("/memfd:snapshot")
            }
            (Some("Anonymous"), true) | (Some("Private_Dirty" | "Private_Clean"), false) => {
                total += kib
            }
            _ => {}
        }
        has_vm |= is_snapshot;
    }
    has_vm.then_some(total)
}
