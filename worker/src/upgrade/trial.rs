//! What a new version must get through before it meets a user's task.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use mayfly_proto::types::Spec;
use tokio::time::{Instant, timeout_at};

use crate::agent::Agent;
use crate::factory::{Vm, while_alive};
use crate::image::{Kernel, Root};
use crate::jail::Share;
use crate::pool::Pool;

/// For each of the gate's two commands.
const COMMAND_LIMIT: Duration = Duration::from_secs(300);
/// A user's start command must not hold an upgrade up until the rollout gives up on it.
const KIND_LIMIT: Duration = Duration::from_secs(120);
const ALL_KINDS_LIMIT: Duration = Duration::from_secs(300);

/// The gate's task, in a VM of the default kind.
pub async fn pass_gate(
    pool: &Arc<Pool>,
    kernel: &Kernel,
    check: &[String],
    share: Share,
) -> Result<()> {
    let factory = &pool.factory;
    let (spec, root) = factory.default_kind()?;
    // With no room, it runs all the same: it is one small VM.
    let _room = pool.reserve(&spec);
    let _kept = factory.snapshot(&spec, &root, kernel, share).await?;
    let staged = factory.stage(&spec, &root, kernel).await?;
    let Vm { jail, agent, wire } = factory.launch(&spec, &root, staged).await?;
    // Its connections are then refused at once.
    drop(wire);
    let uname = agent.run_to_end(Agent::own_command(&["uname", "-r"])?);
    let uname = while_alive(&jail, COMMAND_LIMIT, uname).await.context("the gate's task failed")?;
    ensure!(
        uname.has_succeeded() && uname.last_words.trim_ascii() == kernel.version.as_bytes(),
        "the guest is not running {}: `uname -r` {uname}",
        kernel.version
    );
    if !check.is_empty() {
        let checked = agent.run_to_end(Agent::own_command(check)?);
        let checked = while_alive(&jail, COMMAND_LIMIT, checked).await;
        let checked = checked.context("the gate's check failed")?;
        ensure!(checked.has_succeeded(), "the gate's check {checked}");
    }
    Ok(())
}

/// Bakes each kind that is pooled, or comes to be meanwhile, and returns those that started. One that
/// does not is no proof against the version: its tasks will count in the rollout's tally.
pub async fn bake_kinds(pool: &Arc<Pool>, kernel: &Kernel, share: Share) -> Vec<(Spec, Arc<Root>)> {
    let (mut tried, mut baked, end) =
        (HashSet::new(), Vec::new(), Instant::now() + ALL_KINDS_LIMIT);
    // The gate has baked this one, so no other can use up its time.
    baked.extend(pool.factory.default_kind());
    tried.extend(baked.iter().map(|(spec, _)| spec.clone()));
    while let Some((spec, root)) =
        pool.kinds_in_demand().into_iter().find(|(spec, _)| !tried.contains(spec))
        && Instant::now() < end
    {
        tried.insert(spec.clone());
        let bake = async {
            let _room = pool.reserve(&spec).context("real work leaves no room for it")?;
            let bake = pool.factory.snapshot(&spec, &root, kernel, share);
            timeout_at(end.min(Instant::now() + KIND_LIMIT), bake)
                .await
                .context("it took too long")?
        };
        match bake.await {
            Ok(_) => baked.push((spec, root)),
            Err(error) => {
                tracing::warn!("{} gets no pool on {}: {error:#}", spec.template, kernel.version);
            }
        }
    }
    baked
}
