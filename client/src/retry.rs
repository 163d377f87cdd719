//! The one policy for trying again: which failures, on which replica, and for how long.

use std::error::Error as StdError;
use std::iter;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use mayfly_proto::wish::{UNPLACED_HEADER, UNSENT_HEADER};
use tokio::time::{Instant, sleep};
use tonic::transport::Channel;
use tonic::{Code, ConnectError, Response, Status};

use crate::config::Bearer;
use crate::pulse::{self, Pulse};
use crate::regions::{Route, require_regions};
use crate::submitter::Submitter;
use crate::{Client, Error, Rpc};

const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(200);
/// Outlasts an election or a node's restart.
const PATIENCE: Duration = Duration::from_secs(30);
/// Where nothing has ever listened, the URL is more likely wrong than the fleet restarting.
const PATIENCE_BEFORE_CONTACT: Duration = Duration::from_secs(1);
/// For a region that can't be reached, while this client has nothing under way that it could lose.
const PATIENCE_BEFORE_SERVICE: Duration = Duration::from_secs(3);

pub(crate) struct Replica {
    pub url: String,
    pub channel: Channel,
    pub bearer: Bearer,
    pub pulse: Pulse,
    pub submitter: Submitter,
}

#[derive(Default)]
pub(crate) struct Replicas {
    all: Vec<Replica>,
    last_good: AtomicUsize,
    contacted: AtomicBool,
    /// A call has been answered, or may have been delivered.
    served: AtomicBool,
    /// The fleet's release heeds a region's name.
    heeds_regions: AtomicBool,
    pub has_regions: AtomicBool,
}

impl Replicas {
    pub fn new(all: Vec<Replica>) -> Self {
        Self { all, ..Self::default() }
    }

    fn urls(&self) -> String {
        self.all.iter().map(|replica| replica.url.as_str()).collect::<Vec<_>>().join(", ")
    }
}

impl Client {
    /// Makes a call, on one replica after another, until the fleet answers it or patience runs out.
    /// The call must be safe to repeat.
    pub async fn retry<T, Reply>(&self, mut call: impl FnMut(Rpc) -> Reply) -> Result<T, Error>
    where
        Reply: Future<Output = Result<Response<T>, Status>>,
    {
        self.retry_on(|replica| call(replica.rpc(&self.route))).await.map(Response::into_inner)
    }

    pub(crate) async fn retry_on<'a, T, Reply>(
        &'a self,
        mut call: impl FnMut(&'a Replica) -> Reply,
    ) -> Result<T, Error>
    where
        Reply: Future<Output = Result<T, Status>>,
    {
        let mut attempts = Attempts::new(self);
        loop {
            match attempts.unless_frozen(call(&self.replicas.all[attempts.current])).await {
                Ok(reply) => {
                    attempts.connected();
                    return Ok(reply);
                }
                Err(status) => attempts.failed(&status).await?,
            }
        }
    }
}

/// The state of one call's retries.
pub(crate) struct Attempts {
    replicas: Arc<Replicas>,
    route: Route,
    names_regions: bool,
    current: usize,
    failures: usize,
    failing_since: Option<Instant>,
    pause: Duration,
}

impl Attempts {
    pub fn new(client: &Client) -> Self {
        let replicas = client.replicas.clone();
        let current = replicas.last_good.load(Relaxed);
        Self {
            replicas,
            route: client.route.clone(),
            names_regions: !client.wish.regions.is_empty(),
            current,
            failures: 0,
            failing_since: None,
            pause: FIRST_PAUSE,
        }
    }

    pub fn rpc(&self) -> Rpc {
        self.replicas.all[self.current].rpc(&self.route)
    }

    /// Waits for as long as the reply takes, unless its replica goes silent while another answers.
    pub async fn unless_frozen<T>(
        &self,
        reply: impl Future<Output = Result<T, Status>>,
    ) -> Result<T, Status> {
        let all = &self.replicas.all;
        let frozen = async {
            loop {
                sleep(pulse::INTERVAL).await;
                if all[self.current].pulse.beats().await {
                    continue;
                }
                for step in 1..all.len() {
                    if all[(self.current + step) % all.len()].pulse.beats().await {
                        return Status::unavailable("a replica has stopped answering");
                    }
                }
            }
        };
        let reply = async {
            if self.names_regions && !self.replicas.heeds_regions.load(Relaxed) {
                Box::pin(require_regions(self.rpc())).await?;
                self.replicas.heeds_regions.store(true, Relaxed);
            }
            reply.await
        };
        tokio::select! {
            biased;
            reply = reply => reply,
            status = frozen, if all.len() > 1 => Err(status),
        }
    }

    /// Renews the patience. The pause stays, or streams that break at once would spin.
    pub fn connected(&mut self) {
        self.replicas.contacted.store(true, Relaxed);
        self.replicas.served.store(true, Relaxed);
        self.replicas.last_good.store(self.current, Relaxed);
        self.failures = 0;
        self.failing_since = None;
    }

    pub fn progressed(&mut self) {
        self.pause = FIRST_PAUSE;
    }

    /// Returns when it is time for the next attempt, or says why there is none.
    pub async fn failed(&mut self, status: &Status) -> Result<(), Error> {
        if !causes(status).any(|cause| cause.is::<ConnectError>()) {
            self.replicas.contacted.store(true, Relaxed);
            let is_marked = |name| status.metadata().contains_key(name);
            if !is_marked(UNSENT_HEADER) && !is_marked(UNPLACED_HEADER) {
                self.replicas.served.store(true, Relaxed);
            }
        }
        if status.metadata().contains_key(UNPLACED_HEADER) {
            self.replicas.has_regions.store(true, Relaxed);
            self.replicas.last_good.store(self.current, Relaxed);
        }
        if self.route == Route::Unplaced && self.replicas.has_regions.load(Relaxed) {
            return Err(Error::Unplaced);
        }
        if !is_transient(status) {
            let code = status.code();
            let message = Some(status.message()).filter(|message| !message.is_empty());
            let unexplained = match code {
                Code::Unimplemented => {
                    "this scheduler's release has no such call; finish upgrading the schedulers"
                }
                code => code.description(),
            };
            let message = message.unwrap_or(unexplained).into();
            let shape = status.metadata().get("shape").and_then(|index| index.to_str().ok());
            let shape = shape.and_then(|index| index.parse().ok());
            return Err(Error::Refused { code, message, shape });
        }
        self.failures += 1;
        let waited = self.failing_since.get_or_insert_with(Instant::now).elapsed();
        let contacted = self.replicas.contacted.load(Relaxed);
        let patience = match (contacted, self.replicas.served.load(Relaxed)) {
            (false, _) => PATIENCE_BEFORE_CONTACT,
            (true, false) => PATIENCE_BEFORE_SERVICE,
            (true, true) => PATIENCE,
        };
        if waited >= patience && self.failures >= self.replicas.all.len() {
            let urls = self.replicas.urls();
            let cause = status.source().map_or_else(|| status.message().into(), root_cause);
            return Err(if contacted {
                Error::Unavailable { urls, seconds: waited.as_secs(), cause }
            } else {
                Error::Unreachable { urls, cause }
            });
        }
        self.current = (self.current + 1) % self.replicas.all.len();
        sleep(self.pause).await;
        self.pause = (self.pause * 2).min(LONGEST_PAUSE);
        Ok(())
    }
}

/// A status with a source was made here, from a transport error. A stream that a proxy cuts short
/// has none, and shows as `Unknown` or `Cancelled`.
fn is_transient(status: &Status) -> bool {
    status.source().is_some()
        || matches!(status.code(), Code::Unavailable | Code::Unknown | Code::Cancelled)
}

fn causes<'a>(
    error: &'a (dyn StdError + 'static),
) -> impl Iterator<Item = &'a (dyn StdError + 'static)> {
    iter::successors(Some(error), |&error| error.source())
}

/// The outer layers say no more than "transport error".
pub(crate) fn root_cause(error: &(dyn StdError + 'static)) -> String {
    causes(error).last().unwrap_or(error).to_string()
}
