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
        self.earliest(kernel, &self.info)
    }

    fn earliest(&self, kernel: &str, host: &WorkerInfo) -> Option<&Revocation> {
        let covering = self.revocations.iter().filter(|one| one.covers_vm(kernel, host));
        covering.min_by_key(|revocation| revocation.deadline_unix_ms)
    }

    /// Returns once a VM of this guest kernel and VMM has no more than `notice` left to run.
    pub async fn nears_deadline(
        mut platform: watch::Receiver<Self>,
        kernel: &str,
        vmm_version: &str,
        notice: Duration,
    ) -> Revocation {
        loop {
            let revocation = {
                let now = platform.borrow_and_update();
                let known = [vmm_version, &now.info.vmm_version]
                    .into_iter()
                    .find(|version| !version.is_empty());
                let (vmm_version, host_kernel) =
                    (known.unwrap_or_default().into(), now.info.host_kernel.clone());
                now.earliest(
                    kernel,
                    &WorkerInfo { vmm_version, host_kernel, ..WorkerInfo::default() },
                )
                .cloned()
            };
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

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use mayfly_proto::types::Part;

    use super::*;

    #[test]
    fn a_vm_is_judged_by_the_firecracker_that_started_it() {
        let revoked = Revocation {
            version: "v1.17.0".into(),
            parts: vec![Part::Firecracker.into()],
            ..Revocation::default()
        };
        let info =
            WorkerInfo { vmm_version: "Firecracker v1.18.0".into(), ..WorkerInfo::default() };
        let platform = watch::Sender::new(Platform { info, revocations: vec![revoked] });
        let is_due = |vmm| {
            Platform::nears_deadline(platform.subscribe(), "k", vmm, Duration::ZERO)
                .now_or_never()
                .is_some()
        };
        assert_eq!(
            ["Firecracker v1.17.0", "Firecracker v1.18.0", ""].map(is_due),
            [true, false, false]
        );
    }
}
