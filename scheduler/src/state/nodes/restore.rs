//! A state that comes from a backup.

use mayfly_proto::fleet::Member;
use mayfly_proto::types::{Exit, Outcome, Spec};

use crate::format::{Scheduler, Stop};
use crate::state::deeds::deed;
use crate::state::{Effects, State, short_hash};

/// More tries than any one job can have had since a backup.
const RESTORE_LEAP: u32 = 1 << 20;

/// The end of a job that may have run since the backup, and must not run twice.
pub(in crate::state) fn restored() -> Exit {
    Exit::because(Outcome::InfraError, "the fleet was restored from a backup")
}

impl State {
    /// Makes a restored state the start of a new group of one. Much may have happened since it was
    /// saved, so whatever must not run twice is not started, and workers are asked again.
    pub(crate) fn refound(&mut self, mut founder: Member) -> (u64, Effects) {
        let mut effects = Effects::default();
        self.roster().schedulers.iter().for_each(|member| self.drop_scheduler(member.raft_id));
        self.records.counter += u64::from(RESTORE_LEAP);
        self.records.attempt_floor += RESTORE_LEAP;
        // Each restore makes a new key, even from the same backup.
        self.begin_epoch(short_hash(&founder.public_key));
        founder.raft_id = self.next_number();
        let raft_id = founder.raft_id;
        self.records.schedulers.insert(
            founder.name.clone(),
            Scheduler { member: Some(founder), ..Scheduler::default() },
        );
        self.records.workers.values_mut().for_each(|worker| worker.doubtful = true);
        for batch in self.records.batches.values_mut() {
            batch.restored = batch.shapes.iter().any(Spec::forbids_repeating);
        }
        effects.audit.add(deed("restore", "", ""));
        let advice = "once every worker is back, run `mayfly rollout resume`";
        self.halt(format!("{}; {advice}", restored().reason), &mut effects);
        self.forget_guest_kernel(&mut effects);
        self.pause_tour();
        let unsafe_to_start = self.records.singles.iter().filter(|(_, single)| {
            single.is_waiting() && (single.inputs.is_none() || single.spec().forbids_repeating())
        });
        for id in Vec::from_iter(unsafe_to_start.map(|(id, _)| id.clone())) {
            if self.records.singles[&id].is_resuming {
                self.give_up_resuming(Stop { id, reason: restored().reason }, &mut effects);
            } else {
                self.withdraw_single(&id, restored(), &mut effects);
            }
        }
        self.write_audit(&mut effects);
        (raft_id, effects)
    }
}
