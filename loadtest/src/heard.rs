//! Giving a command its input, and gathering all that comes back.

use std::time::Instant;

use anyhow::Result;
use bytes::Bytes;
use mayfly_client::{Client, Event, Run};
use mayfly_proto::limits::MAX_INLINE_BYTES;
use mayfly_proto::public::NewTask;
use mayfly_proto::types::{Command, Inputs, Payload, RunResult, Stream};
use tokio::sync::mpsc;

#[derive(Default)]
pub struct Heard {
    pub stdout: Vec<u8>,
    pub stderr: Vec<u8>,
    /// A tar archive of the command's `outputs`.
    pub files: Vec<u8>,
    /// Only if it was streamed.
    pub first_output: Option<Instant>,
    pub result: RunResult,
}

/// The command did not end as it should have.
#[derive(Debug, thiserror::Error)]
#[error("a command went wrong: {result:?}, having complained of {stderr:?}")]
pub struct WentWrong {
    pub result: Box<RunResult>,
    stderr: String,
}

impl Heard {
    pub async fn from_stream(mut run: Run) -> Result<Self> {
        let mut heard = Self::default();
        loop {
            let (stream, data) = match run.next().await? {
                Event::Output(stream, data) => (stream, data),
                Event::Result(result) => return Ok(Self { result, ..heard }),
            };
            heard.first_output.get_or_insert_with(Instant::now);
            match stream {
                Stream::Stdout => heard.stdout.extend_from_slice(&data),
                Stream::FilesOut => heard.files.extend_from_slice(&data),
                _ => heard.stderr.extend_from_slice(&data),
            }
        }
    }

    pub async fn from_submission(
        client: &Client,
        command: Command,
        inputs: Inputs,
    ) -> Result<Self> {
        let task = NewTask { command: Some(command), ..NewTask::default() };
        let ended = client.await_task(&client.submit_task(task, inputs).await?).await?;
        let fetch = async |payload: Option<Payload>| match payload.unwrap_or_default() {
            Payload { data, blob } if blob.is_empty() => Ok(data.into()),
            Payload { blob, .. } => client.get_blob(&blob).await.map(Vec::from),
        };
        let outputs = ended.outputs.unwrap_or_default();
        Ok(Self {
            stdout: fetch(outputs.stdout).await?,
            stderr: fetch(outputs.stderr).await?,
            files: fetch(outputs.files).await?,
            first_output: None,
            result: ended.result.unwrap_or_default(),
        })
    }

    pub fn require(&self, is_right: bool) -> Result<(), WentWrong> {
        is_right.then_some(()).ok_or_else(|| WentWrong {
            result: self.result.clone().into(),
            stderr: String::from_utf8_lossy(&self.stderr).into(),
        })
    }

    /// It must have exited with 0, and printed this and nothing else.
    pub fn require_printed(&self, stdout: &[u8]) -> Result<(), WentWrong> {
        let code = self.result.exit.as_ref().and_then(|exit| exit.exit_code);
        self.require(code == Some(0) && self.stdout == stdout && self.stderr.is_empty())
    }
}

pub fn shell(script: &str) -> Command {
    Command { argv: ["sh", "-c", script].map(Into::into).into(), ..Command::default() }
}

/// A stream of input that holds this and then ends. With nothing to hold, there is none.
pub fn streamed(data: Bytes) -> Option<mpsc::Receiver<Bytes>> {
    let (sender, stream) = mpsc::channel(1);
    (!data.is_empty()).then(|| sender.try_send(data).map(|()| stream).expect("an empty channel"))
}

/// Input that is given ahead.
pub async fn stored(client: &Client, data: Bytes) -> Result<Option<Payload>> {
    Ok(match data.len() {
        0 => None,
        1..MAX_INLINE_BYTES => Some(Payload { data, blob: String::new() }),
        _ => Some(Payload { data: Bytes::new(), blob: client.put_blob(data).await? }),
    })
}
