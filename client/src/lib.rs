//! A client for Mayfly's public API. Calls survive the loss of a replica, and a command's streams
//! resume where they broke.
//!
//! ```no_run
//! # use mayfly_client::{Client, Config, Error, Event, Input};
//! # use mayfly_proto::types::{Command, Spec};
//! # async fn example() -> Result<(), Error> {
//! let client = Client::new(&Config::new("http://127.0.0.1:7070", "KEY"))?;
//! let command = Command { argv: vec!["uname".into()], ..Command::default() };
//! let mut run = client.run(Spec::default(), command, Input::default(), None);
//! while let Event::Output(stream, data) = run.next().await? {
//!     println!("{stream:?}: {data:?}");
//! }
//! run.close().await;
//! # Ok(()) }
//! ```

mod audit;
mod batch;
mod blob;
mod calls;
mod config;
mod conversation;
mod error;
mod input;
mod membership;
mod pulse;
mod regions;
mod results;
mod retry;
mod rollout;
mod run;
mod sandbox;
mod secret;
mod submitter;
mod template;

use std::sync::Arc;

use mayfly_proto::public::Wish;
use regions::Route;

pub use audit::{AuditBlocks, AuditRecords};
pub use config::{Config, Rpc};
pub use error::Error;
pub use input::Input;
pub use regions::Work;
pub use results::Results;
pub use run::{Canceller, Event, Run};
pub use sandbox::{PortUrl, millis};
pub use tonic::Code;

/// A handle on one fleet. Clones share their connections.
#[derive(Clone)]
pub struct Client {
    replicas: Arc<retry::Replicas>,
    priority: i32,
    wish: Arc<Wish>,
    route: Route,
}

impl Client {
    /// Must be called within a Tokio runtime. The first call makes the first connection.
    pub fn new(config: &Config) -> Result<Self, Error> {
        config.wish.check().map_err(|flaw| Error::Config(flaw.to_string()))?;
        Ok(Self::on(config.replicas()?, config.wish.clone()))
    }

    fn on(replicas: Vec<retry::Replica>, wish: Wish) -> Self {
        let replicas = Arc::new(retry::Replicas::new(replicas));
        Self { replicas, priority: 0, route: Route::of(&wish), wish: wish.into() }
    }

    /// For a gateway in this process, to which `open` makes a connection.
    pub fn piped(
        key: &str,
        open: impl Fn() -> tokio::io::DuplexStream + Send + 'static,
    ) -> Result<Self, Error> {
        Ok(Self::on(vec![config::piped_replica(key, open)?], Wish::default()))
    }

    /// The priority of what [`Self::run`] and [`Self::create_sandbox`] start. Higher goes first.
    pub fn with_priority(self, priority: i32) -> Self {
        Self { priority, ..self }
    }
}
