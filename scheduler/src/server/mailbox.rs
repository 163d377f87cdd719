//! The queue of a thread that need not be woken for everything.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, fence};
use std::sync::{Arc, OnceLock, mpsc};
use std::thread::{self, Thread};
use std::time::Duration;

#[derive(Default)]
struct Reader {
    thread: OnceLock<Thread>,
    is_occupied: AtomicBool,
}

pub struct Sender<T>(mpsc::Sender<T>, Arc<Reader>);

pub struct Receiver<T>(mpsc::Receiver<T>, Arc<Reader>);

pub fn new<T>() -> (Sender<T>, Receiver<T>) {
    let ((sender, receiver), reader) = (mpsc::channel(), Arc::default());
    (Sender(sender, Arc::clone(&reader)), Receiver(receiver, reader))
}

impl<T> Sender<T> {
    pub fn send(&self, item: T) {
        self.post(item, true);
    }

    /// It keeps its place in the order, but does not wake a reader that is occupied.
    pub fn leave(&self, item: T) {
        self.post(item, false);
    }

    fn post(&self, item: T, is_urgent: bool) {
        let _stopped = self.0.send(item);
        // With the reader's fence: either it sees the item, or this sees that it must be woken.
        fence(SeqCst);
        if is_urgent || !self.1.is_occupied.load(SeqCst) {
            self.1.thread.get().into_iter().for_each(Thread::unpark);
        }
    }
}

impl<T> Receiver<T> {
    /// What has come, after a wait if nothing has. It may be nothing even before `limit`. One thread
    /// makes every call.
    pub fn receive(&self, limit: Duration, is_occupied: bool) -> impl Iterator<Item = T> {
        self.1.thread.get_or_init(thread::current);
        self.1.is_occupied.store(is_occupied, SeqCst);
        fence(SeqCst);
        let first = self.0.try_recv().ok();
        if first.is_none() && !limit.is_zero() {
            thread::park_timeout(limit);
        }
        first.into_iter().chain(self.0.try_iter())
    }
}

#[cfg(test)]
mod tests {
    use std::time::Instant;

    use super::*;

    #[test]
    fn a_reader_is_woken_for_what_it_can_act_on_and_gets_all_in_order() {
        const LIMIT: Duration = Duration::from_secs(60);
        for is_occupied in [false, true] {
            let ((sender, receiver), began) = (new(), Instant::now());
            let reader = thread::spawn(move || {
                let mut items = Vec::new();
                while items.len() < 2 {
                    items.extend(receiver.receive(LIMIT, is_occupied));
                }
                items
            });
            thread::sleep(Duration::from_millis(10));
            sender.leave(1);
            sender.post(2, is_occupied);
            assert_eq!(reader.join().unwrap(), [1, 2]);
            assert!(began.elapsed() < LIMIT);
        }
    }
}
