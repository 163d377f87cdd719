//! A checkpoint and its files as a stream, for a peer or a backup.

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use mayfly_proto::fleet::{FileSpan, Parcel};
use prost::Message;

use super::{Archive, Listing, check_format};
use crate::format::{self, Checkpoint};
use crate::frame;

const PIECE_BYTES: usize = 1 << 20;

/// `last` is sent at the end, with the checkpoint's digest added.
pub fn pack(
    checkpoint: &Checkpoint,
    read: impl Fn(FileSpan) -> Result<Bytes>,
    last: Parcel,
    mut send: impl FnMut(Parcel) -> Result<()>,
) -> Result<()> {
    send(Parcel { format: format::VERSION, ..Parcel::default() })?;
    let encoded = Bytes::from(checkpoint.encode_to_vec());
    for piece in encoded.chunks(PIECE_BYTES) {
        send(Parcel { checkpoint: encoded.slice_ref(piece), ..Parcel::default() })?;
    }
    for (file, listed) in Listing::decode(checkpoint.records.clone())?.files {
        pack_span(FileSpan { file, start: 0, end: listed.length }, &read, &mut send)?;
    }
    send(Parcel { digest: blake3::hash(&encoded).as_bytes().to_vec().into(), ..last })
}

pub fn pack_span(
    mut span: FileSpan,
    read: impl Fn(FileSpan) -> Result<Bytes>,
    mut send: impl FnMut(Parcel) -> Result<()>,
) -> Result<()> {
    while span.start < span.end {
        let frames = read(span)?;
        let end = span.start + frames.len() as u64;
        send(Parcel { span: Some(FileSpan { end, ..span }), frames, ..Parcel::default() })?;
        span.start = end;
    }
    Ok(())
}

/// Committed bytes are the same on every replica, so writing over any that are there is harmless.
pub fn unpack_span(archive: &Archive, parcel: &Parcel) -> Result<u64> {
    let Some(span) = parcel.span else { return Ok(0) };
    frame::split_all(parcel.frames.clone())?;
    archive.write(span.file, span.start, &parcel.frames)?;
    Ok(parcel.frames.len() as u64)
}

/// Returns the checkpoint and the last parcel, once every file is whole and synced.
pub fn unpack(
    archive: &Archive,
    mut next: impl FnMut() -> Result<Option<Parcel>>,
) -> Result<(Checkpoint, Parcel)> {
    let mut next = || next()?.context("it is cut short");
    check_format(next()?.format)?;
    let (mut encoded, mut received) = (Vec::new(), std::collections::BTreeMap::new());
    let last = loop {
        let parcel = next()?;
        encoded.extend(&parcel.checkpoint);
        if let Some(span) = parcel.span {
            let length: &mut u64 = received.entry(span.file).or_default();
            ensure!(span.start == *length, "a file has a gap");
            *length += unpack_span(archive, &parcel)?;
        }
        if !parcel.digest.is_empty() {
            break parcel;
        }
    };
    ensure!(blake3::hash(&encoded) == *last.digest, "its checksum is wrong");
    let checkpoint = Checkpoint::decode(Bytes::from(encoded))?;
    let files = Listing::decode(checkpoint.records.clone())?.files;
    ensure!(
        files.iter().all(|(file, listed)| *received.get(file).unwrap_or(&0) == listed.length),
        "a file is missing"
    );
    archive.sync()?;
    Ok((checkpoint, last))
}
