//! Waiting for one single or batch to change.

use std::collections::HashMap;

use parking_lot::Mutex;
use tokio::sync::watch;
use tonic::Status;

use super::Scheduler;
use crate::replica::no_quorum;

#[derive(Default)]
pub struct Watchers(Mutex<HashMap<String, watch::Sender<()>>>);

impl Watchers {
    pub fn wake(&self, ids: &[String]) {
        let watched = self.0.lock();
        ids.iter().filter_map(|id| watched.get(id)).for_each(|sender| sender.send_replace(()));
    }

    pub fn wake_all(&self) {
        self.0.lock().values().for_each(|sender| sender.send_replace(()));
    }
}

/// Make it before reading the state, and no change is missed.
pub struct Watch {
    scheduler: Scheduler,
    id: String,
    changes: watch::Receiver<()>,
}

impl Scheduler {
    pub fn watch(&self, id: &str) -> Watch {
        let changes = self.0.watchers.0.lock().entry(id.into()).or_default().subscribe();
        Watch { scheduler: self.clone(), id: id.into(), changes }
    }
}

impl Watch {
    /// Fails while this replica is cut off, since the others may know more.
    pub async fn changed(&mut self) -> Result<(), Status> {
        if self.scheduler.0.standing.borrow().cut_off {
            return Err(no_quorum());
        }
        self.woken().await;
        Ok(())
    }

    /// For a caller that has other things to do while this replica is cut off.
    pub async fn woken(&mut self) {
        drop(self.changes.changed().await);
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        let mut watched = self.scheduler.0.watchers.0.lock();
        // Let go under the lock, or two that are dropped together would each see the other.
        self.changes = watch::channel(()).1;
        if watched.get(&self.id).is_some_and(watch::Sender::is_closed) {
            watched.remove(&self.id);
        }
    }
}
