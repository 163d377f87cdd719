//! What each kind of certificate may do.

use mayfly_proto::fleet::membership_client::MembershipClient;
use mayfly_proto::fleet::peer_client::PeerClient;
use mayfly_proto::fleet::{BlobOf, FileSpan, Parcel, PeerFrame, SecretOf, Term, Testimony};
use mayfly_proto::membership::Transport;
use mayfly_proto::public::QuarantineRequest;
use mayfly_proto::types::Empty;

use super::*;

async fn as_peer(channel: Channel) -> [Code; 5] {
    let mut peer = PeerClient::new(channel);
    [
        code(peer.converse(stream::iter([PeerFrame::default()])).await),
        code(peer.install(stream::iter([Parcel::default()])).await),
        code(peer.read_file(FileSpan::default()).await),
        code(peer.survey(Empty {}).await),
        code(peer.share_keys(fleet::Keyring::default()).await),
    ]
}

#[tokio::test(flavor = "multi_thread")]
async fn a_certificate_is_good_only_for_its_role_and_only_until_it_is_revoked() {
    let node = Node::start("first", None).await;
    let token = node.token(Role::Worker).await;
    let stranger = Transport::new(&token.authority).unwrap();
    let stranger = stranger.channel(&node.address, "scheduler.mayfly".into()).unwrap();
    assert_eq!(as_peer(stranger.clone()).await, [Code::PermissionDenied; 5]);
    assert_eq!(
        code(ControlClient::new(stranger).await_leadership(Term::default()).await),
        Code::PermissionDenied
    );

    let mut credentials =
        Credentials::new(token.authority.clone(), &"worker".parse().unwrap()).unwrap();
    assert!(credentials.clone().join(&token, Role::Scheduler, "").await.is_err());
    credentials.join(&token, Role::Worker, "").await.unwrap();
    assert!(credentials.welcome.as_ref().unwrap().authority_key.is_empty());
    let worker = node.channel(&Member::new(None, credentials).unwrap());
    assert_eq!(as_peer(worker.clone()).await, [Code::PermissionDenied; 5]);
    let (mut control, mut membership) =
        (ControlClient::new(worker.clone()), MembershipClient::new(worker));
    assert_eq!(code(control.read_input(BlobOf::default()).await), Code::PermissionDenied);
    assert_eq!(code(membership.renew(Empty {}).await), Code::Ok);

    node.administer(Kind::RemoveNode("worker".into())).await;
    assert_eq!(code(membership.renew(Empty {}).await), Code::PermissionDenied);
    assert_eq!(
        code(control.session(stream::iter([Report::default()])).await),
        Code::PermissionDenied
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_quarantined_worker_is_cut_off_and_told_why_at_every_call() {
    let node = Node::start("first", None).await;
    let worker = node.join_worker("worker").await;
    let mut orders = node.session(&worker, "", Vec::new()).await.unwrap();
    next(&mut orders).await;
    node.administer(Kind::QuarantineNode(QuarantineRequest {
        id: "worker".into(),
        reason: String::new(),
    }))
    .await;
    assert!(!matches!(timeout(PATIENCE, orders.message()).await.unwrap(), Ok(Some(_))));

    let mut control = ControlClient::new(node.channel(&worker));
    let refusals = [
        node.session(&worker, "", Vec::new()).await.err(),
        MembershipClient::new(node.channel(&worker)).renew(Empty {}).await.err(),
        control.read_input(BlobOf::default()).await.err(),
        control.open_secret(SecretOf::default()).await.err(),
        control.testify(Testimony::default()).await.err(),
    ];
    for refusal in refusals.map(Option::unwrap) {
        assert_eq!(refusal.code(), Code::PermissionDenied);
        assert!(refusal.message().starts_with("worker is quarantined"), "{refusal}");
    }
    let rejoined =
        worker.credentials().join(&node.token(Role::Worker).await, Role::Worker, "").await;
    assert!(rejoined.unwrap_err().to_string().contains(mayfly_proto::QUARANTINED));
}
