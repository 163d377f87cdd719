//! Requests' bodies, read a bounded piece at a time.

use std::io::Write;
use std::time::Duration;

use axum::body::{Body, BodyDataStream, HttpBody};
use bytes::{Buf, Bytes};
use flate2::write::MultiGzDecoder;
use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use tokio::time::timeout;
use tonic::Status;

/// How long the rest of a refused request is read for.
const DRAIN_LIMIT: Duration = Duration::from_secs(30);

pub type Pieces = BoxStream<'static, Result<Bytes, Status>>;

pub struct Source {
    /// Until its end.
    body: Option<BodyDataStream>,
    unread: Bytes,
}

impl Source {
    pub fn new(body: Body) -> Self {
        Self { body: Some(body.into_data_stream()), unread: Bytes::new() }
    }

    /// Says whether there is more.
    async fn fill(&mut self) -> Result<bool, Status> {
        while self.unread.is_empty() {
            let Some(body) = &mut self.body else { return Ok(false) };
            match body.next().await.transpose() {
                Ok(Some(data)) => self.unread = data,
                Ok(None) => self.body = None,
                Err(error) => {
                    return Err(Status::cancelled(format!("the request broke off: {error}")));
                }
            }
        }
        Ok(true)
    }

    /// Returns fewer than `count` bytes only at the end.
    pub async fn read(&mut self, count: usize) -> Result<Vec<u8>, Status> {
        let mut read = Vec::new();
        while read.len() < count && self.fill().await? {
            read.extend_from_slice(
                &self.unread.split_to(self.unread.len().min(count - read.len())),
            );
        }
        Ok(read)
    }

    pub fn pieces(self) -> Pieces {
        stream::try_unfold(self, async |mut source| {
            Ok(source.fill().await?.then(|| (std::mem::take(&mut source.unread), source)))
        })
        .boxed()
    }

    /// However well it was compressed, each piece is small: one write fills the decoder's buffer once.
    pub fn gunzipped(self) -> Pieces {
        let next = |(mut source, decoder): (Self, Option<MultiGzDecoder<Vec<u8>>>)| async move {
            let flawed =
                |error| Status::invalid_argument(format!("the body is not whole gzip: {error}"));
            let Some(mut decoder) = decoder else { return Ok(None) };
            if !source.fill().await? {
                return Ok(Some((decoder.finish().map_err(flawed)?.into(), (source, None))));
            }
            let count = decoder.write(&source.unread).map_err(flawed)?;
            source.unread.advance(count);
            Ok(Some((std::mem::take(decoder.get_mut()).into(), (source, Some(decoder)))))
        };
        stream::try_unfold((self, Some(MultiGzDecoder::new(Vec::new()))), next).boxed()
    }
}

/// A client that is cut off while it sends never reads why.
impl Drop for Source {
    fn drop(&mut self) {
        if let Some(mut body) = self.body.take().filter(|body| !body.is_end_stream()) {
            tokio::spawn(timeout(DRAIN_LIMIT, async move {
                while let Some(Ok(_)) = body.next().await {}
            }));
        }
    }
}

#[cfg(test)]
mod tests {
    use flate2::Compression;
    use flate2::write::GzEncoder;
    use futures_util::TryStreamExt;

    use super::*;

    #[tokio::test]
    async fn gzip_comes_out_in_small_pieces_and_a_cut_is_an_error() {
        let mut encoder = GzEncoder::new(Vec::new(), Compression::best());
        encoder.write_all(&vec![0; 8 << 20]).unwrap();
        let packed = encoder.finish().unwrap();
        let sizes = |bytes: &[u8]| {
            Source::new(bytes.to_vec().into())
                .gunzipped()
                .map_ok(|it| it.len())
                .try_collect::<Vec<_>>()
        };
        let whole = sizes(&packed).await.unwrap();
        assert_eq!(whole.iter().sum::<usize>(), 8 << 20);
        assert!(whole.iter().all(|&size| size <= 128 << 10));
        assert!(sizes(&packed[..packed.len() - 1]).await.is_err());
        assert!(sizes(b"this is plain text").await.is_err());
    }
}
