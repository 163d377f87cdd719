//! TCP connections from the worker to ports in the VM.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::stream::{self, BoxStream};
use mayfly_proto::flow::MAX_CHUNK;
use mayfly_proto::types::TunnelFrame;
use mayfly_proto::wire::GUEST;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::sync::{Semaphore, mpsc};
use tonic::{Status, Streaming};

use crate::heap;
use crate::service::STREAM_WINDOW;

const MAX_TUNNELS: u64 = 1024;
const ADDRESSES: [IpAddr; 3] =
    [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST), IpAddr::V4(GUEST)];
/// A server whose backlog is full neither accepts nor refuses.
const CONNECT_LIMIT: Duration = Duration::from_secs(20);

type ToWorker = mpsc::Sender<Result<TunnelFrame, Status>>;

pub struct Tunnels {
    most: usize,
    free: Arc<Semaphore>,
}

impl Tunnels {
    /// One that stalls holds its window, and up to twice as much in other buffers.
    pub fn new(memory: u64) -> Self {
        let most = (memory / 3 / u64::from(STREAM_WINDOW)).min(MAX_TUNNELS);
        let most = most.try_into().expect("it is small");
        Self { most, free: Arc::new(Semaphore::new(most)) }
    }

    pub fn open(
        &self,
        frames: Streaming<TunnelFrame>,
    ) -> Result<BoxStream<'static, Result<TunnelFrame, Status>>, Status> {
        let place = Arc::clone(&self.free).try_acquire_owned().map_err(|_| {
            let most = self.most;
            Status::resource_exhausted(format!("this VM takes {most} connections at one time"))
        })?;
        let (to_worker, mut replies) = mpsc::channel(1);
        tokio::spawn(async move {
            tokio::select! {
                () = to_worker.closed() => {}
                carried = carry(frames, &to_worker) => if let Err(status) = carried {
                    let _ = to_worker.send(Err(status)).await;
                },
            }
            drop(place);
            heap::trim_soon();
        });
        Ok(Box::pin(stream::poll_fn(move |context| replies.poll_recv(context))))
    }
}

async fn carry(mut frames: Streaming<TunnelFrame>, to_worker: &ToWorker) -> Result<(), Status> {
    let Some(first) = frames.message().await? else { return Ok(()) };
    let port = u16::try_from(first.port).ok().filter(|&port| port > 0);
    let port = port.ok_or_else(|| Status::invalid_argument("a port is from 1 to 65535"))?;
    let mut socket = tokio::time::timeout(CONNECT_LIMIT, connect(port))
        .await
        .map_err(|_| Status::deadline_exceeded(format!("port {port} accepts no connection")))?
        .ok_or_else(|| Status::failed_precondition(format!("nothing listens on port {port}")))?;
    socket.set_nodelay(true)?;
    // The kernel would let each grow to megabytes.
    rustix::net::sockopt::set_socket_send_buffer_size(&socket, MAX_CHUNK)
        .map_err(io::Error::from)?;
    let _ = to_worker.send(Ok(TunnelFrame::default())).await;
    let (reader, writer) = socket.split();
    tokio::try_join!(inward(first, frames, writer), outward(reader, to_worker)).map(drop)
}

async fn connect(port: u16) -> Option<TcpStream> {
    for address in ADDRESSES {
        // With no listener, a socket that happens to be given the same port connects to itself.
        if let Ok(socket) = TcpStream::connect((address, port)).await
            && socket.local_addr().is_ok_and(|local| local != (address, port).into())
        {
            return Some(socket);
        }
    }
    None
}

/// A server that has stopped reading may still have an answer on its way, so that is no error.
async fn inward(
    mut frame: TunnelFrame,
    mut frames: Streaming<TunnelFrame>,
    mut socket: WriteHalf<'_>,
) -> Result<(), Status> {
    while socket.write_all_buf(&mut frame.data).await.is_ok() && !frame.end {
        frame.data = Bytes::new();
        let Some(next) = frames.message().await? else { break };
        frame = next;
    }
    let _ = socket.shutdown().await;
    Ok(())
}

async fn outward(socket: ReadHalf<'_>, to_worker: &ToWorker) -> Result<(), Status> {
    while let Ok(room) = to_worker.reserve().await {
        socket.readable().await?;
        // An idle tunnel holds no buffer.
        let mut data = Vec::with_capacity(MAX_CHUNK);
        let end = match socket.try_read_buf(&mut data) {
            Ok(count) => count == 0,
            Err(error) if error.kind() == ErrorKind::WouldBlock => continue,
            Err(error) => return Err(Status::aborted(format!("the connection broke: {error}"))),
        };
        room.send(Ok(TunnelFrame { data: data.into(), end, ..TunnelFrame::default() }));
        if end {
            break;
        }
    }
    Ok(())
}
