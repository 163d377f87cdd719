//! Joining the fleet, and being removed from it.

use mayfly_proto::fleet::{JoinRequest, Member};
use mayfly_proto::types::Role;
use tonic::Status;

use crate::format::{Scheduler, Worker};
use crate::state::{Effects, State};

const MAX_SCHEDULERS: usize = 9;
const MAX_WORKERS: u32 = 20_000;

impl State {
    pub(in crate::state) fn join(
        &mut self,
        request: JoinRequest,
        effects: &mut Effects,
    ) -> Result<(), Status> {
        let (role, unix_ms) = (request.role(), self.time().unix_ms);
        let JoinRequest { secret, name, public_key, address, .. } = request;
        self.refuse_quarantined_key(&public_key)?;
        let token =
            self.records.join_tokens.get(&secret).filter(|token| token.expires_unix_ms > unix_ms);
        let token = token
            .filter(|token| token.key.is_empty() || self.live_key(&token.key, unix_ms).is_ok());
        let token =
            token.ok_or(Status::permission_denied("the join token has expired; make a new one"))?;
        if token.role() != role {
            return Err(Status::permission_denied(format!(
                "the join token is for a {}",
                token.role().name()
            )));
        }
        if self.records.revoked_schedulers.contains(&public_key) {
            return Err(Status::permission_denied(
                "this node was removed; join with an empty folder",
            ));
        }
        let scheduler = self
            .records
            .schedulers
            .get(&name)
            .map(|known| (Role::Scheduler, &known.member().public_key));
        match scheduler.or(self.worker_named(&name).map(|known| (Role::Worker, &known.public_key)))
        {
            Some(known) if known == (role, &public_key) => return Ok(()),
            Some(_) => {
                let refusal = format!(
                    "the fleet has a node called {name}; pass another --name, or run `mayfly node remove {name}`"
                );
                return Err(Status::already_exists(refusal));
            }
            None => {}
        }
        let full = || {
            Status::resource_exhausted(format!(
                "a fleet has at most {MAX_SCHEDULERS} schedulers and {MAX_WORKERS} workers"
            ))
        };
        if role == Role::Worker {
            let mut taken = self.records.workers.keys();
            let number =
                (1..=MAX_WORKERS).find(|number| taken.next() != Some(number)).ok_or_else(full)?;
            self.index.add_worker(&name, number);
            self.records.workers.insert(
                number,
                Worker { name, public_key, joined_with: secret, ..Worker::default() },
            );
        } else if self.records.schedulers.len() < MAX_SCHEDULERS {
            let member = Some(Member {
                raft_id: self.next_number(),
                name: name.clone(),
                address,
                public_key,
            });
            self.records
                .schedulers
                .insert(name, Scheduler { member, joined_with: secret, ..Scheduler::default() });
            effects.roster_changed = true;
        } else {
            return Err(full());
        }
        Ok(())
    }

    /// A scheduler stays until Raft has let it go, since its vote may be needed for that.
    pub(in crate::state) fn remove_node(
        &mut self,
        name: &str,
        effects: &mut Effects,
    ) -> Result<(), Status> {
        let others_stay = self
            .records
            .schedulers
            .iter()
            .any(|(other, scheduler)| other != name && !scheduler.leaving);
        // Whoever has the node may have its token too.
        let scheduler = self.records.schedulers.get(name).map(|scheduler| &scheduler.joined_with);
        if let Some(token) =
            scheduler.or(self.worker_named(name).map(|worker| &worker.joined_with)).cloned()
        {
            self.records.join_tokens.remove(&token);
        }
        match self.records.schedulers.get_mut(name) {
            Some(scheduler) if others_stay => scheduler.leaving = true,
            Some(_) => {
                return Err(Status::failed_precondition(format!("{name} is the last scheduler")));
            }
            None => {
                // So that no rollout's gate blames a version for what fails here.
                self.worker_mut(name).into_iter().for_each(|(_, worker)| worker.cordoned = true);
                self.lose(name, "was removed from the fleet", effects);
                if let Some(&number) = self.index.worker_numbers.get(name) {
                    self.drop_step(number);
                    self.records.workers.remove(&number);
                }
                self.index.remove_worker(name);
                effects.hosts_changed = true;
            }
        }
        Ok(())
    }

    pub(crate) fn drop_scheduler(&mut self, raft_id: u64) {
        let dropped = self
            .records
            .schedulers
            .extract_if(.., |_, scheduler| scheduler.member().raft_id == raft_id);
        self.records
            .revoked_schedulers
            .extend(dropped.map(|(_, scheduler)| scheduler.member().public_key.clone()));
        self.gather_region_addresses();
    }
}
