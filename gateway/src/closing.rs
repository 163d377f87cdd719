//! Closing the gateway's ports without cutting the calls in flight.

use std::pin::pin;

use hyper_util::server::graceful::GracefulConnection;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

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

    /// For a listener, which is then to be dropped.
    pub(crate) async fn begun(&self) {
        self.begun.cancelled().await;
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
