//! Stdin and copied files, each read by a thread of its own.

use std::future::pending;
use std::io::{self, BufWriter, ErrorKind, Write};

use anyhow::{Context, Result};
use bytes::Bytes;
use mayfly_client::Input;
use mayfly_proto::flow::{BATCH, MAX_CHUNK};
use rustix::fs::{FileType, Stat};
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use crate::files::Upload;
use crate::terminal;

const QUEUED_WRITES: usize = 2;

pub struct Feeds(JoinSet<Result<()>>);

impl Feeds {
    pub fn start(use_stdin: bool, upload: Option<Upload>) -> (Self, Input) {
        let mut feeds = Self(JoinSet::new());
        let stdin = (use_stdin && stdin_may_hold_data()).then(|| feeds.spawn(copy_stdin));
        let files = upload.map(|upload| {
            feeds.spawn(move |pipe| upload.pack(BufWriter::with_capacity(BATCH, pipe)))
        });
        (feeds, Input { stdin, files })
    }

    /// Never returns if all of the input can be read.
    pub async fn failure(mut self) -> anyhow::Error {
        while let Some(outcome) = self.0.join_next().await {
            if let Err(error) = outcome.unwrap_or_else(|panic| Err(panic.into())) {
                return error;
            }
        }
        pending().await
    }

    fn spawn(
        &mut self,
        fill: impl FnOnce(Pipe) -> Result<()> + Send + 'static,
    ) -> mpsc::Receiver<Bytes> {
        let (sender, receiver) = mpsc::channel(QUEUED_WRITES);
        self.0.spawn_blocking(move || match fill(Pipe(sender.clone())) {
            // The command has ended, and needs no more.
            Err(_) if sender.is_closed() => Ok(()),
            Err(error) => {
                // Closing the stream would pass off a part of the input as the whole.
                std::mem::forget(sender);
                Err(error)
            }
            Ok(()) => Ok(()),
        });
        receiver
    }
}

struct Pipe(mpsc::Sender<Bytes>);

impl Write for Pipe {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        self.0.blocking_send(Bytes::copy_from_slice(data)).map_err(|_| ErrorKind::BrokenPipe)?;
        Ok(data.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn copy_stdin(mut pipe: Pipe) -> Result<()> {
    let mut buffer = vec![0; MAX_CHUNK];
    loop {
        match terminal::read(io::stdin(), &mut buffer).context("can't read stdin")? {
            0 => return Ok(()),
            count => pipe.write_all(&buffer[..count])?,
        }
    }
}

fn stdin_may_hold_data() -> bool {
    let device = |stat: Stat| (FileType::from_raw_mode(stat.st_mode), stat.st_rdev);
    let is_null =
        rustix::fs::fstat(io::stdin()).map(device) == rustix::fs::stat("/dev/null").map(device);
    // A background job that reads its terminal is stopped, whether or not the command wanted input.
    let in_background = rustix::termios::tcgetpgrp(io::stdin())
        .is_ok_and(|foreground| foreground != rustix::process::getpgrp());
    !is_null && !in_background
}
