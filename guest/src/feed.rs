//! Stdin that separate callers add to.
//!
//! The agent says which pieces it has had, since it alone outlasts a restart of the worker, a move and
//! a pause.

use std::collections::VecDeque;

use mayfly_proto::process::MAX_FEED_BYTES;
use mayfly_proto::types::{Feed, Stream};
use tokio::sync::watch;
use tonic::Status;

use crate::exchange::Exchange;

/// A piece is repeated within moments, long before this many other senders have had a turn.
const SENDERS_KEPT: usize = 4096;

/// The latest senders, each with the number of its last piece.
#[derive(Default)]
pub struct Senders(VecDeque<(u64, u64)>);

impl Senders {
    fn have_sent(&self, feed: &Feed) -> bool {
        self.0.iter().any(|&(sender, number)| sender == feed.sender && number >= feed.number)
    }

    fn note(&mut self, feed: &Feed) {
        self.0.retain(|&(sender, _)| sender != feed.sender);
        self.0.push_front((feed.sender, feed.number));
        self.0.truncate(SENDERS_KEPT);
    }
}

/// `None` while the command has no room for it.
fn offer(exchange: &mut Exchange, feed: &Feed) -> Option<Result<(), Status>> {
    let stdin = &mut exchange.inputs[Stream::Stdin];
    if exchange.senders.have_sent(feed) {
        return Some(Ok(()));
    }
    if !feed.data.is_empty() {
        if stdin.ended || exchange.exit.is_some() {
            return Some(Err(Status::failed_precondition("the process's stdin is closed")));
        }
        if stdin.unread() >= MAX_FEED_BYTES as u64 {
            return None;
        }
        stdin.append(&feed.data);
    }
    stdin.ended |= feed.end;
    exchange.senders.note(feed);
    Some(Ok(()))
}

pub async fn feed(exchange: &watch::Sender<Exchange>, feed: &Feed) -> Result<(), Status> {
    let (mut watcher, mut outcome) = (exchange.subscribe(), None);
    loop {
        exchange.send_if_modified(|exchange| {
            outcome = offer(exchange, feed);
            outcome.is_some()
        });
        if let Some(outcome) = outcome.take() {
            return outcome;
        }
        drop(watcher.changed().await);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn piece(sender: u64, number: u64, data: impl Into<bytes::Bytes>) -> Feed {
        Feed { sender, number, data: data.into(), ..Feed::default() }
    }

    #[test]
    fn a_repeated_piece_counts_once_even_after_others_and_after_the_end() {
        let mut exchange = Exchange::default();
        let last = Feed { end: true, ..piece(1, 1, "c") };
        for feed in [&piece(1, 0, "a"), &piece(2, 0, "b"), &piece(1, 0, "a"), &last, &last] {
            offer(&mut exchange, feed).unwrap().unwrap();
        }
        assert_eq!(exchange.inputs[Stream::Stdin].front(), ["a", "b", "c"]);
        assert!(offer(&mut exchange, &piece(3, 0, "d")).unwrap().is_err());
    }

    #[test]
    fn a_piece_waits_until_the_command_reads() {
        let mut exchange = Exchange::default();
        assert!(offer(&mut exchange, &piece(1, 0, vec![0; MAX_FEED_BYTES])).is_some());
        assert!(offer(&mut exchange, &piece(1, 1, "a")).is_none());
        exchange.inputs[Stream::Stdin].consume(1);
        offer(&mut exchange, &piece(1, 1, "a")).unwrap().unwrap();
        assert_eq!(exchange.inputs[Stream::Stdin].front()[1], "a");
    }
}
