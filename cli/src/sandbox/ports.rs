//! Reaching a sandbox's ports.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::value_parser;
use futures_util::stream::{self, StreamExt};
use mayfly_client::{Client, Error};
use mayfly_proto::flow::MAX_CHUNK;
use mayfly_proto::id::SandboxId;
use mayfly_proto::net;
use mayfly_proto::public::SandboxState;
use tokio::io::copy_bidirectional_with_sizes;
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tonic::Code;

use crate::{terminal, units};

#[derive(clap::Args)]
pub struct Url {
    id: SandboxId,
    #[arg(value_parser = value_parser!(u16).range(1..))]
    port: u16,
    /// How long the token in it lasts; a public port needs none [default: 24h]
    #[arg(long, value_name = "DURATION", value_parser = units::duration)]
    lifetime: Option<Duration>,
}

impl Url {
    pub async fn run(self, client: &Client) -> Result<()> {
        let (sandbox, url) = tokio::try_join!(
            client.get_sandbox(&self.id),
            client.port_url(&self.id, self.port, self.lifetime)
        )?;
        let is_public = sandbox.public_ports.contains(&self.port.into());
        let query = if is_public { String::new() } else { format!("?mayfly_token={}", url.token) };
        terminal::print_escaped(&format!("{}/{query}", url.origin))
    }
}

#[derive(clap::Args)]
pub struct Forward {
    id: SandboxId,
    /// A LOCAL of 0 picks a free port; each local address is printed once it listens
    #[arg(value_name = "[LOCAL:]PORT", required = true, value_parser = pair)]
    ports: Vec<(u16, u16)>,
}

fn pair(text: &str) -> Result<(u16, u16)> {
    let (local, port) = text.split_once(':').unwrap_or((text, text));
    let pair = local.parse().ok().zip(port.parse().ok().filter(|&port| port > 0));
    pair.context("write PORT or LOCAL:PORT, with ports up to 65535")
}

impl Forward {
    pub async fn run(self, client: &Client) -> Result<()> {
        require_alive(client, &self.id).await?;
        net::allow_many_files()?;
        let mut arrivals = stream::SelectAll::new();
        for (local, port) in self.ports {
            let listener = net::listen(SocketAddr::from((Ipv4Addr::LOCALHOST, local)))?;
            terminal::print_line(listener.local_addr()?)?;
            arrivals.push(net::incoming(listener).map(move |socket| (socket, port)));
        }
        let mut connections = JoinSet::new();
        loop {
            tokio::select! {
                Some((socket, port)) = arrivals.next() => {
                    let socket = socket.context("can't accept a connection")?;
                    connections.spawn(carry(client.clone(), self.id.clone(), port, socket));
                }
                Some(carried) = connections.join_next() => carried??,
            }
        }
    }
}

async fn require_alive(client: &Client, id: &SandboxId) -> Result<()> {
    let state = client.get_sandbox(id).await?.state();
    ensure!(!matches!(state, SandboxState::Ended | SandboxState::Quarantined), "{id} has ended");
    Ok(())
}

/// Fails only if no later connection could do better.
async fn carry(client: Client, id: SandboxId, port: u16, mut socket: TcpStream) -> Result<()> {
    let refusal = match client.tunnel(&id, port).await {
        Ok(mut tunnel) => {
            let copy =
                copy_bidirectional_with_sizes(&mut socket, &mut tunnel, MAX_CHUNK, MAX_CHUNK);
            if copy.await.is_ok() {
                tunnel.close().await;
                return Ok(());
            }
            None
        }
        Err(error) => Some(error),
    };
    // A reset, so that a part is not taken for the whole.
    let _it_has_gone = rustix::net::sockopt::set_socket_linger(&socket, Some(Duration::ZERO));
    drop(socket);
    match refusal {
        Some(
            error @ Error::Refused { code: Code::Unauthenticated | Code::PermissionDenied, .. },
        ) => Err(error.into()),
        Some(error) => {
            terminal::complain(format_args!("can't reach port {port}: {error}"));
            if matches!(error, Error::Refused { .. }) {
                require_alive(&client, &id).await
            } else {
                Ok(())
            }
        }
        None => Ok(()),
    }
}
