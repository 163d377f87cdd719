//! A command's pseudo-terminal.

use std::os::fd::{AsRawFd, OwnedFd};
use std::time::Duration;

use anyhow::{Result, ensure};
use mayfly_proto::types::TerminalSize;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::fs::{Mode, OFlags};
use rustix::stdio;
use rustix::termios::{self, InputModes, OptionalActions, SpecialCodeIndex, Winsize};
use tokio::net::unix::pipe;

/// More output than the kernel holds for one terminal.
pub const MAX_HELD: u64 = 128 << 10;
const MAX_ENDS: usize = 16;
const FLAGS: OFlags = OFlags::RDWR.union(OFlags::NOCTTY).union(OFlags::CLOEXEC);

pub struct Terminal {
    pub number: u32,
    outer: OwnedFd,
    /// Held so that the terminal outlasts a program that closes it and opens it again.
    inner: OwnedFd,
}

impl Terminal {
    pub fn open(size: TerminalSize) -> Result<Self> {
        let outer = rustix::fs::open("/dev/pts/ptmx", FLAGS | OFlags::NONBLOCK, Mode::empty())?;
        let (fd, mut number) = (outer.as_raw_fd(), 0_u32);
        // SAFETY: the descriptor is open, and the request writes one number of this type.
        let found =
            unsafe { libc::unlockpt(fd) == 0 && libc::ioctl(fd, libc::TIOCGPTN, &mut number) == 0 };
        ensure!(found, std::io::Error::last_os_error());
        let terminal = Self { number, outer, inner: open_inner(number)? };
        terminal.resize(size)?;
        let mut modes = termios::tcgetattr(&terminal.inner)?;
        // Backspace then erases a whole character.
        modes.input_modes |= InputModes::IUTF8;
        termios::tcsetattr(&terminal.inner, OptionalActions::Now, &modes)?;
        Ok(terminal)
    }

    /// Its keyboard and its screen.
    pub fn ends(&self) -> Result<(pipe::Sender, pipe::Receiver)> {
        Ok((
            pipe::Sender::from_owned_fd_unchecked(self.outer.try_clone()?)?,
            pipe::Receiver::from_owned_fd_unchecked(self.outer.try_clone()?)?,
        ))
    }

    pub fn resize(&self, TerminalSize { rows, columns }: TerminalSize) -> Result<()> {
        let (ws_row, ws_col) = (rows.try_into()?, columns.try_into()?);
        let size = Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 };
        Ok(termios::tcsetwinsize(&self.outer, size)?)
    }

    /// Types the end-of-file key each time that all input has been read. Once is not enough: the key
    /// only finishes an unfinished line, and is lost if a shell changes modes before reading it.
    pub async fn end_input(&self) {
        let mut pause = Duration::from_millis(10);
        for _ in 0..MAX_ENDS {
            while {
                tokio::time::sleep(pause).await;
                pause = (pause * 3 / 2).min(Duration::from_secs(1));
                self.has_unread_input()
            } {}
            if let Ok(modes) = termios::tcgetattr(&self.outer) {
                let key = modes.special_codes[SpecialCodeIndex::VEOF];
                let _ = rustix::io::write(&self.outer, &[key]);
            }
        }
    }

    fn has_unread_input(&self) -> bool {
        let mut inner = [PollFd::new(&self.inner, PollFlags::IN)];
        rustix::event::poll(&mut inner, Some(&Timespec::default())).is_ok_and(|ready| ready > 0)
    }
}

fn open_inner(number: u32) -> Result<OwnedFd> {
    Ok(rustix::fs::open(format!("/dev/pts/{number}"), FLAGS, Mode::empty())?)
}

/// Makes a terminal this session's own, and this process's three streams.
pub fn take(number: u32) -> Result<()> {
    let inner = open_inner(number)?;
    rustix::process::ioctl_tiocsctty(&inner)?;
    stdio::dup2_stdin(&inner)?;
    stdio::dup2_stdout(&inner)?;
    Ok(stdio::dup2_stderr(&inner)?)
}
