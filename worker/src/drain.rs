//! A worker's last moments before a restart: no new work, and time for its tasks to end.
//!
//! The leader keeps that a worker drains with its session, so the next start is not affected.

use std::collections::HashSet;
use std::time::Duration;

use tokio::time::{sleep, timeout};

use crate::node::Node;

/// Placements that the leader made before it heard are still on their way.
const LAST_ASSIGNMENTS: Duration = Duration::from_millis(250);

/// Returns once each task's result is committed and its output taken, or after `limit`.
pub async fn drain(node: &Node, limit: Duration) {
    node.around.news.announce_drain();
    let mut held = node.sandboxes.subscribe();
    // These ended earlier, and their callers may never come back for the output.
    let abandoned: HashSet<_> = held
        .borrow()
        .iter()
        .filter(|(_, sandbox)| sandbox.state.borrow().forgotten)
        .map(|(attempt, _)| attempt.clone())
        .collect();
    let unfinished = || {
        let all = node.sandboxes.borrow();
        all.iter().filter(|(attempt, one)| one.is_task() && !abandoned.contains(attempt)).count()
    };
    tracing::info!("draining: waiting up to {limit:?} for {} tasks", unfinished());
    let all_finished = async {
        sleep(LAST_ASSIGNMENTS).await;
        while unfinished() > 0 && held.changed().await.is_ok() {}
    };
    match timeout(limit, all_finished).await {
        Ok(()) => tracing::info!("drained"),
        Err(_) => tracing::info!("leaving {} tasks to the next start", unfinished()),
    }
}
