//! Letting connections in at the gateway's ports, and closing those without cutting a call in flight.

use std::net::IpAddr;
use std::pin::pin;
use std::time::Duration;

use hyper_util::server::graceful::GracefulConnection;
use socket2::{SockRef, TcpKeepalive};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

/// After a failure to accept, which usually means that there are no more descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(10);
/// Only HTTP/2 has pings. Without these probes, a caller whose host has vanished would keep its
/// upload, its WebSocket or its silent connection for ever.
const PROBES: TcpKeepalive = TcpKeepalive::new()
    .with_time(Duration::from_secs(60))
    .with_interval(Duration::from_secs(10))
    .with_retries(6);

#[derive(Clone, Default)]
pub struct Closing {
    begun: CancellationToken,
    connections: TaskTracker,
}

impl Closing {
    /// Lets no new call in, and returns once every connection has finished those that it has.
    pub async fn close(&self) {
        self.begun.cancel();
        self.connections.close();
        self.connections.wait().await;
    }

    /// `None` once closing has begun. The listener is then to be dropped.
    pub(crate) async fn accept(&self, listener: &TcpListener) -> Option<(TcpStream, IpAddr)> {
        loop {
            match self.begun.run_until_cancelled(listener.accept()).await? {
                Ok((socket, peer)) => {
                    drop(socket.set_nodelay(true));
                    drop(SockRef::from(&socket).set_tcp_keepalive(&PROBES));
                    return Some((socket, peer.ip()));
                }
                Err(_) => sleep(ACCEPT_PAUSE).await,
            }
        }
    }

    pub(crate) async fn serve(&self, connection: impl GracefulConnection) {
        let (_counted, mut connection) = (self.connections.token(), pin!(connection));
        // A token of its own, so that busy connections do not share a lock at each poll.
        if self.begun.child_token().run_until_cancelled(&mut connection).await.is_none() {
            connection.as_mut().graceful_shutdown();
            drop(connection.await);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn callers_are_probed_and_none_is_let_in_after_the_close() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (closing, address) = (Closing::default(), listener.local_addr().unwrap());
        let _caller = TcpStream::connect(address).await.unwrap();
        let (socket, _) = closing.accept(&listener).await.unwrap();
        assert!(SockRef::from(&socket).keepalive().unwrap());
        closing.close().await;
        assert!(closing.accept(&listener).await.is_none());
    }
}
