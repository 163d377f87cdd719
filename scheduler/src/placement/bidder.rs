//! One tenant during a round of placement: its waiting jobs in order, and its share so far.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::iter::Peekable;

use mayfly_proto::public::Privilege;
use mayfly_proto::types::{Resources, Spec};

use super::MAX_MISSES;
use super::market::{Market, Need, fullness};
use crate::format::{Single, Submit, Tenant};
use crate::state::{Account, Host, JobId, State};

/// Half of the fleet, on the scale of `fullness`. A job that is larger still could otherwise reserve
/// only when other tenants have nothing.
const LARGEST_CHARGE: u64 = 1 << 31;

type Rank = (Reverse<i32>, bool, u64);

pub struct Waiting<'a> {
    rank: Rank,
    pub id: JobId,
    pub need: Need<'a>,
    /// The name of the worker that saved its VM, if one did.
    pub favourite: &'a str,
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

pub struct Bidder<'a> {
    pub name: &'a str,
    pub tenant: &'a Tenant,
    pub may_emulate: bool,
    pub vms: u64,
    pub used: Resources,
    /// The kinds of VM that found no room. The first is reserved for, once its charge is due.
    pub missed: Vec<Need<'a>>,
    pub has_reserved: bool,
    pub waits_for_quota: bool,
    /// The last spec that met no objection. Checking egress is too slow to repeat for a whole batch.
    cleared: Option<&'a Spec>,
    lanes: Vec<Lane<'a>>,
    heads: BinaryHeap<Reverse<(Rank, usize)>>,
}

impl<'a> Bidder<'a> {
    pub fn new(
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
            if let Some(single) = submit.single.as_ref().filter(|single| single.tenant == name)
                && !state.records.singles.contains_key(&submit.id)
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
    pub fn take_all(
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

    pub fn objection(&mut self, spec: &'a Spec, unix_ms: u64) -> Option<String> {
        if self.cleared.is_some_and(|cleared| std::ptr::eq(cleared, spec)) {
            return None;
        }
        let objection = self.tenant.objection(spec, unix_ms);
        self.cleared = objection.is_none().then_some(spec);
        objection
    }

    /// The job that goes first, and its lane, whose next is hidden until [`Self::show_head`].
    pub fn next_job(&mut self) -> Option<(Waiting<'a>, usize)> {
        let Reverse((_, lane)) = self.heads.pop().filter(|_| self.missed.len() < MAX_MISSES)?;
        Some((self.lanes[lane].next().expect("a head has a job"), lane))
    }

    pub fn show_head(&mut self, lane: usize) {
        self.heads.extend(self.lanes[lane].peek().map(|head| Reverse((head.rank, lane))));
    }

    pub fn share(&self, total: Resources) -> u64 {
        let charge = self
            .missed
            .first()
            .map_or(0, |need| fullness(need.spec.resources(), total).min(LARGEST_CHARGE));
        fullness(self.used, total).saturating_add(charge) / u64::from(self.tenant.weight.max(1))
    }
}
