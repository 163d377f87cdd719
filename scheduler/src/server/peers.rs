//! What schedulers say to each other.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::{Context, Result};
use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use mayfly_proto::fleet::peer_client::PeerClient;
use mayfly_proto::fleet::peer_server::Peer;
use mayfly_proto::fleet::{FileSpan, Keyring, Member, Parcel, PeerFrame, Presence};
use mayfly_proto::net::MAX_FLEET_MESSAGE;
use mayfly_proto::tls::Caller;
use mayfly_proto::types::{Empty, Role};
use parking_lot::Mutex;
use prost::Message as _;
use protobuf::Message as _;
use raft::SnapshotStatus;
use raft::prelude::{Message, MessageType};
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};
use tokio_stream::wrappers::ReceiverStream;
use tonic::transport::Channel;
use tonic::{Code, Request, Response, Status, Streaming};

use super::Scheduler;
use crate::format::Command;
use crate::replica::no_quorum;
use crate::store::parcels;

pub const REMOVED: &str = "this scheduler has been removed from the fleet";
const QUEUED_FRAMES: usize = 1024;
const RECONNECT_PAUSE: Duration = Duration::from_millis(50);
const SURVEY_LIMIT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Peers {
    links: Mutex<HashMap<u64, Link>>,
    /// Those that have called, which may have joined while this replica was away.
    callers: Mutex<HashMap<u64, Member>>,
}

#[derive(Clone)]
struct Link {
    channel: Channel,
    frames: mpsc::Sender<PeerFrame>,
}

fn client(channel: Channel) -> PeerClient<Channel> {
    PeerClient::new(channel).max_decoding_message_size(MAX_FLEET_MESSAGE)
}

impl Scheduler {
    fn on_roster(&self, raft_id: u64) -> Option<Member> {
        self.member()
            .welcome()
            .roster?
            .schedulers
            .into_iter()
            .find(|member| member.raft_id == raft_id)
    }

    fn link(&self, to: u64) -> Option<Link> {
        let mut links = self.0.peers.links.lock();
        if let Some(link) = links.get(&to) {
            return Some(link.clone());
        }
        let peer = self.on_roster(to).or_else(|| self.0.peers.callers.lock().get(&to).cloned())?;
        let _runtime = self.0.runtime.enter();
        let channel = self.member().channel(&peer.address, Role::Scheduler, &peer.name).ok()?;
        let (frames, queue) = mpsc::channel(QUEUED_FRAMES);
        tokio::spawn(self.clone().keep_talking(to, channel.clone(), queue));
        Some(links.entry(to).or_insert(Link { channel, frames }).clone())
    }

    pub(super) fn peer(&self, raft_id: u64) -> Option<PeerClient<Channel>> {
        self.link(raft_id).map(|link| client(link.channel))
    }

    /// Talks until the stream breaks. The next frame for that peer makes a new link.
    async fn keep_talking(self, to: u64, channel: Channel, queue: mpsc::Receiver<PeerFrame>) {
        let hello = PeerFrame { sender: self.on_roster(self.0.raft_id), ..PeerFrame::default() };
        let ended =
            client(channel).converse(stream::iter([hello]).chain(ReceiverStream::new(queue))).await;
        if ended.is_err_and(|status| {
            status.code() == Code::PermissionDenied && status.message() == REMOVED
        }) {
            self.0.fail(anyhow::anyhow!(REMOVED));
        }
        self.0.call(move |replica| replica.raft.report_unreachable(to));
        sleep(RECONNECT_PAUSE).await;
        self.0.peers.links.lock().remove(&to);
    }

    pub(super) fn send_to_peer(&self, message: Message) {
        let to = message.to;
        if message.msg_type == MessageType::MsgSnapshot {
            let scheduler = self.clone();
            self.0.runtime.spawn(async move {
                let sent = scheduler.send_snapshot(message).await;
                let sent =
                    sent.inspect_err(|error| tracing::warn!("can't send a snapshot: {error:#}"));
                let status =
                    if sent.is_ok() { SnapshotStatus::Finish } else { SnapshotStatus::Failure };
                if sent.is_err() {
                    sleep(10 * RECONNECT_PAUSE).await;
                }
                scheduler.0.call(move |replica| replica.raft.report_snapshot(to, status));
            });
        } else if let Some(link) = self.link(to) {
            let raft = message.write_to_bytes().expect("every field is optional").into();
            drop(link.frames.try_send(PeerFrame { raft, ..PeerFrame::default() }));
        }
    }

    pub(super) fn forward_to_peer(&self, to: u64, term: u64, commands: &[Command]) {
        let Some(link) = self.link(to) else { return };
        let mut commands = commands.iter().map(|command| command.encode_to_vec().into()).peekable();
        while commands.peek().is_some() {
            let mut frame = PeerFrame { term, ..PeerFrame::default() };
            let mut bytes = 0;
            while let Some(command) = commands.next_if(|_| bytes < MAX_FLEET_MESSAGE / 8) {
                bytes += Bytes::len(&command);
                frame.commands.push(command);
            }
            drop(link.frames.try_send(frame));
        }
    }

    /// Sends the stored checkpoint, which may be newer than the one that the message names.
    async fn send_snapshot(&self, mut message: Message) -> Result<()> {
        let mut peer = self.peer(message.to).context("the peer has left")?;
        message.clear_snapshot();
        let last = Parcel { raft: message.write_to_bytes()?.into(), ..Parcel::default() };
        let parcels = self.produce(|scheduler, send| {
            parcels::pack(
                &scheduler.0.parts.store.checkpoint()?,
                |span| scheduler.0.frames(span),
                last,
                send,
            )
        });
        // A failure here cuts the stream short, which the peer refuses.
        peer.install(tokio_stream::StreamExt::map_while(ReceiverStream::new(parcels), Result::ok))
            .await?;
        Ok(())
    }

    /// Who is connected, as the leader sees it.
    pub async fn survey(&self) -> Result<Presence, Status> {
        if let Some(presence) = self.ask(|replica| replica.presence()).await? {
            return Ok(presence);
        }
        let leader = self.0.standing.borrow().leader;
        let mut leader = self.peer(leader).ok_or_else(no_quorum)?;
        let answer = timeout(SURVEY_LIMIT, PeerClient::survey(&mut leader, Empty {})).await;
        answer.ok().and_then(Result::ok).map(Response::into_inner).ok_or_else(no_quorum)
    }

    /// A replica that is behind may not know a new member, so it refuses only those that it knows
    /// to have left.
    fn require_peer<T>(&self, request: &Request<T>) -> Result<Caller, Status> {
        let caller = Caller::of(request, Role::Scheduler)?;
        self.still_a_peer(&caller).map(|()| caller)
    }

    fn still_a_peer(&self, caller: &Caller) -> Result<(), Status> {
        let revoked = self.state().records.revoked_schedulers.contains(&caller.public_key);
        if revoked { Err(Status::permission_denied(REMOVED)) } else { Ok(()) }
    }
}

fn garbled(error: impl ToString) -> Status {
    Status::invalid_argument(error.to_string())
}

#[tonic::async_trait]
impl Peer for Scheduler {
    type ReadFileStream = BoxStream<'static, Result<Parcel, Status>>;

    async fn converse(
        &self,
        request: Request<Streaming<PeerFrame>>,
    ) -> Result<Response<Empty>, Status> {
        let caller = self.require_peer(&request)?;
        let mut frames = request.into_inner();
        while let Some(PeerFrame { sender, raft, commands, term }) = frames.message().await? {
            if let Some(sender) = sender {
                self.0.peers.callers.lock().insert(sender.raft_id, sender);
            }
            // The roster is at hand even while the state is locked for a long entry.
            if !self.member().is_on_roster(&caller.public_key) {
                self.still_a_peer(&caller)?;
            }
            if !raft.is_empty() {
                let message = Message::parse_from_carllerche_bytes(&raft).map_err(garbled)?;
                // A node that reuses the address of one that has left must not take its place.
                if message.to == self.0.raft_id {
                    self.0.call(move |replica| replica.step(message));
                }
            }
            if !commands.is_empty() {
                let commands = commands
                    .into_iter()
                    .map(Command::decode)
                    .collect::<Result<_, _>>()
                    .map_err(garbled)?;
                self.0.contribute(move |replica| replica.forwarded(term, commands));
            }
        }
        Ok(Response::new(Empty {}))
    }

    async fn install(
        &self,
        request: Request<Streaming<Parcel>>,
    ) -> Result<Response<Empty>, Status> {
        self.require_peer(&request)?;
        let mut parcels = request.into_inner();
        let message = self.blocking(move |scheduler| {
            let next = || Ok(scheduler.0.runtime.block_on(parcels.message())?);
            let unpacked = parcels::unpack(&scheduler.0.parts.store.archive, next);
            // This disk is full or failing, and sending it all again would only burden the leader.
            let (checkpoint, last) = unpacked.inspect_err(|error| {
                if error.downcast_ref::<std::io::Error>().is_some() {
                    scheduler.0.fail(anyhow::anyhow!("{error:#}"));
                }
            })?;
            let mut message = Message::parse_from_bytes(&last.raft)?;
            message.set_snapshot(checkpoint.to_snapshot());
            Ok(message)
        });
        let message = message.await?;
        self.ask(move |replica| replica.step(message)).await?;
        Ok(Response::new(Empty {}))
    }

    async fn read_file(
        &self,
        request: Request<FileSpan>,
    ) -> Result<Response<Self::ReadFileStream>, Status> {
        self.require_peer(&request)?;
        let span = request.into_inner();
        let parcels = self.produce(move |scheduler, send| {
            parcels::pack_span(span, |span| scheduler.0.frames(span), send)
        });
        Ok(Response::new(ReceiverStream::new(parcels).boxed()))
    }

    async fn share_keys(&self, request: Request<Keyring>) -> Result<Response<Keyring>, Status> {
        // Raft gives an unknown caller the benefit of the doubt, and this must not.
        if !self.member().is_on_roster(&self.require_peer(&request)?.public_key) {
            return Err(Status::unavailable("this scheduler does not know the caller yet"));
        }
        self.merge_keys(request.into_inner()).await.map(Response::new)
    }

    async fn survey(&self, request: Request<Empty>) -> Result<Response<Presence>, Status> {
        self.require_peer(&request)?;
        self.ask(|replica| replica.presence()).await?.map(Response::new).ok_or_else(no_quorum)
    }
}
