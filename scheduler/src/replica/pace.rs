//! The leader's side of a rollout: it keeps the time, and says who is there.
//!
//! The time is counted in this leader's ticks, so a new leader gives each worker its full time, and
//! one that was stalled blames nobody.

use std::collections::BTreeMap;

use super::TICK_US;
use super::post::Post;
use crate::format::Advance;
use crate::state::State;

/// In ticks. A look takes in the whole fleet, so there is not one for each entry.
const INTERVAL: u64 = 8;

#[derive(Default)]
pub(super) struct Pace {
    looked_at: u64,
    /// By serial: the ticks that a stage has had.
    spent: BTreeMap<u64, u64>,
}

impl Pace {
    /// What to log, if anything.
    pub fn look(
        &mut self,
        state: &State,
        posts: &[Post],
        tick: u64,
        now_us: u64,
    ) -> Option<Advance> {
        let rollout = state.records.rollout_under_way()?;
        let elapsed = Some(tick - self.looked_at).filter(|&elapsed| elapsed >= INTERVAL)?;
        self.looked_at = tick;
        let is_present = |number: u32| {
            let session = posts.get(number as usize).and_then(|post| post.session.as_ref());
            session.is_some_and(|open| open.greeting.is_none())
        };
        let (earlier, mut overdue) = (std::mem::take(&mut self.spent), Vec::new());
        for (step, allowed_ms) in rollout.deadlines() {
            // A guest kernel is not to blame for a worker that is away.
            let counts = rollout.part().needs_drain() || is_present(step.worker);
            let spent =
                earlier.get(&step.serial).map_or(0, |spent| spent + elapsed * u64::from(counts));
            self.spent.insert(step.serial, spent);
            overdue.extend((counts && spent * TICK_US / 1000 >= allowed_ms).then_some(step.serial));
        }
        let absent = (state.records.workers.iter())
            .filter(|&(&number, worker)| !worker.lost && !is_present(number))
            .map(|(&number, _)| number);
        let advance = Advance { absent: absent.collect(), overdue };
        state.would_advance(&advance, now_us).then_some(advance)
    }
}

#[cfg(test)]
mod tests {
    use mayfly_proto::public::{RolloutPlan, rollout, rollout_step};
    use mayfly_proto::types::Part;
    use tokio::sync::mpsc;

    use super::super::post::Session;
    use super::*;
    use crate::format::{Rollout, Step, Worker};

    /// Its one worker has 40 ticks to answer in.
    fn upgrading(part: Part) -> State {
        let plan = RolloutPlan { part: part.into(), upgrade_ms: Some(1000), ..Default::default() };
        let step =
            Step { state: rollout_step::State::Upgrading.into(), worker: 1, ..Step::default() };
        let mut state = State::default();
        state.records.workers.insert(1, Worker::default());
        state.records.rollouts.push(Rollout {
            plan: Some(plan),
            state: rollout::State::Paused.into(),
            steps: vec![step],
            ..Rollout::default()
        });
        state
    }

    /// The first of a new leader's ticks at which it logs anything.
    fn first_entry(state: &State, connects_at: u64) -> Option<u64> {
        let (mut pace, mut posts) = (Pace::default(), [Post::default(), Post::default()]);
        (0..1000).find(|&tick| {
            posts[1].session =
                (tick >= connects_at).then(|| Session::new(1, mpsc::channel(1).0, None));
            pace.look(state, &posts, tick, u64::MAX).is_some()
        })
    }

    #[test]
    fn a_new_leader_gives_the_full_time_and_for_a_guest_kernel_only_a_session_uses_it_up() {
        let [host, guest] = [Part::HostKernel, Part::GuestKernel].map(upgrading);
        assert_eq!([0, 1000].map(|at| first_entry(&host, at)), [Some(INTERVAL + 40); 2]);
        let seen = [0, 401, 1000].map(|at| first_entry(&guest, at));
        assert_eq!(seen, [Some(INTERVAL + 40), Some(440), None]);
    }
}
