//! Finds a single that has ended, by its id. The index is in sled, and nothing rests on it being
//! synced: it only ever catches up with the history files.

use std::path::Path;

use anyhow::Result;
use bytes::Bytes;
use mayfly_proto::fleet::FileSpan;
use parking_lot::{Mutex, RwLock};
use prost::Message;

use crate::format::Finished;
use crate::frame;
use crate::state::State;

/// No id is empty.
const MARK: &[u8] = b"";

/// A place in the history.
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

pub struct History {
    db: sled::Db,
    indexed: RwLock<Mark>,
    catching_up: Mutex<()>,
}

impl History {
    pub fn open(dir: &Path) -> Result<Self> {
        let path = dir.join("index");
        let open = || -> Result<Self> {
            let db = sled::Config::new().path(&path).cache_capacity(8 << 20).open()?;
            let indexed = Mark::decode(&*db.get(MARK)?.unwrap_or_default())?;
            Ok(Self { db, indexed: RwLock::new(indexed), catching_up: Mutex::default() })
        };
        open().or_else(|error| {
            tracing::warn!("rebuilding the index of results: {error:#}");
            std::fs::remove_dir_all(&path)?;
            open()
        })
    }

    /// Where the id's record is, and otherwise how many ended singles are known not to have it.
    pub fn find(&self, id: &str, state: &RwLock<State>) -> Result<Result<(u64, u64), u64>> {
        // After a crash, the index may know of more than the state has replayed.
        let checked = self.indexed.read().count.min(state.read().records.singles_ended);
        let place = self.db.get(id)?.map(|place| Mark::decode(&*place)).transpose()?;
        let place = place.filter(|place| place.offset < state.read().file_length(place.file));
        Ok(place.map(|place| (place.file, place.offset)).ok_or(checked))
    }

    pub fn is_behind(&self, state: &State) -> bool {
        self.indexed.read().count < state.records.singles_ended
    }

    /// Indexes all that had ended when it was called.
    pub fn catch_up(
        &self,
        state: &RwLock<State>,
        read: impl Fn(FileSpan) -> Result<Bytes>,
    ) -> Result<()> {
        let _one_at_a_time = self.catching_up.lock();
        let mut mark = *self.indexed.read();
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
                let mut frames = read(FileSpan { file, start: mark.offset, end })?;
                while !frames.is_empty() {
                    let payload = frame::split(&mut frames)?;
                    let next = Mark {
                        file,
                        offset: mark.offset + (frame::HEADER + payload.len()) as u64,
                        count: mark.count + 1,
                    };
                    let id = Finished::decode(payload)?.result.unwrap_or_default().id;
                    self.db.insert(id, Mark { count: 0, ..mark }.encode_to_vec())?;
                    mark = next;
                }
                self.db.insert(MARK, mark.encode_to_vec())?;
                *self.indexed.write() = mark;
            }
        }
        // What is left over expired before it was indexed.
        self.indexed.write().count = mark.count.max(ended);
        Ok(())
    }

    /// Drops the entries of files that are older than `oldest`.
    pub fn purge(&self, oldest: u64) -> Result<()> {
        for entry in self.db.iter() {
            let (id, place) = entry?;
            if id != MARK && Mark::decode(&*place)?.file < oldest {
                // The id may have been used again meanwhile.
                drop(self.db.compare_and_swap(id, Some(place), None::<&[u8]>)?);
            }
        }
        Ok(())
    }
}
