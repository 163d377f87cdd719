//! Takes a command's output and result to the user.

use std::{io, mem};

use anyhow::Result;
use bytes::Bytes;
use mayfly_client::{Event, Run};
use mayfly_proto::types::{Outcome, RunResult, Stream};

use super::off_thread;
use crate::files::Download;
use crate::report::{self, Report};
use crate::terminal;

#[derive(Default)]
enum Mode {
    /// Output goes straight to stdout and stderr.
    Live,
    /// Output is kept for the result.
    Json { stdout: Vec<u8>, stderr: Vec<u8> },
    /// Output is dropped, as its reader may be blocked, but the end is reported.
    Muted,
    #[default]
    Silent,
}

#[derive(Default)]
pub struct Relay {
    mode: Mode,
    download: Option<Download>,
    in_sandbox: bool,
    /// The outputs are all that the command is for, so it fails unless they arrive whole.
    is_copy: bool,
}

impl Relay {
    pub fn new(json: bool, download: Option<Download>, in_sandbox: bool, is_copy: bool) -> Self {
        let mode = if json { Mode::Json { stdout: vec![], stderr: vec![] } } else { Mode::Live };
        Self { mode, download, in_sandbox, is_copy }
    }

    pub fn silent() -> Self {
        Self::default()
    }

    /// What is still of use once the user has asked to stop.
    pub fn interrupted(self) -> Self {
        let mode = if matches!(self.mode, Mode::Live) { Mode::Muted } else { self.mode };
        Self { mode, download: None, ..self }
    }

    /// Returns the exit status.
    pub async fn follow(&mut self, run: &mut Run) -> Result<u8> {
        loop {
            match run.next().await? {
                Event::Output(stream, data) => self.pass_on(stream, data).await?,
                Event::Result(result) => {
                    let relay = mem::take(self);
                    return off_thread(move || relay.conclude(&result)).await;
                }
            }
        }
    }

    async fn pass_on(&mut self, stream: Stream, data: Bytes) -> Result<()> {
        match (stream, &mut self.mode, &mut self.download) {
            (Stream::Stdout, Mode::Live, _) => {
                off_thread(move || terminal::write(io::stdout(), &data)).await?;
            }
            (Stream::Stderr, Mode::Live, _) => {
                off_thread(move || terminal::write(io::stderr(), &data)).await?;
            }
            (Stream::Stdout, Mode::Json { stdout: kept, .. }, _)
            | (Stream::Stderr, Mode::Json { stderr: kept, .. }, _) => kept.extend_from_slice(&data),
            (Stream::FilesOut, _, Some(download)) => download.receive(&data)?,
            _ => {}
        }
        Ok(())
    }

    fn conclude(self, result: &RunResult) -> Result<u8> {
        let exit = result.exit.clone().unwrap_or_default();
        if matches!(self.mode, Mode::Silent) {
            return Ok(exit.shell_status());
        }
        super::tty::restore();
        let mut is_whole = !exit.truncated;
        if let Some(download) = self.download.filter(|_| exit.outcome() != Outcome::Cancelled) {
            let warnings = download.unpack(&exit.missing_outputs)?;
            warnings.iter().for_each(terminal::complain);
            is_whole &= warnings.is_empty();
        }
        if exit.truncated {
            terminal::complain(
                "the output was truncated at its limit; --max-output raises it, and --disk that of files",
            );
        }
        if matches!(self.mode, Mode::Live) && exit.shell_status() != 0 {
            report::denials(&exit, self.in_sandbox).iter().for_each(terminal::complain);
        }
        if let Some(explanation) = report::explain(&exit) {
            terminal::complain(explanation);
        }
        if let Mode::Json { stdout, stderr } = &self.mode {
            terminal::print_line(serde_json::to_string(&Report::new(result, stdout, stderr))?)?;
        }
        Ok(if self.is_copy {
            u8::from(!is_whole || exit.shell_status() != 0)
        } else {
            exit.shell_status()
        })
    }
}
