//! Three members of etcd on loopback, with its default settings, and the two calls of its gRPC API
//! that a baseline needs.

use std::process::{Command, Stdio};

use anyhow::Result;
use bytes::Bytes;
use mayfly_proto::net;
use mayfly_worker::host::find_program;
use prost::Message;
use tempfile::TempDir;
use tonic::client::Grpc;
use tonic::transport::Channel;
use tonic_prost::ProstCodec;

use crate::cluster::{REPLICAS, until};
use crate::process::Process;

#[derive(Message)]
struct Put {
    #[prost(string, tag = "1")]
    key: String,
    #[prost(bytes = "bytes", tag = "2")]
    value: Bytes,
}

#[derive(Message)]
struct Status {
    #[prost(message, tag = "1")]
    header: Option<Header>,
    #[prost(uint64, tag = "4")]
    leader: u64,
}

#[derive(Message)]
struct Header {
    #[prost(uint64, tag = "2")]
    member_id: u64,
}

pub struct Etcd {
    _members: Vec<Process>,
    _dir: TempDir,
}

fn url(member: usize, first_port: usize) -> String {
    format!("http://127.0.0.1:{}", first_port + member)
}

impl Etcd {
    /// `None` if it is not installed.
    pub async fn start() -> Result<Option<Self>> {
        let (Some(program), dir) = (find_program("etcd"), crate::scratch()?) else {
            return Ok(None);
        };
        let peers: Vec<_> =
            (0..REPLICAS).map(|member| format!("m{member}={}", url(member, 7300))).collect();
        let start = |member| {
            let (mut command, clients, peer) =
                (Command::new(&program), url(member, 7200), url(member, 7300));
            command.current_dir(&dir).args([
                "--name",
                &format!("m{member}"),
                "--initial-cluster",
                &peers.join(","),
            ]);
            command.args(["--listen-client-urls", &clients, "--advertise-client-urls", &clients]);
            command.args(["--listen-peer-urls", &peer, "--initial-advertise-peer-urls", &peer]);
            Process::spawn(command.stdout(Stdio::null()).stderr(Stdio::null()))
        };
        let members = (0..REPLICAS).map(start).collect::<Result<_>>()?;
        Ok(Some(Self { _members: members, _dir: dir }))
    }

    pub async fn connect_to_leader(&self) -> Result<Connection> {
        let (mut members, mut leader) = ((0..REPLICAS).cycle(), None);
        until("etcd has a leader", async || {
            let connection = Connection(
                net::endpoint(url(members.next().unwrap_or_default(), 7200))?.connect_lazy(),
            );
            let status: Result<Status> =
                connection.call("/etcdserverpb.Maintenance/Status", ()).await;
            let leads = status.is_ok_and(|status| {
                status.header.is_some_and(|header| header.member_id == status.leader)
            });
            leader = leads.then_some(connection);
            Ok(leads)
        })
        .await?;
        Ok(leader.expect("it was waited for"))
    }
}

pub struct Connection(Channel);

impl Connection {
    pub async fn put(&self, number: u64, value: Bytes) -> Result<()> {
        self.call("/etcdserverpb.KV/Put", Put { key: format!("task-{number}"), value }).await
    }

    async fn call<Reply: Message + Default + 'static>(
        &self,
        path: &'static str,
        request: impl Message + 'static,
    ) -> Result<Reply> {
        let mut grpc = Grpc::new(self.0.clone());
        grpc.ready().await?;
        Ok(grpc
            .unary(tonic::Request::new(request), path.parse()?, ProstCodec::default())
            .await?
            .into_inner())
    }
}
