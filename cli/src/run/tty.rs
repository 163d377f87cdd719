//! The user's terminal, while a command has one in its VM.

use std::io;
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result};
use mayfly_client::{Canceller, Client};
use mayfly_proto::types::TerminalSize;
use mayfly_proto::types::nudge::Nudge;
use rustix::stdio;
use rustix::termios::{self, OptionalActions, Termios};
use tokio::signal::unix::{Signal, SignalKind, signal};

/// What a shell reports for a command that SIGQUIT ended.
const QUIT: i32 = 131;

/// Not in the guard, since a second signal or a panic ends the process without dropping that.
static SAVED: Mutex<Option<Termios>> = Mutex::new(None);

/// Every key, Ctrl-C too, goes to the command until this is dropped.
pub struct Raw;

impl Raw {
    /// Does nothing unless stdin is a terminal, and this is its foreground job.
    pub fn enter() -> Result<Self> {
        let is_ours = termios::tcgetpgrp(io::stdin()) == Ok(rustix::process::getpgrp());
        let Some(mut modes) = termios::tcgetattr(io::stdin()).ok().filter(|_| is_ours) else {
            return Ok(Self);
        };
        let mut quits = signal(SignalKind::quit())?;
        tokio::spawn(async move {
            quits.recv().await;
            restore();
            std::process::exit(QUIT);
        });
        *SAVED.lock().unwrap_or_else(PoisonError::into_inner) = Some(modes.clone());
        modes.make_raw();
        termios::tcsetattr(io::stdin(), OptionalActions::Now, &modes)
            .context("can't set up the terminal")?;
        Ok(Self)
    }
}

impl Drop for Raw {
    fn drop(&mut self) {
        restore();
    }
}

pub fn restore() {
    if let Some(modes) = SAVED.lock().unwrap_or_else(PoisonError::into_inner).take() {
        let _the_terminal_has_gone = termios::tcsetattr(io::stdin(), OptionalActions::Now, &modes);
    }
}

pub fn size() -> TerminalSize {
    let sizes = [stdio::stdin(), stdio::stdout(), stdio::stderr()].map(termios::tcgetwinsize);
    let size = sizes.into_iter().flatten().find(|size| size.ws_row > 0 && size.ws_col > 0);
    let (rows, columns) = size.map_or((24, 80), |size| (size.ws_row, size.ws_col));
    TerminalSize { rows: rows.into(), columns: columns.into() }
}

pub struct Resizes(Signal);

impl Resizes {
    pub fn catch() -> io::Result<Self> {
        signal(SignalKind::window_change()).map(Self)
    }

    pub async fn pass_on(mut self, client: Client, mut run: Canceller) {
        let Some(command) = run.command().await else { return };
        while self.0.recv().await.is_some() {
            let _its_stream_tells_of_any_fault =
                client.nudge(&command, Nudge::Resize(size())).await;
        }
    }
}
