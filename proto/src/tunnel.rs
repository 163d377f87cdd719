//! The caller's end of a tunnel, as a socket.

use std::io::{self, ErrorKind};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use futures_util::stream::{BoxStream, StreamExt};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::sync::mpsc;
use tokio_util::sync::PollSender;
use tonic::Status;

use crate::flow::MAX_CHUNK;
use crate::types::TunnelFrame;

pub type Frames = BoxStream<'static, Result<TunnelFrame, Status>>;

/// A connection to a port in a VM. One that breaks gives an error, and never a clean end.
pub struct Tunnel {
    outward: PollSender<TunnelFrame>,
    inward: Frames,
    /// What is left to read of the last frame.
    unread: TunnelFrame,
}

impl Tunnel {
    /// Waits until the VM has connected.
    pub async fn open(
        outward: mpsc::Sender<TunnelFrame>,
        mut inward: Frames,
    ) -> Result<Self, Status> {
        let unread = inward.next().await.unwrap_or_else(|| Err(cut_short()))?;
        Ok(Self { outward: PollSender::new(outward), inward, unread })
    }

    /// Once both sides have ended, waits until all that was written has arrived.
    pub async fn close(mut self) {
        self.outward.close();
        while let Some(Ok(_)) = self.inward.next().await {}
    }
}

fn cut_short() -> Status {
    Status::aborted("the connection to the VM broke")
}

impl AsyncRead for Tunnel {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        while self.unread.data.is_empty() && !self.unread.end {
            let next = ready!(self.inward.poll_next_unpin(context));
            self.unread = next.unwrap_or_else(|| Err(cut_short())).map_err(io::Error::other)?;
        }
        let count = self.unread.data.len().min(buffer.remaining());
        buffer.put_slice(&self.unread.data.split_to(count));
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Tunnel {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        ready!(self.outward.poll_reserve(context)).map_err(|_| ErrorKind::BrokenPipe)?;
        let count = data.len().min(MAX_CHUNK);
        let frame =
            TunnelFrame { data: Bytes::copy_from_slice(&data[..count]), ..TunnelFrame::default() };
        self.outward.send_item(frame).map_err(|_| ErrorKind::BrokenPipe)?;
        Poll::Ready(Ok(count))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        if ready!(self.outward.poll_reserve(context)).is_ok() {
            drop(self.outward.send_item(TunnelFrame { end: true, ..TunnelFrame::default() }));
        }
        self.outward.close();
        Poll::Ready(Ok(()))
    }
}
