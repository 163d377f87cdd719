//! The first signal asks for an orderly end, and the second ends the process.

use std::future::pending;
use std::time::{Duration, Instant};
use std::{mem, process, ptr};

use anyhow::{Context, Result};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;

pub const INTERRUPTED: u8 = 130;

/// One request can arrive twice: `timeout` signals its child, and then its whole group.
const ECHO: Duration = Duration::from_millis(100);

/// When the first signal came.
pub struct Signals(watch::Receiver<Option<Instant>>);

impl Signals {
    pub fn catch() -> Result<Self> {
        let (signalled, receiver) = watch::channel(None::<Instant>);
        let hangup = (!hangups_are_ignored()).then(SignalKind::hangup);
        for kind in [SignalKind::interrupt(), SignalKind::terminate()].into_iter().chain(hangup) {
            let mut arrivals = signal(kind).context("can't catch signals")?;
            let signalled = signalled.clone();
            tokio::spawn(async move {
                while arrivals.recv().await.is_some() {
                    signalled.send_modify(|first| {
                        if first.get_or_insert_with(Instant::now).elapsed() > ECHO {
                            super::tty::restore();
                            process::exit(INTERRUPTED.into());
                        }
                    });
                }
            });
        }
        Ok(Self(receiver))
    }

    pub async fn first(&mut self) {
        if self.0.wait_for(Option::is_some).await.is_err() {
            pending().await
        }
    }
}

/// As they are under `nohup`.
fn hangups_are_ignored() -> bool {
    // SAFETY: all zeroes is a valid `sigaction`, and with no new action the call only fills it in.
    unsafe {
        let mut current: libc::sigaction = mem::zeroed();
        libc::sigaction(libc::SIGHUP, ptr::null(), &mut current) == 0
            && current.sa_sigaction == libc::SIG_IGN
    }
}
