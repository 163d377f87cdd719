//! The worker's stream to whichever scheduler leads. Simulated workers use it too.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures_util::future::select_all;
use futures_util::stream;
use mayfly_proto::fleet::control_client::ControlClient;
use mayfly_proto::fleet::{Attempt, Orders, Report, Term};
use mayfly_proto::membership::Member;
use mayfly_proto::net::MAX_FLEET_MESSAGE;
use mayfly_telemetry::health::{self, Obstacle};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};
use tonic::transport::Channel;
use tonic::{Code, Status};

const HEARTBEAT: Duration = Duration::from_secs(2);
const RESULTS_PER_REPORT: usize = 128;
const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

/// What the scheduler has yet to hear.
#[derive(Default)]
pub struct News {
    pending: Mutex<Report>,
    posted: Notify,
    draining: AtomicBool,
}

impl News {
    pub fn post(&self, add: impl FnOnce(&mut Report)) {
        add(&mut self.pending.lock());
        self.posted.notify_one();
    }

    /// Every report says so from now on, in this session and in any later one.
    pub fn announce_drain(&self) {
        self.draining.store(true, Ordering::Relaxed);
        self.posted.notify_one();
    }

    fn take(&self) -> Report {
        std::mem::take(&mut self.pending.lock())
    }
}

pub trait Subordinate: Send + Sync + 'static {
    fn news(&self) -> &News;
    /// The first report of a session, which repeats all that may have been lost with the last.
    fn hello(&self) -> Report;
    fn obey(self: &Arc<Self>, orders: Orders);
}

/// For the calls that are about one attempt, and that any scheduler can answer.
#[derive(Clone)]
pub struct Schedulers {
    pub member: Arc<Member>,
    pub attempt: Attempt,
}

impl Schedulers {
    /// Rides out a lost quorum, however long.
    pub async fn ask<T, F>(&self, call: impl Fn(ControlClient<Channel>) -> F) -> Result<T, Status>
    where
        F: Future<Output = Result<T, Status>>,
    {
        const FINAL: [Code; 5] = [
            Code::NotFound,
            Code::InvalidArgument,
            Code::PermissionDenied,
            Code::DataLoss,
            Code::Unimplemented,
        ];
        loop {
            let mut schedulers: Vec<_> =
                self.member.schedulers().borrow().values().cloned().collect();
            rand::seq::SliceRandom::shuffle(&mut schedulers[..], &mut rand::rng());
            for channel in schedulers {
                match call(ControlClient::new(channel)).await {
                    Err(status) if !FINAL.contains(&status.code()) => {}
                    answer => return answer,
                }
            }
            sleep(Duration::from_millis(250)).await;
        }
    }
}

/// Returns only when the fleet has shut this worker out.
pub async fn run(node: Arc<impl Subordinate>, member: Arc<Member>) -> Status {
    health::set(Obstacle::NoSession, true);
    health::set(Obstacle::Starting, false);
    let (mut leader, mut term) = leader_from(&member, 0).await;
    loop {
        (leader, term) = tokio::select! {
            ended = session(&node, &member, leader) => {
                if ended.code() == Code::PermissionDenied {
                    return ended;
                }
                tracing::info!("lost the scheduler: {}", ended.message());
                sleep(FIRST_PAUSE).await;
                // Any term will do, since a fleet that is restored from a backup counts from there.
                leader_from(&member, 0).await
            }
            newer = leader_from(&member, term + 1) => newer,
        };
    }
}

async fn leader_from(member: &Member, term: u64) -> (Channel, u64) {
    let ask = async |channel: Channel| {
        let mut pause = FIRST_PAUSE;
        loop {
            match ControlClient::new(channel.clone()).await_leadership(Term { term }).await {
                Ok(answer) => return (channel, answer.into_inner().term),
                Err(_) => sleep(pause).await,
            }
            pause = (pause * 2).min(LONGEST_PAUSE);
        }
    };
    let mut schedulers = member.schedulers();
    loop {
        let calls: Vec<_> = schedulers
            .borrow_and_update()
            .values()
            .cloned()
            .map(|channel| Box::pin(ask(channel)))
            .collect();
        tokio::select! {
            (leader, ..) = select_all(calls) => return leader,
            _ = schedulers.changed() => {}
        }
    }
}

async fn session(node: &Arc<impl Subordinate>, member: &Member, leader: Channel) -> Status {
    // An earlier session's stream may outlive it by a moment, and must not take this one's news.
    let (reports, mut queue) = tokio::sync::mpsc::channel(1);
    let send = async {
        drop(node.news().take());
        let mut report = node.hello();
        while let Ok(room) = reports.reserve().await {
            report.draining = node.news().draining.load(Ordering::Relaxed);
            let rest = report.ended.split_off(report.ended.len().min(RESULTS_PER_REPORT));
            room.send(std::mem::replace(&mut report, Report { ended: rest, ..Report::default() }));
            if report.ended.is_empty() {
                drop(timeout(HEARTBEAT, node.news().posted.notified()).await);
                report = node.news().take();
            }
        }
        std::future::pending().await
    };
    let receive = async {
        let mut control = ControlClient::new(leader).max_decoding_message_size(MAX_FLEET_MESSAGE);
        let reports = stream::poll_fn(move |context| queue.poll_recv(context));
        let mut stream = control.session(reports).await?.into_inner();
        let _in_session = health::clear_while(Obstacle::NoSession);
        while let Some(mut orders) = stream.message().await? {
            if let Some(roster) = orders.roster.take() {
                member.adopt(roster);
            }
            node.obey(orders);
        }
        Ok(Status::unavailable("it closed the session"))
    };
    tokio::select! {
        never = send => never,
        ended = receive => ended.unwrap_or_else(|status: Status| status),
    }
}
