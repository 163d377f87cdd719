//! A bounded part of a command's output, from its result or else from its worker.

use std::fmt::Write;

use futures_util::TryStreamExt;
use mayfly_proto::fleet::{PeekAt, Peeked};
use mayfly_proto::flow::MAX_CHUNK;
use mayfly_proto::id::CommandId;
use mayfly_proto::public::Scope;
use mayfly_proto::types::{Chunk, Payload};
use serde_json::{Value, json};
use tokio::time::timeout;
use tonic::{Code, Status};

use super::{Answer, Dashboard, Parameters};
use crate::auth::Caller;
use crate::run::EXEC_PATIENCE;
use crate::workers::Target;

const NOT_KEPT: &str = "The output is not kept. It went to its caller, or has expired.";

/// A byte that is not part of any character is spelled out, as `\xff`.
fn as_text(bytes: &[u8]) -> String {
    let mut text = String::new();
    for chunk in bytes.utf8_chunks() {
        text += chunk.valid();
        for byte in chunk.invalid() {
            write!(text, "\\x{byte:02x}").expect("a string grows");
        }
    }
    text
}

fn stream(bytes: &[u8], start: u64, total: u64) -> Value {
    let shown = &bytes[..bytes.len().min(MAX_CHUNK)];
    let end = start + shown.len() as u64;
    json!({"text": as_text(shown), "start": start, "end": end, "total": total})
}

fn missing(why: &str) -> Answer {
    Ok(json!({"missing": why}))
}

impl Dashboard {
    pub(super) async fn output(&self, caller: &Caller, asked: &Parameters) -> Answer {
        let command =
            if asked.command.is_empty() { CommandId::main() } else { asked.command.parse()? };
        let task = self.find(caller, asked).await?;
        match (task.outputs, task.target, &*task.state) {
            (_, _, "ended" | "quarantined") if task.is_sandbox => {
                missing("A sandbox's output is not kept once it has ended.")
            }
            (Some(outputs), ..) => Ok(json!({
                "stdout": self.stored(caller, outputs.stdout.unwrap_or_default()).await?,
                "stderr": self.stored(caller, outputs.stderr.unwrap_or_default()).await?,
            })),
            // Attaching to a command takes the same.
            (_, Some(_), _) if caller.scope < Scope::Run => {
                missing("Output that is on a worker takes a key with the `run` scope.")
            }
            (_, Some(target), _) => self.peek(&target, &command).await,
            (_, _, "paused") => missing("Its output is saved with it, until it resumes."),
            (_, _, "ended" | "quarantined") => missing(NOT_KEPT),
            _ => missing("It is not running yet."),
        }
    }

    async fn stored(&self, caller: &Caller, Payload { data, blob }: Payload) -> Answer {
        if blob.is_empty() {
            return Ok(stream(&data, 0, data.len() as u64));
        }
        let scheduler = &self.gateway.scheduler;
        let first = scheduler.get_blob(&caller.tenant, &blob).await?.try_next().await?;
        let total = scheduler.state().blob(&caller.tenant, &blob).map_or(0, |blob| blob.size);
        Ok(stream(&first.unwrap_or_default().data, 0, total))
    }

    async fn peek(&self, target: &Target, command: &CommandId) -> Answer {
        let at = PeekAt { attempt: Some(target.attempt.clone()), command_id: command.to_string() };
        let peeked = timeout(EXEC_PATIENCE, self.gateway.worker(target)?.peek(at)).await;
        let tail = |chunk: Chunk| stream(&chunk.data, chunk.offset, chunk.next_offset());
        match peeked.unwrap_or(Err(Status::deadline_exceeded(""))).map_err(|status| status.code()) {
            Ok(peeked) => {
                let Peeked { stdout, stderr } = peeked.into_inner();
                Ok(json!({"stdout": stdout.map(tail), "stderr": stderr.map(tail)}))
            }
            Err(Code::DataLoss | Code::Aborted | Code::NotFound) => missing(NOT_KEPT),
            Err(Code::Unimplemented) => missing("Its worker's release can't show output here."),
            Err(_) => missing(&format!("{} has the output, and does not answer.", target.worker)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn output_is_bounded_and_bytes_that_are_no_text_are_spelled_out() {
        assert_eq!(as_text(b"a\xff\xc3\xa9\xc3"), r"a\xffé\xc3");
        let long = stream(&vec![b'x'; 3 * MAX_CHUNK], 0, 1 << 20);
        assert_eq!(long["text"].as_str().unwrap().len(), MAX_CHUNK);
        assert_eq!(long["end"], MAX_CHUNK);
    }
}
