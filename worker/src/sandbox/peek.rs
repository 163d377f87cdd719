//! A look at a command's output that takes none of it, and does not count as a caller.

use mayfly_proto::fleet::Peeked;
use mayfly_proto::flow::MAX_CHUNK;
use mayfly_proto::types::Stream;
use tonic::Status;

use super::spool::Spool;

impl Spool {
    pub fn peek(&self) -> Result<Peeked, Status> {
        let progress = self.progress.borrow().clone();
        let gone = || Status::data_loss("the output has been delivered or has expired");
        let tail = |stream| match progress.offsets[stream] {
            _ if progress.released => Err(gone()),
            0 => Ok(None),
            end => {
                let chunks = self.read(stream, end.saturating_sub(MAX_CHUNK as u64), end);
                Ok(chunks.map_err(|_| gone())?.pop())
            }
        };
        Ok(Peeked { stdout: tail(Stream::Stdout)?, stderr: tail(Stream::Stderr)? })
    }
}
