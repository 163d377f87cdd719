//! Tasks that nobody attaches to: the worker feeds them their inputs and hands in their outputs.

use std::fs::{self, File};
use std::io::{self, Seek, Write};
use std::path::Path;

use anyhow::Result;
use bytes::Bytes;
use mayfly_proto::TASK_DIR;
use mayfly_proto::flow::{MAX_CHUNK, OUTPUTS};
use mayfly_proto::limits::MAX_INLINE_BYTES;
use mayfly_proto::types::{Chunk, Inputs, Outputs, Payload, Stream};

use super::spool::Spool;
use crate::blobs::{digest_of, pieces};
use crate::link::Schedulers;

/// A task's inputs as the two streams that its command reads.
pub struct Staged {
    stdin: Option<File>,
    files: Option<File>,
}

pub struct Courier<'a> {
    pub schedulers: &'a Schedulers,
    /// For files that have no name.
    pub scratch: &'a Path,
}

impl Courier<'_> {
    /// Comes before the command starts, so that waiting for a scheduler never eats its time.
    pub async fn fetch(&self, inputs: &Inputs) -> Result<Staged> {
        let stdin = match &inputs.stdin {
            Some(payload) => Some(self.open(payload).await?),
            None => None,
        };
        if inputs.files.is_empty() && inputs.archive.is_none() {
            return Ok(Staged { stdin, files: None });
        }
        let mut archive = tar::Builder::new(tempfile::tempfile_in(self.scratch)?);
        for file in &inputs.files {
            let contents = self.open(&file.contents.clone().unwrap_or_default()).await?;
            let mut header = tar::Header::new_gnu();
            header.set_size(contents.metadata()?.len());
            header.set_mode(0o644);
            header.set_mtime(mayfly_proto::unix_time().as_secs());
            let path = Path::new(TASK_DIR).join(&file.path);
            archive.append_data(&mut header, path.strip_prefix("/")?, contents)?;
        }
        if let Some(more) = &inputs.archive {
            io::copy(&mut self.open(more).await?, archive.get_mut())?;
        }
        let mut files = archive.into_inner()?;
        files.rewind()?;
        Ok(Staged { stdin, files: Some(files) })
    }

    async fn open(&self, payload: &Payload) -> Result<File> {
        let mut file = tempfile::tempfile_in(self.scratch)?;
        file.write_all(&payload.data)?;
        if !payload.blob.is_empty() {
            self.schedulers.download(&payload.blob, &file).await?;
        }
        file.rewind()?;
        Ok(file)
    }

    /// What fits rides in the report, and the rest goes to the blob store first.
    pub async fn hand_in(&self, spool: &Spool) -> Result<Outputs> {
        let (sizes, mut room) = (spool.progress.borrow().offsets, MAX_INLINE_BYTES as u64);
        let mut payloads = [None, None, None];
        for (stream, payload) in
            OUTPUTS.into_iter().zip(&mut payloads).filter(|(stream, _)| sizes[*stream] > 0)
        {
            *payload = Some(match room.checked_sub(sizes[stream]) {
                Some(left) => {
                    room = left;
                    Payload { data: fs::read(spool.path(stream))?.into(), blob: String::new() }
                }
                None => {
                    Payload { data: Bytes::new(), blob: self.upload(&spool.path(stream)).await? }
                }
            });
        }
        let [stdout, stderr, files] = payloads;
        Ok(Outputs { stdout, stderr, files, paths: Vec::new() })
    }

    async fn upload(&self, path: &Path) -> Result<String> {
        let file = File::open(path)?;
        let (digest, file) = crate::blocking(move || Ok((digest_of(&file)?, file))).await?;
        self.schedulers.upload(&digest, &file).await?;
        Ok(digest)
    }
}

impl Staged {
    /// After a restart this starts over, and the agent skips what it already has.
    pub async fn feed(self, spool: &Spool) -> Result<()> {
        for (stream, file) in [(Stream::FilesIn, self.files), (Stream::Stdin, self.stdin)] {
            let Some(file) = file else { continue };
            let (size, mut offset) = (file.metadata()?.len(), 0);
            let empty = (size == 0).then(|| Ok(Bytes::new()));
            for data in pieces(file, MAX_CHUNK).chain(empty) {
                let mut chunk = Chunk::new(stream, offset, data?);
                offset = chunk.next_offset();
                chunk.end = offset == size;
                spool.feed(chunk).await?;
            }
        }
        Ok(())
    }
}
