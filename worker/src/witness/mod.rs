//! What one VM has been seen to do, and what that sets off.
//!
//! ```text
//! sighting ─► a file beside the sandbox's journal ─► testimony ─► the audit log
//!     ├─► the denials and alerts in a result
//!     └─► the tenant's reaction, which may halt the VM
//! ```

mod testimony;

use std::collections::{HashMap, HashSet, VecDeque};
use std::fs::File;
use std::io::{self, Write};
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};

use mayfly_proto::limits::MAX_LISTED;
use mayfly_proto::types::sighting::Kind;
use mayfly_proto::types::{Alert, Denial, Exit, Outcome, Reaction, Reactions, Sighting, Tripwire};
use mayfly_proto::unix_ms;
use parking_lot::Mutex;
use prost::Message;
use tokio::sync::watch;

/// Each tripwire has a share of its own, so that a flood of one hides no other.
const MAX_RECORDED_PER_TRIPWIRE: usize = 2000;
const ALERTS_LISTED_PER_TRIPWIRE: usize = MAX_LISTED / 8;
const MAX_TEXT_BYTES: usize = 300;

/// Why a VM must end. Anything stronger than `Record` overrules the end of its command.
#[derive(Clone)]
pub struct Halt {
    pub exit: Exit,
    pub reaction: Reaction,
    pub is_automatic: bool,
}

pub struct Witness {
    path: PathBuf,
    state: Mutex<State>,
    /// The length of the file.
    written: watch::Sender<u64>,
    /// How much of it the schedulers have.
    heard: Mutex<u64>,
    pub halt: watch::Sender<Option<Halt>>,
}

#[derive(Default)]
struct State {
    file: Option<File>,
    reactions: Reactions,
    /// Denials and alerts so far, by tripwire.
    counts: HashMap<i32, usize>,
    known_alerts: HashSet<Alert>,
    /// Counts denials and alerts. The two lists hold the latest, each with its number.
    clock: u64,
    denied: VecDeque<(u64, Denial)>,
    alerts: VecDeque<(u64, Alert)>,
    fleet_fault: Option<String>,
}

fn shorten(text: &str) -> String {
    text[..text.floor_char_boundary(MAX_TEXT_BYTES)].into()
}

impl Witness {
    pub fn new(folder: &Path) -> Self {
        let (state, written, heard, halt) = Default::default();
        Self { path: folder.join("sightings"), state, written, heard, halt }
    }

    /// Reads what an earlier run of the worker wrote, and cuts off an entry that it left unfinished.
    pub fn recover(&self, mut recall: impl FnMut(&Sighting)) {
        let mut whole = 0;
        while let Ok((sightings, end)) = testimony::read(&self.path, whole)
            && end > whole
        {
            for sighting in sightings {
                self.take_in(&mut self.state.lock(), &sighting);
                recall(&sighting);
            }
            whole = end;
        }
        let _nothing_was_seen =
            File::options().write(true).open(&self.path).and_then(|file| file.set_len(whole));
        self.written.send_replace(whole);
    }

    pub fn react_with(&self, reactions: Reactions) {
        self.state.lock().reactions = reactions;
    }

    /// The first halt stands, unless a stronger one follows.
    pub fn stop(&self, halt: Halt) {
        self.halt.send_if_modified(|standing| {
            let is_stronger =
                standing.as_ref().is_none_or(|standing| halt.reaction > standing.reaction);
            if is_stronger {
                *standing = Some(halt);
            }
            is_stronger
        });
    }

    /// The fleet has let the VM down, so a failure may not be the code's.
    pub fn blame_fleet(&self, reason: &str) {
        self.state.lock().fleet_fault.get_or_insert_with(|| reason.into());
    }

    pub fn fleet_fault(&self) -> Option<String> {
        self.state.lock().fleet_fault.clone()
    }

    pub fn deny(
        &self,
        kind: Kind,
        target: &str,
        address: Option<Ipv4Addr>,
        tripwire: Tripwire,
        reason: &str,
    ) {
        let (target, detail) = (shorten(target), shorten(reason));
        self.note(Sighting {
            kind: kind.into(),
            target,
            addresses: Vec::from_iter(address.map(|address| address.to_string())),
            denied: true,
            detail,
            tripwire: tripwire.into(),
            ..Sighting::default()
        });
    }

    pub fn alert(&self, tripwire: Tripwire, detail: &str) {
        self.note(Sighting {
            kind: Kind::Alert.into(),
            target: shorten(detail),
            tripwire: tripwire.into(),
            ..Sighting::default()
        });
    }

    /// A guest can only incriminate itself.
    pub fn hear_from_guest(&self, alert: &Alert) {
        if alert.tripwire().is_in_guest() {
            self.alert(alert.tripwire(), &alert.detail);
        }
    }

    /// Says whether it could be written down. If not, the VM is halted.
    pub fn note(&self, mut sighting: Sighting) -> bool {
        crate::metrics::count_sighting(&sighting);
        let mut state = self.state.lock();
        (sighting.unix_ms, sighting.count) = (unix_ms(), 1);
        sighting.set_reaction(state.reactions.to(sighting.tripwire().severity()));
        // What halts the VM is always on record.
        let halts = sighting.reaction()
            > self.halt.borrow().as_ref().map_or(Reaction::Record, |halt| halt.reaction);
        match self.take_in(&mut state, &sighting) {
            _ if halts => {}
            Some(count) if count <= MAX_RECORDED_PER_TRIPWIRE => {}
            Some(count) if count == MAX_RECORDED_PER_TRIPWIRE + 1 => {
                sighting.set_kind(Kind::Overflow)
            }
            _ => return true,
        }
        let written = self.append(&mut state, &sighting.encode_length_delimited_to_vec());
        let fail = |error: &io::Error| {
            let exit = Exit::because(
                Outcome::InfraError,
                format!("the worker can't keep its record of the VM: {error}"),
            );
            self.stop(Halt { exit, reaction: Reaction::Kill, is_automatic: true });
        };
        written.inspect_err(fail).is_ok()
    }

    fn append(&self, state: &mut State, entry: &[u8]) -> io::Result<()> {
        let file = match &mut state.file {
            Some(file) => file,
            none => none.insert(File::options().create(true).append(true).open(&self.path)?),
        };
        // Half an entry would hide every later one.
        file.write_all(entry).inspect_err(|_| drop(file.set_len(*self.written.borrow())))?;
        self.written.send_modify(|length| *length += entry.len() as u64);
        Ok(())
    }

    /// Returns how many of its tripwire there have been, or nothing for an alert that is no news.
    fn take_in(&self, state: &mut State, sighting: &Sighting) -> Option<usize> {
        let (tripwire, target) = (sighting.tripwire(), &sighting.target);
        if !sighting.denied && tripwire == Tripwire::None {
            return Some(0);
        }
        state.clock += 1;
        if sighting.denied {
            let denial = Denial { target: target.clone(), reason: sighting.detail.clone() };
            state.denied.retain(|(_, known)| *known != denial);
            state.denied.push_front((state.clock, denial));
            state.denied.truncate(MAX_LISTED);
        }
        let alert = Alert { tripwire: tripwire.into(), detail: target.clone() };
        if let Some(name) = tripwire.name() {
            let mut room = ALERTS_LISTED_PER_TRIPWIRE - 1;
            state.alerts.retain(|(_, known)| {
                known.tripwire != alert.tripwire
                    || *known != alert && room.checked_sub(1).map(|left| room = left).is_some()
            });
            state.alerts.push_front((state.clock, alert.clone()));
            if let reaction @ (Reaction::Kill | Reaction::Quarantine) = sighting.reaction() {
                let done = if reaction == Reaction::Kill { "killed" } else { "quarantined" };
                let exit = Exit::because(
                    Outcome::Cancelled,
                    format!("{done} by the tripwire {name}: {target}"),
                );
                self.stop(Halt { exit, reaction, is_automatic: true });
            }
        }
        let count = state.counts.entry(tripwire.into()).or_default();
        let is_news = sighting.denied
            || *count > MAX_RECORDED_PER_TRIPWIRE
            || state.known_alerts.insert(alert);
        *count += usize::from(is_news);
        is_news.then_some(*count)
    }

    /// For [`Self::report_since`].
    pub fn now(&self) -> u64 {
        self.state.lock().clock
    }

    pub fn report_since(&self, then: u64, exit: &mut Exit) {
        fn since<T: Clone>(list: &VecDeque<(u64, T)>, then: u64) -> Vec<T> {
            list.iter().rev().filter(|(at, _)| *at > then).map(|(_, item)| item.clone()).collect()
        }
        let state = self.state.lock();
        (exit.denied, exit.alerts) = (since(&state.denied, then), since(&state.alerts, then));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn recorded(folder: &Path) -> (Witness, Vec<Sighting>) {
        let (witness, mut all) = (Witness::new(folder), Vec::new());
        witness.recover(|sighting| all.push(sighting.clone()));
        (witness, all)
    }

    #[test]
    fn a_flood_of_denials_is_bounded_and_hides_nothing_worse() {
        let folder = tempfile::tempdir().unwrap();
        let witness = Witness::new(folder.path());
        witness.alert(Tripwire::RuntimeSocket, "/run/docker.sock");
        for number in 0..3 * MAX_RECORDED_PER_TRIPWIRE {
            witness.deny(
                Kind::Lookup,
                &format!("{number}.example"),
                None,
                Tripwire::Outbound,
                "no",
            );
        }
        witness.alert(Tripwire::RuntimeSocket, "/run/docker.sock");
        witness.deny(Kind::Connection, "10.0.0.1:22", None, Tripwire::ClosedAddress, "no");
        let (_, all) = recorded(folder.path());
        let last = Vec::from_iter(
            all[MAX_RECORDED_PER_TRIPWIRE + 1..].iter().map(|one| (one.kind(), one.tripwire())),
        );
        assert_eq!(
            last,
            [(Kind::Overflow, Tripwire::Outbound), (Kind::Connection, Tripwire::ClosedAddress)]
        );
        let mut exit = Exit::default();
        witness.report_since(0, &mut exit);
        assert_eq!(
            (exit.denied.len(), exit.alerts.len()),
            (MAX_LISTED, ALERTS_LISTED_PER_TRIPWIRE + 2)
        );
    }

    #[test]
    fn a_reaction_outlives_the_worker_and_a_torn_entry_does_not() {
        let folder = tempfile::tempdir().unwrap();
        let witness = Witness::new(folder.path());
        witness.react_with(Reactions {
            medium: Some(Reaction::Quarantine.into()),
            ..Reactions::default()
        });
        witness.deny(Kind::Lookup, "a.example", None, Tripwire::Outbound, "no");
        assert!(witness.halt.borrow().is_none());
        witness.alert(Tripwire::HostMount, "/host");
        File::options().append(true).open(&witness.path).unwrap().write_all(&[40, 1]).unwrap();
        let (witness, all) = recorded(folder.path());
        assert_eq!(
            (all.len(), witness.halt.borrow().as_ref().unwrap().reaction),
            (2, Reaction::Quarantine)
        );
        witness.alert(Tripwire::Syscall, "bpf");
        assert_eq!(recorded(folder.path()).1.len(), 3);
    }

    #[test]
    fn a_mangled_alert_is_kept_short_and_is_of_a_kind_that_a_guest_can_see() {
        let samples =
            [(Tripwire::HostMount, 2), (Tripwire::Syscall, 200), (Tripwire::VmmSeccomp, 2)]
                .map(|(tripwire, count)| Alert {
                    tripwire: tripwire.into(),
                    detail: "é".repeat(count),
                })
                .map(|alert| alert.encode_to_vec());
        let folder = tempfile::tempdir().unwrap();
        let witness = Witness::new(folder.path());
        let is_fit =
            |tripwire: Tripwire, text: &str| tripwire.is_in_guest() && text.len() <= MAX_TEXT_BYTES;
        mayfly_fuzz::fuzz(5000, &samples, |bytes| {
            let Ok(alert) = Alert::decode(bytes) else { return };
            witness.hear_from_guest(&alert);
            let mut exit = Exit::default();
            witness.report_since(0, &mut exit);
            assert!((1..=MAX_LISTED).contains(&exit.alerts.len()) && exit.denied.is_empty());
            assert!(exit.alerts.iter().all(|alert| is_fit(alert.tripwire(), &alert.detail)));
        });
        let (_, all) = recorded(folder.path());
        assert!(all.len() >= 2 && all.iter().all(|one| is_fit(one.tripwire(), &one.target)));
        assert!(witness.halt.borrow().is_none() && witness.fleet_fault().is_none());
    }
}
