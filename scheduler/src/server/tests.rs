//! What each kind of certificate may do, against a real scheduler on loopback.

use futures_util::stream;
use mayfly_proto::fleet::control_client::ControlClient;
use mayfly_proto::fleet::membership_client::MembershipClient;
use mayfly_proto::fleet::peer_client::PeerClient;
use mayfly_proto::fleet::{BlobOf, FileSpan, Parcel, PeerFrame, Report, Term, Token};
use mayfly_proto::membership::Transport;
use mayfly_proto::public::Change;
use mayfly_proto::public::change::Change as Kind;
use mayfly_proto::types::Empty;
use tonic::transport::Channel;
use tonic::{Code, Status};

use super::*;
use crate::format::JoinToken;
use crate::format::command::Op;

fn code<T>(answer: Result<T, Status>) -> Code {
    answer.map_or_else(|status| status.code(), |_| Code::Ok)
}

async fn as_peer(channel: Channel) -> [Code; 4] {
    let mut peer = PeerClient::new(channel);
    [
        code(peer.converse(stream::iter([PeerFrame::default()])).await),
        code(peer.install(stream::iter([Parcel::default()])).await),
        code(peer.read_file(FileSpan::default()).await),
        code(peer.survey(Empty {}).await),
    ]
}

#[tokio::test(flavor = "multi_thread")]
async fn a_certificate_is_good_only_for_its_role_and_only_until_it_is_revoked() {
    let (dir, listener) =
        (tempfile::tempdir().unwrap(), net::listen(([127, 0, 0, 1], 0).into()).unwrap());
    let (address, hour) = (listener.local_addr().unwrap().to_string(), Duration::from_secs(3600));
    let config = Config {
        dir: dir.path().into(),
        name: "first".parse().unwrap(),
        join: None,
        address: address.clone(),
        worker_grace: hour,
        retention: hour,
        certificate_lifetime: hour,
    };
    let scheduler = &Running::start(config, listener).await.unwrap().scheduler;
    let token = JoinToken {
        digest: id::digest("secret"),
        role: Role::Worker.into(),
        expires_unix_ms: u64::MAX,
        key: String::new(),
    };
    scheduler.propose("", Op::AddJoinToken(token)).await.unwrap();
    let authority = scheduler.member().credentials().authority;
    let token = Token {
        authority: authority.clone(),
        addresses: vec![address.clone()],
        secret: "secret".into(),
    };

    let stranger =
        Transport::new(&authority).unwrap().channel(&address, "scheduler.mayfly".into()).unwrap();
    assert_eq!(as_peer(stranger.clone()).await, [Code::PermissionDenied; 4]);
    assert_eq!(
        code(ControlClient::new(stranger).await_leadership(Term::default()).await),
        Code::PermissionDenied
    );

    let mut credentials = Credentials::new(authority, &"worker".parse().unwrap()).unwrap();
    assert!(credentials.clone().join(&token, Role::Scheduler, "").await.is_err());
    credentials.join(&token, Role::Worker, "").await.unwrap();
    assert!(credentials.welcome.as_ref().unwrap().authority_key.is_empty());
    let worker = Member::new(None, credentials)
        .unwrap()
        .channel(&address, Role::Scheduler, "first")
        .unwrap();
    assert_eq!(as_peer(worker.clone()).await, [Code::PermissionDenied; 4]);
    let (mut control, mut membership) =
        (ControlClient::new(worker.clone()), MembershipClient::new(worker));
    assert_eq!(code(control.read_input(BlobOf::default()).await), Code::PermissionDenied);
    assert_eq!(code(membership.renew(Empty {}).await), Code::Ok);

    scheduler
        .propose("", Op::Administer(Change { change: Some(Kind::RemoveNode("worker".into())) }))
        .await
        .unwrap();
    assert_eq!(code(membership.renew(Empty {}).await), Code::PermissionDenied);
    assert_eq!(
        code(control.session(stream::iter([Report::default()])).await),
        Code::PermissionDenied
    );
}
