//! Real schedulers on loopback, and workers that are only their side of the protocol.

mod audit;
mod packages;
mod results;
mod roles;
mod secrets;
mod upgrade;

use futures_util::{StreamExt, TryStreamExt, stream};
use mayfly_proto::fleet::control_client::ControlClient;
use mayfly_proto::fleet::{Attempt, Hello, Orders, Report, Token};
use mayfly_proto::public::change::{Change as Kind, SetGrant};
use mayfly_proto::public::{AuditQuery, AuditRecord, Change, Grant, Privilege};
use mayfly_proto::types::{Isolation, Resources, WorkerInfo};
use tempfile::TempDir;
use tokio_stream::wrappers::ReceiverStream;
use tonic::transport::Channel;
use tonic::{Code, Status, Streaming};

use super::*;
use crate::format::JoinToken;
use crate::format::command::Op;

const HOUR: Duration = Duration::from_secs(3600);
const PATIENCE: Duration = Duration::from_secs(30);

fn code<T>(answer: Result<T, Status>) -> Code {
    answer.map_or_else(|status| status.code(), |_| Code::Ok)
}

async fn eventually(holds: impl Fn() -> bool) {
    let wait = async {
        while !holds() {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    timeout(PATIENCE, wait).await.unwrap();
}

fn listen() -> (TcpListener, String) {
    let listener = net::listen(([127, 0, 0, 1], 0).into()).unwrap();
    let address = listener.local_addr().unwrap().to_string();
    (listener, address)
}

struct Node {
    scheduler: Scheduler,
    address: String,
    dir: TempDir,
    _running: Running,
}

impl Node {
    async fn start(name: &str, join: Option<Token>) -> Self {
        Self::open(tempfile::tempdir().unwrap(), name, join, listen()).await
    }

    async fn open(
        dir: TempDir,
        name: &str,
        join: Option<Token>,
        (listener, address): (TcpListener, String),
    ) -> Self {
        let config = Config {
            region: None,
            dir: dir.path().into(),
            name: name.parse().unwrap(),
            join: join.map(|token| token.to_text()),
            address: address.clone(),
            worker_grace: HOUR,
            retention: HOUR,
            audit_retention: HOUR,
            certificate_lifetime: HOUR,
            blob_store: None,
        };
        let running = Running::start(config, listener).await.unwrap();
        running.scheduler.barrier().await.unwrap();
        Self { scheduler: running.scheduler.clone(), address, dir, _running: running }
    }

    async fn backup(&self) -> Vec<u8> {
        let pieces = ReceiverStream::new(self.scheduler.backup().await.unwrap());
        pieces.map_ok(Vec::from).try_concat().await.unwrap()
    }

    async fn restore(backup: &[u8]) -> Self {
        let (dir, port) = (tempfile::tempdir().unwrap(), listen());
        crate::backup::restore(backup, dir.path(), &"restored".parse().unwrap(), &port.1).unwrap();
        Self::open(dir, "restored", None, port).await
    }

    async fn token(&self, role: Role) -> Token {
        let secret = id::random_text(26);
        let (digest, role) = (id::digest(&secret), role.into());
        let token = JoinToken { digest, role, expires_unix_ms: u64::MAX, key: String::new() };
        self.scheduler.propose("", Op::AddJoinToken(token)).await.unwrap();
        let authority = self.scheduler.member().credentials().authority;
        Token { authority, addresses: vec![self.address.clone()], secret, ..Token::default() }
    }

    async fn administer(&self, change: Kind) {
        self.scheduler.propose("", Op::Administer(Change { change: Some(change) })).await.unwrap();
    }

    async fn grant_egress(&self, rule: &str) {
        let (privilege, allow) = (Privilege::Egress.into(), vec![rule.into()]);
        let grant = Some(Grant { privilege, allow, expires_unix_ms: u64::MAX, ..Grant::default() });
        self.administer(Kind::SetGrant(SetGrant { tenant: DEFAULT_TENANT.into(), grant })).await;
    }

    async fn audit(&self, query: AuditQuery) -> Result<Vec<AuditRecord>, Status> {
        self.scheduler.read_audit(query).map_ok(|page| page.records).try_concat().await
    }

    async fn join_worker(&self, name: &str) -> Arc<Member> {
        let token = self.token(Role::Worker).await;
        let mut credentials =
            Credentials::new(token.authority.clone(), &name.parse().unwrap()).unwrap();
        credentials.join(&token, Role::Worker, "").await.unwrap();
        Member::new(None, credentials).unwrap()
    }

    fn channel(&self, from: &Member) -> Channel {
        from.channel(&self.address, Role::Scheduler, &self.scheduler.member().name()).unwrap()
    }

    /// Nothing ever dials the address that the worker claims.
    async fn session(
        &self,
        worker: &Member,
        address: &str,
        held: Vec<Attempt>,
    ) -> Result<Streaming<Orders>, Status> {
        let size = Some(Resources { cpus: 8, memory_mib: 1 << 20, disk_mib: 1 << 20 });
        let info = Some(WorkerInfo {
            address: address.into(),
            capacity: size,
            largest: size,
            isolation: Isolation::Firecracker.into(),
            templates: vec!["base".into()],
            has_egress: true,
            machine: "new".into(),
            kernel: "6.12".into(),
            ..WorkerInfo::default()
        });
        let hello =
            Report { hello: Some(Hello { info, held, ..Hello::default() }), ..Report::default() };
        let reports = stream::iter([hello]).chain(stream::pending());
        Ok(ControlClient::new(self.channel(worker)).session(reports).await?.into_inner())
    }
}

async fn next(orders: &mut Streaming<Orders>) -> Orders {
    timeout(PATIENCE, orders.message()).await.unwrap().unwrap().unwrap()
}
