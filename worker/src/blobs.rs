//! Blobs on their way between the worker's files and the fleet's store.

use std::fs::File;
use std::io::{self, Seek, Write};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use mayfly_proto::fleet::control_client::ControlClient;
use mayfly_proto::fleet::{BlobOf, OutputPiece};
use mayfly_proto::limits::MAX_BLOB_PIECE;
use mayfly_proto::types::BlobPiece;
use rustix::buffer::spare_capacity;
use tonic::transport::Channel;
use tonic::{Code, Status};

use crate::briefly;
use crate::folder::path_of;
use crate::link::Schedulers;

impl Schedulers {
    pub async fn download(&self, digest: &str, to: &File) -> Result<()> {
        // A package belongs to no attempt.
        let attempt = Some(self.attempt.clone()).filter(|attempt| !attempt.sandbox_id.is_empty());
        let request = BlobOf { attempt, digest: digest.into() };
        let download = |mut scheduler: ControlClient<Channel>| {
            let (mut file, request) = (to, request.clone());
            async move {
                file.rewind().map_err(local_fault)?;
                let (mut pieces, mut hasher) =
                    (scheduler.read_input(request).await?.into_inner(), blake3::Hasher::new());
                while let Some(piece) = pieces.message().await? {
                    file.write_all(&piece.data).map_err(local_fault)?;
                    hasher.update(&piece.data);
                }
                Ok(hasher.finalize())
            }
        };
        let found = self.ask(download).await.map_err(briefly).context("can't fetch a blob")?;
        ensure!(found.to_hex().as_str() == digest, "the blob {digest} is damaged");
        Ok(())
    }

    /// Also keeps a blob that is there from being collected soon.
    pub async fn has(&self, digest: &str) -> Result<bool> {
        let offer = |mut scheduler: ControlClient<Channel>| {
            let piece = Some(BlobPiece { digest: digest.into(), data: Bytes::new() });
            let nothing = OutputPiece { attempt: Some(self.attempt.clone()), piece };
            async move { scheduler.write_output(tokio_stream::once(nothing)).await }
        };
        // The bytes are compared with the digest only if the store lacks it.
        match self.ask(offer).await {
            Err(status) if status.code() == Code::InvalidArgument => Ok(false),
            answer => answer.map(|_| true).map_err(briefly).context("can't store a blob"),
        }
    }

    pub async fn upload(&self, digest: &str, from: &File) -> Result<()> {
        let upload = |mut scheduler: ControlClient<Channel>| {
            let (attempt, digest) = (self.attempt.clone(), digest.to_owned());
            async move {
                // A read that fails cuts the stream short, and the scheduler then refuses the digest.
                let data = pieces(File::open(path_of(from)).map_err(local_fault)?, MAX_BLOB_PIECE)
                    .map_while(Result::ok);
                let pieces = data.map(move |data| OutputPiece {
                    attempt: Some(attempt.clone()),
                    piece: Some(BlobPiece { digest: digest.clone(), data }),
                });
                scheduler.write_output(tokio_stream::iter(pieces)).await.map(drop)
            }
        };
        self.ask(upload).await.map_err(briefly).context("can't store a blob")
    }
}

fn local_fault(error: io::Error) -> Status {
    Status::data_loss(format!("the worker's disk failed: {error}"))
}

pub fn digest_of(mut file: &File) -> io::Result<String> {
    file.rewind()?;
    Ok(blake3::Hasher::new().update_reader(file)?.finalize().to_hex().to_string())
}

pub fn pieces(file: File, size: usize) -> impl Iterator<Item = io::Result<Bytes>> {
    std::iter::from_fn(move || {
        let mut data = Vec::with_capacity(size);
        let read = rustix::io::read(&file, spare_capacity(&mut data)).map_err(io::Error::from);
        read.map(|count| (count > 0).then(|| data.into())).transpose()
    })
}
