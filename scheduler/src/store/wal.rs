//! The Raft log on disk, in raft-engine.

use std::fs::File;
use std::io::ErrorKind;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result, anyhow, ensure};
use raft::prelude::{Entry, HardState};
use raft_engine::{Command, Config, Engine, Error, LogBatch, MessageExt, ReadableSize};

use crate::format::Checkpoint;
use crate::replica::Persist;

const GROUP: u64 = 1;
const HARD_STATE: &[u8] = b"hard-state";
const SYNC_COUNT: &[u8] = b"sync-count";

struct Entries;

impl MessageExt for Entries {
    type Entry = Entry;

    fn index(entry: &Entry) -> u64 {
        entry.index
    }
}

pub struct Wal {
    engine: Engine,
    /// The engine takes damage in its last file for a torn write, and drops all that follows. This
    /// file counts the syncs apart from it, so that a log that has lost one is refused.
    witness: File,
    syncs: AtomicU64,
}

impl Wal {
    /// Also returns the terms of the entries that follow the checkpoint.
    pub fn open(
        dir: &Path,
        was_used: bool,
        checkpoint: &Checkpoint,
    ) -> Result<(Self, HardState, Vec<u64>)> {
        let witness = File::options()
            .read(true)
            .write(true)
            .create(!was_used)
            .truncate(false)
            .open(dir.join("synced"));
        let witness = witness.context("the file `synced` is missing")?;
        let engine = Engine::open(Config {
            dir: dir.join("raft").to_str().context("the folder's name is not UTF-8")?.into(),
            batch_compression_threshold: ReadableSize(0),
            target_file_size: ReadableSize::mb(32),
            purge_threshold: ReadableSize::gb(1),
            enable_log_recycle: false,
            recovery_threads: 1,
            ..Config::default()
        });
        let engine = match engine {
            Err(error) if is_full_disk(&error) => return Err(explain(error)),
            opened => opened.context("the log is damaged")?,
        };
        let syncs = engine
            .get(GROUP, SYNC_COUNT)
            .and_then(|count| count.try_into().ok())
            .map_or(0, u64::from_le_bytes);
        let mut promised = [0; 8];
        witness.read_at(&mut promised, 0)?;
        let promised = u64::from_le_bytes(promised);
        ensure!(
            syncs >= promised,
            "the log is damaged: it has lost {} writes that were acknowledged",
            promised - syncs
        );

        let wal = Self { engine, witness, syncs: AtomicU64::new(syncs) };
        let hard_state: HardState = wal.engine.get_message(GROUP, HARD_STATE)?.unwrap_or_default();
        let (first, last) =
            (wal.engine.first_index(GROUP), wal.engine.last_index(GROUP).unwrap_or(0));
        let terms = match first {
            Some(first) if first > checkpoint.index + 1 => {
                anyhow::bail!("the checkpoint is missing, or older than the log")
            }
            Some(first)
                if first > checkpoint.index
                    || wal.term(checkpoint.index)? == Some(checkpoint.term) =>
            {
                (checkpoint.index + 1..=last)
                    .map(|index| Ok(wal.entry(index)?.term))
                    .collect::<Result<_>>()?
            }
            // A crash came between storing a leader's snapshot and dropping the log that it replaces.
            _ => {
                let (snapshot, hard_state) = (Some(checkpoint.heading()), hard_state.clone());
                wal.write(vec![Persist {
                    number: 0,
                    snapshot,
                    entries: Vec::new(),
                    hard_state,
                    compacted: 0,
                    messages: Vec::new(),
                }])?;
                Vec::new()
            }
        };
        ensure!(
            hard_state.commit <= checkpoint.index + terms.len() as u64,
            "the checkpoint is missing, or older than the log"
        );
        Ok((wal, hard_state, terms))
    }

    fn term(&self, index: u64) -> Result<Option<u64>> {
        Ok(self.engine.get_entry::<Entries>(GROUP, index)?.map(|entry| entry.term))
    }

    pub fn entry(&self, index: u64) -> Result<Entry> {
        let entry = self.engine.get_entry::<Entries>(GROUP, index).context("the log is damaged")?;
        entry.with_context(|| format!("the log is damaged: it has no entry {index}"))
    }

    pub fn write(&self, writes: Vec<Persist>) -> Result<()> {
        let (mut batch, mut compacted) = (LogBatch::default(), 0);
        for write in writes {
            if write.snapshot.is_some() {
                batch.add_command(GROUP, Command::Clean);
            }
            batch.add_entries::<Entries>(GROUP, &write.entries)?;
            batch.put_message(GROUP, HARD_STATE.into(), &write.hard_state)?;
            compacted = write.compacted;
        }
        let compacts = self.engine.first_index(GROUP).is_some_and(|first| first <= compacted);
        if compacts {
            batch.add_command(GROUP, Command::Compact { index: compacted + 1 });
        }
        let count = (self.syncs.fetch_add(1, Ordering::Relaxed) + 1).to_le_bytes();
        batch.put(GROUP, SYNC_COUNT.into(), count.into())?;
        self.engine.write(&mut batch, true).map_err(explain)?;
        // It needs no sync: a witness that lags only notices less.
        self.witness.write_all_at(&count, 0)?;
        if compacts {
            self.engine.purge_expired_files().map_err(explain)?;
        }
        Ok(())
    }
}

/// The engine has two names for it, by whether it was appending or starting a new file.
fn is_full_disk(error: &Error) -> bool {
    match error {
        Error::Io(cause) => cause.kind() == ErrorKind::StorageFull,
        other => matches!(other, Error::TryAgain(_)),
    }
}

fn explain(error: Error) -> anyhow::Error {
    if is_full_disk(&error) { anyhow!("No space left on device") } else { error.into() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_disk_is_named_as_one_and_nothing_else_is() {
        let io = |kind, text: &str| Error::Io(std::io::Error::new(kind, text));
        for full in [Error::TryAgain("nospace".into()), io(ErrorKind::StorageFull, "nospace")] {
            assert_eq!(explain(full).to_string(), "No space left on device");
        }
        assert!(explain(io(ErrorKind::Other, "pwrite")).to_string().contains("pwrite"));
    }
}
