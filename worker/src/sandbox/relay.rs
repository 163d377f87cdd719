//! Carries one command's traffic to and from its VM.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use mayfly_proto::guest::host_frame::Frame;
use mayfly_proto::guest::{HostFrame, Start};
use mayfly_proto::types::{Command, Empty, Exit, Outcome};
use tokio::sync::{Mutex, mpsc};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::Sandbox;
use super::spool::{Mailbox, Spool};
use super::transcript::{FILES_PATIENCE, Fatal, Transcript, broke_protocol, shorten};
use crate::agent::{Agent, Line};

/// Applied twice, so that a worker that was itself stalled reads what is waiting before it judges.
const GRACE: Duration = Duration::from_secs(5);
/// How long a command's clock may stand still for a caller that is cut off.
const LONGEST_EXCUSE: Duration = Duration::from_secs(60);
/// A caller attaches just after the start, and that must cost the guest no message.
const ATTACH_DELAY: Duration = Duration::from_millis(100);

/// A command that has yet to end.
pub struct Job {
    pub spool: Arc<Spool>,
    pub command: Command,
    pub inputs: Mutex<Mailbox>,
}

/// Lets the agent forget a command whose exit has been stored.
pub struct Release(Line);

impl Release {
    pub async fn send(mut self) {
        let _ = self.0.to_guest.send(HostFrame { frame: Some(Frame::Release(Empty {})) }).await;
        drop(self.0.to_guest);
        // Dropping the stream before the agent closes it could cancel the frame.
        drop(timeout(GRACE, self.0.from_guest.message()).await);
    }
}

pub async fn run(sandbox: &Sandbox, agent: &Agent, job: &Job) -> Result<(Exit, Release), Fatal> {
    let (spool, command) = (&*job.spool, job.command.clone());
    let Mailbox { chunks, nudges } = &mut *job.inputs.lock().await;
    let (max_files_out, last) = (sandbox.max_files_out(), sandbox.is_task());
    let (max_output, awaits_input) =
        (command.max_output, command.stream_stdin && sandbox.inputs.is_none());
    let mut transcript = Transcript::new(spool, &command, max_files_out);
    let from = Some(spool.progress.borrow().offsets.into());
    let start = Start {
        id: spool.id.to_string(),
        command: Some(command),
        from,
        max_files_out,
        last,
        unix_ns: 0,
        authority: sandbox.authority(),
    };
    let mut line = tokio::select! {
        line = agent.start(start) => match line {
            Ok(line) => line,
            Err(error) => return Err(hung_up(error).await),
        },
        () = sleep(FILES_PATIENCE) => return Err(broke_protocol("it did not take the command")),
    };

    let (mut cancel_sent, mut overdue) = (false, None);
    let to_guest = line.to_guest.clone();
    let mut permit = None;
    let mut attendance = std::pin::pin!(watch_attendance(spool, &to_guest));
    loop {
        let (deadline, _) = transcript.deadline();
        let due =
            overdue.filter(|&(missed, _)| missed == deadline).map(|(_, last_chance)| last_chance);
        let mut send = None;
        tokio::select! {
            biased;
            () = sleep_until(due.unwrap_or(deadline + GRACE)) => match due {
                Some(_) => return Err(Fatal(transcript.deadline().1())),
                None => overdue = Some((deadline, Instant::now() + GRACE)),
            },
            () = spool.cancel.cancelled(), if transcript.cancelled.is_none() => {
                transcript.cancelled = Some(Instant::now());
            }
            Ok(room) = to_guest.reserve(), if permit.is_none() => permit = Some(room),
            () = async {}, if permit.is_some() && transcript.cancelled.is_some() && !cancel_sent => {
                (send, cancel_sent) = (Some(Frame::Cancel(Empty {})), true);
            }
            () = async {}, if permit.is_some() && transcript.ack_due().is_some() => {
                send = transcript.take_ack().map(Frame::OutputAck);
            }
            Some(nudge) = nudges.recv(), if permit.is_some() => send = Some(Frame::Nudge(nudge)),
            Some(chunk) = chunks.recv(), if permit.is_some() => {
                transcript.note_input(&chunk);
                send = Some(Frame::Input(chunk));
            }
            never = &mut attendance, if awaits_input => match never {},
            frame = line.from_guest.message() => match frame {
                Ok(Some(frame)) => {
                    sandbox.note_pid(spool, frame.pid);
                    if let Some(exit) = transcript.hear(frame, |bytes| sandbox.find_room(spool, bytes, max_output))? {
                        return Ok((exit, Release(line)));
                    }
                }
                Ok(None) => return Err(hung_up("it closed the stream").await),
                Err(status) => return Err(hung_up(status.message()).await),
            },
        }
        if let Some(permit) = permit.take_if(|_| send.is_some()) {
            permit.send(HostFrame { frame: send });
        }
    }
}

/// If the VMM has died, its keeper's report arrives meanwhile, and says whose fault that was.
fn hung_up(cause: impl ToString) -> impl Future<Output = Fatal> {
    let cause = shorten(&cause.to_string());
    async move {
        sleep(GRACE).await;
        Fatal(Exit::because(
            Outcome::Crashed,
            format!("the guest's agent stopped answering: {cause}"),
        ))
    }
}

/// Tells the agent while nobody is attached who could send the command its input.
async fn watch_attendance(spool: &Spool, to_guest: &mpsc::Sender<HostFrame>) -> Infallible {
    let tell = async |unattended| {
        drop(to_guest.send(HostFrame { frame: Some(Frame::Unattended(unattended)) }).await)
    };
    let (mut attached, mut left) = (spool.attached.subscribe(), LONGEST_EXCUSE);
    while !left.is_zero() {
        drop(attached.wait_for(|&count| count == 0).await);
        if timeout(ATTACH_DELAY, attached.wait_for(|&count| count > 0)).await.is_err() {
            spool.progress.send_modify(|progress| progress.excused = LONGEST_EXCUSE);
            tell(true).await;
            let began = Instant::now();
            drop(timeout(left, attached.wait_for(|&count| count > 0)).await);
            left = left.saturating_sub(began.elapsed());
            tell(false).await;
        }
    }
    std::future::pending().await
}
