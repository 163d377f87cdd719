//! Batches. Their tasks and results are in the archive, so a waiting task costs only its id.

use mayfly_proto::public::TaskResult;
use mayfly_proto::types::{Exit, Outcome, Outputs, RunResult, Spec};
use prost::Message;
use tonic::Status;

use super::singles::reused_key;
use super::{Effects, JobId, Reply, State};
use crate::format::{AddTasks, Batch, Run, Try};

/// Cancelling a million tasks in one entry would stall every replica past an election.
const CANCELLED_PER_ENTRY: u32 = 8192;
const FRAME_BYTES: usize = 512 << 10;
const MAX_ID_BYTES: usize = 256 << 20;
/// What a run counts as beside its ids, which also bounds how many there are to add up.
const RUN_BYTES: usize = 4096;
const MAX_UNFINISHED_BATCHES: usize = 1024;

impl Batch {
    /// Whether a request with the same content continues it.
    pub fn is_open(&self) -> bool {
        !self.closed && self.cancel.is_none() && (self.attended || !self.is_finished())
    }

    pub fn is_finished(&self) -> bool {
        self.done == self.received && (self.received == self.tasks || self.cancel.is_some())
    }

    pub(crate) fn waiting(&self) -> u32 {
        self.received - self.next
            + u32::try_from(self.retries.len()).expect("a batch counts in u32")
    }

    /// The tasks that wait, in the order in which they are to start.
    pub(crate) fn queue(&self) -> impl Iterator<Item = u32> {
        self.retries.keys().copied().chain(self.next..self.received)
    }

    /// An unfinished task's run, and its place in it.
    pub(crate) fn run(&self, index: u32) -> (usize, &Run) {
        let (first, run) =
            self.runs.range(..=index).next_back().expect("an unfinished task has a run");
        ((index - first) as usize, run)
    }

    pub(crate) fn spec(&self, index: u32) -> &Spec {
        let (place, run) = self.run(index);
        &self.shapes[run.shapes[place] as usize]
    }

    /// Returns the id that the caller gave the task.
    fn retire(&mut self, index: u32) -> String {
        let (&first, run) =
            self.runs.range_mut(..=index).next_back().expect("an unfinished task has a run");
        let place = (index - first) as usize;
        let start = place.checked_sub(1).map_or(0, |before| run.id_ends[before]);
        let id = run.ids[start as usize..run.id_ends[place] as usize].to_owned();
        run.unfinished -= 1;
        if run.unfinished == 0 {
            self.runs.remove(&first);
        }
        id
    }

    fn take_from_queue(&mut self, index: u32) -> Try {
        self.retries.remove(&index).unwrap_or_else(|| {
            self.next += 1;
            Try::default()
        })
    }
}

impl State {
    fn batch_mut(&mut self, number: u64) -> &mut Batch {
        self.records.batches.get_mut(&number).expect("the index lists only batches that exist")
    }

    pub(super) fn create_batch(&mut self, mut batch: Batch, key: String) -> Reply {
        if let Some(known) =
            self.index.batch_numbers.get(&batch.id).map(|number| &self.records.batches[number])
        {
            return if known.fingerprint == batch.fingerprint {
                Ok(batch.id)
            } else {
                Err(reused_key())
            };
        }
        batch.shapes.iter().try_for_each(|spec| self.check_pin(&batch.tenant, spec))?;
        let continues = |open: &&mut Batch| {
            open.is_open()
                && (&open.tenant, &open.content, open.fingerprint)
                    == (&batch.tenant, &batch.content, batch.fingerprint)
                && open.shapes == batch.shapes
        };
        if !batch.content.is_empty()
            && let Some(open) = self.records.batches.values_mut().find(continues)
        {
            open.attended |= batch.attended;
            return Ok(open.id.clone());
        }
        self.check_residency(&batch.tenant)?;
        self.admit(&batch.tenant, batch.tasks)?;
        if self.index.accounts[&batch.tenant].unfinished_batches.len() >= MAX_UNFINISHED_BATCHES {
            let refusal =
                format!("a tenant has at most {MAX_UNFINISHED_BATCHES} unfinished batches");
            return Err(Status::resource_exhausted(refusal));
        }
        batch.shapes.iter().for_each(|spec| self.records.track_agent(&batch.tenant, &key, spec));
        batch.shapes.iter().for_each(|spec| self.hold_manifest(&spec.template_digest));
        batch.key = self.key_to_keep(key);
        let (number, id) = (self.next_number(), batch.id.clone());
        (batch.tasks_file, batch.results_file) = (
            self.create_file(&batch.tenant, batch.encoded_len()),
            self.create_file(&batch.tenant, 0),
        );
        (batch.created, batch.active_us) = (self.records.time, self.time().uptime_us);
        self.index.account(&batch.tenant).unfinished_batches.insert(number);
        self.index.batch_numbers.insert(id.clone(), number);
        self.records.batches.insert(number, batch);
        Ok(id)
    }

    pub(super) fn add_tasks(
        &mut self,
        add: AddTasks,
        key: &str,
        effects: &mut Effects,
    ) -> Result<(), Status> {
        let number = *self
            .index
            .batch_numbers
            .get(&add.batch)
            .ok_or(Status::not_found("the batch has expired"))?;
        let (batch, mut run) = (&self.records.batches[&number], add.run.unwrap_or_default());
        let count = u32::try_from(run.shapes.len()).unwrap_or(u32::MAX);
        if batch.cancel.is_some() || add.first < batch.received || count == 0 {
            return Ok(());
        }
        if add.first > batch.received || count > batch.tasks - batch.received {
            let (received, tasks) = (batch.received, batch.tasks);
            return Err(Status::out_of_range(format!(
                "the batch has received {received} of its {tasks} tasks"
            )));
        }
        if run.shapes.iter().any(|&shape| shape as usize >= batch.shapes.len()) {
            return Err(Status::invalid_argument(
                "a task names a shape that its batch does not have",
            ));
        }
        let (tenant, file) = (batch.tenant.clone(), batch.tasks_file);
        self.admit(&tenant, count)?;
        let unfinished = self.index.accounts[&tenant]
            .unfinished_batches
            .iter()
            .map(|number| &self.records.batches[number]);
        let held: usize = unfinished
            .flat_map(|batch| batch.runs.values())
            .map(|run| run.ids.len() + RUN_BYTES)
            .sum();
        if held > MAX_ID_BYTES {
            let refusal = "the ids of the tenant's unfinished tasks fill 256 MiB; send the rest when some have ended";
            return Err(Status::resource_exhausted(refusal));
        }
        let blobs = self.blob_keys(&tenant, &add.blobs)?;
        self.hold_blobs_for(number, blobs);

        let now_us = self.time().uptime_us;
        (run.offset, run.admitted_us, run.unfinished) =
            (self.append(file, &add.tasks, effects), now_us, count);
        self.index.account(&tenant).queued += u64::from(count);
        let batch = self.batch_mut(number);
        effects.audit.add_queued(batch, key, add.queued);
        batch.runs.insert(add.first, run);
        batch.received += count;
        batch.needs_current |= add.needs_current;
        batch.active_us = now_us;
        Ok(())
    }

    fn hold_blobs_for(&mut self, number: u64, keys: Vec<String>) {
        let mut held = std::mem::take(&mut self.batch_mut(number).blobs);
        self.hold_blobs_in(&mut held, keys);
        self.batch_mut(number).blobs = held;
    }

    pub(super) fn start_batched(&mut self, number: u64, index: u32, latest: Try) -> bool {
        let Some(batch) =
            self.records.batches.get_mut(&number).filter(|batch| batch.cancel.is_none())
        else {
            return false;
        };
        batch.take_from_queue(index);
        batch.running.insert(index, latest);
        self.index.account(&batch.tenant).queued -= 1;
        true
    }

    pub(super) fn requeue_batched(&mut self, number: u64, index: u32) {
        let batch = self.records.batches.get_mut(&number).expect("a task's batch outlives it");
        batch.retries.extend(batch.running.remove_entry(&index));
        self.index.account(&batch.tenant).queued += 1;
    }

    pub(super) fn finish_batched(
        &mut self,
        number: u64,
        index: u32,
        mut result: RunResult,
        outputs: Option<Outputs>,
        effects: &mut Effects,
    ) {
        self.chronicle_batched((number, index), &result, effects);
        if let Some(outputs) = outputs.as_ref().filter(|outputs| outputs.blobs().next().is_some()) {
            let keys = self.blob_keys(&self.records.batches[&number].tenant, outputs.blobs());
            self.hold_blobs_for(number, keys.unwrap_or_default());
        }
        let now_us = self.time().uptime_us;
        let batch = self.records.batches.get_mut(&number).expect("a task's batch outlives it");
        batch.running.remove(&index);
        result.id = batch.retire(index);
        let tally = result.exit.as_ref().map_or("infra_error", Exit::tally_name);
        match batch.outcomes.get_mut(tally) {
            Some(count) => *count += 1,
            None => drop(batch.outcomes.insert(tally.into(), 1)),
        }
        (batch.done, batch.active_us) = (batch.done + 1, now_us);
        if batch.is_finished() {
            self.index.account(&batch.tenant).unfinished_batches.remove(&number);
        }

        let (encoded, count) = effects.results.entry(number).or_default();
        let result = TaskResult { result: Some(result), outputs, index };
        result.encode_length_delimited(encoded).expect("a vector grows");
        *count += 1;
        if encoded.len() >= FRAME_BYTES {
            self.frame_results(effects);
        }
    }

    pub(super) fn frame_results(&mut self, effects: &mut Effects) {
        for (number, (encoded, count)) in std::mem::take(&mut effects.results) {
            let offset = self.append(self.records.batches[&number].results_file, &encoded, effects);
            let batch = self.batch_mut(number);
            if offset >= batch.marks.values().next_back().unwrap_or(&0) + FRAME_BYTES as u64 {
                batch.marks.insert(batch.done - count, offset);
            }
            effects.touched.push(batch.id.clone());
        }
    }

    pub(super) fn close_batch(&mut self, id: &str) {
        if let Some(&number) = self.index.batch_numbers.get(id) {
            self.batch_mut(number).closed = true;
        }
    }

    pub(super) fn cancel_batch(&mut self, id: &str, reason: &str, effects: &mut Effects) {
        let Some(&number) = self.index.batch_numbers.get(id) else { return };
        let batch =
            self.records.batches.get_mut(&number).expect("the index lists only batches that exist");
        if batch.is_finished() || batch.cancel.is_some() {
            return;
        }
        batch.cancel = Some(reason.into());
        if batch.is_finished() {
            self.index.account(&batch.tenant).unfinished_batches.remove(&number);
        }
        self.index.cancelling.insert(number);
        effects.touched.push(id.into());
        for index in Vec::from_iter(batch.running.keys().copied()) {
            self.stop(JobId::Batched(number, index), reason, effects);
        }
    }

    pub(super) fn go_on_cancelling(&mut self, effects: &mut Effects) {
        let mut budget = CANCELLED_PER_ENTRY;
        for number in Vec::from_iter(self.index.cancelling.iter().copied()) {
            loop {
                let batch = &self.records.batches[&number];
                let Some(index) = batch.queue().next() else {
                    self.index.cancelling.remove(&number);
                    break;
                };
                let Some(left) = budget.checked_sub(1) else { break };
                budget = left;
                let reason = batch.cancel.clone().unwrap_or_default();
                self.withdraw_batched(
                    number,
                    index,
                    Exit::because(Outcome::Cancelled, reason),
                    effects,
                );
            }
        }
    }

    /// Ends a task that is next in the queue.
    pub(super) fn withdraw_batched(
        &mut self,
        number: u64,
        index: u32,
        exit: Exit,
        effects: &mut Effects,
    ) {
        let id = JobId::Batched(number, index);
        let job = self.records.job(&id).expect("it is waiting");
        self.audit_end((&id, &job), &exit, None, effects);
        self.index.account(job.tenant).queued -= 1;
        let attempts = self.batch_mut(number).take_from_queue(index).count;
        let result = RunResult { exit: Some(exit), attempts, ..RunResult::default() };
        self.finish_batched(number, index, result, None, effects);
    }

    /// A batch whose upload was abandoned expires like one that has finished.
    pub(super) fn expire_batches(&mut self, before_us: u64, effects: &mut Effects) {
        let expired = self
            .records
            .batches
            .values()
            .filter(|batch| batch.done == batch.received && batch.active_us < before_us);
        for id in Vec::from_iter(expired.map(|batch| batch.id.clone())) {
            let _none_of_its_tasks_is_left = self.delete_batch(&id, effects);
        }
    }

    pub(super) fn delete_batch(&mut self, id: &str, effects: &mut Effects) -> Result<(), Status> {
        let Some(&number) = self.index.batch_numbers.get(id) else { return Ok(()) };
        let is_over = |_: &u64, batch: &mut Batch| batch.done == batch.received;
        let batch = self.records.batches.extract_if(number..=number, is_over).next();
        let (_, batch) = batch.ok_or(Status::failed_precondition(
            "the batch has tasks that have not ended; cancel it first",
        ))?;
        self.index.batch_numbers.remove(id);
        self.index.cancelling.remove(&number);
        self.index.account(&batch.tenant).unfinished_batches.remove(&number);
        self.delete_file(batch.tasks_file);
        self.delete_file(batch.results_file);
        batch.blobs.keys().for_each(|key| self.release_blob(key));
        batch.shapes.iter().for_each(|spec| self.release_manifest(&spec.template_digest));
        effects.touched.push(batch.id);
        Ok(())
    }
}
