//! How a command ended, for programs and for people.

use std::borrow::Cow;

use base64::prelude::{BASE64_STANDARD, Engine};
use mayfly_proto::types::{Exit, Outcome, RunResult};
use serde::Serialize;
use serde_json::value::RawValue;

/// A batch's line may name its task with a number, which is given back digit for digit.
#[derive(Serialize)]
#[serde(untagged)]
pub enum Id<'a> {
    Text(&'a str),
    Number(&'a RawValue),
}

/// A result as JSON.
#[derive(Serialize)]
pub struct Report<'a> {
    pub id: Id<'a>,
    outcome: &'static str,
    exit_code: Option<i32>,
    signal: Option<i32>,
    reason: Option<String>,
    stdout: Cow<'a, str>,
    stderr: Cow<'a, str>,
    /// The exact bytes, where they are not UTF-8 and the text above is therefore lossy.
    #[serde(skip_serializing_if = "Option::is_none")]
    stdout_base64: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    stderr_base64: Option<String>,
    truncated: bool,
    attempts: u32,
    worker: &'a str,
    isolation: Option<&'static str>,
    kernel: &'a str,
    warm: bool,
    queue_ms: f64,
    start_ms: f64,
    run_ms: f64,
}

impl<'a> Report<'a> {
    pub fn new(result: &'a RunResult, stdout: &'a [u8], stderr: &'a [u8]) -> Self {
        let exit = result.exit.clone().unwrap_or_default();
        let millis = |micros: u64| micros as f64 / 1000.0;
        Self {
            id: Id::Text(&result.id),
            outcome: exit.outcome().name(),
            exit_code: exit.exit_code,
            signal: exit.signal,
            reason: Some(exit.reason).filter(|reason| !reason.is_empty()),
            stdout: String::from_utf8_lossy(stdout),
            stderr: String::from_utf8_lossy(stderr),
            stdout_base64: exact(stdout),
            stderr_base64: exact(stderr),
            truncated: exit.truncated,
            attempts: result.attempts,
            worker: &result.worker,
            isolation: result.isolation().name(),
            kernel: &result.kernel,
            warm: result.warm,
            queue_ms: millis(result.queue_us),
            start_ms: millis(result.start_us),
            run_ms: millis(exit.run_us),
        }
    }
}

/// The bytes as base64, if they are not UTF-8.
pub fn exact(data: &[u8]) -> Option<String> {
    str::from_utf8(data).is_err().then(|| BASE64_STANDARD.encode(data))
}

/// What happened, where the exit status alone would not tell. It may hold a guest's text.
pub fn explain(exit: &Exit) -> Option<String> {
    let reason = Some(exit.reason.as_str()).filter(|reason| !reason.is_empty());
    let usual = match exit.outcome() {
        Outcome::Exited | Outcome::Signaled => return reason.map(Into::into),
        Outcome::Timeout => "the command ran past its time limit; --timeout raises it",
        Outcome::Oom => "the command ran out of memory; --memory gives a VM more",
        Outcome::Crashed => "the VM died while the command ran",
        Outcome::Cancelled => "the command was stopped",
        Outcome::InfraError | Outcome::Unspecified => "the fleet failed, not the command",
    };
    Some(format!("{}: {}", exit.outcome().name(), reason.unwrap_or(usual)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_output_that_is_not_text_comes_as_base64_too() {
        let exit = Some(Exit { run_us: 1500, ..Exit::with_code(3) });
        let result = RunResult { exit, ..RunResult::default() };
        let json = serde_json::to_value(Report::new(&result, b"a\xff", "é".as_bytes())).unwrap();
        assert_eq!(
            (&json["stdout"], &json["stdout_base64"]),
            (&"a\u{fffd}".into(), &"Yf8=".into())
        );
        assert_eq!((&json["stderr"], json.get("stderr_base64")), (&"é".into(), None));
        assert_eq!((&json["exit_code"], &json["run_ms"]), (&3.into(), &1.5.into()));
    }

    #[test]
    fn a_plain_exit_needs_no_words() {
        assert_eq!(explain(&Exit::with_code(1)), None);
        assert_eq!(explain(&Exit::because(Outcome::Exited, "no room")).unwrap(), "no room");
        assert_eq!(explain(&Exit::because(Outcome::Crashed, "panic")).unwrap(), "crashed: panic");
    }
}
