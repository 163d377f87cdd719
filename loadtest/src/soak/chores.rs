//! The kinds of work. Each piece has input of its own, and checks what comes back.

use std::cell::Cell;
use std::io::Read;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use mayfly_client::{Client, Code, Error, Input};
use mayfly_proto::id::SandboxId;
use mayfly_proto::public::ForkRequest;
use mayfly_proto::types::{Command, Egress, File, Inputs, Outcome, Spec};
use tokio::sync::Semaphore;

use super::fleet::VMS_PER_WORKER;
use super::note;
use crate::egress::DOMAIN;
use crate::heard::{Heard, shell, stored, streamed};
use crate::work::{self, noise};

/// Several chunks of a stream, and a blob where it is given ahead.
const LARGE_BYTES: usize = 200_000;
/// In half an hour, these fill a scheduler's log past the size at which it must shrink.
const FILE_BYTES: usize = 2_500_000;
const BATCH_TASKS: u32 = 3;

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Chore {
    Run,
    Submit,
    Batch,
    Files,
    Timeout,
    Egress,
    Sandbox,
}

impl Chore {
    pub const MIX: &[(Self, usize)] = &[
        (Self::Run, 6),
        (Self::Submit, 6),
        (Self::Batch, 1),
        (Self::Files, 2),
        (Self::Timeout, 2),
        (Self::Egress, 2),
        (Self::Sandbox, 1),
    ];
}

/// Marks the error of a chore one of whose sandboxes has ended as `infra_error`, on this worker.
#[derive(Debug, thiserror::Error)]
#[error("a sandbox was lost with {0}")]
pub struct SandboxLost(pub String);

/// Marks the error of a fork of a sandbox on this worker.
#[derive(Debug, thiserror::Error)]
#[error("a fork failed on {0}")]
pub struct ForkFailed(pub String);

/// The error of a chore that came out right, but had to ask again for a start that met a lost worker.
#[derive(Debug, thiserror::Error)]
#[error("a start worked only when it was asked for again: {0}")]
pub struct AskedAgain(pub String);

pub struct Chores {
    client: Client,
    /// Without it, sandboxes could take every slot and all wait for one more to fork into.
    sandboxes: Semaphore,
    stored_bytes: Cell<u64>,
}

impl Chores {
    pub fn new(client: Client) -> Self {
        let sandboxes = Semaphore::new(VMS_PER_WORKER as usize / 2);
        Self { client, sandboxes, stored_bytes: Cell::new(0) }
    }

    /// Of the blobs that the work so far has made.
    pub fn stored_bytes(&self) -> u64 {
        self.stored_bytes.get()
    }

    pub async fn perform(&self, chore: Chore, number: u64) -> Result<()> {
        match chore {
            Chore::Run => self.run(noise(number, LARGE_BYTES)).await,
            Chore::Submit => self.submit(work::input(number)).await,
            Chore::Batch => self.batch(number).await,
            Chore::Files => self.files(noise(number, FILE_BYTES)).await,
            Chore::Timeout => self.time_out().await,
            Chore::Egress => self.call_out(number).await,
            Chore::Sandbox => self.sandbox(noise(number, LARGE_BYTES)).await,
        }
    }

    /// It rests between its halves, so that faults find it running.
    async fn run(&self, data: Bytes) -> Result<()> {
        let input = Input { stdin: streamed(data.clone()), files: None };
        let run = self.client.run(Spec::default(), shell("tee a; sleep 1; cat a"), input, None);
        Ok(Heard::from_stream(run).await?.require_printed(&data.repeat(2))?)
    }

    async fn submit(&self, data: Bytes) -> Result<()> {
        let inputs =
            Inputs { stdin: stored(&self.client, data.clone()).await?, ..Inputs::default() };
        let heard = Heard::from_submission(&self.client, shell("cat"), inputs).await?;
        Ok(heard.require_printed(&data)?)
    }

    async fn batch(&self, number: u64) -> Result<()> {
        let batch = work::create_batch(&self.client, BATCH_TASKS).await?;
        work::upload_as(&self.client, &batch, &shell(&format!("echo {number}; cat"))).await?;
        let stdout = |task| [format!("{number}\n").as_bytes(), &work::input(task)].concat();
        work::collect_as(&self.client, &batch, stdout).await?;
        self.client.delete_batch(&batch.id).await.context("at its deletion")
    }

    async fn files(&self, data: Bytes) -> Result<()> {
        let file = File { path: "in".into(), contents: stored(&self.client, data.clone()).await? };
        let command = Command { outputs: vec!["out".into()], ..shell("cat in in >out") };
        let inputs = Inputs { files: vec![file], ..Inputs::default() };
        let heard = Heard::from_submission(&self.client, command, inputs).await?;
        self.stored_bytes.update(|bytes| bytes + (data.len() + heard.files.len()) as u64);
        heard.require_printed(b"")?;
        let (mut archive, mut out) = (tar::Archive::new(&*heard.files), Vec::new());
        archive.entries()?.next().context("no file came back")??.read_to_end(&mut out)?;
        Ok(heard.require(out == data.repeat(2))?)
    }

    async fn time_out(&self) -> Result<()> {
        let command = Command { timeout_ms: 1000, ..shell("sleep 3600") };
        let heard = Heard::from_submission(&self.client, command, Inputs::default()).await?;
        let outcome = heard.result.exit.as_ref().map(|exit| exit.outcome());
        Ok(heard.require(outcome == Some(Outcome::Timeout))?)
    }

    async fn call_out(&self, number: u64) -> Result<()> {
        let (host, bytes) = (format!("n{number}.{DOMAIN}"), 1000 + usize::try_from(number)?);
        let egress = Some(Egress { allow: vec![format!("{host}:80")], ..Egress::default() });
        let command = shell(&format!("curl -sSf -X POST http://{host}/{bytes}"));
        let run =
            self.client.run(Spec { egress, ..Spec::default() }, command, Input::default(), None);
        Ok(Heard::from_stream(run).await?.require_printed(&vec![0; bytes])?)
    }

    async fn sandbox(&self, data: Bytes) -> Result<()> {
        let (_turn, mut made) = (self.sandboxes.acquire().await?, Vec::new());
        let mut outcome = self.pause_and_fork(data, &mut made).await;
        for id in &made {
            let ended = self.client.kill_sandbox(id).await?;
            if ended.exit.is_some_and(|exit| exit.outcome() == Outcome::InfraError) {
                outcome = outcome.context(SandboxLost(ended.worker));
            }
        }
        outcome
    }

    async fn pause_and_fork(&self, data: Bytes, made: &mut Vec<SandboxId>) -> Result<()> {
        let client = &self.client;
        let exec = async |id: &SandboxId, script: &str, stdin: Bytes, stdout: &[u8]| {
            let input = Input { stdin: streamed(stdin), files: None };
            let heard = Heard::from_stream(client.exec(id, shell(script), input, None)).await?;
            heard.require_printed(stdout).with_context(|| format!("at `{script}`"))
        };
        let mut setback = None;
        let create = async || client.create_sandbox(Spec::default(), None, None).await;
        let id: SandboxId = start(create, &mut setback).await?.id.parse()?;
        made.push(id.clone());
        exec(&id, "tee disk /dev/shm/memory", data.clone(), &data).await?;

        let paused = client.pause_sandbox(&id).await.context("at the pause")?;
        self.stored_bytes.update(|bytes| bytes + paused.saved_bytes);
        let resume = async || client.resume_sandbox(&id, None, false).await;
        let resumed = start(resume, &mut setback).await.context("at the resume")?;

        let request = ForkRequest { id: id.to_string(), count: 1, ..ForkRequest::default() };
        let fork = async || client.fork_sandbox(request.clone()).await;
        let copies = start(fork, &mut setback).await.context(ForkFailed(resumed.worker))?;
        for copy in copies {
            made.push(copy.id.parse()?);
        }
        ensure!(made.len() == 2, "a fork of one made {} copies", made.len() - 1);
        // Each removes what it has read, which the other must not notice.
        for id in made.iter().rev() {
            let script = "cat disk /dev/shm/memory && rm disk /dev/shm/memory";
            exec(id, script, Bytes::new(), &data.repeat(2)).await?;
        }
        Ok(setback.map_or(Ok(()), Err)?)
    }
}

/// The fleet never repeats the start of a sandbox on a lost worker, so its caller does, once.
async fn start<T>(
    ask: impl AsyncFn() -> Result<T, Error>,
    setback: &mut Option<AskedAgain>,
) -> Result<T, Error> {
    match ask().await {
        Err(Error::Refused { code: Code::FailedPrecondition, message, .. })
            if setback.is_none() && message.contains("stopped answering") =>
        {
            note(format_args!("asking again: {message}"));
            *setback = Some(AskedAgain(message));
            ask().await
        }
        answer => answer,
    }
}
