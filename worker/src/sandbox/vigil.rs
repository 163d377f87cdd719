//! How tripwires, denials and faults of the fleet come into a sandbox's results.

use std::convert::Infallible;

use mayfly_proto::limits::MAX_LISTED;
use mayfly_proto::types::{Exit, Outcome, Reaction, Tripwire};

use super::Sandbox;
use super::life::Surroundings;
use super::transcript::Fatal;
use crate::agent::Agent;
use crate::jail::{Ending, Jail};
use crate::witness::Halt;

/// More than an honest agent ever has.
const MAX_ALERTS: usize = 8 * MAX_LISTED;

impl Sandbox {
    pub(super) async fn hear_alerts(&self, agent: &Agent) -> Infallible {
        // An agent that dies is noticed by its commands.
        if let Ok(mut alerts) = agent.alerts().await {
            for _ in 0..MAX_ALERTS {
                let Ok(Some(alert)) = alerts.message().await else { break };
                self.witness.hear_from_guest(&alert);
            }
        }
        std::future::pending().await
    }

    pub(super) fn judge(&self, ending: &Ending) -> Exit {
        if ending.hit_seccomp() {
            self.witness
                .alert(Tripwire::VmmSeccomp, "the VMM made a system call that its filter forbids");
        }
        if ending.panic().is_some() {
            let id = &self.attempt.sandbox_id;
            tracing::warn!(id, "a guest panicked, and its console ended with {:?}", ending.console);
        }
        ending.verdict()
    }

    fn overruling(&self) -> Option<Halt> {
        self.witness.halt.borrow().clone().filter(|halt| halt.reaction > Reaction::Record)
    }

    /// A command's exit brings its alerts along, so none ends too soon to meet the tenant's reaction.
    pub(super) fn review(&self, mut exit: Exit, began: u64) -> Result<Exit, Fatal> {
        exit.alerts.iter().take(MAX_ALERTS).for_each(|alert| self.witness.hear_from_guest(alert));
        let halt = self.overruling();
        if let Some(halt) = &halt {
            exit = Exit { run_us: exit.run_us, ..halt.exit.clone() };
        }
        self.witness.report_since(began, &mut exit);
        if halt.is_some() { Err(Fatal(exit)) } else { Ok(exit) }
    }

    /// Has the last word on how the sandbox ended.
    pub(super) async fn conclude(
        &self,
        exit: &mut Exit,
        jail: Option<&Jail>,
        around: &Surroundings,
    ) {
        let has_failed =
            matches!(exit.outcome(), Outcome::Exited | Outcome::Signaled | Outcome::Timeout)
                && exit.exit_code != Some(0);
        let (halt, fault) = (
            self.overruling(),
            self.witness.fleet_fault().filter(|_| has_failed && self.is_task()),
        );
        let verdict = halt
            .as_ref()
            .map(|halt| halt.exit.clone())
            .or(fault.map(|fault| Exit::because(Outcome::InfraError, fault)));
        if let Some(verdict) = verdict {
            self.state.send_modify(|state| (state.paused, state.is_revoked) = (None, false));
            *exit = Exit { run_us: exit.run_us, ..verdict };
        }
        self.witness.report_since(0, exit);
        if let Some(halt) = halt.filter(|halt| halt.reaction == Reaction::Quarantine) {
            self.quarantine(jail, exit, halt.is_automatic, &around.locker).await;
        }
    }
}
