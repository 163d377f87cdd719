//! GET /files.

use std::io::Write;

use axum::body::Body;
use axum::extract::State;
use axum::http::header::{
    ACCEPT_ENCODING, CONTENT_DISPOSITION, CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE,
    X_CONTENT_TYPE_OPTIONS,
};
use axum::http::request::Parts;
use axum::response::Response;
use bytes::Bytes;
use flate2::Compression;
use flate2::write::GzEncoder;
use futures_util::{StreamExt, stream};
use mayfly_proto::guest::FileOpened;
use mayfly_proto::guest::file_report::Report;
use mayfly_proto::limits::MIB;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use tonic::Status;

use super::body::Pieces;
use super::operation::{Operation, garbled};
use super::plain_error;
use super::signature::admit;
use super::visit::Visit;
use crate::Gateway;
use crate::e2b::error::Error;

/// A worker stores all that a command prints, however slow the reader. So each reads only this much.
const PART_BYTES: u64 = 64 * MIB;

struct Download {
    path: String,
    file: FileOpened,
    part: Operation,
    part_end: u64,
    offset: u64,
}

async fn open(
    visit: &Visit,
    path: &str,
    from: u64,
    most: u64,
) -> Result<(Operation, FileOpened), Status> {
    let mut part =
        Operation::start(visit, &["read", path, &from.to_string(), &most.to_string()]).await?;
    match part.next_report().await? {
        Some(Report::Opened(file)) => Ok((part, file)),
        _ => Err(garbled()),
    }
}

impl Download {
    async fn next(&mut self) -> Result<Option<Bytes>, Status> {
        let changed = || Status::data_loss("the file was cut short or replaced while it was read");
        let size = self.file.size.unwrap_or(u64::MAX);
        loop {
            if let Some(data) = self.part.next_bytes().await? {
                self.offset += data.len() as u64;
                // A body of known length is not asked for more, so its end is awaited here.
                if self.offset > size
                    || self.offset == size && self.part.next_bytes().await?.is_some()
                {
                    return Err(garbled());
                }
                return Ok(Some(data));
            }
            if self.offset == size {
                return Ok(None);
            }
            if self.offset != self.part_end {
                return if self.file.size.is_some() { Err(changed()) } else { Ok(None) };
            }
            let most = PART_BYTES.min(size - self.offset);
            let (part, file) =
                open(&self.part.attachment.visit.clone(), &self.path, self.offset, most).await?;
            if file.inode != self.file.inode {
                return Err(changed());
            }
            (self.part, self.part_end) = (part, self.offset + most);
        }
    }
}

fn gzipped(pieces: Pieces) -> Pieces {
    let encoder = GzEncoder::new(Vec::new(), Compression::fast());
    let next = |state: Option<(Pieces, GzEncoder<Vec<u8>>)>| async move {
        let Some((mut pieces, mut encoder)) = state else { return Ok(None) };
        let Some(data) = pieces.next().await else {
            return Ok(Some((encoder.finish()?.into(), None)));
        };
        encoder.write_all(&data?)?;
        Ok(Some((std::mem::take(encoder.get_mut()).into(), Some((pieces, encoder)))))
    };
    stream::try_unfold(Some((pieces, encoder)), next).boxed()
}

pub async fn download(gateway: State<Gateway>, head: Parts) -> Result<Response, Error> {
    respond(&gateway, &head).await.map_err(plain_error)
}

async fn respond(gateway: &Gateway, head: &Parts) -> Result<Response, Status> {
    let (visit, path) = admit(gateway, head, "read").await?;
    let (part, file) = open(&visit, &path, 0, PART_BYTES).await?;
    let name = utf8_percent_encode(path.rsplit('/').next().unwrap_or_default(), NON_ALPHANUMERIC);
    // A browser must never run a guest's file as a page of the gateway's.
    let response = Response::builder()
        .header(CONTENT_TYPE, "application/octet-stream")
        .header(X_CONTENT_TYPE_OPTIONS, "nosniff")
        .header(CONTENT_DISPOSITION, format!("attachment; filename*=UTF-8''{name}"));
    let mut download = Download { path, file, part, part_end: PART_BYTES, offset: 0 };
    let first = download.next().await?;
    let rest = stream::try_unfold(download, |mut download| async {
        Ok(download.next().await?.map(|data| (data, download)))
    });
    let pieces = stream::iter(first.map(Ok)).chain(rest).boxed();
    // HTTP libraries offer gzip among others unasked. A caller that wants it names it alone.
    let (response, pieces) = match file.size {
        _ if head.headers.get(ACCEPT_ENCODING).is_some_and(|accepted| accepted == "gzip") => {
            (response.header(CONTENT_ENCODING, "gzip"), gzipped(pieces))
        }
        Some(size) => (response.header(CONTENT_LENGTH, size), pieces),
        None => (response, pieces),
    };
    Ok(response.body(Body::from_stream(pieces)).expect("the headers are plain"))
}
