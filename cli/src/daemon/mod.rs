//! What the two daemons share: their options, logs, and the ways to stop them.

mod certificate;
pub mod region;
pub mod scheduler;
mod stop;
mod telemetry;
pub mod upstream;
pub mod worker;

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use mayfly_proto::fleet::{Credentials, Token};
use mayfly_proto::id::NodeName;
use mayfly_proto::types::Role;
use mayfly_proto::unix_ms;
use tokio::runtime::Runtime;

pub use self::stop::{Stop, stop_requested};
use crate::config::ConfigOptions;

pub const JOIN_VARIABLE: &str = "MAYFLY_JOIN_TOKEN";

#[derive(clap::Args)]
pub struct NodeOptions {
    #[command(flatten)]
    config: ConfigOptions,
    /// The folder for this node's identity and data
    #[arg(long, value_name = "FOLDER", required = true)]
    dir: Option<PathBuf>,
    /// Its name in the fleet, fixed when it joins [default: from the host's name and its role]
    #[arg(long)]
    name: Option<NodeName>,
    /// Join the fleet with a token from `mayfly node token`
    #[arg(long, value_name = "TOKEN", env = JOIN_VARIABLE, hide_env_values = true)]
    join: Option<String>,
    /// A file that holds the token, and is not read once this node has joined
    #[arg(long, value_name = "FILE")]
    join_file: Option<PathBuf>,
    /// Where other nodes reach this one, if not at the address that it listens on
    #[arg(long, value_name = "HOST:PORT")]
    advertise: Option<String>,
    /// Stop, and leave nothing running, when stdin closes
    #[arg(long)]
    lifeline: bool,
}

impl NodeOptions {
    fn dir(&self) -> PathBuf {
        self.dir.clone().expect("clap requires it")
    }

    /// A file that is named and missing is an error, so that a scheduler does not found a fleet
    /// when it was meant to join one.
    fn token(&self, role: Role) -> Result<Option<String>> {
        if let Some(token) = &self.join {
            return Token::from_text(token).map(|_| Some(token.clone()));
        }
        let Some(path) = &self.join_file else { return Ok(None) };
        let welcome = Credentials::load(&self.dir())?.and_then(|known| known.welcome);
        let read = || {
            let token = fs::read_to_string(path)?;
            Token::from_text(&token).map(|_| Some(token))
        };
        // A scheduler signs its own certificate, and so never has to join again.
        if welcome.is_some_and(|known| role == Role::Scheduler || known.expires_unix_ms > unix_ms())
        {
            // But a region has its identity before the home has admitted it.
            let founds_region =
                |text: &String| Token::from_text(text).is_ok_and(|token| token.founds_region());
            return Ok(read().ok().flatten().filter(founds_region));
        }
        read().with_context(|| format!("this node needs a token to join, in {}", path.display()))
    }
}

pub fn name_or_default(name: Option<NodeName>, role: &str) -> Result<NodeName> {
    let from_host = || {
        let host = rustix::system::uname().nodename().to_string_lossy().to_lowercase();
        let first = host.split('.').next().unwrap_or_default().replace('_', "-");
        format!("{first:.50}-{role}")
            .parse()
            .context("the host's name can't name a node; pass --name")
    };
    name.map_or_else(from_host, Ok)
}

/// The runtime is never dropped: that would drop the worker's VMs, which destroys them.
fn serve(
    runtime: Runtime,
    daemon: impl Future<Output = Result<()>>,
) -> Result<std::process::ExitCode> {
    let runtime = Box::leak(Box::new(runtime));
    runtime.spawn(async {
        // Left to itself, the allocator keeps most of what the last burst of work needed.
        loop {
            // SAFETY: it may be called at any time, from any thread.
            drop(
                tokio::task::spawn_blocking(|| unsafe { libmimalloc_sys::mi_collect(true) }).await,
            );
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    });
    runtime.block_on(daemon).map(crate::success)
}
