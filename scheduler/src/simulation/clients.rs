//! Callers, who talk to any replica and repeat a request until it is answered.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use mayfly_proto::fleet::{Attempt, JoinRequest};
use mayfly_proto::public::change::{Change as Kind, SetGrant, SetTenant};
use mayfly_proto::public::{AuditTask, BatchTask, Change, Grant, Privilege, Quota};
use mayfly_proto::types::{Command, Egress, Inputs, Role, Spec};
use prost::Message;
use rand::RngExt;
use rand::seq::IteratorRandom;
use tokio::sync::oneshot::{self, error::TryRecvError};
use tonic::Code;

use super::World;
use super::node::Node;
use super::operator::Operator;
use super::sleepers::{self, KILLED, LIFETIME_MS};
use super::worker::Worker;
use crate::format::command::Op;
use crate::format::{AddTasks, Batch, Decide, JoinToken, Run, Single, Stop, Submit};
use crate::state::{Reply, describe_queued};

pub const QUOTA_VMS: u64 = 2;
const TENANTS: [&str; 2] = ["one", "two"];
pub const PATIENCE_MS: u64 = 1500;

enum Step {
    Write(Box<Op>),
    Read,
}

struct Call {
    node: u64,
    since: u64,
    /// The last entry that anyone had seen acknowledged when the call began.
    acknowledged: u64,
    reply: oneshot::Receiver<Reply>,
}

/// Steps that one caller takes in order.
struct Script {
    steps: VecDeque<Step>,
    call: Option<Call>,
}

pub struct Clients {
    /// The first sets the fleet up, and no other starts before it is through.
    scripts: Vec<Script>,
    is_set_up: bool,
    /// With the script that it waits for.
    operator: Option<(Operator, Option<Script>)>,
    count: u32,
    workers: Vec<String>,
    /// Schedulers' names by Raft id, and those that have been asked to leave.
    members: BTreeMap<u64, String>,
    leaving: BTreeSet<u64>,
    acknowledged: u64,
}

fn script(ops: impl IntoIterator<Item = Op>) -> Script {
    Script {
        steps: ops.into_iter().map(|op| Step::Write(op.into())).chain([Step::Read]).collect(),
        call: None,
    }
}

pub fn administer(change: Kind) -> Op {
    Op::Administer(Change { change: Some(change) })
}

fn join(role: Role, name: String, public_key: bytes::Bytes) -> Op {
    Op::Join(JoinRequest {
        secret: name.clone(),
        role: role.into(),
        name,
        public_key,
        address: String::new(),
    })
}

/// For the node of this name.
fn token(name: &str, role: Role) -> Op {
    Op::AddJoinToken(JoinToken {
        digest: name.into(),
        role: role.into(),
        expires_unix_ms: u64::MAX,
        key: String::new(),
    })
}

fn join_scheduler(number: u32) -> Op {
    join(Role::Scheduler, format!("scheduler-{number}"), number.to_string().into())
}

fn grant_egress(tenant: &str) -> Op {
    let (privilege, allow) = (Privilege::Egress.into(), vec!["*.test".into()]);
    let grant = Some(Grant { privilege, allow, expires_unix_ms: u64::MAX, ..Grant::default() });
    administer(Kind::SetGrant(SetGrant { tenant: tenant.into(), grant }))
}

fn printing(text: String) -> Option<Command> {
    Some(Command { argv: vec![text], ..Command::default() })
}

impl Clients {
    /// `joining` are the workers that the fleet does not start with.
    pub fn new(
        replicas: u32,
        workers: &[Worker],
        joining: usize,
        operator: Option<Operator>,
    ) -> Self {
        let quota = Some(Quota { vms: QUOTA_VMS, ..Quota::default() });
        let mut ops = vec![administer(Kind::SetTenant(SetTenant {
            name: "two".into(),
            weight: 2,
            quota,
            ..SetTenant::default()
        }))];
        ops.extend(TENANTS.map(grant_egress));
        ops.extend(TENANTS.map(sleepers::store_blob));
        let joining = &workers[..joining];
        ops.extend(joining.iter().map(|worker| token(worker.caller.name.as_str(), Role::Worker)));
        ops.extend((2..=replicas).flat_map(|number| {
            [token(&format!("scheduler-{number}"), Role::Scheduler), join_scheduler(number)]
        }));
        ops.extend(joining.iter().map(|Worker { caller, .. }| {
            join(Role::Worker, caller.name.to_string(), caller.public_key.clone())
        }));
        Self {
            scripts: vec![script(ops)],
            is_set_up: false,
            operator: operator.map(|operator| (operator, None)),
            count: 10,
            workers: workers.iter().map(|worker| worker.caller.name.to_string()).collect(),
            members: [(1, "scheduler-1".into())].into(),
            leaving: BTreeSet::new(),
            acknowledged: 0,
        }
    }

    pub fn are_done(&self) -> bool {
        self.scripts.is_empty() && self.operator.is_none()
    }

    pub fn keeps(&self, id: u64) -> bool {
        !self.leaving.contains(&id)
    }

    pub fn operate(
        &mut self,
        world: &mut World,
        nodes: &mut BTreeMap<u64, Node>,
        workers: &mut [Worker],
    ) {
        let Some((mut operator, mut awaited)) = self.operator.take_if(|_| self.is_set_up) else {
            return;
        };
        if let Some(script) = &mut awaited {
            self.advance(script, world, nodes);
            awaited.take_if(|script| script.steps.is_empty());
        } else if world.rng.random_bool(0.04) {
            let latest = world.ledger.states.keys().next_back().copied();
            let mut replicas = nodes.values().filter_map(|node| node.replica.as_ref());
            let current = replicas.find(|replica| Some(replica.applied.0) == latest);
            let ops = current.map(|replica| operator.act(&replica.state.read(), workers, world));
            awaited = ops.filter(|ops| !ops.is_empty()).map(script);
        }
        self.operator = (!operator.is_done).then_some((operator, awaited));
    }

    pub fn run(&mut self, world: &mut World, nodes: &mut BTreeMap<u64, Node>) {
        self.is_set_up |= self.scripts.is_empty();
        let demand = if world.is_large() { 0.2 } else { 0.05 };
        if self.is_set_up && world.is_faulty() && world.rng.random_bool(demand) {
            let script = self.invent(world, nodes);
            self.scripts.push(script);
        }
        if self.is_set_up && world.rng.random_bool(0.03) {
            self.count += 1;
            let replicas = nodes.values().filter_map(|node| node.replica.as_ref());
            let op = replicas
                .max_by_key(|replica| replica.applied)
                .and_then(|replica| sleepers::disturb(self.count, &replica.state.read(), world));
            self.scripts.extend(op.map(|op| script([op])));
        }
        let mut scripts = std::mem::take(&mut self.scripts);
        scripts.retain_mut(|script| {
            self.advance(script, world, nodes);
            !script.steps.is_empty()
        });
        self.scripts = scripts;
    }

    fn advance(&mut self, script: &mut Script, world: &mut World, nodes: &mut BTreeMap<u64, Node>) {
        let Some(call) = &mut script.call else {
            let node = nodes.values_mut().choose(&mut world.rng).unwrap();
            let (id, (sender, reply)) = (node.id, oneshot::channel());
            match (node.awake(world.now), &script.steps[0]) {
                (Some(replica), Step::Write(op)) => {
                    replica.propose(String::new(), Op::clone(op), sender)
                }
                (Some(replica), Step::Read) => replica.barrier(sender),
                (None, _) => {}
            }
            script.call =
                Some(Call { node: id, since: world.now, acknowledged: self.acknowledged, reply });
            return;
        };
        let mut is_refused = false;
        let is_answered = match call.reply.try_recv() {
            Err(TryRecvError::Empty) if world.now < call.since + PATIENCE_MS => return,
            Ok(Err(refusal)) if refusal.code() != Code::Unavailable => {
                // A repeated request finds that its task has ended, or that its node has been removed.
                // A sandbox that was seen paused may have ended too, and so may a rollout.
                let is_late = matches!(&script.steps[0], Step::Write(op) if match &**op {
                    Op::Submit(fork) => fork.source.is_some() && refusal.code() == Code::NotFound,
                    Op::Administer(_) => refusal.message().contains("there is no worker"),
                    op => matches!(op, Op::Resume(_) | Op::SteerRollout(_) | Op::StartRollout(_)) && refusal.code() == Code::FailedPrecondition,
                });
                is_refused = is_late;
                assert!(
                    is_late || matches!(refusal.code(), Code::Aborted | Code::PermissionDenied),
                    "{refusal}"
                );
                true
            }
            // The reply itself may be lost.
            answer => matches!(answer, Ok(Ok(_))) && !world.misfortune(),
        };
        let call = script.call.take().unwrap();
        let Some(replica) = nodes[&call.node].replica.as_ref().filter(|_| is_answered) else {
            return;
        };
        let (applied, roster) = (replica.applied.0, replica.state.read().roster());
        assert!(applied >= call.acknowledged, "a reply came from before an earlier one");
        self.acknowledged = self.acknowledged.max(applied);
        if let Some(Step::Write(op)) = script.steps.pop_front() {
            world.ledger.note_answer(&op, is_refused);
        }
        for member in roster.schedulers {
            nodes.entry(member.raft_id).or_insert_with(|| Node::new(member.raft_id));
            self.members.insert(member.raft_id, member.name);
        }
    }

    fn invent(&mut self, world: &mut World, nodes: &BTreeMap<u64, Node>) -> Script {
        self.count += 1;
        let (rng, tenant) = (&mut world.rng, TENANTS[self.count as usize % 2].to_owned());
        let online = if rng.random_bool(0.25) { "online" } else { "" };
        let egress = Egress { allow: vec!["api.test".into()], ..Egress::default() };
        let spec = Spec { egress: Some(egress).filter(|_| !online.is_empty()), ..Spec::default() };
        let mut spec =
            || Spec { cpus: rng.random_range(1..=2), ..spec.clone() }.resolved().unwrap();
        let shapes = vec![spec(), spec()];
        let reason = KILLED.to_owned();
        match rng.random_range(0..100) {
            0..12 => script(sleepers::create(self.count, tenant, shapes[0].clone())),
            12..70 => {
                let kind =
                    ["collected", "silent", "talkative", "sandbox"][rng.random_range(..4usize)];
                let id = format!("{kind}{online}{}", self.count);
                let single = Single {
                    tenant,
                    spec: shapes.into_iter().next(),
                    command: printing(id.clone()).filter(|_| kind != "sandbox"),
                    inputs: (kind == "collected").then(Inputs::default),
                    lifetime_ms: LIFETIME_MS,
                    priority: rng.random_range(-1..=1),
                    ..Single::default()
                };
                let stop = rng.random_bool(0.15).then(|| Op::Stop(Stop { id: id.clone(), reason }));
                script(
                    [Op::Submit(Submit {
                        id,
                        single: Some(Box::new(single)),
                        ..Submit::default()
                    })]
                    .into_iter()
                    .chain(stop),
                )
            }
            70..80 => {
                let (id, runs, length) = (
                    format!("batch{online}{}", self.count),
                    rng.random_range(1..4),
                    rng.random_range(1..8),
                );
                let mut ops = vec![Op::CreateBatch(Batch {
                    id: id.clone(),
                    tenant,
                    shapes,
                    tasks: runs * length,
                    ..Batch::default()
                })];
                ops.extend((0..runs).map(|run| add_tasks(&id, run * length, length)));
                ops.extend(rng.random_bool(0.2).then(|| Op::CancelBatch(Stop { id, reason })));
                script(ops)
            }
            80..82 => {
                let worker = self.workers.iter().choose(rng).unwrap();
                script([administer(Kind::Evict(worker.clone()))])
            }
            82 if self.leaving.len() < 2 && self.members.len() > self.leaving.len() => {
                let staying = self.members.iter().filter(|(id, _)| !self.leaving.contains(id));
                let (&id, name) = staying.choose(rng).unwrap();
                self.leaving.insert(id);
                script([
                    token(&format!("scheduler-{}", self.count), Role::Scheduler),
                    join_scheduler(self.count),
                    administer(Kind::RemoveNode(name.clone())),
                ])
            }
            // The gateways of tasks that have shown nothing ask for another try.
            _ => {
                let replica = nodes.values().filter_map(|node| node.replica.as_ref()).choose(rng);
                let singles = replica
                    .map(|replica| replica.state.read().records.singles.clone())
                    .unwrap_or_default();
                let unseen = singles.into_iter().filter(|(id, single)| {
                    id.starts_with("silent") && single.interrupted.is_some()
                });
                script(unseen.map(|(sandbox_id, single)| {
                    Op::Decide(Decide {
                        attempt: Some(Attempt {
                            sandbox_id,
                            number: single.latest.unwrap().number,
                        }),
                        retry: true,
                    })
                }))
            }
        }
    }
}

fn add_tasks(batch: &str, first: u32, count: u32) -> Op {
    let (mut run, mut tasks) = (Run::default(), Vec::new());
    for index in first..first + count {
        let id = format!("{batch}/{index}");
        run.ids += &id;
        run.id_ends.push(run.ids.len().try_into().unwrap());
        run.shapes.push(index % 2);
        BatchTask { command: printing(id), ..BatchTask::default() }
            .encode_length_delimited(&mut tasks)
            .unwrap();
    }
    Op::AddTasks(AddTasks {
        batch: batch.into(),
        first,
        run: Some(run),
        tasks: tasks.into(),
        blobs: Vec::new(),
        needs_current: false,
        queued: describe_queued(
            (first..first + count)
                .map(|index| (index % 2, AuditTask { index: Some(index), ..AuditTask::default() })),
        ),
    })
}
