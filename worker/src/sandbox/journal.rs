//! What a restarted worker must know of one sandbox.
//!
//! Each write adds to the record. None is synced: a reboot ends the VMs too, and changes the
//! worker's incarnation, which tells the scheduler so.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use mayfly_proto::fleet::{Assignment, Ended};
use mayfly_proto::types::{Command, Evidence, Exit, Offsets, Saved, Sighting};
use parking_lot::Mutex;
use prost::Message;

use crate::saved::Unstored;

const FILE: &str = "journal";
const SHORT_BYTES: u64 = 1 << 20;

#[derive(Clone, Message)]
pub struct Record {
    #[prost(message, tag = "1")]
    pub assignment: Option<Assignment>,
    #[prost(uint64, tag = "2")]
    pub accepted_unix_us: u64,
    /// Written before any user code is sent to the VM.
    #[prost(string, tag = "3")]
    pub jail: String,
    #[prost(bool, tag = "4")]
    pub warm: bool,
    /// A later entry replaces an earlier one.
    #[prost(btree_map = "string, message", tag = "5")]
    pub commands: BTreeMap<String, CommandRecord>,
    #[prost(message, tag = "6")]
    pub ended: Option<Ended>,
    #[prost(bool, tag = "7")]
    pub forgotten: bool,
    /// Commands that the agent has been told to kill.
    #[prost(string, repeated, tag = "8")]
    pub cancelled: Vec<String>,
    /// Commands whose output is being dropped.
    #[prost(string, repeated, tag = "9")]
    pub cut: Vec<String>,
    /// Encoded, so that it replaces the last one, and is not merged with it.
    #[prost(bytes, optional, tag = "10")]
    pub policy: Option<Vec<u8>>,
    #[prost(message, tag = "11")]
    pub evidence: Option<Evidence>,
    /// The VM may have been stopped to be saved, and must be set going again.
    #[prost(bool, optional, tag = "12")]
    pub is_stopped: Option<bool>,
    /// Made before the VM was saved.
    #[prost(message, repeated, tag = "13")]
    pub lookups: Vec<Sighting>,
    /// The guest's, if it was not saved with one.
    #[prost(string, tag = "14")]
    pub kernel: String,
    /// All of it is in the store, and the VM may go.
    #[prost(message, tag = "15")]
    pub paused: Option<Saved>,
    #[prost(bytes, tag = "16")]
    pub authority_key: Vec<u8>,
    /// For a copy that started from what its worker had kept.
    #[prost(message, tag = "17")]
    pub unstored: Option<Unstored>,
    /// Empty from a release that has no rollouts.
    #[prost(string, tag = "20")]
    pub vmm_version: String,
    /// With `paused`: its owner did not ask for that.
    #[prost(bool, tag = "21")]
    pub vacated: bool,
    /// A revocation's deadline is ending it.
    #[prost(bool, tag = "22")]
    pub revoked: bool,
    /// False if the VM was first booted by a release whose agent would ignore `Command.findable`.
    #[prost(bool, tag = "23")]
    pub finds_processes: bool,
    /// By command. A later entry replaces an earlier one.
    #[prost(btree_map = "string, message", tag = "24")]
    pub processes: BTreeMap<String, ProcessRecord>,
}

/// Of a findable command that has started.
#[derive(Clone, Message, PartialEq)]
pub struct ProcessRecord {
    #[prost(uint32, tag = "1")]
    pub pid: u32,
    /// It outlasts the command, so that its end can still be found.
    #[prost(message, tag = "2")]
    pub outline: Option<Command>,
    /// When its last caller left.
    #[prost(message, tag = "3")]
    pub delivered: Option<Offsets>,
}

#[derive(Clone, Message, PartialEq)]
pub struct CommandRecord {
    #[prost(message, tag = "1")]
    pub command: Option<Command>,
    #[prost(uint64, tag = "2")]
    pub accepted_unix_us: u64,
    #[prost(message, tag = "3")]
    pub exit: Option<Exit>,
    #[prost(uint64, tag = "4")]
    pub start_us: u64,
    #[prost(bool, tag = "5")]
    pub released: bool,
    /// The start of the command, which is itself dropped once it has ended.
    #[prost(string, repeated, tag = "6")]
    pub argv: Vec<String>,
}

/// A sandbox's folder, which also holds its commands' output.
pub struct Journal {
    pub folder: PathBuf,
    /// Its length after the last compaction. Held while writing.
    compacted: Mutex<u64>,
}

impl Journal {
    pub fn new(folder: PathBuf) -> Self {
        Self { folder, compacted: Mutex::default() }
    }

    /// Rewrites a journal that has grown long, with only the commands that are still known.
    pub fn compact_if_long(&self, is_known: impl Fn(&str) -> bool) -> io::Result<()> {
        let (mut compacted, path) = (self.compacted.lock(), self.folder.join(FILE));
        if fs::metadata(&path)?.len() < 2 * *compacted + SHORT_BYTES {
            return Ok(());
        }
        let mut record = Self::recover(&self.folder)?;
        record.commands.retain(|id, _| is_known(id));
        record.processes.retain(|id, _| is_known(id));
        for ids in [&mut record.cancelled, &mut record.cut] {
            ids.retain(|id| is_known(id));
        }
        let (bytes, draft) =
            (record.encode_length_delimited_to_vec(), path.with_added_extension("new"));
        fs::write(&draft, &bytes)?;
        *compacted = bytes.len() as u64;
        fs::rename(draft, path)
    }

    pub fn create(&self, first: &Record) -> io::Result<()> {
        fs::create_dir(&self.folder)?;
        File::create_new(self.folder.join(FILE))?.write_all(&first.encode_length_delimited_to_vec())
    }

    pub fn append(&self, addition: &Record) -> io::Result<()> {
        let _writing = self.compacted.lock();
        let mut file = File::options().append(true).open(self.folder.join(FILE))?;
        let length = file.metadata()?.len();
        // Half an entry would hide every later one.
        file.write_all(&addition.encode_length_delimited_to_vec())
            .inspect_err(|_| drop(file.set_len(length)))
    }

    pub fn read(&self) -> io::Result<Record> {
        let _writing = self.compacted.lock();
        Self::recover(&self.folder)
    }

    /// Cuts off a last entry that a crash left unfinished.
    pub fn recover(folder: &Path) -> io::Result<Record> {
        let path = folder.join(FILE);
        let bytes = fs::read(&path)?;
        let (mut record, mut whole) = (Record::default(), 0);
        let mut rest = bytes.as_slice();
        while !rest.is_empty() && record.merge_length_delimited(&mut rest).is_ok() {
            whole = bytes.len() - rest.len();
        }
        File::options().write(true).open(path)?.set_len(whole as u64)?;
        Ok(record)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_torn_entry_hides_neither_earlier_nor_later_ones() {
        let scratch = tempfile::tempdir().unwrap();
        let journal = Journal::new(scratch.path().join("one"));
        journal.create(&Record { accepted_unix_us: 7, ..Record::default() }).unwrap();
        let torn =
            Record { jail: "torn".into(), ..Record::default() }.encode_length_delimited_to_vec();
        let mut file = File::options().append(true).open(journal.folder.join(FILE)).unwrap();
        file.write_all(&torn[..torn.len() - 1]).unwrap();
        assert_eq!(Journal::recover(&journal.folder).unwrap().jail, "");

        journal.append(&Record { forgotten: true, ..Record::default() }).unwrap();
        let record = Journal::recover(&journal.folder).unwrap();
        assert_eq!((record.accepted_unix_us, record.forgotten), (7, true));
    }

    #[test]
    fn compaction_keeps_what_is_known_and_drops_the_rest() {
        let scratch = tempfile::tempdir().unwrap();
        let journal = Journal::new(scratch.path().join("one"));
        journal.create(&Record { jail: "kept".into(), ..Record::default() }).unwrap();
        for (id, size) in [("old", 2 << 20), ("new", 1)] {
            let command = Some(Command { cwd: "x".repeat(size), ..Command::default() });
            let commands =
                [(id.into(), CommandRecord { command, ..CommandRecord::default() })].into();
            journal.append(&Record { commands, ..Record::default() }).unwrap();
        }
        journal.compact_if_long(|id| id == "new").unwrap();
        let record = Journal::recover(&journal.folder).unwrap();
        assert_eq!(
            (&*record.jail, Vec::from_iter(record.commands.into_keys())),
            ("kept", vec!["new".into()])
        );
    }
}
