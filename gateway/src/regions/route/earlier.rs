//! Finding the region that already has some work, which must then not be started in another.

use std::time::Duration;

use futures_util::future::join_all;
use mayfly_proto::public::{ChoiceRequest, Wish};
use tokio::time::timeout;
use tonic::Status;
use tonic::metadata::MetadataMap;

use super::forward::unsent;
use super::{allowed, is_member};
use crate::Gateway;
use crate::auth::Caller;

const ANSWER_LIMIT: Duration = Duration::from_secs(3);

impl Gateway {
    pub(super) async fn find_earlier(
        &self,
        caller: &Caller,
        metadata: &MetadataMap,
        wish: &Wish,
        ChoiceRequest { sent_key, content, last_region, .. }: &ChoiceRequest,
    ) -> Result<Option<String>, Status> {
        if !sent_key.is_empty() && self.has_admitted(caller, sent_key).await? {
            return Ok(Some(self.scheduler.state().region().into()));
        }
        if content.is_empty() {
            return Ok(None);
        }
        let mut regions = allowed(&self.scheduler.state(), &caller.tenant);
        // The residency may have changed since it was started there.
        if is_member(&self.scheduler.state(), last_region) && !regions.contains(last_region) {
            regions.push(last_region.clone());
        }
        regions.retain(|region| wish.allows(region));
        let ask =
            |region| timeout(ANSWER_LIMIT, self.find_batch(region, caller, metadata, content));
        let answers = join_all(regions.iter().map(|region| ask(region.as_str()))).await;
        let mut doubt = None;
        for (region, answer) in regions.iter().zip(answers) {
            match answer {
                Ok(Ok(found)) if found.is_empty() => {}
                Ok(Ok(_)) => return Ok(Some(region.clone())),
                _ if region == last_region => doubt = Some(region),
                _ => {}
            }
        }
        doubt.map_or(Ok(None), |region| {
            Err(unsent(Status::unavailable(format!(
                "this batch was started in the region {region}, which does not answer; to start it anew, name only other regions"
            ))))
        })
    }

    /// Only the home has ever been the only region.
    async fn has_admitted(&self, caller: &Caller, key: &str) -> Result<bool, Status> {
        if !self.scheduler.state().is_home() {
            return Ok(false);
        }
        let (single, batch) = (self.id_for('s', caller, key)?, self.id_for('b', caller, key)?);
        Ok(self.batch(caller, &batch).is_ok()
            || self.scheduler.find(&caller.tenant, &single, |_, _| ()).await.is_ok())
    }

    async fn find_batch(
        &self,
        region: &str,
        caller: &Caller,
        metadata: &MetadataMap,
        content: &str,
    ) -> Result<String, Status> {
        if region == self.scheduler.state().region() {
            return self.find_batch_here(caller, content).await;
        }
        let request =
            ChoiceRequest { content: content.into(), only_find: true, ..ChoiceRequest::default() };
        let mut there = self.regions.link(region).await?.for_caller(metadata);
        Ok(there.choose_region(request).await?.into_inner().region)
    }

    /// This region's name if it has an open batch with that content, and otherwise nothing.
    pub(super) async fn find_batch_here(
        &self,
        caller: &Caller,
        content: &str,
    ) -> Result<String, Status> {
        if content.is_empty() {
            return Ok(String::new());
        }
        self.scheduler.barrier().await?;
        let state = self.scheduler.state();
        let mut batches = state.records.batches.values();
        let is_here = batches.any(|batch| {
            batch.is_open() && batch.tenant == caller.tenant && batch.content == content
        });
        Ok(if is_here { state.region() } else { "" }.into())
    }
}
