//! What the worker runs now, and what it must not.

use std::time::Duration;

use mayfly_proto::types::{Revocation, WorkerInfo};
use mayfly_proto::unix_time;
use tokio::sync::watch;
use tokio::time::timeout;

/// A deadline is on the wall clock, which may jump.
const LONGEST_SLEEP: Duration = Duration::from_secs(1);

pub struct Platform {
    pub info: WorkerInfo,
    pub revocations: Vec<Revocation>,
}

impl Platform {
    /// Of those that cover a VM of this guest kernel here, the one whose deadline comes first.
    pub fn revocation(&self, kernel: &str) -> Option<&Revocation> {
        let covering = self.revocations.iter().filter(|one| one.covers_vm(kernel, &self.info));
        covering.min_by_key(|revocation| revocation.deadline_unix_ms)
    }

    /// Returns once a VM of this guest kernel has no more than `notice` left to run.
    pub async fn nears_deadline(
        mut platform: watch::Receiver<Self>,
        kernel: &str,
        notice: Duration,
    ) -> Revocation {
        loop {
            let revocation = platform.borrow_and_update().revocation(kernel).cloned();
            let change = async {
                if platform.changed().await.is_err() {
                    std::future::pending().await
                }
            };
            let Some(revocation) = revocation else {
                change.await;
                continue;
            };
            let deadline = Duration::from_millis(revocation.deadline_unix_ms);
            match deadline.saturating_sub(unix_time() + notice) {
                Duration::ZERO => return revocation,
                left => drop(timeout(left.min(LONGEST_SLEEP), change).await),
            }
        }
    }
}
