//! Applies a committed entry, and carries out its effects.

use anyhow::{Context, Result};
use mayfly_telemetry::trace::{self, Trace};
use prost::Message as _;
use protobuf::Message as _;
use raft::StateRole;
use raft::prelude::{ConfChange, ConfChangeType, Entry, EntryType};

use super::{Clock, Commit, Io, Leader, Notice, Replica};
use crate::format;

impl<I: Io> Replica<I> {
    pub(super) fn apply(&mut self, entry: Entry, clock: Clock) -> Result<()> {
        if entry.term > self.applied.1 {
            self.requests.reach_term(entry.term);
        }
        self.applied = (entry.index, entry.term);
        self.since_checkpoint.0 += entry.data.len() + 256;
        if entry.entry_type == EntryType::EntryConfChange {
            self.apply_membership(&ConfChange::parse_from_bytes(&entry.data)?)?;
        } else if !entry.data.is_empty() {
            let entry = format::Entry::decode(entry.data).context("a log entry does not decode")?;
            self.apply_commands(entry, clock)?;
        }
        if self.leader.is_none() && self.role() == (StateRole::Leader, self.applied.1) {
            let leader = Leader::new(&self.state.read(), &self.tuning, clock);
            self.last_led = Some((self.applied.1, leader.uptime_offset_us));
            self.leader = Some(leader);
        }
        Ok(())
    }

    fn apply_membership(&mut self, change: &ConfChange) -> Result<()> {
        self.raft.mut_store().conf_state = self.raft.apply_conf_change(change)?;
        if change.change_type == ConfChangeType::RemoveNode {
            self.state.write().drop_scheduler(change.node_id);
            self.announce_roster();
            // Its predecessor proposed this, and raft-rs would have it lead a group that it is not in.
            if change.node_id == self.raft.raft.id && self.role().0 == StateRole::Leader {
                let before = self.role();
                self.raft.raft.become_follower(before.1, 0);
                self.notice_change_from(before);
            }
        }
        Ok(())
    }

    fn apply_commands(&mut self, entry: format::Entry, clock: Clock) -> Result<()> {
        let mut state = self.state.write();
        let own_term = self.last_led.filter(|(term, _)| *term == self.applied.1);
        let commit = own_term.map(|(_, offset_us)| {
            let now_us = clock.monotonic_us.wrapping_add(offset_us);
            let uptime_us = entry.time.unwrap_or_default().uptime_us;
            Commit { uptime_us, took_us: now_us.saturating_sub(uptime_us) }
        });
        state.sampler = (commit.is_some() && trace::is_enabled()).then_some(Trace::of);
        let effects = state.apply(entry);
        // Under the lock, so that no reader knows of a frame that is not there yet.
        for (file, (offset, frames)) in &effects.writes {
            self.io.write_archive(*file, *offset, frames)?;
        }
        drop(state);
        if let Some(leader) = &mut self.leader {
            if effects.software_changed {
                leader.send_software(&self.state.read());
            }
            if effects.hosts_changed {
                leader.send_hosts(&self.state.read());
            }
            leader.give_orders(effects.orders, &self.state.read(), &self.io);
        }
        effects
            .replies
            .into_iter()
            .for_each(|(origin, sequence, reply)| self.requests.answer(origin, sequence, reply));
        self.io.announce(Notice::Touched(effects.touched));
        self.io.record(effects.chronicle, commit);
        if effects.roster_changed {
            self.announce_roster();
        }
        Ok(())
    }

    fn announce_roster(&mut self) {
        self.io.announce(Notice::RosterChanged);
        self.lead(Leader::send_roster);
        self.lead(Leader::send_hosts);
    }
}
