//! The life of one command.
//!
//! ```text
//! unpack files ─► execute ─► pack outputs ─► exit
//!      └─ fails: exited 126    (skipped after a cancel)
//! ```

use std::future::pending;
use std::io;
use std::time::{Duration, Instant};

use anyhow::Result;
use mayfly_proto::flow::MAX_CHUNK;
use mayfly_proto::limits::PROCESSES;
use mayfly_proto::saturate;
use mayfly_proto::types::{Command, Exit, Outcome, Stream};
use rustix::process::WaitStatus;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::unix::pipe;
use tokio::sync::watch;
use tokio::time::sleep;

use crate::archive;
use crate::cgroup::Cgroup;
use crate::exchange::Exchange;
use crate::launcher::{CANNOT_RUN, Job};
use crate::process::{Children, Process};
use crate::tripwires::Tripwires;

/// A quick command ends first, and its start then costs no message.
const ANNOUNCE_AFTER: Duration = Duration::from_millis(100);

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
        if self.command.stream_files {
            let (exit, complaint) = self.job(Job::Unpack).await?;
            match exit.exit_code {
                Some(0) => {}
                Some(_) => {
                    let cause = complaint.trim().trim_start_matches("mayfly: ");
                    let reason = format!("can't copy the files in: {cause}");
                    return Ok(Exit { reason, ..Exit::with_code(CANNOT_RUN) });
                }
                None => return Ok(exit),
            }
        }
        let (mut exit, _) = self.job(Job::Execute).await?;
        if !self.command.outputs.is_empty() && exit.outcome() != Outcome::Cancelled {
            self.exchange.send_modify(|exchange| exchange.packing = true);
            let (packed, complaint) = self.job(Job::Pack).await?;
            exit.missing_outputs = match packed.exit_code {
                Some(0) => archive::missing_outputs(&complaint),
                _ => (0..).take(self.command.outputs.len()).collect(),
            };
        }
        Ok(exit)
    }

    /// Runs one process to its end. For a job of the agent's own, also returns its stderr.
    async fn job(&self, job: Job) -> Result<(Exit, String)> {
        let Process { job: mut job_pipe, stdin, mut stdout, mut stderr, mut exit, cgroup } =
            self.children.take()?;
        let Command { max_output, max_processes, stream_stdin, .. } = self.command;
        let (input, output, errors) = match job {
            Job::Unpack => (Some(Stream::FilesIn), None, None),
            Job::Pack => (None, Some((Stream::FilesOut, self.max_files_out)), None),
            Job::Execute => (
                stream_stdin.then_some(Stream::Stdin),
                Some((Stream::Stdout, max_output)),
                Some((Stream::Stderr, max_output)),
            ),
        };
        if max_processes != PROCESSES.default {
            cgroup.limit_processes(max_processes)?;
        }
        job_pipe.write_all(&job.message(&self.command)).await?;
        drop(job_pipe);
        let started = Instant::now();
        if job == Job::Execute {
            self.exchange.send_modify(|exchange| exchange.started = Some(started));
        }

        let pumps = async {
            let (output, errors) = (self.read(&mut stdout, output), self.read(&mut stderr, errors));
            tokio::join!(self.feed(stdin, input), output, errors);
            pending().await
        };
        let mut watcher = self.exchange.subscribe();
        let cancel = async { drop(watcher.wait_for(|exchange| exchange.cancelled).await) };
        let ended = tokio::select! {
            biased;
            status = &mut exit => Ok(status?),
            () = cancel => Err(Outcome::Cancelled),
            () = self.time_runs_out(), if job == Job::Execute => Err(Outcome::Timeout),
            never = pumps => never,
        };
        let run_us = saturate(started.elapsed().as_micros());
        let exit = match ended {
            Ok(status) => judge(status, &cgroup)?,
            Err(outcome) => {
                cgroup.kill()?;
                exit.await?;
                Exit::because(outcome, "")
            }
        };
        if self.last && job == Job::Execute && !self.command.outputs.is_empty() {
            cgroup.kill()?;
        }
        self.drain(stdout, output)?;
        let complaint = self.drain(stderr, errors)?;
        Ok((Exit { run_us, ..exit }, String::from_utf8_lossy(&complaint).into_owned()))
    }

    /// Time that the command may have lost to an outage of the fleet doesn't count against it.
    async fn time_runs_out(&self) {
        let mut left = Duration::from_millis(self.command.timeout_ms);
        let first_wait = left.min(ANNOUNCE_AFTER);
        sleep(first_wait).await;
        left -= first_wait;
        self.exchange.send_modify(|exchange| exchange.announce_start = true);
        let mut watcher = self.exchange.subscribe();
        let held_up = |exchange: &Exchange| exchange.is_held_up(self.command.stream_stdin);
        loop {
            let since = Instant::now();
            if tokio::time::timeout(left, watcher.wait_for(held_up)).await.is_err() {
                return;
            }
            left = left.saturating_sub(since.elapsed());
            drop(watcher.wait_for(|exchange| !held_up(exchange)).await);
        }
    }

    async fn feed(&self, mut pipe: pipe::Sender, input: Option<Stream>) {
        let Some(stream) = input else { return };
        let mut watcher = self.exchange.subscribe();
        loop {
            let ready = watcher.wait_for(|exchange| !exchange.inputs[stream].is_starved()).await;
            let Some(data) = ready.ok().and_then(|exchange| exchange.inputs[stream].front()) else {
                return;
            };
            let Ok(written) = pipe.write(&data).await else { return };
            self.exchange.send_modify(|exchange| exchange.inputs[stream].consume(written));
        }
    }

    async fn read(&self, pipe: &mut pipe::Receiver, output: Option<(Stream, u64)>) {
        let Some((stream, limit)) = output else { return };
        let mut watcher = self.exchange.subscribe();
        let mut buffer = Vec::with_capacity(MAX_CHUNK);
        while pipe.read_buf(&mut buffer).await.is_ok_and(|count| count > 0) {
            self.exchange.send_modify(|exchange| exchange.write(stream, &buffer, limit));
            buffer.clear();
            drop(watcher.wait_for(|exchange| exchange.outputs[stream].has_room()).await);
        }
    }

    /// Takes what is in the pipe now, and no more: a background child may hold it open for ever.
    fn drain(
        &self,
        mut pipe: pipe::Receiver,
        output: Option<(Stream, u64)>,
    ) -> io::Result<Vec<u8>> {
        let waiting = rustix::io::ioctl_fionread(&pipe)?;
        let mut rest = vec![0; waiting.try_into().map_err(io::Error::other)?];
        if !rest.is_empty() {
            let count = rustix::io::read(&pipe, &mut rest).unwrap_or(0);
            rest.truncate(count);
        }
        if let Some((stream, limit)) = output.filter(|_| !rest.is_empty()) {
            self.exchange.send_modify(|exchange| exchange.write(stream, &rest, limit));
        }
        // Closing it would end such a child with SIGPIPE.
        tokio::spawn(async move { tokio::io::copy(&mut pipe, &mut tokio::io::sink()).await });
        Ok(rest)
    }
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
