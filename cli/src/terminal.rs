//! Unbuffered standard streams, and text that is safe to show on them.

use std::fmt::Display;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;

/// What a shell reports for a command that SIGPIPE ended.
pub const BROKEN_PIPE: u8 = 141;

pub fn is_broken_pipe(error: &anyhow::Error) -> bool {
    error.is::<ReaderGone>()
}

/// Whoever read stdout or stderr has had enough, as `head` does.
#[derive(Debug, thiserror::Error)]
#[error("the output's reader has gone")]
struct ReaderGone;

/// Spells out whatever could break a line, move the cursor or reorder the text.
pub fn escape(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        match character {
            '"' | '\'' | '\\' => escaped.push(character),
            _ => escaped.extend(character.escape_debug()),
        }
    }
    escaped
}

/// Prints one line on stderr. If that fails there is nowhere left to say so.
pub fn complain(message: impl Display) {
    let line = format!("mayfly: {}\n", escape(&message.to_string()));
    let _ = write(io::stderr(), line.as_bytes());
}

pub fn print_line(line: impl Display) -> anyhow::Result<()> {
    write(io::stdout(), format!("{line}\n").as_bytes())
}

/// For text that the fleet has sent.
pub fn print_escaped(line: &str) -> anyhow::Result<()> {
    print_line(escape(line))
}

pub fn write(stream: impl AsFd, mut data: &[u8]) -> anyhow::Result<()> {
    let fd = stream.as_fd();
    while !data.is_empty() {
        match patiently(fd, PollFlags::OUT, || rustix::io::write(fd, data)) {
            Ok(written) => data = &data[written..],
            Err(error) if error.kind() == ErrorKind::BrokenPipe => return Err(ReaderGone.into()),
            Err(error) => return Err(anyhow::Error::new(error).context("can't write the output")),
        }
    }
    Ok(())
}

pub fn read(stream: impl AsFd, buffer: &mut [u8]) -> io::Result<usize> {
    let fd = stream.as_fd();
    patiently(fd, PollFlags::IN, || rustix::io::read(fd, &mut *buffer))
}

/// Blocks even if the parent process left the stream non-blocking.
fn patiently(
    fd: BorrowedFd<'_>,
    readiness: PollFlags,
    mut transfer: impl FnMut() -> rustix::io::Result<usize>,
) -> io::Result<usize> {
    loop {
        match transfer() {
            Err(Errno::INTR) => {}
            Err(Errno::AGAIN) => {
                rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(&fd, readiness)], None))?;
            }
            outcome => return Ok(outcome?),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_are_spelled_out_and_text_is_kept() {
        assert_eq!(escape("a\x1b[2J\r\n\t\u{9b}\u{202e}"), r"a\u{1b}[2J\r\n\t\u{9b}\u{202e}");
        assert_eq!(escape("can't open \"é 日本\""), "can't open \"é 日本\"");
    }
}
