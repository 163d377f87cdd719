//! Connections to workers, which carry commands' input and output.

use std::collections::HashMap;

use mayfly_proto::fleet::Attempt;
use mayfly_proto::fleet::worker_client::WorkerClient;
use mayfly_proto::types::Role;
use mayfly_scheduler::format::Worker;
use parking_lot::Mutex;
use tonic::Status;
use tonic::transport::Channel;

use crate::Gateway;

/// By name: the address, and the channel to it.
#[derive(Default)]
pub struct Workers(Mutex<HashMap<String, (String, Channel)>>);

/// Where one attempt is.
#[derive(Clone, PartialEq)]
pub struct Target {
    pub attempt: Attempt,
    pub worker: String,
    address: String,
}

impl Target {
    /// `None` if the worker has been lost.
    pub fn new(id: &str, number: u32, worker: &Worker) -> Option<Self> {
        let address = worker.info.as_ref().filter(|_| !worker.lost)?.address.clone();
        Some(Self {
            attempt: Attempt { sandbox_id: id.into(), number },
            worker: worker.name.clone(),
            address,
        })
    }
}

impl Gateway {
    pub fn worker(
        &self,
        Target { worker, address, .. }: &Target,
    ) -> Result<WorkerClient<Channel>, Status> {
        let mut channels = self.workers.0.lock();
        if let Some((_, channel)) = channels.get(worker).filter(|(known, _)| known == address) {
            return Ok(WorkerClient::new(channel.clone()));
        }
        let channel = self.scheduler.member().channel(address, Role::Worker, worker);
        let channel = channel
            .map_err(|error| Status::internal(format!("can't reach {worker}: {error:#}")))?;
        let state = self.scheduler.state();
        channels.retain(|name, _| state.worker_named(name).is_some());
        channels.insert(worker.clone(), (address.clone(), channel.clone()));
        Ok(WorkerClient::new(channel))
    }
}
