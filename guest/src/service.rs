//! The agent's gRPC service.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use futures_util::stream::{self, BoxStream};
use mayfly_proto::flow::WINDOW;
use mayfly_proto::guest::agent_server::{Agent, AgentServer};
use mayfly_proto::guest::host_frame::Frame;
use mayfly_proto::guest::{GuestFrame, HostFrame, Identity, Start};
use mayfly_proto::types::{Alert, Empty, Profile};
use parking_lot::Mutex;
use tokio::sync::{oneshot, watch};
use tonic::{Request, Response, Status, Streaming};

use crate::command::Run;
use crate::exchange::Exchange;
use crate::process::Children;
use crate::tripwires::{self, Tripwires};
use crate::trust::Trust;
use crate::{channel, identity, strict};

type Shared = watch::Sender<Exchange>;

/// Long enough for a result to leave before the next launcher is started.
const SPARE_DELAY: Duration = Duration::from_millis(1);

pub async fn serve() -> anyhow::Result<()> {
    let service = Service {
        children: Children::start()?,
        commands: Arc::default(),
        tripwires: Tripwires::watch(tripwires::set().context("set the tripwires")?)?,
        trust: Trust::new()?.into(),
    };
    // Both input streams fit at once, so input never holds up a cancel.
    let window = u32::try_from(4 * WINDOW)?;
    tonic::transport::Server::builder()
        .initial_stream_window_size(window)
        .initial_connection_window_size(window)
        .max_frame_size(window)
        .serve_with_incoming(AgentServer::new(service), channel::connections()?)
        .await?;
    Ok(())
}

#[derive(Clone)]
struct Service {
    children: Arc<Children>,
    commands: Arc<Mutex<HashMap<String, Shared>>>,
    tripwires: Arc<Tripwires>,
    trust: Arc<Trust>,
}

#[tonic::async_trait]
impl Agent for Service {
    type RunStream = BoxStream<'static, Result<GuestFrame, Status>>;
    type WatchStream = BoxStream<'static, Result<Alert, Status>>;

    async fn watch(&self, _: Request<Empty>) -> Result<Response<Self::WatchStream>, Status> {
        let alerts = stream::unfold(
            (self.tripwires.tripped.subscribe(), 0),
            |(mut tripped, told)| async move {
                let alert =
                    tripped.wait_for(|tripped| tripped.len() > told).await.ok()?[told].0.clone();
                Some((Ok(alert), (tripped, told + 1)))
            },
        );
        Ok(Response::new(Box::pin(alerts)))
    }

    async fn settle(&self, _: Request<Empty>) -> Result<Response<Empty>, Status> {
        rustix::fs::sync();
        Ok(Response::new(Empty {}))
    }

    async fn prepare(&self, request: Request<Identity>) -> Result<Response<Empty>, Status> {
        let prepared = self.become_clone(request.get_ref());
        prepared.map_err(|error| Status::internal(format!("{error:#}")))?;
        Ok(Response::new(Empty {}))
    }

    /// Answers before the first frame, so that the worker can open a stream ahead of need.
    async fn run(
        &self,
        request: Request<Streaming<HostFrame>>,
    ) -> Result<Response<Self::RunStream>, Status> {
        let (opened, opening) = oneshot::channel();
        tokio::spawn(self.clone().listen(request.into_inner(), opened));
        let news = futures_util::StreamExt::flat_map(stream::once(opening), |opened| {
            stream::unfold(opened.ok(), |opened| async {
                let (exchange, connection) = opened?;
                let frame = next_news(&exchange, connection).await?;
                Some((Ok(frame), Some((exchange, connection))))
            })
        });
        Ok(Response::new(Box::pin(news)))
    }
}

impl Service {
    fn become_clone(&self, identity: &Identity) -> anyhow::Result<()> {
        self.children.profile.set(identity.profile()).ok().context("already prepared")?;
        identity::assume(identity)?;
        if identity.profile() == Profile::Strict {
            strict::seal_root()?;
        }
        self.children.keep_spare()
    }

    async fn listen(
        self,
        mut frames: Streaming<HostFrame>,
        opened: oneshot::Sender<(Shared, u64)>,
    ) {
        let Ok(Some(HostFrame { frame: Some(Frame::Start(start)) })) = frames.message().await
        else {
            return;
        };
        let (id, from) = (start.id.clone(), start.from.unwrap_or_default());
        let exchange =
            self.commands.lock().entry(id.clone()).or_insert_with(|| self.start(start)).clone();
        exchange.send_modify(|exchange| exchange.connect(from.into()));
        let connection = exchange.borrow().connection;
        let _ = opened.send((exchange.clone(), connection));

        while let Ok(Some(HostFrame { frame: Some(frame) })) = frames.message().await {
            exchange.send_modify(|exchange| match frame {
                // A chunk that leaves a gap is its sender's mistake, and no reason to end the VM.
                Frame::Input(chunk) => drop(exchange.inputs[chunk.stream()].accept(&chunk)),
                Frame::OutputAck(ack) => exchange.outputs[ack.stream()].ack(ack.offset),
                Frame::Cancel(_) => exchange.cancelled = true,
                Frame::Release(_) => drop(self.commands.lock().remove(&id)),
                Frame::Unattended(unattended) => exchange.unattended = unattended,
                Frame::Start(_) => {}
            });
        }
        exchange.send_modify(|exchange| exchange.connected &= exchange.connection != connection);
    }

    fn start(&self, start: Start) -> Shared {
        let exchange = Shared::default();
        let (shared, Self { children, tripwires, trust, .. }) = (exchange.clone(), self.clone());
        tokio::spawn(async move {
            // A command can still run on a clock that could not be set.
            let _ = identity::correct_clock(start.unix_ns);
            let Start { command, max_files_out, last, authority, .. } = start;
            let mut command = command.unwrap_or_default();
            if !authority.is_empty() {
                trust.extend_to(&authority, &mut command);
            }
            Run {
                command,
                max_files_out,
                last,
                exchange: &shared,
                children: &children,
                tripwires: &tripwires,
            }
            .finish()
            .await;
            if !last {
                tokio::time::sleep(SPARE_DELAY).await;
                // If this fails, the next command tries again and reports why.
                let _ = children.keep_spare();
            }
        });
        exchange
    }
}

/// Ends when the connection does, or when a newer one takes over.
async fn next_news(exchange: &Shared, connection: u64) -> Option<GuestFrame> {
    let current = |exchange: &Exchange| exchange.connected && exchange.connection == connection;
    let mut watcher = exchange.subscribe();
    drop(watcher.wait_for(|exchange| exchange.has_news() || !current(exchange)).await);
    let mut frame = None;
    // Nobody waits on what has been sent, so nobody is woken.
    exchange.send_if_modified(|exchange| {
        frame = current(exchange).then(|| exchange.take_news());
        false
    });
    frame
}
