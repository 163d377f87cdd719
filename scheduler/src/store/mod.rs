//! A scheduler's folder.
//!
//! ```text
//! format       the version of all that follows
//! identity     keys and certificate
//! secrets.key  the keys that seal secrets, which are nowhere else
//! checkpoint   the state at one log index
//! raft/        the Raft log
//! synced       how much of the log has been promised to others
//! archive/     tasks, results, blobs and the audit log; what followed the checkpoint is redone
//! index/       finds ended singles in the archive, and can always be rebuilt from it
//! ```

mod archive;
pub mod backup;
pub(crate) mod bucket;
mod history;
mod keyring;
pub(crate) mod parcels;
mod wal;

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use mayfly_proto::durable;
use parking_lot::Mutex;
use prost::Message;

pub(crate) use self::archive::{Archive, READ_BYTES};
pub(crate) use self::history::History;
pub(crate) use self::keyring::{Keyring, SealingKey};
use self::wal::Wal;
use crate::format::{self, Checkpoint, Records};
use crate::frame;
use crate::replica::{Persist, Recovered};

/// The way out of any damage to one replica.
const REMEDY: &str = "if other schedulers have a quorum, run `mayfly node remove` on this one and join it \
    again with an empty folder; otherwise restore a backup";

/// Makes the folder if it is missing, and keeps other processes out of it.
pub(crate) fn lock(dir: &Path) -> Result<File> {
    let folder = durable::make_private_folder(dir)?;
    ensure!(folder.try_lock().is_ok(), "another scheduler is using {}", dir.display());
    Ok(folder)
}

pub(crate) fn check_format(version: u32) -> Result<()> {
    let ours = format::VERSION;
    ensure!(
        (1..=ours).contains(&version),
        "the data has format {version}, and this release reads format {ours}; use a newer mayfly"
    );
    Ok(())
}

/// From here on, an older release refuses the folder.
pub(crate) fn claim(dir: &Path) -> Result<()> {
    let (path, ours) = (dir.join("format"), format!("{}\n", format::VERSION));
    if fs::read_to_string(&path).is_ok_and(|found| found == ours) {
        return Ok(());
    }
    durable::replace(&path, ours)
}

pub(crate) fn is_in_use(dir: &Path) -> bool {
    dir.join("format").exists()
}

pub(crate) struct Store {
    dir: PathBuf,
    pub wal: Wal,
    pub archive: Archive,
    /// Of the checkpoint on disk.
    checkpoint_index: Mutex<u64>,
}

impl Store {
    pub fn open(dir: &Path) -> Result<(Self, Recovered)> {
        let was_used = is_in_use(dir);
        if was_used {
            let version = fs::read_to_string(dir.join("format"))?.trim().parse();
            check_format(version.with_context(|| format!("{}/format is damaged", dir.display()))?)?;
        }
        let open = || -> Result<_> {
            let checkpoint = read_checkpoint(dir)?;
            let (wal, hard_state, terms) = Wal::open(dir, was_used, &checkpoint)?;
            let checkpoint_index = Mutex::new(checkpoint.index);
            let store =
                Self { dir: dir.into(), wal, archive: Archive::open(dir)?, checkpoint_index };
            Ok((store, Recovered { checkpoint, hard_state, terms }))
        };
        open().map_err(|error| {
            anyhow::anyhow!("can't open the data in {}: {error:#}; {REMEDY}", dir.display())
        })
    }

    pub fn checkpoint(&self) -> Result<Checkpoint> {
        read_checkpoint(&self.dir)
    }

    /// The log may then be compacted up to it, so all that it refers to is synced first.
    pub fn save_checkpoint(&self, checkpoint: &Checkpoint) -> Result<()> {
        let mut stored = self.checkpoint_index.lock();
        if checkpoint.index > *stored {
            self.archive.sync()?;
            write_checkpoint(&self.dir, checkpoint)?;
            *stored = checkpoint.index;
            self.archive.keep_only(&Listing::decode(checkpoint.records.clone())?)?;
        }
        Ok(())
    }

    /// Returns once all of them are synced.
    pub fn persist(&self, writes: Vec<Persist>) -> Result<()> {
        if let Some(snapshot) = writes.iter().rev().find_map(|write| write.snapshot.as_ref()) {
            self.save_checkpoint(snapshot)?;
        }
        self.wal.write(writes).context("can't write to the log")
    }
}

/// The part of [`Records`] that lists the archive, which is far quicker to decode than the whole.
#[derive(Message)]
pub(crate) struct Listing {
    #[prost(uint64, tag = "3")]
    pub counter: u64,
    #[prost(btree_map = "uint64, message", tag = "15")]
    pub files: std::collections::BTreeMap<u64, format::ArchiveFile>,
}

fn read_checkpoint(dir: &Path) -> Result<Checkpoint> {
    match fs::read(dir.join("checkpoint")) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Checkpoint::default()),
        bytes => Ok(Checkpoint::decode(
            frame::split(&mut bytes?.into()).context("the checkpoint is damaged")?,
        )?),
    }
}

fn write_checkpoint(dir: &Path, checkpoint: &Checkpoint) -> Result<()> {
    let mut file = Vec::new();
    frame::append(&mut file, &checkpoint.encode_to_vec());
    durable::replace(&dir.join("checkpoint"), file)
}

/// Starts a Raft group of one. Its log begins after a checkpoint, so every later member is brought
/// in by a snapshot.
pub(crate) fn found(dir: &Path, raft_id: u64, term: u64, records: &Records) -> Result<()> {
    let records = records.encode_to_vec().into();
    write_checkpoint(
        dir,
        &Checkpoint { index: 1, term, voters: vec![raft_id], learners: Vec::new(), records },
    )
}
