//! Who may read a package, and what the leader does for a worker that ignores revocations.

use mayfly_proto::fleet::{BlobOf, Wanted};
use mayfly_proto::public::RevokeRequest;
use mayfly_proto::types::{BlobPiece, Bundle, Package, Revocation, Spec};

use super::*;
use crate::format::{Single, StoredPackage, Submit};

#[tokio::test(flavor = "multi_thread")]
async fn a_package_outlives_a_restore_and_is_read_only_by_a_worker_that_is_to_run_it() {
    let (first, digest) = (Node::start("first", None).await, id::digest("deb"));
    let piece = Ok(BlobPiece { digest: digest.clone(), data: "deb".into() });
    first.scheduler.put_blob("", DEFAULT_TENANT, stream::iter([piece])).await.unwrap();
    let bundle = Some(Bundle { blobs: vec![digest.clone()], ..Bundle::default() });
    let package = Some(Package { version: "6.13".into(), bundle, ..Package::default() });
    let add = Op::AddPackage(StoredPackage { tenant: DEFAULT_TENANT.into(), package });
    first.scheduler.propose("", add).await.unwrap();
    let node = Node::restore(&first.backup().await).await;

    let mut control = ControlClient::new(node.channel(&*node.join_worker("worker").await));
    let request = BlobOf { attempt: None, digest };
    assert_eq!(code(control.read_input(request.clone()).await), Code::PermissionDenied);
    let wanted = vec![Wanted { version: "6.13".into(), ..Wanted::default() }];
    node.scheduler.shared_state().write().records.workers.get_mut(&1).unwrap().wanted = wanted;
    let mut pieces = control.read_input(request).await.unwrap().into_inner();
    assert_eq!(pieces.message().await.unwrap().unwrap().data, "deb");
}

#[tokio::test(flavor = "multi_thread")]
async fn the_leader_stops_what_an_older_worker_runs_past_a_deadline() {
    let node = Node::start("first", None).await;
    let worker = node.join_worker("worker").await;
    let mut orders = node.session(&worker, "worker.test:1", Vec::new()).await.unwrap();
    let spec = Some(Spec::default().resolved().unwrap());
    let single = Some(Single { tenant: DEFAULT_TENANT.into(), spec, ..Single::default() }.into());
    node.scheduler
        .submit("", Submit { id: "s".into(), single, ..Submit::default() })
        .await
        .unwrap();
    while next(&mut orders).await.assign.is_empty() {}

    let (version, reason) = ("6.12".into(), "CVE-1".into());
    let revocation = Some(Revocation { version, reason, ..Revocation::default() });
    node.scheduler
        .propose("", Op::Revoke(RevokeRequest { revocation, deadline_ms: 0 }))
        .await
        .unwrap();
    let stop = loop {
        if let Some(stop) = next(&mut orders).await.stop.pop() {
            break stop;
        }
    };
    assert_eq!(stop.reason, "6.12 has been revoked (CVE-1)");
}
