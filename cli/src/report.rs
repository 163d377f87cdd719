//! How a command ended, for programs and for people.

use std::borrow::Cow;
use std::net::Ipv4Addr;

use base64::prelude::{BASE64_STANDARD, Engine};
use mayfly_proto::egress::{NOT_ALLOWED, host_name};
use mayfly_proto::types::{Alert, Denial, Exit, Outcome, RunResult};
use mayfly_proto::wish::region_named_by;
use serde::Serialize;
use serde_json::value::RawValue;

pub const SHOWN_DENIALS: usize = 5;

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
    denied: Vec<DenialRow>,
    alerts: Vec<AlertRow>,
    attempts: u32,
    pub region: &'a str,
    worker: &'a str,
    isolation: Option<&'static str>,
    kernel: &'a str,
    warm: bool,
    queue_ms: f64,
    start_ms: f64,
    run_ms: f64,
}

#[derive(Serialize)]
struct DenialRow {
    target: String,
    reason: String,
}

#[derive(Serialize)]
struct AlertRow {
    tripwire: Option<&'static str>,
    severity: &'static str,
    detail: String,
}

impl<'a> Report<'a> {
    pub fn new(result: &'a RunResult, stdout: &'a [u8], stderr: &'a [u8]) -> Self {
        let exit = result.exit.clone().unwrap_or_default();
        let millis = |micros: u64| micros as f64 / 1000.0;
        let denial = |Denial { target, reason }| DenialRow { target, reason };
        let alert = |alert: Alert| AlertRow {
            tripwire: alert.tripwire().name(),
            severity: alert.tripwire().severity().name(),
            detail: alert.detail,
        };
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
            denied: exit.denied.into_iter().map(denial).collect(),
            alerts: exit.alerts.into_iter().map(alert).collect(),
            attempts: result.attempts,
            region: region_named_by(&result.id),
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

/// What the VM was refused, and what would allow it. It holds a guest's text.
pub fn denials(exit: &Exit, in_sandbox: bool) -> Vec<String> {
    let (shown, rest) = exit.denied.split_at(exit.denied.len().min(SHOWN_DENIALS));
    let mut lines = Vec::from_iter(
        shown
            .iter()
            .map(|Denial { target, reason }| format!("denied {target:.300}: {reason:.300}")),
    );
    if !rest.is_empty() {
        lines.push(format!("denied {} more; --json lists them", rest.len()));
    }
    let fixable =
        shown.iter().filter(|denial| denial.reason == NOT_ALLOWED && is_one_host(&denial.target));
    let rules = Vec::from_iter(fixable.map(|denial| &*denial.target)).join(",");
    match (&*rules, in_sandbox) {
        ("", _) => {}
        (_, false) => lines.push(format!("if it should get there, add --allow {rules}")),
        (_, true) => lines.push(format!(
            "if it should get there, run `mayfly sandbox egress` with the sandbox's rules and --allow {rules}"
        )),
    }
    lines
}

/// Advice gets pasted into a shell, so a guest must not be able to make it say more than this.
fn is_one_host(target: &str) -> bool {
    let (host, port) = target.split_once(':').unwrap_or((target, "1"));
    let is_name = host_name(host).is_some() && !host.starts_with('-');
    (is_name || host.parse::<Ipv4Addr>().is_ok()) && port.parse::<u16>().is_ok()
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
    fn advice_names_only_single_hosts_that_a_rule_would_open() {
        let denied = [
            ("a.test", NOT_ALLOWED),
            ("*.test", NOT_ALLOWED),
            ("udp://192.0.2.1:123", NOT_ALLOWED),
            ("b.test:443", "too many connections"),
            ("192.0.2.1:22", NOT_ALLOWED),
            ("c.test", NOT_ALLOWED),
        ];
        let denied =
            denied.map(|(target, reason)| Denial { target: target.into(), reason: reason.into() });
        let lines = denials(&Exit { denied: denied.into(), ..Exit::default() }, false);
        assert_eq!(lines[3], "denied b.test:443: too many connections");
        assert!(lines[5].contains("1 more") && lines[6].ends_with(" --allow a.test,192.0.2.1:22"));
        assert!(denials(&Exit::with_code(1), false).is_empty());
    }

    #[test]
    fn a_plain_exit_needs_no_words() {
        assert_eq!(explain(&Exit::with_code(1)), None);
        assert_eq!(explain(&Exit::because(Outcome::Exited, "no room")).unwrap(), "no room");
        assert_eq!(explain(&Exit::because(Outcome::Crashed, "panic")).unwrap(), "crashed: panic");
    }
}
