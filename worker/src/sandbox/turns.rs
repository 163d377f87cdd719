//! Has the senders of one stdin take turns, so that what one call sends arrives in one stretch.

use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

/// How long the others wait for the next piece of a sender that may be gone.
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Default)]
enum Holder {
    #[default]
    Nobody,
    Sending,
    /// This sender has more, and until this time.
    Between(u64, Instant),
}

#[derive(Default)]
pub struct Turns(watch::Sender<Holder>);

pub struct Turn<'a> {
    turns: &'a Turns,
    kept_for: Option<u64>,
}

impl Turns {
    /// With `more`, the next turn is the same sender's.
    pub async fn take(&self, sender: u64, more: bool) -> Turn<'_> {
        let mut watcher = self.0.subscribe();
        loop {
            let mut lapse = Instant::now() + PATIENCE;
            let is_taken = self.0.send_if_modified(|holder| match *holder {
                Holder::Sending => false,
                Holder::Between(other, until) if other != sender && Instant::now() < until => {
                    lapse = until;
                    false
                }
                _ => {
                    *holder = Holder::Sending;
                    true
                }
            });
            if is_taken {
                return Turn { turns: self, kept_for: more.then_some(sender) };
            }
            drop(timeout_at(lapse, watcher.changed()).await);
        }
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        let between = |sender| Holder::Between(sender, Instant::now() + PATIENCE);
        self.turns.0.send_replace(self.kept_for.map_or(Holder::Nobody, between));
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_sender_keeps_its_turn_until_its_last_piece_or_until_it_lapses() {
        let turns = Turns::default();
        let gets_a_turn = |sender, more| turns.take(sender, more).now_or_never().is_some();
        let first = turns.take(1, true).await;
        assert!(!gets_a_turn(1, false));
        drop(first);
        assert!(!gets_a_turn(2, true) && gets_a_turn(1, false) && gets_a_turn(2, true));
        turns.0.send_replace(Holder::Between(2, Instant::now() + Duration::from_millis(20)));
        assert!(!gets_a_turn(3, false));
        tokio::time::timeout(PATIENCE / 2, turns.take(3, false)).await.unwrap();
    }
}
