//! Where a secret's value comes from. No error here repeats it.

use std::io::{self, BufRead, IsTerminal, Read};
use std::os::unix::ffi::OsStringExt;

use anyhow::{Context, Result, bail, ensure};
use mayfly_proto::limits::MAX_SECRET_BYTES;
use rustix::termios::{LocalModes, OptionalActions, tcgetattr, tcsetattr};

use crate::run::off_thread;
use crate::run::signals::Signals;
use crate::terminal;

/// A terminal drops the rest of a longer line without a word.
const TERMINAL_LINE_BYTES: usize = 4096;

pub fn from_env(variable: &str) -> Result<Vec<u8>> {
    // Its name is left out, as `--from-env $TOKEN` is an easy slip.
    let value = std::env::var_os(variable)
        .context("that variable is not set; export it, and give --from-env its name, with no $")?;
    unwrapped(&value.into_vec())
}

pub async fn from_stdin() -> Result<Vec<u8>> {
    if io::stdin().is_terminal() {
        return unwrapped(&ask().await?);
    }
    let mut text = Vec::new();
    let enough_to_refuse = 2 * MAX_SECRET_BYTES as u64;
    io::stdin().take(enough_to_refuse).read_to_end(&mut text).context("can't read stdin")?;
    ensure!(!text.is_empty(), "stdin is empty; pipe the secret's value in, or use --from-env");
    unwrapped(&text)
}

async fn ask() -> Result<Vec<u8>> {
    // Ctrl-C would otherwise leave the terminal with no echo.
    let mut signals = Signals::catch()?;
    let before = tcgetattr(io::stdin())?;
    let mut quiet = before.clone();
    quiet.local_modes.remove(LocalModes::ECHO);
    tcsetattr(io::stdin(), OptionalActions::Now, &quiet)?;
    let _ = terminal::write(io::stderr(), b"The secret's value (not shown): ");
    let read = off_thread(|| {
        let mut line = Vec::new();
        io::stdin().lock().read_until(b'\n', &mut line).map(|_| line)
    });
    let line = tokio::select! {
        line = read => Some(line),
        () = signals.first() => None,
    };
    // The flush keeps any further lines that were pasted from reaching the shell.
    tcsetattr(io::stdin(), OptionalActions::Flush, &before)?;
    let _ = terminal::write(io::stderr(), b"\n");
    let line = line.context("interrupted, so nothing was set")??;
    ensure!(line.len() < TERMINAL_LINE_BYTES, "it is too long for a terminal; pipe it in");
    Ok(line)
}

/// Less what `echo` or an editor puts around it.
fn unwrapped(text: &[u8]) -> Result<Vec<u8>> {
    if let [0xff, 0xfe, ..] | [0xfe, 0xff, ..] | [0, _, ..] | [_, 0, ..] = text {
        bail!("the value looks like UTF-16 or UTF-32; save it as UTF-8");
    }
    let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text);
    let text = text.strip_suffix(b"\n").unwrap_or(text);
    Ok(text.strip_suffix(b"\r").unwrap_or(text).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_bom_and_one_line_ending_are_dropped() {
        for text in ["k3y", "k3y\n", "k3y\r\n", "\u{feff}k3y\r\n"] {
            assert_eq!(unwrapped(text.as_bytes()).unwrap(), b"k3y", "{text:?}");
        }
        assert_eq!(unwrapped(b" k3y\n\n").unwrap(), b" k3y\n");
        assert!(unwrapped(b"\xff\xfek\0").unwrap_err().to_string().contains("UTF-16"));
    }
}
