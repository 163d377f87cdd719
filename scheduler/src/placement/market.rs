//! The free room on workers during one round of placement. A worker with a warm VM is best, then one
//! that has the snapshot, then the least loaded. A saved VM goes back to its worker if it can.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};

use mayfly_proto::types::{Pool, Resources, Spec, WorkerInfo};

use crate::state::{Host, State};

/// A worker that can be given work now.
pub struct Offer<'a> {
    pub number: u32,
    pub info: &'a WorkerInfo,
    pub room: Resources,
    pub pools: &'a mut [Pool],
}

/// What a job asks of its worker.
#[derive(Clone, Copy, Eq, Hash, PartialEq)]
pub struct Need<'a> {
    pub spec: &'a Spec,
    pub host: Host<'a>,
}

/// The larger of the CPU and memory fractions, in parts of 2^32.
pub fn fullness(used: Resources, of: Resources) -> u64 {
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

/// No offer that comes later scores more.
fn is_unbeatable((readiness, Reverse(load), _): Score) -> bool {
    readiness == Readiness::Warm && load == 0
}

pub struct Market<'a> {
    state: &'a State,
    offers: Offers<'a>,
    /// How many jobs in a row one worker is given. A long queue fills every worker anyway, and
    /// then filling each in one message is cheaper.
    run_length: u64,
    shortlists: HashMap<(Need<'a>, bool), Shortlist>,
}

/// Gathered only as far as they are needed, so that a few jobs cost no look at a whole fleet.
struct Offers<'a> {
    seen: Vec<Offer<'a>>,
    unseen: Box<dyn Iterator<Item = Offer<'a>> + 'a>,
}

#[derive(Default)]
struct Shortlist {
    ranked: BinaryHeap<Score>,
    /// How many offers have been considered for it.
    considered: usize,
    /// The offer that is being filled, and how many it has been given.
    current: Option<(usize, u64)>,
}

impl<'a> Offers<'a> {
    fn get(&mut self, place: usize) -> Option<&mut Offer<'a>> {
        if place == self.seen.len() {
            self.seen.push(self.unseen.next()?);
        }
        self.seen.get_mut(place)
    }

    fn all(&mut self) -> &mut [Offer<'a>] {
        self.seen.extend(&mut self.unseen);
        &mut self.seen
    }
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
    pub fn new(
        state: &'a State,
        offers: impl Iterator<Item = Offer<'a>> + 'a,
        backlog: u64,
    ) -> Self {
        let mut unseen = Box::new(offers.fuse());
        // With more offers than these, a run is one job long.
        let enough = usize::try_from(backlog / 2 + 1).unwrap_or(usize::MAX);
        let seen = Vec::from_iter(unseen.by_ref().take(enough));
        let run_length = backlog / seen.len().max(1) as u64;
        Self { state, offers: Offers { seen, unseen }, run_length, shortlists: HashMap::new() }
    }

    pub fn total(&mut self) -> Resources {
        let mut total = Resources::default();
        self.offers.all().iter().for_each(|offer| total += offer.capacity());
        total
    }

    /// Room on the worker of this name, or on none.
    pub fn take_on(
        &mut self,
        name: &str,
        Need { spec, host }: Need,
        share: Resources,
        may_emulate: bool,
    ) -> Option<u32> {
        let number =
            *self.state.index.worker_numbers.get(Some(name).filter(|name| !name.is_empty())?)?;
        let offer = self.offers.all().iter_mut().find(|offer| offer.number == number)?;
        (share.fits_in(offer.room)
            && self.state.records.may_start(offer.info, spec, host, may_emulate))
        .then(|| {
            offer.room -= share;
            number
        })
    }

    /// `is_ready` is asked only once there is room, since it may be costly.
    pub fn take(
        &mut self,
        need @ Need { spec, host }: Need<'a>,
        may_emulate: bool,
        favourite: &str,
        is_ready: impl FnOnce() -> bool,
    ) -> Option<u32> {
        if let Some(number) = self.take_on(favourite, need, spec.resources(), may_emulate) {
            return Some(number);
        }
        let (offers, records) = (&mut self.offers, &self.state.records);
        let shortlist = self.shortlists.entry((need, may_emulate)).or_default();
        let suits = |info: &WorkerInfo| records.may_start(info, spec, host, may_emulate);
        let goes_on = |&(place, given): &(usize, u64)| {
            let offer = &mut offers.seen[place];
            spec.resources().fits_in(offer.room)
                && (given < self.run_length || offer.is_ideal_for(spec))
        };
        let chosen = shortlist
            .current
            .filter(goes_on)
            .or_else(|| Some((shortlist.best(offers, spec, suits)?, 0)));
        let (place, given) = chosen.filter(|_| is_ready())?;
        shortlist.current = Some((place, given + 1));
        let offer = &mut offers.seen[place];
        offer.room -= spec.resources();
        if let Some(pool) = offer.pool(spec).filter(|_| !matches!(host, Host::Like { .. })) {
            pool.ready = pool.ready.saturating_sub(1);
        }
        Some(offer.number)
    }

    /// Keeps smaller jobs off one worker until a large one fits there, or it would wait for ever.
    pub fn reserve_for(&mut self, Need { spec, host }: Need, may_emulate: bool) {
        let will_fit = |offer: &&mut Offer| {
            let lasting = self.state.index.loads[offer.number as usize].used_by_sandboxes;
            spec.resources().fits_in(offer.capacity().less(lasting))
                && self.state.records.may_start(offer.info, spec, host, may_emulate)
        };
        let shortfall =
            |offer: &&mut Offer| fullness(spec.resources().less(offer.room), spec.resources());
        if let Some(nearest) = self.offers.all().iter_mut().filter(will_fit).min_by_key(shortfall) {
            nearest.room = Resources::default();
        }
    }
}

impl Shortlist {
    fn best(
        &mut self,
        offers: &mut Offers,
        spec: &Spec,
        suits: impl Fn(&WorkerInfo) -> bool,
    ) -> Option<usize> {
        let mut best = self.top(&mut offers.seen, spec);
        while !best.is_some_and(is_unbeatable)
            && let Some(offer) = offers.get(self.considered)
        {
            let score = offer.score(spec, self.considered).filter(|_| suits(offer.info));
            self.ranked.extend(score);
            self.considered += 1;
            best = best.max(score);
        }
        best.map(|(.., Reverse(place))| place)
    }

    /// Scores go stale as offers fill, so the top one is checked before it is believed.
    fn top(&mut self, offers: &mut [Offer], spec: &Spec) -> Option<Score> {
        loop {
            let top @ (.., Reverse(place)) = *self.ranked.peek()?;
            match offers[place].score(spec, place) {
                Some(score) if score == top => return Some(top),
                score => {
                    self.ranked.pop();
                    self.ranked.extend(score);
                }
            }
        }
    }
}
