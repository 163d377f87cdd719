//! Batches, and searches among their results, which are stored in the order in which they ended.

use mayfly_proto::id::task_of_batch;
use mayfly_proto::public::{BatchResultsRequest, TaskResult};
use mayfly_proto::unix_ms;
use serde_json::json;
use tokio::sync::mpsc;
use tonic::Status;

use super::tasks::MOST_EXAMINED;
use super::{Answer, Dashboard, PAGE, Parameters, rows};
use crate::auth::Caller;

/// In one call.
const RESULTS_SEARCHED: u32 = 100_000;
/// The CLI puts it before a name that is a number.
const NUMBER_MARK: char = '\u{1}';

pub struct Search {
    /// Each with its place.
    pub found: Vec<(u32, TaskResult)>,
    /// The place after the last that was looked at.
    pub next: u32,
}

/// What its caller called a batch's task.
pub fn name_of(task: &TaskResult) -> &str {
    let name = task.result.as_ref().map_or("", |result| &result.id);
    name.strip_prefix(NUMBER_MARK).filter(|rest| rest.parse::<f64>().is_ok()).unwrap_or(name)
}

impl Dashboard {
    pub(super) fn batches(&self, caller: &Caller, asked: &Parameters) -> Answer {
        let (start, state) = (asked.start::<usize>()?, self.gateway.scheduler.state());
        let newest = state.records.batches.values().rev().take(MOST_EXAMINED);
        let mut own = newest.filter(|batch| batch.tenant == caller.tenant).skip(start);
        let page = own.by_ref().take(PAGE).map(|batch| state.batch_view(batch, unix_ms()));
        let (page, next) = (Vec::from_iter(page), own.next().map(|_| start + PAGE));
        let partial = next.is_none() && state.records.batches.len() > MOST_EXAMINED;
        drop(state);
        let batches = Vec::from_iter(page.iter().map(rows::batch));
        Ok(json!({"batches": batches, "next": next, "partial": partial}))
    }

    pub(super) fn batch(&self, caller: &Caller, Parameters { id, .. }: &Parameters) -> Answer {
        let batch = self.gateway.batch(caller, id)?;
        let running = {
            let state = self.gateway.scheduler.state();
            let first = state.batch(&caller.tenant, id)?.running.keys().take(PAGE);
            Vec::from_iter(first.filter_map(|&index| state.sandbox_view(&task_of_batch(id, index))))
        };
        let running = Vec::from_iter(running.iter().map(rows::sandbox));
        Ok(json!({"batch": rows::batch(&batch), "running": running}))
    }

    pub(super) async fn results(&self, caller: &Caller, asked: &Parameters) -> Answer {
        let Parameters { id, outcome, name, .. } = asked;
        let matches = |task: &TaskResult| {
            let exit = task.result.as_ref().and_then(|result| result.exit.as_ref());
            (outcome.is_empty() || exit.is_some_and(|exit| exit.tally_name() == outcome))
                && name_of(task).contains(name)
        };
        let Search { found, next } = self.search(caller, id, asked.start()?, PAGE, matches).await?;
        let row = |(at, task): &(u32, TaskResult)| {
            let names =
                json!({"id": task_of_batch(id, task.index), "name": name_of(task), "at": at});
            rows::merged(names, task.result.as_ref().map(rows::brief_result).unwrap_or_default())
        };
        Ok(json!({"results": Vec::from_iter(found.iter().map(row)), "next": next, "page": PAGE}))
    }

    pub(super) async fn search(
        &self,
        caller: &Caller,
        batch: &str,
        start: u32,
        most: usize,
        matches: impl Fn(&TaskResult) -> bool,
    ) -> Result<Search, Status> {
        let request = BatchResultsRequest { id: batch.into(), cursor: start, follow: false };
        let (sender, mut pages) = mpsc::channel(1);
        let send = async move { self.gateway.send_results(caller, request, &sender).await };
        let receive = async move {
            let mut search = Search { found: Vec::new(), next: start };
            while let Some(page) = pages.recv().await {
                for task in page?.results {
                    if matches(&task) {
                        search.found.push((search.next, task));
                    }
                    search.next += 1;
                    if search.found.len() == most || search.next - start == RESULTS_SEARCHED {
                        return Ok(search);
                    }
                }
            }
            Ok(search)
        };
        tokio::select! {
            biased;
            Err(refusal) = send => Err(refusal),
            search = receive => search,
        }
    }
}
