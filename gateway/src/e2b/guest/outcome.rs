//! How the end of a command, or of its sandbox, reaches E2B's SDKs.
//!
//! Harnesses turn exit codes and timeouts into rewards, so only the command's own doing becomes one.

use mayfly_proto::process::{CANCELLED, COMPLAINT};
use mayfly_proto::types::{Exit, Outcome};
use tonic::{Code, Status};

/// The SDKs look for these words.
const NOT_FOUND: &str = "was not found";
const CANNOT_RUN: i32 = 126;
pub const SIGKILL: i32 = 9;

pub fn gone(id: &str, why: &str) -> Status {
    Status::unavailable(format!("the sandbox {id} {NOT_FOUND}: {why}"))
}

pub fn is_gone(status: &Status) -> bool {
    status.code() == Code::Unavailable && status.message().contains(NOT_FOUND)
}

/// An end that the command brought about.
#[derive(Debug, PartialEq)]
pub enum End {
    Exited(i32),
    Signaled(i32),
    OutOfMemory,
}

/// `first_words` is the start of the command's output.
pub fn judge(id: &str, exit: &Exit, first_words: &[u8]) -> Result<End, Status> {
    let reason = &exit.reason;
    let end = match (exit.outcome(), exit.exit_code, exit.signal) {
        (Outcome::Exited, Some(CANNOT_RUN), _)
            if let Some(cause) = why_not_run(exit, first_words) =>
        {
            return Err(Status::invalid_argument(cause));
        }
        (Outcome::Exited, Some(code), _) => End::Exited(code),
        (Outcome::Signaled, _, Some(signal)) => End::Signaled(signal),
        (Outcome::Oom, ..) => End::OutOfMemory,
        (Outcome::Timeout, ..) => {
            return Err(Status::deadline_exceeded("the process ran out of time, and was killed"));
        }
        (Outcome::Cancelled, ..) if reason == CANCELLED => End::Signaled(SIGKILL),
        (Outcome::Cancelled, ..) => {
            return Err(gone(
                id,
                &format!("the sandbox was killed or reached its end of life ({reason})"),
            ));
        }
        (Outcome::Crashed, ..) => {
            return Err(Status::internal(format!("the sandbox {id} crashed: {reason}")));
        }
        _ => {
            return Err(Status::internal(format!(
                "the fleet failed (infra_error), through no fault of the command: {reason}"
            )));
        }
    };
    if exit.truncated {
        return Err(Status::data_loss(format!(
            "the process ended with status {}, but wrote more than Mayfly keeps, and the rest of its output was dropped; send it to a file",
            exit.shell_status()
        )));
    }
    Ok(end)
}

/// The agent gives a reason, and a launcher prints one.
fn why_not_run(exit: &Exit, first_words: &[u8]) -> Option<String> {
    let printed = String::from_utf8_lossy(first_words);
    let given = Some(&*exit.reason).filter(|reason| !reason.is_empty());
    printed.strip_prefix(COMPLAINT).or(given).map(|cause| cause.trim().into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_commands_own_doing_becomes_an_exit_code() {
        let judged =
            |exit, words: &str| judge("s1", &exit, words.as_bytes()).map_err(|it| it.code());
        let because = |outcome| judged(Exit::because(outcome, "why"), "");
        assert_eq!(
            judged(Exit::with_code(126), "bash: x: Permission denied"),
            Ok(End::Exited(126))
        );
        assert_eq!(
            judged(Exit::with_code(126), "mayfly: there is no group"),
            Err(Code::InvalidArgument)
        );
        assert_eq!(judged(Exit { truncated: true, ..Exit::with_code(0) }, ""), Err(Code::DataLoss));
        assert_eq!(because(Outcome::Oom), Ok(End::OutOfMemory));
        assert_eq!(because(Outcome::Timeout), Err(Code::DeadlineExceeded));
        assert_eq!(because(Outcome::Cancelled), Err(Code::Unavailable));
        for fault in [Outcome::Crashed, Outcome::InfraError, Outcome::Unspecified, Outcome::Exited]
        {
            assert_eq!(because(fault), Err(Code::Internal));
        }
    }
}
