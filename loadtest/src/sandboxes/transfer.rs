//! One large file into a sandbox and out of it.

use std::time::Duration;

use anyhow::{Result, ensure};
use bytes::Bytes;
use mayfly_client::{Client, Input};
use mayfly_proto::id::SandboxId;
use mayfly_proto::types::{Builtin, Command};

use super::baseline::Channels;
use super::{create, exec, medians, timed};
use crate::dev::Dev;
use crate::heard::{shell, streamed};
use crate::measure::Measure;
use crate::pools::{USUAL_POOL, until_warm};

pub const MIB: usize = 64;
pub const BYTES: usize = MIB << 20;

pub async fn measure(
    prefix: &str,
    dev: &Dev,
    client: &Client,
    baseline: &Channels,
) -> Result<Vec<Measure>> {
    let (id, folder) = (create(client, 0).await?, crate::scratch()?);
    let [source, back] = ["source", "back"].map(|name| folder.path().join(name));
    std::fs::write(&source, vec![1; BYTES])?;
    let mut archive = tar::Builder::new(Vec::new());
    archive.append_path_with_name(&source, "task/file")?;
    let archive = Bytes::from(archive.into_inner()?);
    until_warm(client, USUAL_POOL).await?;

    let clear = || exec(client, &id, shell("rm file"), Input::default());
    let api = medians(async || {
        let times = through_api(client, &id, archive.clone()).await?;
        clear().await.and(Ok(times))
    });
    let api = api.await?;
    let cli = medians(async || {
        let cp = |words: String| timed(async move { dev.mayfly(&format!("sandbox cp {words}")) });
        let (_, inward) = cp(format!("{} {id}:file", source.display())).await?;
        let (_, outward) = cp(format!("{id}:file {}", back.display())).await?;
        std::fs::remove_file(&back)?;
        clear().await.and(Ok([inward, outward]))
    });
    let cli = cli.await?;
    client.kill_sandbox(&id).await?;

    let (rate, mut measures) = (|ms: f64| MIB as f64 * 1000.0 / ms, Vec::new());
    for (rank, (channel, raw)) in baseline.iter().enumerate() {
        for (interface, times) in [("api", api), ("cp", cli)] {
            for (index, way) in ["in", "out"].into_iter().enumerate() {
                let name = format!("{prefix}/file-{way}/{interface}/vs-{channel}/mib_per_s");
                let measure = Measure::new(name, rate(times[index])).against(rate(raw[index]));
                measures.push(if rank == 0 {
                    measure.at_least(0.8 * rate(raw[index]))
                } else {
                    measure
                });
            }
        }
    }
    Ok(measures)
}

async fn through_api(client: &Client, id: &SandboxId, archive: Bytes) -> Result<[Duration; 2]> {
    let nothing = Command {
        argv: vec!["copy".into()],
        builtin: Builtin::Nothing.into(),
        ..Command::default()
    };
    let input = Input { stdin: None, files: streamed(archive) };
    let (_, inward) = timed(exec(client, id, nothing.clone(), input)).await?;
    let fetch = Command { outputs: vec!["file".into()], ..nothing };
    let (bytes, outward) = timed(exec(client, id, fetch, Input::default())).await?;
    ensure!(bytes > BYTES, "only {bytes} bytes came back");
    Ok([inward, outward])
}
