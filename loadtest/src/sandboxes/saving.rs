//! Pauses, resumes and forks. Each is a sandbox's first save, so all that it has dirtied is new.

use std::time::Duration;

use anyhow::Result;
use mayfly_client::{Client, Input};
use mayfly_proto::id::SandboxId;
use mayfly_proto::public::ForkRequest;

use super::baseline::{FULL_DIRTY_MIB, FULL_MEMORY_MIB};
use super::{create, dirty, exec, medians, timed};
use crate::measure::Measure;
use crate::pools::{USUAL_POOL, until_warm};

pub async fn measure(prefix: &str, client: &Client, full_ms: Option<f64>) -> Result<Vec<Measure>> {
    if full_ms.is_none() {
        eprintln!("only Firecracker has the full snapshot to compare with, so that is skipped");
    }
    let mut measures = Vec::new();
    for (memory_mib, dirty) in
        [(512, &[FULL_DIRTY_MIB][..]), (FULL_MEMORY_MIB, &[0, FULL_DIRTY_MIB, 200])]
    {
        let [first, _] = pause_and_resume(client, memory_mib, 0).await?;
        let name = format!("{prefix}/{memory_mib}M/first-pause_ms");
        measures.push(Measure::new(name, first.as_secs_f64() * 1000.0));
        for &dirty_mib in dirty {
            let [pause, resume] =
                medians(async || pause_and_resume(client, memory_mib, dirty_mib).await).await?;
            let [one] = medians(async || fork(client, memory_mib, dirty_mib, 1).await).await?;
            if memory_mib < FULL_MEMORY_MIB {
                let [ten] = medians(async || fork(client, memory_mib, dirty_mib, 10).await).await?;
                measures.push(Measure::new(
                    format!("{prefix}/{memory_mib}M/{dirty_mib}M-dirty/fork-10_ms"),
                    ten,
                ));
            }
            let full_ms =
                full_ms.filter(|_| (memory_mib, dirty_mib) == (FULL_MEMORY_MIB, FULL_DIRTY_MIB));
            for (what, ms, baseline) in
                [("pause", pause, full_ms), ("resume", resume, None), ("fork-1", one, full_ms)]
            {
                let measure = Measure::new(
                    format!("{prefix}/{memory_mib}M/{dirty_mib}M-dirty/{what}_ms"),
                    ms,
                );
                measures.push(match baseline {
                    Some(full_ms) => measure.against(full_ms).at_most(full_ms / 5.0),
                    None => measure,
                });
            }
        }
    }
    Ok(measures)
}

async fn dirtied(client: &Client, memory_mib: u64, dirty_mib: u64) -> Result<SandboxId> {
    let id = create(client, memory_mib).await?;
    exec(client, &id, dirty(dirty_mib), Input::default()).await?;
    until_warm(client, USUAL_POOL).await?;
    Ok(id)
}

async fn pause_and_resume(
    client: &Client,
    memory_mib: u64,
    dirty_mib: u64,
) -> Result<[Duration; 2]> {
    let id = dirtied(client, memory_mib, dirty_mib).await?;
    let (_, pause) = timed(client.pause_sandbox(&id)).await?;
    until_warm(client, USUAL_POOL).await?;
    let (_, resume) = timed(client.resume_sandbox(&id, None, false)).await?;
    client.kill_sandbox(&id).await?;
    Ok([pause, resume])
}

async fn fork(
    client: &Client,
    memory_mib: u64,
    dirty_mib: u64,
    count: u32,
) -> Result<[Duration; 1]> {
    let id = dirtied(client, memory_mib, dirty_mib).await?;
    let request = ForkRequest { id: id.to_string(), count, ..ForkRequest::default() };
    let (copies, took) = timed(client.fork_sandbox(request)).await?;
    for copy in copies {
        client.kill_sandbox(&copy.id.parse()?).await?;
    }
    client.kill_sandbox(&id).await?;
    Ok([took])
}
