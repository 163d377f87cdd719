//! The ways to stop a daemon. The first signal drains it, and the second stops it at once.

use std::io::{self, Read};

use anyhow::Result;
use mayfly_telemetry::health::{self, Obstacle};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio_util::sync::CancellationToken;

#[derive(PartialEq)]
pub enum Stop {
    Signal,
    LifelineCut,
}

struct Requests {
    terminate: Signal,
    interrupt: Signal,
    cut: CancellationToken,
}

impl Requests {
    fn catch(lifeline: bool) -> Result<Self> {
        let cut = CancellationToken::new();
        if lifeline {
            let holder = cut.clone().drop_guard();
            std::thread::spawn(move || {
                while io::stdin().read(&mut [0; 64]).is_ok_and(|count| count > 0) {}
                drop(holder);
            });
        }
        let terminate = signal(SignalKind::terminate())?;
        Ok(Self { terminate, interrupt: signal(SignalKind::interrupt())?, cut })
    }

    async fn next(&mut self) -> Stop {
        tokio::select! {
            _ = self.terminate.recv() => Stop::Signal,
            _ = self.interrupt.recv() => Stop::Signal,
            () = self.cut.cancelled() => Stop::LifelineCut,
        }
    }
}

/// The signals are caught from this call on, though the future may be polled much later.
pub fn stop_requested(lifeline: bool) -> Result<impl Future<Output = Stop>> {
    let mut requests = Requests::catch(lifeline)?;
    Ok(async move { requests.next().await })
}

/// The token is cancelled at the first signal. The future ends at the second, or with the lifeline.
pub fn watch(lifeline: bool) -> Result<(CancellationToken, impl Future<Output = Stop>)> {
    let (mut requests, draining) = (Requests::catch(lifeline)?, CancellationToken::new());
    let first = draining.clone();
    let last = tokio::spawn(async move {
        if requests.next().await == Stop::Signal {
            health::set(Obstacle::Stopping, true);
            first.cancel();
        }
        requests.next().await
    });
    Ok((draining, async { last.await.expect("a panic aborts the process") }))
}
