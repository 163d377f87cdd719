//! The state machine and the planner together, with no Raft around them.

mod audit;
mod copying;
mod egress;
mod moves;
mod quarantine;
mod rollouts;
mod sandboxes;
mod scheduling;
mod settings;
mod templates;
mod versions;

use mayfly_proto::fleet::{Attempt, Ended, JoinRequest, Member};
use mayfly_proto::public::change::{Change as Kind, SetGrant, SetTenant};
use mayfly_proto::public::{AuditBlock, AuditRecord, Change, Grant, Key, Privilege, Quota};
use mayfly_proto::types::{
    Command as Program, Egress, Exit, Inputs, Isolation, Outcome, Outputs, Payload, Pool,
    Resources, Spec, WorkerInfo,
};
use tonic::Code;

use super::*;
use crate::format::{
    AddTasks, Batch, Greet, Hear, JoinToken, Run, Single, Stop, StoreBlob, Submit, Sweep,
};
use crate::frame;
use crate::placement::{Offer, Plan, Turns, plan};

const HOUR_US: u64 = 3_600_000_000;

struct Fleet {
    state: State,
    /// By worker number.
    pools: BTreeMap<u32, Vec<Pool>>,
    turns: Turns,
    time: Time,
    archive: BTreeMap<u64, Vec<u8>>,
    /// Of the last entry.
    orders: Vec<(u32, Order)>,
}

fn texts(texts: &[&str]) -> Vec<String> {
    texts.iter().map(|&text| text.into()).collect()
}

fn reaching(allow: &[&str]) -> Spec {
    let egress = Some(Egress { allow: texts(allow), ..Egress::default() });
    Spec { egress, ..Spec::default() }.resolved().unwrap()
}

fn sandbox(spec: Spec) -> Single {
    Single { spec: Some(spec), command: None, inputs: None, ..task("a", 1) }
}

fn attempt(id: &str, number: u32) -> Option<Attempt> {
    Some(Attempt { sandbox_id: id.into(), number })
}

fn spec(cpus: u32) -> Spec {
    Spec { cpus, ..Spec::default() }.resolved().unwrap()
}

fn task(tenant: &str, cpus: u32) -> Single {
    let (command, inputs) = (Some(Program::default()), Some(Inputs::default()));
    Single { tenant: tenant.into(), spec: Some(spec(cpus)), command, inputs, ..Single::default() }
}

impl Fleet {
    /// With tenants `a` and `b`, and one worker for each count of CPUs.
    fn new(workers: &[u32]) -> Self {
        let state = State::genesis(
            Bytes::new(),
            Member::default(),
            Key { tenant: "a".into(), ..Key::default() },
        );
        let (pools, turns, time, archive, orders) = Default::default();
        let mut fleet = Self { state, pools, turns, time, archive, orders };
        fleet.set_tenant("b", 1, Quota::default());
        fleet
            .apply(Op::AddJoinToken(JoinToken { expires_unix_ms: 1, ..JoinToken::default() }))
            .unwrap();
        for (&cpus, number) in workers.iter().zip(1..) {
            let (worker, size) = (
                format!("w{number}"),
                Some(Resources { cpus, memory_mib: 1 << 30, disk_mib: 1 << 30 }),
            );
            fleet
                .apply(Op::Join(JoinRequest {
                    name: worker.clone(),
                    public_key: worker.clone().into(),
                    ..JoinRequest::default()
                }))
                .unwrap();
            let (isolation, templates) = (Isolation::Firecracker.into(), vec!["base".into()]);
            let info = Some(WorkerInfo {
                capacity: size,
                largest: size,
                isolation,
                templates,
                machine: "m".into(),
                has_egress: true,
                ..WorkerInfo::default()
            });
            fleet.apply(Op::Greet(Greet { worker, info, ..Greet::default() })).unwrap();
            fleet.pools.insert(number, Vec::new());
        }
        fleet
    }

    fn apply(&mut self, op: Op) -> Reply {
        let commands = vec![Command { origin: 1, op: Some(op), ..Command::default() }];
        let effects =
            self.state.apply(Entry { time: Some(self.time), commands, placements: Vec::new() });
        self.carry_out(effects).remove(0)
    }

    fn carry_out(&mut self, effects: Effects) -> Vec<Reply> {
        for (file, (_, frames)) in effects.writes {
            self.archive.entry(file).or_default().extend(frames);
        }
        self.orders = effects.orders;
        effects.replies.into_iter().map(|(.., reply)| reply).collect()
    }

    fn administer(&mut self, change: Kind) -> Reply {
        self.apply(Op::Administer(Change { change: Some(change) }))
    }

    /// For tenant `a`, until the clock reads 1000.
    fn grant_egress(&mut self, allow: &[&str]) {
        let (privilege, allow) = (Privilege::Egress.into(), texts(allow));
        let grant = Some(Grant { privilege, allow, expires_unix_ms: 1000, ..Grant::default() });
        self.administer(Kind::SetGrant(SetGrant { tenant: "a".into(), grant })).unwrap();
    }

    /// Tenant `a`'s batch `batch`, with a task for each of `tasks`, which index `shapes`.
    fn add_batch(&mut self, shapes: Vec<Spec>, tasks: &[u32]) {
        let (id, count) = ("batch".to_owned(), tasks.len().try_into().unwrap());
        let batch =
            Batch { id: id.clone(), tenant: "a".into(), shapes, tasks: count, ..Batch::default() };
        self.apply(Op::CreateBatch(batch)).unwrap();
        let run =
            Some(Run { id_ends: vec![0; tasks.len()], shapes: tasks.into(), ..Run::default() });
        let queued = describe_queued(tasks.iter().map(|&shape| (shape, Default::default())));
        self.apply(Op::AddTasks(AddTasks { batch: id, run, queued, ..AddTasks::default() }))
            .unwrap();
    }

    fn hear(&mut self, worker: u32, ended: Vec<Ended>) {
        self.apply(Op::Hear(Hear { worker, ended, ..Hear::default() })).unwrap();
    }

    /// All that is kept, once its chain has been checked.
    fn audit(&self) -> Vec<AuditRecord> {
        let (mut link, mut records) = (self.state.audit_tail(), Vec::new());
        for segment in &self.state.records.audit {
            for block in frame::split_all(self.archive[&segment.file].clone().into()).unwrap() {
                link.follow(&block).unwrap();
                records.extend(AuditBlock::decode(block).unwrap().records);
            }
        }
        assert_eq!(link, self.state.audit_head());
        records
    }

    fn set_tenant(&mut self, name: &str, weight: u32, quota: Quota) {
        let tenant =
            SetTenant { name: name.into(), weight, quota: Some(quota), ..SetTenant::default() };
        self.administer(Kind::SetTenant(tenant)).unwrap();
    }

    /// A worker that was lost comes back with this.
    fn describe(&mut self, number: u32, change: impl FnOnce(&mut WorkerInfo)) {
        let mut worker = self.state.records.workers[&number].clone();
        change(worker.info.as_mut().unwrap());
        let (worker, info) = (worker.name, worker.info);
        self.apply(Op::Greet(Greet { worker, info, ..Greet::default() })).unwrap();
    }

    fn set_machine(&mut self, number: u32, machine: &str) {
        self.describe(number, |info| info.machine = machine.into());
    }

    fn submit(&mut self, id: &str, single: Single) {
        let checked_through = self.state.records.singles_ended;
        self.apply(Op::Submit(Submit {
            id: id.into(),
            single: Some(single.into()),
            checked_through,
            ..Submit::default()
        }))
        .unwrap();
    }

    /// Places what it can, and says `ID@WORKER` for each, in order.
    fn place(&mut self) -> String {
        self.place_with(&[])
    }

    /// In the entry that admits those of `fresh` that are not turned away.
    fn place_with(&mut self, fresh: &[&Submit]) -> String {
        let offers = self.pools.iter_mut().filter_map(|(&number, pools)| {
            let info = self.state.records.workers[&number].info.as_ref().unwrap();
            Some(Offer { number, info, room: self.state.room_on(number)?, pools })
        });
        let Plan { placements, turned_away, .. } =
            plan(&self.state, fresh, offers, &mut self.turns, 0, |_, _| true);
        let admitted = fresh.iter().filter(|submit| !turned_away.contains(&submit.id));
        let commands = admitted
            .map(|&submit| Command { op: Some(Op::Submit(submit.clone())), ..Command::default() })
            .collect();
        let said: Vec<_> =
            placements.iter().map(|one| format!("{}@{}", one.single, one.worker)).collect();
        let effects = self.state.apply(Entry { time: Some(self.time), commands, placements });
        self.carry_out(effects);
        said.join(" ")
    }

    fn report(&mut self, worker: u32, id: &str, exit: Exit, outputs: Outputs) {
        let number = self.state.records.singles[id].latest.as_ref().unwrap().number;
        let (attempt, exit, outputs) = (attempt(id, number), Some(exit), Some(outputs));
        self.hear(worker, vec![Ended { attempt, exit, outputs, ..Ended::default() }]);
    }

    fn finish(&mut self, worker: u32, id: &str) {
        self.report(worker, id, Exit::with_code(0), Outputs::default());
    }

    fn is_live(&self, id: &str) -> bool {
        self.state.records.singles.contains_key(id)
    }

    fn sweep_at(&mut self, hours: u64) {
        self.time.uptime_us = hours * HOUR_US;
        self.apply(Op::Sweep(Sweep {
            retention_us: 10 * HOUR_US,
            audit_retention_us: 8 * HOUR_US,
        }))
        .unwrap();
    }
}
