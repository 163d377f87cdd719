//! Data of earlier releases. Each fixture holds a scheduler's folder, with all that was done in its log
//! after its checkpoint, and the backup that the same release made of that folder.
//!
//! Format 1's has a tenant, a task and a batch. Format 2's has a template, a paused sandbox and its
//! snapshot, and what format 3 records differently: a reboot, the kill of a paused sandbox, evidence,
//! and a task whose worker changed its kernel. Format 3's is the home of two regions. It has a
//! residency, a package, its rollout in both, a revocation that was copied from the other, a task,
//! a sandbox with settings, and two batches, of which one still waits.

use std::fs;
use std::process::Command;

use mayfly_proto::fleet::FileSpan;
use mayfly_proto::public::rollout::State as Phase;
use mayfly_proto::public::{ResumeRequest, RevokeRequest};
use mayfly_proto::types::Part;

use super::*;
use crate::format::{Cursor, Lane, Note};

/// The folder, and the backup.
fn fixture(format: u32) -> (TempDir, Vec<u8>) {
    let dir = tempfile::tempdir().unwrap();
    let archive =
        &format!("{}/src/server/tests/format-{format}.tar.gz", env!("CARGO_MANIFEST_DIR"));
    let tar = |arguments: &[&str]| {
        let mut tar = Command::new("tar");
        let output =
            tar.args(["-xzf", archive]).args(arguments).current_dir(&dir).output().unwrap();
        assert!(output.status.success());
        output.stdout
    };
    tar(&["--strip-components=1", "folder"]);
    let backup = tar(&["--to-stdout", "backup"]);
    (dir, backup)
}

/// One on the folder, and one restored from the backup. `address` is in the folder's roster, and a
/// lone scheduler never dials it.
async fn upgraded(format: u32, address: &str) -> [Node; 2] {
    let (dir, backup) = fixture(format);
    let (listener, real_address) = listen();
    let opened = Node::open(dir, "scheduler-1", None, (listener, address.into())).await;
    let nodes = [Node { address: real_address, ..opened }, Node::restore(&backup).await];
    for node in &nodes {
        eventually(|| node.scheduler.state().has_rollouts()).await;
        assert_eq!(fs::read_to_string(node.dir.path().join("format")).unwrap(), "3\n");
    }
    nodes
}

/// The first batch has two, and this task has printed a word.
async fn check_results(node: &Node, task: &str) {
    let span = {
        let state = node.scheduler.state();
        let file = state.records.batches.values().next().unwrap().results_file;
        FileSpan { file, start: 0, end: state.file_length(file) }
    };
    assert_eq!(node.scheduler.results(span).await.unwrap().0.len(), 2);
    let found = node.scheduler.find(DEFAULT_TENANT, task, |_, _| ()).await;
    let Ok(Found::Finished(finished)) = found else { panic!("the task's result is gone") };
    assert_eq!(finished.outputs.unwrap().stdout.unwrap().data, "single\n");
}

async fn check_format_1(node: &Node) {
    let actions =
        node.audit(AuditQuery::default()).await.unwrap().into_iter().map(|one| one.action);
    assert_eq!(Vec::from_iter(actions), ["upgrade"]);

    assert_eq!(node.scheduler.state().tenant_view("lab").grants[0].reason, "old");
    check_results(node, "smbbdmhd4mmgg6vgawmha7f4").await;
}

async fn check_format_2(node: &Node) {
    let records = node.audit(AuditQuery::default()).await.unwrap();
    assert_eq!(records.iter().filter(|one| one.kind_name() == "started").count(), 5);
    assert_eq!(records.last().unwrap().detail, "format 3");
    let id = {
        let state = node.scheduler.state();
        let tenant = &state.records.tenants[DEFAULT_TENANT];
        let (id, snapshot) = tenant.snapshots.first_key_value().unwrap();
        assert_eq!(state.snapshot_view(id, snapshot).kernel, "6.1");
        assert_eq!(state.sandbox_view(&snapshot.sandbox_id).unwrap().kernel, "6.1");
        assert!(tenant.templates.contains_key("tools"));
        snapshot.sandbox_id.clone()
    };

    // The only worker that has its machine is gone, so it boots its disk on a new one.
    node.administer(Kind::RemoveNode("worker-1".into())).await;
    let worker = node.join_worker("worker-2").await;
    let mut orders = node.session(&worker, "worker.test:1", Vec::new()).await.unwrap();
    let resume = Op::Resume(ResumeRequest { id, ..ResumeRequest::default() });
    node.scheduler.propose("", resume).await.unwrap();
    let assignment = loop {
        if let Some(assignment) = next(&mut orders).await.assign.pop() {
            break assignment;
        }
    };
    assert!(assignment.reboots && assignment.saved.is_some() && assignment.template.is_some());
    assert_eq!(assignment.kernel, "6.12");
}

async fn check_format_3(node: &Node) {
    let records = node.audit(AuditQuery::default()).await.unwrap();
    assert!(records.iter().any(|one| one.action == "revoke" && one.copied_from == "eu"));
    check_results(node, "smbh7trnc20ksepvnpncaky2-us").await;

    let state = node.scheduler.state();
    assert_eq!(state.region_names(), ["us", "eu"]);
    assert_eq!(state.residency("lab"), ["us"]);
    assert_eq!(state.rollout("").unwrap().state(), Phase::Done);
    assert_eq!(state.tour("").unwrap().phase(), Phase::Done);
    assert_eq!(state.records.revocation(Part::Firecracker, "v9.0.0").unwrap().reason, "CVE-1");
    let offered = state.offer(Lane::Heavy, Cursor::default()).unwrap().items;
    assert_eq!(offered.last().unwrap().item, "package/v9.0.0");
    assert_eq!(Vec::from_iter(state.records.batches.values().map(|one| one.waiting())), [0, 1]);
}

#[test]
fn an_old_log_replays_to_the_same_bytes() {
    for format in [1, 2, 3] {
        let ((dir, old), mut new) = (fixture(format), Vec::new());
        crate::backup::from_folder(dir.path(), &mut new).unwrap();
        // The heading, and the frame that holds the version.
        let start = "mayfly backup\n".len() + crate::frame::HEADER + 2;
        assert!(old[start..] == new[start..], "format {format}");
        assert_eq!(fs::read_to_string(dir.path().join("format")).unwrap(), format!("{format}\n"));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_old_folder_and_an_old_backup_are_upgraded() {
    for node in upgraded(1, "127.0.0.1:45047").await {
        check_format_1(&node).await;
    }
    for node in upgraded(2, "127.0.0.1:45147").await {
        check_format_2(&node).await;
    }
    for node in upgraded(3, "127.0.0.1:40283").await {
        check_format_3(&node).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn until_the_upgrade_nothing_is_proposed_that_an_old_leader_would_garble() {
    let node = Node::start("first", None).await;
    node.scheduler.shared_state().write().records.format = 0;
    let grant = Some(Grant { allow: vec!["api.test".into()], ..Grant::default() });
    let change = Some(Kind::SetGrant(SetGrant { tenant: DEFAULT_TENANT.into(), grant }));
    for op in [Op::Note(Note::default()), Op::Administer(Change { change })] {
        let refusal = node.scheduler.propose("", op).await.unwrap_err();
        assert!(refusal.code() == Code::Unavailable && refusal.message().contains("upgrading"));
    }
    node.join_worker("worker").await;

    node.scheduler.shared_state().write().records.format = 2;
    node.scheduler.propose("", Op::Note(Note::default())).await.unwrap();
    for op in [
        Op::AddPackage(Default::default()),
        Op::RemovePackage(String::new()),
        Op::Revoke(RevokeRequest::default()),
        Op::StartRollout(Default::default()),
        Op::SteerRollout(Default::default()),
    ] {
        assert_eq!(code(node.scheduler.propose("", op).await), Code::Unavailable);
    }
}
