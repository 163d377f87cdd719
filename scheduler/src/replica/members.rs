//! Brings Raft's membership into line with the state's list of schedulers, one step at a time.

use anyhow::Result;
use mayfly_proto::fleet::Presence;
use raft::ProgressState;
use raft::prelude::{ConfChange, ConfChangeType};

use super::{Io, Replica};

const ALIVE_TICKS: u64 = 40;
/// How many entries a learner may trail by when it becomes a voter.
const CAUGHT_UP: u64 = 8;

impl<I: Io> Replica<I> {
    fn is_alive(&self, id: u64) -> bool {
        id == self.raft.raft.id
            || self.peers_heard_at.get(&id).is_some_and(|heard| self.ticks - heard <= ALIVE_TICKS)
    }

    fn matched(&self, id: u64) -> u64 {
        self.raft.raft.prs().get(id).map_or(0, |progress| progress.matched)
    }

    /// Says whether it has proposed a change, or begun to hand over.
    pub(super) fn change_members(&mut self) -> Result<bool> {
        let conf = &self.raft.store().conf_state;
        let step = |(node_id, leaving): (u64, bool)| {
            let others = conf.voters.iter().filter(|&&voter| voter != node_id);
            let change_type = if leaving {
                // Its leaving must not take the quorum along.
                let alive = others.clone().filter(|&&voter| self.is_alive(voter)).count();
                (2 * alive > others.count()).then_some(ConfChangeType::RemoveNode)?
            } else if conf.learners.contains(&node_id) {
                let matched = self.matched(node_id);
                let is_ready =
                    matched > 0 && matched + CAUGHT_UP >= self.applied.0 && self.is_alive(node_id);
                is_ready.then_some(ConfChangeType::AddNode)?
            } else {
                (!conf.voters.contains(&node_id)).then_some(ConfChangeType::AddLearnerNode)?
            };
            Some(ConfChange { change_type, node_id, ..ConfChange::default() })
        };
        let state = self.state.read();
        let change = state
            .records
            .schedulers
            .values()
            .map(|one| (one.member().raft_id, one.leaving))
            .find_map(step);
        drop(state);
        match change {
            Some(change) if change.node_id == self.raft.raft.id => Ok(self.hand_over()),
            Some(change) => Ok(self.raft.propose_conf_change(Vec::new(), change).map(|()| true)?),
            None => Ok(false),
        }
    }

    /// Passes leadership to the best of the other voters, and says whether there is one.
    pub fn hand_over(&mut self) -> bool {
        let state = self.state.read();
        let staying = state.records.schedulers.values().filter(|scheduler| !scheduler.leaving);
        let voters = staying
            .map(|scheduler| scheduler.member().raft_id)
            .filter(|id| self.raft.store().conf_state.voters.contains(id));
        let heir = voters
            .filter(|&id| id != self.raft.raft.id && self.is_alive(id))
            .max_by_key(|&id| self.matched(id));
        drop(state);
        heir.filter(|_| self.leader.is_some()).map(|heir| self.raft.transfer_leader(heir)).is_some()
    }

    /// Compacting past a peer that is catching up would send it back to the start.
    pub(super) fn oldest_entry_needed(&self) -> u64 {
        let peers = self
            .raft
            .raft
            .prs()
            .iter()
            .filter(|(id, _)| self.leader.is_some() && self.is_alive(**id));
        let needs = peers.map(|(_, progress)| match progress.state {
            ProgressState::Snapshot => progress.pending_snapshot,
            ProgressState::Replicate => progress.matched,
            ProgressState::Probe => progress.next_idx - 1,
        });
        needs.min().unwrap_or(u64::MAX)
    }

    /// By how many entries the last replica trails this one, if this one leads.
    pub fn greatest_lag(&self) -> Option<u64> {
        let progress = self.raft.raft.prs().iter().filter(|_| self.leader.is_some());
        progress.map(|(_, progress)| self.applied.0.saturating_sub(progress.matched)).max()
    }

    /// `None` unless this replica leads.
    pub fn presence(&mut self) -> Option<Presence> {
        let workers = self.lead(|leader, state| leader.pools(state))?;
        let conf = &self.raft.store().conf_state;
        let voters = conf
            .voters
            .iter()
            .map(|&id| (id, if id == self.raft.raft.id { "leader" } else { "follower" }));
        let members = voters.chain(conf.learners.iter().map(|&id| (id, "learner")));
        let schedulers = members
            .filter(|&(id, _)| self.is_alive(id))
            .map(|(id, role)| (id, role.into()))
            .collect();
        Some(Presence { workers, schedulers })
    }
}
