//! Which waiting job goes to which worker. Only the leader runs this, and its choices are logged,
//! so a new release may choose differently without parting from the old.
//!
//! Each free slot goes to the tenant with the smallest share for its weight. Within a tenant,
//! priority decides, then singles go before batches, then age. A worker with a warm VM is best,
//! then one that has the snapshot, then the least loaded.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, HashMap};
use std::iter::Peekable;

use mayfly_proto::public::Privilege;
use mayfly_proto::types::{Pool, Resources, Spec, WorkerInfo};

use crate::format::command::Op;
use crate::format::{Batch, Placement, Stop, Submit, Tenant};
use crate::state::views::suits;
use crate::state::{Account, JobId, State};

/// Bounds how long one entry takes to apply, and so how long a new request can wait behind it.
const MAX_PLACEMENTS: usize = 4096;

/// A worker that can be given work now.
pub struct Offer<'a> {
    pub number: u32,
    pub info: &'a WorkerInfo,
    pub room: Resources,
    pub pools: &'a mut [Pool],
}

#[derive(Default)]
pub struct Plan {
    pub placements: Vec<Placement>,
    /// For jobs whose tenant has lost the grant or quota that they need.
    pub cancellations: Vec<Op>,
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
    spec: &'a Spec,
}

/// Jobs that start strictly in order.
type Lane<'a> = Peekable<Box<dyn Iterator<Item = Waiting<'a>> + 'a>>;

struct Bidder<'a> {
    name: &'a str,
    tenant: &'a Tenant,
    may_emulate: bool,
    vms: u64,
    used: Resources,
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

    let mut plan = Plan::default();
    while let Some(Reverse((_, mut turn, place))) =
        bids.pop().filter(|_| plan.placements.len() < MAX_PLACEMENTS)
    {
        let bidder = &mut bidders[place];
        let Some(Reverse((_, lane))) = bidder.heads.pop() else { continue };
        let Waiting { id, spec, .. } = bidder.lanes[lane].next().expect("a head has a job");
        let batched = match &id {
            JobId::Batched(number, index) => Some((&state.records.batches[number], *index)),
            JobId::Single(_) => None,
        };
        if let Some(reason) = bidder.tenant.objection(spec, unix_ms) {
            plan.cancellations.push(match (id, batched) {
                (JobId::Single(id), _) => Op::Stop(Stop { id, reason }),
                (_, batch) => Op::CancelBatch(Stop {
                    id: batch.map(|(batch, _)| batch.id.clone()).unwrap_or_default(),
                    reason,
                }),
            });
        } else if !bidder.tenant.has_room(bidder.vms, bidder.used, spec) {
            // Smaller jobs must not keep taking the quota that this one waits for.
            continue;
        } else if batched.is_none_or(|(batch, index)| is_readable(batch, index))
            && let Some(worker) = market.take(spec, bidder.may_emulate)
        {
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
        }
        bids.push(bid(bidder, turn, place, market.total));
    }
    plan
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
            lanes.push(Box::new(lane.iter().map(|(&(priority, order), id)| Waiting {
                rank: (priority, false, order),
                id: JobId::Single(id.clone()),
                spec: state.records.singles[id].spec(),
            })));
        }
        for (submit, order) in fresh.iter().zip(state.records.counter + 1..) {
            let is_new = !state.records.singles.contains_key(&submit.id);
            if let Some(single) =
                submit.single.as_ref().filter(|single| single.tenant == name && is_new)
            {
                let (rank, id) =
                    ((Reverse(single.priority), false, order), JobId::Single(submit.id.clone()));
                lanes.push(Box::new(std::iter::once(Waiting { rank, id, spec: single.spec() })));
            }
        }
        for &number in &account.unfinished_batches {
            let batch = &state.records.batches[&number];
            if batch.cancel.is_none() && batch.waiting() > 0 {
                let rank = (Reverse(batch.priority), true, number);
                let task = move |index| Waiting {
                    rank,
                    id: JobId::Batched(number, index),
                    spec: batch.spec(index),
                };
                lanes.push(Box::new(batch.queue().map(task)));
            }
        }
        let tenant = state.records.tenants.get(name).filter(|_| !lanes.is_empty())?;
        let mut bidder = Self {
            name,
            tenant,
            may_emulate: tenant.may(Privilege::Emulated, unix_ms),
            vms: account.vms,
            used: account.used,
            lanes: lanes.into_iter().map(Iterator::peekable).collect(),
            heads: BinaryHeap::new(),
        };
        (0..bidder.lanes.len()).for_each(|lane| bidder.show_head(lane));
        Some(bidder)
    }

    fn show_head(&mut self, lane: usize) {
        self.heads.extend(self.lanes[lane].peek().map(|head| Reverse((head.rank, lane))));
    }

    fn share(&self, total: Resources) -> u64 {
        fullness(self.used, total) / u64::from(self.tenant.weight.max(1))
    }
}

/// The larger of the CPU and memory fractions, in parts of 2^32.
fn fullness(used: Resources, of: Resources) -> u64 {
    let fraction = |used: u64, of: u64| used.saturating_mul(1 << 32) / of.max(1);
    fraction(used.cpus.into(), of.cpus.into()).max(fraction(used.memory_mib, of.memory_mib))
}

#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
enum Readiness {
    Cold,
    HasSnapshot,
    Warm,
}

/// Higher is better.
type Score = (Readiness, Reverse<u64>, Reverse<usize>);

struct Market<'a> {
    state: &'a State,
    offers: Vec<Offer<'a>>,
    total: Resources,
    /// How many jobs in a row one worker is given. A long queue fills every worker anyway, and
    /// then filling each in one message is cheaper.
    run_length: u64,
    shortlists: HashMap<(&'a Spec, bool), Shortlist>,
}

struct Shortlist {
    ranked: BinaryHeap<Score>,
    /// The offer that is being filled, and how many it has been given.
    current: Option<(usize, u64)>,
    exhausted: bool,
}

impl Offer<'_> {
    fn capacity(&self) -> Resources {
        self.info.capacity.unwrap_or_default()
    }

    fn pool(&mut self, spec: &Spec) -> Option<&mut Pool> {
        self.pools
            .iter_mut()
            .find(|pool| pool.spec.as_ref().is_some_and(|kind| kind.is_same_machine(spec)))
    }

    fn score(&mut self, spec: &Spec, place: usize) -> Option<Score> {
        spec.resources().fits_in(self.room).then(|| {
            let readiness = self
                .pool(spec)
                .map(|pool| if pool.ready > 0 { Readiness::Warm } else { Readiness::HasSnapshot });
            let load = fullness(self.capacity().less(self.room), self.capacity());
            (readiness.unwrap_or(Readiness::Cold), Reverse(load), Reverse(place))
        })
    }

    /// One more job would start at once, and have real CPUs to itself.
    fn is_ideal_for(&mut self, spec: &Spec) -> bool {
        let busy = self.capacity().less(self.room).cpus + spec.cpus;
        busy <= self.info.largest.unwrap_or_default().cpus
            && self.pool(spec).is_some_and(|pool| pool.ready > 0)
    }
}

impl<'a> Market<'a> {
    fn new(state: &'a State, offers: Vec<Offer<'a>>, backlog: u64) -> Self {
        let mut total = Resources::default();
        offers.iter().for_each(|offer| total += offer.capacity());
        let run_length = backlog / offers.len().max(1) as u64;
        Self { state, offers, total, run_length, shortlists: HashMap::new() }
    }

    fn take(&mut self, spec: &'a Spec, may_emulate: bool) -> Option<u32> {
        let offers = &mut self.offers;
        let shortlist = self.shortlists.entry((spec, may_emulate)).or_insert_with(|| {
            let scores = offers.iter_mut().enumerate().filter_map(|(place, offer)| {
                let worth_a_look =
                    spec.resources().fits_in(offer.room) && suits(offer.info, spec, may_emulate);
                worth_a_look.then(|| offer.score(spec, place))?
            });
            Shortlist { ranked: scores.collect(), current: None, exhausted: false }
        });
        let goes_on = |&(place, given): &(usize, u64)| {
            let offer = &mut offers[place];
            spec.resources().fits_in(offer.room)
                && (given < self.run_length || offer.is_ideal_for(spec))
        };
        let Some((place, given)) =
            shortlist.current.filter(goes_on).or_else(|| Some((shortlist.best(offers, spec)?, 0)))
        else {
            if !std::mem::replace(&mut shortlist.exhausted, true) {
                self.reserve_for(spec, may_emulate);
            }
            return None;
        };
        shortlist.current = Some((place, given + 1));
        let offer = &mut offers[place];
        offer.room -= spec.resources();
        if let Some(pool) = offer.pool(spec) {
            pool.ready = pool.ready.saturating_sub(1);
        }
        Some(offer.number)
    }

    /// Keeps smaller jobs off one worker until a large one fits there, or it would wait for ever.
    fn reserve_for(&mut self, spec: &Spec, may_emulate: bool) {
        let will_fit = |offer: &&mut Offer| {
            let lasting = self.state.index.loads[offer.number as usize].used_by_sandboxes;
            spec.resources().fits_in(offer.capacity().less(lasting))
                && suits(offer.info, spec, may_emulate)
        };
        let shortfall =
            |offer: &&mut Offer| fullness(spec.resources().less(offer.room), spec.resources());
        if let Some(nearest) = self.offers.iter_mut().filter(will_fit).min_by_key(shortfall) {
            nearest.room = Resources::default();
        }
    }
}

impl Shortlist {
    /// Scores go stale as offers fill, so the top one is checked before it is believed.
    fn best(&mut self, offers: &mut [Offer], spec: &Spec) -> Option<usize> {
        loop {
            let top @ (.., Reverse(place)) = *self.ranked.peek()?;
            match offers[place].score(spec, place) {
                Some(score) if score == top => return Some(place),
                score => {
                    self.ranked.pop();
                    self.ranked.extend(score);
                }
            }
        }
    }
}
