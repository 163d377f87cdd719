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

mod bidder;
mod market;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, HashSet};

use mayfly_proto::public::Privilege;
use mayfly_proto::types::Resources;

use self::bidder::{Bidder, Waiting};
pub use self::market::Offer;
use self::market::{Market, Need};
use crate::format::command::Op;
use crate::format::{Batch, Placement, Stop, Submit};
use crate::state::{JobId, State};

/// Bounds how long one entry takes to apply, and so how long a new request can wait behind it.
const MAX_PLACEMENTS: usize = 4096;
/// For one tenant in one round. Each may have cost a look at every worker.
const MAX_MISSES: usize = 32;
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

/// `fresh` are the submissions that will share the entry. `is_readable` says whether a task of a
/// batch can be loaded from the archive.
pub fn plan<'a>(
    state: &'a State,
    fresh: &[&'a Submit],
    offers: impl Iterator<Item = Offer<'a>> + 'a,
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
    // A lone bidder's share is compared with none.
    let total = if bidders.len() > 1 { market.total() } else { Resources::default() };
    let bid =
        |bidder: &Bidder, turn: u64, place: usize| Reverse((bidder.share(total), turn, place));
    let first_bids = bidders.iter().enumerate().map(|(place, bidder)| {
        bid(bidder, turns.last.get(bidder.name).copied().unwrap_or(0), place)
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
        let Some((waiting, lane)) = bidder.next_job() else { continue };
        let Waiting { id, need: need @ Need { spec, .. }, favourite, .. } = waiting;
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
        bids.push(bid(bidder, turn, place));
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
