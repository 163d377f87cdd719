//! Outcomes and isolation as every interface spells them.

use crate::types::{Exit, Isolation, Outcome, Profile};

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
