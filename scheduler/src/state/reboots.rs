//! Whether a saved VM goes on from its memory, or boots its disk. That is worked out anew each time
//! that it might be placed, so it follows the fleet for as long as the VM waits.

use mayfly_proto::public::Privilege;
use mayfly_proto::types::Part;

use super::{Host, State};
use crate::format::{Records, Single, Worker};

impl Single {
    /// Of one that waits, only its caller's wish is known.
    pub(crate) fn boots_disk(&self) -> bool {
        self.reboots || self.worker() != 0 && !self.rebooted.is_empty()
    }
}

impl Records {
    /// Empty if it has never been saved.
    pub fn saved_kernel(&self, single: &Single) -> &str {
        self.saved(&single.saved).map_or("", |saved| &saved.kernel)
    }
}

impl State {
    /// What a single that is on no worker would ask of one now, and why it would boot its disk, if it
    /// would. `kernel` is the one in its saved memory.
    pub fn plan_start<'a>(
        &self,
        single: &'a Single,
        kernel: &str,
        unix_ms: u64,
    ) -> (Host<'a>, Option<String>) {
        match self.has_rollouts().then(|| self.why_reboot(single, kernel, unix_ms)).flatten() {
            Some(reason) => (single.host_for_disk(), Some(reason)),
            None => (single.host(), None),
        }
    }

    fn why_reboot(&self, single: &Single, kernel: &str, unix_ms: u64) -> Option<String> {
        if single.machine.is_empty() {
            return None;
        }
        if let Some(revocation) = self.records.revocation(Part::GuestKernel, kernel) {
            return Some(format!("its guest kernel {}", revocation.explanation()));
        }
        if single.reboots {
            return Some("its caller asked for that".into());
        }
        let may_emulate = self.records.tenants[&single.tenant].may(Privilege::Emulated, unix_ms);
        // A resume waits for a worker that is out of service. A move can't: its callers are waiting,
        // and the worker that it has just left is one of those.
        let counts = |worker: &&Worker| {
            !worker.lost && !(single.is_moving() && (worker.cordoned || worker.upgrading))
        };
        let mut infos = self.records.workers.values().filter(counts).flat_map(|one| &one.info);
        let host = single.host_for_memory();
        let fits = infos.any(|info| self.records.may_start(info, single.spec(), host, may_emulate));
        (!fits).then(|| {
            "no worker that could take it had the CPU model, host kernel and VMM that it was saved with"
                .into()
        })
    }
}
