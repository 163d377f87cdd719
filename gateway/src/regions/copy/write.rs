//! A caller's change to something that all regions share.

use std::time::Duration;

use futures_util::future::join_all;
use mayfly_proto::regions::WriteRequest;
use mayfly_proto::regions::write_request::Write;
use mayfly_proto::unix_ms;
use mayfly_scheduler::format::Lane;
use mayfly_scheduler::format::command::Op;
use mayfly_scheduler::state::Item;
use tokio::time::timeout;
use tonic::Status;

use super::page_of;
use crate::Gateway;
use crate::auth::Caller;
use crate::calls::may_be_the_link;

/// How long a caller waits for the regions that answer. They go on copying after that.
fn patience(lane: Lane) -> Duration {
    Duration::from_secs(if lane == Lane::Heavy { 20 } else { 5 })
}

impl Gateway {
    /// Commits a command here, or has the home carry out `write` in its place.
    pub async fn write_shared(&self, caller: &Caller, op: Op, write: Write) -> Result<(), Status> {
        match self.item_for_home(&op).await? {
            Some(item) => self.hand_home(caller, &item, write).await,
            None => self.commit_and_spread(caller, op).await,
        }
    }

    /// What the command would change, if that is the home's to change and this is another region.
    pub async fn item_for_home(&self, op: &Op) -> Result<Option<Item>, Status> {
        if self.scheduler.state().is_home() {
            return Ok(None);
        }
        // It depends on what exists, which a replica that is behind would misjudge.
        self.scheduler.barrier().await?;
        let edit = self.scheduler.state().edit(op, unix_ms());
        Ok(edit.filter(|(_, edit)| edit.needs_home()).map(|(item, _)| item))
    }

    pub async fn commit_and_spread(&self, caller: &Caller, op: Op) -> Result<(), Status> {
        let edit = self.scheduler.state().edit(&op, unix_ms());
        self.scheduler.propose(&caller.key, op).await?;
        if let Some((item, _)) = edit {
            self.await_regions(&item).await;
        }
        Ok(())
    }

    /// Waits a while for every region that answers to have the item as it is here.
    pub async fn await_regions(&self, item: &Item) {
        let (mut marks, regions) = {
            let state = self.scheduler.state();
            (state.offer_item(item), Vec::from_iter(state.other_regions().map(str::to_owned)))
        };
        marks.items.iter_mut().for_each(|shared| shared.value = None);
        let (page, patience) = (page_of(&marks), patience(item.lane()));
        let waits = regions.iter().map(|region| {
            let page = page.clone();
            async move {
                let copied = async { self.copying(region).await?.r#await(page).await };
                if !matches!(timeout(patience, copied).await, Ok(Ok(_))) {
                    tracing::warn!("the region {region} has yet to copy {item}");
                }
            }
        });
        join_all(waits).await;
    }

    /// Returns once this region has its own copy of the outcome.
    pub async fn hand_home(
        &self,
        caller: &Caller,
        item: &Item,
        write: Write,
    ) -> Result<(), Status> {
        let (home, request) = {
            let state = self.scheduler.state();
            let request = WriteRequest {
                key: state.live_key(&caller.key, unix_ms())?.digest.clone(),
                known: Some(page_of(&state.offer_item(item))),
                held_keys: self.scheduler.held_keys(),
                item: item.to_string(),
                write: Some(write),
            };
            (state.home().to_owned(), request)
        };
        // Not UNAVAILABLE, since a client would keep trying gateways that can do no better.
        let mut client = self.copying(&home).await.map_err(|status| {
            Status::failed_precondition(format!(
                "only the home region, {home}, can make this change, and it can't be reached ({}); revoking works without it",
                status.message()
            ))
        })?;
        let page =
            client.write(request).await.map_err(|status| match may_be_the_link(&status) {
                true => Status::unavailable(format!(
                    "the home region, {home}, has not confirmed this change: {}",
                    status.message()
                )),
                false => status,
            })?;
        self.take_in(&home, page.into_inner()).await.map(drop)
    }
}
