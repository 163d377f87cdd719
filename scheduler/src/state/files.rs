//! The archive's files, which only grow. The state knows each length, so every replica writes the
//! same bytes to the same place, and replaying the log after a crash writes them again.

use super::{Effects, State};
use crate::format::ArchiveFile;
use crate::frame;

const USUAL_RECORD_BYTES: u64 = 256;
/// How many bytes of a storage quota one byte of the state takes. So the quota bounds memory too.
const COST_OF_MEMORY: u64 = 256;

/// The storage that a record counts as, given its size beyond the usual.
pub(super) fn overhead(record_bytes: usize) -> u64 {
    (USUAL_RECORD_BYTES + record_bytes as u64) * COST_OF_MEMORY
}

impl State {
    /// `record_bytes` is how much of the state, beyond the usual, lasts as long as the file.
    pub(super) fn create_file(&mut self, tenant: &str, record_bytes: usize) -> u64 {
        self.create_file_costing(tenant, overhead(record_bytes))
    }

    pub(super) fn create_file_costing(&mut self, tenant: &str, overhead: u64) -> u64 {
        let number = self.next_number();
        if !tenant.is_empty() {
            self.index.account(tenant).stored_bytes += overhead;
        }
        self.records
            .files
            .insert(number, ArchiveFile { length: 0, tenant: tenant.into(), overhead });
        number
    }

    /// Returns the new frame's offset.
    pub(super) fn append(&mut self, number: u64, payload: &[u8], effects: &mut Effects) -> u64 {
        let file = self.records.files.get_mut(&number).expect("a file outlives its writer");
        let (offset, size) = (file.length, (frame::HEADER + payload.len()) as u64);
        frame::append(&mut effects.writes.entry(number).or_insert((offset, Vec::new())).1, payload);
        file.length += size;
        if !file.tenant.is_empty() {
            self.index.account(&file.tenant).stored_bytes += size;
        }
        offset
    }

    /// It leaves the disk once a checkpoint no longer lists it.
    pub(super) fn delete_file(&mut self, number: u64) {
        if let Some(file) =
            self.records.files.remove(&number).filter(|file| !file.tenant.is_empty())
        {
            self.index.account(&file.tenant).stored_bytes -= file.length + file.overhead;
        }
    }

    pub fn file_length(&self, number: u64) -> u64 {
        self.records.files.get(&number).map_or(0, |file| file.length)
    }
}
