//! Batches: taking in their tasks, and streaming their results.

use std::collections::BTreeSet;

use mayfly_proto::fleet::FileSpan;
use mayfly_proto::id::task_of_batch;
use mayfly_proto::limits::{
    BATCH_TASKS, Invalid, MAX_BATCH_SHAPES, MAX_TASK_ID_BYTES, MAX_TASKS_PER_REQUEST, require,
};
use mayfly_proto::public::{
    AddTasksRequest, AuditTask, Batch, BatchResultsRequest, BatchTask, CreateBatchRequest,
    ResultPage,
};
use mayfly_proto::unix_ms;
use mayfly_scheduler::format::command::Op;
use mayfly_scheduler::format::{self, AddTasks, Run, Stop};
use mayfly_scheduler::state::{Host, describe_queued};
use prost::Message;
use tokio::sync::mpsc;
use tokio::time::{Duration, timeout};
use tonic::{Code, Status};

use crate::auth::Caller;
use crate::singles::unpinned;
use crate::telemetry::Admission;
use crate::{Gateway, fingerprint};

/// A follower hears at least this often, so that it can show progress and notice a dead replica.
const PROGRESS_INTERVAL: Duration = Duration::from_millis(500);

pub type Pages = mpsc::Sender<Result<ResultPage, Status>>;

impl Gateway {
    pub fn batch(&self, caller: &Caller, id: &str) -> Result<Batch, Status> {
        let state = self.scheduler.state();
        Ok(state.batch_view(state.batch(&caller.tenant, id)?, unix_ms()))
    }

    pub fn list_batches(&self, caller: &Caller) -> Vec<Batch> {
        let state = self.scheduler.state();
        let own = state.records.batches.values().filter(|batch| batch.tenant == caller.tenant);
        own.map(|batch| state.batch_view(batch, unix_ms())).collect()
    }

    pub async fn create_batch(
        &self,
        caller: &Caller,
        request: CreateBatchRequest,
    ) -> Result<Batch, Status> {
        let CreateBatchRequest {
            idempotency_key,
            shapes,
            tasks,
            priority,
            content,
            attended,
            only_by_key,
        } = request;
        require((1..=MAX_BATCH_SHAPES).contains(&shapes.len()), || {
            format!("a batch has 1 to {MAX_BATCH_SHAPES} kinds of VM")
        })?;
        require(content.len() <= MAX_TASK_ID_BYTES, || {
            format!("a batch's digest has at most {MAX_TASK_ID_BYTES} bytes")
        })?;
        let mut batch = format::Batch {
            tenant: caller.tenant.clone(),
            tasks: BATCH_TASKS.resolve(tasks)?,
            content,
            ..Default::default()
        };
        let id = self.id_for('b', caller, &idempotency_key)?;
        for (shape, index) in shapes.into_iter().zip(0u32..) {
            let runnable = async {
                let shape = unpinned(shape)?;
                let runnable = self.scheduler.check_runnable(&caller.tenant, &shape, Host::Any);
                // A request that was admitted once is not refused when it is repeated.
                runnable
                    .await
                    .or_else(|refusal| self.batch(caller, &id).map(drop).or(Err(refusal)))?;
                Ok(shape)
            };
            batch.shapes.push(runnable.await.map_err(|mut refusal: Status| {
                refusal.metadata_mut().insert("shape", index.into());
                refusal
            })?);
        }
        batch.fingerprint = fingerprint(&batch);
        if only_by_key {
            batch.content.clear();
        }
        (batch.id, batch.priority, batch.attended) = (id, priority, attended);
        loop {
            for shape in &mut batch.shapes {
                self.scheduler.state().pin(&caller.tenant, shape);
            }
            match self.scheduler.propose(&caller.key, Op::CreateBatch(batch.clone())).await {
                Err(status) if status.code() == Code::Aborted => {}
                id => return self.batch(caller, &id?),
            }
        }
    }

    pub async fn add_tasks(
        &self,
        caller: &Caller,
        AddTasksRequest { id, first, tasks }: AddTasksRequest,
    ) -> Result<Batch, Status> {
        require(tasks.len() <= MAX_TASKS_PER_REQUEST, || {
            format!("a request adds at most {MAX_TASKS_PER_REQUEST} tasks")
        })?;
        let (admission, count) = (Admission::begin(), tasks.len());
        let (mut run, mut encoded, mut blobs) = (Run::default(), Vec::new(), BTreeSet::new());
        let (mut described, mut needs_current) = (Vec::with_capacity(tasks.len()), false);
        for (BatchTask { id, shape, command, inputs }, place) in tasks.into_iter().zip(0..) {
            require(id.len() <= MAX_TASK_ID_BYTES, || {
                format!("a task's id has at most {MAX_TASK_ID_BYTES} bytes")
            })?;
            let inputs = inputs.unwrap_or_default();
            let command = inputs
                .resolve(command.unwrap_or_default())
                .map_err(|cause| Invalid(format!("task {id:?}: {cause}")))?;
            blobs.extend(inputs.blobs().cloned());
            needs_current |= Host::for_command(&command) != Host::Any;
            run.ids += &id;
            run.id_ends.push(u32::try_from(run.ids.len()).expect("the limits above keep it small"));
            run.shapes.push(shape);
            let (index, running) =
                (first.checked_add(place), AuditTask::running(&command, Some(&inputs)));
            described.push((shape, AuditTask { index, name: id, ..running }));
            let task =
                BatchTask { command: Some(command), inputs: Some(inputs), ..BatchTask::default() };
            task.encode_length_delimited(&mut encoded).expect("a vector grows");
        }
        let add = AddTasks {
            batch: id.clone(),
            first,
            run: Some(run),
            tasks: encoded.into(),
            blobs: Vec::from_iter(blobs),
            queued: describe_queued(described),
            needs_current,
        };
        let ids = (first..=u32::MAX).take(count).map(|index| task_of_batch(&id, index));
        admission.commit(caller, ids, || self.change_batch(caller, &id, Op::AddTasks(add))).await
    }

    pub async fn cancel_batch(&self, caller: &Caller, id: &str) -> Result<Batch, Status> {
        self.change_batch(
            caller,
            id,
            Op::CancelBatch(Stop { id: id.into(), reason: "the batch was cancelled".into() }),
        )
        .await
    }

    pub async fn change_batch(&self, caller: &Caller, id: &str, op: Op) -> Result<Batch, Status> {
        self.scheduler.check(|state| state.batch(&caller.tenant, id).map(drop)).await?;
        self.scheduler.propose(&caller.key, op).await?;
        self.batch(caller, id)
    }

    /// Sends at least one page, so that the caller always learns the batch's state.
    pub async fn send_results(
        &self,
        caller: &Caller,
        request: BatchResultsRequest,
        pages: &Pages,
    ) -> Result<(), Status> {
        let BatchResultsRequest { id, cursor, follow } = request;
        let mut watch = self.scheduler.watch(&id);
        let (mut passed, mut start) = {
            let state = self.scheduler.state();
            let batch = state.batch(&caller.tenant, &id)?;
            if cursor > batch.done {
                return Err(Status::out_of_range(format!(
                    "the batch has {} results, and the cursor is {cursor}",
                    batch.done
                )));
            }
            batch
                .marks
                .range(..=cursor)
                .next_back()
                .map_or((0, 0), |(&count, &offset)| (count as usize, offset))
        };
        let mut last_offset = None;
        // Room comes first, so that nothing is read for a caller who has stalled.
        while let Ok(room) = pages.reserve().await {
            self.still_allowed(caller)?;
            let (batch, file, end, is_finished) = {
                let state = self.scheduler.state();
                let batch = state.batch(&caller.tenant, &id)?;
                (
                    state.batch_view(batch, unix_ms()),
                    batch.results_file,
                    state.file_length(batch.results_file),
                    batch.is_finished(),
                )
            };
            let end = if follow { end } else { *last_offset.get_or_insert(end) };
            let mut results = Vec::new();
            if start < end {
                (results, start) = self.scheduler.results(FileSpan { file, start, end }).await?;
                let known = (cursor as usize).saturating_sub(passed).min(results.len());
                passed += results.len();
                results.drain(..known);
            }
            room.send(Ok(ResultPage { results, batch: Some(batch) }));
            if start == end && (is_finished || !follow) {
                break;
            }
            if start == end {
                timeout(PROGRESS_INTERVAL, watch.changed()).await.unwrap_or(Ok(()))?;
            }
        }
        Ok(())
    }
}
