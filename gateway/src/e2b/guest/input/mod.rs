//! Adding to a process's stdin, or typing on its terminal.

mod message;

use std::hash::{BuildHasher, RandomState};

use axum::extract::Request;
use axum::response::Response;
use bytes::Bytes;
use mayfly_proto::process::MAX_FEED_BYTES;
use mayfly_proto::types::Feed;
use serde::Deserialize;
use serde_json::json;
use tonic::Status;

use self::message::{Input, Rest};
use super::connect::{Answer, Unary, next_length, short_stream, streaming_source, unary_source};
use super::process::{Process, Selected, Selector};
use super::visit::Visit;
use crate::e2b::wire::Json;

#[derive(Deserialize)]
struct SendRequest {
    process: Selector,
    input: Input,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
enum StreamRequest {
    Start(Selected),
    Data { input: Input },
    Keepalive {},
}

/// One call's way into an `open_stdin`.
pub struct Sender<'a> {
    visit: &'a Visit,
    next: Feed,
}

impl<'a> Sender<'a> {
    pub fn new(visit: &'a Visit, command_id: &str) -> Self {
        let sender = RandomState::new().hash_one(command_id).max(1);
        Self { visit, next: Feed { command_id: command_id.into(), sender, ..Feed::default() } }
    }

    /// With `more`, no other sender comes between this and what follows.
    pub async fn send(&mut self, mut data: Bytes, more: bool) -> Result<(), Status> {
        loop {
            self.next.data = data.split_to(data.len().min(MAX_FEED_BYTES));
            self.next.more = more || !data.is_empty();
            let Visit { gateway, caller, id, .. } = self.visit;
            self.visit.explained(gateway.feed(caller, id, &self.next).await).await?;
            self.next.number += 1;
            if data.is_empty() {
                return Ok(());
            }
        }
    }

    async fn send_all(
        &mut self,
        process: &Process,
        input: Input,
        mut rest: Rest<'_>,
    ) -> Result<(), Status> {
        let text = match (input, process.command.terminal.is_some()) {
            (Input::Stdin(text), false) | (Input::Pty(text), true) => text,
            (_, true) => {
                return Err(Status::invalid_argument(
                    "the process has a terminal: send it `pty` input",
                ));
            }
            (_, false) => {
                return Err(Status::invalid_argument(
                    "the process has no terminal: send it `stdin`",
                ));
            }
        };
        if !process.command.open_stdin {
            return Err(Status::failed_precondition(
                "the process has no stdin: start it with `stdin` set",
            ));
        }
        if rest.is_over() {
            return self.send(message::decode(text.as_bytes())?, false).await;
        }
        while !rest.is_over() {
            let data = rest.next_data().await?;
            self.send(data, !rest.is_over()).await?;
        }
        Ok(())
    }
}

pub async fn send(visit: Visit, request: Request) -> Answer {
    let mut source = unary_source(request)?;
    let (SendRequest { process, input }, rest) = message::open(&mut source, None, "}}").await?;
    let process = process.find_running(&visit).await?;
    Sender::new(&visit, &process.info.id).send_all(&process, input, rest).await?;
    Ok(Json(json!({})))
}

pub async fn stream(visit: Visit, request: Request) -> Response {
    let relay = async {
        let (mut source, mut target) = (streaming_source(request)?, None);
        while let Some(length) = next_length(&mut source).await? {
            match (message::open(&mut source, Some(length), "}}}").await?, &mut target) {
                ((StreamRequest::Data { input }, rest), Some((process, sender))) => {
                    Sender::send_all(sender, process, input, rest).await?;
                }
                ((StreamRequest::Start(Selected { process }), rest), _) if rest.is_over() => {
                    let process = process.find_running(&visit).await?;
                    let sender = Sender::new(&visit, &process.info.id);
                    target = Some((process, sender));
                }
                ((StreamRequest::Keepalive {}, rest), _) if rest.is_over() => {}
                _ => {
                    return Err(Status::invalid_argument(
                        "the stream must name its process, and then send data",
                    ));
                }
            }
        }
        Ok(json!({}))
    };
    short_stream(relay.await)
}

pub async fn close(visit: Visit, Unary(Selected { process }): Unary<Selected>) -> Answer {
    let Process { info, command, .. } = process.find_running(&visit).await?;
    if command.terminal.is_some() {
        return Err(Status::invalid_argument(
            "a terminal has no stdin to close: type Ctrl-D, which is byte 4",
        )
        .into());
    }
    if command.open_stdin {
        let mut sender = Sender::new(&visit, &info.id);
        sender.next.end = true;
        sender.send(Bytes::new(), false).await?;
    }
    Ok(Json(json!({})))
}
