//! Commands that a sandbox has already: listing them, reading their output and signalling them.

use std::io;

use anyhow::{Context, Result, ensure};
use mayfly_client::{Client, Event};
use mayfly_proto::flow::PerStream;
use mayfly_proto::id::{CommandId, SandboxId};
use mayfly_proto::types::nudge::Nudge;
use mayfly_proto::types::{CommandInfo, CommandRef, Offsets, Stream};
use serde::Serialize;

use crate::listing::{Listing, Row};
use crate::run::off_thread;
use crate::{report, terminal, units};

/// By their numbers in a guest, from 1.
const SIGNALS: [&str; 31] = [
    "HUP", "INT", "QUIT", "ILL", "TRAP", "ABRT", "BUS", "FPE", "KILL", "USR1", "SEGV", "USR2",
    "PIPE", "ALRM", "TERM", "STKFLT", "CHLD", "CONT", "STOP", "TSTP", "TTIN", "TTOU", "URG",
    "XCPU", "XFSZ", "VTALRM", "PROF", "WINCH", "IO", "PWR", "SYS",
];

#[derive(clap::Args)]
pub struct Signal {
    id: SandboxId,
    /// As `ps` lists it
    command: CommandId,
    /// A name such as TERM or SIGINT, or a number
    #[arg(value_parser = signal)]
    signal: i32,
}

fn signal(text: &str) -> Result<i32> {
    let name = text.to_ascii_uppercase();
    let name = name.strip_prefix("SIG").unwrap_or(&name);
    let named = (1..).zip(SIGNALS).find_map(|(number, known)| (known == name).then_some(number));
    let number = named.or(text.parse().ok()).filter(|number| (1..=64).contains(number));
    number.context("write a name such as TERM, or a number from 1 to 64")
}

impl Signal {
    pub async fn run(self, client: &Client) -> Result<()> {
        let command =
            CommandRef { sandbox_id: self.id.to_string(), command_id: self.command.to_string() };
        Ok(client.nudge(&command, Nudge::Signal(self.signal)).await?)
    }
}

#[derive(clap::Args)]
pub struct Logs {
    id: SandboxId,
    /// As `ps` lists it [default: the newest whose output is kept]
    command: Option<CommandId>,
    /// Go on until the command ends
    #[arg(short, long)]
    follow: bool,
    /// Skip this many bytes of stdout
    #[arg(long, value_name = "N", default_value_t = 0)]
    offset: u64,
    /// Skip this many bytes of stderr
    #[arg(long, value_name = "N", default_value_t = 0)]
    stderr_offset: u64,
}

impl Logs {
    pub async fn run(self, client: &Client) -> Result<()> {
        let CommandInfo { id: command_id, stored, .. } = self.find(client).await?;
        let stored = stored.unwrap_or_default();
        let from = Offsets { stdout: self.offset, stderr: self.stderr_offset, ..stored };
        let mut left = PerStream::from(if self.follow {
            Offsets { stdout: u64::MAX, stderr: u64::MAX, files: 0 }
        } else {
            let stdout = stored.stdout.saturating_sub(from.stdout);
            Offsets { stdout, stderr: stored.stderr.saturating_sub(from.stderr), files: 0 }
        });
        let mut run =
            client.attach(CommandRef { sandbox_id: self.id.to_string(), command_id }, from);
        while left != PerStream::default() {
            match run.next().await? {
                Event::Output(stream, mut data) => {
                    data.truncate(left[stream].try_into().unwrap_or(usize::MAX));
                    left[stream] -= data.len() as u64;
                    off_thread(move || match stream {
                        Stream::Stderr => terminal::write(io::stderr(), &data),
                        _ => terminal::write(io::stdout(), &data),
                    })
                    .await?;
                }
                Event::Result(result) => {
                    let exit = result.exit.unwrap_or_default();
                    if exit.truncated {
                        terminal::complain(
                            "the output was truncated at its limit; --max-output raises it",
                        );
                    }
                    report::explain(&exit).into_iter().for_each(terminal::complain);
                    break;
                }
            }
        }
        Ok(())
    }

    async fn find(&self, client: &Client) -> Result<CommandInfo> {
        let (id, mut commands) = (&self.id, client.list_commands(&self.id).await?.into_iter());
        let Some(name) = &self.command else {
            return commands.rfind(|command| !command.released).with_context(|| {
                format!("{id} has no command whose output is kept; `exec --detach` starts one")
            });
        };
        let command = commands.find(|command| command.id == name.as_str());
        let command = command.with_context(|| format!("{id} has no command {name}"))?;
        ensure!(
            !command.released,
            "the output of {name} went to its caller, or made way for newer output"
        );
        Ok(command)
    }
}

pub async fn list(client: &Client, id: &SandboxId, listing: &Listing) -> Result<()> {
    let commands = client.list_commands(id).await?;
    listing.print(&Vec::from_iter(commands.into_iter().map(CommandRow::from)))
}

#[derive(Serialize)]
struct CommandRow {
    id: String,
    /// `running`, or its outcome.
    state: &'static str,
    exit_code: Option<i32>,
    signal: Option<i32>,
    started: String,
    stdout_bytes: u64,
    stderr_bytes: u64,
    output_kept: bool,
    command: Vec<String>,
}

impl From<CommandInfo> for CommandRow {
    fn from(
        CommandInfo { id, argv, started_unix_ms, exit, stored, released, .. }: CommandInfo,
    ) -> Self {
        let stored = stored.unwrap_or_default();
        Self {
            id,
            state: exit.as_ref().map_or("running", |exit| exit.outcome().name()),
            exit_code: exit.as_ref().and_then(|exit| exit.exit_code),
            signal: exit.and_then(|exit| exit.signal),
            started: units::show_time(started_unix_ms),
            stdout_bytes: stored.stdout,
            stderr_bytes: stored.stderr,
            output_kept: !released,
            command: argv,
        }
    }
}

impl Row for CommandRow {
    const HEADINGS: &[&str] = &["ID", "STATE", "STARTED", "OUTPUT", "COMMAND"];

    fn cells(&self) -> Vec<String> {
        let number = self.exit_code.or(self.signal).map(|number| format!(" {number}"));
        let bytes = self.stdout_bytes.saturating_add(self.stderr_bytes);
        vec![
            self.id.clone(),
            format!("{}{}", self.state, number.unwrap_or_default()),
            self.started.clone(),
            if self.output_kept { units::show_bytes(bytes) } else { String::new() },
            format!("{:.80}", self.command.join(" ")),
        ]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_signal_has_a_name_or_a_number() {
        for (text, number) in
            [("TERM", libc::SIGTERM), ("sigusr1", libc::SIGUSR1), ("SYS", libc::SIGSYS), ("9", 9)]
        {
            assert_eq!(signal(text).unwrap(), number);
        }
        for text in ["", "0", "65", "-9", "SIG", "NOPE"] {
            assert!(signal(text).is_err(), "{text}");
        }
    }
}
