//! POST /files: one file as the body, or any number as a form.

use axum::extract::{Request, State};
use axum::http::HeaderMap;
use axum::http::header::{CONTENT_ENCODING, CONTENT_TYPE};
use bytes::Bytes;
use futures_util::{Stream, TryStreamExt};
use mayfly_proto::guest::FileMetadata;
use mayfly_proto::id::CommandId;
use mayfly_proto::limits::require;
use mayfly_proto::types::Command;
use prost::Message;
use serde_json::json;
use tonic::Status;

use super::body::Source;
use super::filesystem::{Entry, named};
use super::form::Form;
use super::listing::Listing;
use super::operation::Operation;
use super::plain_error;
use super::signature::admit;
use super::visit::Visit;
use crate::Gateway;
use crate::e2b::error::Error;

const METADATA_PREFIX: &str = "x-metadata-";
/// A file's extended attributes share one block of its disk.
const MAX_METADATA_BYTES: usize = 4096;
const MAX_FILES: usize = 10_000;
/// It also ends a write whose gateway has died.
const TIMEOUT_MS: u64 = 24 * 3_600_000;

struct Upload {
    visit: Visit,
    metadata: FileMetadata,
    written: Listing,
}

pub async fn upload(gateway: State<Gateway>, request: Request) -> Result<Listing, Error> {
    receive(&gateway, request).await.map_err(plain_error)
}

async fn receive(gateway: &Gateway, request: Request) -> Result<Listing, Status> {
    let (head, body) = request.into_parts();
    let (visit, path) = admit(gateway, &head, "write").await?;
    let (source, text) = (Source::new(body), |name| head.headers.get(name)?.to_str().ok());
    let pieces = match text(CONTENT_ENCODING) {
        None | Some("identity") => source.pieces(),
        Some("gzip") => source.gunzipped(),
        Some(other) => {
            return Err(Status::invalid_argument(format!(
                "Mayfly does not support the encoding {other:.64?}"
            )));
        }
    };
    let mut upload =
        Upload { visit, metadata: metadata_of(&head.headers)?, written: Listing::bare() };
    if !text(CONTENT_TYPE).is_some_and(|kind| kind.starts_with("multipart/")) {
        upload.write(&path, pieces).await?;
        return Ok(upload.written);
    }
    let mut form = Form::new(head, pieces).await?;
    while let Some((name, file, contents)) = form.next_field().await? {
        if name == "file" {
            upload.write(if path.is_empty() { &file } else { &path }, contents).await?;
        }
    }
    require(upload.written.count() > 0, || "the form has no field called `file`".into())?;
    Ok(upload.written)
}

fn metadata_of(headers: &HeaderMap) -> Result<FileMetadata, Status> {
    let pairs = headers.iter().filter_map(|(name, value)| {
        let key = name.as_str().strip_prefix(METADATA_PREFIX)?;
        Some((key.into(), String::from_utf8_lossy(value.as_bytes()).into()))
    });
    let metadata = FileMetadata { metadata: pairs.collect() };
    require(metadata.encoded_len() <= MAX_METADATA_BYTES, || {
        format!("a file's metadata has at most {MAX_METADATA_BYTES} bytes")
    })?;
    Ok(metadata)
}

impl Upload {
    async fn write(
        &mut self,
        path: &str,
        mut contents: impl Stream<Item = Result<Bytes, Status>> + Unpin,
    ) -> Result<(), Status> {
        let count = self.written.count();
        require(count < MAX_FILES && self.written.has_room(), || {
            format!("a form has at most {MAX_FILES} files, and the first {count} were written")
        })?;
        let command = Operation::command(&self.visit, &["write", named(path)?]).await?;
        let command = Command { stream_stdin: true, timeout_ms: TIMEOUT_MS, ..command };
        let mut writer = Operation::start_as(&self.visit, CommandId::random(), command);
        writer.attachment.stdin.push(self.metadata.encode_length_delimited_to_vec().into());
        let mut has_more = true;
        while !writer.is_over() {
            let takes_more = has_more && writer.attachment.stdin.has_room();
            tokio::select! {
                biased;
                piece = contents.try_next(), if takes_more => match piece? {
                    Some(piece) => writer.attachment.stdin.push(piece),
                    None => {
                        writer.attachment.stdin.close();
                        has_more = false;
                    }
                },
                heard = writer.listen() => heard?,
            }
        }
        let Entry { name, path, .. } = writer.finish().await?.try_into()?;
        let metadata = &self.metadata.metadata;
        let written = json!({"name": name, "type": "file", "path": path, "metadata": metadata});
        self.written.add(&written);
        Ok(())
    }
}
