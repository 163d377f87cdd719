//! Letting connections in at the gateway's ports, and closing those without cutting a call in flight.

use std::net::IpAddr;
use std::pin::pin;
use std::time::Duration;

use hyper_util::server::graceful::GracefulConnection;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

/// After a failure to accept, which usually means that there are no more descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(10);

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
