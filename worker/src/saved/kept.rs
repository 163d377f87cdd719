//! A forked VM that is kept as plain files, for copies that start on the same worker.
//!
//! Each copy remembers where those files differ from what is stored, and stores that part if it is
//! ever saved. So a fork compresses, hashes and sends nothing.

use std::fs::{File, Permissions};
use std::io::{BufWriter, Write};
use std::ops::Range;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use mayfly_proto::types::{Bundle, Saved};
use prost::Message;
use tempfile::NamedTempFile;

use super::{Depot, Packed, Remains, patch};
use crate::snapshot::{Snapshot, sparse};

/// The copies are placed as they are admitted, so they come at once or never.
const KEEPING: Duration = Duration::from_secs(120);

/// Where the files that a VM was restored from differ from what its stored patches make.
#[derive(Clone, Message)]
pub struct Unstored {
    #[prost(message, required, tag = "1")]
    pub memory: Spans,
    #[prost(message, required, tag = "2")]
    pub disk: Spans,
}

/// Parts of a file.
#[derive(Clone, Message)]
pub struct Spans {
    /// The start and the end of each, in order.
    #[prost(uint64, repeated, tag = "1")]
    borders: Vec<u64>,
}

impl Spans {
    pub fn ranges(&self) -> Vec<Range<u64>> {
        self.borders.as_chunks().0.iter().map(|&[start, end]| start..end).collect()
    }

    fn add(&mut self, mut more: Vec<Range<u64>>) {
        more.extend(self.ranges());
        more.sort_by_key(|range| range.start);
        self.borders.clear();
        for Range { start, end } in more {
            match self.borders.last_mut() {
                Some(last) if start <= *last => *last = end.max(*last),
                _ => self.borders.extend([start, end]),
            }
        }
    }
}

/// Its files lose their names with it, and last for as long as a jail has them.
pub struct Kept {
    memory: NamedTempFile,
    state: NamedTempFile,
    disk: NamedTempFile,
    pub commands: NamedTempFile,
    pub unstored: Unstored,
}

impl Kept {
    pub fn snapshot(&self) -> Result<Snapshot> {
        let [memory, state, disk] = [&self.memory, &self.state, &self.disk].map(File::open);
        Ok(Snapshot { memory: memory?, state: state?, disk: disk?, baked: None })
    }
}

impl Depot {
    pub fn draft_copy(&self, of: &File) -> Result<NamedTempFile> {
        let draft = self.cache.draft()?;
        sparse::copy(of, draft.as_file())?;
        // A VMM has a uid of its own. The folder keeps all others out.
        draft.as_file().set_permissions(Permissions::from_mode(0o444))?;
        Ok(draft)
    }

    /// Like [`Self::pack`], but packs only the bases. `memory` is a copy of the old memory.
    pub fn pack_for_copies(
        &self,
        saved: Saved,
        remains: Remains,
        memory: NamedTempFile,
        commands: impl FnOnce(&mut dyn Write) -> Result<()>,
    ) -> Result<(Packed, Kept)> {
        let packed = self.pack_origin(saved, &remains)?;
        let Remains { memory: (written, _), disk: (new, old), state, mut unstored, .. } = remains;
        let (disk, mut pages, mut blocks) = (self.draft_copy(&old)?, Vec::new(), Vec::new());
        sparse::lay(&written, memory.as_file(), |range| pages.push(range))?;
        patch::compare(&new, Some(&old), |offset, data| {
            blocks.push(offset..offset + data.len() as u64);
            disk.as_file().write_all_at(data, offset)
        })?;
        unstored.memory.add(pages);
        unstored.disk.add(blocks);
        let mut archive = BufWriter::new(self.cache.draft()?);
        commands(&mut archive)?;
        let (state, commands) = (self.draft_copy(&state)?, archive.into_inner()?);
        Ok((packed, Kept { memory, state, disk, commands, unstored }))
    }

    /// Until this many copies have started. Returns what they are to start from.
    pub fn keep(self: &Arc<Self>, origin: Saved, kept: Kept, copies: u32) -> Saved {
        let (number, depot) = (rand::random(), Arc::downgrade(self));
        self.kept.lock().insert(number, (Arc::new(kept), copies));
        tokio::spawn(async move {
            tokio::time::sleep(KEEPING).await;
            let _unclaimed = depot.upgrade().and_then(|depot| depot.kept.lock().remove(&number));
        });
        let state = Some(Bundle { bytes: number, ..Bundle::default() });
        Saved { state, commands: None, new_bytes: 0, ..origin }
    }

    pub fn kept(&self, number: u64) -> Result<Arc<Kept>> {
        let kept = self.kept.lock().get(&number).map(|(kept, _)| Arc::clone(kept));
        kept.context("the original's worker failed before the copy had started; fork it again")
    }

    /// One more copy has started.
    pub fn count_copy(&self, number: u64) {
        let mut all = self.kept.lock();
        match all.get_mut(&number) {
            Some((_, left @ 2..)) => *left -= 1,
            _ => drop(all.remove(&number)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spans_merge_where_they_meet() {
        let mut spans = Spans::default();
        spans.add(vec![2..4, 10..20, 30..31]);
        spans.add(vec![0..1, 4..5, 12..14, 18..22, 29..40]);
        assert_eq!(spans.ranges(), [0..1, 2..5, 10..22, 29..40]);
    }
}
