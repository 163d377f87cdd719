//! Which waiting job goes to which worker. Only the leader runs this, and its choices are logged,
//! so a new release may choose differently without parting from the old.
//!
//! Sandboxes that are moving go first. Each other free slot goes to the tenant with the smallest share
//! for its weight. Within a tenant, priority decides, then singles go before batches, then age.
//!
//! A tenant's first job that fits nowhere reserves one worker, or smaller ones would keep it out for
//! ever. That counts towards the tenant's share, so it holds up no tenant that has less.
//!
//! Copies of a VM that only one worker has can't wait or go elsewhere. They get what is left there,
//! all of them at once, or are turned away.

mod market;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, HashSet};
use std::iter::Peekable;

use mayfly_proto::public::Privilege;
use mayfly_proto::types::{Resources, Spec};

pub use self::market::Offer;
use self::market::{Market, Need, fullness};
use crate::format::command::Op;
use crate::format::{Batch, Placement, Single, Stop, Submit, Tenant};
use crate::state::{Account, Host, JobId, State};

/// Bounds how long one entry takes to apply, and so how long a new request can wait behind it.
const MAX_PLACEMENTS: usize = 4096;
/// For one tenant in one round. Each may have cost a look at every worker.
const MAX_MISSES: usize = 32;
/// Half of the fleet, on the scale of `fullness`. A job that is larger still could otherwise reserve
/// only when other tenants have nothing.
const LARGEST_CHARGE: u64 = 1 << 31;

#[derive(Default)]
pub struct Plan {
    pub placements: Vec<Placement>,
    /// For jobs whose tenant has lost the grant or quota that they need.
    pub cancellations: Vec<Op>,
    /// The ids of fresh submissions that must not be admitted.
    pub turned_away: Vec<String>,
}

/// When each tenant was last served, so that those with equal shares take turns.
#[derive(Default)]
pub struct Turns {
    count: u64,
    last: BTreeMap<String, u64>,
}

type Rank = (Reverse<i32>, bool, u64);

struct Waiting<'a> {
    rank: Rank,
    id: JobId,
    need: Need<'a>,
    /// The name of the worker that saved its VM, if one did.
    favourite: &'a str,
}

impl<'a> Waiting<'a> {
    fn single(
        id: &str,
        single: &'a Single,
        host: Host<'a>,
        order: u64,
        favourite: &'a str,
    ) -> Self {
        Self {
            rank: (Reverse(single.priority), false, order),
            id: JobId::Single(id.into()),
            need: Need { spec: single.spec(), host },
            favourite,
        }
    }
}

/// Jobs that start strictly in order.
type Lane<'a> = Peekable<Box<dyn Iterator<Item = Waiting<'a>> + 'a>>;

struct Bidder<'a> {
    name: &'a str,
    tenant: &'a Tenant,
    may_emulate: bool,
    vms: u64,
    used: Resources,
    /// The kinds of VM that found no room. The first is reserved for, once its charge is due.
    missed: Vec<Need<'a>>,
    has_reserved: bool,
    waits_for_quota: bool,
    /// The last spec that met no objection. Checking egress is too slow to repeat for a whole batch.
    cleared: Option<&'a Spec>,
    lanes: Vec<Lane<'a>>,
    heads: BinaryHeap<Reverse<(Rank, usize)>>,
}

/// `fresh` are the submissions that will share the entry. `is_readable` says whether a task of a
/// batch can be loaded from the archive.
pub fn plan(
    state: &State,
    fresh: &[&Submit],
    offers: Vec<Offer>,
    turns: &mut Turns,
    unix_ms: u64,
    mut is_readable: impl FnMut(&Batch, u32) -> bool,
) -> Plan {
    let mut bidders: Vec<_> = state
        .index
        .accounts
        .iter()
        .filter_map(|(name, account)| Bidder::new(state, name, account, fresh, unix_ms))
        .collect();
    let backlog = state.index.accounts.values().map(|account| account.queued).sum();
    let mut market = Market::new(state, offers, backlog);
    let bid = |bidder: &Bidder, turn: u64, place: usize, total| {
        Reverse((bidder.share(total), turn, place))
    };
    let first_bids = bidders.iter().enumerate().map(|(place, bidder)| {
        bid(bidder, turns.last.get(bidder.name).copied().unwrap_or(0), place, market.total)
    });
    let mut bids: BinaryHeap<_> = first_bids.collect();

    let mut plan = Plan { placements: place_moves(state, &mut market, unix_ms), ..Plan::default() };
    while let Some(Reverse((_, mut turn, place))) =
        bids.pop().filter(|_| plan.placements.len() < MAX_PLACEMENTS)
    {
        let bidder = &mut bidders[place];
        if let Some(&need) = bidder.missed.first().filter(|_| !bidder.has_reserved) {
            market.reserve_for(need, bidder.may_emulate);
            bidder.has_reserved = true;
        }
        let Some(Reverse((_, lane))) =
            bidder.heads.pop().filter(|_| bidder.missed.len() < MAX_MISSES)
        else {
            continue;
        };
        let Waiting { id, need: need @ Need { spec, .. }, favourite, .. } =
            bidder.lanes[lane].next().expect("a head has a job");
        let batched = match &id {
            JobId::Batched(number, index) => Some((&state.records.batches[number], *index)),
            JobId::Single(_) => None,
        };
        if let Some(reason) = bidder.objection(spec, unix_ms) {
            plan.cancellations.push(match (id, batched) {
                (JobId::Single(id), _) => match state.records.singles.get(&id) {
                    Some(single) => single.give_up(Stop { id, reason }),
                    None => Op::Stop(Stop { id, reason }),
                },
                (_, batch) => Op::CancelBatch(Stop {
                    id: batch.map(|(batch, _)| batch.id.clone()).unwrap_or_default(),
                    reason,
                }),
            });
        } else if !bidder.tenant.has_room(bidder.vms, bidder.used, spec) {
            // Smaller jobs must not keep taking the quota that this one waits for.
            bidder.waits_for_quota = true;
            continue;
        } else if let Some(worker) = market.take(need, bidder.may_emulate, favourite, || {
            batched.is_none_or(|(batch, index)| is_readable(batch, index))
        }) {
            plan.placements.push(match id {
                JobId::Single(single) => Placement { worker, single, ..Placement::default() },
                JobId::Batched(batch, index) => {
                    Placement { worker, batch, index, ..Placement::default() }
                }
            });
            bidder.vms += 1;
            bidder.used += spec.resources();
            bidder.show_head(lane);
            turns.count += 1;
            turn = turns.count;
            match turns.last.get_mut(bidder.name) {
                Some(last) => *last = turn,
                None => drop(turns.last.insert(bidder.name.into(), turn)),
            }
        } else if !bidder.missed.contains(&need) {
            bidder.missed.push(need);
        }
        bids.push(bid(bidder, turn, place, market.total));
    }
    let is_new = |submit: &Submit| !state.records.singles.contains_key(&submit.id);
    for submit in fresh.iter().filter(|submit| submit.is_bound() && is_new(submit)) {
        let tenant = submit.single.as_ref().map(|single| single.tenant.as_str());
        let bidder = bidders.iter_mut().find(|bidder| Some(bidder.name) == tenant);
        let has_space = plan.placements.len() + submit.siblings.len() < MAX_PLACEMENTS;
        match bidder
            .filter(|_| has_space)
            .and_then(|one| one.take_all(state, submit, &mut market, unix_ms))
        {
            Some(worker) => plan.placements.extend(
                [&submit.id].into_iter().chain(&submit.siblings).map(|id| Placement {
                    worker,
                    single: id.clone(),
                    ..Placement::default()
                }),
            ),
            None => plan.turned_away.push(submit.id.clone()),
        }
    }
    plan
}

/// They hold their part of the quota, and their tenants' grants were checked when they started.
fn place_moves<'a>(state: &'a State, market: &mut Market<'a>, unix_ms: u64) -> Vec<Placement> {
    let (mut placements, mut missed, mut hopeless) = (Vec::new(), Vec::new(), HashSet::new());
    for (id, single) in state.waiting_moves().take(MAX_PLACEMENTS) {
        let may_emulate = state.records.tenants[&single.tenant].may(Privilege::Emulated, unix_ms);
        let (spec, kernel) = (single.spec(), state.records.saved_kernel(single));
        // Each miss costs a look at every worker, and a worker's sandboxes are mostly alike.
        let kind = (spec, &single.machine, kernel, may_emulate);
        if hopeless.contains(&kind) {
            continue;
        }
        let need = Need { spec, host: state.plan_start(single, kernel, unix_ms).0 };
        if let Some(worker) = market.take(need, may_emulate, &single.saved_on, || true) {
            placements.push(Placement { worker, single: id.clone(), ..Placement::default() });
        } else {
            hopeless.insert(kind);
            missed.push((need, may_emulate));
        }
    }
    for (need, may_emulate) in missed.into_iter().take(MAX_MISSES) {
        market.reserve_for(need, may_emulate);
    }
    placements
}

impl Submit {
    /// Whether it is for copies that can start on one worker alone.
    pub fn is_bound(&self) -> bool {
        self.source.as_ref().and_then(|source| source.saved.as_ref()?.kept_as()).is_some()
    }
}

impl<'a> Bidder<'a> {
    fn new(
        state: &'a State,
        name: &'a str,
        account: &'a Account,
        fresh: &[&'a Submit],
        unix_ms: u64,
    ) -> Option<Self> {
        let mut lanes: Vec<Box<dyn Iterator<Item = Waiting>>> = Vec::new();
        for lane in account.lanes.values() {
            lanes.push(Box::new(lane.iter().map(move |(&(_, order), id)| {
                let single = &state.records.singles[id];
                let (host, _) =
                    state.plan_start(single, state.records.saved_kernel(single), unix_ms);
                Waiting::single(id, single, host, order, &single.saved_on)
            })));
        }
        for (submit, order) in fresh.iter().zip(state.records.counter + 1..) {
            let is_new = !state.records.singles.contains_key(&submit.id);
            if let Some(single) =
                submit.single.as_ref().filter(|single| single.tenant == name && is_new)
            {
                let favourite = submit.source.as_ref().map_or("", |source| &source.worker);
                let saved = submit.source.as_ref().and_then(|source| source.saved.as_ref());
                let (host, _) =
                    state.plan_start(single, saved.map_or("", |one| &one.kernel), unix_ms);
                let waiting = Waiting::single(&submit.id, single, host, order, favourite);
                lanes.push(Box::new((!submit.is_bound()).then_some(waiting).into_iter()));
            }
        }
        for &number in &account.unfinished_batches {
            let batch = &state.records.batches[&number];
            if batch.cancel.is_none() && batch.waiting() > 0 {
                let rank = (Reverse(batch.priority), true, number);
                let task = move |index| Waiting {
                    rank,
                    id: JobId::Batched(number, index),
                    need: Need { spec: batch.spec(index), host: batch.host() },
                    favourite: "",
                };
                lanes.push(Box::new(batch.queue().map(task)));
            }
        }
        let tenant = state
            .records
            .tenants
            .get(name)
            .filter(|tenant| !lanes.is_empty() && tenant.check_storage(account).is_ok())?;
        let mut bidder = Self {
            name,
            tenant,
            may_emulate: tenant.may(Privilege::Emulated, unix_ms),
            vms: account.vms,
            used: account.used,
            missed: Vec::new(),
            has_reserved: false,
            waits_for_quota: false,
            cleared: None,
            lanes: lanes.into_iter().map(Iterator::peekable).collect(),
            heads: BinaryHeap::new(),
        };
        (0..bidder.lanes.len()).for_each(|lane| bidder.show_head(lane));
        Some(bidder)
    }

    /// Room for every copy of a fork on the worker that has their VM.
    fn take_all(
        &mut self,
        state: &'a State,
        submit: &'a Submit,
        market: &mut Market,
        unix_ms: u64,
    ) -> Option<u32> {
        let (single, source) = (submit.single.as_ref()?, submit.source.as_ref()?);
        let (host, _) = state.plan_start(single, &source.saved.as_ref()?.kernel, unix_ms);
        let need @ Need { spec, .. } = Need { spec: single.spec(), host };
        let (mut share, mut used) = (spec.resources(), self.used);
        for _ in &submit.siblings {
            share += spec.resources();
            used += spec.resources();
        }
        let vms = self.vms + submit.siblings.len() as u64;
        // Booting afresh takes a disk that is in the store.
        if host != single.host()
            || self.waits_for_quota
            || self.objection(spec, unix_ms).is_some()
            || !self.tenant.has_room(vms, used, spec)
        {
            return None;
        }
        let worker = market.take_on(&source.worker, need, share, self.may_emulate)?;
        self.vms = vms + 1;
        self.used += share;
        Some(worker)
    }

    fn objection(&mut self, spec: &'a Spec, unix_ms: u64) -> Option<String> {
        if self.cleared.is_some_and(|cleared| std::ptr::eq(cleared, spec)) {
            return None;
        }
        let objection = self.tenant.objection(spec, unix_ms);
        self.cleared = objection.is_none().then_some(spec);
        objection
    }

    fn show_head(&mut self, lane: usize) {
        self.heads.extend(self.lanes[lane].peek().map(|head| Reverse((head.rank, lane))));
    }

    fn share(&self, total: Resources) -> u64 {
        let charge = self
            .missed
            .first()
            .map_or(0, |need| fullness(need.spec.resources(), total).min(LARGEST_CHARGE));
        (fullness(self.used, total) + charge) / u64::from(self.tenant.weight.max(1))
    }
}
