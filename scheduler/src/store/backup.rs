//! Backup files: a line that names the kind of file, then parcels, each in a frame.

use std::fs;
use std::io::{BufRead, Read, Write};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use mayfly_proto::fleet::{Credentials, FileSpan, Member, Parcel};
use mayfly_proto::id::NodeName;
use prost::Message;
use raft::prelude::EntryType;

use super::{Archive, Store, parcels};
use crate::format::{Checkpoint, Entry};
use crate::frame;
use crate::state::{Effects, State};

const HEADING: &[u8] = b"mayfly backup\n";

pub(crate) fn write(
    checkpoint: &Checkpoint,
    credentials: Credentials,
    read: impl Fn(FileSpan) -> Result<Bytes>,
    mut put: impl FnMut(Vec<u8>) -> Result<()>,
) -> Result<()> {
    put(HEADING.into())?;
    let authority_key = credentials.welcome.unwrap_or_default().authority_key;
    let last = Parcel { authority: credentials.authority, authority_key, ..Parcel::default() };
    parcels::pack(checkpoint, read, last, |parcel| {
        let mut framed = Vec::new();
        frame::append(&mut framed, &parcel.encode_to_vec());
        put(framed)
    })
}

fn carry_out(effects: &Effects, archive: &Archive) -> Result<()> {
    effects
        .writes
        .iter()
        .try_for_each(|(file, (offset, frames))| archive.write(*file, *offset, frames))
}

/// Backs up a scheduler that is stopped, with every entry in its log: it may have helped to commit
/// one without hearing so. Returns the index of the last.
pub fn from_folder(dir: &Path, mut to: impl Write) -> Result<u64> {
    ensure!(super::is_in_use(dir), "{} is not a scheduler's folder", dir.display());
    let _lock = super::lock(dir).context("stop it first, or back up through MAYFLY_URL")?;
    let credentials = Credentials::load(dir)?.context("the scheduler's identity is missing")?;
    let (store, recovered) = Store::open(dir)?;
    let mut checkpoint = recovered.checkpoint;
    ensure!(checkpoint.index > 0, "this scheduler never received the fleet's state");

    // Entries that may yet be overruled must not leave their marks in the real archive.
    let scratch = tempfile::tempdir_in(dir)?;
    let (recent, mut state) =
        (Archive::open(scratch.path())?, State::load(checkpoint.records.clone())?);
    let settled = state.records.files.clone();
    for term in recovered.terms {
        (checkpoint.index, checkpoint.term) = (checkpoint.index + 1, term);
        let entry = store.wal.entry(checkpoint.index)?;
        if entry.entry_type == EntryType::EntryNormal && !entry.data.is_empty() {
            carry_out(&state.apply(Entry::decode(entry.data)?), &recent)?;
        }
    }
    checkpoint.records = state.records.encode_to_vec().into();
    let read =
        |span: FileSpan| match settled.get(&span.file).filter(|file| span.start < file.length) {
            Some(file) => store.archive.frames(FileSpan { end: file.length, ..span }),
            None => recent.frames(span),
        };
    write(&checkpoint, credentials, read, |bytes| Ok(to.write_all(&bytes)?))?;
    Ok(checkpoint.index)
}

/// Fills an empty folder with the only scheduler of the fleet that the backup holds.
pub fn restore(mut from: impl BufRead, dir: &Path, name: &NodeName, address: &str) -> Result<()> {
    let _lock = super::lock(dir)?;
    ensure!(
        fs::read_dir(dir)?.next().is_none(),
        "{} is not empty, and a restore overwrites nothing",
        dir.display()
    );
    let mut heading = Vec::new();
    from.by_ref().take(HEADING.len() as u64).read_to_end(&mut heading)?;
    ensure!(heading == HEADING, "that is not a Mayfly backup");

    let archive = Archive::open(dir)?;
    let next = || {
        let mut header = [0; frame::HEADER];
        if from.read_exact(&mut header).is_err() {
            return Ok(None);
        }
        let mut bytes = header.to_vec();
        from.by_ref().take((frame::size(header) - frame::HEADER) as u64).read_to_end(&mut bytes)?;
        Ok(Some(Parcel::decode(frame::split(&mut bytes.into())?)?))
    };
    let unpacked = parcels::unpack(&archive, next)
        .inspect_err(|_| drop(fs::remove_dir_all(dir.join("archive"))));
    let (checkpoint, last) = unpacked.context("can't read the backup")?;

    let mut state = State::load(checkpoint.records)?;
    let credentials = Credentials::new(last.authority, name)?;
    let founder = Member {
        raft_id: 0,
        name: name.to_string(),
        address: address.into(),
        public_key: credentials.public_key()?,
    };
    let (raft_id, effects) = state.refound(founder);
    carry_out(&effects, &archive)?;
    archive.sync()?;
    crate::server::establish(
        dir,
        credentials,
        last.authority_key,
        raft_id,
        checkpoint.term + 1,
        &state,
    )
}
