//! Requests go out on a schedule, and each is timed from when it was due. So a stall shows in every
//! request that it held up, and not only in the one that was in flight.

use std::time::{Duration, Instant};

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::sleep_until;

/// Gives what each request came to, with how late it was begun.
pub async fn open_loop<T>(
    count: u32,
    gap: Duration,
    send: impl AsyncFn(u32) -> T,
    mut record: impl FnMut(Duration, T),
) {
    let (began, mut running, mut sent) = (Instant::now(), FuturesUnordered::new(), 0);
    let send = async |number, due: Instant| (due.elapsed(), send(number).await);
    while sent < count || !running.is_empty() {
        let due = began + gap * sent;
        tokio::select! {
            () = sleep_until(due.into()), if sent < count => {
                running.push(send(sent, due));
                sent += 1;
            }
            Some((late, outcome)) = running.next() => record(late, outcome),
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::sync::Barrier;

    use super::*;

    #[test]
    fn no_request_waits_for_an_earlier_one_and_a_stall_counts_against_those_that_were_due() {
        let (all_in_flight, stall, mut lateness) =
            (Barrier::new(5), Duration::from_millis(50), Vec::new());
        let send = async |number| {
            std::thread::sleep(if number == 0 { stall } else { Duration::ZERO });
            all_in_flight.wait().await;
            number
        };
        let record = |late, number| lateness.push((number, late));
        let run = async {
            open_loop(5, stall / 10, send, record).await;
            Ok(())
        };
        crate::block_on(run).unwrap();
        lateness.sort();
        assert!(lateness.len() == 5 && lateness[4].1 >= stall * 6 / 10, "{lateness:?}");
    }
}
