//! Finds a single that has ended, by its id. The index is in sled, and nothing rests on it being
//! synced: it only ever catches up with the history files.
//!
//! An insert into sled costs as much as the rest of a task, so ids share buckets. A bucket's key is
//! the start of the id, which is usually its time, and one byte of its hash. What a full bucket can't
//! take goes to one with a byte more. Buckets that have changed stay in memory for a while, so that
//! each is stored only once or twice.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::path::Path;

use anyhow::Result;
use bytes::Bytes;
use mayfly_proto::fleet::FileSpan;
use mayfly_proto::id::STAMP_LEN;
use parking_lot::{Mutex, RwLock};
use prost::Message;
use sled::IVec;

use crate::frame;
use crate::state::{State, short_hash};

/// No bucket's key is empty.
const MARK: &[u8] = b"";
const BUCKET_SLOTS: usize = 256;
/// These bound the memory for changes, and what a restart must index again.
const MAX_UNSTORED_BUCKETS: usize = 2048;
const MAX_UNSTORED_IDS: u64 = 1 << 16;

/// An id's hash, and the file and offset of its record.
type Slot = [[u8; 8]; 3];

type Buckets = HashMap<IVec, Vec<u8>>;

/// How far the index has come.
#[derive(Clone, Copy, Message)]
struct Mark {
    #[prost(uint64, tag = "1")]
    file: u64,
    #[prost(uint64, tag = "2")]
    offset: u64,
    /// How many singles ended before it.
    #[prost(uint64, tag = "3")]
    count: u64,
}

/// The part of a `Finished` that is indexed.
#[derive(Message)]
struct Record {
    #[prost(message, tag = "7")]
    result: Option<Named>,
}

#[derive(Message)]
struct Named {
    #[prost(bytes = "bytes", tag = "1")]
    id: Bytes,
}

pub struct History {
    db: sled::Db,
    indexed: Mutex<Mark>,
    unstored: RwLock<Buckets>,
    /// The count of the mark that is stored. Whoever catches up holds it.
    stored: Mutex<u64>,
}

/// The keys of the buckets that may hold an id, in the order in which they fill.
fn keys(id: &[u8], hash: [u8; 8]) -> impl Iterator<Item = IVec> {
    let (start, mut longest) = (id.len().min(1 + STAMP_LEN), [0; 1 + STAMP_LEN + 8]);
    longest[..start].copy_from_slice(&id[..start]);
    longest[start..][..hash.len()].copy_from_slice(&hash);
    (1..=hash.len()).map(move |depth| longest[..start + depth].into())
}

fn slots(bucket: &[u8]) -> &[Slot] {
    bucket.as_chunks().0.as_chunks().0
}

impl History {
    pub fn open(dir: &Path) -> Result<Self> {
        let path = dir.join("index");
        let open = || -> Result<Self> {
            let db = sled::Config::new().path(&path).cache_capacity(16 << 20).open()?;
            let indexed = Mark::decode(&*db.get(MARK)?.unwrap_or_default())?;
            let stored = Mutex::new(indexed.count);
            Ok(Self { db, indexed: Mutex::new(indexed), unstored: RwLock::default(), stored })
        };
        open().or_else(|error| {
            tracing::warn!("rebuilding the index of results: {error:#}");
            std::fs::remove_dir_all(&path)?;
            open()
        })
    }

    fn mark(&self) -> Mark {
        *self.indexed.lock()
    }

    /// Where the id's record is, and otherwise how many ended singles are known not to have it.
    pub fn find(&self, id: &str, state: &RwLock<State>) -> Result<Result<(u64, u64), u64>> {
        // After a crash, the index may know of more than the state has replayed.
        let checked = self.mark().count.min(state.read().records.singles_ended);
        let hash = short_hash(id).to_le_bytes();
        for key in keys(id.as_bytes(), hash) {
            let search = |bucket: &[u8]| {
                let matches = slots(bucket).iter().filter(|[known, ..]| *known == hash);
                (Vec::from_iter(matches.copied()), slots(bucket).len())
            };
            let changed = self.unstored.read().get(&key).map(|bucket| search(bucket));
            let (matches, filled) = match changed {
                Some(found) => found,
                None => search(&self.db.get(key)?.unwrap_or_default()),
            };
            let mut places = matches
                .into_iter()
                .map(|[_, file, offset]| (u64::from_le_bytes(file), u64::from_le_bytes(offset)));
            if let Some(place) =
                places.find(|&(file, offset)| offset < state.read().file_length(file))
            {
                return Ok(Ok(place));
            }
            if filled < BUCKET_SLOTS {
                break;
            }
        }
        Ok(Err(checked))
    }

    pub fn is_behind(&self, state: &State) -> bool {
        self.mark().count < state.records.singles_ended
    }

    /// Indexes all that had ended when it was called.
    pub fn catch_up(
        &self,
        state: &RwLock<State>,
        read: impl Fn(FileSpan) -> Result<Bytes>,
    ) -> Result<()> {
        let mut stored = self.stored.lock();
        let mut mark = self.mark();
        let (segments, ended): (Vec<_>, _) = {
            let state = state.read();
            let segments = state
                .records
                .history
                .iter()
                .map(|one| (one.file, one.first, state.file_length(one.file)));
            (segments.collect(), state.records.singles_ended)
        };
        for (file, first, end) in segments {
            if file > mark.file {
                mark = Mark { file, offset: 0, count: first };
            }
            while file == mark.file && mark.offset < end {
                let (mut frames, mut records) =
                    (read(FileSpan { file, start: mark.offset, end })?, Vec::new());
                while !frames.is_empty() {
                    let payload = frame::split(&mut frames)?;
                    let size = (frame::HEADER + payload.len()) as u64;
                    let id = Record::decode(payload)?.result.unwrap_or_default().id;
                    records.push((short_hash(&id), id, mark));
                    (mark.offset, mark.count) = (mark.offset + size, mark.count + 1);
                }
                let mut unstored = self.unstored.write();
                for (hash, id, place) in &records {
                    self.add(&mut unstored, id, hash.to_le_bytes(), place)?;
                }
                let is_due = unstored.len() >= MAX_UNSTORED_BUCKETS
                    || mark.count >= *stored + MAX_UNSTORED_IDS;
                drop(unstored);
                *self.indexed.lock() = mark;
                if is_due {
                    self.store(mark)?;
                    *stored = mark.count;
                }
            }
        }
        // What is left over expired before it was indexed.
        self.indexed.lock().count = mark.count.max(ended);
        Ok(())
    }

    /// The mark goes last, so that it is never ahead of the buckets after a crash.
    fn store(&self, mark: Mark) -> Result<()> {
        for (key, bucket) in &*self.unstored.read() {
            self.db.insert(key, bucket.as_slice())?;
        }
        self.db.insert(MARK, mark.encode_to_vec())?;
        self.unstored.write().clear();
        Ok(())
    }

    fn add(&self, changed: &mut Buckets, id: &[u8], hash: [u8; 8], place: &Mark) -> Result<()> {
        for key in keys(id, hash) {
            let bucket = match changed.entry(key) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(unknown) => {
                    let stored = self.db.get(unknown.key())?.unwrap_or_default();
                    unknown.insert(stored.to_vec())
                }
            };
            if slots(bucket).len() < BUCKET_SLOTS {
                bucket.extend(
                    [hash, place.file.to_le_bytes(), place.offset.to_le_bytes()].as_flattened(),
                );
                break;
            }
        }
        Ok(())
    }

    /// Drops buckets that point only into files older than `oldest`. A full one leads to others.
    pub fn purge(&self, oldest: u64) -> Result<()> {
        for entry in self.db.iter() {
            let (key, bucket) = entry?;
            let has_expired =
                slots(&bucket).iter().all(|&[_, file, _]| u64::from_le_bytes(file) < oldest);
            if key != MARK && has_expired && slots(&bucket).len() < BUCKET_SLOTS {
                let _changed_meanwhile =
                    self.db.compare_and_swap(key, Some(bucket), None::<&[u8]>)?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use mayfly_proto::types::RunResult;

    use super::*;
    use crate::format::{ArchiveFile, Finished, Segment};

    #[test]
    fn every_id_is_found_even_when_all_share_one_stamp() {
        let (ids, mut file, mut offsets) =
            (Vec::from_iter((0..80_000).map(|n| format!("s000000{n}"))), Vec::new(), Vec::new());
        for id in &ids {
            offsets.push(file.len() as u64);
            let finished = Finished {
                result: Some(RunResult { id: id.clone(), ..RunResult::default() }),
                ..Finished::default()
            };
            frame::append(&mut file, &finished.encode_to_vec());
        }
        let mut state = State::default();
        state.records.singles_ended = ids.len() as u64;
        state.records.history.push(Segment { file: 7, ..Segment::default() });
        state
            .records
            .files
            .insert(7, ArchiveFile { length: file.len() as u64, ..ArchiveFile::default() });
        let (dir, state) = (tempfile::tempdir().unwrap(), RwLock::new(state));
        let history = History::open(dir.path()).unwrap();
        assert_eq!(history.find(&ids[0], &state).unwrap(), Err(0));

        // The first read is stored, and the second stays in memory.
        let (file, middle) = (Bytes::from(file), usize::try_from(offsets[79_000]).unwrap());
        let read = |span: FileSpan| {
            Ok(if span.start == 0 { file.slice(..middle) } else { file.slice(middle..) })
        };
        history.catch_up(&state, read).unwrap();
        assert_eq!(*history.stored.lock(), 79_000);
        history.purge(7).unwrap();
        for (id, offset) in ids.iter().zip(offsets) {
            assert_eq!(history.find(id, &state).unwrap(), Ok((7, offset)));
        }
        assert_eq!(history.find("s000000never", &state).unwrap(), Err(80_000));
        state.write().records.files.clear();
        assert_eq!(history.find(&ids[0], &state).unwrap(), Err(80_000));
    }
}
