//! The life of one command.
//!
//! ```text
//! mark the disk ─► unpack files ─► execute ─┬─► pack outputs, unless cancelled ─► exit
//!      └───────────────┴─ fails: exited 126 ◄─┴─► capture a layer, after exit code 0
//! ```

use std::future::pending;
use std::io::{self, IoSlice};
use std::time::{Duration, Instant};

use anyhow::Result;
use bytes::{BufMut, Bytes, BytesMut};
use mayfly_proto::flow::{MAX_CHUNK, WINDOW};
use mayfly_proto::limits::PROCESSES;
use mayfly_proto::process::COMPLAINT;
use mayfly_proto::saturate;
use mayfly_proto::types::nudge::Nudge;
use mayfly_proto::types::{Capture, Command, Exit, Outcome, Stream};
use rustix::buffer::spare_capacity;
use rustix::process::WaitStatus;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::unix::pipe;
use tokio::sync::watch;

use crate::cgroup::Cgroup;
use crate::exchange::Exchange;
use crate::launcher::{CANNOT_RUN, Job};
use crate::process::{Children, Process};
use crate::terminal::{self, Terminal};
use crate::tripwires::Tripwires;
use crate::{archive, freezer};

/// A quick command ends first, and its start then costs no message.
const ANNOUNCE_AFTER: Duration = Duration::from_millis(100);
/// The same for one whose caller waits for its process id.
const ANNOUNCE_PID_AFTER: Duration = Duration::from_millis(5);
/// With room for several chunks, the agent and a launcher that moves files take fewer turns.
const FILES_PIPE_BYTES: usize = 512 << 10;

pub struct Run<'a> {
    pub command: Command,
    pub max_files_out: u64,
    pub last: bool,
    pub exchange: &'a watch::Sender<Exchange>,
    pub children: &'a Children,
    pub tripwires: &'a Tripwires,
}

impl Run<'_> {
    pub async fn finish(&self) {
        let began = Instant::now();
        let mut exit = self.steps().await.unwrap_or_else(|error| {
            Exit::because(Outcome::Crashed, format!("the agent can't run commands: {error:#}"))
        });
        exit.alerts = self.tripwires.since(began);
        self.exchange.send_modify(|exchange| {
            exit.truncated = exchange.truncated;
            exchange.exit = Some(exit);
        });
    }

    async fn steps(&self) -> Result<Exit> {
        let capture = self.command.capture();
        if capture == Capture::Changes
            && let Some(failure) = self.chore(Job::Mark, "can't track changes").await?
        {
            return Ok(failure);
        }
        if self.command.stream_files
            && let Some(failure) = self.chore(Job::Unpack, "can't copy the files in").await?
        {
            return Ok(failure);
        }
        let (mut exit, _) = self.job(Job::Execute).await?;
        if capture != Capture::None && exit.exit_code == Some(0) {
            self.exchange.send_modify(|exchange| exchange.packing = true);
            exit = self.chore(Job::Capture, "can't capture the layer").await?.unwrap_or(exit);
        } else if !self.command.outputs.is_empty() && exit.outcome() != Outcome::Cancelled {
            self.exchange.send_modify(|exchange| exchange.packing = true);
            let (packed, complaint) = self.job(Job::Pack).await?;
            exit.missing_outputs = match packed.exit_code {
                Some(0) => archive::missing_outputs(&complaint),
                _ => (0..).take(self.command.outputs.len()).collect(),
            };
        }
        Ok(exit)
    }

    /// Runs a job that the command depends on. If it fails, returns how the command ends.
    async fn chore(&self, job: Job, otherwise: &str) -> Result<Option<Exit>> {
        let (exit, complaint) = self.job(job).await?;
        Ok(match exit.exit_code {
            Some(0) => None,
            Some(_) => {
                let cause = complaint.trim().trim_start_matches(COMPLAINT);
                let reason = format!("{otherwise}: {cause}");
                Some(Exit { reason, ..Exit::with_code(CANNOT_RUN) })
            }
            None => Some(exit),
        })
    }

    /// Runs one process to its end. For a job of the agent's own, also returns its stderr.
    async fn job(&self, job: Job) -> Result<(Exit, String)> {
        let Process { pid, job: mut job_pipe, mut stdin, mut stdout, mut stderr, mut exit, cgroup } =
            self.children.take()?;
        let Command { max_output, max_processes, stream_stdin, open_stdin, findable, .. } =
            self.command;
        let (input, output, errors) = match job {
            Job::Mark => (None, None, None),
            Job::Unpack => {
                rustix::pipe::fcntl_setpipe_size(&stdin, FILES_PIPE_BYTES)?;
                (Some(Stream::FilesIn), None, None)
            }
            Job::Pack | Job::Capture => {
                rustix::pipe::fcntl_setpipe_size(&stdout, FILES_PIPE_BYTES)?;
                (None, Some((Stream::FilesOut, self.max_files_out)), None)
            }
            Job::Execute => (
                (stream_stdin || open_stdin).then_some(Stream::Stdin),
                Some((Stream::Stdout, max_output)),
                Some((Stream::Stderr, max_output)),
            ),
        };
        if max_processes != PROCESSES.default {
            cgroup.limit_processes(max_processes)?;
        }
        let size = self.command.terminal.filter(|_| job == Job::Execute);
        let terminal = match size.map(Terminal::open).transpose() {
            Ok(terminal) => terminal,
            Err(error) => {
                let reason = format!("can't open a terminal: {error:#}");
                return Ok((Exit { reason, ..Exit::with_code(CANNOT_RUN) }, String::new()));
            }
        };
        if let Some(terminal) = &terminal {
            (stdin, stdout) = terminal.ends()?;
        }
        let message = job.message(&self.command, terminal.as_ref().map_or(0, |it| it.number));
        // A launcher that has been killed tells of that by its status.
        let _ = job_pipe.write_all(&message).await;
        drop(job_pipe);
        let started = freezer::uptime();
        if job == Job::Execute {
            let pid = if findable { pid.cast_unsigned() } else { 0 };
            self.exchange
                .send_modify(|exchange| (exchange.started, exchange.pid) = (Some(started), pid));
        }

        let pumps = async {
            let (output, errors) = (self.read(&mut stdout, output), self.read(&mut stderr, errors));
            let input = async {
                self.feed(stdin, input).await;
                if open_stdin && job == Job::Execute {
                    // The process may have closed it, and then senders must not wait for room.
                    self.exchange.send_modify(|it| it.inputs[Stream::Stdin].ended = true);
                }
                if let Some(terminal) = &terminal {
                    terminal.end_input().await;
                }
            };
            tokio::join!(input, output, errors);
            pending().await
        };
        let cancel = self.obey_until_cancelled((job == Job::Execute).then_some(pid), &terminal);
        let ended = tokio::select! {
            biased;
            status = &mut exit => Ok(status?),
            () = cancel => Err(Outcome::Cancelled),
            () = self.time_runs_out(), if job == Job::Execute => Err(Outcome::Timeout),
            never = pumps => never,
        };
        let run_us = saturate((freezer::uptime() - started).as_micros());
        let exit = match ended {
            Ok(status) => judge(status, &cgroup)?,
            Err(outcome) => {
                cgroup.kill()?;
                exit.await?;
                Exit::because(outcome, "")
            }
        };
        let captures = self.command.capture() != Capture::None;
        if job == Job::Execute && (captures || self.last && !self.command.outputs.is_empty()) {
            cgroup.kill()?;
            if captures {
                cgroup.emptied().await?;
            }
        }
        self.drain(stdout, output, terminal.is_some())?;
        let complaint = self.drain(stderr, errors, false)?;
        Ok((Exit { run_us, ..exit }, String::from_utf8_lossy(&complaint).into_owned()))
    }

    /// Nudges wait for the command's own process, whose id is `leader`.
    async fn obey_until_cancelled(&self, leader: Option<i32>, terminal: &Option<Terminal>) {
        let mut watcher = self.exchange.subscribe();
        let has_orders = |it: &Exchange| it.cancelled || leader.is_some() && !it.nudges.is_empty();
        while watcher.wait_for(has_orders).await.is_ok_and(|exchange| !exchange.cancelled) {
            let mut nudges = Vec::new();
            self.exchange.send_modify(|exchange| nudges.append(&mut exchange.nudges));
            for nudge in nudges.into_iter().filter_map(|nudge| nudge.nudge) {
                match (nudge, leader, terminal) {
                    (Nudge::Signal(number), Some(leader), _) => signal_group(leader, number),
                    (Nudge::Resize(size), _, Some(terminal)) => drop(terminal.resize(size)),
                    _ => {}
                }
            }
        }
    }

    /// Time that the command may have lost to a save, or to an outage of the fleet, doesn't count
    /// against it.
    async fn time_runs_out(&self) {
        let mut left = Duration::from_millis(self.command.timeout_ms);
        let first_wait =
            left.min(if self.command.findable { ANNOUNCE_PID_AFTER } else { ANNOUNCE_AFTER });
        freezer::sleep(first_wait).await;
        left -= first_wait;
        self.exchange.send_modify(|exchange| exchange.announce_start = true);
        let mut watcher = self.exchange.subscribe();
        let held_up = |exchange: &Exchange| exchange.is_held_up(self.command.stream_stdin);
        loop {
            let since = freezer::uptime();
            tokio::select! {
                biased;
                _ = watcher.wait_for(held_up) => {}
                () = freezer::sleep(left) => return,
            }
            left = left.saturating_sub(freezer::uptime() - since);
            drop(watcher.wait_for(|exchange| !held_up(exchange)).await);
        }
    }

    async fn feed(&self, mut pipe: pipe::Sender, input: Option<Stream>) {
        let Some(stream) = input else { return };
        let mut watcher = self.exchange.subscribe();
        loop {
            let ready = watcher.wait_for(|exchange| !exchange.inputs[stream].is_starved()).await;
            let pieces = ready.map(|it| it.inputs[stream].front()).unwrap_or_default();
            let parts = Vec::from_iter(pieces.iter().map(|piece| IoSlice::new(piece)));
            let Ok(written @ 1..) = pipe.write_vectored(&parts).await else { return };
            self.exchange.send_modify(|exchange| exchange.inputs[stream].consume(written));
        }
    }

    async fn read(&self, pipe: &mut pipe::Receiver, output: Option<(Stream, u64)>) {
        let Some((stream, limit)) = output else { return };
        let mut watcher = self.exchange.subscribe();
        let most = if stream == Stream::FilesOut { FILES_PIPE_BYTES } else { MAX_CHUNK };
        let mut buffer = BytesMut::new();
        loop {
            let ready = watcher.wait_for(|exchange| exchange.outputs[stream].has_room()).await;
            let room = ready.map_or(0, |exchange| exchange.outputs[stream].room_in(WINDOW));
            // What is large stays in the outbox as it is, and then this buffer can't be used again.
            if !buffer.try_reclaim(most) && buffer.capacity() < MAX_CHUNK {
                buffer = BytesMut::with_capacity(most);
            }
            let Ok(1..) = pipe.read_buf(&mut (&mut buffer).limit(room)).await else { return };
            let data = buffer.split().freeze();
            self.exchange.send_modify(|exchange| exchange.write(stream, data, limit));
        }
    }

    /// Takes what is in the pipe now, and no more: a background child may hold it open for ever.
    fn drain(
        &self,
        mut pipe: pipe::Receiver,
        output: Option<(Stream, u64)>,
        is_terminal: bool,
    ) -> io::Result<Bytes> {
        // A terminal does not count what is still on its way.
        let most =
            if is_terminal { terminal::MAX_HELD } else { rustix::io::ioctl_fionread(&pipe)? };
        let mut rest = Vec::with_capacity(most.try_into().map_err(io::Error::other)?);
        while rest.len() < rest.capacity()
            && rustix::io::read(&pipe, spare_capacity(&mut rest)).is_ok_and(|count| count > 0)
        {
        }
        let rest = Bytes::from(rest);
        if let Some((stream, limit)) = output.filter(|_| !rest.is_empty()) {
            self.exchange.send_modify(|exchange| exchange.write(stream, rest.clone(), limit));
        }
        // Closing it would end such a child with SIGPIPE.
        tokio::spawn(async move { tokio::io::copy(&mut pipe, &mut tokio::io::sink()).await });
        Ok(rest)
    }
}

fn signal_group(leader: i32, number: i32) {
    // SAFETY: the call takes only numbers, and the kernel checks them.
    let send = |target| unsafe { libc::kill(target, number) } == 0;
    // A launcher that has only just been started leads no group yet.
    let _ = send(-leader) || send(leader);
}

fn judge(status: WaitStatus, cgroup: &Cgroup) -> Result<Exit> {
    Ok(match status.exit_status() {
        Some(0) => Exit::with_code(0),
        _ if cgroup.ran_out_of_memory()? => Exit::because(Outcome::Oom, ""),
        Some(code) => Exit::with_code(code),
        None => {
            Exit { signal: status.terminating_signal(), ..Exit::because(Outcome::Signaled, "") }
        }
    })
}
