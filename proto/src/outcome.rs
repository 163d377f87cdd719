//! Outcomes and isolation as every interface spells them.

use crate::types::{Exit, Isolation, Outcome, Outputs, Payload, Profile, Role};

impl Outcome {
    pub fn name(self) -> &'static str {
        match self {
            Self::Exited => "exited",
            Self::Signaled => "signaled",
            Self::Timeout => "timeout",
            Self::Oom => "oom",
            Self::Crashed => "crashed",
            Self::Cancelled => "cancelled",
            Self::InfraError | Self::Unspecified => "infra_error",
        }
    }
}

impl Isolation {
    pub fn name(self) -> Option<&'static str> {
        match self {
            Self::Firecracker => Some("firecracker"),
            Self::Emulated => Some("emulated"),
            Self::Unspecified => None,
        }
    }
}

impl Role {
    pub fn name(self) -> &'static str {
        match self {
            Self::Worker => "worker",
            Self::Scheduler => "scheduler",
        }
    }
}

impl Outputs {
    pub fn payloads(&self) -> impl Iterator<Item = &Payload> {
        [&self.stdout, &self.stderr, &self.files].into_iter().flatten()
    }

    pub fn blobs(&self) -> impl Iterator<Item = &String> {
        self.payloads().map(|payload| &payload.blob).filter(|digest| !digest.is_empty())
    }
}

impl Profile {
    pub fn name(self) -> &'static str {
        match self {
            Self::Strict => "strict",
            Self::Root => "root",
        }
    }
}

impl Exit {
    pub fn because(outcome: Outcome, reason: impl Into<String>) -> Self {
        Self { outcome: outcome.into(), reason: reason.into(), ..Self::default() }
    }

    pub fn with_code(code: i32) -> Self {
        Self { outcome: Outcome::Exited.into(), exit_code: Some(code), ..Self::default() }
    }

    /// What a batch counts it as: the outcome, or `failed` for an exit code other than 0.
    pub fn tally_name(&self) -> &'static str {
        if self.exit_code.is_some_and(|code| code != 0) { "failed" } else { self.outcome().name() }
    }

    /// The status that a shell would report for this end.
    pub fn shell_status(&self) -> u8 {
        let status = match self.outcome() {
            Outcome::Exited => self.exit_code,
            Outcome::Signaled => self.signal.map(|signal| signal.saturating_add(128)),
            Outcome::Timeout => Some(124),
            Outcome::Oom => Some(137),
            Outcome::Cancelled => Some(130),
            Outcome::Crashed | Outcome::InfraError | Outcome::Unspecified => None,
        };
        status.and_then(|status| u8::try_from(status).ok()).unwrap_or(125)
    }
}

#[cfg(feature = "host")]
impl crate::public::Scope {
    pub fn name(self) -> &'static str {
        match self {
            Self::Read => "read",
            Self::Run => "run",
            Self::Admin => "admin",
        }
    }
}

#[cfg(feature = "host")]
impl crate::public::Privilege {
    pub fn name(self) -> &'static str {
        match self {
            Self::Root => "root",
            Self::Emulated => "emulated",
            Self::Egress => "egress",
        }
    }
}

#[cfg(feature = "host")]
impl crate::public::RegionInfo {
    pub fn state_name(&self) -> &'static str {
        match (self.reachable, self.has_leader) {
            (true, true) => "ready",
            (true, false) => "leaderless",
            (false, _) => "unreachable",
        }
    }
}

#[cfg(feature = "host")]
impl crate::public::Batch {
    pub fn state_name(&self) -> &'static str {
        match (self.cancelled, self.done == self.tasks) {
            (true, true) => "cancelled",
            (true, false) => "cancelling",
            (false, true) => "done",
            (false, false) if !self.stuck.is_empty() => "stuck",
            (false, false) if self.received < self.tasks => "receiving",
            (false, false) => "running",
        }
    }
}
