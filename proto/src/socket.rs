//! A TCP socket for TLS to run on.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, BytesMut};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio_rustls::{Accept, TlsAcceptor};
use tokio_util::io::poll_read_buf;
use tonic::transport::server::{Connected, TcpConnectInfo};

use crate::flow::BATCH;
use crate::net::MAX_FRAME;

/// So that a whole frame, with the headers of its records, leaves in one write.
pub const TLS_SEND_BUFFER: Option<usize> = Some(MAX_FRAME as usize + (4 << 10));

/// Reads ahead while bulk data comes, since rustls asks for as little as 4 KiB at a time. It holds no
/// buffer otherwise.
pub struct Socket {
    stream: TcpStream,
    ahead: BytesMut,
}

impl Socket {
    pub fn new(stream: TcpStream) -> Self {
        Self { stream, ahead: BytesMut::new() }
    }
}

pub fn accept(acceptor: &TlsAcceptor, stream: TcpStream) -> Accept<Socket> {
    acceptor.accept_with(Socket::new(stream), |tls| tls.set_buffer_limit(TLS_SEND_BUFFER))
}

impl AsyncRead for Socket {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let Self { stream, ahead } = self.get_mut();
        let mut stream = Pin::new(stream);
        if !ahead.is_empty() {
            let count = ahead.len().min(buffer.remaining());
            buffer.put_slice(&ahead[..count]);
            ahead.advance(count);
        } else {
            ready!(stream.as_mut().poll_read(context, buffer))?;
            if buffer.remaining() == 0 {
                ahead.reserve(BATCH);
                // After an error the socket reads as closed, which TLS takes for a break.
                drop(poll_read_buf(stream, context, ahead));
            }
        }
        if ahead.is_empty() {
            *ahead = BytesMut::new();
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Socket {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(context, data)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write_vectored(context, parts)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}

impl Connected for Socket {
    type ConnectInfo = TcpConnectInfo;

    fn connect_info(&self) -> TcpConnectInfo {
        self.stream.connect_info()
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::TcpListener;

    use super::*;

    #[tokio::test]
    async fn small_reads_get_every_byte_in_order_and_leave_no_buffer() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let mut peer = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        let mut socket = Socket::new(listener.accept().await.unwrap().0);
        let sent = Vec::from_iter((0..=250).cycle().take(3 * BATCH + 7));
        let read = async {
            let (mut got, mut part, mut most_ahead) = (Vec::<u8>::new(), [0; 4096], 0);
            while got.len() < sent.len() {
                let count = socket.read(&mut part).await.unwrap();
                got.extend(&part[..count]);
                most_ahead = most_ahead.max(socket.ahead.len());
            }
            (got, most_ahead)
        };
        let (_, (got, most_ahead)) = tokio::join!(peer.write_all(&sent), read);
        assert!(got == sent && most_ahead > 0);
        assert!(!socket.ahead.try_reclaim(1));
    }
}
