//! Tripwires, their severities and the reactions to them, as every interface spells them.

use crate::types::{Reaction, Reactions, Severity, Tripwire};

impl Tripwire {
    pub fn name(self) -> Option<&'static str> {
        Some(match self {
            Self::None => return None,
            Self::Outbound => "outbound",
            Self::Disguise => "disguise",
            Self::ClosedAddress => "closed-address",
            Self::RuntimeSocket => "runtime-socket",
            Self::HostMount => "host-mount",
            Self::KernelInternals => "kernel-internals",
            Self::Syscall => "syscall",
            Self::VmmSeccomp => "vmm-seccomp",
        })
    }

    pub fn severity(self) -> Severity {
        match self {
            Self::None => Severity::None,
            Self::Outbound => Severity::Low,
            Self::Disguise | Self::KernelInternals | Self::Syscall => Severity::Medium,
            Self::ClosedAddress | Self::RuntimeSocket | Self::HostMount | Self::VmmSeccomp => {
                Severity::High
            }
        }
    }

    /// Whether it is the guest's agent that sees it.
    pub fn is_in_guest(self) -> bool {
        matches!(
            self,
            Self::RuntimeSocket | Self::HostMount | Self::KernelInternals | Self::Syscall
        )
    }
}

impl Severity {
    pub fn name(self) -> &'static str {
        match self {
            Self::None => "none",
            Self::Low => "low",
            Self::Medium => "medium",
            Self::High => "high",
        }
    }
}

impl Reaction {
    pub fn name(self) -> &'static str {
        match self {
            Self::Record => "record",
            Self::Kill => "kill",
            Self::Quarantine => "quarantine",
        }
    }
}

impl Reactions {
    /// One that is not set takes after the severity below it.
    pub fn to(&self, severity: Severity) -> Reaction {
        let chosen =
            [self.low, self.medium, self.high].into_iter().take(severity as usize).flatten().last();
        chosen.and_then(|reaction| reaction.try_into().ok()).unwrap_or_default()
    }
}
