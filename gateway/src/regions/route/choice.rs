//! Choosing a region for new work, from what has already been heard of each.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use mayfly_proto::limits::{MAX_BATCH_SHAPES, require};
use mayfly_proto::public::{ChoiceRequest, Wish};
use mayfly_proto::types::Spec;
use mayfly_proto::unix_ms;
use mayfly_scheduler::state::{Prospect, State};
use parking_lot::Mutex;
use tonic::Status;
use tonic::metadata::MetadataMap;

use super::forward::unsent;
use super::{allowed, outside_residency, require_member};
use crate::Gateway;
use crate::auth::Caller;
use crate::regions::Presence;
use crate::singles::unpinned;

/// A burst shares one reading, since making one takes a look at every worker.
const READING_LIFE: Duration = Duration::from_millis(20);
/// How long work that was sent to a region takes to show in its readings: this one's, and another's.
const OWN_LAG: Duration = Duration::from_millis(250);
const OTHER_LAG: Duration = Duration::from_secs(1);

/// Room that this gateway has given away, and that readings may still show as free.
#[derive(Default)]
pub struct Promises {
    given: Mutex<HashMap<String, Given>>,
    readings: Mutex<HashMap<String, (Instant, Arc<Presence>)>>,
}

#[derive(Default)]
struct Given {
    /// Each number of VMs, with when it lapses.
    each: VecDeque<(Instant, u64)>,
    total: u64,
}

/// The best first.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
enum Standing {
    HasRoom,
    Full,
    Unmanned,
    /// It will refuse the work, and say why.
    Unfit,
    Leaderless,
    Unreachable,
}

struct Candidate {
    region: String,
    /// `Full` until `room` has been weighed.
    standing: Standing,
    room: u64,
    lag: Duration,
}

impl Promises {
    /// The first of the best.
    fn pick(&self, mut candidates: Vec<Candidate>, vms: u64, now: Instant) -> Option<Candidate> {
        let mut given = self.given.lock();
        for Candidate { region, standing, room, .. } in &mut candidates {
            let Given { each, total } = given.entry(region.clone()).or_default();
            while let Some(&(_, lapsed)) = each.front().filter(|(until, _)| *until <= now) {
                *total -= lapsed;
                each.pop_front();
            }
            if *room > *total {
                *standing = Standing::HasRoom;
            }
        }
        let best = candidates.into_iter().min_by_key(|candidate| candidate.standing)?;
        if best.standing == Standing::HasRoom {
            let Given { each, total } = given.entry(best.region.clone()).or_default();
            each.push_back((now + best.lag, vms));
            *total += vms;
        }
        Some(best)
    }
}

/// The regions that a wish allows for a tenant: those that it asks for, and those that it may spill to.
fn eligible(
    state: &State,
    tenant: &str,
    wish: &Wish,
    has_lasting_key: bool,
) -> Result<(Vec<String>, Vec<String>), Status> {
    wish.check()?;
    wish.regions.iter().try_for_each(|region| require_member(state, region))?;
    let mut asked = wish.regions.clone();
    if asked.is_empty() && !has_lasting_key {
        asked.push(state.region().into());
    }
    let mut others = allowed(state, tenant);
    asked.retain(|region| others.contains(region));
    let takes_others = wish.spill || asked.is_empty() && wish.regions.is_empty();
    others.retain(|region| takes_others && !asked.contains(region));
    if asked.is_empty() && others.is_empty() {
        return Err(outside_residency(state, tenant));
    }
    Ok((asked, others))
}

impl Gateway {
    /// `metadata` holds the caller's key, for asking other regions about a batch.
    pub async fn choose_region(
        &self,
        caller: &Caller,
        metadata: &MetadataMap,
        mut request: ChoiceRequest,
    ) -> Result<String, Status> {
        if request.only_find {
            return self.find_batch_here(caller, &request.content).await;
        }
        require(request.shapes.len() <= MAX_BATCH_SHAPES, || {
            format!("work has at most {MAX_BATCH_SHAPES} kinds of VM")
        })?;
        let wish = request.wish.take().unwrap_or_default();
        let (mut regions, mut others) =
            eligible(&self.scheduler.state(), &caller.tenant, &wish, request.lasting_key)?;
        if let Some(region) = self.find_earlier(caller, metadata, &wish, &request).await? {
            return Ok(region);
        }
        if wish.spill && !request.lasting_key {
            others.sort_by_key(|region| self.reading(region).round_trip);
        }
        regions.append(&mut others);
        if request.lasting_key {
            regions.truncate(1);
        }
        if regions == [self.scheduler.state().region()] {
            return Ok(regions.remove(0));
        }
        // The chosen region says what is wrong with a spec.
        let mut shapes = Vec::from_iter(request.shapes.into_iter().flat_map(unpinned));
        if shapes.is_empty() {
            shapes.push(Spec::default().resolved()?);
        }
        let judge = |region: &String| self.judge(region, &caller.tenant, &shapes, &wish);
        let candidates = regions.iter().map(judge).collect();
        match self.regions.promises.pick(candidates, request.tasks.max(1).into(), Instant::now()) {
            Some(best) if best.standing != Standing::Unreachable => Ok(best.region),
            _ => Err(self.none_reachable(&regions, request.lasting_key)),
        }
    }

    fn reading(&self, region: &str) -> Arc<Presence> {
        let kept = self.regions.promises.readings.lock().get(region).cloned();
        if let Some((_, reading)) = kept.filter(|(at, _)| at.elapsed() < READING_LIFE) {
            return reading;
        }
        let reading = Arc::new(self.regions.presence(region));
        self.regions
            .promises
            .readings
            .lock()
            .insert(region.into(), (Instant::now(), Arc::clone(&reading)));
        reading
    }

    fn judge(&self, region: &str, tenant: &str, shapes: &[Spec], wish: &Wish) -> Candidate {
        let Presence { reachable, load, round_trip, .. } = &*self.reading(region);
        let state = self.scheduler.state();
        let (standing, room) = match state.prospect(load, tenant, shapes, unix_ms()) {
            _ if !reachable => (Standing::Unreachable, 0),
            _ if !load.has_leader => (Standing::Leaderless, 0),
            Prospect::Unfit => (Standing::Unfit, 0),
            Prospect::Unmanned => (Standing::Unmanned, 0),
            // Work that did not ask to spill stays with its blobs, however full that region is.
            Prospect::Room(room) => {
                (Standing::Full, if wish.has_alternatives() { room } else { 0 })
            }
        };
        let lag = if region == state.region() { OWN_LAG } else { OTHER_LAG + *round_trip };
        Candidate { region: region.into(), standing, room, lag }
    }

    fn none_reachable(&self, regions: &[String], has_lasting_key: bool) -> Status {
        let trouble = |region: &String| {
            format!("the region {region} can't be reached: {}", self.reading(region).trouble)
        };
        let mut message = Vec::from_iter(regions.iter().map(trouble)).join("; ");
        if has_lasting_key {
            message += "; it may have seen this idempotency key, so no other is tried; if it has not, name another with --region";
        }
        unsent(Status::unavailable(message))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pick(promises: &Promises, regions: &[(&str, Standing, u64)], now: Instant) -> String {
        let candidate = |&(region, standing, room): &(&str, _, _)| Candidate {
            region: region.into(),
            standing,
            room,
            lag: OTHER_LAG,
        };
        promises.pick(regions.iter().map(candidate).collect(), 1, now).unwrap().region
    }

    #[test]
    fn a_burst_fills_each_region_in_turn_and_then_queues_in_the_first_that_is_up() {
        let regions =
            [("a", Standing::Unreachable, 0), ("b", Standing::Full, 2), ("c", Standing::Full, 3)];
        let (promises, now) = (Promises::default(), Instant::now());
        assert_eq!(String::from_iter((0..7).map(|_| pick(&promises, &regions, now))), "bbcccbb");
        let later = now + OTHER_LAG;
        assert_eq!(String::from_iter((0..3).map(|_| pick(&promises, &regions, later))), "bbc");
    }

    #[test]
    fn a_full_region_goes_before_one_that_could_not_run_the_work() {
        let regions = [
            ("a", Standing::Leaderless, 0),
            ("b", Standing::Unfit, 0),
            ("c", Standing::Unmanned, 0),
            ("d", Standing::Full, 0),
        ];
        for count in 1..=regions.len() {
            let best = pick(&Promises::default(), &regions[..count], Instant::now());
            assert_eq!(best, regions[count - 1].0);
        }
    }
}
