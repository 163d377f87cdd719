//! Bytes that travel in pieces: blobs, backups and evidence.

use std::fs::File;
use std::io::{Seek, Write};

use bytes::Bytes;
use mayfly_proto::id::{self, SandboxId};
use mayfly_proto::limits::MAX_BLOB_PIECE;
use mayfly_proto::public::{BlobRequest, SandboxRequest};
use mayfly_proto::types::{BlobPiece, Empty};
use tonic::{Response, Status, Streaming};

use crate::retry::Attempts;
use crate::{Client, Error, Rpc};

impl Client {
    /// Returns its digest, once a quorum has it on disk.
    pub async fn put_blob(&self, data: Bytes) -> Result<String, Error> {
        let digest = id::digest(&data);
        let piece = |part| BlobPiece { digest: String::new(), data: data.slice_ref(part) };
        let first = BlobPiece { digest: digest.clone(), data: Bytes::new() };
        let pieces: &Vec<_> =
            &[first].into_iter().chain(data.chunks(MAX_BLOB_PIECE).map(piece)).collect();
        self.retry(|mut rpc| async move { rpc.put_blob(tokio_stream::iter(pieces.clone())).await })
            .await?;
        Ok(digest)
    }

    pub async fn get_blob(&self, digest: &str) -> Result<Bytes, Error> {
        let call =
            |mut rpc: Rpc| async move { rpc.get_blob(BlobRequest { digest: digest.into() }).await };
        let (data, _) = self.download(call, || Ok(Vec::new())).await?;
        if id::digest(&data) != digest {
            return Err(Error::Protocol(format!("the blob {digest} does not match its digest")));
        }
        Ok(data.into())
    }

    /// Overwrites `file` with a backup of every write that was acknowledged before this call.
    pub async fn backup(&self, file: &File) -> Result<(), Error> {
        let call = |mut rpc: Rpc| async move { rpc.backup(Empty {}).await };
        self.download(call, || emptied(file)).await.map(drop)
    }

    /// Overwrites `file` with a quarantined VM's archive, and returns the digest that it must have.
    pub async fn read_evidence(&self, id: &SandboxId, file: &File) -> Result<String, Error> {
        let call = |mut rpc: Rpc| async move {
            rpc.read_evidence(SandboxRequest { id: id.to_string() }).await
        };
        Ok(self.download(call, || emptied(file)).await?.1)
    }

    /// A stream that breaks starts again, into a writer that `empty` gives. Also returns the
    /// digest in the first piece.
    async fn download<To: Write, Reply>(
        &self,
        call: impl Fn(Rpc) -> Reply,
        mut empty: impl FnMut() -> std::io::Result<To>,
    ) -> Result<(To, String), Error>
    where
        Reply: Future<Output = Result<Response<Streaming<BlobPiece>>, Status>>,
    {
        let mut attempts = Attempts::new(self);
        loop {
            let mut to = empty()?;
            let transfer = attempts.unless_frozen(async {
                let mut pieces = call(attempts.rpc()).await?.into_inner();
                let mut digest = None;
                while let Some(piece) = pieces.message().await? {
                    digest.get_or_insert(piece.digest);
                    if let Err(error) = to.write_all(&piece.data) {
                        return Ok(Err(error));
                    }
                }
                Ok(Ok(digest.unwrap_or_default()))
            });
            match transfer.await {
                Ok(written) => {
                    attempts.connected();
                    return Ok(written.map(|digest| (to, digest))?);
                }
                Err(status) => attempts.failed(&status).await?,
            }
        }
    }
}

fn emptied(mut file: &File) -> std::io::Result<&File> {
    file.set_len(0)?;
    file.rewind().map(|()| file)
}
