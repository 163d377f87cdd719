//! Data of format 1. The fixture holds a scheduler's folder, whose log has a tenant, a task and a
//! batch after its checkpoint, and the backup that the same release made of that folder.

use std::fs;
use std::process::Command;

use mayfly_proto::fleet::FileSpan;

use super::*;
use crate::format::Note;

/// As the fixture's roster has it. A lone scheduler never dials it.
const ADDRESS: &str = "127.0.0.1:45047";

/// The folder, and the backup.
fn fixture() -> (TempDir, Vec<u8>) {
    let dir = tempfile::tempdir().unwrap();
    let archive = concat!(env!("CARGO_MANIFEST_DIR"), "/src/server/tests/format-1.tar.gz");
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

async fn check_upgraded(node: &Node) {
    eventually(|| node.scheduler.state().is_upgraded()).await;
    assert_eq!(fs::read_to_string(node.dir.path().join("format")).unwrap(), "2\n");
    let actions =
        node.audit(AuditQuery::default()).await.unwrap().into_iter().map(|one| one.action);
    assert_eq!(Vec::from_iter(actions), ["upgrade"]);

    let span = {
        let state = node.scheduler.state();
        assert_eq!(state.tenant_view("lab").grants[0].reason, "old");
        let file = state.records.batches.values().next().unwrap().results_file;
        FileSpan { file, start: 0, end: state.file_length(file) }
    };
    assert_eq!(node.scheduler.results(span).await.unwrap().0.len(), 2);
    let found = node.scheduler.find(DEFAULT_TENANT, "smbbdmhd4mmgg6vgawmha7f4", |_, _| ()).await;
    let Ok(Found::Finished(finished)) = found else { panic!("the task's result is gone") };
    assert_eq!(finished.outputs.unwrap().stdout.unwrap().data, "single\n");
}

#[test]
fn the_old_log_replays_to_the_same_bytes() {
    let ((dir, old), mut new) = (fixture(), Vec::new());
    crate::backup::from_folder(dir.path(), &mut new).unwrap();
    // The heading, and the frame that holds the version.
    let start = "mayfly backup\n".len() + crate::frame::HEADER + 2;
    assert!(old[start..] == new[start..]);
    assert_eq!(fs::read_to_string(dir.path().join("format")).unwrap(), "1\n");
}

#[tokio::test(flavor = "multi_thread")]
async fn an_old_folder_and_an_old_backup_are_upgraded() {
    let (dir, backup) = fixture();
    check_upgraded(&Node::open(dir, "scheduler-1", None, (listen().0, ADDRESS.into())).await).await;
    check_upgraded(&Node::restore(&backup).await).await;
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
}
