//! Connecting to a sandbox, and changing when and how it ends.

use axum::http::StatusCode;
use mayfly_proto::public::{ResumeRequest, Sandbox, UpdateSandboxRequest};
use mayfly_proto::unix_ms;
use serde::Deserialize;

use super::create::require_size;
use super::room::{Otherwise, require_quota};
use super::views::Access;
use super::{Call, DEFAULT_SECONDS, On, lifetime_ms, refuse_any};
use crate::e2b::error::Error;
use crate::e2b::wire::Json;

/// What a refresh gives when it names no duration.
const REFRESH_SECONDS: u32 = 15;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Connect {
    timeout: Option<u32>,
    /// If false, a paused sandbox boots its disk afresh.
    memory: Option<bool>,
    cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    memory_mib: Option<u64>,
    auto_pause: Option<bool>,
}

impl Call {
    async fn update(&self, id: &str, change: UpdateSandboxRequest) -> Result<(), Error> {
        let request = UpdateSandboxRequest { id: id.into(), ..change };
        self.gateway.update_sandbox(&self.caller, request).await?;
        Ok(())
    }

    /// Never brings its end closer. One that is paused has no end.
    async fn extend(&self, sandbox: &Sandbox, lifetime_ms: u64) -> Result<(), Error> {
        if (1..unix_ms() + lifetime_ms).contains(&sandbox.ends_unix_ms) {
            self.update(&sandbox.id, UpdateSandboxRequest { lifetime_ms, ..Default::default() })
                .await?;
        }
        Ok(())
    }
}

pub async fn connect(
    On { call, id, single }: On,
    Json(asked): Json<Connect>,
) -> Result<(StatusCode, Json<Access>), Error> {
    let Call { gateway, caller, .. } = &call;
    let lifetime_ms = lifetime_ms(asked.timeout.unwrap_or(DEFAULT_SECONDS));
    if single.paused {
        require_size(single.spec(), asked.cpu_count, asked.memory_mib)?;
        require_quota(&gateway.scheduler.state(), caller, single.spec())?;
    }
    if let pause_at_end @ Some(_) = asked.auto_pause {
        call.update(&id, UpdateSandboxRequest { pause_at_end, ..Default::default() }).await?;
    }
    // It only waits for one that is not paused.
    let request =
        ResumeRequest { id: id.clone(), lifetime_ms, reboot: asked.memory == Some(false) };
    let resume = gateway.resume_sandbox(caller, request);
    if single.paused {
        let sandbox = call.unless_full(vec![id], Otherwise::StayPaused, resume).await?;
        gateway.teach_authority(caller, &sandbox).await?;
        return Ok((StatusCode::CREATED, Json(Access::new(&call, sandbox))));
    }
    let sandbox = resume.await?;
    call.extend(&sandbox, lifetime_ms).await?;
    Ok((StatusCode::OK, Json(Access::new(&call, sandbox))))
}

pub async fn resume(on: On, asked: Json<Connect>) -> Result<(StatusCode, Json<Access>), Error> {
    if !on.single.paused {
        return Err(Error::new(StatusCode::CONFLICT, format!("{} is already running", on.id)));
    }
    connect(on, asked).await
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Pause {
    memory: Option<bool>,
    require_healthy_guest: Option<bool>,
}

pub async fn pause(
    On { call, id, single }: On,
    Json(Pause { memory, require_healthy_guest }): Json<Pause>,
) -> Result<StatusCode, Error> {
    refuse_any([("requireHealthyGuest", require_healthy_guest == Some(true))])?;
    if single.paused {
        return Err(Error::new(StatusCode::CONFLICT, format!("{id} is already paused")));
    }
    let paused = async {
        call.gateway.pause_sandbox(&call.caller, &id).await?;
        let afresh = memory == Some(false);
        if afresh != call.find(&id)?.will_boot_afresh() {
            let change =
                UpdateSandboxRequest { resumes_afresh: Some(afresh), ..Default::default() };
            call.update(&id, change).await?;
        }
        Ok::<_, Error>(())
    };
    match paused.await {
        // The SDKs would take this status to mean that it is paused.
        Err(error) if error.status == StatusCode::CONFLICT => {
            call.find(&id)?;
            Err(Error { status: StatusCode::INTERNAL_SERVER_ERROR, ..error })
        }
        paused => paused.map(|()| StatusCode::NO_CONTENT),
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Timeout {
    timeout: u32,
}

pub async fn set_timeout(
    On { call, id, .. }: On,
    Json(Timeout { timeout }): Json<Timeout>,
) -> Result<StatusCode, Error> {
    let change = UpdateSandboxRequest { lifetime_ms: lifetime_ms(timeout), ..Default::default() };
    call.update(&id, change).await.map(|()| StatusCode::NO_CONTENT)
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Refresh {
    duration: Option<u32>,
}

pub async fn refresh(
    On { call, id, .. }: On,
    Json(Refresh { duration }): Json<Refresh>,
) -> Result<StatusCode, Error> {
    let sandbox = call.gateway.live_sandbox(&call.caller, &id).await?;
    call.extend(&sandbox, lifetime_ms(duration.unwrap_or(REFRESH_SECONDS))).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub async fn kill(On { call, id, .. }: On) -> Result<StatusCode, Error> {
    call.gateway.kill_sandbox(&call.caller, &id).await?;
    Ok(StatusCode::NO_CONTENT)
}
