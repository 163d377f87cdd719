//! Reading the audit log, as far as it reached when the call began.

use std::collections::VecDeque;

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use mayfly_proto::audit::Altered;
use mayfly_proto::public::{AuditBlock, AuditExport, AuditLink, AuditPage, AuditQuery};
use prost::Message;
use tonic::Status;

use super::Scheduler;
use super::skimming::may_name;
use crate::state::Stretch;
use crate::store::READ_BYTES;

type Replies<T> = BoxStream<'static, Result<T, Status>>;

fn altered(altered: Altered) -> Status {
    Status::data_loss(format!(
        "{altered}, on this scheduler; keep a copy of its folder, and ask another"
    ))
}

struct Search {
    query: AuditQuery,
    /// The first starts with the link that the next block must have.
    stretches: VecDeque<Stretch>,
    /// The last block that was read, which nothing has vouched for yet.
    unproven: Option<Bytes>,
    head: AuditLink,
    is_done: bool,
}

impl Search {
    fn next_page(&mut self, scheduler: &Scheduler) -> Result<Option<AuditPage>, Status> {
        let Some(stretch) = self.stretches.front_mut() else {
            let last = AuditPage { records: Vec::new(), cursor: self.head.number, done: true };
            return Ok((!std::mem::replace(&mut self.is_done, true)).then_some(last));
        };
        let mut proven = Vec::new();
        for block in scheduler.next_blocks(stretch)? {
            stretch.first.follow(&block).map_err(altered)?;
            proven.extend(self.unproven.replace(block));
        }
        let mut cursor = stretch.first.number - 1;
        if let Some(whole) = self.stretches.pop_front_if(|one| one.span.start == one.span.end) {
            whole.first.must_be(&whole.next).map_err(altered)?;
            proven.extend(self.unproven.take());
            cursor += 1;
        }
        let mut records = Vec::new();
        let numbered = (cursor - proven.len() as u64..).zip(proven);
        let unseen = numbered.filter(|(number, _)| *number >= self.query.cursor);
        for block in unseen.map(|(_, block)| block).filter(may_name(&self.query.id)) {
            let block = AuditBlock::decode(block).map_err(|_| altered(Altered(cursor)))?;
            records.extend(block.records.into_iter().filter_map(|one| self.query.select(one)));
        }
        Ok(Some(AuditPage { records, cursor: cursor.max(self.query.cursor), done: false }))
    }
}

impl Scheduler {
    /// Takes at least one block off the stretch's span, and about a MiB at most.
    fn next_blocks(&self, stretch: &mut Stretch) -> Result<Vec<Bytes>, Status> {
        let mut read = || {
            let (blocks, next) = self.0.payloads(stretch.span, READ_BYTES)?;
            stretch.span.start = next;
            anyhow::Ok(blocks)
        };
        read().map_err(|error| match self.state().records.files.contains_key(&stretch.span.file) {
            true => Status::data_loss(format!("{}: {error:#}", Altered(stretch.first.number))),
            false => Status::unavailable("that part of the audit log has just expired"),
        })
    }

    /// Takes a thread for one step at a time, so that a reader who stalls holds none.
    fn step_by_step<S: Send + 'static, T: Send + 'static>(
        &self,
        start: S,
        step: fn(&mut S, &Self) -> Result<Option<T>, Status>,
    ) -> Replies<T> {
        let scheduler = self.clone();
        let next = move |mut state: S| {
            let scheduler = scheduler.clone();
            async move {
                let stepped =
                    scheduler.blocking(move |scheduler| Ok((step(&mut state, scheduler), state)));
                let (item, state) = stepped.await?;
                Ok(item?.map(|item| (item, state)))
            }
        };
        stream::try_unfold(start, next).boxed()
    }

    /// Each piece that is read makes a page, even if nothing in it matches.
    pub fn read_audit(&self, query: AuditQuery) -> Replies<AuditPage> {
        let state = self.state();
        let (stretches, head) = (state.audit_stretches(&query).into(), state.audit_head());
        let search = Search { query, stretches, unproven: None, head, is_done: false };
        self.step_by_step(search, Search::next_page)
    }

    pub fn export_audit(&self, cursor: u64) -> Replies<AuditExport> {
        let state = self.state();
        let (first, next) = (Some(state.audit_tail()), Some(state.audit_head()));
        let stretches = state.audit_stretches(&AuditQuery { cursor, ..AuditQuery::default() });
        let start = (VecDeque::from(stretches), cursor);
        let blocks = self.step_by_step(start, |(stretches, cursor), scheduler| {
            let Some(stretch) = stretches.front_mut() else { return Ok(None) };
            let mut blocks = scheduler.next_blocks(stretch)?;
            blocks.retain(|_| {
                stretch.first.number += 1;
                stretch.first.number > *cursor
            });
            stretches.pop_front_if(|one| one.span.start == one.span.end);
            Ok(Some(AuditExport { blocks, ..AuditExport::default() }))
        });
        stream::iter([Ok(AuditExport { blocks: Vec::new(), first, next })]).chain(blocks).boxed()
    }
}
