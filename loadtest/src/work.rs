//! Tasks for simulated workers: each has its own 256-byte input, and so its own 64-byte output.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use mayfly_client::Client;
use mayfly_proto::id;
use mayfly_proto::public::{
    Batch, BatchTask, CreateBatchRequest, NewTask, SubmitTaskRequest, TaskResult,
};
use mayfly_proto::types::{Command, Inputs, Payload, Spec};

/// It does not compress.
pub fn noise(seed: u64, size: usize) -> Bytes {
    let mut noise = vec![0; size];
    blake3::Hasher::new().update(&seed.to_le_bytes()).finalize_xof().fill(&mut noise);
    noise.into()
}

pub fn input(number: u64) -> Bytes {
    noise(number, 256)
}

fn inputs(number: u64) -> Inputs {
    Inputs {
        stdin: Some(Payload { data: input(number), blob: String::new() }),
        ..Inputs::default()
    }
}

fn command() -> Command {
    Command { argv: vec!["b3sum".into(), "--no-names".into()], ..Command::default() }
}

fn output(number: u64) -> Vec<u8> {
    id::digest(input(number)).into()
}

pub fn check(number: u64, result: TaskResult) -> Result<()> {
    check_as(number, result, &output(number))
}

fn check_as(number: u64, result: TaskResult, stdout: &[u8]) -> Result<()> {
    let printed = result.outputs.and_then(|outputs| outputs.stdout).unwrap_or_default().data;
    ensure!(printed == stdout, "task {number} has a wrong result: {:?}", result.result);
    Ok(())
}

/// Returns the task's id.
pub async fn submit(client: &Client, number: u64) -> Result<String> {
    Ok(client
        .submit_task(NewTask { command: Some(command()), ..NewTask::default() }, inputs(number))
        .await?)
}

/// With a call of its own, as a client that keeps no stream would make.
pub async fn submit_by_call(client: &Client, number: u64) -> Result<()> {
    let task = NewTask {
        idempotency_key: id::new_idempotency_key(),
        command: Some(command()),
        ..NewTask::default()
    };
    let request = &SubmitTaskRequest { task: Some(task), inputs: Some(inputs(number)) };
    Ok(client
        .retry(|mut rpc| async move { rpc.submit_task(request.clone()).await })
        .await
        .map(drop)?)
}

pub async fn create_batch(client: &Client, tasks: u32) -> Result<Batch> {
    Ok(client
        .create_batch(CreateBatchRequest {
            shapes: vec![Spec::default()],
            tasks,
            ..CreateBatchRequest::default()
        })
        .await?)
}

/// Returns once every result has been checked.
pub async fn run_batch(client: &Client, tasks: u32) -> Result<Batch> {
    let batch = create_batch(client, tasks).await?;
    tokio::try_join!(upload(client, &batch), collect(client, &batch))?;
    Ok(batch)
}

pub async fn time_batch(client: &Client, tasks: u32) -> Result<Duration> {
    let began = Instant::now();
    run_batch(client, tasks).await.map(|_| began.elapsed())
}

pub async fn upload(client: &Client, batch: &Batch) -> Result<()> {
    upload_as(client, batch, &command()).await
}

pub async fn upload_as(client: &Client, batch: &Batch, command: &Command) -> Result<()> {
    let task = |number| BatchTask {
        id: format!("task-{number}"),
        shape: 0,
        command: Some(command.clone()),
        inputs: Some(inputs(number)),
    };
    Ok(client.upload_batch(batch, (0..u64::from(batch.tasks)).map(task)).await.map(drop)?)
}

pub async fn collect(client: &Client, batch: &Batch) -> Result<()> {
    collect_as(client, batch, output).await
}

/// Reads every result, and fails unless each task has exactly one, in which it has printed `stdout`.
pub async fn collect_as(
    client: &Client,
    batch: &Batch,
    stdout: impl Fn(u64) -> Vec<u8>,
) -> Result<()> {
    let (mut seen, mut pages) =
        (vec![false; batch.tasks as usize], client.batch_results(&batch.id, 0, true));
    while let Some(page) = pages.next().await? {
        for result in page.results {
            let number: usize = result
                .result
                .as_ref()
                .and_then(|result| result.id.strip_prefix("task-")?.parse().ok())
                .context("a strange id")?;
            ensure!(!std::mem::replace(&mut seen[number], true), "task {number} has two results");
            check_as(number as u64, result, &stdout(number as u64))?;
        }
    }
    ensure!(seen.iter().all(|&seen| seen), "a task has no result");
    Ok(())
}
