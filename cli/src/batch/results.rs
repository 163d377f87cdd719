//! A batch's results as JSON Lines on stdout.

use std::{io, mem};

use anyhow::{Context, Result};
use futures_util::{StreamExt, TryStreamExt, stream};
use mayfly_client::Client;
use mayfly_proto::public::{Batch, TaskResult};
use mayfly_proto::types::{Outputs, Payload};
use mayfly_proto::wish::region_named_by;
use serde::Serialize;

use super::id;
use super::progress::Progress;
use crate::files::Gathered;
use crate::report::Report;
use crate::run::off_thread;
use crate::terminal;

const BUFFER_BYTES: usize = 256 << 10;
/// Results whose blobs are fetched, and held in memory, at one time.
const AT_ONCE: usize = 4;

#[derive(Serialize)]
struct Line<'a> {
    #[serde(flatten)]
    report: Report<'a>,
    #[serde(flatten)]
    files: Option<Gathered>,
}

/// With `progress`, stays until the last result. Returns the batch once all is written.
pub async fn print(
    client: &Client,
    id: &str,
    after: u32,
    mut progress: Option<Progress>,
) -> Result<Batch> {
    let (client, region) = (&client.near(id), region_named_by(id));
    let mut pages = client.batch_results(id, after, progress.is_some());
    let (mut batch, mut buffer) = (Batch::default(), Vec::new());
    while let Some(page) = pages.next().await? {
        let whole = stream::iter(page.results).map(|result| fetch_blobs(client, result));
        let mut whole = whole.buffered(AT_ONCE);
        while let Some(result) = whole.try_next().await? {
            render(result, region, &mut buffer)?;
            if buffer.len() >= BUFFER_BYTES {
                flush(&mut buffer, progress.as_ref()).await?;
            }
        }
        flush(&mut buffer, progress.as_ref()).await?;
        batch = page.batch.unwrap_or_default();
        progress.iter_mut().for_each(|progress| progress.update(&batch));
    }
    progress.into_iter().for_each(|progress| progress.finish(&batch));
    Ok(batch)
}

async fn fetch_blobs(client: &Client, mut result: TaskResult) -> Result<TaskResult> {
    let outputs = result.outputs.iter_mut();
    let payloads =
        outputs.flat_map(|Outputs { stdout, stderr, files, .. }| [stdout, stderr, files]);
    for payload in payloads.flatten().filter(|payload| !payload.blob.is_empty()) {
        let fetched = Box::pin(client.get_blob(&payload.blob)).await;
        payload.data = fetched.context("can't fetch a task's output")?;
    }
    Ok(result)
}

fn render(
    TaskResult { result, outputs, .. }: TaskResult,
    region: &str,
    to: &mut Vec<u8>,
) -> Result<()> {
    let (result, outputs) = (result.unwrap_or_default(), outputs.unwrap_or_default());
    let data = |payload: Option<Payload>| payload.unwrap_or_default().data;
    let [stdout, stderr, archive] = [outputs.stdout, outputs.stderr, outputs.files].map(data);
    let mut report = Report::new(&result, &stdout, &stderr);
    (report.id, report.region) = (id::decode(&result.id), region);
    let incomplete = result.exit.as_ref().map_or(&[][..], |exit| &exit.missing_outputs);
    let files =
        (!outputs.paths.is_empty()).then(|| Gathered::new(&archive, &outputs.paths, incomplete));
    serde_json::to_writer(&mut *to, &Line { report, files })?;
    to.push(b'\n');
    Ok(())
}

/// Off the runtime's thread, so that a stalled reader holds up neither the upload nor a signal.
async fn flush(buffer: &mut Vec<u8>, progress: Option<&Progress>) -> Result<()> {
    if buffer.is_empty() {
        return Ok(());
    }
    let (data, bar) = (mem::take(buffer), progress.and_then(Progress::in_the_way));
    let write = move || terminal::write(io::stdout(), &data);
    off_thread(move || match bar {
        Some(bar) => bar.suspend(write),
        None => write(),
    })
    .await
}
