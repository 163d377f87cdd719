//! The inputs that are too large to ride with their tasks. Each is kept, and sent, once.

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufWriter, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use futures_util::{TryStreamExt, stream};
use mayfly_client::Client;
use mayfly_proto::limits::{MAX_BLOB_BYTES, MAX_INLINE_BYTES, MIB};
use mayfly_proto::public::BatchTask;
use mayfly_proto::types::{Inputs, Payload};

use super::spool::NO_ROOM;
use crate::files::{self, Transfer, Upload};

const AT_ONCE: usize = 4;

pub struct Blobs {
    file: File,
    /// The offset and size in the file, by digest.
    unsent: HashMap<String, (u64, usize)>,
    archives: HashMap<Vec<Transfer>, Payload>,
}

impl Blobs {
    pub fn new() -> Result<Self> {
        Ok(Self { file: files::scratch()?, unsent: HashMap::new(), archives: HashMap::new() })
    }

    /// Even a small archive is a blob, since every line may share it.
    pub fn archive(&mut self, copies: &[Transfer]) -> Result<Option<Payload>> {
        if let Some(known) = self.archives.get(copies) {
            return Ok(Some(known.clone()));
        }
        let Some(upload) = Upload::plan(copies)? else { return Ok(None) };
        let archive = self.keep(|file| upload.pack(BufWriter::new(file)))?;
        self.archives.insert(copies.into(), archive.clone());
        Ok(Some(archive))
    }

    /// Keeps the smallest payloads inline, as many as fit.
    pub fn take_excess(&mut self, Inputs { stdin, files, .. }: &mut Inputs) -> Result<()> {
        let mut payloads: Vec<_> =
            files.iter_mut().flat_map(|file| &mut file.contents).chain(stdin).collect();
        payloads.sort_by_key(|payload| payload.data.len());
        let mut total = 0;
        for payload in payloads {
            total += payload.data.len();
            if total > MAX_INLINE_BYTES {
                *payload = self.keep(|mut file| file.write_all(&payload.data).context(NO_ROOM))?;
            }
        }
        Ok(())
    }

    fn keep(&mut self, write: impl FnOnce(&File) -> Result<()>) -> Result<Payload> {
        let start = self.file.seek(SeekFrom::End(0))?;
        write(&self.file)?;
        let size = self.file.stream_position()? - start;
        ensure!(
            size <= MAX_BLOB_BYTES,
            "what a task copies in is limited to {} MiB",
            MAX_BLOB_BYTES / MIB
        );
        self.file.seek(SeekFrom::Start(start))?;
        let blob = blake3::Hasher::new().update_reader(&self.file)?.finalize().to_string();
        if self.unsent.contains_key(&blob) {
            self.file.set_len(start)?;
        } else {
            self.unsent.insert(blob.clone(), (start, size.try_into()?));
        }
        Ok(Payload { data: Bytes::new(), blob })
    }

    /// Sends what these tasks need and no earlier one did.
    pub async fn send_for(&mut self, client: &Client, tasks: &[BatchTask]) -> Result<()> {
        let digests = tasks.iter().flat_map(|task| &task.inputs).flat_map(Inputs::blobs);
        let (spans, file) = (digests.filter_map(|digest| self.unsent.remove(digest)), &self.file);
        let send = async |(offset, size)| {
            let mut data = vec![0; size];
            file.read_exact_at(&mut data, offset)?;
            client.put_blob(data.into()).await.map(drop).context("can't send an input")
        };
        stream::iter(spans.map(Ok)).try_for_each_concurrent(AT_ONCE, send).await
    }
}
