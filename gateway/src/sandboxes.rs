//! Creating sandboxes and changing them, and pausing and resuming them.

use mayfly_proto::fleet::SaveRequest;
use mayfly_proto::fleet::worker_client::WorkerClient;
use mayfly_proto::limits::{Invalid, LIFETIME_MS, require};
use mayfly_proto::public::{
    CreateSandboxRequest, ResumeRequest, Sandbox, SandboxState, UpdateSandboxRequest,
};
use mayfly_proto::types::{Outcome, Saved};
use mayfly_scheduler::Found;
use mayfly_scheduler::format::command::Op;
use mayfly_scheduler::format::{Single, Stop};
use mayfly_scheduler::state::lay_tags;
use tonic::Status;

use crate::auth::Caller;
use crate::singles::has_ended;
use crate::workers::Target;
use crate::{Gateway, settings};

const MAX_PUBLIC_PORTS: usize = 64;
/// So that whatever woke a sandbox has time to use it.
const LEAST_WAKE_MS: u64 = 300_000;

fn check_ports(ports: &mut Vec<u32>) -> Result<(), Invalid> {
    ports.sort_unstable();
    ports.dedup();
    let is_port = |port: &u32| (1..=u16::MAX.into()).contains(port);
    require(ports.len() <= MAX_PUBLIC_PORTS && ports.iter().all(is_port), || {
        format!("a sandbox has at most {MAX_PUBLIC_PORTS} public ports, each from 1 to 65535")
    })
}

/// Zero is left for the sandbox's own lifetime to replace.
pub fn check_lifetime(lifetime_ms: u64) -> Result<(), Invalid> {
    LIFETIME_MS.resolve(lifetime_ms).map(drop)
}

impl Gateway {
    pub async fn create_sandbox(
        &self,
        caller: &Caller,
        mut request: CreateSandboxRequest,
    ) -> Result<Sandbox, Status> {
        check_ports(&mut request.public_ports)?;
        let single = Single {
            spec: request.spec,
            lifetime_ms: LIFETIME_MS.resolve(request.lifetime_ms)?,
            priority: request.priority,
            tags: lay_tags(Default::default(), request.tags)?,
            pause_at_end: request.pause_at_end,
            public_ports: request.public_ports,
            settings: request.settings.map_or(Ok(None), settings::resolved)?,
            ..Single::default()
        };
        let key = &request.idempotency_key;
        let id = match request.snapshot.as_str() {
            "" => self.submit(caller, key, single).await?,
            snapshot => self.submit_copy(caller, key, single, snapshot).await?,
        };
        self.await_start(caller, &id).await
    }

    /// One whose lifetime was short may have paused or ended by the time that it is seen.
    pub async fn await_start(&self, caller: &Caller, id: &str) -> Result<Sandbox, Status> {
        let has_started = |state| matches!(state, SandboxState::Running | SandboxState::Paused);
        match self.await_state(caller, id, has_started).await? {
            Found::Live(sandbox) => Ok(sandbox),
            Found::Finished(finished) => {
                let sandbox = Sandbox::from(*finished);
                match &sandbox.exit {
                    Some(exit) if exit.outcome() == Outcome::Timeout => Ok(sandbox),
                    exit => Err(has_ended(id, exit.as_ref())),
                }
            }
        }
    }

    pub async fn get_sandbox(&self, caller: &Caller, id: &str) -> Result<Sandbox, Status> {
        Ok(match self.look_at(caller, id).await? {
            Found::Live(sandbox) => sandbox,
            Found::Finished(finished) => self.with_evidence((*finished).into()),
        })
    }

    pub async fn live_sandbox(&self, caller: &Caller, id: &str) -> Result<Sandbox, Status> {
        match self.look_at(caller, id).await? {
            Found::Live(sandbox) => Ok(sandbox),
            Found::Finished(ended) => {
                Err(has_ended(id, ended.result.unwrap_or_default().exit.as_ref()))
            }
        }
    }

    /// The record of a sandbox that has not ended.
    pub async fn record_of(&self, caller: &Caller, id: &str) -> Result<Single, Status> {
        match self.scheduler.find(&caller.tenant, id, |_, single| single.clone()).await? {
            Found::Live(single) if single.command.is_none() => Ok(single),
            Found::Live(_) => {
                Err(Status::failed_precondition(format!("{id} is a task, and not a sandbox")))
            }
            Found::Finished(ended) => {
                Err(has_ended(id, ended.result.unwrap_or_default().exit.as_ref()))
            }
        }
    }

    pub async fn update_sandbox(
        &self,
        caller: &Caller,
        mut request: UpdateSandboxRequest,
    ) -> Result<Sandbox, Status> {
        let id = request.id.clone();
        check_lifetime(request.lifetime_ms)?;
        request.public_ports.iter_mut().try_for_each(|public| check_ports(&mut public.ports))?;
        lay_tags(self.record_of(caller, &id).await?.tags, request.tags.clone())?;
        let version = self.scheduler.propose(&caller.key, Op::Update(request)).await?;
        match version.parse().expect("the answer is a version") {
            0 => {}
            version => self.await_policy(caller, &id, version).await?,
        }
        self.get_sandbox(caller, &id).await
    }

    /// `None` if the sandbox is paused, or pauses meanwhile.
    pub async fn save(
        &self,
        caller: &Caller,
        id: &str,
        how: SaveRequest,
    ) -> Result<Option<(Saved, Target)>, Status> {
        let save = |mut worker: WorkerClient<_>, attempt| {
            let request = SaveRequest { attempt: Some(attempt), ..how.clone() };
            async move { worker.save(request).await }
        };
        self.call_unless_paused(caller, id, save).await
    }

    pub async fn pause_sandbox(&self, caller: &Caller, id: &str) -> Result<Sandbox, Status> {
        let mut single = self.record_of(caller, id).await?;
        if !single.paused {
            self.note(caller, "pause", &caller.tenant, id).await?;
        }
        loop {
            if single.is_resuming {
                let stop = Stop { id: id.into(), reason: "it was paused again".into() };
                self.scheduler.propose(&caller.key, Op::GiveUpResuming(stop)).await?;
            }
            let pause = SaveRequest { pause: true, ..SaveRequest::default() };
            if let Some((_, target)) = self.save(caller, id, pause).await? {
                self.await_leaving(caller, &target, &mut self.scheduler.watch(id)).await?;
            }
            // The save may have been the one that began a move.
            single = self.record_of(caller, id).await?;
            if !single.is_moved {
                return self.live_sandbox(caller, id).await;
            }
        }
    }

    /// Resumes a sandbox that wakes on use, or waits while another caller does. Says whether it had to.
    pub async fn wake(&self, caller: &Caller, id: &str) -> Result<bool, Status> {
        let lifetime_ms = {
            let state = self.scheduler.state();
            let single = state.records.singles.get(id).filter(|one| {
                one.tenant == caller.tenant
                    && one.settings.iter().any(|settings| settings.wakes_on_use)
                    && (one.is_resuming || one.paused && !one.will_boot_afresh())
            });
            let Some(single) = single else { return Ok(false) };
            single.lifetime_ms.max(LEAST_WAKE_MS)
        };
        let request = ResumeRequest { id: id.into(), lifetime_ms, reboot: false };
        // Boxed, so that it adds nothing to the future of every command.
        Box::pin(self.resume_sandbox(caller, request)).await.map(|_| true)
    }

    pub async fn resume_sandbox(
        &self,
        caller: &Caller,
        request: ResumeRequest,
    ) -> Result<Sandbox, Status> {
        check_lifetime(request.lifetime_ms)?;
        let id = request.id.clone();
        let stays_paused = |code, reason: &str| {
            Status::new(code, format!("can't resume {id}, which stays paused: {reason}"))
        };
        let mut single = self.record_of(caller, &id).await?;
        if single.paused {
            single.reboots = request.reboot || single.will_boot_afresh();
            let kernel = self.scheduler.state().records.saved_kernel(&single).to_owned();
            let runnable = self.scheduler.check_resumable(&single, &kernel).await;
            runnable.map_err(|refusal| stays_paused(refusal.code(), refusal.message()))?;
            self.scheduler.propose(&caller.key, Op::Resume(request)).await?;
        }
        let sandbox = self.await_start(caller, &id).await?;
        match self.scheduler.state().records.singles.get(&id) {
            Some(single) if !single.setback.is_empty() => {
                Err(stays_paused(tonic::Code::FailedPrecondition, &single.setback))
            }
            _ => Ok(sandbox),
        }
    }
}
