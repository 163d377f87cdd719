//! A scheduler's machine: a real replica, on a disk that forgets whatever was not synced.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;

use anyhow::{Context, Result};
use bytes::Bytes;
use mayfly_proto::fleet::Member;
use mayfly_proto::public::Key;
use prost::Message as _;
use raft::SnapshotStatus;
use raft::prelude::{Entry, HardState, Message, MessageType};
use rand::RngExt;

use super::worker::Worker;
use super::{Sabotage, World};
use crate::format::{self, Checkpoint, Command};
use crate::frame;
use crate::replica::{Clock, Io, Notice, Persist, Recovered, Replica, TICK_US, Tuning};
use crate::state::State;

pub type Files = BTreeMap<u64, Vec<u8>>;

#[derive(Clone)]
pub enum Packet {
    Raft(Message),
    Snapshot(Message, Files),
    Forward(u64, Vec<Command>),
}

#[derive(Clone, Default)]
struct Synced {
    checkpoint: Checkpoint,
    log: BTreeMap<u64, Entry>,
    hard_state: HardState,
    archive: Files,
}

#[derive(Default)]
pub struct Machine {
    synced: Synced,
    /// With what is only in the page cache.
    pub archive: Files,
    unwritten: VecDeque<Persist>,
    unsaved: Option<Checkpoint>,
    outgoing: Vec<(u64, Packet)>,
    pub leading: Option<u64>,
}

#[derive(Clone, Default)]
pub struct Wire(pub Rc<RefCell<Machine>>);

impl Io for Wire {
    fn send(&self, mut message: Message) {
        let (mut machine, to) = (self.0.borrow_mut(), message.to);
        let packet = if message.msg_type == MessageType::MsgSnapshot {
            message.set_snapshot(machine.synced.checkpoint.to_snapshot());
            Packet::Snapshot(message, machine.synced.archive.clone())
        } else {
            Packet::Raft(message)
        };
        machine.outgoing.push((to, packet));
    }

    fn forward(&self, to: u64, term: u64, commands: Vec<Command>) {
        self.0.borrow_mut().outgoing.push((to, Packet::Forward(term, commands)));
    }

    fn persist(&self, write: Persist) {
        self.0.borrow_mut().unwritten.push_back(write);
    }

    fn checkpoint(&self, checkpoint: Checkpoint) {
        self.0.borrow_mut().unsaved = Some(checkpoint);
    }

    fn entry(&self, index: u64) -> Entry {
        self.0.borrow().synced.log[&index].clone()
    }

    fn write_archive(&self, file: u64, offset: u64, frames: &[u8]) -> Result<()> {
        write_at(self.0.borrow_mut().archive.entry(file).or_default(), offset.try_into()?, frames);
        Ok(())
    }

    fn read_archive(&self, file: u64, offset: u64) -> Result<Bytes> {
        let machine = self.0.borrow();
        let rest =
            machine.archive.get(&file).and_then(|file| file.get(usize::try_from(offset).ok()?..));
        frame::split(&mut Bytes::copy_from_slice(rest.context("no such frame")?))
    }

    fn announce(&self, notice: Notice) {
        if let Notice::Standing(standing) = notice {
            self.0.borrow_mut().leading = standing.leading;
        }
    }
}

fn write_at(file: &mut Vec<u8>, offset: usize, bytes: &[u8]) {
    assert!(offset <= file.len(), "the archive has a hole");
    let known = (file.len() - offset).min(bytes.len());
    assert!(
        file[offset..][..known] == bytes[..known],
        "committed bytes were written again, differently"
    );
    file.extend(&bytes[known..]);
}

impl Machine {
    fn save(&mut self, checkpoint: &Checkpoint) {
        if checkpoint.index > self.synced.checkpoint.index {
            (self.synced.checkpoint, self.synced.archive) =
                (checkpoint.clone(), self.archive.clone());
        }
    }

    fn write(&mut self, write: Persist) {
        if let Some(snapshot) = &write.snapshot {
            self.save(snapshot);
            self.synced.log.clear();
        }
        let replaced = write.entries.first().map_or(u64::MAX, |first| first.index);
        self.synced.log.retain(|&index, _| index > write.compacted && index < replaced);
        self.synced.log.extend(write.entries.into_iter().map(|entry| (entry.index, entry)));
        self.synced.hard_state = write.hard_state;
    }
}

pub struct Node {
    pub id: u64,
    pub wire: Wire,
    pub replica: Option<Replica<Wire>>,
    /// Tells this run from earlier ones.
    pub boot: u64,
    /// Until then it is down, or frozen.
    pub idle_until: u64,
    pub clock_error_ms: u64,
    next_tick: u64,
    next_sync: u64,
    /// What a disk whose syncs lie really has.
    really_synced: Synced,
    checked_index: u64,
}

impl Node {
    pub fn new(id: u64) -> Self {
        let (wire, really_synced) = Default::default();
        let [boot, idle_until, clock_error_ms, next_tick, next_sync, checked_index] = [0; 6];
        Self {
            id,
            wire,
            replica: None,
            boot,
            idle_until,
            clock_error_ms,
            next_tick,
            next_sync,
            really_synced,
            checked_index,
        }
    }

    pub fn founder(world: &mut World, workers: &[Worker]) -> Self {
        let founder = Member { raft_id: 1, name: "scheduler-1".into(), ..Member::default() };
        let mut state =
            State::genesis(Bytes::new(), founder, Key { tenant: "one".into(), ..Key::default() });
        for (worker, number) in workers.iter().zip(1..) {
            let (name, public_key) = (worker.name().into(), worker.caller.public_key.clone());
            state
                .records
                .workers
                .insert(number, format::Worker { name, public_key, ..Default::default() });
        }
        let records = state.records.encode_to_vec().into();
        let mut node = Self::new(1);
        node.wire.0.borrow_mut().save(&Checkpoint {
            index: 1,
            term: 1,
            voters: vec![1],
            learners: Vec::new(),
            records,
        });
        node.really_synced = node.wire.0.borrow().synced.clone();
        node.run(world);
        node
    }

    pub fn awake(&mut self, now: u64) -> Option<&mut Replica<Wire>> {
        self.replica.as_mut().filter(|_| self.idle_until <= now)
    }

    /// A power cut. Some of the writes that were under way may have reached the disk.
    pub fn crash(&mut self, world: &mut World) {
        self.replica = None;
        let mut machine = self.wire.0.take();
        while let Some(write) = machine.unwritten.pop_front() {
            if world.rng.random_bool(0.5) {
                write
                    .snapshot
                    .iter()
                    .filter(|_| world.rng.random())
                    .for_each(|snapshot| machine.save(snapshot));
                world.ledger.milestones.insert("a lost write");
                break;
            }
            machine.write(write);
        }
        let synced = if world.sabotage == Some(Sabotage::SyncsLie) {
            self.really_synced.clone()
        } else {
            machine.synced
        };
        self.wire.0.replace(Machine {
            archive: synced.archive.clone(),
            synced,
            ..Machine::default()
        });
    }

    fn start(&mut self, world: &mut World) {
        let recovered = {
            let Synced { checkpoint, log, hard_state, .. } = &mut self.wire.0.borrow_mut().synced;
            let follows =
                log.first_key_value().is_some_and(|(&first, _)| first == checkpoint.index + 1);
            if !follows
                && log.get(&checkpoint.index).is_none_or(|entry| entry.term != checkpoint.term)
            {
                log.clear();
            }
            let terms = log.range(checkpoint.index + 1..).map(|(_, entry)| entry.term).collect();
            Recovered { checkpoint: checkpoint.clone(), hard_state: hard_state.clone(), terms }
        };
        // With a range of one, raft-rs has no jitter of its own to add.
        let timeout = world.rng.random_range(12..22);
        let checkpoint_bytes = world.rng.random_range(2000..30_000);
        let tuning = Tuning {
            election_ticks: timeout..timeout + 1,
            worker_grace_ticks: 60,
            retention_us: u64::MAX / 2,
            audit_retention_us: u64::MAX / 2,
            checkpoint_bytes,
        };
        self.boot = world.rng.random::<u64>() | 1;
        self.replica =
            Some(Replica::new(self.id, self.boot, tuning, self.wire.clone(), recovered).unwrap());
    }

    pub fn run(&mut self, world: &mut World) {
        if self.idle_until > world.now {
            return;
        }
        if self.replica.is_none() {
            self.start(world);
        }
        let replica = self.replica.as_mut().unwrap();
        if self.next_tick <= world.now {
            // Timers drift, which also breaks ties between equal timeouts.
            self.next_tick = world.now + TICK_US / 1000 + world.rng.random_range(0..4);
            replica.tick();
        }
        if self.next_sync <= world.now && !self.wire.0.borrow().unwritten.is_empty() {
            self.next_sync = world.now + world.delay();
            let mut write = self.wire.0.borrow_mut().unwritten.pop_front().unwrap();
            write.messages.drain(..).for_each(|message| self.wire.send(message));
            replica.persisted(write.number);
            self.wire.0.borrow_mut().write(write);
            if world.sabotage.is_some() && world.rng.random_bool(0.05) {
                self.really_synced = self.wire.0.borrow().synced.clone();
            }
        }
        let saved = self.wire.0.borrow_mut().unsaved.take_if(|_| world.rng.random_bool(0.1));
        if let Some(checkpoint) = saved {
            self.wire.0.borrow_mut().save(&checkpoint);
            replica.checkpointed(checkpoint.heading());
        }

        let clock = Clock {
            unix_ms: world.now + self.clock_error_ms,
            monotonic_us: world.now * 1000 + self.boot % 1_000_000_000,
        };
        while replica.advance(clock).unwrap() {
            let applied = replica.applied.0;
            if std::mem::replace(&mut self.checked_index, applied) != applied {
                world.ledger.check_state(applied, &replica.state.read());
            }
        }
        for (to, packet) in std::mem::take(&mut self.wire.0.borrow_mut().outgoing) {
            if matches!(packet, Packet::Raft(_)) && world.misfortune() {
                world.post(self.id, to, packet.clone());
            }
            world.post(self.id, to, packet);
        }
    }

    pub fn is_at_rest(&self, world: &World) -> bool {
        self.replica.as_ref().is_some_and(|replica| {
            let records = &replica.state.read().records;
            let is_current = world
                .ledger
                .states
                .last_key_value()
                .is_some_and(|(&last, _)| last == self.checked_index);
            let is_voter = replica.raft.store().conf_state.voters.contains(&self.id);
            let work_is_done = records.singles.is_empty()
                && records.batches.values().all(|batch| batch.is_finished());
            is_current
                && is_voter
                && work_is_done
                && records.schedulers.values().all(|scheduler| !scheduler.leaving)
        })
    }
}

pub fn deliver(
    world: &mut World,
    nodes: &mut BTreeMap<u64, Node>,
    from: u64,
    to: u64,
    packet: Packet,
) {
    let is_snapshot = matches!(packet, Packet::Snapshot(..));
    let is_lost = world.cuts.contains(&(from, to)) || world.misfortune();
    let mut arrived = false;
    if let Some(node) = nodes.get_mut(&to).filter(|node| !is_lost && node.replica.is_some()) {
        // A frozen process finds its packets waiting when it wakes.
        let Some(replica) = node.replica.as_mut().filter(|_| node.idle_until <= world.now) else {
            return drop(
                world.in_flight.insert((node.idle_until, world.rng.random()), (from, to, packet)),
            );
        };
        arrived = true;
        match packet {
            Packet::Raft(message) => replica.step(message),
            Packet::Forward(term, commands) => replica.forwarded(term, commands),
            Packet::Snapshot(message, files) => {
                world.ledger.milestones.insert("a snapshot");
                for (file, bytes) in files {
                    write_at(node.wire.0.borrow_mut().archive.entry(file).or_default(), 0, &bytes);
                }
                replica.step(message);
            }
        }
    }
    match nodes.get_mut(&from).and_then(|sender| sender.replica.as_mut()) {
        Some(sender) if is_snapshot => {
            sender.raft.report_snapshot(
                to,
                if arrived { SnapshotStatus::Finish } else { SnapshotStatus::Failure },
            );
        }
        Some(sender) if !arrived && world.rng.random_bool(0.2) => {
            sender.raft.report_unreachable(to)
        }
        _ => {}
    }
}
