//! Snapshots and forks: sandboxes that start as copies of another.

use futures_util::future::{join_all, try_join_all};
use mayfly_proto::fleet::SaveRequest;
use mayfly_proto::limits::{FORKS, MAX_NAME_BYTES, require};
use mayfly_proto::public::{ForkRequest, Sandbox, Snapshot, SnapshotRequest};
use mayfly_proto::types::{Egress, Saved, Spec};
use mayfly_proto::{id, unix_ms};
use mayfly_scheduler::Found;
use mayfly_scheduler::format::command::Op;
use mayfly_scheduler::format::{Keepsakes, Named, Single, Source, Submit, TakeSnapshot};
use mayfly_scheduler::state::{State, lay_tags, reused_key, short_hash};
use tonic::{Code, Status};

use crate::auth::Caller;
use crate::sandboxes::check_lifetime;
use crate::telemetry::Admission;
use crate::{Gateway, fingerprint, settings};

/// The id that a tenant's snapshot of this name has, if there is one.
pub fn id_of_snapshot(state: &State, name: &str) -> String {
    state.qualify(format!("n{:.23}", id::digest(name)))
}

impl Gateway {
    /// The sandbox as it is now. A paused one needs no worker. Unless `copies` is zero, its worker
    /// may keep it for that many, and not store it.
    async fn source(&self, caller: &Caller, id: &str, copies: u32) -> Result<Source, Status> {
        loop {
            let how = SaveRequest { copies, ..SaveRequest::default() };
            if let Some((saved, target)) = self.save(caller, id, how).await? {
                return Ok(Source { id: id.into(), saved: Some(saved), worker: target.worker });
            }
            let state = self.scheduler.state();
            if let Some(single) = state.records.singles.get(id).filter(|single| single.paused) {
                let saved = state.records.saved(&single.saved).cloned();
                return Ok(Source { id: id.into(), saved, worker: single.saved_on.clone() });
            }
        }
    }

    pub async fn snapshot_sandbox(
        &self,
        caller: &Caller,
        SnapshotRequest { id: sandbox_id, idempotency_key, name, boots_afresh }: SnapshotRequest,
    ) -> Result<Snapshot, Status> {
        let is_plain = name.bytes().all(|byte| byte.is_ascii_graphic());
        require(is_plain && name.len() <= MAX_NAME_BYTES, || {
            format!("a snapshot's name has at most {MAX_NAME_BYTES} ASCII characters, and no space")
        })?;
        let id = match name.as_str() {
            "" => self.id_for('v', caller, &idempotency_key)?,
            name => id_of_snapshot(&self.scheduler.state(), name),
        };
        let tenant = &caller.tenant;
        if !self.scheduler.state().has_snapshot(tenant, &id, &sandbox_id)? {
            let original = self.record_of(caller, &sandbox_id).await?;
            let env = original.settings.unwrap_or_default().env;
            let keepsakes = Keepsakes { name, env, boots_afresh };
            let take = TakeSnapshot {
                keepsakes: (keepsakes != Keepsakes::default()).then_some(keepsakes),
                tenant: tenant.clone(),
                id: id.clone(),
                spec: original.spec.map(|spec| Spec { egress: None, ..spec }),
                source: Some(self.source(caller, &sandbox_id, 0).await?),
            };
            self.scheduler.propose(&caller.key, Op::TakeSnapshot(take)).await?;
        }
        let state = self.scheduler.state();
        Ok(state.snapshot_view(&id, state.snapshot(tenant, &id)?))
    }

    pub fn list_snapshots(&self, caller: &Caller) -> Vec<Snapshot> {
        let state = self.scheduler.state();
        let own = state.records.tenants[&caller.tenant].snapshots.iter();
        let mut snapshots = Vec::from_iter(own.map(|(id, one)| state.snapshot_view(id, one)));
        drop(state);
        snapshots.sort_by_key(|snapshot| snapshot.created_unix_ms);
        snapshots
    }

    pub async fn delete_snapshot(&self, caller: &Caller, id: String) -> Result<(), Status> {
        if self.scheduler.state().snapshot(&caller.tenant, &id).is_err() {
            return Ok(());
        }
        let named = Named { tenant: caller.tenant.clone(), name: id };
        self.scheduler.propose(&caller.key, Op::DeleteSnapshot(named)).await.map(drop)
    }

    /// Whether this very request has been admitted before.
    async fn is_repeat(&self, caller: &Caller, id: &str, request: u64) -> Result<bool, Status> {
        let earlier = match self.scheduler.find(&caller.tenant, id, |_, one| one.fingerprint).await
        {
            Ok(Found::Live(earlier)) => earlier,
            Ok(Found::Finished(finished)) => finished.fingerprint,
            Err(status) if status.code() == Code::NotFound => return Ok(false),
            Err(status) => return Err(status),
        };
        if earlier == request { Ok(true) } else { Err(reused_key()) }
    }

    pub async fn submit_copy(
        &self,
        caller: &Caller,
        idempotency_key: &str,
        mut single: Single,
        snapshot: &str,
    ) -> Result<String, Status> {
        let id = self.id_for('s', caller, idempotency_key)?;
        single.fingerprint = fingerprint(&single) ^ short_hash(snapshot);
        let asked = single.spec.take().unwrap_or_default();
        require(asked.machine() == Spec::default(), || {
            "a copy has its snapshot's template, size and profile, so they can't be set".into()
        })?;
        self.scheduler.barrier().await?;
        if self.is_repeat(caller, &id, single.fingerprint).await? {
            return Ok(id);
        }
        let (mut spec, source, keepsakes) = {
            let state = self.scheduler.state();
            let kept = state.snapshot(&caller.tenant, snapshot)?;
            let (saved, worker) = (state.records.saved(&kept.saved).cloned(), kept.worker.clone());
            let source = Source { id: snapshot.into(), saved, worker };
            (
                kept.spec.clone().unwrap_or_default(),
                source,
                kept.keepsakes.clone().unwrap_or_default(),
            )
        };
        let mut own = single.settings.take().unwrap_or_default();
        own.env = keepsakes.env.into_iter().chain(own.env).collect();
        (single.settings, single.reboots) = (settings::resolved(own)?, keepsakes.boots_afresh);
        spec.egress = asked.egress;
        if !asked.labels.is_empty() {
            spec.labels = asked.labels;
        }
        if !asked.agent.is_empty() {
            spec.agent = asked.agent;
        }
        (single.spec, single.tenant) = (Some(spec.resolved()?), caller.tenant.clone());
        self.submit_copies(caller, std::slice::from_ref(&id), single, source).await?;
        Ok(id)
    }

    async fn submit_copies(
        &self,
        caller: &Caller,
        ids: &[String],
        mut single: Single,
        source: Source,
    ) -> Result<(), Status> {
        let admission = Admission::begin();
        single.machine = source.saved.iter().map(|saved| saved.machine.as_str()).collect();
        let kernel = source.saved.as_ref().map_or("", |saved| &saved.kernel);
        self.scheduler.check_resumable(&single, kernel).await?;
        let (id, siblings) = (ids[0].clone(), ids[1..].to_vec());
        let (single, source) = (Some(single.into()), Some(source));
        let submit = Submit { id, single, source, siblings, checked_through: 0 };
        admission.commit(caller, ids, || self.scheduler.submit(&caller.key, submit)).await
    }

    /// With no idempotency key, they are new ones each time.
    pub fn ids_of_fork(
        &self,
        caller: &Caller,
        request: &ForkRequest,
    ) -> Result<Vec<String>, Status> {
        let first = self.id_for('s', caller, &request.idempotency_key)?;
        let sibling =
            |place| self.scheduler.derive_id('s', &caller.tenant, &format!("{first}/{place}"));
        let siblings = (1..FORKS.resolve(request.count)?).map(sibling);
        Ok([first.clone()].into_iter().chain(siblings).collect())
    }

    pub async fn fork_sandbox(
        &self,
        caller: &Caller,
        request: ForkRequest,
    ) -> Result<Vec<Sandbox>, Status> {
        let (ids, count) = (self.ids_of_fork(caller, &request)?, FORKS.resolve(request.count)?);
        if !self.is_repeat(caller, &ids[0], fingerprint(&request)).await? {
            let copy = self.plan_copy(caller, &request).await?;
            self.submit_fork(caller, &request.id, &ids, copy, count).await?;
        }
        let started = try_join_all(ids.iter().map(|id| self.await_start(caller, id))).await;
        // After any other error the copies may yet start, and a repeat of the request finds them.
        if started.as_ref().is_err_and(|status| status.code() == Code::FailedPrecondition) {
            let reason = "another copy from the same fork could not start";
            let kills = ids.iter().map(|id| async move {
                self.stop(caller, id, reason).await?;
                self.await_end(caller, id).await.map(drop)
            });
            join_all(kills).await.into_iter().collect::<Result<(), _>>()?;
        }
        started
    }

    /// Copies that start at once beside their original need nothing from the store.
    async fn submit_fork(
        &self,
        caller: &Caller,
        original: &str,
        ids: &[String],
        copy: Single,
        count: u32,
    ) -> Result<(), Status> {
        if self.scheduler.state().has_room_beside(original, count) {
            let source = self.source(caller, original, count).await?;
            let is_kept = source.saved.as_ref().and_then(Saved::kept_as).is_some();
            match self.submit_copies(caller, ids, copy.clone(), source).await {
                Err(status) if is_kept && status.code() == Code::ResourceExhausted => {}
                answer => return answer,
            }
        }
        let source = self.source(caller, original, 0).await?;
        self.submit_copies(caller, ids, copy, source).await
    }

    /// Refuses what it can before the original is disturbed.
    async fn plan_copy(&self, caller: &Caller, request: &ForkRequest) -> Result<Single, Status> {
        check_lifetime(request.lifetime_ms)?;
        let original = self.record_of(caller, &request.id).await?;
        let egress = match request.egress.clone() {
            Some(egress) => Egress::resolved(egress)?,
            None => original.spec().egress.clone(),
        };
        let worker = original.latest.as_ref().map_or(0, |latest| latest.worker);
        let machine = {
            let state = self.scheduler.state();
            let info = state.records.workers.get(&worker).and_then(|one| one.info.as_ref());
            info.map_or(original.machine, |info| info.machine.clone())
        };
        let copy = Single {
            tenant: original.tenant,
            spec: original.spec.map(|spec| Spec { egress, ..spec }),
            lifetime_ms: match request.lifetime_ms {
                0 => original.lifetime_ms,
                asked => asked,
            },
            priority: original.priority,
            fingerprint: fingerprint(request),
            tags: lay_tags(original.tags, request.tags.clone())?,
            pause_at_end: original.pause_at_end,
            settings: original.settings,
            machine,
            ..Single::default()
        };
        let kernel = self.live_sandbox(caller, &request.id).await?.kernel;
        let host = self.scheduler.check_resumable(&copy, &kernel).await?;
        self.scheduler.state().check_room_for(
            &copy,
            host,
            FORKS.resolve(request.count)?,
            unix_ms(),
        )?;
        Ok(copy)
    }
}
