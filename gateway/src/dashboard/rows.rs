//! Messages as JSON. `web/answers.d.ts` has the same shapes, for the type checker.

use mayfly_proto::public::audit_record::Kind;
use mayfly_proto::public::{AuditRecord, Batch, Sandbox};
use mayfly_proto::types::{Denial, Exit, RunResult, Sighting, Spec};
use serde_json::{Value, json};

/// `STATE_ROLLED_BACK` is `rolled_back`.
pub fn state_name(in_contract: &str) -> String {
    in_contract.rsplit("STATE_").next().unwrap_or_default().to_ascii_lowercase()
}

pub fn millis(micros: u64) -> f64 {
    micros as f64 / 1000.0
}

/// One object with the fields of two.
pub fn merged(mut first: Value, second: Value) -> Value {
    if let (Some(fields), Value::Object(more)) = (first.as_object_mut(), second) {
        fields.extend(more);
    }
    first
}

pub fn shape(spec: &Spec) -> Value {
    json!({
        "template": spec.template,
        "cpus": spec.cpus,
        "memory_mib": spec.memory_mib,
        "profile": spec.profile().name(),
    })
}

pub fn sandbox(sandbox: &Sandbox) -> Value {
    let spec = sandbox.spec.clone().unwrap_or_default();
    json!({
        "id": sandbox.id,
        "kind": if sandbox.task { "task" } else { "sandbox" },
        "state": state_name(sandbox.state().as_str_name()),
        "tenant": sandbox.tenant,
        "shape": shape(&spec),
        "worker": sandbox.worker,
        "created_unix_ms": sandbox.created_unix_ms,
        "agent": spec.agent,
        "allow": spec.egress.unwrap_or_default().allow,
        "tags": sandbox.tags,
    })
}

pub fn exit(exit: &Exit) -> Value {
    json!({
        "outcome": exit.tally_name(),
        "exit_code": exit.exit_code,
        "signal": exit.signal,
        "reason": exit.reason,
        "truncated": exit.truncated,
        "run_ms": millis(exit.run_us),
    })
}

/// Less what its VM was denied, which a page of results has no room for.
pub fn brief_result(result: &RunResult) -> Value {
    let placement = json!({
        "attempts": result.attempts,
        "worker": result.worker,
        "kernel": result.kernel,
        "warm": result.warm,
        "queue_ms": millis(result.queue_us),
        "start_ms": millis(result.start_us),
    });
    merged(exit(result.exit.as_ref().unwrap_or(&Exit::default())), placement)
}

pub fn result(result: &RunResult) -> Value {
    let denial = |Denial { target, reason }: &Denial| json!({"target": target, "reason": reason});
    let denied = Vec::from_iter(result.exit.iter().flat_map(|exit| &exit.denied).map(denial));
    merged(brief_result(result), json!({"denied": denied}))
}

pub fn batch(batch: &Batch) -> Value {
    json!({
        "id": batch.id,
        "state": batch.state_name(),
        "tasks": batch.tasks,
        "received": batch.received,
        "running": batch.running,
        "done": batch.done,
        "outcomes": batch.outcomes,
        "created_unix_ms": batch.created_unix_ms,
        "elapsed_ms": batch.elapsed_ms,
        "stuck": batch.stuck,
    })
}

fn sighting(sighting: &Sighting) -> Value {
    json!({
        "target": sighting.target,
        "denied": sighting.denied,
        "count": sighting.count.max(1),
        "tripwire": sighting.tripwire().name(),
        "severity": sighting.tripwire().severity().name(),
        "reaction": sighting.reaction().name(),
    })
}

/// For a record that names one task at most.
pub fn event(record: &AuditRecord) -> Value {
    let task = record.tasks.first().cloned().unwrap_or_default();
    let seen = record.sighting.as_ref();
    let event = json!({
        "unix_ms": record.unix_ms,
        "kind": record.kind_name(),
        "id": task.id_in(&record.id),
        "tenant": record.tenant,
        "worker": record.worker,
        "attempt": task.attempt,
        "argv": seen.map_or(&task.argv, |seen| &seen.argv),
        "detail": seen.map_or(&record.detail, |seen| &seen.detail),
        "action": record.action,
        "sighting": seen.map(sighting),
    });
    if record.kind() != Kind::Ended {
        return event;
    }
    let exit = Exit { outcome: task.outcome, exit_code: task.exit_code, ..Exit::default() };
    merged(event, json!({"outcome": exit.tally_name(), "exit_code": task.exit_code}))
}
