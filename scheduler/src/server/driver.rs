//! The threads behind a replica: one that runs it, and one that syncs its log.

use std::collections::BTreeSet;
use std::sync::{Arc, OnceLock, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use bytes::Bytes;
use mayfly_proto::membership::Member;
use mayfly_proto::tls::Authority;
use mayfly_proto::{saturate, unix_ms};
use parking_lot::{Mutex, RwLock};
use raft::prelude::{Entry, Message};
use tokio::runtime::Handle;
use tokio::sync::{Notify, Semaphore, watch};

use super::peers::Peers;
use super::telemetry::Recorder;
use super::watchers::Watchers;
use super::{Scheduler, mailbox};
use crate::format::{Checkpoint, Command};
use crate::replica::{
    Clock, Commit, Io, Notice, Persist, Recovered, Replica, Standing, TICK_US, Tuning,
};
use crate::state::State;
use crate::state::chronicle::Chronicle;
use crate::store::bucket::Bucket;
use crate::store::{History, Keyring, Store};

/// Bounds the time between ticks while calls keep coming.
const CALLS_PER_ROUND: usize = 4096;
const WRITES_PER_SYNC: usize = 16;
/// Large proposals in flight from this replica, so that small ones never queue behind many.
const BULK_PROPOSALS: usize = 4;
/// Of ended singles. Each takes a thread, and a thread that is left idle keeps its heap.
const LOOKUPS_AT_ONCE: usize = 8;

pub type Call = Box<dyn FnOnce(&mut Replica<Scheduler>) + Send>;

pub struct Parts {
    pub store: Store,
    pub bucket: Option<Bucket>,
    pub history: History,
    pub keyring: Keyring,
    pub member: Arc<Member>,
    pub authority: Authority,
    pub certificate_lifetime: Duration,
    pub fault: tokio::sync::mpsc::Sender<anyhow::Error>,
}

pub struct Shared {
    pub parts: Parts,
    pub raft_id: u64,
    pub retention_us: u64,
    pub state: OnceLock<Arc<RwLock<State>>>,
    pub standing: watch::Sender<Standing>,
    pub watchers: Watchers,
    pub peers: Peers,
    pub recorder: Recorder,
    pub bulk: Arc<Semaphore>,
    pub lookups: Arc<Semaphore>,
    pub runtime: Handle,
    /// Archive files that wait for repair.
    pub damaged: Mutex<BTreeSet<u64>>,
    pub damage_found: Notify,
    calls: mailbox::Sender<Call>,
    writes: mpsc::Sender<Persist>,
}

impl Shared {
    pub fn call(&self, call: impl FnOnce(&mut Replica<Scheduler>) + Send + 'static) {
        self.calls.send(Box::new(call));
    }

    /// For a call that only adds to the next entry. A leader is not woken for it before that is due.
    pub fn contribute(&self, call: impl FnOnce(&mut Replica<Scheduler>) + Send + 'static) {
        self.calls.leave(Box::new(call));
    }

    /// The first fault is the one that is reported.
    pub fn fail(&self, error: anyhow::Error) {
        drop(self.parts.fault.try_send(error));
    }

    pub fn note_damage(&self, file: u64) {
        self.damaged.lock().insert(file);
        self.damage_found.notify_one();
    }
}

pub fn start(parts: Parts, tuning: Tuning, recovered: Recovered) -> Result<Scheduler> {
    let ((calls, inbox), (writes, unwritten)) = (mailbox::new(), mpsc::channel());
    let raft_id = parts.member.welcome().raft_id;
    let scheduler = Scheduler(Arc::new(Shared {
        parts,
        raft_id,
        retention_us: tuning.retention_us,
        state: OnceLock::new(),
        standing: watch::Sender::default(),
        watchers: Watchers::default(),
        peers: Peers::default(),
        recorder: Recorder::new(),
        bulk: Arc::new(Semaphore::new(BULK_PROPOSALS)),
        lookups: Arc::new(Semaphore::new(LOOKUPS_AT_ONCE)),
        runtime: Handle::current(),
        damaged: Mutex::default(),
        damage_found: Notify::new(),
        calls,
        writes,
    }));
    let origin = rand::random::<u64>() | 1;
    let replica = Replica::new(raft_id, origin, tuning, scheduler.clone(), recovered)?;
    scheduler.0.state.get_or_init(|| Arc::clone(&replica.state));
    scheduler.spawn("replica", move |_| run(replica, &inbox))?;
    scheduler.spawn("log", move |scheduler| sync(scheduler, &unwritten))?;
    Ok(scheduler)
}

impl Scheduler {
    fn spawn(
        &self,
        name: &str,
        work: impl FnOnce(&Self) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let scheduler = self.clone();
        thread::Builder::new()
            .name(name.into())
            .spawn(move || work(&scheduler).map_err(|error| scheduler.0.fail(error)))?;
        Ok(())
    }
}

fn run(mut replica: Replica<Scheduler>, inbox: &mailbox::Receiver<Call>) -> Result<()> {
    let began = Instant::now();
    let (mut next_tick, mut busy) = (began, false);
    loop {
        let wait =
            if busy { Duration::ZERO } else { next_tick.saturating_duration_since(Instant::now()) };
        let calls = inbox.receive(wait, !busy && replica.awaits_commit());
        calls.take(CALLS_PER_ROUND).for_each(|call| call(&mut replica));
        let now = Instant::now();
        // Missed ticks are not made up for: the peers were probably stalled too.
        if now >= next_tick {
            next_tick = now + Duration::from_micros(TICK_US);
            replica.tick();
        }
        busy = replica.advance(Clock {
            unix_ms: unix_ms(),
            monotonic_us: saturate((now - began).as_micros()),
        })?;
    }
}

fn sync(scheduler: &Scheduler, unwritten: &mpsc::Receiver<Persist>) -> Result<()> {
    for first in unwritten {
        let others = unwritten.try_iter().take(WRITES_PER_SYNC - 1);
        let mut writes: Vec<_> = [first].into_iter().chain(others).collect();
        let number = writes[writes.len() - 1].number;
        let messages: Vec<_> = writes.iter_mut().flat_map(|one| one.messages.drain(..)).collect();
        scheduler.0.parts.store.persist(writes)?;
        // In this order, or a vote could make it the leader before raft-rs knows its log to be synced.
        scheduler.0.call(move |replica| replica.persisted(number));
        messages.into_iter().for_each(|message| scheduler.send_to_peer(message));
    }
    Ok(())
}

impl Io for Scheduler {
    fn send(&self, message: Message) {
        self.send_to_peer(message);
    }

    fn forward(&self, to: u64, term: u64, commands: Vec<Command>) {
        self.forward_to_peer(to, term, &commands);
    }

    fn persist(&self, write: Persist) {
        let _stopped = self.0.writes.send(write);
    }

    fn checkpoint(&self, checkpoint: Checkpoint) {
        let spawned = self.spawn("checkpoint", move |Self(shared)| {
            shared.parts.store.save_checkpoint(&checkpoint)?;
            let heading = checkpoint.heading();
            shared.call(move |replica| replica.checkpointed(heading));
            Ok(())
        });
        spawned.unwrap_or_else(|error| self.0.fail(error));
    }

    /// raft-rs has no way to go on without the entry, so this thread waits for the process to end.
    fn entry(&self, index: u64) -> Entry {
        self.0.parts.store.wal.entry(index).unwrap_or_else(|error| {
            self.0.fail(error);
            loop {
                thread::park();
            }
        })
    }

    fn write_archive(&self, file: u64, offset: u64, frames: &[u8]) -> Result<()> {
        self.0.parts.store.archive.write(file, offset, frames)
    }

    fn read_archive(&self, file: u64, offset: u64) -> Result<Bytes> {
        self.0.parts.store.archive.payload(file, offset).inspect_err(|_| self.0.note_damage(file))
    }

    fn record(&self, chronicle: Chronicle, commit: Option<Commit>) {
        self.0.recorder.record(chronicle, commit);
    }

    fn announce(&self, notice: Notice) {
        match notice {
            Notice::Touched(ids) => self.0.watchers.wake(&ids),
            Notice::Replaced => self.0.watchers.wake_all(),
            Notice::RosterChanged => self.adopt_roster(),
            Notice::Standing(standing) => {
                let before = self.0.standing.send_replace(standing);
                if let Some(term) = standing.leading.filter(|_| before.leading != standing.leading)
                {
                    tracing::info!("leading in term {term}");
                }
                if standing.cut_off {
                    self.0.watchers.wake_all();
                }
            }
        }
    }
}
