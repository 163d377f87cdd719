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

#[cfg(test)]
mod tests {
    use futures_util::{FutureExt, stream};
    use prost::Message;
    use tokio::io::AsyncReadExt;

    use super::*;

    /// What a reader gets, `size` bytes at a time, and whether that has a clean end.
    async fn read(frames: Vec<TunnelFrame>, size: usize) -> (Vec<u8>, bool) {
        let (mut bytes, mut part) = (Vec::new(), vec![0; size]);
        let inward = stream::iter(frames).map(Ok).boxed();
        let Ok(mut tunnel) = Tunnel::open(mpsc::channel(1).0, inward).await else {
            return (bytes, false);
        };
        loop {
            match tunnel.read(&mut part).await {
                Ok(count @ 1..) => bytes.extend(&part[..count]),
                ended => return (bytes, ended.is_ok()),
            }
        }
    }

    #[test]
    fn mangled_frames_read_alike_at_any_size_and_end_cleanly_only_if_they_say_so() {
        let sample = [("", false), ("hello", false), ("", false), ("bye", true), ("late", false)]
            .map(|(data, end)| TunnelFrame { data: data.into(), end, ..TunnelFrame::default() })
            .map(|frame| frame.encode_length_delimited_to_vec());
        mayfly_fuzz::fuzz(5000, &[sample.concat()], |mut bytes| {
            let next = || TunnelFrame::decode_length_delimited(&mut bytes).ok();
            let frames = Vec::from_iter(std::iter::from_fn(next));
            let last = frames.iter().position(|frame| frame.end);
            let meant = &frames[..last.map_or(frames.len(), |last| last + 1)];
            let sent = Vec::from_iter(meant.iter().flat_map(|frame| frame.data.clone()));
            for size in [1, 4, 100] {
                let read = read(frames.clone(), size).now_or_never();
                assert_eq!(read, Some((sent.clone(), last.is_some())));
            }
        });
    }
}
