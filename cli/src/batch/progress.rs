//! How far a batch is: live on stderr, or as a row of a listing.

use std::collections::BTreeMap;
use std::io::{self, IsTerminal};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use mayfly_proto::public::Batch;
use serde::Serialize;

use crate::listing::Row;
use crate::terminal;
use crate::units::{show_duration, show_time};

/// Between lines, where stderr is not a terminal.
const LOG_INTERVAL: Duration = Duration::from_secs(10);

pub struct Progress {
    bar: ProgressBar,
    logged: Instant,
    /// The rate counts from here, since a batch that is continued may have stood still for long.
    first: Option<Batch>,
}

impl Progress {
    pub fn new() -> Self {
        let style = ProgressStyle::with_template("{wide_msg}").expect("a valid template");
        let bar = ProgressBar::no_length().with_style(style).with_finish(ProgressFinish::AndClear);
        Self { bar, logged: Instant::now(), first: None }
    }

    /// The bar, if stdout would write over it.
    pub fn in_the_way(&self) -> Option<ProgressBar> {
        io::stdout().is_terminal().then(|| self.bar.clone())
    }

    pub fn update(&mut self, batch: &Batch) {
        let (rate, left_ms) = pace(self.first.get_or_insert_with(|| batch.clone()), batch);
        let left = left_ms.map(|ms| format!(", {} left", show_duration(ms))).unwrap_or_default();
        let Batch { done, tasks, running, outcomes, .. } = batch;
        let line = format!(
            "{done}/{tasks} ended, {running} running, {rate:.1}/s{left}; {}",
            tally(outcomes)
        );
        let line = line.trim_end_matches("; ");
        let line = &if batch.stuck.is_empty() {
            line.into()
        } else {
            format!("stuck, since {}; {line}", batch.stuck)
        };
        if !self.bar.is_hidden() {
            self.bar.set_message(terminal::escape(line));
        } else if self.logged.elapsed() >= LOG_INTERVAL {
            self.logged = Instant::now();
            terminal::complain(line);
        }
    }

    pub fn finish(self, batch: &Batch) {
        self.bar.finish_and_clear();
        let (rate, _) = pace(&Batch::default(), batch);
        let (took, tally) = (show_duration(batch.elapsed_ms), tally(&batch.outcomes));
        terminal::complain(format_args!(
            "{} tasks ended in {took}, {rate:.1}/s; {tally}",
            batch.done
        ));
    }
}

/// Tasks a second, and the milliseconds left if that can be told.
fn pace(earlier: &Batch, now: &Batch) -> (f64, Option<u64>) {
    let done = now.done.saturating_sub(earlier.done);
    let ms = now.elapsed_ms.saturating_sub(earlier.elapsed_ms).max(1);
    let to_do = u64::from(now.tasks.saturating_sub(now.done));
    (f64::from(done) * 1000.0 / ms as f64, to_do.saturating_mul(ms).checked_div(done.into()))
}

fn tally(outcomes: &BTreeMap<String, u32>) -> String {
    outcomes.iter().map(|(name, count)| format!("{count} {name}")).collect::<Vec<_>>().join(", ")
}

#[derive(Serialize)]
pub struct BatchRow {
    id: String,
    state: &'static str,
    stuck_because: Option<String>,
    tasks: u32,
    received: u32,
    running: u32,
    done: u32,
    outcomes: BTreeMap<String, u32>,
    priority: i32,
    created: String,
    elapsed_ms: u64,
    per_second: f64,
    left_ms: Option<u64>,
}

impl From<Batch> for BatchRow {
    fn from(batch: Batch) -> Self {
        let (per_second, left_ms) = pace(&Batch::default(), &batch);
        let state = batch.state_name();
        let stuck_because = Some(batch.stuck.clone()).filter(|reason| !reason.is_empty());
        let created = show_time(batch.created_unix_ms);
        let Batch { id, tasks, received, running, done, outcomes, priority, elapsed_ms, .. } =
            batch;
        Self {
            id,
            state,
            stuck_because,
            tasks,
            received,
            running,
            done,
            outcomes,
            priority,
            created,
            elapsed_ms,
            per_second,
            left_ms,
        }
    }
}

impl Row for BatchRow {
    const HEADINGS: &[&str] =
        &["ID", "STATE", "ENDED", "RUNNING", "RATE", "LEFT", "CREATED", "OUTCOMES"];

    fn cells(&self) -> Vec<String> {
        vec![
            self.id.clone(),
            self.state.into(),
            format!("{}/{}", self.done, self.tasks),
            self.running.to_string(),
            format!("{:.1}/s", self.per_second),
            self.left_ms.filter(|&ms| ms > 0).map(show_duration).unwrap_or_default(),
            self.created.clone(),
            tally(&self.outcomes),
        ]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pace_leaves_out_what_came_before_the_first_look() {
        let at = |done, elapsed_ms| Batch { tasks: 100, done, elapsed_ms, ..Batch::default() };
        assert_eq!(pace(&at(10, 60_000), &at(40, 63_000)), (10.0, Some(6000)));
        assert_eq!(pace(&at(10, 60_000), &at(10, 63_000)), (0.0, None));
    }
}
