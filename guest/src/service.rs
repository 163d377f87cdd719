//! The agent's gRPC service.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use futures_util::stream::{self, BoxStream};
use mayfly_proto::guest::agent_server::{Agent, AgentServer};
use mayfly_proto::guest::host_frame::Frame;
use mayfly_proto::guest::{GuestFrame, HostFrame, Identity, Start};
use mayfly_proto::types::{Alert, Empty, Feed, Metrics, TunnelFrame};
use parking_lot::Mutex;
use tokio::sync::{oneshot, watch};
use tonic::{Request, Response, Status, Streaming};

use crate::boot::Disk;
use crate::command::Run;
use crate::exchange::Exchange;
use crate::identity::Names;
use crate::layout::Setting;
use crate::metrics::Meter;
use crate::process::Children;
use crate::root::Root;
use crate::tripwires::{self, Tripwires};
use crate::trust::Trust;
use crate::tunnel::Tunnels;
use crate::{cgroup, channel, feed, freezer, heap, identity};

type Shared = watch::Sender<Exchange>;

/// Long enough for a result to leave before the next launcher is started.
const SPARE_DELAY: Duration = Duration::from_millis(1);
/// What a stalled tunnel holds of the agent's memory. A command's stream is always read at once.
pub const STREAM_WINDOW: u32 = 256 << 10;
/// More than all tunnels can hold together, so that those that stall hold up nothing else.
const CONNECTION_WINDOW: u32 = 1 << 30;

pub async fn serve(disk: Disk) -> anyhow::Result<()> {
    let service = Service(Arc::new(Machine {
        children: Children::start()?,
        commands: Mutex::default(),
        tripwires: Tripwires::watch(tripwires::set().context("set the tripwires")?)?,
        root: Root::new()?,
        disk,
        names: Mutex::default(),
        meter: Mutex::default(),
        trust: Trust::default(),
        tunnels: Tunnels::new(cgroup::memory_limit()?),
    }));
    tonic::transport::Server::builder()
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .max_frame_size(STREAM_WINDOW)
        .serve_with_incoming(AgentServer::new(service), channel::connections()?)
        .await?;
    Ok(())
}

struct Service(Arc<Machine>);

struct Machine {
    children: Arc<Children>,
    commands: Mutex<HashMap<String, Shared>>,
    tripwires: Arc<Tripwires>,
    root: Root,
    disk: Disk,
    names: Mutex<Names>,
    meter: Mutex<Meter>,
    trust: Trust,
    tunnels: Tunnels,
}

fn answer<T>(outcome: anyhow::Result<T>) -> Result<Response<T>, Status> {
    outcome.map(Response::new).map_err(|error| Status::internal(format!("{error:#}")))
}

#[tonic::async_trait]
impl Agent for Service {
    type RunStream = BoxStream<'static, Result<GuestFrame, Status>>;
    type WatchStream = BoxStream<'static, Result<Alert, Status>>;
    type TunnelStream = BoxStream<'static, Result<TunnelFrame, Status>>;

    async fn watch(&self, _: Request<Empty>) -> Result<Response<Self::WatchStream>, Status> {
        let alerts = stream::unfold(
            (self.0.tripwires.tripped.subscribe(), 0),
            |(mut tripped, told)| async move {
                let alert =
                    tripped.wait_for(|tripped| tripped.len() > told).await.ok()?[told].0.clone();
                Some((Ok(alert), (tripped, told + 1)))
            },
        );
        Ok(Response::new(Box::pin(alerts)))
    }

    async fn freeze(&self, _: Request<Empty>) -> Result<Response<Empty>, Status> {
        answer(self.0.freeze().await.map(|()| Empty {}))
    }

    async fn prepare(&self, request: Request<Identity>) -> Result<Response<Empty>, Status> {
        answer(self.0.prepare(request.into_inner()).map(|()| Empty {}))
    }

    async fn measure(&self, _: Request<Empty>) -> Result<Response<Metrics>, Status> {
        answer(self.0.meter.lock().measure(self.0.children.has_spare()))
    }

    async fn feed(&self, request: Request<Feed>) -> Result<Response<Empty>, Status> {
        let exchange = self.0.commands.lock().get(&request.get_ref().command_id).cloned();
        let exchange =
            exchange.ok_or_else(|| Status::failed_precondition("the process has ended"))?;
        feed::feed(&exchange, request.get_ref()).await.map(|()| Response::new(Empty {}))
    }

    async fn tunnel(
        &self,
        request: Request<Streaming<TunnelFrame>>,
    ) -> Result<Response<Self::TunnelStream>, Status> {
        self.0.tunnels.open(request.into_inner()).map(Response::new)
    }

    /// Answers before the first frame, so that the worker can open a stream ahead of need.
    async fn run(
        &self,
        request: Request<Streaming<HostFrame>>,
    ) -> Result<Response<Self::RunStream>, Status> {
        let (opened, opening) = oneshot::channel();
        tokio::spawn(Arc::clone(&self.0).listen(request.into_inner(), opened));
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

impl Machine {
    async fn freeze(&self) -> anyhow::Result<()> {
        freezer::freeze().await?;
        self.disk.flush().await.context("flush the disk")?;
        self.meter.lock().note_snapshot()
    }

    fn prepare(&self, identity: Identity) -> anyhow::Result<()> {
        identity::reseed(&identity.entropy)?;
        identity::set_clock(identity.unix_ns)?;
        if self.children.setting.get().is_none() {
            let (profile, image) = (identity.profile(), identity.image.unwrap_or_default());
            let setting = Setting::arrange(profile, image, &self.disk)?;
            self.children.setting.get_or_init(|| setting);
        }
        if !identity.hostname.is_empty() {
            self.names.lock().assume(&identity.hostname, &self.root)?;
            self.meter.lock().start_over();
            self.tripwires.forget();
            // Every other copy knows its addresses.
            self.children.drop_spare();
        }
        freezer::thaw()?;
        // If this fails, the next command tries again and reports why.
        let _ = self.children.keep_spare();
        Ok(())
    }

    async fn listen(
        self: Arc<Self>,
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
                Frame::Release(_) => self.forget(&id, exchange),
                Frame::Nudge(nudge) => exchange.nudge(nudge),
                Frame::Unattended(unattended) => exchange.unattended = unattended,
                Frame::Start(_) => {}
            });
        }
        exchange.send_modify(|exchange| {
            exchange.connected &= exchange.connection != connection;
            // The worker never comes back to a command of its own, such as a template's start.
            if id.starts_with('_') && !exchange.connected {
                self.forget(&id, exchange);
            }
        });
    }

    fn forget(&self, id: &str, exchange: &mut Exchange) {
        self.commands.lock().remove(id);
        if exchange.was_bulky() {
            heap::trim_soon();
        }
        exchange.abandon();
    }

    fn start(self: &Arc<Self>, start: Start) -> Shared {
        let exchange = Shared::default();
        let (shared, machine) = (exchange.clone(), Arc::clone(self));
        tokio::spawn(async move {
            let Self { children, tripwires, trust, root, .. } = &*machine;
            // A command can still run on a clock that could not be set.
            let _ = identity::correct_clock(start.unix_ns);
            let Start { command, max_files_out, last, authority, .. } = start;
            let mut command = command.unwrap_or_default();
            if !authority.is_empty() {
                trust.extend_to(authority, root, &mut command);
            }
            for (name, value) in children.setting.get().into_iter().flat_map(|it| &it.env) {
                command.env.entry(name.clone()).or_insert_with(|| value.clone());
            }
            if let Some(setting) = children.setting.get()
                && command.from_home
                && command.cwd.is_empty()
            {
                command.cwd.clone_from(&setting.workdir);
            }
            Run { command, max_files_out, last, exchange: &shared, children, tripwires }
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
        if exchange.was_bulky() {
            heap::keep_until_trimmed();
        }
        frame = current(exchange).then(|| exchange.take_news());
        false
    });
    frame
}
