//! Sees a build through: shows its progress, explains its failure, and leaves no VM behind.

use std::io;
use std::time::Duration;

use anyhow::{Result, anyhow};
use mayfly_builder::{Builder, Failed, Options, Progress};
use mayfly_client::Client;
use mayfly_proto::types::Exit;
use tokio::sync::mpsc;
use tokio::time::timeout;

use crate::report::SHOWN_DENIALS;
use crate::run::signals::Signals;
use crate::{report, terminal};

const QUEUED_LINES: usize = 16;
/// For the last lines, if stderr is blocked.
const PATIENCE: Duration = Duration::from_secs(5);

#[derive(Debug, thiserror::Error)]
#[error("interrupted; the steps that had ended are cached")]
pub struct Interrupted;

pub async fn watch_until_signal(
    client: &Client,
    options: Options,
    build: impl AsyncFnOnce(&Builder) -> Result<()>,
) -> Result<()> {
    let mut signals = Signals::catch()?;
    watch(client, options, signals.first(), build).await
}

pub async fn watch(
    client: &Client,
    options: Options,
    stop: impl Future<Output = ()>,
    build: impl AsyncFnOnce(&Builder) -> Result<()>,
) -> Result<()> {
    let (sender, progress) = mpsc::channel(QUEUED_LINES);
    let printer = tokio::task::spawn_blocking(move || print(progress));
    let builder = Builder::new(client.clone(), options, sender);
    let outcome = tokio::select! {
        biased;
        () = stop => Err(Interrupted.into()),
        outcome = build(&builder) => outcome,
    };
    let cleaned = builder.clean_up().await;
    drop(builder);
    let _ = timeout(PATIENCE, printer).await;
    if let Err(error) = cleaned {
        terminal::complain(format_args!(
            "a VM of the build may run for a few more minutes: {error}"
        ));
    }
    outcome.map_err(explain)
}

fn print(mut progress: mpsc::Receiver<Progress>) {
    let mut is_mid_line = false;
    loop {
        let next = progress.blocking_recv();
        if is_mid_line && !matches!(next, Some(Progress::Output(_))) {
            let _ = terminal::write(io::stderr(), b"\n");
        }
        is_mid_line = matches!(&next, Some(Progress::Output(data)) if !data.ends_with(b"\n"));
        match next {
            Some(Progress::Note(line)) => terminal::complain(line),
            Some(Progress::Output(data)) => drop(terminal::write(io::stderr(), &data)),
            None => return,
        }
    }
}

fn explain(error: anyhow::Error) -> anyhow::Error {
    let Some(Failed(exit)) = error.downcast_ref() else { return error };
    // A result lists more of them, but a build has no --json.
    let shown = Exit {
        denied: exit.denied.iter().take(SHOWN_DENIALS).cloned().collect(),
        ..Exit::default()
    };
    report::denials(&shown, false).iter().for_each(terminal::complain);
    let how = report::explain(exit).unwrap_or_else(|| match exit.signal {
        Some(signal) => format!("it was killed by signal {signal}"),
        None => format!("it exited with {}", exit.shell_status()),
    });
    let places = error.chain().take_while(|cause| !cause.is::<Failed>()).map(ToString::to_string);
    anyhow!(Vec::from_iter(places.chain([how])).join(": "))
}
