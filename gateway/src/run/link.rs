//! One connection to the command's worker, and the traffic in both directions.

use std::convert::Infallible;
use std::future::pending;

use futures_util::TryStreamExt;
use mayfly_proto::fleet::{AttachFrame, AttachOpen, attach_frame};
use mayfly_proto::flow::QUEUED_CHUNKS;
use mayfly_proto::public::RunFrame;
use mayfly_proto::public::run_frame::Frame;
use mayfly_proto::types::event::Event as Kind;
use mayfly_proto::types::{Chunk, Event, RunResult, WorkerInfo};
use mayfly_scheduler::state::Host;
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Status, Streaming};

use super::{Conversation, EXEC_PATIENCE, Frames, tell};
use crate::calls::is_too_old;
use crate::singles::Stage;
use crate::workers::Target;

/// Input on its way from the caller.
pub struct Uplink {
    pub frames: Frames,
    /// Only the caller can send data again, so after a break it must reconnect.
    pub data_sent: bool,
    /// Chunks with no data, which are simply repeated.
    closings: Vec<Chunk>,
}

pub struct Link {
    pub to_worker: mpsc::Sender<AttachFrame>,
    pub from_worker: Streaming<Event>,
}

pub enum Relayed {
    /// All the output has been delivered.
    Ended(Box<RunResult>, Box<Link>),
    Broken(Status),
    /// The scheduler knows better than this worker now.
    Overtaken,
}

impl Conversation {
    async fn dial(&mut self, target: &Target) -> Result<Link, Status> {
        if let Some(new) = &self.new_command
            && (Host::for_command(new) != Host::Any || new.is_for_a_process())
        {
            let state = self.gateway.scheduler.state();
            let info = state.worker_named(&target.worker).and_then(|worker| worker.info.as_ref());
            let lacks_it = |info: &WorkerInfo| {
                !Host::Current.admits(info) || new.is_for_a_process() && !info.finds_processes
            };
            if info.is_some_and(lacks_it) {
                return Err(is_too_old(&self.command.sandbox_id));
            }
        }
        let (to_worker, frames) = mpsc::channel(QUEUED_CHUNKS);
        let open = AttachOpen {
            attempt: Some(target.attempt.clone()),
            command_id: self.command.command_id.clone(),
            command: self.new_command.clone(),
            from: Some(self.delivered.into()),
            key: self.caller.key.clone(),
            wants_pid: self.wants_pid,
        };
        let closings = self.uplink.closings.iter().cloned().map(attach_frame::Frame::Input);
        for frame in [attach_frame::Frame::Open(open)].into_iter().chain(closings) {
            let _there_is_room = to_worker.try_send(AttachFrame { frame: Some(frame) });
        }
        let mut worker = self.gateway.worker(target)?;
        let attached = timeout(EXEC_PATIENCE / 2, worker.attach(ReceiverStream::new(frames))).await;
        Ok(Link {
            to_worker,
            from_worker: attached
                .map_err(|_| Status::deadline_exceeded("no answer"))??
                .into_inner(),
        })
    }

    pub(super) async fn relay(&mut self, target: &Target) -> Result<Relayed, Status> {
        let mut link = match self.dial(target).await {
            Ok(link) => link,
            Err(status) => return Ok(Relayed::Broken(status)),
        };
        if self.new_command.take().is_some() {
            tell(&self.events, Kind::Accepted(self.command.clone())).await?;
        }
        let is_task = self.is_task();
        let down = async {
            loop {
                let heard = tokio::select! {
                    heard = link.from_worker.message() => heard,
                    () = self.watch.woken() => match self.gateway.stage(&self.caller, &self.command.sandbox_id).await? {
                        Stage::Placed(now) if now == *target => continue,
                        Stage::Finished(finished, Some(now)) if now == *target && !(is_task && finished.outputs.is_some()) => continue,
                        _ => return Ok(Err(Relayed::Overtaken)),
                    },
                };
                match heard.map(|event| event.and_then(|event| event.event)) {
                    Ok(Some(Kind::Result(result))) => return Ok(Ok(result)),
                    Ok(Some(event)) => {
                        self.gateway.still_allowed(&self.caller)?;
                        if let Kind::Output(chunk) = &event {
                            self.delivered[chunk.stream()] = chunk.next_offset();
                        }
                        self.wants_pid &= !matches!(event, Kind::Started(_));
                        tell(&self.events, event).await?;
                    }
                    Ok(None) => {
                        return Ok(Err(Relayed::Broken(Status::unavailable("the worker hung up"))));
                    }
                    Err(status) => return Ok::<_, Status>(Err(Relayed::Broken(status))),
                }
            }
        };
        let ended = tokio::select! {
            ended = down => ended?,
            Err(status) = self.uplink.pump(&link.to_worker, || self.gateway.still_allowed(&self.caller)) => return Err(status),
        };
        Ok(ended
            .map_or_else(|relayed| relayed, |result| Relayed::Ended(result.into(), link.into())))
    }
}

impl Uplink {
    pub fn new(frames: Frames) -> Self {
        Self { frames, data_sent: false, closings: Vec::new() }
    }

    /// Safe to drop: a frame is taken from the caller only when there is room for it.
    async fn pump(
        &mut self,
        to_worker: &mpsc::Sender<AttachFrame>,
        still_allowed: impl Fn() -> Result<(), Status>,
    ) -> Result<Infallible, Status> {
        while let Ok(room) = to_worker.reserve().await
            && let Some(RunFrame { frame }) = self.frames.try_next().await?
        {
            let Some(Frame::Input(chunk)) = frame else {
                return Err(Status::invalid_argument(
                    "only input may come between `open` and the result",
                ));
            };
            still_allowed()?;
            if chunk.data.is_empty() {
                self.closings.retain(|earlier| earlier.stream() != chunk.stream());
                self.closings.push(chunk.clone());
            } else {
                self.data_sent = true;
            }
            room.send(AttachFrame { frame: Some(attach_frame::Frame::Input(chunk)) });
        }
        pending().await
    }
}
