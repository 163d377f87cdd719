//! What the worker has been told to run, and how far it has got. It lasts through a reboot.

use std::fs;
use std::io::ErrorKind;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use mayfly_proto::durable;
use mayfly_proto::fleet::{Software, Upgraded, Wanted};
use mayfly_proto::types::{Part, Revocation};
use prost::Message;

use crate::image::{Kernel, Kernels};

#[derive(Clone, Message, PartialEq)]
pub struct Ledger {
    /// One for each part that is wanted.
    #[prost(message, repeated, tag = "1")]
    pub tries: Vec<Try>,
    #[prost(message, repeated, tag = "2")]
    pub revocations: Vec<Revocation>,
    /// The guest kernel that it has switched to, if any.
    #[prost(string, tag = "3")]
    pub kernel: String,
    /// The one before, for a rollback.
    #[prost(string, tag = "4")]
    pub previous: String,
    /// The id of the last boot in which a reboot was asked for. It outlasts the try that asked.
    #[prost(string, tag = "5")]
    pub rebooting: String,
}

#[derive(Clone, Message, PartialEq)]
pub struct Try {
    #[prost(message, required, tag = "1")]
    pub wanted: Wanted,
    /// How many runs of the worker have taken it up.
    #[prost(uint32, tag = "2")]
    pub starts: u32,
    /// The id of the boot in which its install began.
    #[prost(string, tag = "3")]
    pub installed_in: String,
    /// Empty for a success.
    #[prost(string, optional, tag = "4")]
    pub failure: Option<String>,
}

impl Try {
    /// The package may leave the store meanwhile, and a fleet restored from a backup reuses serials.
    fn is_for(&self, wanted: &Wanted) -> bool {
        let own = &self.wanted;
        (own.serial, own.part, &own.version) == (wanted.serial, wanted.part, &wanted.version)
    }
}

impl Ledger {
    pub fn read(path: &Path) -> Result<Self> {
        let read = || match fs::read(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Self::default()),
            bytes => anyhow::Ok(Self::decode(bytes?.as_slice())?),
        };
        read().context("can't read `software` in the worker's folder; delete it to start afresh")
    }

    pub fn write(&self, path: &Path) -> Result<()> {
        durable::replace(path, self.encode_to_vec())
    }

    pub fn take_in(&mut self, Software { wanted, revocations }: Software) {
        let carry_over = |wanted: Wanted| {
            let known = self.find(&wanted).cloned().unwrap_or_default();
            Try { wanted, ..known }
        };
        self.tries = wanted.into_iter().map(carry_over).collect();
        self.revocations = revocations;
    }

    pub fn find(&self, wanted: &Wanted) -> Option<&Try> {
        self.tries.iter().find(|one| one.is_for(wanted))
    }

    /// Does nothing to a try that is no longer wanted.
    pub fn note(&mut self, wanted: &Wanted, change: impl FnOnce(&mut Try)) {
        if let Some(one) = self.tries.iter_mut().find(|one| one.is_for(wanted)) {
            change(one);
        }
    }

    pub fn next(&self) -> Option<&Try> {
        self.tries.iter().find(|one| one.failure.is_none())
    }

    pub fn answers(&self) -> Vec<Upgraded> {
        let answer =
            |one: &Try| Some(Upgraded { serial: one.wanted.serial, failure: one.failure.clone()? });
        self.tries.iter().filter_map(answer).collect()
    }

    /// If its files are lost, the built-in one serves until it has been fetched again.
    pub fn serving_kernel(&mut self, kernels: &Kernels) -> Arc<Kernel> {
        kernels.find(&self.kernel).unwrap_or_else(|error| {
            if !self.kernel.is_empty() {
                tracing::error!("{error}, and goes back to {}", kernels.built_in.version);
                self.tries.retain(|one| one.wanted.part() != Part::GuestKernel);
            }
            Arc::clone(&kernels.built_in)
        })
    }

    pub fn kernels_to_keep(&self) -> [&str; 2] {
        [&self.kernel, &self.previous]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_serial_is_tried_once_through_restarts_and_repeated_orders() {
        let scratch = tempfile::tempdir().unwrap();
        let path = scratch.path().join("software");
        let wanted = |serial| Wanted { serial, version: "1.0".into(), ..Wanted::default() };
        let software = |serial| Software { wanted: vec![wanted(serial)], ..Software::default() };
        let mut ledger = Ledger::read(&path).unwrap();
        ledger.take_in(software(1));
        assert_eq!((ledger.next().unwrap().wanted.serial, ledger.answers()), (1, vec![]));
        ledger.note(&wanted(1), |one| one.failure = Some(String::new()));
        ledger.write(&path).unwrap();

        let mut ledger = Ledger::read(&path).unwrap();
        ledger.take_in(software(1));
        let success = Upgraded { serial: 1, failure: String::new() };
        assert_eq!((ledger.next(), ledger.answers()), (None, vec![success]));
        ledger.take_in(software(2));
        ledger.note(&wanted(1), |one| one.failure = Some("late".into()));
        assert_eq!((ledger.next().unwrap().wanted.serial, ledger.answers()), (2, vec![]));
    }
}
