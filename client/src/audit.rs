//! The audit log, each part once and in order, over as many connections as it takes.

use bytes::Bytes;
use mayfly_proto::public::{
    AuditCursor, AuditExport, AuditLink, AuditPage, AuditQuery, AuditRecord,
};
use tonic::{Code, Response, Status, Streaming};

use crate::retry::Attempts;
use crate::{Client, Error, Rpc};

impl Client {
    /// The records that match, oldest first.
    pub fn read_audit(&self, query: AuditQuery) -> AuditRecords {
        AuditRecords { query, feed: Feed::new(self), done: false }
    }

    /// The sealed blocks, unchecked. [`AuditLink::follow`] checks them.
    pub async fn export_audit(&self) -> Result<AuditBlocks, Error> {
        let mut feed = Feed::new(self);
        let opening = feed.next(|rpc| export(rpc, 0)).await?;
        let Some(AuditExport { blocks, first: Some(first), next: Some(end) }) = opening else {
            return Err(Error::Protocol("it did not say where the audit log starts".into()));
        };
        Ok(AuditBlocks { cursor: first.number, first, end, opening: Some(blocks), feed })
    }
}

pub struct AuditRecords {
    query: AuditQuery,
    feed: Feed<AuditPage>,
    done: bool,
}

impl AuditRecords {
    /// A page may be empty without being the last.
    pub async fn next(&mut self) -> Result<Option<Vec<AuditRecord>>, Error> {
        let Self { query, feed, done } = self;
        while !*done {
            let open = |mut rpc: Rpc| {
                let query = query.clone();
                async move { rpc.read_audit(query).await }
            };
            match feed.next(open).await? {
                Some(page) => {
                    (query.cursor, *done) = (page.cursor, page.done);
                    return Ok(Some(page.records));
                }
                None => feed.broke(&Status::unavailable("the audit log broke off")).await?,
            }
        }
        Ok(None)
    }
}

pub struct AuditBlocks {
    /// The link that the first block must have.
    pub first: AuditLink,
    /// The link that the last block must lead to. It may move on until that block has come.
    pub end: AuditLink,
    cursor: u64,
    opening: Option<Vec<Bytes>>,
    feed: Feed<AuditExport>,
}

impl AuditBlocks {
    /// Each is an encoded `AuditBlock`.
    pub async fn next(&mut self) -> Result<Option<Vec<Bytes>>, Error> {
        let cursor = self.cursor;
        let blocks = match self.opening.take() {
            Some(blocks) => blocks,
            None => {
                let Some(part) = self.feed.next(|rpc| export(rpc, cursor)).await? else {
                    return Ok(None);
                };
                if part.first.is_some_and(|first| first.number > cursor) {
                    let message =
                        "part of the audit log expired while it was read; try again".into();
                    return Err(Error::Refused { code: Code::Aborted, message, shape: None });
                }
                // The log has grown while the stream was broken.
                if let Some(end) = part.next.filter(|end| end.number > self.end.number) {
                    self.end = end;
                }
                part.blocks
            }
        };
        self.cursor += blocks.len() as u64;
        Ok(Some(blocks))
    }
}

async fn export(mut rpc: Rpc, block: u64) -> Result<Response<Streaming<AuditExport>>, Status> {
    rpc.export_audit(AuditCursor { block }).await
}

/// A stream that is opened again when it breaks.
struct Feed<T> {
    attempts: Attempts,
    stream: Option<Streaming<T>>,
}

impl<T> Feed<T> {
    fn new(client: &Client) -> Self {
        Self { attempts: Attempts::new(client), stream: None }
    }

    async fn next<Reply>(&mut self, open: impl Fn(Rpc) -> Reply) -> Result<Option<T>, Error>
    where
        Reply: Future<Output = Result<Response<Streaming<T>>, Status>>,
    {
        loop {
            let Self { attempts, stream } = self;
            let read = attempts.unless_frozen(async {
                let stream = match stream {
                    Some(stream) => stream,
                    None => stream.insert(open(attempts.rpc()).await?.into_inner()),
                };
                stream.message().await
            });
            match read.await {
                Ok(None) => return Ok(None),
                Ok(message) => {
                    attempts.connected();
                    attempts.progressed();
                    return Ok(message);
                }
                Err(status) => self.broke(&status).await?,
            }
        }
    }

    async fn broke(&mut self, status: &Status) -> Result<(), Error> {
        self.stream = None;
        self.attempts.failed(status).await
    }
}
