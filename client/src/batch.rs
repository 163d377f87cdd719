//! Batches: making them, and handing over their tasks.

use std::collections::VecDeque;

use mayfly_proto::limits::MAX_TASKS_PER_REQUEST;
use mayfly_proto::public::{AddTasksRequest, Batch, BatchRequest, BatchTask, CreateBatchRequest};
use mayfly_proto::types::Empty;
use prost::Message;

use crate::calls::fill_key;
use crate::{Client, Code, Error, Results, Work};

/// A request is one log entry, and small ones wait behind it.
const REQUEST_BYTES: usize = 1 << 20;

impl Client {
    /// If a shape is refused, [`Error::Refused`] has its index.
    /// Its blobs go through [`Self::near`].
    pub async fn create_batch(&self, request: CreateBatchRequest) -> Result<Batch, Error> {
        self.continue_batch(request, "").await
    }

    /// The same, but it is not made anew while `last_region`, which may have it, can't be asked.
    pub async fn continue_batch(
        &self,
        mut request: CreateBatchRequest,
        last_region: &str,
    ) -> Result<Batch, Error> {
        let has_lasting_key = fill_key(&mut request.idempotency_key);
        let (request, work) = (&request, Work::of_batch(&request, last_region));
        let create = |client: Self| async move {
            client.retry(|mut rpc| async move { rpc.create_batch(request.clone()).await }).await
        };
        self.admit(&Work { has_lasting_key, ..work }, &request.idempotency_key, create).await
    }

    /// Sends those of the batch's tasks that it lacks, and stops early if it is cancelled.
    pub async fn upload_batch(
        &self,
        batch: &Batch,
        tasks: impl Iterator<Item = BatchTask>,
    ) -> Result<Batch, Error> {
        self.upload_part(batch, 0, tasks).await
    }

    /// The same for the tasks from index `first`, which must not be past `batch.received`.
    pub async fn upload_part(
        &self,
        batch: &Batch,
        first: u32,
        tasks: impl Iterator<Item = BatchTask>,
    ) -> Result<Batch, Error> {
        let (mut batch, mut tasks) = (batch.clone(), (first..).zip(tasks).fuse());
        let mut unsent = VecDeque::new();
        while !batch.cancelled && batch.received < batch.tasks {
            // Another client may be sending the same batch, so `received` can land anywhere ahead.
            let is_lacking = |(index, _): &(u32, BatchTask)| *index >= batch.received;
            unsent.retain(is_lacking);
            let mut bytes: usize = unsent.iter().map(|(_, task)| task.encoded_len()).sum();
            while unsent.len() < MAX_TASKS_PER_REQUEST
                && bytes <= REQUEST_BYTES
                && let Some(next) = tasks.find(is_lacking)
            {
                bytes += next.1.encoded_len();
                unsent.push_back(next);
            }
            let Some(&(first, _)) = unsent.front() else { break };
            let count = (unsent.len() - usize::from(bytes > REQUEST_BYTES)).max(1);
            let request = || AddTasksRequest {
                id: batch.id.clone(),
                first,
                tasks: unsent.iter().take(count).map(|(_, task)| task.clone()).collect(),
            };
            let request = &request;
            batch = self.retry(|mut rpc| async move { rpc.add_tasks(request()).await }).await?;
            if batch.received <= first && !batch.cancelled {
                return Err(Error::Protocol("it took none of the tasks that were sent".into()));
            }
        }
        Ok(batch)
    }

    /// The results after the first `cursor`: those there now or, with `follow`, up to the last.
    pub fn batch_results(&self, id: &str, cursor: u32, follow: bool) -> Results {
        Results::new(self, id, cursor, follow)
    }

    pub async fn get_batch(&self, id: &str) -> Result<Batch, Error> {
        self.retry(|mut rpc| async move { rpc.get_batch(named(id)).await }).await
    }

    pub async fn list_batches(&self) -> Result<Vec<Batch>, Error> {
        Ok(self.retry(|mut rpc| async move { rpc.list_batches(Empty {}).await }).await?.batches)
    }

    pub async fn cancel_batch(&self, id: &str) -> Result<Batch, Error> {
        self.retry(|mut rpc| async move { rpc.cancel_batch(named(id)).await }).await
    }

    pub async fn delete_batch(&self, id: &str) -> Result<(), Error> {
        // The fleet refuses an unknown batch, which is also what a try whose answer was lost leaves.
        self.get_batch(id).await?;
        match self.retry(|mut rpc| async move { rpc.delete_batch(named(id)).await }).await {
            Ok(_) | Err(Error::Refused { code: Code::NotFound, .. }) => Ok(()),
            Err(error) => Err(error),
        }
    }

    /// Says that all the results have arrived, so that the same content next makes a new batch.
    pub async fn close_batch(&self, id: &str) -> Result<Batch, Error> {
        self.retry(|mut rpc| async move { rpc.close_batch(named(id)).await }).await
    }
}

impl<'a> Work<'a> {
    pub fn of_batch(request: &'a CreateBatchRequest, last_region: &'a str) -> Self {
        Self {
            shapes: &request.shapes,
            tasks: request.tasks,
            has_lasting_key: !request.idempotency_key.is_empty(),
            content: if request.only_by_key { "" } else { &request.content },
            last_region,
        }
    }
}

fn named(id: &str) -> BatchRequest {
    BatchRequest { id: id.into() }
}
