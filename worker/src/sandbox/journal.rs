//! What a restarted worker must know of one sandbox.
//!
//! Each write adds to the record. None is synced: a reboot ends the VMs too, and changes the
//! worker's incarnation, which tells the scheduler so.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use mayfly_proto::fleet::{Assignment, Ended};
use mayfly_proto::types::{Command, Exit};
use prost::Message;

const FILE: &str = "journal";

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
}

/// A sandbox's folder, which also holds its commands' output.
pub struct Journal {
    pub folder: PathBuf,
}

impl Journal {
    pub fn create(&self, first: &Record) -> io::Result<()> {
        fs::create_dir(&self.folder)?;
        File::create_new(self.folder.join(FILE))?.write_all(&first.encode_length_delimited_to_vec())
    }

    pub fn append(&self, addition: &Record) -> io::Result<()> {
        let mut file = File::options().append(true).open(self.folder.join(FILE))?;
        let length = file.metadata()?.len();
        // Half an entry would hide every later one.
        file.write_all(&addition.encode_length_delimited_to_vec())
            .inspect_err(|_| drop(file.set_len(length)))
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
        let journal = Journal { folder: scratch.path().join("one") };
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
}
